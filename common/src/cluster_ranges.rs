//! The cluster's own address ranges, as the controller publishes them.

use std::sync::Arc;

use ipnet::IpNet;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::runtime::watcher::Config;
use kube::{Api, Client};

use crate::cache::Cache;
use crate::cidr::{self, InvalidCidr};
use crate::names;
use crate::services::ExternalPort;

/// What pods reach directly.
#[derive(Clone, Debug, PartialEq)]
pub struct Direct {
    /// The cluster's ranges and the API server's addresses.
    pub ranges: Vec<IpNet>,
    pub services: Vec<ExternalPort>,
}

/// Watches the ranges that gateway nodes drop. Holds one list, or none while they are not known.
pub async fn watch(client: &Client, namespace: &str) -> Cache<Vec<IpNet>> {
    watch_with(client, namespace, |map| entry(map, names::CLUSTER_RANGES_ENTRY)).await
}

/// Holds one value, or none while the ranges are not known.
pub async fn watch_direct(client: &Client, namespace: &str) -> Cache<Arc<Direct>> {
    watch_with(client, namespace, |map| Ok(direct(map)?.map(Arc::new))).await
}

/// `None` until the ranges have been published.
///
/// Gateway nodes do not drop the API server's addresses, or a connection that was opened before an address was
/// published would hang in its tunnel.
pub fn direct(map: &ConfigMap) -> Result<Option<Direct>, InvalidCidr> {
    let api_server = entry(map, names::API_SERVER_ENTRY)?.unwrap_or_default();
    Ok(entry(map, names::CLUSTER_RANGES_ENTRY)?
        .map(|ranges| Direct { ranges: [ranges, api_server].concat(), services: services(map) }))
}

pub fn services(map: &ConfigMap) -> Vec<ExternalPort> {
    let text = map.data.as_ref().and_then(|data| data.get(names::SERVICES_ENTRY));
    text.into_iter().flat_map(|text| text.lines()).filter_map(|line| line.parse().ok()).collect()
}

/// One list of the ConfigMap, if it is there.
pub fn entry(map: &ConfigMap, name: &str) -> Result<Option<Vec<IpNet>>, InvalidCidr> {
    let text = map.data.as_ref().and_then(|data| data.get(name));
    text.map(|text| cidr::parse_list(text.lines())).transpose()
}

async fn watch_with<T: PartialEq + Send + Sync + 'static>(
    client: &Client,
    namespace: &str,
    read: fn(&ConfigMap) -> Result<Option<T>, InvalidCidr>,
) -> Cache<T> {
    let published = Config::default().fields(&format!("metadata.name={}", names::CLUSTER_CONFIG_MAP));
    Cache::start(Api::namespaced(client.clone(), namespace), published, move |map| read(&map).ok()?).await
}
