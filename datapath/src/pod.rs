//! A pod's end of the tunnel.
//!
//! The routes that the cluster's CNI made are left alone. A table of our own, consulted before
//! them, sends traffic into a tunnel; the *leak guard*, an nftables table, drops that traffic on any other link.
//! Either one alone prevents a leak.
//!
//! A [`NetworkSpec`] says what a pod's netns should hold, and [`PodNetns::converge`] makes it so. [`Failover`] edits
//! the spec as the [`GatewayEndpoints`] come and go.

mod choice;
mod counters;
mod failover;
mod locate;
mod own_networks;
mod plan;
mod policy;
mod recovery;
mod rules;
mod sockets;
mod spec;
mod stalls;
mod takeover;
mod traffic;
mod tunnel;

use std::collections::BTreeSet;
use std::fs::File;
use std::time::Duration;

use anyhow::Context;
use futures::future::join_all;
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep};

use crate::apply::{Site, with_retries};
use crate::netlink::Netlink;
use crate::nft::Listing;
use crate::state::{Observed, Step, TunnelName};
use crate::{Backend, Memory, Netns, WireGuard, conntrack, hash};
pub use choice::{GatewayEndpoints, NodeEndpoint};
use counters::Counters;
pub use failover::{Failover, Save, connect_new_pod};
pub use policy::{Permit, Ports, denied_packets};
pub use spec::{NetworkSpec, OtherGatewayTunnel, Peer, ServicePort};
pub use tunnel::TunnelId;

/// The first tunnel's name inside the pod.
pub const LINK: &str = "wg0";

/// The alias of a pod's loopback link once its containers may start. They can read it with no privilege.
pub const MAY_START: &str = "static-egress-ready";

/// Set on connections that have had a packet come in by the pod's own network, and so stay there.
/// A single bit, because service meshes use the low ones.
const DIRECT_MARK: u32 = 0x0020_0000;

/// A gateway learns a new pod's key within tens of milliseconds.
const EARLY_RETRIES: [Duration; 3] =
    [Duration::from_millis(10), Duration::from_millis(20), Duration::from_millis(70)];

/// Frees what a sandbox may hold outside its namespace, which need not exist any more: a link that
/// a crash left before it was moved, and the userspace engine's device.
pub async fn discard(host: &Netns, sandbox_id: &str, wireguard: &WireGuard) -> anyhow::Result<()> {
    let (first, netlink) = (first_tunnel_name(sandbox_id), Netlink::open(host).await?);
    for name in TunnelId::ALL.map(|tunnel| tunnel.name(&first).on_host) {
        netlink.delete_link(&name).await?;
        wireguard.release(&name).await;
    }
    Ok(())
}

fn first_tunnel_name(sandbox_id: &str) -> TunnelName {
    TunnelName { on_host: name_on_host(sandbox_id), link: LINK.to_owned() }
}

/// As much of the id's FNV-1a hash as fits in a link's name. Devices outlive the agent, so this
/// must never change.
fn name_on_host(sandbox_id: &str) -> String {
    let hash = hash::fnv1a(sandbox_id.bytes());
    format!("wg{:013x}", (hash ^ (hash >> 52)) & ((1 << 52) - 1))
}

/// One pod's network namespace, open for work.
pub struct PodNetns {
    host: Site,
    pod: Site,
    first_name: TunnelName,
    wireguard: WireGuard,
}

impl PodNetns {
    pub async fn open(
        host: &Netns,
        pod: &Netns,
        sandbox_id: &str,
        wireguard: &WireGuard,
    ) -> anyhow::Result<Self> {
        Ok(Self {
            host: Site::open(host).await?,
            pod: Site::open(pod).await?,
            first_name: first_tunnel_name(sandbox_id),
            wireguard: wireguard.clone(),
        })
    }

    /// Spares work if the same `memory` is given each time that this pod is opened.
    pub fn remembering(mut self, memory: &Memory) -> Self {
        self.pod.memory = memory.clone();
        self
    }

