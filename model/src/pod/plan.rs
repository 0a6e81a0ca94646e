//! What the cluster wants for one pod's traffic.

use std::collections::BTreeMap;
use std::fmt;
use std::net::{IpAddr, Ipv4Addr};
use std::ops::RangeInclusive;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::{Ranges, Shared};

/// The namespace and name of a gateway.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(from = "String", into = "String")]
pub struct GatewayRef(Arc<str>);

impl GatewayRef {
    /// `namespace` has no slash.
    pub fn new(namespace: &str, name: &str) -> Self {
        format!("{namespace}/{name}").into()
    }

    pub fn namespace_and_name(&self) -> (&str, &str) {
        self.0.split_once('/').unwrap_or(("", &self.0))
    }
}

impl From<String> for GatewayRef {
    fn from(text: String) -> Self {
        Self(text.into())
    }
}

impl From<GatewayRef> for String {
    fn from(gateway: GatewayRef) -> Self {
        gateway.to_string()
    }
}

impl fmt::Display for GatewayRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl fmt::Debug for GatewayRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// An address, an IP protocol's number and a port.
pub type ServicePort = (Ipv4Addr, u8, u16);

/// An IP protocol's number, and a run of its destination ports.
pub type Ports = (u8, RangeInclusive<u16>);

/// Connections that a pod may open through its tunnels.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Permit {
    /// IPv4 only.
    pub destinations: Ranges,
    /// None overlaps another. `None` for every protocol.
    pub ports: Option<Shared<Ports>>,
}

/// Where each of a pod's new connections goes. By default all stay on the pod's own network.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct EgressPlan {
    /// The destinations that leave by each gateway or not at all. The longest prefix wins, and of two equal ones
    /// the later gateway's. IPv6 among them is rejected.
    pub gateways: BTreeMap<GatewayRef, Ranges>,
    /// Destinations that stay on the pod's own network, even if they are a gateway's.
    pub direct: Ranges,
    /// Ports that stay there too, because the node turns them into a Service's. None is listed twice.
    pub services: Shared<ServicePort>,
    /// The only connections that may be opened through a tunnel. `None` allows all.
    pub permits: Option<Vec<Permit>>,
}

impl EgressPlan {
    /// The gateway for a destination. `None` if it is direct.
    pub fn gateway_for(&self, destination: IpAddr) -> Option<&GatewayRef> {
        let destination = destination.into();
        let matches = self
            .gateways
            .iter()
            .filter_map(|(gateway, ranges)| Some((ranges.covering(&destination)?.prefix_len(), gateway)));
        matches.max().map(|(_, gateway)| gateway).filter(|_| !self.direct.covers(&destination))
    }

    /// The destinations of all its gateways.
    pub fn tunnelled(&self) -> Ranges {
        match Vec::from_iter(self.gateways.values())[..] {
            [only] => only.clone(),
            ref several => several.iter().flat_map(|ranges| ranges.iter().copied()).collect(),
        }
    }

    /// How many ranges and ports the kernel holds for it.
    pub fn entries(&self) -> usize {
        let size = |permit: &Permit| {
            permit.destinations.len() + permit.ports.as_ref().map_or(0, |ports| ports.len())
        };
        let tunnelled: usize = self.gateways.values().map(|ranges| ranges.len()).sum();
        tunnelled + self.direct.len() + self.permits.iter().flatten().map(size).sum::<usize>()
    }
}
