//! Which of a pod's destinations go through its gateway, and where that gateway is.

use std::collections::BTreeSet;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::sync::{Arc, Mutex, PoisonError};

use egress_common::api::{DefaultRoute, GatewayNode, Reason, StaticGatewayConfiguration};
use egress_common::cache::{Cache, Key};
use egress_common::cluster_ranges::{self, Direct};
use egress_common::conditions::{Condition, READY};
use egress_common::names::GATEWAY_ANNOTATION;
use egress_common::quota::Quota;
use egress_common::selection::{
    Choice, GatewaySelectors, NamespaceInfo, PodInfo, is_well_formed, parse_reference,
};
use egress_common::{cidr, routes, selector_records};
use egress_datapath::pod::{Gateway, GatewayEndpoints, NetworkSpec, Node, ServicePort};
use egress_datapath::probe::Reports;
use egress_datapath::{PublicKey, Ranges, Shared};
use egress_model::NodeState;
use ipnet::IpNet;
use kube::runtime::watcher::Config;
use kube::{Api, Client};
use tokio::sync::watch;

use super::attachment::Attachment;
use super::node_info::NodeInfo;

pub struct Refusal {
    pub reason: Reason,
    pub message: String,
}

/// What is tunnelled, and what is direct even so.
pub type Split = (Ranges, Ranges);

/// A gateway's split, and the cluster's ranges that it was made with. All its pods share it.
#[derive(Debug, Default)]
struct LastSplit(Mutex<Option<(Arc<Direct>, Split)>>);

/// It follows from the rest, and so is no difference.
impl PartialEq for LastSplit {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

#[derive(Debug, PartialEq)]
struct Known {
    default_route: DefaultRoute,
    excluded: Result<Vec<IpNet>, cidr::InvalidCidr>,
    last_split: LastSplit,
    generation: Option<i64>,
    server: Option<Gateway>,
    deleting: bool,
    nodes: Vec<KnownNode>,
    ready: Option<Condition>,
    selectors: GatewaySelectors,
    /// The limit that it is past.
    excess: Option<String>,
}

#[derive(Debug, PartialEq)]
struct KnownNode {
    name: String,
    address: Ipv4Addr,
    /// Set on a node of a pool that the gateway is leaving.
    port: Option<u16>,
    zone: String,
    state: NodeState,
}

#[derive(Clone)]
pub struct Routing {
    gateways: Cache<Known>,
    namespace_infos: Cache<NamespaceInfo>,
    /// The selectors that outlive their gateways.
    records: Cache<(Key, GatewaySelectors)>,
    cluster: Cache<Arc<Direct>>,
    exceptions: Arc<[IpNet]>,
    paths: Paths,
}

#[derive(Clone)]
pub struct Paths {
    pub direct: bool,
    pub node_info: Cache<NodeInfo>,
    pub reports: watch::Receiver<Reports>,
}

impl Routing {
    pub async fn watch(client: &Client, namespace: &str, exceptions: Vec<IpNet>, paths: Paths) -> Self {
        let (gateways, records, namespace_infos, cluster) = tokio::join!(
            Cache::start_with_excess(
                Quota::of_gateways(),
                Api::all(client.clone()),
                |gateway, within_quota| { Ok(Some(read_within_quota(gateway, within_quota))) }
            ),
            selector_records::watch(client, namespace),
            Cache::start(Api::all(client.clone()), Config::default(), |namespace| Some(NamespaceInfo::of(
                &namespace
            ))),
            cluster_ranges::watch_direct(client, namespace),
        );
        Self { gateways, records, namespace_infos, cluster, exceptions: exceptions.into(), paths }
    }

    pub async fn changed(&mut self) {
        tokio::select! {
            () = self.gateways.changed() => {}
            () = self.namespace_infos.changed() => {}
            () = self.cluster.changed() => {}
            Ok(()) = self.paths.reports.changed() => {}
        }
    }

    /// What the probes find out about gateway nodes.
    pub fn reports(&self) -> watch::Receiver<Reports> {
        self.paths.reports.clone()
    }

    /// Like [`Self::changed`], but not for the probes' reports.
    pub async fn objects_changed(&mut self) {
        tokio::select! {
            () = self.gateways.changed() => {}
            () = self.namespace_infos.changed() => {}
            () = self.records.changed() => {}
        }
    }