    /// Keeps the connections of a running pod on its own network, whatever is tunnelled later.
    /// Does nothing, and returns `false`, if the pod has a tunnel or a leak guard: any of them may be the tunnel's.
    pub async fn keep_open_connections(&self) -> anyhow::Result<bool> {
        let observed = self.pod.observe().await?;
        if observed.links.values().any(|link| link.ours)
            || observed.table.as_ref().is_some_and(Listing::has_elements)
        {
            return Ok(false);
        }
        // First, so that the table marks those that are opened meanwhile.
        self.apply(vec![Step::SetTable(rules::table(&Default::default()))]).await?;
        self.pod.netns.run(|| sockets::mark_all(|_, _| DIRECT_MARK)).await.map(|()| true)
    }

    /// Keeps one-way flows on the current tunnel, for a pod that is about to change gateways. If the next
    /// is on the same node, it would know them by the old gateway's address, and drop them.
    pub async fn keep_unanswered_flows(&self, spec: &NetworkSpec) -> anyhow::Result<()> {
        let spec = spec.clone();
        let pin = move || {
            let table = conntrack::Table::open()?;
            let flows = table.list(|flow| {
                let has_path = flow.mark & (tunnel::MARK_MASK | DIRECT_MARK) != 0;
                !flow.is_tcp && !has_path && spec.is_tunnelled(*flow.destination.ip()) && !flow.is_local
            })?;
            flows.iter().try_for_each(|flow| table.set_mark(flow, flow.mark | spec.tunnel.mark()))
        };
        self.pod.netns.run(pin).await
    }

    /// Brings the pod's netns to the spec, and returns how many steps that took.
    pub async fn converge(&self, spec: &NetworkSpec) -> anyhow::Result<usize> {
        // Each starts several threads, and a failover brings all of a node's pods here at once.
        static TURNS: Semaphore = Semaphore::const_new(8);
        let turn = TURNS.acquire().await?;
        let steps = self.plan(spec).await?;
        let _turn = match steps.first() {
            // A run of nft that is slow, or hangs, must not hold up the pods that need none.
            Some(Step::SetTable(table)) if !table.is_compiled() => {
                let table = table.clone();
                drop((turn, steps));
                table.compile().await.context("cannot write the nftables table")?;
                TURNS.acquire().await?
            }
            _ => match self.apply(steps).await {
                Ok(count) => return Ok(count),
                Err(_) => turn,
            },
        };
        with_retries(|| async { self.apply(self.plan(spec).await?).await }).await
    }

    pub async fn is_converged(&self, spec: &NetworkSpec) -> anyhow::Result<bool> {
        Ok(self.plan(spec).await?.is_empty())
    }

    async fn plan(&self, spec: &NetworkSpec) -> anyhow::Result<Vec<Step>> {
        with_retries(|| async { plan::steer(spec, &self.first_name, &self.observe().await?) }).await
    }

    /// Tells the pod's guard that its traffic now goes as it should.
    pub async fn let_start(&self) -> anyhow::Result<()> {
        self.pod.set_alias("lo", MAY_START).await.context("cannot let the pod start")
    }

    /// Returns the pod to its own network.
    pub async fn remove(&self) -> anyhow::Result<()> {
        self.take_down(plan::remove).await
    }

    /// Removes the tunnel from a pod that is ending, but keeps the leak guard: orphaned sockets go on
    /// retransmitting until the cluster's CNI has removed the pod's own link.
    pub async fn close(&self) -> anyhow::Result<()> {
        self.take_down(plan::close).await
    }

    async fn take_down(&self, plan: fn(&TunnelName, &Observed) -> Vec<Step>) -> anyhow::Result<()> {
        // The device is not read, so that a broken WireGuard engine cannot block this.
        with_retries(|| async { self.apply(plan(&self.first_name, &self.pod.observe().await?)).await })
            .await
            .map(drop)
    }

    pub async fn backend(&self, tunnel: TunnelId) -> anyhow::Result<Backend> {
        self.pod.backend(&tunnel.link()).await
    }

    /// Whether the tunnel has had a handshake. It allows a moment for one that has just been started.
    pub async fn is_connected(&self, tunnel: TunnelId) -> anyhow::Result<bool> {
        self.await_handshake(tunnel, Duration::from_millis(300)).await
    }

