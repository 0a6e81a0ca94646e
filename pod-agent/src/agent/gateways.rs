//! The cluster's gateways, as this agent keeps them.

use std::net::Ipv4Addr;
use std::sync::{Arc, Mutex};

use egress_common::api::{DefaultRoute, GatewayNode, StaticGatewayConfiguration};
use egress_common::cache::Cache;
use egress_common::cidr;
use egress_common::cluster_ranges::Direct;
use egress_common::conditions::{Condition, READY};
use egress_common::quota::Quota;
use egress_common::selection::GatewaySelectors;
use egress_model::wireguard::Peer;
use egress_model::{NodeState, Ranges};
use ipnet::IpNet;
use kube::{Api, Client};

/// The parts of a gateway that pods' traffic depends on.
#[derive(Debug, PartialEq)]
pub struct GatewayInfo {
    pub default_route: DefaultRoute,
    pub excluded: Result<Vec<IpNet>, cidr::InvalidCidr>,
    pub last_split: LastSplit,
    pub generation: Option<i64>,
    pub server: Option<Peer>,
    pub deleting: bool,
    pub nodes: Vec<GatewayNodeInfo>,
    pub ready: Option<Condition>,
    pub selectors: GatewaySelectors,
    /// The limit that it is past.
    pub excess: Option<String>,
}

#[derive(Debug, PartialEq)]
pub struct GatewayNodeInfo {
    pub name: String,
    pub address: Ipv4Addr,
    /// Set on a node of a pool that the gateway is leaving.
    pub port: Option<u16>,
    pub zone: String,
    pub state: NodeState,
}

/// What is tunnelled, and what is direct even so.
pub type Split = (Ranges, Ranges);

/// A gateway's split, and the cluster's ranges that it was made with. All its pods share it.
#[derive(Debug, Default)]
pub struct LastSplit(pub Mutex<Option<(Arc<Direct>, Split)>>);

/// It follows from the rest, and so is no difference.
impl PartialEq for LastSplit {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

pub async fn watch(client: &Client) -> Cache<GatewayInfo> {
    let read = |gateway, within_quota| Ok(Some(read_within_quota(gateway, within_quota)));
    Cache::start_with_excess(Quota::of_gateways(), Api::all(client.clone()), read).await
}

/// A gateway that is past the quota tunnels everything, to no node.
fn read_within_quota(gateway: StaticGatewayConfiguration, within_quota: Result<(), String>) -> GatewayInfo {
    let selectors = GatewaySelectors::within_quota(&gateway, &within_quota);
    let Err(limit) = within_quota else { return read_gateway(gateway) };
    GatewayInfo {
        selectors,
        excess: Some(limit),
        ..read_gateway(StaticGatewayConfiguration::new("", Default::default()))
    }
}

fn read_gateway(gateway: StaticGatewayConfiguration) -> GatewayInfo {
    let selectors = GatewaySelectors::of(&gateway);
    let status = gateway.status.unwrap_or_default();
    let profile = &status.gateway_server_profile;
    let server = profile.endpoint().zip(profile.public_key.parse().ok());
    GatewayInfo {
        excess: None,
        default_route: gateway.spec.default_route,
        excluded: cidr::parse_list(&gateway.spec.exclude_cidrs),
        last_split: LastSplit::default(),
        generation: gateway.metadata.generation,
        server: server
            .filter(|_| gateway.metadata.deletion_timestamp.is_none())
            .map(|(endpoint, public_key)| Peer { public_key, endpoint: endpoint.into() }),
        deleting: gateway.metadata.deletion_timestamp.is_some(),
        nodes: status.nodes.iter().filter_map(read_node).collect(),
        ready: Condition::find(&status.conditions, READY),
        selectors,
    }
}

/// `None` for a node that has no address.
fn read_node(node: &GatewayNode) -> Option<GatewayNodeInfo> {
    let machine = &node.machine;
    Some(GatewayNodeInfo {
        name: machine.name.clone(),
        address: machine.primary_ip.parse().ok()?,
        port: node.port,
        zone: machine.zone.clone(),
        state: node.state(),
    })
}
