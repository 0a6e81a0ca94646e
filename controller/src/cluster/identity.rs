//! What tells this cluster from others that share its resource groups.

use anyhow::Context;
use k8s_openapi::api::core::v1::{Namespace, Node};
use kube::api::ListParams;
use kube::{Api, Client};

use super::api::with_deadline;
use crate::azure::node_resource_group;
use crate::provision::ClusterIdentity;

/// Without a given id, an AKS cluster goes by its node resource group: a cluster that is built again
/// under its old name gets the same, and no two that exist at once can share one.
pub async fn identify(
    client: &Client,
    nodes: &[Node],
    given_id: Option<String>,
) -> anyhow::Result<ClusterIdentity> {
    let (namespaces, system) =
        (Api::<Namespace>::all(client.clone()), ListParams::default().fields("metadata.name=kube-system"));
    let listed = with_deadline(async { Ok(namespaces.list_metadata(&system).await?) }).await;
    let found = listed.context("cannot read the namespace kube-system")?.items.pop();
    let uid =
        found.and_then(|namespace| namespace.metadata.uid).context("there is no namespace kube-system")?;
    let node_group = node_resource_group(nodes);
    Ok(ClusterIdentity { id: given_id.or(node_group.clone()).unwrap_or(uid.clone()), uid, node_group })
}
