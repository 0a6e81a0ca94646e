//! A short way to the index's answers for new endpoints that clash with nothing, as nearly all do.
//! The long way sorts and hashes every claim.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;

use egress_common::cache::Key;
use egress_datapath::gateway::Tunnel;
use egress_datapath::probe;
use egress_model::wireguard::PublicKey;

use super::{Claim, Doubts, PeerIndex, Standing};
use crate::intent::Assignment;

impl PeerIndex {
    /// In place of [`Self::follow`], if all that has changed is such a newcomer.
    pub fn newcomers(&self, changed: &BTreeSet<Key>, claims: &BTreeMap<Key, Claim>) -> Option<Doubts> {
        let newcomer = |name: &Key| {
            let claim = claims.get(name).filter(|claim| claim.node.is_some())?;
            let all = claims.values().chain(self.entries.values().map(|(claim, _)| claim));
            let holders = all.filter(|other| other.address == claim.address || other.key == claim.key);
            let is_known = self.entries.contains_key(name)
                || self.contested.contains(name)
                || self.vanished.contains(name);
            (!is_known && holders.count() == 1).then(|| (name.clone(), claim.clone()))
        };
        changed.iter().map(newcomer).collect()
    }

    /// After `false`, only [`Self::admit`] can tell who is served.
    pub fn admit_newcomers(&self, names: &BTreeSet<Key>, assignment: &mut Assignment) -> bool {
        names.iter().all(|name| {
            let Some((claim, _)) = self.entries.get(name).filter(|entry| entry.1 > Standing::Baseless) else {
                return true;
            };
            let ports =
                claim.gateways.iter().flat_map(|gateway| assignment.ports_for(gateway, &name.namespace));
            Vec::from_iter(ports).into_iter().all(|port| {
                let probe = claim.probe.map(|(key, node)| (key, probe::address(node, port)));
                let mut peers = [(claim.key, claim.address)].into_iter().chain(probe);
                peers.all(|peer| seat(&mut assignment.intent.tunnels, port, peer))
            })
        })
    }
}

/// Fails if its key or its address is another's.
fn seat(tunnels: &mut BTreeMap<u16, Tunnel>, port: u16, (key, address): (PublicKey, Ipv4Addr)) -> bool {
    if let Some(held) = tunnels.get(&port).and_then(|tunnel| tunnel.pods.get(&key)) {
        return *held == address;
    }
    let has_address = |tunnel: &Tunnel| {
        tunnel
            .pods
            .values()
            .chain([&tunnel.primary, &tunnel.frontend, &tunnel.secondary])
            .any(|held| *held == address)
    };
    !tunnels.values().any(has_address)
        && tunnels.get_mut(&port).map(|tunnel| tunnel.pods.insert(key, address)).is_some()
}
