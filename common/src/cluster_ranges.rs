//! The cluster's own address ranges, as the controller publishes them.

use ipnet::IpNet;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::runtime::watcher::Config;
use kube::{Api, Client};

use crate::cache::Cache;
use crate::{cidr, names};

/// Holds one list, or none while the ranges are not known.
pub async fn watch(client: &Client, namespace: &str) -> Cache<Vec<IpNet>> {
    let published = Config::default().fields(&format!("metadata.name={}", names::CLUSTER_CONFIG_MAP));
    let read = |map: ConfigMap| cidr::parse_list(map.data?.get(names::CLUSTER_RANGES_ENTRY)?.lines()).ok();
    Cache::start(Api::namespaced(client.clone(), namespace), published, read).await
}
