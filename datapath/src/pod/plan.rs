//! The steps that bring a pod's namespace to its spec, or back.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::ensure;
use ipnet::{IpNet, Ipv4Net, Ipv6Net};

use super::own_networks::OwnNetworks;
use super::rules::{self, Contents};
use super::{DIRECT_MARK, NetworkSpec, Peer, TunnelId};
use crate::nft::{Listing, Table};
use crate::state::{Address, Observed, PeerConfig, Route, Rule, Step, Sysctl, TunnelName};
use crate::{PublicKey, Ranges};

/// kube-egress-gateway uses table 8738.
const TABLE: u32 = 8739;

/// The last rule before the main table, so that a service mesh's own rules come first.
const RULE: Rule =
    Rule { priority: 32765, table: TABLE, mark: DIRECT_MARK, mask: DIRECT_MARK, inverted: true, ipv6: false };
/// A tunnel carries no IPv6, but cannot leak it either.
const IPV6_RULE: Rule = Rule { ipv6: true, ..RULE };

/// Keeps the flow known to the load balancer and the node's conntrack, so a server can speak first.
const KEEPALIVE_SECONDS: u16 = 25;

/// The leak guard comes first, so that a failure at any later step drops traffic rather than leaks it.
pub fn steer(spec: &NetworkSpec, name: &TunnelName, observed: &Observed) -> anyhow::Result<Vec<Step>> {
    let tunnels = spec.wanted_tunnels();
    for link in tunnels.keys().map(|tunnel| tunnel.link()) {
        let is_free = observed.links.get(&link).is_none_or(|link| link.ours);
        ensure!(is_free, "the pod already has a link {link} that other software made");
    }
    let own = OwnNetworks::find(observed, spec.address);
    let mut steps = Vec::new();
    steps.extend(observed.set_table(table(spec, own.as_ref())));
    // Loose, because an inbound packet's way back appears to be the tunnel.
    steps.extend(observed.set_sysctl(Sysctl::ReversePathFilter, "2"));

    for (tunnel, gateway) in &tunnels {
        steps.extend(open_tunnel(spec, *tunnel, gateway.as_ref(), &tunnel.name(name), observed));
    }

    let mut wanted = routes(spec, own.as_ref());
    wanted.retain(|route| observed.has_ipv6 || route.host().is_some());
    let destinations: BTreeSet<_> = wanted.iter().map(|route| route.destination).collect();
    steps.extend(wanted.into_iter().filter_map(|route| observed.set_route(route)));
    let stale = our_routes(observed).filter(|route| !destinations.contains(&route.destination));
    steps.extend(stale.map(Step::RemoveRoute));
    steps.extend(observed.add_rule(RULE));
    steps.extend(observed.add_rule(IPV6_RULE).filter(|_| observed.has_ipv6));
    for tunnel in TunnelId::ALL.into_iter().filter(|tunnel| !tunnels.contains_key(tunnel)) {
        let closing = close_tunnel(tunnel, name, observed);
        // While there is still something to show that it has to be done.
        steps.extend((!closing.is_empty()).then(|| tunnel.reset()));
        steps.extend(closing);
    }
    Ok(steps)
}

fn table(spec: &NetworkSpec, own: Option<&OwnNetworks>) -> Table {
    rules::table(&Contents {
        tunnelled: spec.tunnelled.clone(),
        direct: spec.direct.clone(),
        services: spec.services.clone(),
        permits: spec.permits.as_deref(),
        own,
    })
}

/// The first steps of a plan that may be taken at once, and the rest. The table and a new link each
/// wait tens of milliseconds for the kernel, and a link carries nothing until later steps.
pub fn split_preparations(steps: &[Step]) -> (&[Step], &[Step]) {
    let prepares =
        |step: &&Step| matches!(step, Step::SetTable(_) | Step::SetSysctl(..) | Step::CreateTunnel(_));
    steps.split_at(steps.iter().take_while(prepares).count())
}