    /// `None` if it cannot be told, and `Some(None)` for a pod with no gateway.
    pub fn choose(&self, pod: &PodInfo) -> Option<Option<Choice>> {
        let (gateways, namespace_infos) = (self.gateways.read(), self.namespace_infos.read());
        let namespace_info = namespace_infos.valid.get(&NamespaceInfo::key(&pod.namespace));
        let is_known = namespace_info.is_some() && gateways.first_malformed(&pod.namespace).is_none();
        let records = self.records.read();
        let all_selectors = gateways.within(&pod.namespace).map(|(key, known)| (key, &known.selectors));
        let all_selectors =
            all_selectors.chain(records.valid.values().map(|(key, selectors)| (key, selectors)));
        (is_known || pod.decides_alone()).then(|| pod.choose(namespace_info, all_selectors))
    }

    pub fn namespaces_with_a_default(&self) -> BTreeSet<String> {
        let namespace_infos = self.namespace_infos.read();
        let defaulting = namespace_infos
            .valid
            .iter()
            .filter(|(_, namespace_info)| namespace_info.default_gateway.is_some());
        defaulting.map(|(key, _)| key.name.clone()).collect()
    }

    /// Those in which a selector may choose a pod.
    pub fn selecting_namespaces(&self) -> BTreeSet<String> {
        let (gateways, records) = (self.gateways.read(), self.records.read());
        let selecting =
            gateways.valid.iter().filter(|(_, known)| known.selectors.selects_pods()).map(|(key, _)| key);
        let all =
            selecting.chain(gateways.malformed.keys()).chain(records.valid.values().map(|(key, _)| key));
        all.map(|key| key.namespace.clone()).collect()
    }

    pub fn gateway_with_key(&self, public_key: PublicKey) -> Option<Key> {
        let has_it = |known: &Known| known.server.is_some_and(|server| server.public_key == public_key);
        self.gateways.read().valid.iter().find(|(_, known)| has_it(known)).map(|(key, _)| key.clone())
    }

    pub fn generation(&self, gateway: &Key) -> Option<i64> {
        self.gateways.read().valid.get(gateway)?.generation
    }

    pub fn range_count(&self, gateway: &Key) -> usize {
        self.gateways
            .read()
            .valid
            .get(gateway)
            .and_then(|known| known.excluded.as_ref().ok())
            .map_or(0, Vec::len)
    }

    /// Why pods of that namespace cannot use the gateway, whatever its state.
    pub fn refusal(&self, gateway: &Key, namespace: &str) -> Option<Refusal> {
        let (gateways, namespace_infos) = (self.gateways.read(), self.namespace_infos.read());
        let refuse = |reason, message| Some(Refusal { reason, message });
        match gateways.valid.get(gateway) {
            Some(Known { excess: Some(limit), .. }) => {
                refuse(Reason::EgressLimitExceeded, format!("the gateway {gateway} is past a limit: {limit}"))
            }
            Some(known)
                if known.selectors.consents(
                    gateway,
                    namespace,
                    namespace_infos.valid.get(&NamespaceInfo::key(namespace)),
                ) =>
            {
                None
            }
            Some(_) => refuse(
                Reason::GatewayNotAllowed,
                format!(
                    "the gateway {gateway} does not allow the namespace {namespace}: its allowedNamespaces must select it"
                ),
            ),
            None if gateways.malformed.contains_key(gateway) => None,
            None if is_well_formed(gateway) => {
                refuse(Reason::GatewayUnavailable, format!("the gateway {gateway} does not exist"))
            }
            None => refuse(
                Reason::GatewayUnavailable,
                format!(
                    "the annotation {GATEWAY_ANNOTATION} must be NAME or NAMESPACE/NAME, but reads as {:?}",
                    gateway.to_string()
                ),
            ),
        }
    }

