//! Which claims become peers, and who wins where they clash.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashSet};
use std::net::Ipv4Addr;
use std::sync::Arc;

use egress_common::key::Key;
use egress_datapath::gateway::PeersByPort;
use egress_datapath::probe;

use super::Entry;
use crate::intent::Assignment;
use crate::peers::claim::Standing;

pub struct Ranked {
    /// Those that the assignment's tunnels lack.
    pub peers: PeersByPort,
    /// None clashes with a peer that is there or with a worker's probe, and no pod is in two tunnels.
    pub is_plain: bool,
}

/// Between equals, a key stays with its first holder, and an address goes to its latest, because addresses are
/// reused. `probe_addresses` has those of the probes that the assignment serves, and gets the new ones.
pub(super) fn rank<'a>(
    entries: impl Iterator<Item = (&'a Arc<Key>, &'a Entry)>,
    assignment: &Assignment,
    probe_addresses: &mut HashSet<Ipv4Addr>,
) -> Ranked {
    let mut claims = Vec::new();
    for (name, Entry { claim, standing, .. }) in entries {
        if let Some(standing) =
            standing.filter(|standing| claim.node.is_none() || *standing > Standing::Baseless)
        {
            let ports =
                claim.gateways.iter().flat_map(|gateway| assignment.ports_for(gateway, &name.namespace));
            claims.push((claim, standing, Vec::from_iter(ports)));
        }
    }
    claims.sort_by_key(|(claim, standing, _)| (Reverse(*standing), claim.created));
    let mut keys = HashSet::with_capacity(claims.len());
    claims.iter_mut().for_each(|(claim, _, ports)| ports.retain(|port| keys.insert((*port, claim.key))));
    claims.retain(|(.., ports)| !ports.is_empty());
    claims.sort_by_key(|(claim, standing, _)| (*standing, claim.created));
    claims.reverse();

    let tunnels = &assignment.intent.tunnels;
    let held = |port, key| tunnels.get(&port)?.pods.get(&key).copied();
    let mut taken: HashSet<_> =
        tunnels.values().flat_map(|tunnel| [tunnel.primary, tunnel.frontend, tunnel.secondary]).collect();
    taken.reserve(claims.len());
    let (mut pods, mut is_plain) = (BTreeMap::<u16, Vec<_>>::new(), true);
    for (claim, _, ports) in claims.iter().filter(|(claim, ..)| taken.insert(claim.address)) {
        for port in ports {
            is_plain &= ports.len() == 1 && held(*port, claim.key).is_none();
            pods.entry(*port).or_default().push((claim.key, claim.address));
        }
    }

    let mut peers =
        PeersByPort::from_iter(pods.into_iter().map(|(port, pods)| (port, BTreeMap::from_iter(pods))));
    for ((key, node), ports) in claims.iter().filter_map(|(claim, _, ports)| Some((claim.probe?, ports))) {
        for port in ports {
            let (address, new) = (probe::address(node, *port), peers.entry(*port).or_default());
            match held(*port, key).or(new.get(&key).copied()) {
                None if !taken.contains(&address) && probe_addresses.insert(address) => {
                    new.insert(key, address);
                }
                other => is_plain &= other == Some(address),
            }
        }
    }
    peers.retain(|_, peers| !peers.is_empty());
    Ranked { peers, is_plain }
}
