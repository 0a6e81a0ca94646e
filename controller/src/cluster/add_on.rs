//! Notices AKS's managed Static Egress Gateway, which uses our custom resources and CNI file.

use egress_common::cache::Cache;
use k8s_openapi::api::core::v1::Namespace;
use kube::runtime::watcher::Config;
use kube::{Api, Client};

use super::status::Warner;

const NAMESPACE: &str = "aks-static-egress-gateway";

/// A namespace is weak evidence, so it only warns.
pub async fn watch(client: &Client, warner: &Warner) {
    let named = Config::default().fields(&format!("metadata.name={NAMESPACE}"));
    let read = |namespace: Namespace| namespace.metadata.deletion_timestamp.is_none().then_some(());
    let mut namespaces = Cache::start(Api::all(client.clone()), named, read).await;
    loop {
        let is_present = !namespaces.read().valid.is_empty();
        warner.warn(|warnings| warnings.has_add_on = is_present);
        namespaces.changed().await;
    }
}
