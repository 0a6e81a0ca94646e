//! The loop that keeps each gateway's finalizer, key, children and status. It never calls Azure.

mod plan;

use std::collections::BTreeSet;
use std::future::ready;
use std::sync::Arc;
use std::time::Duration;

use egress_common::api::StaticGatewayConfiguration;
use egress_common::ids::GatewayUid;
use egress_common::key::Key;
use egress_common::names;
use egress_common::tasks::TASKS;
use futures::{Stream, StreamExt, stream};
use kube::api::{Patch, PatchParams, PostParams};
use kube::core::{ObjectMeta, PartialObjectMeta, PartialObjectMetaExt};
use kube::runtime::controller::{Action, Config, Controller};
use kube::runtime::events::Recorder;
use kube::runtime::{reflector, watcher};
use kube::{Api, Resource, ResourceExt};
use plan::{Step, plan};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use super::api::{ApiServer, MANAGER, Object, is_stale, with_deadline};
use super::gateway_objects::{GATEWAY_FINALIZER, GatewayObjects, is_deleted};
use super::watches::Watches;
use super::{keys, selectors, status};
use crate::metrics::Reconciliation;

const PARALLEL_GATEWAYS: u16 = 16;
/// Lets the watches catch up with our own writes, and lets other changes share a look.
const PAUSE: Duration = Duration::from_millis(50);
const RETRY_INTERVAL: Duration = Duration::from_secs(3);
/// Time alone can end a drain.
const DRAIN_INTERVAL: Duration = Duration::from_millis(500);

/// All that kube's `Controller` is told of a gateway. A watch of its own would stop at a malformed one, hold
/// those past the quota, and miss children whose gateway has gone.
type Name = PartialObjectMeta<StaticGatewayConfiguration>;

#[derive(Debug, thiserror::Error)]
#[error("a step has failed")]
struct Unfinished;

struct Keeper {
    api: ApiServer,
    watches: Watches,
    recorder: Recorder,
}

pub async fn keep(api: ApiServer, watches: Watches) {
    let keeper =
        Arc::new(Keeper { recorder: Recorder::new(api.client.clone(), MANAGER.into()), api, watches });
    let (names, writer) = reflector::store();
    Controller::for_stream(gateways_with_work(Arc::clone(&keeper), writer), names)
        .with_config(Config::default().concurrency(PARALLEL_GATEWAYS))
        .run(
            async |name: Arc<Name>, keeper: Arc<Keeper>| keeper.reconcile(Key::of(&name.metadata)).await,
            |_, _, _| Action::requeue(RETRY_INTERVAL),
            keeper,
        )
        .for_each(|_| ready(()))
        .await;
}

/// After each change to the watched objects, the gateways that then have work. Only they are in the store.
fn gateways_with_work(
    keeper: Arc<Keeper>,
    writer: reflector::store::Writer<Name>,
) -> impl Stream<Item = watcher::Result<Name>> {
    let start = (keeper.watches.clone(), writer, true);
    let looks = stream::unfold(start, move |(mut watches, mut writer, is_first)| {
        let keeper = Arc::clone(&keeper);
        async move {
            if !is_first {
                sleep(PAUSE).await;
                watches.changed().await;
            }
            let name = |Key { namespace, name }| {
                ObjectMeta { namespace: Some(namespace), name: Some(name), ..ObjectMeta::default() }
                    .into_request_partial()
            };
            let names: Vec<Name> = keeper.with_work().into_iter().map(name).collect();
            writer.apply_watcher_event(&watcher::Event::Init);
            names
                .iter()
                .for_each(|name| writer.apply_watcher_event(&watcher::Event::InitApply(name.clone())));
            writer.apply_watcher_event(&watcher::Event::InitDone);
            Some((stream::iter(names).map(Ok), (watches, writer, false)))
        }
    });
    looks.flatten()
}

fn is_draining(objects: &GatewayObjects) -> bool {
    let status = objects.gateway.as_ref().and_then(|gateway| gateway.status.as_ref());
    status.is_some_and(|status| status.nodes.iter().any(status::is_draining))
}

impl Keeper {
    fn with_work(&self) -> BTreeSet<Key> {
        let (nodes, mut all) = (self.watches.node_view(), self.watches.all_objects());
        all.retain(|objects| is_draining(objects) || !self.steps(objects, &nodes).is_empty());
        all.into_iter().map(|objects| objects.key).collect()
    }

