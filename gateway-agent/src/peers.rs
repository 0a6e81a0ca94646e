//! Which PodEndpoints to believe.
//!
//! An endpoint that a node wrote counts only if its Pod is on that node. One that names no node
//! came from an administrator or from kube-egress-gateway, and is checked only if it clashes.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;
use std::pin::pin;
use std::time::Duration;

use egress_common::api::PodEndpoint;
use egress_common::cache::{Cache, Key};
use egress_common::selection::parse_reference;
use egress_datapath::{PublicKey, probe};
use futures::StreamExt;
use ipnet::Ipv4Net;
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::jiff::Timestamp;
use kube::runtime::watcher::Config;
use kube::{Api, Client, ResourceExt};

use crate::intent::Assignment;

const PARALLEL_CHECKS: usize = 16;
/// The kernel's state is not repaired meanwhile.
const CHECK_DEADLINE: Duration = Duration::from_secs(2);
/// How many of the endpoints that were there when the agent started are checked in one pass.
const BACKLOG_PER_PASS: usize = 128;

#[derive(Clone, Debug, PartialEq)]
struct Claim {
    gateways: Vec<Key>,
    /// The pod has left its gateways, and only waits for its connections to end.
    is_leaving: bool,
    address: Ipv4Addr,
    key: PublicKey,
    created: Option<Timestamp>,
    node: Option<String>,
    pod_uid: Option<String>,
    /// The key of its node's probes, and that node's address.
    probe: Option<(PublicKey, Ipv4Addr)>,
}

impl Claim {
    /// No two pods can have one of these.
    fn seats(&self) -> impl Iterator<Item = (&Key, PublicKey)> {
        self.gateways.iter().map(|gateway| (gateway, self.key))
    }
}

/// In rising order of right to a contested address or key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Standing {
    /// Its pod is gone, has ended, or is elsewhere.
    Baseless,
    /// Its pod does not show this address, as is usual until the pod has started.
    Starting,
    /// Not checked, and it may well be carrying traffic.
    Presumed,
    /// Was starting, with no rival. It has probably started since.
    Unopposed,
    Confirmed,
}

/// The endpoints that may be served, by name.
#[derive(Default)]
struct Ledger {
    entries: BTreeMap<Key, (Claim, Standing)>,
    contested: BTreeSet<Key>,
    /// Deleted, but served while their pod runs. Foreground deletion takes them before it has ended.
    vanished: BTreeSet<Key>,
}

pub struct Peers {
    client: Client,
    claims: Cache<Claim>,
    ledger: Ledger,
}

impl Peers {
    /// What is there already is served at once, so that a restart interrupts nothing.
    pub async fn watch(client: &Client) -> Self {
        let claims = Cache::start(Api::all(client.clone()), Config::default(), read_claim).await;
        let presume = |(name, claim): (&Key, &Claim)| (name.clone(), (claim.clone(), Standing::Presumed));
        let ledger =
            Ledger { entries: claims.read().valid.iter().map(presume).collect(), ..Ledger::default() };
        Self { client: client.clone(), claims, ledger }
    }

    pub async fn changed(&mut self) {
        self.claims.changed().await;
    }

    /// Says whether there was anything in doubt, in which case it should be called again soon.
    pub async fn check(&mut self) -> bool {
        let doubtful = self.ledger.follow(&self.claims.read().valid);
        let any = !doubtful.is_empty();
        let read_pod = async |(name, claim): (Key, Claim)| {
            let pod = Api::<Pod>::namespaced(self.client.clone(), &name.namespace).get_opt(&name.name).await;
            (name, claim, pod)
        };
        let answers = futures::stream::iter(doubtful).map(read_pod).buffer_unordered(PARALLEL_CHECKS);
        let mut answers = pin!(answers.take_until(tokio::time::sleep(CHECK_DEADLINE)));
        let mut failure = None;
        while let Some((name, claim, pod)) = answers.next().await {
            match pod.map(|pod| judge(&claim, pod.as_ref())) {
                Ok(standing) => self.ledger.record(name, claim, standing),
                Err(error) => failure = Some(error),
            }
        }
        if let Some(error) = failure {
            tracing::warn!(%error, "cannot check a PodEndpoint against its pod");
        }
        any
    }

