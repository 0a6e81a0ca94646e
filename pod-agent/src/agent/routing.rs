//! Which of a pod's destinations go through its gateway, and where that gateway is.

use std::collections::BTreeSet;
use std::sync::{Arc, PoisonError};

use egress_common::api::DefaultRoute;
use egress_common::cache::Cache;
use egress_common::cluster_ranges::{self, Direct};
use egress_common::key::Key;
use egress_common::routes;
use egress_model::pod::{GatewayEndpoints, NodeEndpoint, Reports, ServicePort};
use egress_model::wireguard::{Endpoint, Peer, PublicKey};
use egress_model::{Lookup, Shared};
use ipnet::IpNet;
use kube::Client;
use tokio::sync::watch;

use super::gateways::{GatewayInfo, GatewayNodeInfo, Split};
use super::node_info::NodeInfo;
use super::selection::Selection;

/// The watched objects from which a pod's ranges and its gateway's endpoints follow. Each clone notices changes on its own.
#[derive(Clone)]
pub struct Routing {
    pub selection: Selection,
    cluster: Cache<Arc<Direct>>,
    exceptions: Arc<[IpNet]>,
    paths: Paths,
}

/// How this node can reach gateway nodes.
#[derive(Clone)]
pub struct Paths {
    /// Whether tunnels may go to a node's own address.
    pub may_bypass_balancer: bool,
    pub node_info: Cache<NodeInfo>,
    pub reports: watch::Receiver<Reports>,
}

impl Routing {
    pub async fn watch(client: &Client, namespace: &str, exceptions: Vec<IpNet>, paths: Paths) -> Self {
        let (selection, cluster) = tokio::join!(
            Selection::watch(client, namespace),
            cluster_ranges::watch_direct(client, namespace)
        );
        Self { selection, cluster, exceptions: exceptions.into(), paths }
    }

    pub async fn changed(&mut self) {
        tokio::select! {
            () = self.selection.gateways.changed() => {}
            () = self.selection.namespaces.changed() => {}
            () = self.cluster.changed() => {}
            Ok(()) = self.paths.reports.changed() => {}
        }
    }

    /// What the probes find out about gateway nodes.
    pub fn reports(&self) -> watch::Receiver<Reports> {
        self.paths.reports.clone()
    }

    pub fn gateway_with_key(&self, public_key: PublicKey) -> Option<Key> {
        let has_it = |info: &GatewayInfo| info.server.is_some_and(|server| server.public_key == public_key);
        self.selection.gateways.read().valid.iter().find(|(_, info)| has_it(info)).map(|(key, _)| key.clone())
    }

    pub fn generation(&self, gateway: &Key) -> Option<i64> {
        self.selection.gateways.read().valid.get(gateway)?.generation
    }

    /// A gateway's tunnelled and direct ranges, or why they are not known.
    pub fn ranges(&self, gateway: &Key) -> Result<Split, String> {
        let gateways = self.selection.gateways.read();
        if let Some(error) = gateways.malformed.get(gateway) {
            return Err(format!("the gateway {gateway} cannot be read: {error}"));
        }
        let info =
            gateways.valid.get(gateway).ok_or_else(|| format!("the gateway {gateway} does not exist"))?;
        let excluded = info.excluded.as_ref();
        let excluded = excluded
            .map_err(|error| format!("the gateway {gateway} has an invalid excludeCidrs entry: {error}"))?;
        let (cluster, mut last) =
            (self.cluster()?, info.last_split.0.lock().unwrap_or_else(PoisonError::into_inner));
        last.take_if(|(made_with, _)| !Arc::ptr_eq(made_with, &cluster));
        let (_, split) = last.get_or_insert_with(|| {
            (Arc::clone(&cluster), self.split(info.default_route, excluded, &cluster))
        });
        Ok(split.clone())
    }

    /// For a running pod that is given a gateway. If that cannot be read, anything may be meant for it.
    pub fn ranges_or_everything(&self, gateway: &Key) -> Result<Split, String> {
        self.ranges(gateway).or_else(|_| self.everything())
    }

