//! Reading and changing one pod's netns.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::Context;
use egress_model::names::NameTarget;
use egress_model::pod::{Connections, Egress, EgressPlan, Port, TunnelId};
use egress_model::wireguard::Peer;
use futures::future::join_all;
use tokio::sync::{OnceCell, Semaphore};

use super::layout::{self, DIRECT_MARK, TUNNEL_MASK};
use super::{NetworkSpec, plan, rules, sockets};
use crate::apply::{Site, with_retries};
use crate::netlink::Netlink;
use crate::nft::expiring::{self, Key};
use crate::nft::learned::Sets;
use crate::nft::wire::Ruleset;
use crate::nft::{Listing, Memory};
use crate::state::{Observed, Step, TunnelName};
use crate::wireguard::Control;
use crate::{Backend, Netns, WireGuard, conntrack};

/// The alias of a pod's loopback link once its containers may start. They can read it with no privilege.
pub const MAY_START: &str = "static-egress-ready";

/// A look at a namespace with more routes is not kept: each pod would hold a copy of its gateway's ranges.
const MOST_KEPT_ROUTES: usize = 64;

/// Each pass starts several threads, and a failover brings all of a node's pods here at once.
static TURNS: Semaphore = Semaphore::const_new(8);
static URGENT_TURNS: Semaphore = Semaphore::const_new(8);

/// Frees what a sandbox's tunnels may hold outside its namespace, which need not exist any more: a link that
/// a crash left before it was moved, and the userspace engine's device.
pub async fn discard(
    host: &Netns,
    sandbox_id: &str,
    egress: &Egress,
    wireguard: &WireGuard,
) -> anyhow::Result<()> {
    let netlink = Netlink::open(host).await?;
    for tunnel in egress.tunnels.keys() {
        let name = layout::name(*tunnel, sandbox_id).on_host;
        netlink.delete_link(&name).await?;
        wireguard.release(&name).await;
    }
    Ok(())
}

/// One pod's network namespace, which it keeps alive.
pub struct PodNetns {
    host: Netns,
    pub(super) pod: Netns,
    pub(super) sandbox_id: String,
    wireguard: WireGuard,
    memory: Memory,
    /// Opened when it is first needed.
    site: OnceCell<Site>,
    /// What the last look found, if that left nothing to do and nothing has been applied since.
    settled: Mutex<Option<Observed>>,
}

/// How a pass goes about its work.
#[derive(Clone, Copy, Default)]
pub(super) struct Pass {
    /// The pod's traffic is waiting, so it does not queue behind idle pods.
    pub is_urgent: bool,
    /// The kernel has reported no change since the last pass. A look is most of a pass, and a change of the spec then needs none.
    pub is_undisturbed: bool,
}

/// A clone shares what has been read of the nftables table, and opens sockets of its own.
impl Clone for PodNetns {
    fn clone(&self) -> Self {
        Self {
            memory: self.memory.clone(),
            ..Self::new(&self.host, &self.pod, &self.sandbox_id, &self.wireguard)
        }
    }
}

impl PodNetns {
    pub fn new(host: &Netns, pod: &Netns, sandbox_id: &str, wireguard: &WireGuard) -> Self {
        Self {
            host: host.clone(),
            pod: pod.clone(),
            sandbox_id: sandbox_id.to_owned(),
            wireguard: wireguard.clone(),
            memory: Memory::default(),
            site: OnceCell::new(),
            settled: Mutex::default(),
        }
    }

    /// Frees the netlink sockets and their buffers until they are needed again.
    pub(super) fn close_sockets(&mut self) {
        self.site.take();
    }

    pub(super) async fn site(&self) -> anyhow::Result<&Site> {
        let open = async || {
            let mut site = Site::open(&self.pod).await?;
            site.memory = self.memory.clone();
            Ok(site)
        };
        self.site.get_or_try_init(open).await
    }

    fn settled(&self) -> MutexGuard<'_, Option<Observed>> {
        self.settled.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Keeps the connections of a running pod on its own network, whatever is tunnelled later.
    /// Does nothing, and returns `false`, if the pod has a tunnel or a leak guard: any of them may be the tunnel's.
    pub async fn keep_open_connections(&self) -> anyhow::Result<bool> {
        let observed = self.site().await?.observe().await?;
        if observed.links.values().any(|link| link.ours)
            || observed.table.as_ref().is_some_and(Listing::has_elements)
        {
            return Ok(false);
        }
        // First, so that the table marks those that are opened meanwhile.
        self.apply(vec![Step::SetTable(rules::table(&Default::default()))]).await?;
        self.pod.run(|| sockets::mark_all(|_, _| DIRECT_MARK)).await.map(|()| true)
    }

