//! Watches the addresses of the pods on gateway nodes.
//!
//! With a node subnet, Azure's IPAM offers pods every secondary address of a NIC, a gateway's too.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use egress_common::cache::Cache;
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use k8s_openapi::api::core::v1::Pod;
use kube::runtime::watcher::Config;
use kube::{Api, Client};

use super::nodes::NodeFacts;
use super::status::Warner;

/// One watch for each node, which the API server answers from an index.
pub async fn watch(client: &Client, mut all_nodes: Cache<NodeFacts>, warner: &Warner) {
    let mut watches: BTreeMap<String, Cache<Vec<IpAddr>>> = BTreeMap::new();
    loop {
        let nodes: BTreeSet<String> = (all_nodes.read().valid.values())
            .filter(|node| !node.has_pod_cidr)
            .filter_map(|node| Some(node.gateway.as_ref()?.name.clone()))
            .collect();
        watches.retain(|node, _| nodes.contains(node));
        for node in nodes {
            if let Entry::Vacant(entry) = watches.entry(node) {
                let on_node = Config::default().fields(&format!("spec.nodeName={}", entry.key()));
                entry.insert(Cache::start(Api::all(client.clone()), on_node, addresses).await);
            }
        }

        let mut pods = BTreeMap::new();
        for (node, watch) in &watches {
            for (pod, addresses) in &watch.read().valid {
                pods.extend(addresses.iter().map(|address| ((node.clone(), *address), pod.clone())));
            }
        }
        warner.warn(|warnings| warnings.pods = pods);

        let mut changes: FuturesUnordered<_> = watches.values_mut().map(Cache::changed).collect();
        tokio::select! {
            () = all_nodes.changed() => {}
            Some(()) = changes.next() => {}
        }
    }
}

/// A pod that has ended still shows the addresses that it has given back.
fn addresses(pod: Pod) -> Option<Vec<IpAddr>> {
    let status =
        pod.status.filter(|status| !matches!(status.phase.as_deref(), Some("Succeeded" | "Failed")))?;
    let addresses = status.pod_ips?.into_iter().filter_map(|entry| entry.ip.parse().ok());
    (pod.spec?.host_network != Some(true)).then(|| addresses.collect())
}
