//! The objects that the controller watches, and what follows from them. It only reads.

use std::collections::BTreeSet;
use std::sync::Arc;

use egress_common::api::{
    GatewayLBConfiguration, GatewayStatus, GatewayStatusSpec, GatewayVMConfiguration,
    StaticGatewayConfiguration, StaticGatewayConfigurationStatus,
};
use egress_common::cache::Cache;
use egress_common::key::Key;
use egress_common::quota::Quota;
use egress_common::selection::selector_records::{self, Record};
use egress_common::{addresses, listing, names};
use kube::api::ObjectMeta;
use kube::runtime::watcher::Config;
use kube::{Api, ResourceExt};
use tokio::sync::watch;

use super::api::ApiServer;
use super::gateway_objects::GatewayObjects;
use super::nodes::{NodeFacts, read_agent, read_node};
use super::{keys, placements, status};
use crate::provision::Settings;

const LONGEST_ANNOTATION: usize = 1024;

/// Each clone notices changes on its own.
#[derive(Clone)]
pub struct Watches {
    pub namespace: String,
    secret_namespace: String,
    pub settings: Settings,
    pub placements: Cache<Arc<placements::Stored>>,
    pub selectors: Cache<Record>,
    pub gateways: Cache<Arc<StaticGatewayConfiguration>>,
    pub balancers: Cache<Arc<GatewayLBConfiguration>>,
    pub machines: Cache<Arc<GatewayVMConfiguration>>,
    pub keys: Cache<keys::Stored>,
    pub reports: Cache<GatewayStatusSpec>,
    pub nodes: Cache<NodeFacts>,
    /// The node of each gateway agent that is running.
    pub agents: Cache<String>,
    warnings: watch::Receiver<status::Warnings>,
}

impl Watches {
    /// Returns once everything has been listed.
    pub async fn start(
        api: &ApiServer,
        settings: Settings,
        warnings: watch::Receiver<status::Warnings>,
    ) -> Self {
        let ApiServer { client, namespace, secret_namespace } = api;
        let all = Config::default;
        let gateway_agents = all().labels("app.kubernetes.io/component=gateway-agent");
        let (placements, selectors, gateways, balancers, machines, keys, reports, nodes, agents) = tokio::join!(
            Cache::start(Api::namespaced(client.clone(), namespace), all().labels(addresses::LABEL), |map| {
                placements::read(map).map(Arc::new)
            }),
            Cache::start(
                Api::namespaced(client.clone(), namespace),
                all().labels(selector_records::LABEL).page_size(listing::SMALL_PAGE),
                |map| Record::read(&map)
            ),
            Cache::start_within(Quota::of_gateways(), Api::all(client.clone()), |gateway| Some(Arc::new(
                trim(gateway)
            ))),
            Cache::start(Api::all(client.clone()), all(), |child| Some(Arc::new(child))),
            Cache::start(Api::all(client.clone()), all(), |child| Some(Arc::new(child))),
            Cache::start(Api::namespaced(client.clone(), secret_namespace), all(), keys::read),
            Cache::start(Api::namespaced(client.clone(), namespace), all(), |report: GatewayStatus| Some(
                report.spec
            )),
            Cache::start(Api::all(client.clone()), all(), |node| Some(read_node(&node))),
            Cache::start(Api::namespaced(client.clone(), namespace), gateway_agents, read_agent),
        );
        let (namespace, secret_namespace) = (namespace.clone(), secret_namespace.clone());
        Self {
            namespace,
            secret_namespace,
            settings,
            placements,
            selectors,
            gateways,
            balancers,
            machines,
            keys,
            reports,
            nodes,
            agents,
            warnings,
        }
    }

    pub async fn changed(&mut self) {
        tokio::select! {
            biased;
            () = self.gateways.changed() => {}
            () = self.balancers.changed() => {}
            () = self.placements.changed() => {}
            () = self.selectors.changed() => {}
            () = self.machines.changed() => {}
            () = self.keys.changed() => {}
            () = self.reports.changed() => {}
            () = self.nodes.changed() => {}
            () = self.agents.changed() => {}
            Ok(()) = self.warnings.changed() => {}
        }
    }