    fn steps(&self, objects: &GatewayObjects, nodes: &status::Nodes) -> Vec<Step> {
        let (key, status) = self.watches.observe(objects, nodes);
        let may_finish = || {
            objects
                .parent()
                .is_none_or(|gateway| selectors::is_recorded(&self.watches, &objects.key, gateway))
        };
        let mut steps = plan(objects, key.as_ref(), status);
        steps.retain(|step| !matches!(step, Step::Finish) || may_finish());
        steps
    }

    #[tracing::instrument(name = "gateway", level = "warn", skip_all, fields(gateway = %key))]
    async fn reconcile(&self, key: Key) -> Result<Action, Unfinished> {
        let _step = TASKS.step("gateway");
        self.wait_for_turn(&key).await;
        let Some(objects) = self.watches.objects(&key) else { return Ok(Action::await_change()) };
        let deleting = objects.parent().is_none_or(|gateway| is_deleted(gateway.meta()));
        let (steps, mut outcome) = (self.steps(&objects, &self.watches.node_view()), Ok(()));
        let has_steps = !steps.is_empty();
        for step in steps {
            let started = Instant::now();
            let result = with_deadline(async { Ok(self.apply(&objects, step).await?) }).await;
            let failure = result.as_ref().err().filter(|error| !is_stale(error));
            Reconciliation { gateway: key.clone(), deleting }
                .record_in_cluster(started.elapsed(), failure.is_some());
            if let Some(error) = failure {
                tracing::warn!("cannot update a gateway: {error:#}");
            }
            outcome = outcome.and(result.map_err(|_| Unfinished));
        }
        if has_steps {
            sleep(PAUSE).await;
        }
        if is_draining(&objects) {
            Ok(Action::requeue(DRAIN_INTERVAL))
        } else {
            outcome.map(|()| Action::await_change())
        }
    }

    /// The `Controller` starts gateways that are due together in no fixed order, and the simulation needs one.
    async fn wait_for_turn(&self, key: &Key) {
        let earlier = self.watches.names().range(..key).count();
        sleep(Duration::from_millis(1 + earlier as u64 % u64::from(PARALLEL_GATEWAYS))).await;
    }

    async fn apply(&self, objects: &GatewayObjects, step: Step) -> kube::Result<()> {
        let gateways: Api<StaticGatewayConfiguration> = self.api.beside(&objects.key);
        let (name, uid) = (
            &objects.key.name,
            objects.parent().and_then(|gateway| GatewayUid::of(gateway.meta())).unwrap_or_default(),
        );
        match (step, objects.parent()) {
            (Step::AddFinalizer(held), _) => {
                let patch = json!({"metadata": {"resourceVersion": held.resource_version(), "finalizers": held.finalizers()}});
                gateways.patch_metadata(name, &PatchParams::default(), &Patch::Merge(patch)).await.map(drop)
            }
            (Step::CreateKey { rotation }, _) => self
                .api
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
                    if let Err(error) = self.recorder.publish(&event, &gateway.object_ref(&())).await {
                        tracing::debug!(%error, "cannot publish an event");
                    }
                }
                Ok(())
            }
            (Step::Finish, Some(gateway)) => {
                self.api.delete_key(&uid).await?;
                self.api.remove_finalizer(gateway, GATEWAY_FINALIZER).await
            }
            (Step::WriteStatus(_) | Step::Finish, None) => Ok(()),
        }
    }

    async fn write_child<K: Object>(&self, key: &Key, child: &K) -> kube::Result<()> {
        let api: Api<K> = self.api.beside(key);
        match child.resource_version() {
            Some(_) => api.replace(&key.name, &PostParams::default(), child).await.map(drop),
            None => api.create(&PostParams::default(), child).await.map(drop),
        }
    }

    /// This takes a gateway's tunnels down, so the API server itself must confirm that the gateway is gone.
    async fn delete_orphans(&self, objects: &GatewayObjects) -> kube::Result<()> {
        let current = self
            .api
            .beside::<StaticGatewayConfiguration>(&objects.key)
            .get_metadata_opt(&objects.key.name)
            .await?;
        if current.is_some_and(|current| {
            objects.parent_uid().is_none_or(|uid| current.metadata.uid.as_ref() == Some(uid))
        }) {
            return Ok(());
        }
        if let Some(child) = objects.machines.as_deref() {
            self.api.delete(child).await?;
        }
        if let Some(child) = objects.balancer.as_deref() {
            self.api.delete(child).await?;
        }
        Ok(())
    }

    async fn patch_key(&self, gateway: &GatewayUid, patch: Value) -> kube::Result<()> {
        let name = names::key_secret(gateway.as_str());
        self.api
            .secrets()
            .patch_metadata(&name, &PatchParams::default(), &Patch::Merge(patch))
            .await
            .map(drop)
    }
}
