//! A gateway node: one namespace that holds every gateway's WireGuard link and does the SNAT,
//! joined to the host by a veth pair. The layout and its names are kube-egress-gateway's.
//!
//! A [`Tracker`] follows the connections that cross it, for records and for fairness.

mod controls;
mod order;
mod plan;
mod rules;
mod stalls;
mod takeover;
mod tracker;
mod tracking;
mod usage;

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;
use std::path::PathBuf;

use anyhow::Context;
use ipnet::Ipv4Net;

use crate::apply::{Site, with_retries};
use crate::firewall::{HOST_VETH, Which};
pub use crate::nft::Count;
use crate::nft::Uncompilable;
use crate::state::{Observed, Step, TunnelName};
use crate::{Backend, Netns, WireGuard, conntrack};
pub use controls::Controls;
use egress_model::wireguard::{PrivateKey, PublicKey};
use plan::Side;
pub use stalls::{PeerId, StallDetector};
pub use tracker::{Event, Flow, Totals, Tracker, Wakeup, each_flow, now};
pub use tracking::size_table;
pub use usage::{AddressUse, ConntrackScan, Counts, TunnelCounts};

pub const DEFAULT_NAMESPACE_PATH: &str = "/var/run/netns/ns-static-egress-gateway";
const INNER_VETH: &str = "host0";

/// What the node should serve.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Intent {
    /// By UDP port.
    pub tunnels: BTreeMap<u16, Tunnel>,
    /// Some gateway could not be read, so tunnels that are not listed may still be wanted.
    pub incomplete: bool,
    /// The cluster's own ranges, which no tunnel may reach. They may overlap.
    pub forbidden: Vec<Ipv4Net>,
    /// Gateways' addresses on this node, with or without a tunnel. None of the node's own pods may use one.
    pub reserved: BTreeSet<Ipv4Addr>,
    pub controls: Controls,
}

/// One gateway on this node.
#[derive(Clone, Debug, PartialEq)]
pub struct Tunnel {
    pub key: PrivateKey,
    /// The node's own address.
    pub primary: Ipv4Addr,
    /// The load balancer's address, to which pods send.
    pub frontend: Ipv4Addr,
    /// The address that pods' traffic is translated to.
    pub secondary: Ipv4Addr,
    /// With the workers that probe the tunnel. No address may have two keys on a node, but a pod
    /// that is changing gateways is in both their tunnels.
    pub pods: BTreeMap<PublicKey, Ipv4Addr>,
}

/// The keys and addresses of some peers, by the port of their tunnel.
pub type PeersByPort = BTreeMap<u16, BTreeMap<PublicKey, Ipv4Addr>>;

/// How a pass went.
#[derive(Debug, Default)]
pub struct Outcome {
    /// Tunnels that are not working, by port. All others are.
    pub failed: BTreeMap<u16, anyhow::Error>,
    pub backend: Option<Backend>,
    pub steps: usize,
    /// The bytes that had come from each peer, for a [`StallDetector`].
    pub received: BTreeMap<PeerId, u64>,
    /// Why some of the intent's controls are not in force.
    pub lacking: Option<String>,
}

/// The context of an error that says nothing about the tunnels: they are as they were.
#[derive(Debug)]
pub struct Unseen;

impl std::fmt::Display for Unseen {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("cannot look at the node")
    }
}

pub fn link_name(port: u16) -> String {
    format!("wg-{port}")
}

fn port_of(link: &str) -> Option<u16> {
    link.strip_prefix("wg-")?.parse().ok()
}

fn tunnel_name(port: u16) -> TunnelName {
    TunnelName { on_host: link_name(port), link: link_name(port) }
}

pub struct Node {
    pub host: Netns,
    pub namespace_path: PathBuf,
    pub wireguard: WireGuard,
}

impl Node {
    /// Fails as a whole only if something that all tunnels share cannot be put right.
    pub async fn converge(&self, intent: &Intent) -> anyhow::Result<Outcome> {
        self.converge_with(intent, &async |_| {}).await
    }

    /// It calls `before_admitting` with the gateway namespace once the pods that have left, and their connections, are
    /// gone, and before a new one can connect.
    pub async fn converge_with(
        &self,
        intent: &Intent,
        before_admitting: &impl AsyncFn(&Netns),
    ) -> anyhow::Result<Outcome> {
        let (mut intent, mut lacking) = (Cow::Borrowed(intent), None);
        loop {
            let outcome = with_retries(|| self.converge_once(&intent, before_admitting)).await;
            // A kernel that lacks the module for one gateway's limit must still carry them all.
            match (outcome, intent.controls.fewer()) {
                (Err(error), Some(fewer)) if error.is::<Uncompilable>() => {
                    (intent.to_mut().controls, lacking) = (fewer, Some(format!("{error:#}")));
                }
                (outcome, _) => return outcome.map(|outcome| Outcome { lacking, ..outcome }),
            }
        }
    }

    /// Adds peers whose addresses are new to a node that has converged. Unlike a whole pass, its cost does not
    /// depend on how many the node has.
    pub async fn admit(&self, new: &PeersByPort) -> anyhow::Result<()> {
        self.apply_inside(plan::peers::admit_new(new)).await
    }

    /// The same for taking away peers that share their address with no other, and their connections.
    pub async fn evict(&self, gone: &PeersByPort) -> anyhow::Result<()> {
        self.apply_inside(plan::peers::evict(gone)).await
    }

