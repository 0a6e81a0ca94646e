//! Where this node is.

use std::net::Ipv4Addr;

use egress_common::cache::Cache;
use egress_common::node::primary_address;
use k8s_openapi::api::core::v1::Node;
use kube::runtime::watcher::Config;
use kube::{Api, Client, ResourceExt};

const ZONE_LABEL: &str = "topology.kubernetes.io/zone";

#[derive(Clone, Debug, PartialEq)]
pub struct NodeInfo {
    pub address: Ipv4Addr,
    /// As Azure numbers it.
    pub zone: Option<String>,
}

/// Returns once the node has its address, which a cloud provider sets late.
pub async fn watch(client: &Client, node_name: &str) -> (Ipv4Addr, Cache<NodeInfo>) {
    let only_ours = Config::default().fields(&format!("metadata.name={node_name}"));
    let mut node_infos = Cache::start(Api::all(client.clone()), only_ours, |node| read(&node)).await;
    loop {
        let address = node_infos.read().valid.values().next().map(|node_info| node_info.address);
        if let Some(address) = address {
            return (address, node_infos);
        }
        tracing::info!("waiting for the node to get an IPv4 address");
        node_infos.changed().await;
    }
}

/// The label is `eastus2-1` in a zone, and a fault domain's bare number outside one.
fn read(node: &Node) -> Option<NodeInfo> {
    Some(NodeInfo {
        address: primary_address(node)?,
        zone: node.labels().get(ZONE_LABEL).and_then(|label| Some(label.rsplit_once('-')?.1.to_owned())),
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_zone_is_numbered_as_azure_does_and_a_fault_domain_is_none() {
        let zone = |label: &str| {
            let status = json!({"addresses": [{"type": "InternalIP", "address": "10.0.0.4"}]});
            let node = json!({"metadata": {"labels": {ZONE_LABEL: label}}, "status": status});
            read(&serde_json::from_value(node).unwrap()).unwrap().zone
        };
        assert_eq!([zone("eastus2-1"), zone("0")], [Some("1".to_owned()), None]);
    }
}
