//! How a pod's traffic should be steered. The agent stores this, so a change needs a new version of its state file.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr, SocketAddrV4};

use serde::{Deserialize, Serialize};

use super::choice::{GatewayEndpoints, Position};
use super::{Permit, TunnelId};
use crate::{PrivateKey, PublicKey, Ranges, Shared};

/// An address, an IP protocol's number and a port.
pub type ServicePort = (Ipv4Addr, u8, u16);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct NetworkSpec {
    pub address: Ipv4Addr,
    pub key: PrivateKey,
    pub mtu: u32,
    /// Destinations that leave by the gateway or not at all. IPv6 among them is rejected.
    pub tunnelled: Ranges,
    /// Destinations that stay on the pod's own network, even if they are in `tunnelled`.
    pub direct: Ranges,
    /// Ports that stay there too, because the node turns them into a Service's. None is listed twice.
    pub services: Shared<ServicePort>,
    /// Where new connections go. While this is `None`, tunnelled traffic is dropped.
    pub gateway: Option<Peer>,
    /// The tunnel that leads there.
    pub tunnel: TunnelId,
    /// Other nodes of the gateway, on which the pod may still have connections.
    pub draining_tunnels: BTreeMap<TunnelId, SocketAddrV4>,
    /// Gateways that the pod has left, or is about to move to.
    pub other_gateway_tunnels: BTreeMap<TunnelId, OtherGatewayTunnel>,
    /// A tunnel with no peer yet. The kernel takes tens of milliseconds to move a link into a pod, and moves one at
    /// a time, so a failover of many pods must find theirs made.
    pub standby_tunnel: Option<TunnelId>,
    /// The only connections that may be opened through a tunnel. `None` allows all.
    pub permits: Option<Vec<Permit>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Peer {
    pub public_key: PublicKey,
    pub endpoint: SocketAddrV4,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct OtherGatewayTunnel {
    /// Whatever the caller calls the gateway.
    pub name: String,
    pub gateway: Peer,
}

impl NetworkSpec {
    /// A spec with a new key, which leaves all traffic on the pod's own network.
    pub fn new(address: Ipv4Addr, mtu: u32) -> Self {
        Self {
            address,
            key: PrivateKey::generate(),
            mtu,
            tunnelled: Ranges::default(),
            direct: Ranges::default(),
            services: Shared::default(),
            gateway: None,
            tunnel: TunnelId::default(),
            draining_tunnels: BTreeMap::new(),
            other_gateway_tunnels: BTreeMap::new(),
            standby_tunnel: None,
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

    /// The tunnels that lead to the pod's gateway, the current one first.
    pub fn tunnels(&self) -> impl Iterator<Item = (TunnelId, SocketAddrV4)> {
        let old = self
            .draining_tunnels
            .iter()
            .filter(|(tunnel, _)| **tunnel != self.tunnel && self.gateway.is_some());
        let current = self.gateway.map(|gateway| (self.tunnel, gateway.endpoint));
        current.into_iter().chain(old.map(|(tunnel, endpoint)| (*tunnel, *endpoint)))
    }

    /// Every link that the pod needs. One with no gateway swallows what is tunnelled.
    pub(super) fn wanted_tunnels(&self) -> BTreeMap<TunnelId, Option<Peer>> {
        let other = self.other_gateway_tunnels.iter().map(|(tunnel, other)| (*tunnel, Some(other.gateway)));
        let current = (!self.tunnelled.is_empty()).then_some((self.tunnel, None));
        let own = self
            .tunnels()
            .map(|(tunnel, endpoint)| (tunnel, self.gateway.map(|own| Peer { endpoint, ..own })));
        let standby = self.standby_tunnel.filter(|_| self.gateway.is_some()).map(|tunnel| (tunnel, None));
        standby.into_iter().chain(other).chain(current).chain(own).collect()
    }

    pub(super) fn free_tunnel(&self) -> Option<TunnelId> {
        let wanted = self.wanted_tunnels();
        TunnelId::ALL.into_iter().find(|tunnel| !wanted.contains_key(tunnel))
    }

    /// Adds a tunnel to the gateway that the pod is about to move to, so that no connection has to wait
    /// for its handshake. `None` if there is one already, or there can be none.
    pub fn approach(&mut self, name: &str, endpoints: &GatewayEndpoints) -> Option<(TunnelId, Peer)> {
        if self.other_gateway_tunnels.values().any(|other| other.name == name) {
            return None;
        }
        let position =
            Position { pod: self.key.public_key(), current: None, ejected: &BTreeSet::new(), idle: true };
        let gateway = Peer { public_key: endpoints.public_key, endpoint: endpoints.choose(&position)? };
        let tunnel = self.standby_tunnel.take().or(self.free_tunnel())?;
        self.other_gateway_tunnels.insert(tunnel, OtherGatewayTunnel { name: name.to_owned(), gateway });
        Some((tunnel, gateway))
    }

    /// Open connections keep their tunnels. With no gateway to go to, nothing more is tunnelled;
    /// otherwise the caller sets that gateway's ranges.
    ///
    /// The current tunnel always changes. Its routes go one by one, and would meanwhile lead the old
    /// gateway's destinations to the new one.
    pub fn change_gateway(&mut self, from: &str, to: Option<&str>) {
        let free = self.standby_tunnel.take().or(self.free_tunnel());
        let standby = free.or(TunnelId::ALL.into_iter().rfind(|tunnel| *tunnel != self.tunnel));
        for (tunnel, gateway) in self.wanted_tunnels() {
            if let Some(gateway) = gateway {
                self.other_gateway_tunnels
                    .entry(tunnel)
                    .or_insert(OtherGatewayTunnel { name: from.to_owned(), gateway });
            }
        }
        let mut own: BTreeMap<_, _> =
            self.other_gateway_tunnels.extract_if(.., |_, other| Some(&*other.name) == to).collect();
        let current = own.pop_first();
        self.gateway = current.as_ref().map(|(_, other)| other.gateway);
        self.draining_tunnels =
            own.into_iter().map(|(tunnel, other)| (tunnel, other.gateway.endpoint)).collect();
        if to.is_some() {
            self.tunnel = current.map(|(tunnel, _)| tunnel).or(standby).unwrap_or_default();
            self.other_gateway_tunnels.remove(&self.tunnel);
        } else {
            (self.tunnelled, self.direct, self.services, self.permits) = Default::default();
        }
    }
}