    async fn apply_inside(&self, steps: Vec<Step>) -> anyhow::Result<()> {
        if steps.is_empty() {
            return Ok(());
        }
        let namespace = Netns::open(&self.namespace_path)?.context("the gateway namespace is gone")?;
        let (host, inner) = tokio::try_join!(Site::open(&self.host), Site::open(&namespace))?;
        for step in steps {
            inner.apply(&step, &host.netns, &self.wireguard).await?;
        }
        Ok(())
    }

    /// How many connections are open, by the secondary address that they leave from.
    pub async fn connections(&self) -> anyhow::Result<BTreeMap<Ipv4Addr, u32>> {
        let Some(namespace) = Netns::open(&self.namespace_path)? else {
            return Ok(BTreeMap::new());
        };
        let count = || {
            let mut counts = BTreeMap::new();
            conntrack::Table::open()?.each(|connection| {
                if tracking::holds_a_drain(&connection) {
                    *counts.entry(connection.translated).or_default() += 1;
                }
            })?;
            Ok(counts)
        };
        namespace.run(count).await
    }

    async fn converge_once(
        &self,
        intent: &Intent,
        before_admitting: &impl AsyncFn(&Netns),
    ) -> anyhow::Result<Outcome> {
        if intent.tunnels.is_empty() {
            let steps =
                if intent.incomplete { self.reserve(intent).await? } else { self.remove(intent).await? };
            return Ok(Outcome { steps, ..Outcome::default() });
        }
        let namespace = match Netns::open(&self.namespace_path)? {
            Some(namespace) => namespace,
            None => Netns::create(&self.namespace_path).await?,
        };
        let (host, inner) =
            tokio::try_join!(Site::open(&self.host), Site::open(&namespace)).context(Unseen)?;
        let on_host = host.observe_with_chains(Which::Dropping).await.context(Unseen)?;
        let mut inside =
            inner.observe_with_devices(|link, _| port_of(link).map(tunnel_name)).await.context(Unseen)?;
        let devices = inside.devices.iter_mut().filter_map(|(link, device)| Some((port_of(link)?, device)));
        let received = devices
            .flat_map(|(port, device)| {
                std::mem::take(&mut device.received).into_iter().map(move |(key, bytes)| ((port, key), bytes))
            })
            .collect();
        let steps = plan::serve(intent, on_host, inside)?;

        let mut outcome = Outcome { steps: steps.len(), received, ..Outcome::default() };
        let prepare = async || {
            tracking::set_timeouts(&namespace).await;
            before_admitting(&namespace).await;
        };
        let first_admission = steps.iter().position(|planned| matches!(planned.step, Step::AddPeers(..)));
        for (index, planned) in steps.iter().enumerate() {
            if Some(index) == first_admission {
                prepare().await;
            }
            if planned.port.is_some_and(|port| outcome.failed.contains_key(&port)) {
                continue;
            }
            let site = if planned.side == Side::Host { &host } else { &inner };
            if let Err(error) = site.apply(&planned.step, &host.netns, &self.wireguard).await {
                let Some(port) = planned.port else { return Err(error) };
                outcome.failed.insert(port, error);
            }
        }
        if first_admission.is_none() {
            prepare().await;
        }
        tracking::choose_events(&namespace, intent.controls.is_tracked).await;
        for planned in &steps {
            if let Step::DeleteTunnel(tunnel) = &planned.step
                && let Some(port) = port_of(&tunnel.link).filter(|port| !intent.tunnels.contains_key(port))
            {
                usage::forget(&namespace, port).await;
            }
        }
        if let Some(port) = intent.tunnels.keys().find(|port| !outcome.failed.contains_key(port)) {
            outcome.backend = Some(inner.backend(&link_name(*port)).await?);
        }
        if outcome.backend == Some(Backend::Kernel) && !steps.is_empty() {
            order::keep(&self.host).await;
        }
        Ok(outcome)
    }

    /// Guards the intent's reserved addresses, and leaves all else as it is.
    async fn reserve(&self, intent: &Intent) -> anyhow::Result<usize> {
        if intent.reserved.is_empty() {
            return Ok(0);
        }
        let host = Site::open(&self.host).await.context(Unseen)?;
        let inside = match Netns::open(&self.namespace_path)? {
            Some(namespace) => {
                Site::open(&namespace).await.context(Unseen)?.observe().await.context(Unseen)?
            }
            None => Observed::default(),
        };
        let steps = plan::reserved::without_tunnels(intent, &host.observe().await.context(Unseen)?, &inside);
        for step in &steps {
            host.apply(step, &host.netns, &self.wireguard).await?;
        }
        Ok(steps.len())
    }

    /// Leaves the node as it was before its first gateway, but for the guard of reserved addresses.
    async fn remove(&self, intent: &Intent) -> anyhow::Result<usize> {
        let host = Site::open(&self.host).await?;
        let mut count = 0;
        if let Some(namespace) = Netns::open(&self.namespace_path)? {
            let inner = Site::open(&namespace).await?;
            // The kernel destroys a namespace lazily, and would hold the UDP ports until then.
            for port in inner.observe().await?.links.keys().filter_map(|link| port_of(link)) {
                let step = Step::DeleteTunnel(tunnel_name(port));
                inner.apply(&step, &host.netns, &self.wireguard).await?;
                count += 1;
            }
        }
        let on_host = host.observe_with_chains(Which::All).await?;
        for step in plan::reserved::without_tunnels(intent, &on_host, &Observed::default()) {
            host.apply(&step, &host.netns, &self.wireguard).await?;
            count += 1;
        }
        Netns::remove(&self.namespace_path)?;
        Ok(count)
    }
}