    /// Waits until the gateway has answered a new pod. The caller sets the deadline.
    ///
    /// WireGuard repeats a lost handshake only after 5 s, and the first one often reaches the
    /// gateway before our key does.
    pub async fn shake_hands(&self, gateway: &Peer) -> anyhow::Result<()> {
        for patience in EARLY_RETRIES {
            if self.await_handshake(TunnelId::default(), patience).await? {
                return Ok(());
            }
            self.force_handshake(TunnelId::default(), gateway, false).await?;
        }
        self.shake_hands_on(TunnelId::default(), gateway).await
    }

    /// From the second retry on the port is new too, which the load balancer may hash to another node.
    pub async fn shake_hands_on(&self, tunnel: TunnelId, gateway: &Peer) -> anyhow::Result<()> {
        let (mut patience, mut retried) = (Duration::from_millis(300), false);
        while !self.await_handshake(tunnel, patience).await? {
            self.force_handshake(tunnel, gateway, retried).await?;
            (patience, retried) = (Duration::from_secs(2).min(patience * 3 / 2), true);
        }
        Ok(())
    }

    /// Only a new peer starts a handshake at once, so the peer is made anew.
    async fn force_handshake(
        &self,
        tunnel: TunnelId,
        gateway: &Peer,
        from_new_port: bool,
    ) -> anyhow::Result<()> {
        let name = tunnel.name(&self.first_name);
        let mut steps = vec![Step::RemovePeers(name.clone(), vec![gateway.public_key])];
        steps.extend(from_new_port.then(|| Step::Rebind(name.clone())));
        steps.push(Step::AddPeers(name, plan::peers(Some(gateway))));
        self.apply(steps).await.map(drop)
    }

    async fn await_handshake(&self, tunnel: TunnelId, patience: Duration) -> anyhow::Result<bool> {
        let (control, deadline) =
            (self.pod.control(&tunnel.name(&self.first_name)).await?, Instant::now() + patience);
        while !control.has_shaken_hands().await? {
            if Instant::now() >= deadline {
                return Ok(false);
            }
            sleep(patience / 30).await;
        }
        Ok(true)
    }

    pub async fn reset_connections(&self, tunnel: TunnelId) -> anyhow::Result<()> {
        self.apply(vec![tunnel.reset()]).await.map(drop)
    }

    async fn busy_tunnels(&self) -> anyhow::Result<BTreeSet<TunnelId>> {
        let count = || {
            let mut busy = BTreeSet::new();
            conntrack::Table::open()?.each(|connection| {
                let is_on = |tunnel: &TunnelId| {
                    connection.is_open && connection.mark & tunnel::MARK_MASK == tunnel.mark()
                };
                busy.extend(TunnelId::ALL.into_iter().find(is_on));
            })?;
            Ok(busy)
        };
        self.pod.netns.run(count).await
    }

    async fn link_counters(&self) -> anyhow::Result<Counters> {
        self.pod.netns.run(|| Ok(Counters(File::open("/proc/thread-self/net/dev")?))).await
    }

    async fn observe(&self) -> anyhow::Result<Observed> {
        let tunnel_of = |name: &str| TunnelId::ALL.into_iter().find(|tunnel| tunnel.link() == name);
        self.pod
            .observe_with_devices(|name, link| {
                tunnel_of(name).filter(|_| link.ours).map(|tunnel| tunnel.name(&self.first_name))
            })
            .await
    }

    async fn apply(&self, steps: Vec<Step>) -> anyhow::Result<usize> {
        let apply = |step| self.pod.apply(step, &self.host, &self.wireguard);
        let (together, in_order) = plan::split_preparations(&steps);
        // Each to its end, so that none outlasts the undoing of another's failure.
        join_all(together.iter().map(apply)).await.into_iter().collect::<anyhow::Result<()>>()?;
        for step in in_order {
            apply(step).await?;
        }
        Ok(steps.len())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_name_on_the_host_is_fixed_and_depends_on_the_whole_id() {
        // FNV-1a of "a" is af63dc4c8601ec8c.
        assert_eq!(name_on_host("a"), "wg3dc4c8601e67a");
        let long = "0".repeat(63);
        assert_ne!(name_on_host(&format!("{long}1")), name_on_host(&format!("{long}2")));
    }
}