fn open_tunnel(
    spec: &NetworkSpec,
    tunnel: TunnelId,
    gateway: Option<&Peer>,
    name: &TunnelName,
    observed: &Observed,
) -> Vec<Step> {
    let link = &name.link;
    let mut steps = observed.create_tunnel(name, &spec.key, 0);
    steps.extend(observed.bring_up(link, spec.mtu));
    steps.extend(observed.add_address(Address::single(link, spec.address)));

    let wanted = peers(gateway);
    let present = observed.devices.get(link).map(|device| device.peers.clone()).unwrap_or_default();
    if present != wanted {
        // Only a new peer starts a handshake, so a changed one is removed first.
        if !present.is_empty() {
            steps.push(Step::RemovePeers(name.clone(), present.into_keys().collect()));
        }
        if !wanted.is_empty() {
            steps.push(Step::AddPeers(name.clone(), wanted));
        }
    }
    let rule = tunnel.rule();
    let route = Route {
        table: rule.table,
        destination: Ipv4Net::default().into(),
        link: Some(link.clone()),
        via: None,
    };
    steps.extend(observed.set_route(route));
    steps.extend(observed.add_rule(rule));
    steps
}

fn close_tunnel(tunnel: TunnelId, first: &TunnelName, observed: &Observed) -> Vec<Step> {
    let has_link = observed.links.get(&tunnel.link()).is_some_and(|link| link.ours);
    let rule = observed.remove_rule(tunnel.rule());
    has_link.then(|| Step::DeleteTunnel(tunnel.name(first))).into_iter().chain(rule).collect()
}

/// The leak guard goes last, for the same reason.
pub fn remove(name: &TunnelName, observed: &Observed) -> Vec<Step> {
    let mut steps = unsteer(name, observed);
    steps.extend(observed.table.is_some().then_some(Step::DeleteTable));
    steps
}

/// If the leak guard was lost, what it covered is unknown, and one for everything takes its place.
pub fn close(name: &TunnelName, observed: &Observed) -> Vec<Step> {
    let mut steps = unsteer(name, observed);
    if !steps.is_empty() && !observed.table.as_ref().is_some_and(Listing::has_rules) {
        let tunnelled = Ranges::from_iter([IpNet::V4(Ipv4Net::default()), IpNet::V6(Ipv6Net::default())]);
        steps.insert(0, Step::SetTable(rules::table(&Contents { tunnelled, ..Contents::default() })));
    }
    steps
}

fn unsteer(name: &TunnelName, observed: &Observed) -> Vec<Step> {
    let mut steps = Vec::new();
    steps.extend([RULE, IPV6_RULE].into_iter().filter_map(|rule| observed.remove_rule(rule)));
    steps.extend(TunnelId::ALL.into_iter().flat_map(|tunnel| close_tunnel(tunnel, name, observed)));
    // The others went with the links.
    steps.extend(our_routes(observed).filter(|route| route.link.is_none()).map(Step::RemoveRoute));
    steps
}

pub fn peers(gateway: Option<&Peer>) -> BTreeMap<PublicKey, PeerConfig> {
    let peer = |gateway: &Peer| PeerConfig {
        allowed: vec![Ipv4Net::default()],
        endpoint: Some(gateway.endpoint.into()),
        keepalive_seconds: Some(KEEPALIVE_SECONDS),
    };
    gateway.map(|gateway| (gateway.public_key, peer(gateway))).into_iter().collect()
}

pub fn our_routes(observed: &Observed) -> impl Iterator<Item = Route> {
    observed.routes.iter().filter(|route| route.table == TABLE).cloned()
}

/// The longest prefix wins in a routing table, so a tunnelled range inside a direct one is left out.
fn routes(spec: &NetworkSpec, own: Option<&OwnNetworks>) -> Vec<Route> {
    let direct = match own {
        Some(own) => spec.direct.iter().chain(own.ranges.iter()).copied().collect(),
        None => spec.direct.clone(),
    };
    let route = |destination, link| Route { table: TABLE, destination, link, via: None };
    let thrown = direct.iter().map(|range| route(*range, None));
    let steered = spec.tunnelled.iter().filter(|range| !direct.covers(range));
    thrown.chain(steered.map(|range| route(*range, Some(spec.tunnel.link())))).collect()
}

#[cfg(test)]
mod tests;
