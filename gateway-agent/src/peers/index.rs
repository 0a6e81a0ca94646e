//! Which claims are served, and who wins where they clash.

mod newcomers;

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::hash::Hash;

use egress_common::cache::Key;
use egress_datapath::probe;

use super::claim::{Claim, Standing};
use crate::intent::Assignment;

/// How many of the endpoints that were there when the agent started are checked in one pass.
const BACKLOG_PER_PASS: usize = 128;

type Doubts = Vec<(Key, Claim)>;

/// The endpoints that may be served, by name.
#[derive(Default)]
pub struct PeerIndex {
    entries: BTreeMap<Key, (Claim, Standing)>,
    contested: BTreeSet<Key>,
    /// Deleted, but served while their pod runs. Foreground deletion takes them before it has ended.
    vanished: BTreeSet<Key>,
}

impl PeerIndex {
    pub fn presuming(claims: &BTreeMap<Key, Claim>) -> Self {
        let presume = |(name, claim): (&Key, &Claim)| (name.clone(), (claim.clone(), Standing::Presumed));
        Self { entries: claims.iter().map(presume).collect(), ..Self::default() }
    }

    /// Returns the claims whose pod must be looked at: now, and when there is time.
    pub fn follow(&mut self, claims: &BTreeMap<Key, Claim>) -> (Doubts, Doubts) {
        // Both are sorted by name, and walking them side by side is far cheaper than looking names up.
        let (mut ahead, mut urgent) = (claims.iter().peekable(), Vec::new());
        self.entries.retain(|name, (old, standing)| {
            while ahead.next_if(|(other, _)| *other < name).is_some() {}
            let Some((_, new)) = ahead.next_if(|(other, _)| *other == name) else {
                let stays = old.node.is_some() && !old.is_leaving && *standing != Standing::Baseless;
                urgent.extend(stays.then(|| (name.clone(), old.clone())));
                return stays;
            };
            (old.created, old.is_leaving) = (new.created, new.is_leaving);
            if old.gateways != new.gateways {
                old.gateways.clone_from(&new.gateways);
            }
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
        let addresses = repeated(claims.values().map(|claim| claim.address), claims.len());
        let keys = repeated(claims.values().flat_map(Claim::seats), claims.len());
        self.contested.clear();
        self.vanished = urgent.iter().map(|(name, _)| name.clone()).collect();
        let (mut backlog, mut presumed) = (Vec::new(), Vec::new());
        let mut known = self.entries.iter().filter(|(name, _)| !self.vanished.contains(name)).peekable();
        for (name, claim) in claims {
            let is_contested =
                addresses.contains(&claim.address) || claim.seats().any(|seat| keys.contains(&seat));
            self.contested.extend(is_contested.then(|| name.clone()));
            let entry = || (name.clone(), claim.clone());
            match known.next_if(|(other, _)| *other == name).map(|(_, (_, standing))| standing) {
                None if is_contested || claim.node.is_some() => urgent.push(entry()),
                None => presumed.push((name.clone(), (claim.clone(), Standing::Presumed))),
                Some(Standing::Baseless) => {}
                Some(_) if is_contested => urgent.push(entry()),
                Some(Standing::Presumed) if claim.node.is_some() && backlog.len() < BACKLOG_PER_PASS => {
                    backlog.push(entry());
                }
                Some(_) => {}
            }
        }
        self.entries.extend(presumed);
        (urgent, backlog)
    }

    pub fn record(&mut self, name: Key, claim: Claim, standing: Standing) {
        if self.vanished.contains(&name) && standing != Standing::Confirmed {
            self.entries.remove(&name);
            return;
        }
        let is_unopposed = standing == Standing::Starting && !self.contested.contains(&name);
        self.entries.insert(name, (claim, if is_unopposed { Standing::Unopposed } else { standing }));
    }

    /// Between equals, a key stays with its first holder, and an address goes to its latest, because
    /// addresses are reused.
    pub fn admit(&self, assignment: &mut Assignment) {
        let mut claims = Vec::new();
        for (name, (claim, standing)) in &self.entries {
            if claim.node.is_none() || *standing > Standing::Baseless {
                let ports =
                    claim.gateways.iter().flat_map(|gateway| assignment.ports_for(gateway, &name.namespace));
                claims.push((claim, *standing, ports.collect::<Vec<_>>()));
            }
        }
        claims.sort_by_key(|(claim, standing, _)| (std::cmp::Reverse(*standing), claim.created));
        let mut keys = HashSet::with_capacity(claims.len());
        claims.iter_mut().for_each(|(claim, _, ports)| ports.retain(|port| keys.insert((*port, claim.key))));
        claims.retain(|(.., ports)| !ports.is_empty());
        claims.sort_by_key(|(claim, standing, _)| (*standing, claim.created));

        let tunnels = &mut assignment.intent.tunnels;
        let mut taken: HashSet<_> =
            tunnels.values().flat_map(|tunnel| [tunnel.primary, tunnel.frontend, tunnel.secondary]).collect();
        taken.reserve(claims.len());
        let mut pods = BTreeMap::<_, Vec<_>>::new();
        for (claim, _, ports) in claims.iter().rev().filter(|(claim, ..)| taken.insert(claim.address)) {
            ports.iter().for_each(|port| pods.entry(port).or_default().push((claim.key, claim.address)));
        }
        for (port, tunnel) in tunnels.iter_mut() {
            tunnel.pods = pods.remove(port).into_iter().flatten().collect();
        }
        let probes = claims.iter().rev().filter_map(|(claim, _, ports)| Some((claim.probe?, ports)));
        for ((key, node), ports) in probes {
            for port in ports {
                let address = probe::address(node, *port);
                if !taken.contains(&address)
                    && let Some(tunnel) =
                        tunnels.get_mut(port).filter(|tunnel| !tunnel.pods.contains_key(&key))
                {
                    taken.insert(address);
                    tunnel.pods.insert(key, address);
                }
            }
        }
    }
}

fn repeated<T: Hash + Ord + Copy>(all: impl Iterator<Item = T>, expected: usize) -> BTreeSet<T> {
    let mut seen = HashSet::with_capacity(expected);
    all.filter(|item| !seen.insert(*item)).collect()
}

#[cfg(test)]
mod tests;
