//! The gateways' private keys, which the controller seals for this node in its GatewayStatus.

use std::fs::{self, OpenOptions};
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::time::Duration;

use egress_common::api::{GatewayStatus, SealedKey};
use egress_common::cache::Cache;
use egress_common::ids::GatewayUid;
use egress_common::key::Key;
use egress_common::sealing::NodeKey;
use kube::runtime::watcher::Config;
use kube::{Api, Client};
use tokio::time::timeout;

use crate::intent::Keys;
use crate::report;

/// Until it has its keys the agent is not ready, which holds up a rollout. A controller may be about to start.
const PATIENCE: Duration = Duration::from_secs(30);

/// It outlives a restart of the node, which can then serve again while the controller is down.
pub fn node_key(path: &Path) -> NodeKey {
    if let Some(key) = fs::read(path).ok().and_then(|bytes| NodeKey::from_bytes(&bytes)) {
        return key;
    }
    let key = NodeKey::generate();
    let file = OpenOptions::new().write(true).create(true).truncate(true).mode(0o600).open(path);
    if let Err(error) =
        file.and_then(|mut file| file.write_all(&key.to_bytes()).and_then(|()| file.sync_all()))
    {
        tracing::warn!(%error, "after a restart this node will need the controller: cannot write {}", path.display());
    }
    key
}

/// Holds one value, or none while nothing is sealed for `node_key`. `status` names the node's GatewayStatus.
pub async fn watch(client: &Client, status: &Key, node_key: NodeKey) -> Cache<Keys> {
    let public_key = node_key.public_key();
    let open = move |report: GatewayStatus| {
        let keys = report.status?.keys.filter(|keys| keys.node_public_key == node_key.public_key())?;
        let open = |key: SealedKey| {
            Some((GatewayUid::new(key.uid), str::from_utf8(&node_key.open(&key.sealed)?).ok()?.parse().ok()?))
        };
        Some(keys.gateways.into_iter().filter_map(open).collect())
    };
    let only_ours = Config::default().fields(&format!("metadata.name={}", status.name));
    let mut keys = Cache::start(Api::namespaced(client.clone(), &status.namespace), only_ours, open).await;
    let first_keys = async {
        if keys.read().valid.is_empty() {
            report::announce(client, status, &public_key).await;
        }
        while keys.read().valid.is_empty() {
            keys.changed().await;
        }
    };
    if timeout(PATIENCE, first_keys).await.is_err() {
        tracing::warn!("the controller has sealed no keys for this node yet. Its tunnels stay as they are");
    }
    keys
}
