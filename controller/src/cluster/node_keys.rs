//! Gives each gateway's private key to the nodes that Azure lists in its pool, and to no other.
//!
//! A kubelet chooses its node's labels, provider id and addresses, and so can pass for any machine. Only its
//! name is vouched for. Each agent publishes a public key under that name, and the key is sealed for it.

use std::collections::BTreeMap;
use std::time::Duration;

use egress_common::api::{GatewayStatus, Machine, SealedKey, SealedKeys};
use egress_common::cache::Cache;
use egress_common::key::Key;
use egress_common::{names, sealing};
use kube::api::{Patch, PatchParams};
use kube::runtime::watcher::Config;
use kube::{Api, ResourceExt};
use serde_json::json;
use tokio::time::sleep;

use super::api::{ApiServer, is_stale, with_deadline};
use super::nodes::is_machine;
use super::watches::Watches;
use super::{keys, records};

/// Lets the watch catch up with our own writes.
const PAUSE: Duration = Duration::from_millis(20);
const RETRY_INTERVAL: Duration = Duration::from_secs(2);

/// The machines of each gateway's pools, by its UID. A gateway is absent until Azure has been read for it.
type Pools = BTreeMap<String, Vec<Machine>>;

/// `keys` is by the gateway's UID.
fn plan(
    is_listed: impl Fn(&Machine) -> bool,
    (node_public_key, old): (&str, Option<&SealedKeys>),
    pools: &Pools,
    keys: &BTreeMap<String, keys::Stored>,
) -> SealedKeys {
    let old = old.filter(|old| old.node_public_key == node_public_key);
    let seal = |(uid, key): (&String, &keys::Stored)| {
        let had = old.and_then(|old| old.gateways.iter().find(|sealed| sealed.uid == *uid));
        let Some((machines, (public_key, private_key))) =
            pools.get(uid).zip(key.public_key.as_ref().zip(key.private_key.as_ref()))
        else {
            return had.cloned();
        };
        if !machines.iter().any(&is_listed) {
            return None;
        }
        had.filter(|had| had.public_key == *public_key).cloned().or_else(|| {
            let sealed = sealing::seal(String::from(private_key.clone()).as_bytes(), node_public_key)?;
            Some(SealedKey { uid: uid.clone(), public_key: public_key.clone(), sealed })
        })
    };
    SealedKeys {
        node_public_key: node_public_key.to_owned(),
        gateways: keys.iter().filter_map(seal).collect(),
    }
}

/// The loop that seals them.
pub struct Keeper {
    pub api: ApiServer,
    pub watches: Watches,
}

impl Keeper {
    pub async fn run(mut self) {
        let read = |report: GatewayStatus| {
            let node_key = Some(report.spec.node_public_key).filter(|key| !key.is_empty())?;
            Some((node_key, report.status.and_then(|status| status.keys)))
        };
        let mut nodes = Cache::start(
            Api::namespaced(self.api.client.clone(), &self.api.namespace),
            Config::default(),
            read,
        )
        .await;
        loop {
            let mut has_failed = false;
            let changes = self.key_changes(&nodes.read().valid);
            for (node, keys) in changes {
                let patch = Patch::Merge(json!({"status": {"keys": keys}}));
                let (api, params) = (self.api.beside::<GatewayStatus>(&node), PatchParams::default());
                let written =
                    with_deadline(async { Ok(api.patch_status(&node.name, &params, &patch).await?) }).await;
                if let Some(error) = written.err().filter(|error| !is_stale(error)) {
                    tracing::warn!(node = node.name, "cannot give a node its keys: {error:#}");
                    has_failed = true;
                }
            }
            sleep(if has_failed { RETRY_INTERVAL } else { PAUSE }).await;
            tokio::select! {
                () = std::future::ready(()), if has_failed => {}
                () = nodes.changed() => {}
                () = self.watches.gateways.changed() => {}
                () = self.watches.machines.changed() => {}
                () = self.watches.keys.changed() => {}
                () = self.watches.nodes.changed() => {}
            }
        }
    }

    fn key_changes(&self, nodes: &BTreeMap<Key, (String, Option<SealedKeys>)>) -> Vec<(Key, SealedKeys)> {
        if nodes.is_empty() {
            return Vec::new();
        }
        let mut pools = Pools::new();
        let gateways = Vec::from_iter(self.watches.gateways.read().valid.keys().cloned());
        for objects in gateways.iter().filter_map(|key| self.watches.objects(key)) {
            let record = records::read(&objects);
            let tunnels = record.tunnels.into_iter().flat_map(|tunnel| tunnel.machines);
            let machines = Vec::from_iter(record.machines.into_iter().chain(tunnels));
            let uid = objects.parent().and_then(ResourceExt::uid).filter(|_| !machines.is_empty());
            pools.extend(uid.map(|uid| (uid, machines)));
        }
        let by_uid = |(secret, key): (&Key, &keys::Stored)| {
            Some((secret.name.strip_prefix(&names::key_secret(""))?.to_owned(), key.clone()))
        };
        let keys = self.watches.keys.read().valid.iter().filter_map(by_uid).collect();
        let facts = self.watches.nodes.read();
        let change = |(node, (node_key, old)): (&Key, &(String, Option<SealedKeys>))| {
            let is_trusted = facts.valid.get(&Key::new("", &node.name)).is_some_and(|facts| facts.is_trusted);
            let is_listed = |machine: &Machine| is_machine(machine, &node.name, is_trusted);
            let new = plan(is_listed, (node_key, old.as_ref()), &pools, &keys);
            (old.as_ref() != Some(&new)).then(|| (node.clone(), new))
        };
        nodes.iter().filter_map(change).collect()
    }
}