    pub fn everything(&self) -> Result<Split, String> {
        Ok(self.split(DefaultRoute::StaticEgressGateway, &[], &*self.cluster()?))
    }

    fn cluster(&self) -> Result<Arc<Direct>, &'static str> {
        let published = self.cluster.read().valid.values().next().cloned();
        published.ok_or("the static-egress controller has not published the cluster's address ranges")
    }

    fn split(&self, default_route: DefaultRoute, excluded: &[IpNet], cluster: &Direct) -> Split {
        let (tunnelled, direct) =
            routes::split(default_route, excluded, &[&*cluster.ranges, &self.exceptions].concat());
        (tunnelled.into(), direct.into())
    }

    /// `None` while they are not known.
    pub fn services(&self, namespace: &str) -> Option<Shared<ServicePort>> {
        let cluster = self.cluster().ok()?;
        let ports = cluster.services.iter().filter(|port| port.is_for(namespace));
        Some(
            BTreeSet::from_iter(ports.map(|port| (port.address, port.protocol, port.port)))
                .into_iter()
                .collect(),
        )
    }

    /// Absent if the gateway has gone, is going or does not allow that namespace. Unknown if it cannot be read, or
    /// has no frontend or key yet.
    pub fn endpoints(&self, gateway: &Key, namespace: &str) -> Lookup<GatewayEndpoints> {
        if self.selection.refusal(gateway, namespace).is_some() {
            return Lookup::Absent;
        }
        let (gateways, node_infos) = (self.selection.gateways.read(), self.paths.node_info.read());
        let Some(info) = gateways.valid.get(gateway) else { return Lookup::Unknown };
        let Some(Peer { public_key, endpoint: balancer }) = info.server else {
            return if info.deleting { Lookup::Absent } else { Lookup::Unknown };
        };
        let zone = node_infos.valid.values().find_map(|node_info| node_info.zone.as_ref());
        let endpoint = |node: &GatewayNodeInfo| NodeEndpoint {
            endpoint: Endpoint::new(node.address, node.port.unwrap_or(balancer.port())),
            state: node.state,
            nearby: zone == Some(&node.zone),
        };
        Lookup::Found(GatewayEndpoints {
            public_key,
            balancer,
            nodes: info.nodes.iter().map(endpoint).collect(),
            may_bypass_balancer: self.paths.may_bypass_balancer,
            reports: self.paths.reports.borrow().clone(),
        })
    }

    pub fn node_name(&self, gateway: &Key, endpoint: Endpoint) -> Option<String> {
        let gateways = self.selection.gateways.read();
        gateways
            .valid
            .get(gateway)?
            .nodes
            .iter()
            .find(|node| node.address == endpoint.ip())
            .map(|node| node.name.clone())
    }

    /// For the event of a pod that has to wait.
    pub fn why_not_ready(&self, gateway: &Key) -> String {
        let endpoints = self.endpoints(gateway, &gateway.namespace).found();
        let is_reached = endpoints.is_some_and(|endpoints| {
            endpoints.nodes.iter().any(|node| endpoints.health(node.endpoint).answers())
        });
        match self.selection.gateways.read().valid.get(gateway).and_then(|info| info.ready.as_ref()) {
            Some(ready) if ready.holds && is_reached => format!(
                "the gateway {gateway} is ready but does not answer this pod, though it answers this node: its agents have not admitted the pod yet. If that lasts, see their logs"
            ),
            Some(ready) if ready.holds => format!(
                "the gateway {gateway} is ready but does not answer: either its agents have not heard of the pod from the API server yet, or this node cannot reach its nodes"
            ),
            Some(ready) => {
                format!("the gateway {gateway} is not ready ({}): {}", ready.reason, ready.message)
            }
            None => format!(
                "the gateway {gateway} has no status: check that the static-egress controller is running"
            ),
        }
    }
}
