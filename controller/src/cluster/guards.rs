//! Makes `kubectl drain` wait for a gateway node's connections.
//!
//! It ignores the pods of DaemonSets, so each node that carries a gateway gets a pod of its own. An
//! evicted one ignores SIGTERM through a long grace period, which we cut short when the node may go.

mod plan;

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Context;
use egress_common::cache::Cache;
use egress_common::key::Key;
use egress_common::names;
use k8s_openapi::api::core::v1::{ConfigMap, Node, Pod, PodTemplate};
use kube::api::{DeleteParams, ListParams, PostParams, Preconditions};
use kube::runtime::watcher::Config;
use kube::{Api, Resource, ResourceExt};
use plan::{Demand, Guard, Step};
use tokio::time::sleep;
use uuid::Uuid;

use super::api::{ApiServer, is_stale, with_deadline};
use super::gateway_objects::is_deleted;
use super::nodes::read_node;
use super::records;
use super::status::{self, Warner};
use super::watches::Watches;

const TEMPLATE: &str = "static-egress-drain-guard";
const SELECTOR: &str = "app.kubernetes.io/component=drain-guard";
/// On a guard: the template that it was made from.
const REVISION_ANNOTATION: &str = "egressgateway.kubernetes.azure.com/template-revision";
const MAX_NAME_LENGTH: usize = 253;
/// Lets changes share a pass.
const PAUSE: Duration = Duration::from_millis(100);
/// Lets the watch show our writes, and keeps a guard that fails at once from making us spin.
const PAUSE_AFTER_WRITES: Duration = Duration::from_secs(1);

/// The loop that keeps the drain guards.
pub struct Keeper {
    pub api: ApiServer,
    pub watches: Watches,
    pub warner: Warner,
}

impl Keeper {
    pub async fn run(mut self) {
        let named = |name: &str| Config::default().fields(&format!("metadata.name={name}"));
        let (client, namespace) = (&self.api.client, &self.api.namespace);
        let (mut templates, mut guards, mut removal) = tokio::join!(
            Cache::<PodTemplate>::start(Api::namespaced(client.clone(), namespace), named(TEMPLATE), Some),
            Cache::start(
                Api::namespaced(client.clone(), namespace),
                Config::default().labels(SELECTOR),
                read_guard
            ),
            Cache::start(
                Api::namespaced(client.clone(), namespace),
                named(names::PLUGIN_CONFIG_MAP),
                read_removal
            ),
        );
        let mut refusals = BTreeMap::new();
        loop {
            let template = templates.read().valid.values().next().cloned();
            let existing: Vec<Guard> = guards.read().valid.values().cloned().collect();
            let nodes = self.watches.node_view();
            // Nothing would cut a guard's grace period short once we have been uninstalled.
            let is_uninstalling = !removal.read().valid.is_empty();
            let demand = if is_uninstalling { Demand::default() } else { self.demand(&nodes) };
            let wanted = template.as_ref().map(revision);
            let steps = plan::plan(&demand, &nodes, &existing, wanted.as_deref());
            for step in &steps {
                let result = with_deadline(self.apply_to_guard(step, template.as_ref())).await;
                match result {
                    Ok(()) => drop(refusals.remove(step.node())),
                    Err(error) if is_stale(&error) => {}
                    Err(error) => {
                        tracing::warn!(?step, "cannot update a drain guard: {error:#}");
                        refusals.insert(step.node().to_owned(), describe(&error));
                    }
                }
            }
            refusals.retain(|node, _| demand.carrying.contains(node));
            self.warner.warn(|warnings| {
                warnings.unguarded =
                    plan::unguarded(&demand, &existing, template.is_some(), &refusals, &warnings.unguarded);
            });
            if !steps.is_empty() {
                sleep(PAUSE_AFTER_WRITES).await;
                continue;
            }
            tokio::select! {
                () = self.watches.changed() => {}
                () = templates.changed() => {}
                () = guards.changed() => {}
                () = removal.changed() => {}
            }
            sleep(PAUSE).await;
        }
    }

