//! How pods share a gateway node: the limits that a gateway sets, and who is refused when something runs short.
//!
//! A pod may hold at most [`FACTOR`] times what is still free. So a pod alone gets nearly all, the heaviest is the first
//! to be refused, and something is always left for a newcomer.

pub mod spare;

use std::collections::{BTreeMap, BTreeSet};
use std::net::{Ipv4Addr, SocketAddrV4};

use hashbrown::{HashMap, HashSet};
use serde::{Deserialize, Serialize};
use spare::{Spare, Steering};

const FACTOR: u32 = 16;
/// NAT tries only a few hundred ports for a connection, so the last of a range are seldom found.
const USABLE_PERCENT: u64 = 95;
/// A pod that holds no more than one of this many parts is never refused.
const SMALL_SHARE: u32 = 256;

/// What each pod of a gateway may use on one node.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Limits {
    pub connections: Option<u32>,
    pub new_connections_a_second: Option<u32>,
    /// In each direction.
    pub bytes_a_second: Option<u32>,
}

/// Why a gateway node did not carry something. Records store a variant's number, so it must not change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Refusal {
    /// The destination is in the cluster, or on the node.
    Forbidden = 1,
    ConnectionLimit = 2,
    ConnectionRateLimit = 3,
    /// It drops packets, and refuses no connection.
    BandwidthLimit = 4,
    SourcePortsShort = 5,
    ConnectionTableShort = 6,
}

impl Refusal {
    /// Those by which a pod is held to its share.
    pub const LIMITS: [Self; 5] = [
        Self::ConnectionLimit,
        Self::ConnectionRateLimit,
        Self::BandwidthLimit,
        Self::SourcePortsShort,
        Self::ConnectionTableShort,
    ];

    pub fn numbered(number: u8) -> Option<Self> {
        Self::LIMITS.into_iter().chain([Self::Forbidden]).find(|refusal| *refusal as u8 == number)
    }

    /// Its name in metrics and in the kernel's counters.
    pub fn label(self) -> &'static str {
        match self {
            Self::Forbidden => "forbidden",
            Self::ConnectionLimit => "connections",
            Self::ConnectionRateLimit => "connection_rate",
            Self::BandwidthLimit => "bandwidth",
            Self::SourcePortsShort => "source_ports",
            Self::ConnectionTableShort => "connection_table",
        }
    }
}

/// The source ports for which some connections compete.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PortRange {
    pub translated: Ipv4Addr,
    pub destination: SocketAddrV4,
    pub protocol: u8,
    /// How many ports it has.
    pub size: u16,
}

impl PortRange {
    /// NAT takes a new source port from the range that the old one was in. `None` for a protocol without ports.
    pub fn of(translated: SocketAddrV4, destination: SocketAddrV4, protocol: u8) -> Option<Self> {
        let ports = match translated.port() {
            0 => return None,
            1..512 => 1..=511,
            512..1024 => 600..=1023,
            _ => 1024..=u16::MAX,
        };
        Some(Self { translated: *translated.ip(), destination, protocol, size: ports.len() as u16 })
    }
}

/// The pods that may begin no more connections, and where the others get their ports.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Refused {
    /// To the destination of a range.
    pub by_range: BTreeMap<PortRange, Vec<Ipv4Addr>>,
    pub everywhere: BTreeSet<Ipv4Addr>,
    pub steering: Steering,
}

/// How many entries of the connection table, and ports of each range, each pod holds.
#[derive(Default)]
pub struct Usage {
    /// So that a connection counts once, whether a listing or an event tells of it.
    ids: HashSet<u64>,
    entries: HashMap<Ipv4Addr, u32>,
    ports: BTreeMap<(PortRange, Ipv4Addr), u32>,
    /// The ranges in which a pod has more than a small share, and has just taken another port.
    growing: BTreeSet<PortRange>,
    spare: Spare,
}

impl Usage {
    pub fn add(&mut self, id: u64, pod: Ipv4Addr, range: Option<PortRange>, port: u16) {
        if !self.ids.insert(id) {
            return;
        }
        *self.entries.entry(pod).or_default() += 1;
        let Some(range) = range else { return };
        let held = self.ports.entry((range, pod)).or_default();
        *held += 1;
        self.spare.add((range, pod), port, *held);
        if *held > u32::from(range.size) / SMALL_SHARE {
            self.growing.insert(range);
        }
    }

    pub fn remove(&mut self, id: u64, pod: Ipv4Addr, range: Option<PortRange>, port: u16) {
        if !self.ids.remove(&id) {
            return;
        }
        let was_last = |held: &mut u32| {
            *held = held.saturating_sub(1);
            *held == 0
        };
        if self.entries.get_mut(&pod).is_some_and(was_last) {
            self.entries.remove(&pod);
        }
        let Some(key) = range.map(|range| (range, pod)) else { return };
        if self.ports.get_mut(&key).is_some_and(was_last) {
            self.ports.remove(&key);
        }
        self.spare.remove(key, port, self.ports.get(&key).copied().unwrap_or_default());
    }

    /// Whether the pod holds so much of the range that its neighbours are steered away from it.
    pub fn is_flood(&self, range: PortRange, pod: Ipv4Addr) -> bool {
        self.spare.floods.contains(&(range, pod))
    }

    /// Who is to be refused now, after `old` were. The table has room for `table_size` entries.
    pub fn refuse(&mut self, old: &Refused, table_size: u32) -> Refused {
        let mut new = Refused { steering: self.spare.steering(), ..Refused::default() };
        for range in std::mem::take(&mut self.growing).into_iter().chain(old.by_range.keys().copied()) {
            let holders = self.ports.range((range, Ipv4Addr::UNSPECIFIED)..=(range, Ipv4Addr::BROADCAST));
            let most = allowance(range.size.into(), holders.clone().map(|(_, held)| held).sum());
            let heavy = Vec::from_iter(holders.filter(|(_, held)| **held > most).map(|((_, pod), _)| *pod));
            if !heavy.is_empty() {
                new.by_range.insert(range, heavy);
            }
        }
        let used = u32::try_from(self.ids.len()).unwrap_or(u32::MAX);
        let most = allowance(table_size, used);
        if used > most {
            new.everywhere.extend(self.entries.iter().filter(|(_, held)| **held > most).map(|(pod, _)| pod));
        }
        new
    }
}

/// The most that one pod may hold of something of this size.
fn allowance(size: u32, used: u32) -> u32 {
    let usable = (u64::from(size) * USABLE_PERCENT / 100) as u32;
    usable.saturating_sub(used).saturating_mul(FACTOR).max(size / SMALL_SHARE)
}

#[cfg(test)]
mod tests;
