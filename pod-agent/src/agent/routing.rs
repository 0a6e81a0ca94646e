//! Which of a pod's destinations go through its gateway, and where that gateway is.

use std::net::{Ipv4Addr, SocketAddrV4};
use std::sync::Arc;

use egress_common::api::{DRAINED, DefaultRoute, GatewayNode, StaticGatewayConfiguration};
use egress_common::cache::{Cache, Key};
use egress_common::conditions::{READY, Verdict};
use egress_common::{cidr, cluster_ranges};
use egress_datapath::pod::{Duty, Gateway, Node, Steering, Ways};
use egress_datapath::probe::Reports;
use ipnet::IpNet;
use kube::runtime::watcher::Config;
use kube::{Api, Client};
use tokio::sync::watch;

use super::place::Place;

/// Loopback, link-local, multicast, and Azure's DNS and health address: none has meaning at a gateway.
const ALWAYS_DIRECT: [&str; 8] = [
    "127.0.0.0/8",
    "169.254.0.0/16",
    "168.63.129.16/32",
    "224.0.0.0/4",
    "255.255.255.255/32",
    "::1/128",
    "fe80::/10",
    "ff00::/8",
];

#[derive(Debug, PartialEq)]
struct Known {
    default_route: DefaultRoute,
    excluded: Result<Vec<IpNet>, cidr::InvalidCidr>,
    server: Option<Gateway>,
    deleting: bool,
    nodes: Vec<KnownNode>,
    ready: Option<Verdict>,
}

#[derive(Debug, PartialEq)]
struct KnownNode {
    name: String,
    address: Ipv4Addr,
    zone: String,
    duty: Duty,
}

#[derive(Clone)]
pub struct Routing {
    gateways: Cache<Known>,
    cluster: Cache<Vec<IpNet>>,
    exceptions: Arc<[IpNet]>,
    paths: Paths,
}

#[derive(Clone)]
pub struct Paths {
    pub direct: bool,
    pub place: Cache<Place>,
    pub reports: watch::Receiver<Reports>,
}

impl Routing {
    pub async fn watch(client: &Client, namespace: &str, mut exceptions: Vec<IpNet>, paths: Paths) -> Self {
        exceptions.extend(ALWAYS_DIRECT.iter().filter_map(|range| range.parse::<IpNet>().ok()));
        let (gateways, cluster) = tokio::join!(
            Cache::start(Api::all(client.clone()), Config::default(), |gateway| Some(read_gateway(gateway))),
            cluster_ranges::watch(client, namespace),
        );
        Self { gateways, cluster, exceptions: exceptions.into(), paths }
    }

    pub async fn changed(&mut self) {
        tokio::select! {
            () = self.gateways.changed() => {}
            () = self.cluster.changed() => {}
            Ok(()) = self.paths.reports.changed() => {}
        }
    }

    /// What is tunnelled and what is direct, or why that cannot be told.
    pub fn ranges(&self, gateway: &Key) -> Result<(Vec<IpNet>, Vec<IpNet>), String> {
        let gateways = self.gateways.read();
        if let Some(error) = gateways.malformed.get(gateway) {
            return Err(format!("the gateway {gateway} is malformed: {error}"));
        }
        let known =
            gateways.valid.get(gateway).ok_or_else(|| format!("the gateway {gateway} does not exist"))?;
        let excluded = known.excluded.as_ref();
        let excluded = excluded
            .map_err(|error| format!("the gateway {gateway} has an invalid excludeCidrs entry: {error}"))?;
        let cluster = self.cluster.read();
        let cluster = cluster.valid.values().next();
        let cluster =
            cluster.ok_or("the static-egress controller has not published the cluster's address ranges")?;
        let mut direct = [cluster.as_slice(), &self.exceptions].concat();
        let tunnelled = match known.default_route {
            DefaultRoute::StaticEgressGateway => {
                direct.extend(excluded);
                vec![IpNet::V4(Default::default()), IpNet::V6(Default::default())]
            }
            DefaultRoute::AzureNetworking => excluded.clone(),
        };
        Ok((tunnelled, direct))
    }

