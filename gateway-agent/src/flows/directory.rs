//! Which pod has each address now, and which gateway each tunnel.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Instant;

use egress_datapath::probe;
use egress_model::wireguard::PublicKey;
use hashbrown::{HashMap, HashSet};

use super::entry::{Exit, Pod};

/// The pod that has an address.
#[derive(Clone, Debug, PartialEq)]
pub struct Holder {
    pub key: PublicKey,
    pub pod: Arc<Pod>,
    /// The address of its node.
    pub worker: Option<Ipv4Addr>,
    /// Whether its Pod has been read. Until then its workload is unknown.
    pub is_checked: bool,
}

#[derive(Default)]
pub struct Directory {
    /// Each with the time at which it got the address.
    holders: HashMap<Ipv4Addr, (Holder, Instant)>,
    /// By the tunnel's port, and by its address.
    exits: BTreeMap<u16, Arc<Exit>>,
    exits_by_address: HashMap<Ipv4Addr, Arc<Exit>>,
}

/// What a directory lacks. `None` takes an entry out.
#[derive(Default)]
pub struct Changes {
    holders: Vec<(Ipv4Addr, Option<Holder>)>,
    exits: Vec<(u16, Option<Exit>)>,
    /// Whether a pod or a tunnel leaves.
    pub replaces_any: bool,
}

impl Directory {
    pub fn holder(&self, address: &Ipv4Addr) -> Option<&(Holder, Instant)> {
        self.holders.get(address)
    }

    pub fn exit_of_tunnel(&self, port: u16) -> Option<&Arc<Exit>> {
        self.exits.get(&port)
    }

    pub fn exit_with(&self, address: &Ipv4Addr) -> Option<&Arc<Exit>> {
        self.exits_by_address.get(address)
    }

    pub fn changes(
        &self,
        peers: impl Iterator<Item = (PublicKey, Ipv4Addr)>,
        describe: impl Fn(PublicKey, Ipv4Addr) -> Option<Holder>,
        exits: &BTreeMap<u16, Exit>,
        is_whole: bool,
    ) -> Changes {
        let (mut changes, mut served) = (Changes::default(), HashSet::new());
        for (key, address) in
            peers.filter(|(_, address)| !probe::RANGE.contains(address) && served.insert(*address))
        {
            let old = self.holders.get(&address).map(|(holder, _)| holder);
            if old.is_some_and(|old| old.key == key && old.is_checked) {
                continue;
            }
            let new = describe(key, address);
            if new.as_ref() != old {
                changes.replaces_any |= old.is_some_and(|old| old.key != key);
                changes.holders.push((address, new));
            }
        }
        for (port, exit) in
            exits.iter().filter(|(port, exit)| self.exits.get(port).map(Arc::as_ref) != Some(exit))
        {
            changes.replaces_any |= self.exits.contains_key(port);
            changes.exits.push((*port, Some(exit.clone())));
        }
        if is_whole {
            let before = changes.holders.len() + changes.exits.len();
            let gone = self.holders.keys().filter(|address| !served.contains(*address));
            changes.holders.extend(gone.map(|address| (*address, None)));
            changes
                .exits
                .extend(self.exits.keys().filter(|port| !exits.contains_key(port)).map(|port| (*port, None)));
            changes.replaces_any |= changes.holders.len() + changes.exits.len() > before;
        }
        changes
    }

    pub fn forget(&mut self, address: &Ipv4Addr) {
        self.holders.remove(address);
    }

    pub fn apply(&mut self, changes: Changes) {
        for (address, new) in changes.holders {
            let old = self.holders.remove(&address);
            if let Some(new) = new {
                let since =
                    old.filter(|(old, _)| old.key == new.key).map_or_else(Instant::now, |(_, since)| since);
                self.holders.insert(address, (new, since));
            }
        }
        for (port, new) in changes.exits {
            if let Some(old) = self.exits.remove(&port) {
                self.exits_by_address.retain(|_, other| !Arc::ptr_eq(other, &old));
            }
            if let Some(new) = new.map(Arc::new) {
                self.exits_by_address.insert(new.private_address, Arc::clone(&new));
                self.exits.insert(port, new);
            }
        }
    }
}
