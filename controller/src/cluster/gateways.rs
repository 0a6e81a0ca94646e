//! The loop that keeps each gateway's finalizer, key, children and status. It never calls Azure.

use std::time::Duration;

use egress_common::api::{
    GatewayLBConfiguration, GatewayLBConfigurationSpec, GatewayVMConfiguration, GatewayVMConfigurationSpec,
    Reason, StaticGatewayConfiguration, StaticGatewayConfigurationStatus,
};
use egress_common::cache::Key;
use egress_common::names;
use egress_common::tasks::TASKS;
use futures::StreamExt;
use k8s_openapi::api::core::v1::Secret;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::api::{DeleteParams, Patch, PatchParams, PostParams};
use kube::core::ObjectMeta;
use kube::runtime::events::Recorder;
use kube::{Api, Resource, ResourceExt};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep, timeout};

use super::gateway_objects::{
    BALANCER_FINALIZER, GATEWAY_FINALIZER, GATEWAY_UID_ANNOTATION, GatewayObjects, MACHINES_FINALIZER,
    is_deleted,
};
use super::records::Object;
use super::{Cluster, MANAGER, is_stale, keys, status, with_deadline};
use crate::metrics::Reconciliation;

const PARALLEL_GATEWAYS: usize = 16;
/// Lets the watches catch up with our own writes, and lets other changes share a pass.
const PAUSE: Duration = Duration::from_millis(50);
const RETRY_INTERVAL: Duration = Duration::from_secs(3);
/// Time alone can end a drain.
const DRAIN_INTERVAL: Duration = Duration::from_millis(500);

#[derive(Debug)]
enum Step {
    AddFinalizer(Box<StaticGatewayConfiguration>),
    CreateKey {
        rotation: Option<String>,
    },
    LabelKey,
    RotateKey {
        rotation: String,
        resource_version: String,
    },
    /// Creates the child if it has no resourceVersion.
    WriteBalancer(GatewayLBConfiguration),
    WriteMachines(GatewayVMConfiguration),
    WriteStatus(StaticGatewayConfigurationStatus),
    /// The gateway went without its finalizer. Deleting the children has its addresses retained.
    DeleteOrphans,
    /// Everything else has gone.
    Finish,
}

/// Each step's result shows in the watches and brings on the next.
fn plan(
    objects: &GatewayObjects,
    key: Option<&keys::Stored>,
    status: Option<StaticGatewayConfigurationStatus>,
) -> Vec<Step> {
    let Some(gateway) = objects.parent() else {
        let is_orphaned = objects.malformed.is_none() && !objects.children().all(is_deleted);
        return is_orphaned.then_some(Step::DeleteOrphans).into_iter().collect();
    };
    let is_held = gateway.finalizers().iter().any(|finalizer| finalizer == GATEWAY_FINALIZER);
    let mut steps = Vec::new();
    if is_deleted(gateway.meta()) {
        if objects.children().next().is_none() {
            return is_held.then_some(Step::Finish).into_iter().collect();
        }
    } else if !is_held {
        let mut held = gateway.clone();
        held.finalizers_mut().push(GATEWAY_FINALIZER.to_owned());
        return vec![Step::AddFinalizer(Box::new(held))];
    } else {
        steps.extend(plan_key(gateway, key, status.as_ref()));
        steps.extend(plan_children(objects, gateway));
    }
    steps.extend(status.filter(|status| gateway.status.as_ref() != Some(status)).map(Step::WriteStatus));
    steps
}

fn plan_key(
    gateway: &StaticGatewayConfiguration,
    key: Option<&keys::Stored>,
    status: Option<&StaticGatewayConfigurationStatus>,
) -> Option<Step> {
    let rotation = gateway.annotations().get(names::ROTATE_KEY_ANNOTATION).cloned();
    let Some(key) = key else {
        return Some(Step::CreateKey { rotation });
    };
    if !key.labelled {
        return Some(Step::LabelKey);
    }
    let rotation = rotation.filter(|wanted| key.rotation.as_ref() != Some(wanted))?;
    // A node without its agent would keep the old key, and so lose its pods.
    let all_can_follow = status?.nodes.iter().all(|node| node.reason != Reason::AgentNotRunning);
    all_can_follow.then(|| Step::RotateKey { rotation, resource_version: key.resource_version.clone() })
}