    /// A running pod keeps whatever cannot be told. If its gateway has gone, its traffic is dropped.
    pub fn updated(&self, gateway: &Key, old: &Steering) -> Steering {
        let mut new = old.clone();
        if let Ok(ranges) = self.ranges(gateway) {
            (new.tunnelled, new.direct) = ranges;
        }
        let gateways = self.gateways.read();
        let known = gateways.valid.get(gateway);
        match known.and_then(|known| known.server) {
            Some(Gateway { public_key, .. }) => {
                new.gateway = old.gateway.map(|old| Gateway { public_key, ..old })
            }
            None if gateways.malformed.contains_key(gateway)
                || known.is_some_and(|known| !known.deleting) => {}
            None => (new.gateway, new.old_lanes) = Default::default(),
        }
        new
    }

    /// `None` unless the gateway exists, and has a frontend and a key.
    pub fn ways(&self, gateway: &Key) -> Option<Ways> {
        let (gateways, places) = (self.gateways.read(), self.paths.place.read());
        let known = gateways.valid.get(gateway)?;
        let Gateway { public_key, endpoint: balancer } = known.server?;
        let zone = places.valid.values().find_map(|place| place.zone.as_ref());
        let way = |node: &KnownNode| Node {
            endpoint: SocketAddrV4::new(node.address, balancer.port()),
            duty: node.duty,
            nearby: zone == Some(&node.zone),
        };
        let reports = self.paths.reports.borrow().clone();
        Some(Ways {
            public_key,
            balancer,
            nodes: known.nodes.iter().map(way).collect(),
            direct: self.paths.direct,
            reports,
        })
    }

    pub fn node_name(&self, gateway: &Key, way: SocketAddrV4) -> Option<String> {
        let gateways = self.gateways.read();
        gateways
            .valid
            .get(gateway)?
            .nodes
            .iter()
            .find(|node| node.address == *way.ip())
            .map(|node| node.name.clone())
    }

    /// For the event of a pod that has to wait.
    pub fn why_not_ready(&self, gateway: &Key) -> String {
        match self.gateways.read().valid.get(gateway).and_then(|known| known.ready.as_ref()) {
            Some(ready) if ready.holds => {
                format!(
                    "the gateway {gateway} is ready but does not answer: check that UDP from this node reaches its nodes"
                )
            }
            Some(ready) => {
                format!("the gateway {gateway} is not ready ({}): {}", ready.reason, ready.message)
            }
            None => format!(
                "the gateway {gateway} has no status: check that the static-egress controller is running"
            ),
        }
    }
}

fn read_gateway(gateway: StaticGatewayConfiguration) -> Known {
    let status = gateway.status.unwrap_or_default();
    let profile = &status.gateway_server_profile;
    let server = profile.endpoint().zip(profile.public_key.parse().ok());
    Known {
        default_route: gateway.spec.default_route,
        excluded: cidr::parse_list(&gateway.spec.exclude_cidrs),
        server: server
            .filter(|_| gateway.metadata.deletion_timestamp.is_none())
            .map(|(endpoint, public_key)| Gateway { public_key, endpoint }),
        deleting: gateway.metadata.deletion_timestamp.is_some(),
        nodes: status.nodes.iter().filter_map(read_node).collect(),
        ready: Verdict::find(&status.conditions, READY),
    }
}

/// `None` for a node that is to get no new connection, even as the last resort.
fn read_node(node: &GatewayNode) -> Option<KnownNode> {
    let duty = match node.reason.as_str() {
        "Excluded" => return None,
        // Its tunnel may still answer probes, but nothing leaves.
        DRAINED | "NoAddress" => Duty::Retired,
        "SetupFailed" => Duty::Draining,
        _ if node.drain.is_some() => Duty::Draining,
        _ if node.ready => Duty::Serving,
        _ => Duty::Doubtful,
    };
    let machine = &node.machine;
    Some(KnownNode {
        name: machine.name.clone(),
        address: machine.primary_ip.parse().ok()?,
        zone: machine.zone.clone(),
        duty,
    })
}