    pub fn is_own(&self, stored: &placements::Stored) -> bool {
        stored.cluster_uid.as_ref() == Some(&self.settings.cluster.uid)
    }

    pub fn own_placements(&self) -> Vec<Arc<placements::Stored>> {
        self.placements.read().valid.values().filter(|stored| self.is_own(stored)).cloned().collect()
    }

    /// The names of all gateways, and of children whose gateway has gone.
    pub fn names(&self) -> BTreeSet<Key> {
        let mut keys: BTreeSet<Key> = self.gateways.read().valid.keys().cloned().collect();
        keys.extend(self.balancers.read().valid.keys().cloned());
        keys.extend(self.machines.read().valid.keys().cloned());
        keys
    }

    pub fn all_objects(&self) -> Vec<GatewayObjects> {
        self.names().iter().filter_map(|key| self.objects(key)).collect()
    }

    /// `None` if a child is malformed: without it, nothing can safely be done for the gateway.
    pub fn objects(&self, key: &Key) -> Option<GatewayObjects> {
        let (gateways, balancers, machines) =
            (self.gateways.read(), self.balancers.read(), self.machines.read());
        let readable = !balancers.malformed.contains_key(key) && !machines.malformed.contains_key(key);
        readable.then(|| GatewayObjects {
            key: key.clone(),
            gateway: gateways.valid.get(key).cloned(),
            malformed: gateways.malformed.get(key).cloned(),
            balancer: balancers.valid.get(key).cloned(),
            machines: machines.valid.get(key).cloned(),
        })
    }

    /// The gateway's key, and the status that it should have now.
    pub fn observe(
        &self,
        objects: &GatewayObjects,
        nodes: &status::Nodes,
    ) -> (Option<keys::Stored>, Option<StaticGatewayConfigurationStatus>) {
        let uid = objects.parent().and_then(ResourceExt::uid).unwrap_or_default();
        let secret = Key::new(&self.secret_namespace, &names::key_secret(&uid));
        let key = self.keys.read().valid.get(&secret).cloned();
        let clock =
            status::Clock { now: self.settings.clock.now(), drain_deadline: self.settings.drain_deadline };
        let status = status::compute(objects, (&secret, key.as_ref()), nodes, &self.warnings.borrow(), clock);
        (key, status)
    }

    pub fn node_view(&self) -> status::Nodes {
        let (reports, agents, nodes) = (self.reports.read(), self.agents.read(), self.nodes.read());
        let view = |facts: &NodeFacts| {
            let node = facts.gateway.as_ref()?;
            let report = reports.valid.get(&Key::new(&self.namespace, &node.name));
            let state = status::NodeView {
                ready: facts.ready,
                cordoned: facts.cordoned,
                ebpf_host_routing: facts.ebpf_host_routing,
                is_trusted: facts.is_trusted,
                agent_running: agents.valid.values().any(|name| *name == node.name),
                report: report.cloned().unwrap_or_default(),
            };
            Some((node.name.clone(), state))
        };
        nodes.valid.values().filter_map(view).collect()
    }
}

/// Without the metadata that a tenant can make huge, and that we neither read nor write.
fn trim(mut gateway: StaticGatewayConfiguration) -> StaticGatewayConfiguration {
    let ours = [
        names::ROTATE_KEY_ANNOTATION,
        names::INHERIT_ANNOTATION,
        names::HAND_BACK_ANNOTATION,
        names::ACCEPT_ADDRESSES_ANNOTATION,
    ];
    let ObjectMeta { annotations, labels, owner_references, .. } = &mut gateway.metadata;
    (*labels, *owner_references) = (None, None);
    for annotations in annotations.iter_mut() {
        annotations.retain(|key, _| ours.contains(&key.as_str()));
        annotations
            .values_mut()
            .for_each(|text| *text = text[..text.floor_char_boundary(LONGEST_ANNOTATION)].to_owned());
    }
    gateway
}