fn plan_children(objects: &GatewayObjects, gateway: &StaticGatewayConfiguration) -> Vec<Step> {
    let (name, egress) = (&objects.key.name, &gateway.spec.egress);
    let mut balancer =
        objects.balancer.clone().unwrap_or_else(|| GatewayLBConfiguration::new(name, Default::default()));
    balancer.spec = GatewayLBConfigurationSpec { egress: egress.clone() };
    adopt(balancer.meta_mut(), gateway.controller_owner_ref(&()), BALANCER_FINALIZER);
    if objects.balancer.as_ref() != Some(&balancer) {
        return vec![Step::WriteBalancer(balancer)];
    }

    let mut machines =
        objects.machines.clone().unwrap_or_else(|| GatewayVMConfiguration::new(name, Default::default()));
    machines.spec = GatewayVMConfigurationSpec { egress: egress.clone() };
    machines.annotations_mut().insert(GATEWAY_UID_ANNOTATION.to_owned(), gateway.uid().unwrap_or_default());
    adopt(machines.meta_mut(), balancer.controller_owner_ref(&()), MACHINES_FINALIZER);
    (objects.machines.as_ref() != Some(&machines))
        .then_some(Step::WriteMachines(machines))
        .into_iter()
        .collect()
}

fn adopt(child: &mut ObjectMeta, owner: Option<OwnerReference>, finalizer: &str) {
    // The API server takes no new finalizer then, and the garbage collector would fight over the owner.
    if is_deleted(child) {
        return;
    }
    let finalizers = child.finalizers.get_or_insert_default();
    if !finalizers.iter().any(|found| found == finalizer) {
        finalizers.push(finalizer.to_owned());
    }
    let owners = child.owner_references.get_or_insert_default();
    if let Some(owner) = owner.filter(|owner| !owners.iter().any(|found| found.uid == owner.uid)) {
        owners.retain(|found| found.controller != Some(true));
        owners.push(owner);
    }
}

impl Cluster {
    pub async fn keep_gateways(mut self) {
        let recorder = Recorder::new(self.client.clone(), MANAGER.into());
        loop {
            let passes =
                futures::stream::iter(self.all_objects()).map(|objects| self.keep(objects, &recorder));
            let all_done =
                passes.buffer_unordered(PARALLEL_GATEWAYS).fold(true, async |all, done| all && done).await;
            if self.has_running_drain() {
                let _ = timeout(DRAIN_INTERVAL, self.changed()).await;
            } else if all_done {
                self.changed().await;
            } else {
                let _ = timeout(RETRY_INTERVAL, self.changed()).await;
            }
            sleep(PAUSE).await;
        }
    }

    fn has_running_drain(&self) -> bool {
        let gateways = self.gateways.read();
        let statuses = gateways.valid.values().filter_map(|gateway| gateway.status.as_ref());
        statuses.flat_map(|status| &status.nodes).any(status::is_draining)
    }

    /// Says whether every step succeeded.
    #[tracing::instrument(name = "gateway", level = "warn", skip_all, fields(gateway = %objects.key))]
    async fn keep(&self, objects: GatewayObjects, recorder: &Recorder) -> bool {
        let _step = TASKS.step("gateway");
        let (key, status) = self.observe(&objects, &self.node_view());
        let mut done = true;
        let may_finish =
            || objects.parent().is_none_or(|gateway| self.has_recorded_selector(&objects.key, gateway));
        for step in plan(&objects, key.as_ref(), status) {
            if matches!(step, Step::Finish) && !may_finish() {
                continue;
            }
            let (started, deleting) =
                (Instant::now(), objects.parent().is_none_or(|gateway| is_deleted(gateway.meta())));
            let result = with_deadline(async { Ok(self.apply(&objects, step, recorder).await?) }).await;
            let failed = result.as_ref().is_err_and(|error| !is_stale(error));
            Reconciliation { gateway: objects.key.clone(), deleting }
                .record_in_cluster(started.elapsed(), failed);
            let Err(error) = result else { continue };
            if failed {
                tracing::warn!(gateway = %objects.key, "cannot update a gateway: {error:#}");
            }
            done = false;
        }
        done
    }