    pub fn admit(&self, assignment: &mut Assignment) {
        self.ledger.admit(assignment);
    }
}

impl Ledger {
    /// Returns the claims whose pod must be looked at, the most urgent first.
    fn follow(&mut self, claims: &BTreeMap<Key, Claim>) -> Vec<(Key, Claim)> {
        self.entries.retain(|name, (old, standing)| {
            let Some(new) = claims.get(name) else {
                return old.node.is_some() && !old.is_leaving && *standing != Standing::Baseless;
            };
            (old.created, old.is_leaving) = (new.created, new.is_leaving);
            old.gateways.clone_from(&new.gateways);
            // The pod goes on being served while its node's new probe, or its takeover, is checked.
            let is_taken_over = old.node.is_none() && new.node.is_some();
            if (old.probe != new.probe || is_taken_over) && *standing != Standing::Baseless {
                (old.probe, *standing) = (new.probe, Standing::Presumed);
                if is_taken_over {
                    (old.node, old.pod_uid) = (new.node.clone(), new.pod_uid.clone());
                }
            }
            old == new
        });
        let addresses = repeated(claims.values().map(|claim| claim.address));
        let keys = repeated(claims.values().flat_map(Claim::seats));
        self.contested.clear();
        let vanished = self.entries.iter().filter(|(name, _)| !claims.contains_key(name));
        let mut urgent: Vec<_> = vanished.map(|(name, (claim, _))| (name.clone(), claim.clone())).collect();
        self.vanished = urgent.iter().map(|(name, _)| name.clone()).collect();
        let mut backlog = Vec::new();
        for (name, claim) in claims {
            let is_contested =
                addresses.contains(&claim.address) || claim.seats().any(|seat| keys.contains(&seat));
            self.contested.extend(is_contested.then(|| name.clone()));
            let entry = || (name.clone(), claim.clone());
            match self.entries.get_mut(name).map(|(_, standing)| standing) {
                None if is_contested || claim.node.is_some() => urgent.push(entry()),
                None => drop(self.entries.insert(name.clone(), (claim.clone(), Standing::Presumed))),
                Some(Standing::Baseless) => {}
                Some(_) if is_contested => urgent.push(entry()),
                Some(Standing::Presumed) if claim.node.is_some() && backlog.len() < BACKLOG_PER_PASS => {
                    backlog.push(entry());
                }
                Some(_) => {}
            }
        }
        [urgent, backlog].concat()
    }

    fn record(&mut self, name: Key, claim: Claim, standing: Standing) {
        if self.vanished.contains(&name) && standing != Standing::Confirmed {
            self.entries.remove(&name);
            return;
        }
        let is_unopposed = standing == Standing::Starting && !self.contested.contains(&name);
        self.entries.insert(name, (claim, if is_unopposed { Standing::Unopposed } else { standing }));
    }

    /// Between equals, a key stays with its first holder, and an address goes to its latest, because
    /// addresses are reused.
    fn admit(&self, assignment: &mut Assignment) {
        let mut claims = Vec::new();
        for (name, (claim, standing)) in &self.entries {
            if claim.node.is_none() || *standing > Standing::Baseless {
                let ports =
                    claim.gateways.iter().filter_map(|gateway| assignment.port_for(gateway, &name.namespace));
                claims.push((claim, *standing, ports.collect::<Vec<_>>()));
            }
        }
        claims.sort_by_key(|(claim, standing, _)| (std::cmp::Reverse(*standing), claim.created));
        let mut keys = BTreeSet::new();
        claims.iter_mut().for_each(|(claim, _, ports)| ports.retain(|port| keys.insert((*port, claim.key))));
        claims.retain(|(.., ports)| !ports.is_empty());
        claims.sort_by_key(|(claim, standing, _)| (*standing, claim.created));

        let tunnels = &mut assignment.intent.tunnels;
        let mut taken: BTreeSet<_> =
            tunnels.values().flat_map(|tunnel| [tunnel.primary, tunnel.frontend, tunnel.secondary]).collect();
        for (claim, _, ports) in claims.iter().rev().filter(|(claim, ..)| taken.insert(claim.address)) {
            for port in ports {
                tunnels.entry(*port).and_modify(|tunnel| _ = tunnel.pods.insert(claim.key, claim.address));
            }
        }
        let probes = claims.iter().rev().filter_map(|(claim, _, ports)| Some((claim.probe?, ports)));
        for ((key, node), ports) in probes {
            for port in ports {
                if let Some(tunnel) = tunnels.get_mut(port).filter(|tunnel| !tunnel.pods.contains_key(&key))
                    && taken.insert(probe::address(node, *port))
                {
                    tunnel.pods.insert(key, probe::address(node, *port));
                }
            }
        }
    }
}

