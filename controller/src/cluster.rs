//! Kubernetes' side of the controller.

mod add_on;
mod gateway_node_pods;
mod gateway_objects;
mod gateways;
mod guards;
mod identity;
mod intent;
mod keys;
mod lease;
mod node_keys;
mod nodes;
mod placements;
mod preview;
mod ranges;
mod records;
mod selectors;
mod status;
mod unserved_nodes;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use egress_common::api::{
    GatewayLBConfiguration, GatewayStatus, GatewayStatusSpec, GatewayVMConfiguration,
    StaticGatewayConfiguration, StaticGatewayConfigurationStatus,
};
use egress_common::cache::{Cache, Key};
use egress_common::quota::Quota;
use egress_common::selector_records::{self, Record};
use egress_common::{addresses, listing, names};
use gateway_objects::GatewayObjects;
pub use identity::identify;
use kube::api::ObjectMeta;
use kube::runtime::watcher::Config;
use kube::{Api, Client, ResourceExt};
pub use lease::Lease;
pub use nodes::list_nodes;
use nodes::{NodeFacts, read_agent, read_node};
pub use ranges::PodNetwork;
use tokio::sync::watch;

use crate::azure::Arm;
use crate::provision::{self, Intent, Settings};

const MANAGER: &str = "egress-controller";
const LONGEST_ANNOTATION: usize = 1024;
const API_DEADLINE: Duration = Duration::from_secs(15);

/// The watched objects. Each clone notices changes on its own.
#[derive(Clone)]
pub struct Cluster {
    client: Client,
    namespace: String,
    secret_namespace: String,
    settings: Settings,
    placements: Cache<placements::Stored>,
    selectors: Cache<Record>,
    gateways: Cache<StaticGatewayConfiguration>,
    balancers: Cache<GatewayLBConfiguration>,
    machines: Cache<GatewayVMConfiguration>,
    keys: Cache<keys::Stored>,
    reports: Cache<GatewayStatusSpec>,
    nodes: Cache<NodeFacts>,
    /// The node of each gateway agent that is running.
    agents: Cache<String>,
    warnings: watch::Receiver<status::Warnings>,
    warnings_sender: watch::Sender<status::Warnings>,
}

impl Cluster {
    pub async fn watch(client: Client, namespace: &str, secret_namespace: &str, settings: Settings) -> Self {
        let all = Config::default;
        let gateway_agents = all().labels("app.kubernetes.io/component=gateway-agent");
        let (placements, selectors, gateways, balancers, machines, keys, reports, nodes, agents) = tokio::join!(
            Cache::start(
                Api::namespaced(client.clone(), namespace),
                all().labels(addresses::LABEL),
                placements::read
            ),
            Cache::start(
                Api::namespaced(client.clone(), namespace),
                all().labels(selector_records::LABEL).page_size(listing::SMALL_PAGE),
                |map| Record::read(&map)
            ),
            Cache::start_within(Quota::of_gateways(), Api::all(client.clone()), |gateway| Some(trim(
                gateway
            ))),
            Cache::start(Api::all(client.clone()), all(), Some),
            Cache::start(Api::all(client.clone()), all(), Some),
            Cache::start(Api::namespaced(client.clone(), secret_namespace), all(), keys::read),
            Cache::start(Api::namespaced(client.clone(), namespace), all(), |report: GatewayStatus| Some(
                report.spec
            )),
            Cache::start(Api::all(client.clone()), all(), |node| Some(read_node(&node))),
            Cache::start(Api::namespaced(client.clone(), namespace), gateway_agents, read_agent),
        );
        let (namespace, secret_namespace) = (namespace.to_owned(), secret_namespace.to_owned());
        let (warnings_sender, warnings) = watch::channel(status::Warnings::default());
        Self {
            client,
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
            warnings_sender,
        }
    }

    /// Keeps the gateways' objects and their resources in Azure, until the future is dropped.
    pub async fn reconcile(self, arm: Arm) {
        self.discard_foreign_placements().await;
        let (intent, intents) = watch::channel(self.intent());
        tokio::select! {
            // A fixed order, here and below, lets the simulation replay a seed exactly.
            biased;
            () = self.clone().publish_intent(intent) => {}
            () = self.clone().keep_gateways() => {}
            () = self.clone().keep_selectors() => {}
            () = self.clone().keep_out_foreign_placements() => {}
            () = provision::run(arm, self.settings.clone(), intents, Arc::new(self.clone())) => {}
        }
    }

    async fn publish_intent(mut self, sender: watch::Sender<Intent>) {
        loop {
            let intent = self.intent();
            sender.send_if_modified(|old| std::mem::replace(old, intent.clone()) != intent);
            self.changed().await;
        }
    }

    pub(crate) async fn keep_metrics(mut self) {
        loop {
            crate::metrics::show_gateways(&self.gateways.read());
            let summarise =
                |stored: placements::Stored| (stored.placement.id.clone(), stored.placement.summary());
            let summaries = Vec::from_iter(self.own_placements().into_iter().map(summarise));
            crate::metrics::show_retained(addresses::retained(
                summaries.iter().map(|(id, summary)| (id.as_str(), summary)),
            ));
            tokio::select! {
                () = self.gateways.changed() => {}
                () = self.placements.changed() => {}
            }
        }
    }

    async fn changed(&mut self) {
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

    /// Changes what the gateways' statuses warn of.
    fn warn(&self, change: impl FnOnce(&mut status::Warnings)) {
        self.warnings_sender.send_if_modified(|warnings| {
            let before = warnings.clone();
            change(warnings);
            *warnings != before
        });
    }

    fn all_objects(&self) -> Vec<GatewayObjects> {
        let mut keys: BTreeSet<Key> = self.gateways.read().valid.keys().cloned().collect();
        keys.extend(self.balancers.read().valid.keys().cloned());
        keys.extend(self.machines.read().valid.keys().cloned());
        keys.iter().filter_map(|key| self.objects(key)).collect()
    }

    /// `None` if a child is malformed: without it, nothing can safely be done for the gateway.
    fn objects(&self, key: &Key) -> Option<GatewayObjects> {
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
    fn observe(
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

    fn node_view(&self) -> status::Nodes {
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

    fn api<K>(&self, key: &Key) -> Api<K>
    where
        K: kube::Resource<Scope = k8s_openapi::NamespaceResourceScope, DynamicType = ()>,
    {
        Api::namespaced(self.client.clone(), &key.namespace)
    }
}

/// The call was planned from a copy that the watch had yet to bring up to date.
fn is_stale(error: &anyhow::Error) -> bool {
    matches!(error.downcast_ref(), Some(kube::Error::Api(status)) if matches!(status.code, 404 | 409))
}

async fn with_deadline<T>(call: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    tokio::time::timeout(API_DEADLINE, call).await.context("the API server does not answer")?
}

/// Without the metadata that a tenant can make huge, and that we neither read nor write.
fn trim(mut gateway: StaticGatewayConfiguration) -> StaticGatewayConfiguration {
    let ours = [names::ROTATE_KEY_ANNOTATION, names::INHERIT_ANNOTATION, names::HAND_BACK_ANNOTATION];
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