    fn demand(&self, nodes: &status::Nodes) -> Demand {
        let mut demand = Demand::default();
        let gateways = self.watches.gateways.read().valid.clone();
        for (key, gateway) in gateways.iter().filter(|(_, gateway)| !is_deleted(gateway.meta())) {
            let due = self.watches.objects(key).and_then(|objects| self.watches.observe(&objects, nodes).1);
            demand.add(key, gateway.status.as_ref(), due.as_ref(), nodes);
        }
        let malformed: Vec<Key> = self.watches.gateways.read().malformed.keys().cloned().collect();
        for objects in malformed.iter().filter_map(|key| self.watches.objects(key)) {
            demand.in_doubt.extend(records::read(&objects).machines.into_iter().map(|machine| machine.name));
        }
        demand
    }

    async fn apply_to_guard(&self, step: &Step, template: Option<&PodTemplate>) -> anyhow::Result<()> {
        let pods = Api::<Pod>::namespaced(self.api.client.clone(), &self.api.namespace);
        // The watches may show a drain's eviction before its cordon, and replacing the guard would end it.
        if matches!(step, Step::Replace(_)) && self.is_cordoned_now(step.node()).await? {
            return Ok(());
        }
        if let Step::Delete(guard) | Step::Replace(guard) = step {
            let same = Preconditions { uid: Some(guard.uid.clone()), resource_version: None };
            pods.delete(&guard.name, &DeleteParams::default().grace_period(0).preconditions(same)).await?;
        }
        if let Step::Create(node) | Step::Replace(Guard { node, .. }) = step {
            let pod = template.and_then(|template| new_guard(template, node));
            pods.create(&PostParams::default(), &pod.context("the PodTemplate is empty")?).await?;
        }
        Ok(())
    }

    async fn is_cordoned_now(&self, node: &str) -> kube::Result<bool> {
        let named = ListParams::default().fields(&format!("metadata.name={node}"));
        let nodes = Api::<Node>::all(self.api.client.clone()).list(&named).await?;
        Ok(nodes.iter().any(|node| read_node(node).cordoned))
    }
}

/// The API server's own words, if it gave any.
fn describe(error: &anyhow::Error) -> String {
    match error.downcast_ref() {
        Some(kube::Error::Api(status)) => status.message.clone(),
        _ => error.to_string(),
    }
}

fn revision(template: &PodTemplate) -> String {
    format!("{}/{}", template.uid().unwrap_or_default(), template.metadata.generation.unwrap_or_default())
}

fn read_removal(map: ConfigMap) -> Option<()> {
    (map.data?.get(names::PLUGIN_STATE_ENTRY)? == names::PLUGIN_REMOVED).then_some(())
}

fn read_guard(pod: Pod) -> Option<Guard> {
    let status = pod.status.clone().unwrap_or_default();
    let phase = status.phase.as_deref();
    Some(Guard {
        name: pod.name_any(),
        uid: pod.uid()?,
        node: pod.spec.as_ref()?.node_name.clone()?,
        revision: pod.annotations().get(REVISION_ANNOTATION).cloned().unwrap_or_default(),
        running: phase == Some("Running"),
        ended: matches!(phase, Some("Failed" | "Succeeded")),
        message: status.message.unwrap_or_default(),
        evicted: is_deleted(pod.meta()),
        released: pod.metadata.deletion_grace_period_seconds == Some(0),
    })
}

/// Named after its node, so that no node gets two.
fn new_guard(template: &PodTemplate, node: &str) -> Option<Pod> {
    let pattern = template.template.clone()?;
    let (mut metadata, mut spec) = (pattern.metadata.unwrap_or_default(), pattern.spec?);
    let mut name = format!("{TEMPLATE}-{node}");
    if name.len() > MAX_NAME_LENGTH {
        name = format!("{TEMPLATE}-{}", Uuid::new_v3(&Uuid::NAMESPACE_DNS, node.as_bytes()));
    }
    metadata.name = Some(name);
    metadata.annotations.get_or_insert_default().insert(REVISION_ANNOTATION.to_owned(), revision(template));
    // Without a controller, kubectl drain would ask for --force, and nothing would collect the pod.
    metadata.owner_references = Some(vec![template.controller_owner_ref(&())?]);
    spec.node_name = Some(node.to_owned());
    Some(Pod { metadata, spec: Some(spec), status: None })
}
