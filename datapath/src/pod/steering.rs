//! How a pod's traffic should be steered. The agent stores this, so a new field needs a default.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr, SocketAddrV4};

use serde::{Deserialize, Serialize};

use super::choice::{Position, Ways};
use super::{Lane, Permit};
use crate::{PrivateKey, PublicKey, Ranges, Shared};

/// An address, an IP protocol's number and a port.
pub type ServicePort = (Ipv4Addr, u8, u16);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Steering {
    pub address: Ipv4Addr,
    pub key: PrivateKey,
    pub mtu: u32,
    /// Destinations that leave by the gateway or not at all. IPv6 among them is rejected.
    pub tunnelled: Ranges,
    /// Destinations that stay on the pod's own network, even if they are in `tunnelled`.
    pub direct: Ranges,
    /// Ports that stay there too, because the node turns them into a Service's. None is listed twice.
    #[serde(default)]
    pub services: Shared<ServicePort>,
    /// Where new connections go. While this is `None`, tunnelled traffic is dropped.
    pub gateway: Option<Gateway>,
    /// The lane that leads there.
    #[serde(default)]
    pub lane: Lane,
    /// Other nodes of the gateway, on which the pod may still have connections.
    #[serde(default)]
    pub old_lanes: BTreeMap<Lane, SocketAddrV4>,
    /// Gateways that the pod has left, or is about to move to.
    #[serde(default)]
    pub other_lanes: BTreeMap<Lane, OtherLane>,
    /// Leads nowhere yet. The kernel takes tens of milliseconds to move a link into a pod, and moves one at
    /// a time, so a failover of many pods must find theirs made.
    #[serde(default)]
    pub spare_lane: Option<Lane>,
    /// The only connections that may be opened through a tunnel. `None` allows all.
    #[serde(default)]
    pub permits: Option<Vec<Permit>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Gateway {
    pub public_key: PublicKey,
    pub endpoint: SocketAddrV4,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct OtherLane {
    /// Whatever the caller calls the gateway.
    pub name: String,
    pub gateway: Gateway,
}

impl Steering {
    /// With a new key. It leaves all traffic on the pod's own network.
    pub fn new(address: Ipv4Addr, mtu: u32) -> Self {
        Self {
            address,
            key: PrivateKey::generate(),
            mtu,
            tunnelled: Ranges::default(),
            direct: Ranges::default(),
            services: Shared::default(),
            gateway: None,
            lane: Lane::default(),
            old_lanes: BTreeMap::new(),
            other_lanes: BTreeMap::new(),
            spare_lane: None,
            permits: None,
        }
    }

    /// How many ranges and ports the kernel holds for it.
    pub fn entries(&self) -> usize {
        let size = |permit: &Permit| {
            permit.destinations.len() + permit.ports.as_ref().map_or(0, |ports| ports.len())
        };
        self.tunnelled.len() + self.direct.len() + self.permits.iter().flatten().map(size).sum::<usize>()
    }

    pub(super) fn is_tunnelled(&self, destination: Ipv4Addr) -> bool {
        let destination = IpAddr::from(destination).into();
        self.tunnelled.covers(&destination) && !self.direct.covers(&destination)
    }

    /// Those that lead to the pod's gateway, the current one first.
    pub fn lanes(&self) -> impl Iterator<Item = (Lane, SocketAddrV4)> {
        let old = self.old_lanes.iter().filter(|(lane, _)| **lane != self.lane && self.gateway.is_some());
        let current = self.gateway.map(|gateway| (self.lane, gateway.endpoint));
        current.into_iter().chain(old.map(|(lane, endpoint)| (*lane, *endpoint)))
    }

    /// Every link that the pod needs. One with no gateway swallows what is tunnelled.
    pub(super) fn wanted_lanes(&self) -> BTreeMap<Lane, Option<Gateway>> {
        let other = self.other_lanes.iter().map(|(lane, other)| (*lane, Some(other.gateway)));
        let current = (!self.tunnelled.is_empty()).then_some((self.lane, None));
        let own =
            self.lanes().map(|(lane, endpoint)| (lane, self.gateway.map(|own| Gateway { endpoint, ..own })));
        let spare = self.spare_lane.filter(|_| self.gateway.is_some()).map(|lane| (lane, None));
        spare.into_iter().chain(other).chain(current).chain(own).collect()
    }

    pub(super) fn free_lane(&self) -> Option<Lane> {
        let wanted = self.wanted_lanes();
        Lane::ALL.into_iter().find(|lane| !wanted.contains_key(lane))
    }

    /// Adds a lane to the gateway that the pod is about to move to, so that no connection has to wait
    /// for its handshake. `None` if there is one already, or there can be none.
    pub fn approach(&mut self, name: &str, ways: &Ways) -> Option<(Lane, Gateway)> {
        if self.other_lanes.values().any(|other| other.name == name) {
            return None;
        }
        let position =
            Position { pod: self.key.public_key(), current: None, shunned: &BTreeSet::new(), idle: true };
        let gateway = Gateway { public_key: ways.public_key, endpoint: ways.choose(&position)? };
        let lane = self.spare_lane.take().or(self.free_lane())?;
        self.other_lanes.insert(lane, OtherLane { name: name.to_owned(), gateway });
        Some((lane, gateway))
    }

    /// Open connections keep their lanes. With no gateway to go to, nothing more is tunnelled;
    /// otherwise the caller sets that gateway's ranges.
    ///
    /// The current lane always changes. Its routes go one by one, and would meanwhile lead the old
    /// gateway's destinations to the new one.
    pub fn change_gateway(&mut self, from: &str, to: Option<&str>) {
        let free = self.spare_lane.take().or(self.free_lane());
        let spare = free.or(Lane::ALL.into_iter().rfind(|lane| *lane != self.lane));
        for (lane, gateway) in self.wanted_lanes() {
            if let Some(gateway) = gateway {
                self.other_lanes.entry(lane).or_insert(OtherLane { name: from.to_owned(), gateway });
            }
        }
        let mut own: BTreeMap<_, _> =
            self.other_lanes.extract_if(.., |_, other| Some(&*other.name) == to).collect();
        let current = own.pop_first();
        self.gateway = current.as_ref().map(|(_, other)| other.gateway);
        self.old_lanes = own.into_iter().map(|(lane, other)| (lane, other.gateway.endpoint)).collect();
        if to.is_some() {
            self.lane = current.map(|(lane, _)| lane).or(spare).unwrap_or_default();
            self.other_lanes.remove(&self.lane);
        } else {
            (self.tunnelled, self.direct, self.services, self.permits) = Default::default();
        }
    }
}