fn repeated<T: Ord + Copy>(all: impl Iterator<Item = T>) -> BTreeSet<T> {
    let mut seen = BTreeSet::new();
    all.filter(|item| !seen.insert(*item)).collect()
}

/// Anything wider than one address would take other pods' traffic.
fn read_claim(endpoint: PodEndpoint) -> Option<Claim> {
    let name = Key::of(&endpoint.metadata);
    let range = endpoint.spec.pod_ip_address.parse::<Ipv4Net>().ok();
    let address = range.filter(|range| range.prefix_len() == 32).map(|range| range.addr());
    let usable = |address: &Ipv4Addr| {
        !(address.is_unspecified()
            || address.is_loopback()
            || address.is_multicast()
            || probe::RANGE.contains(address))
    };
    let (Some(address), Ok(key)) = (address.filter(usable), endpoint.spec.pod_public_key.parse()) else {
        tracing::warn!(%name, "ignoring a PodEndpoint without one IPv4 address as a /32 and a valid key");
        return None;
    };
    let current = &endpoint.spec.static_gateway_configuration;
    let named = endpoint.spec.other_gateways.iter().chain([current]).filter(|text| !text.is_empty());
    let gateways: BTreeSet<_> = named.map(|text| parse_reference(&name.namespace, text)).collect();
    Some(Claim {
        gateways: gateways.into_iter().collect(),
        is_leaving: current.is_empty(),
        address,
        key,
        created: endpoint.creation_timestamp().map(|time| time.0),
        probe: endpoint
            .spec
            .probe
            .as_ref()
            .and_then(|probe| Some((probe.public_key.parse().ok()?, probe.node_address.parse().ok()?))),
        pod_uid: endpoint.owner_references().first().map(|owner| owner.uid.clone()),
        node: Some(endpoint.spec.node_name).filter(|node| !node.is_empty()),
    })
}

fn judge(claim: &Claim, pod: Option<&Pod>) -> Standing {
    let Some((pod, spec)) = pod.and_then(|pod| Some((pod, pod.spec.as_ref()?))) else {
        return Standing::Baseless;
    };
    let status = pod.status.as_ref();
    let hosts = status.into_iter().flat_map(|status| status.host_ips.iter().flatten());
    let host: Option<Ipv4Addr> = hosts.into_iter().find_map(|entry| entry.ip.parse().ok());
    let is_its_pod = claim.probe.zip(host).is_none_or(|((_, claimed), host)| claimed == host)
        && (claim.pod_uid.is_none() || claim.pod_uid == pod.metadata.uid)
        && (claim.node.is_none() || claim.node == spec.node_name)
        && spec.host_network != Some(true)
        && !matches!(status.and_then(|status| status.phase.as_deref()), Some("Succeeded" | "Failed"));
    let mut addresses = status.into_iter().flat_map(|status| status.pod_ips.iter().flatten());
    match (is_its_pod, addresses.any(|entry| entry.ip.parse() == Ok(claim.address))) {
        (false, _) => Standing::Baseless,
        (true, false) => Standing::Starting,
        (true, true) => Standing::Confirmed,
    }
}

#[cfg(test)]
mod tests;