    /// A gateway's tunnelled and direct ranges, or why they are not known.
    pub fn ranges(&self, gateway: &Key) -> Result<Split, String> {
        let gateways = self.gateways.read();
        if let Some(error) = gateways.malformed.get(gateway) {
            return Err(format!("the gateway {gateway} cannot be read: {error}"));
        }
        let known =
            gateways.valid.get(gateway).ok_or_else(|| format!("the gateway {gateway} does not exist"))?;
        let excluded = known.excluded.as_ref();
        let excluded = excluded
            .map_err(|error| format!("the gateway {gateway} has an invalid excludeCidrs entry: {error}"))?;
        let (cluster, mut last) =
            (self.cluster()?, known.last_split.0.lock().unwrap_or_else(PoisonError::into_inner));
        last.take_if(|(made_with, _)| !Arc::ptr_eq(made_with, &cluster));
        let (_, split) = last.get_or_insert_with(|| {
            (Arc::clone(&cluster), self.split(known.default_route, excluded, &cluster))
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

    /// A running pod keeps whatever cannot be told. If its gateway has gone, or no longer allows it,
    /// its traffic is dropped.
    pub fn updated(&self, attachment: &Attachment) -> NetworkSpec {
        let (mut new, namespace) = (attachment.spec.clone(), &attachment.pod.namespace);
        let refresh = |name: &Key, old: Gateway| match self.endpoints(name, namespace) {
            Some(endpoints) => Some(Gateway { public_key: endpoints.public_key, ..old }),
            None => {
                let is_deleting = self.gateways.read().valid.get(name).is_some_and(|known| known.deleting);
                (!is_deleting && self.refusal(name, namespace).is_none()).then_some(old)
            }
        };
        if let Some(name) = &attachment.gateway {
            if let Ok(ranges) = self.ranges(name) {
                (new.tunnelled, new.direct) = ranges;
            }
            new.services = self.services(namespace).unwrap_or(new.services);
            new.gateway = new.gateway.and_then(|old| refresh(name, old));
            new.draining_tunnels.retain(|_, _| new.gateway.is_some());
        }
        new.other_gateway_tunnels.retain(|_, other| {
            let name = parse_reference(namespace, &other.name);
            let is_over = self
                .endpoints(&name, namespace)
                .is_some_and(|endpoints| endpoints.is_over(other.gateway.endpoint));
            refresh(&name, other.gateway).map(|gateway| other.gateway = gateway).is_some() && !is_over
        });
        new
    }

    /// `None` unless the gateway exists, has a frontend and a key, and allows that namespace.
    pub fn endpoints(&self, gateway: &Key, namespace: &str) -> Option<GatewayEndpoints> {
        if self.refusal(gateway, namespace).is_some() {
            return None;
        }
        let (gateways, node_infos) = (self.gateways.read(), self.paths.node_info.read());
        let known = gateways.valid.get(gateway)?;
        let Gateway { public_key, endpoint: balancer } = known.server?;
        let zone = node_infos.valid.values().find_map(|node_info| node_info.zone.as_ref());
        let endpoint = |node: &KnownNode| Node {
            endpoint: SocketAddrV4::new(node.address, node.port.unwrap_or(balancer.port())),
            state: node.state,
            nearby: zone == Some(&node.zone),
        };
        let reports = self.paths.reports.borrow().clone();
        Some(GatewayEndpoints {
            public_key,
            balancer,
            nodes: known.nodes.iter().map(endpoint).collect(),
            direct: self.paths.direct,
            reports,
        })
    }

    pub fn node_name(&self, gateway: &Key, endpoint: SocketAddrV4) -> Option<String> {
        let gateways = self.gateways.read();
        gateways
            .valid
            .get(gateway)?
            .nodes
            .iter()
            .find(|node| node.address == *endpoint.ip())
            .map(|node| node.name.clone())
    }

    /// For the event of a pod that has to wait.
    pub fn why_not_ready(&self, gateway: &Key) -> String {
        let endpoints = self.endpoints(gateway, &gateway.namespace);
        let is_reached = endpoints.is_some_and(|endpoints| {
            endpoints.nodes.iter().any(|node| endpoints.health(node.endpoint).answers())
        });
        match self.gateways.read().valid.get(gateway).and_then(|known| known.ready.as_ref()) {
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

/// One that is past the quota tunnels everything, to no node.
fn read_within_quota(gateway: StaticGatewayConfiguration, within_quota: Result<(), String>) -> Known {
    let selectors = GatewaySelectors::within_quota(&gateway, &within_quota);
    let Err(limit) = within_quota else { return read_gateway(gateway) };
    Known {
        selectors,
        excess: Some(limit),
        ..read_gateway(StaticGatewayConfiguration::new("", Default::default()))
    }
}

fn read_gateway(gateway: StaticGatewayConfiguration) -> Known {
    let selectors = GatewaySelectors::of(&gateway);
    let status = gateway.status.unwrap_or_default();
    let profile = &status.gateway_server_profile;
    let server = profile.endpoint().zip(profile.public_key.parse().ok());
    Known {
        excess: None,
        default_route: gateway.spec.default_route,
        excluded: cidr::parse_list(&gateway.spec.exclude_cidrs),
        last_split: LastSplit::default(),
        generation: gateway.metadata.generation,
        server: server
            .filter(|_| gateway.metadata.deletion_timestamp.is_none())
            .map(|(endpoint, public_key)| Gateway { public_key, endpoint }),
        deleting: gateway.metadata.deletion_timestamp.is_some(),
        nodes: status.nodes.iter().filter_map(read_node).collect(),
        ready: Condition::find(&status.conditions, READY),
        selectors,
    }
}

/// `None` for a node that has no address.
fn read_node(node: &GatewayNode) -> Option<KnownNode> {
    let machine = &node.machine;
    Some(KnownNode {
        name: machine.name.clone(),
        address: machine.primary_ip.parse().ok()?,
        port: node.port,
        zone: machine.zone.clone(),
        state: node.state(),
    })
}
