//! Taking over a running pod from kube-egress-gateway. Its `wg0` becomes the first tunnel, with the same
//! key and UDP port, so the load balancer and the gateway node see no change.

use std::net::Ipv4Addr;

use anyhow::Context;
use egress_model::pod::TunnelId;
use egress_model::wireguard::Peer;

use super::layout::{self, DIRECT_MARK, FIRST_LINK, TUNNEL_MASK};
use super::recovery::peer_of;
use super::{NetworkSpec, PodNetns, rules};
use crate::iptables::Removal;
use crate::state::{MAIN_TABLE, Observed, Route, Rule, Step};
use crate::{Backend, conntrack, engine};

/// Its mark for connections that use the pod's own link, and the table that routes them there.
const MARK_AND_TABLE: u32 = 8738;
/// Until the main table leads to the pod's own link again.
const BRIDGE: Rule = Rule {
    priority: 32763,
    table: MARK_AND_TABLE,
    mark: DIRECT_MARK,
    mask: DIRECT_MARK,
    inverted: false,
    ipv6: false,
};

impl PodNetns {
    /// A spec with the key of a `wg0` that is not ours, and that link's peer. It may also be the pod's own.
    pub async fn foreign_tunnel(
        &self,
        address: Ipv4Addr,
    ) -> anyhow::Result<Option<(NetworkSpec, Option<Peer>)>> {
        let (sandbox_id, tunnel) = (&self.sandbox_id, TunnelId::default());
        let Some(link) =
            self.site().await?.observe().await?.links.remove(FIRST_LINK).filter(|link| !link.ours)
        else {
            return Ok(None);
        };
        if link.backend == Some(Backend::Userspace) {
            let born_as = format!("wg{}", sandbox_id.get(..8).unwrap_or(sandbox_id));
            engine::alias(&born_as, &self.name(tunnel).on_host)?;
        }
        let control = self.control(tunnel).await?;
        let key =
            control.private_key().await?.with_context(|| format!("the pod's {FIRST_LINK} has no key"))?;
        let peer = peer_of(&control.observe().await?);
        Ok(Some((NetworkSpec { key, ..NetworkSpec::new(address, link.mtu) }, peer)))
    }

    /// After each step every packet still has its path. It can be repeated from any of them.
    pub async fn take_over(&self, spec: &NetworkSpec) -> anyhow::Result<()> {
        let observed = self.site().await?.observe().await?;
        let marking = observed.table.is_none().then(|| Step::SetTable(rules::table(&Default::default())));
        self.apply(observed.add_rule(BRIDGE).into_iter().chain(marking).collect()).await?;
        // It overwrites the whole mark with each packet that comes in.
        self.remove_its_rules(|rule| rule.starts_with("PREROUTING -j CONNMARK --save-mark")).await?;
        self.pod.run(convert_marks).await?;
        self.apply(vec![Step::Claim(FIRST_LINK.to_owned())]).await?;
        self.converge(spec).await?;
        self.remove_its_rules(sets_its_mark).await?;
        self.apply(restore_main_table(&self.site().await?.observe().await?)).await.map(drop)
    }

    async fn remove_its_rules(&self, is_doomed: fn(&str) -> bool) -> anyhow::Result<()> {
        Removal::find(&self.pod, "mangle", is_doomed).await?.apply(&self.pod).await
    }
}

fn convert_marks() -> anyhow::Result<()> {
    let table = conntrack::Table::open()?;
    for connection in table.list(|connection| connection.mark & (TUNNEL_MASK | DIRECT_MARK) == 0)? {
        if connection.mark == MARK_AND_TABLE {
            table.set_mark(&connection, DIRECT_MARK)?;
        } else if connection.is_answered && !connection.is_local {
            table.set_mark(&connection, connection.mark | layout::mark(TunnelId::default()))?;
        }
    }
    Ok(())
}

fn sets_its_mark(rule: &str) -> bool {
    rule.split([' ', '/']).any(|word| word == format!("{MARK_AND_TABLE:#x}"))
}

/// Its own table has the default route that the cluster's CNI made.
fn restore_main_table(observed: &Observed) -> Vec<Step> {
    let its_own = || observed.routes.iter().filter(|route| route.table == MARK_AND_TABLE);
    let default = its_own().find(|route| route.destination.prefix_len() == 0);
    let tunnelled = observed
        .routes
        .iter()
        .filter(|route| route.table == MAIN_TABLE && route.link.as_deref() == Some(FIRST_LINK));
    let restore = |route: &Route| match default {
        Some(default) if default.destination == route.destination => {
            Step::SetRoute(Route { table: MAIN_TABLE, ..default.clone() })
        }
        _ => Step::RemoveRoute(route.clone()),
    };
    let rules =
        observed.rules.iter().filter(|rule| rule.table == MARK_AND_TABLE).copied().map(Step::RemoveRule);
    tunnelled.map(restore).chain(rules).chain(its_own().cloned().map(Step::RemoveRoute)).collect()
}