    async fn apply(&self, objects: &GatewayObjects, step: Step, recorder: &Recorder) -> kube::Result<()> {
        let gateways: Api<StaticGatewayConfiguration> = self.api(&objects.key);
        let (name, uid) =
            (&objects.key.name, objects.parent().and_then(ResourceExt::uid).unwrap_or_default());
        match (step, objects.parent()) {
            (Step::AddFinalizer(held), _) => {
                let patch = json!({"metadata": {"resourceVersion": held.resource_version(), "finalizers": held.finalizers()}});
                gateways.patch_metadata(name, &PatchParams::default(), &Patch::Merge(patch)).await.map(drop)
            }
            (Step::CreateKey { rotation }, _) => self
                .secrets()
                .create(&PostParams::default(), &keys::generate(&objects.key, &uid, rotation))
                .await
                .map(drop),
            (Step::LabelKey, _) => {
                self.patch_key(&uid, json!({"metadata": {"labels": keys::labels(&objects.key)}})).await
            }
            (Step::RotateKey { rotation, resource_version }, _) => {
                self.patch_key(&uid, keys::rotate(&rotation, &resource_version)).await
            }
            (Step::WriteBalancer(child), _) => self.write_child(&objects.key, &child).await,
            (Step::WriteMachines(child), _) => self.write_child(&objects.key, &child).await,
            (Step::DeleteOrphans, _) => self.delete_orphans(objects).await,
            (Step::WriteStatus(new), Some(gateway)) => {
                let events = status::events(gateway.status.as_ref(), &new);
                let updated = StaticGatewayConfiguration { status: Some(new), ..gateway.clone() };
                gateways.replace_status(name, &PostParams::default(), &updated).await?;
                for event in events {
                    // A namespace that is being deleted takes none.
                    if let Err(error) = recorder.publish(&event, &gateway.object_ref(&())).await {
                        tracing::debug!(%error, "cannot publish an event");
                    }
                }
                Ok(())
            }
            (Step::Finish, Some(gateway)) => {
                self.delete_key(&uid).await?;
                self.remove_finalizer(gateway, GATEWAY_FINALIZER).await
            }
            (Step::WriteStatus(_) | Step::Finish, None) => Ok(()),
        }
    }

    async fn write_child<K: Object>(&self, key: &Key, child: &K) -> kube::Result<()> {
        let api: Api<K> = self.api(key);
        match child.resource_version() {
            Some(_) => api.replace(&key.name, &PostParams::default(), child).await.map(drop),
            None => api.create(&PostParams::default(), child).await.map(drop),
        }
    }

    /// This takes a gateway's tunnels down, so the API server itself must confirm that the gateway is gone.
    async fn delete_orphans(&self, objects: &GatewayObjects) -> kube::Result<()> {
        let current =
            self.api::<StaticGatewayConfiguration>(&objects.key).get_metadata_opt(&objects.key.name).await?;
        if current.is_some_and(|current| {
            objects.parent_uid().is_none_or(|uid| current.metadata.uid.as_ref() == Some(uid))
        }) {
            return Ok(());
        }
        if let Some(child) = &objects.machines {
            self.delete(child).await?;
        }
        if let Some(child) = &objects.balancer {
            self.delete(child).await?;
        }
        Ok(())
    }

    async fn patch_key(&self, gateway_uid: &str, patch: Value) -> kube::Result<()> {
        let name = names::key_secret(gateway_uid);
        self.secrets().patch_metadata(&name, &PatchParams::default(), &Patch::Merge(patch)).await.map(drop)
    }

    pub(super) async fn delete_key(&self, gateway_uid: &str) -> kube::Result<()> {
        match self.secrets().delete(&names::key_secret(gateway_uid), &DeleteParams::default()).await {
            Err(kube::Error::Api(status)) if status.is_not_found() => Ok(()),
            deleted => deleted.map(drop),
        }
    }

    fn secrets(&self) -> Api<Secret> {
        Api::namespaced(self.client.clone(), &self.secret_namespace)
    }
}

#[cfg(test)]
mod tests;
