//! Keeps the node's GatewayStatus. It runs apart from the data path, which never waits for it.

use std::sync::Arc;
use std::time::Duration;

use egress_common::api::{GatewayStatus, GatewayStatusSpec, Reason};
use egress_common::cache::Cache;
use egress_common::conditions::{Condition, READY};
use egress_common::key::Key;
use egress_datapath::gateway;
use egress_gateway_agent::probe::ProbeFiles;
use k8s_openapi::api::core::v1::Node;
use k8s_openapi::jiff::Timestamp;
use kube::api::{Patch, PatchParams, PostParams};
use kube::runtime::watcher;
use kube::{Api, Client, Resource, ResourceExt};
use serde_json::json;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use crate::node_status::{Connections, NodeStatus};

/// Changes that come faster than this share a write.
const BATCH_INTERVAL: Duration = Duration::from_millis(250);
const RETRY_INTERVAL: Duration = Duration::from_secs(2);
const WRITE_DEADLINE: Duration = Duration::from_secs(15);
/// Each count reads the whole connection table.
const COUNT_INTERVAL: Duration = Duration::from_secs(2);

pub async fn run(
    client: Client,
    (key, node_public_key): (Key, String),
    mut node_status: watch::Receiver<NodeStatus>,
    probe_files: ProbeFiles,
    datapath: Arc<gateway::Node>,
) {
    let mut stored = watch_own(&client, &key).await;
    let (mut connections, mut next_count) = (None, Instant::now());
    loop {
        let latest = node_status.borrow_and_update().clone();
        if !latest.is_draining() {
            connections = None;
        } else if Instant::now() >= next_count {
            connections = count(&datapath).await;
            next_count = Instant::now() + COUNT_INTERVAL;
        }
        let awaits_probe = latest.awaits_probe(&probe_files);
        let spec = GatewayStatusSpec {
            node_public_key: node_public_key.clone(),
            ..latest.to_spec(&probe_files, connections.as_ref())
        };
        let current = stored.read().valid.get(&key).cloned();
        let written = timeout(WRITE_DEADLINE, write(&client, &key, current, spec)).await;
        if let Err(error) = written.map_err(anyhow::Error::from).and_then(|written| Ok(written?)) {
            tracing::warn!(%error, "cannot write the GatewayStatus");
            sleep(RETRY_INTERVAL).await;
            continue;
        }
        sleep(BATCH_INTERVAL).await;
        tokio::select! {
            changed = node_status.changed() => if changed.is_err() { return },
            () = std::future::ready(()), if awaits_probe => {}
            () = sleep_until(next_count), if latest.is_draining() => {}
            () = stored.changed() => {}
        }
    }
}

/// Publishes the node's public key, and leaves the rest as the last agent wrote it. The caller sets the deadline.
pub async fn announce(client: &Client, key: &Key, node_public_key: &str) {
    let stored = watch_own(client, key).await;
    loop {
        let current = stored.read().valid.get(key).cloned();
        let rest = current.as_ref().map(|found| found.spec.clone()).unwrap_or_default();
        match write(
            client,
            key,
            current,
            GatewayStatusSpec { node_public_key: node_public_key.to_owned(), ..rest },
        )
        .await
        {
            Ok(()) => return,
            Err(error) => tracing::warn!(%error, "cannot write the GatewayStatus"),
        }
        sleep(RETRY_INTERVAL).await;
    }
}

async fn watch_own(client: &Client, key: &Key) -> Cache<GatewayStatus> {
    let only_ours = watcher::Config::default().fields(&format!("metadata.name={}", key.name));
    Cache::start(Api::namespaced(client.clone(), &key.namespace), only_ours, Some).await
}

/// A failure must not read as zero, which would end the drain.
async fn count(datapath: &gateway::Node) -> Option<Connections> {
    let counted = datapath.connections().await;
    counted.inspect_err(|error| tracing::warn!("cannot count connections: {error:#}")).ok()
}

async fn write(
    client: &Client,
    key: &Key,
    current: Option<GatewayStatus>,
    spec: GatewayStatusSpec,
) -> kube::Result<()> {
    let api = Api::<GatewayStatus>::namespaced(client.clone(), &key.namespace);
    let failures = &spec.failed_gateway_configurations;
    let condition = match failures.first() {
        None => Condition::yes(Reason::Serving, "The node serves every gateway that is assigned to it."),
        Some(first) => Condition::no(
            Reason::SetupFailed,
            format!("{}: {}", first.static_gateway_configuration, first.message),
        ),
    };
    let written = match current {
        Some(current) if current.spec == spec => current,
        Some(current) => {
            api.replace(&key.name, &PostParams::default(), &GatewayStatus { spec, ..current }).await?
        }
        None => {
            // Read afresh: a node that registers again has a new UID, and the old one owns nothing.
            let node = Api::<Node>::all(client.clone()).get_metadata(&key.name).await?;
            let mut new = GatewayStatus::new(&key.name, spec);
            new.owner_references_mut().extend(node.owner_ref(&()));
            api.create(&PostParams::default(), &new).await?
        }
    };
    let previous = written.status.map(|status| status.conditions).unwrap_or_default();
    if Condition::find(&previous, READY).as_ref() != Some(&condition) {
        let condition = condition.to_stored(READY, None, &previous, Timestamp::now());
        let patch = Patch::Merge(json!({"status": {"conditions": [condition]}}));
        api.patch_status(&key.name, &PatchParams::default(), &patch).await?;
    }
    Ok(())
}