    /// What the DNS proxy has learned for the plan's gateways, as the pod's rules now see it.
    pub async fn name_targets(&self, plan: &EgressPlan) -> anyhow::Result<BTreeMap<IpAddr, NameTarget>> {
        if !plan.has_names() {
            return Ok(BTreeMap::new());
        }
        let targets = plan.gateways().cloned().map(NameTarget::Via).chain([NameTarget::Excluded]);
        let targets = BTreeMap::from_iter(targets.map(|target| (layout::number_of(&target), target)));
        let learned = self.pod.run(|| Ok(Sets::open()?.read()?)).await?;
        Ok(learned
            .into_iter()
            .filter_map(|(address, number)| Some((address, targets.get(&number)?.clone())))
            .collect())
    }

    pub(super) async fn pin_unanswered_flows(&self, egress: Egress) -> anyhow::Result<()> {
        let names = self.name_targets(&egress.plan).await?;
        let tunnel_for = move |flow: &conntrack::Connection| {
            let destination = (*flow.destination.ip()).into();
            let (tunnel, peer) =
                egress.active(egress.plan.gateway_for(destination, names.get(&destination))?)?;
            peer.map(|_| tunnel)
        };
        let pin = move || {
            let table = conntrack::Table::open()?;
            let has_no_path = |mark: u32| mark & (TUNNEL_MASK | DIRECT_MARK) == 0;
            for flow in table.list(|flow| !flow.is_tcp && !flow.is_local && has_no_path(flow.mark))? {
                if let Some(tunnel) = tunnel_for(&flow) {
                    table.set_mark(&flow, flow.mark | layout::mark(tunnel))?;
                }
            }
            Ok(())
        };
        self.pod.run(pin).await
    }

    /// Brings the pod's netns to the spec, and returns how many steps that took.
    pub async fn converge(&self, spec: &NetworkSpec) -> anyhow::Result<usize> {
        self.converge_in(Pass::default(), spec).await
    }

    pub(super) async fn converge_in(&self, pass: Pass, spec: &NetworkSpec) -> anyhow::Result<usize> {
        let turns = if pass.is_urgent { &URGENT_TURNS } else { &TURNS };
        let settled = self.settled().take().filter(|_| pass.is_undisturbed);
        let mut turn = turns.acquire().await?;
        let mut steps = self.plan_from(settled.as_ref(), spec).await?;
        // A run of nft that is slow, or hangs, must not hold up the pods that need none.
        if let Some(Step::SetTable(table)) = steps.first()
            && !table.is_compiled()
        {
            let table = table.clone();
            drop((turn, steps));
            table.compile().await.context("cannot write the nftables table")?;
            turn = turns.acquire().await?;
            steps = self.plan_from(settled.as_ref(), spec).await?;
        }
        let outcome = match self.apply(steps).await {
            Err(_) => with_retries(|| async { self.apply(self.plan(spec).await?).await }).await,
            applied => applied,
        };
        drop(turn);
        outcome
    }

    async fn plan_from(&self, settled: Option<&Observed>, spec: &NetworkSpec) -> anyhow::Result<Vec<Step>> {
        match settled.map(|settled| plan::converge(spec, &self.sandbox_id, settled)) {
            Some(Ok(steps)) if !steps.is_empty() => Ok(steps),
            // Only a look can show that there is nothing to do: the kernel reports no change of a WireGuard device.
            _ => self.plan(spec).await,
        }
    }

    pub async fn is_converged(&self, spec: &NetworkSpec) -> anyhow::Result<bool> {
        Ok(self.plan(spec).await?.is_empty())
    }

    async fn plan(&self, spec: &NetworkSpec) -> anyhow::Result<Vec<Step>> {
        let look = || async {
            let observed = self.observe().await?;
            let steps = plan::converge(spec, &self.sandbox_id, &observed)?;
            let is_small = observed.routes.len() + observed.main_ipv6_routes.len() <= MOST_KEPT_ROUTES;
            *self.settled() = (steps.is_empty() && is_small).then_some(observed);
            Ok(steps)
        };
        with_retries(look).await
    }

    /// Lets the pod's `egress-guard` init container exit, since its traffic now goes as it should.
    pub async fn let_start(&self) -> anyhow::Result<()> {
        self.site().await?.set_alias("lo", MAY_START).await.context("cannot let the pod start")
    }

    /// Returns the pod to its own network.
    pub async fn remove(&self) -> anyhow::Result<()> {
        self.take_down(plan::remove).await
    }

    /// Removes the tunnels from a pod that is ending, but keeps the leak guard: orphaned sockets go on
    /// retransmitting until the cluster's CNI has removed the pod's own link.
    pub async fn close(&self) -> anyhow::Result<()> {
        self.take_down(plan::close).await
    }

