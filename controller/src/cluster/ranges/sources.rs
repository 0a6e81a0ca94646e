//! The sources of ranges that are Kubernetes objects, and that a cluster may lack or refuse.

use std::borrow::Cow;
use std::fmt::Debug;
use std::time::Duration;

use egress_common::cache::Cache;
use egress_common::cidr;
use ipnet::IpNet;
use k8s_openapi::NamespaceResourceScope;
use k8s_openapi::api::discovery::v1::EndpointSlice;
use kube::api::ListParams;
use kube::core::{DeserializeGuard, ObjectMeta};
use kube::runtime::watcher::Config;
use kube::{Api, Client, Resource};
use serde::de::{DeserializeOwned, Error};
use serde::{Deserialize, Deserializer};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::{PAUSE, Reading, send_if_new};
use crate::cluster::api::with_deadline;

/// How often a kind is asked for while it is not installed, or cannot be listed.
const RETRY_INTERVAL: Duration = Duration::from_secs(5);
const LISTING_DEADLINE: Duration = Duration::from_secs(60);
/// With a pod subnet, a NodeNetworkConfig lists each of its node's up to 250 addresses.
const PAGE_SIZE: u32 = 50;

/// The part that we read of Azure CNI's object for a node, which has the node's name.
#[derive(Clone, Debug, Deserialize)]
struct NodeNetworkConfig {
    metadata: ObjectMeta,
    status: Option<NetworkStatus>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
struct NetworkStatus {
    network_containers: Option<Vec<NetworkContainer>>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
struct NetworkContainer {
    #[serde(default, deserialize_with = "ranges")]
    subnet_address_space: Vec<IpNet>,
}

/// Fails on a bad range, so that its object counts as unknown and not as empty.
fn ranges<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<IpNet>, D::Error> {
    cidr::parse_list(Option::<String>::deserialize(deserializer)?).map_err(D::Error::custom)
}

impl Resource for NodeNetworkConfig {
    type DynamicType = ();
    type Scope = NamespaceResourceScope;

    fn kind((): &()) -> Cow<'_, str> {
        "NodeNetworkConfig".into()
    }

    fn group((): &()) -> Cow<'_, str> {
        "acn.azure.com".into()
    }

    fn version((): &()) -> Cow<'_, str> {
        "v1alpha".into()
    }

    fn plural((): &()) -> Cow<'_, str> {
        "nodenetworkconfigs".into()
    }

    fn meta(&self) -> &ObjectMeta {
        &self.metadata
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.metadata
    }
}

pub async fn follow_network_configs(client: &Client, sender: watch::Sender<Option<Reading>>) {
    let read = |config: NodeNetworkConfig| {
        let containers = config.status.and_then(|status| status.network_containers).unwrap_or_default();
        containers.into_iter().flat_map(|container| container.subnet_address_space).collect()
    };
    follow(Api::namespaced(client.clone(), "kube-system"), "", read, sender).await;
}

/// A network plugin may turn the Service's address into one of these before a pod's routes see it.
pub async fn follow_api_server(client: &Client, sender: watch::Sender<Option<Reading>>) {
    let read = |slice: EndpointSlice| {
        let addresses = slice.endpoints.into_iter().flat_map(|endpoint| endpoint.addresses);
        addresses.filter_map(|address| address.parse::<std::net::IpAddr>().ok()).map(IpNet::from).collect()
    };
    follow(Api::namespaced(client.clone(), "default"), "metadata.name=kubernetes", read, sender).await;
}

async fn follow<K>(
    api: Api<DeserializeGuard<K>>,
    fields: &str,
    read: fn(K) -> Vec<IpNet>,
    sender: watch::Sender<Option<Reading>>,
) where
    K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug + Send + 'static,
{
    let kind = K::kind(&());
    let failed = |cause: String| Reading::failed(format!("Cannot list {kind}s: {cause}"));
    // A watch would retry without saying why, and cannot tell a missing kind from a refusal.
    let first = ListParams::default().fields(fields).limit(1);
    while let Err(error) = with_deadline(async { Ok(api.list(&first).await.map(drop)?) }).await {
        let reading = match error.downcast_ref() {
            Some(kube::Error::Api(status)) if status.code == 404 => Reading::default(),
            Some(kube::Error::Api(status)) => failed(status.message.clone()),
            _ => failed(error.to_string()),
        };
        send_if_new(&sender, reading);
        sleep(RETRY_INTERVAL).await;
    }

    let config = Config::default().fields(fields).page_size(PAGE_SIZE);
    let mut starting = std::pin::pin!(Cache::start(api, config, move |object| Some(read(object))));
    let mut cache = loop {
        match timeout(LISTING_DEADLINE, &mut starting).await {
            Ok(cache) => break cache,
            Err(_) => send_if_new(&sender, failed("the listing does not end".to_owned())),
        }
    };
    loop {
        let reading = {
            let objects = cache.read();
            let keys = objects.valid.keys().chain(objects.malformed.keys());
            let names = keys.map(|key| key.name.clone()).collect();
            Reading { names, ..Reading::of(&objects, &kind, |ranges| ranges) }
        };
        send_if_new(&sender, reading);
        sleep(PAUSE).await;
        cache.changed().await;
    }
}
