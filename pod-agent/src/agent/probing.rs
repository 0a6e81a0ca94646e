//! Has the nodes of each gateway probed for as long as one of this node's pods uses it.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;
use std::time::Duration;

use egress_datapath::probe::{Target, Targets};
use egress_model::wireguard::PrivateKey;
use tokio::sync::watch;

use super::files;
use super::routing::Routing;
use super::store::Store;

/// Many pods move at once in a failover, and share one look.
const PAUSE: Duration = Duration::from_millis(50);

/// Kept on the node, so that gateways know it after a restart of the agent.
pub fn key(path: &Path) -> PrivateKey {
    if let Some(key) = fs::read_to_string(path).ok().and_then(|text| text.parse().ok()) {
        return key;
    }
    let key = PrivateKey::generate();
    if let Err(error) = files::replace(path, String::from(key.clone()).as_bytes(), 0o600) {
        tracing::warn!("the probes will get a new key at the next start: {error:#}");
    }
    key
}

pub async fn keep_targets(store: Store, mut routing: Routing, targets: watch::Sender<Targets>) {
    let mut changes = store.changes();
    loop {
        let mut new = Targets::new();
        for attachment in store.all() {
            let egress = &attachment.spec.egress;
            for gateway in BTreeSet::from_iter(egress.gateways()) {
                let Some(endpoints) = routing.endpoints(&gateway.into(), &attachment.pod.namespace).found()
                else {
                    continue;
                };
                // A node that the status no longer lists may still have connections.
                let in_use =
                    egress.tunnels_of(gateway).filter_map(|(_, tunnel)| Some(tunnel.peer()?.endpoint));
                let all = endpoints
                    .nodes
                    .iter()
                    .map(|node| node.endpoint)
                    .chain(in_use)
                    .chain([endpoints.balancer]);
                let target = |endpoint| Target {
                    gateway: endpoints.public_key,
                    is_balancer: endpoint == endpoints.balancer,
                };
                new.extend(all.map(|endpoint| (endpoint, target(endpoint))));
            }
        }
        targets.send_if_modified(|old| std::mem::replace(old, new.clone()) != new);
        tokio::time::sleep(PAUSE).await;
        tokio::select! {
            () = routing.changed() => {}
            Ok(()) = changes.changed() => {}
        }
    }
}