    async fn take_down(&self, plan: fn(&str, &Observed) -> Vec<Step>) -> anyhow::Result<()> {
        // The devices are not read, so that a broken WireGuard engine cannot block this.
        let site = self.site().await?;
        with_retries(|| async { self.apply(plan(&self.sandbox_id, &site.observe().await?)).await })
            .await
            .map(drop)
    }

    pub async fn backend(&self, tunnel: TunnelId) -> anyhow::Result<Backend> {
        self.site().await?.backend(&layout::link(tunnel)).await
    }

    /// Whether the tunnel's peer has had a handshake.
    pub async fn has_handshake(&self, tunnel: TunnelId) -> anyhow::Result<bool> {
        self.control(tunnel).await?.has_shaken_hands().await
    }

    /// Only a new peer starts a handshake at once, so the peer is made anew.
    pub(super) async fn force_handshake(
        &self,
        tunnel: TunnelId,
        peer: Peer,
        port: Port,
    ) -> anyhow::Result<()> {
        let name = self.name(tunnel);
        let mut steps = vec![Step::RemovePeers(name.clone(), vec![peer.public_key])];
        if port == Port::New {
            steps.push(Step::Rebind(name.clone()));
        }
        steps.push(Step::AddPeers(name, plan::peers(Some(peer))));
        self.apply(steps).await.map(drop)
    }

    pub async fn reset_connections(&self, tunnel: TunnelId) -> anyhow::Result<()> {
        self.apply(vec![layout::reset(tunnel)]).await.map(drop)
    }

    /// The tunnels that have open connections.
    pub(super) async fn scan_conntrack(&self) -> anyhow::Result<BTreeSet<TunnelId>> {
        let scan = || {
            let mut marks = BTreeSet::new();
            conntrack::Table::open()?.each(|connection| {
                if connection.is_open {
                    marks.insert(connection.mark & TUNNEL_MASK);
                }
            })?;
            Ok(TunnelId::all().filter(|tunnel| marks.contains(&layout::mark(*tunnel))).collect())
        };
        self.pod.run(scan).await
    }

    /// The open connections to these ports that have a tunnel, or may get one.
    pub(super) async fn list_connections(&self, ports: Vec<u16>) -> anyhow::Result<Connections> {
        let list = move || {
            let mut found = Connections::new();
            conntrack::Table::open()?.each(|flow| {
                if flow.is_open && !flow.is_local && ports.contains(&flow.destination.port()) {
                    let mark = flow.mark & (TUNNEL_MASK | DIRECT_MARK);
                    let tunnel = TunnelId::all().find(|tunnel| layout::mark(*tunnel) == mark);
                    found.extend((tunnel.is_some() || mark == 0).then_some((flow.destination, tunnel)));
                }
            })?;
            Ok(found)
        };
        self.pod.run(list).await
    }

    /// Drops new TCP connections to just these tunnels and ports, for a few seconds at most.
    pub async fn hold_connections(&self, ports: &[(TunnelId, u16)]) -> anyhow::Result<()> {
        let ports = Vec::from_iter(ports.iter().map(|(tunnel, port)| (layout::link(*tunnel), *port)));
        let keys = ports.iter().map(|(link, port)| Key::of_link(link).with(&port.to_be_bytes())).collect();
        self.pod.run(move || expiring::replace(&Ruleset::open()?, &[(super::rules::HELD, keys)])).await
    }

    pub(super) fn name(&self, tunnel: TunnelId) -> TunnelName {
        layout::name(tunnel, &self.sandbox_id)
    }

    pub(super) async fn control(&self, tunnel: TunnelId) -> anyhow::Result<Control> {
        self.site().await?.control(&self.name(tunnel)).await
    }

    pub(super) async fn observe(&self) -> anyhow::Result<Observed> {
        let site = self.site().await?;
        site.observe_with_devices(|name, link| {
            Some(self.name(layout::tunnel_with_link(name).filter(|_| link.ours)?))
        })
        .await
    }

    pub(super) async fn apply(&self, steps: Vec<Step>) -> anyhow::Result<usize> {
        if !steps.is_empty() {
            self.settled().take();
        }
        let site = self.site().await?;
        let apply = |step| site.apply(step, &self.host, &self.wireguard);
        let (together, in_order) = plan::split_preparations(&steps);
        // Each to its end, so that none outlasts the undoing of another's failure.
        join_all(together.iter().map(apply)).await.into_iter().collect::<anyhow::Result<()>>()?;
        for step in in_order {
            apply(step).await?;
        }
        Ok(steps.len())
    }
}
