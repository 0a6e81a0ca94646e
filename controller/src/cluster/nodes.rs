//! Reading the cluster's nodes, and which of them have a ready agent.

use std::time::Duration;

use anyhow::Context;
use egress_common::api::Machine;
use egress_common::node::{internal_addresses, primary_address};
use egress_common::{cidr, listing, names};
use ipnet::IpNet;
use k8s_openapi::api::core::v1::{Node, NodeSpec, Pod};
use kube::api::{ListParams, ObjectMeta};
use kube::{Api, Client, ResourceExt};
use tokio::time::timeout;

use crate::provision;

const EBPF_HOST_ROUTING_LABEL: &str = "kubernetes.azure.com/ebpf-host-routing";
/// What an autoscaler puts on a node that it is about to drain, in place of a cordon.
const REMOVAL_TAINTS: [&str; 2] = ["ToBeDeletedByClusterAutoscaler", "karpenter.sh/disrupted"];
const NODES_PER_PAGE: u32 = 200;
const LISTING_DEADLINE: Duration = Duration::from_secs(60);

/// What the controller keeps of a node. It leaves out everything that a heartbeat changes.
#[derive(Clone, Debug, PartialEq)]
pub struct NodeFacts {
    /// `Some` on gateway nodes.
    pub gateway: Option<provision::Node>,
    pub ready: bool,
    pub cordoned: bool,
    pub ebpf_host_routing: bool,
    /// An administrator vouches for its provider id.
    pub is_trusted: bool,
    /// Its own addresses and its pods'.
    pub ranges: Vec<IpNet>,
    pub has_pod_cidr: bool,
    pub provider_id: String,
}

/// Every node's name, labels and provider id. The rest of 5,000 nodes would not fit in memory.
pub async fn list_nodes(client: Client) -> anyhow::Result<Vec<Node>> {
    let mut nodes = Vec::new();
    let keep = |Node { metadata, spec, .. }| {
        nodes.push(Node {
            metadata: ObjectMeta { name: metadata.name, labels: metadata.labels, ..Default::default() },
            spec: spec.map(|spec| NodeSpec { provider_id: spec.provider_id, ..Default::default() }),
            status: None,
        });
        Ok(())
    };
    let api = Api::<Node>::all(client);
    let listed = listing::for_each(&api, ListParams::default().limit(NODES_PER_PAGE), keep);
    timeout(LISTING_DEADLINE, listed).await.context("the API server does not answer")??;
    Ok(nodes)
}

pub fn read_node(node: &Node) -> NodeFacts {
    let (spec, status) = (node.spec.clone().unwrap_or_default(), node.status.clone().unwrap_or_default());
    let labels = node.labels();
    let is_gateway = names::GATEWAY_NODE_LABELS
        .iter()
        .any(|(label, value)| labels.get(*label).is_some_and(|found| found == value));
    let mut ranges = cidr::parse_list(spec.pod_cidrs.iter().flatten()).unwrap_or_default();
    let has_pod_cidr = !ranges.is_empty();
    ranges.extend(internal_addresses(node).map(IpNet::from));
    let cordoned = spec.unschedulable.unwrap_or_default()
        || spec.taints.iter().flatten().any(|taint| REMOVAL_TAINTS.contains(&taint.key.as_str()));
    let provider_id = spec.provider_id.unwrap_or_default();
    NodeFacts {
        gateway: is_gateway.then(|| provision::Node {
            name: node.name_any(),
            provider_id: provider_id.clone(),
            address: primary_address(node),
            cordoned,
        }),
        ready: status
            .conditions
            .iter()
            .flatten()
            .any(|condition| condition.type_ == "Ready" && condition.status == "True"),
        cordoned,
        ebpf_host_routing: labels.get(EBPF_HOST_ROUTING_LABEL).is_some_and(|value| value == "true"),
        is_trusted: labels.get(names::TRUSTED_NODE_LABEL).is_some_and(|value| value == "true"),
        ranges,
        has_pod_cidr,
        provider_id,
    }
}

/// Whether the node is this machine, by what a kubelet cannot make up.
pub fn is_machine(machine: &Machine, node: &str, is_trusted: bool) -> bool {
    machine.computer_name == node
        || (machine.name == node && (machine.computer_name.is_empty() || is_trusted))
}

/// The node of an agent's pod, if that is ready.
pub fn read_agent(pod: Pod) -> Option<String> {
    let ready = pod
        .status?
        .conditions?
        .iter()
        .any(|condition| condition.type_ == "Ready" && condition.status == "True");
    pod.spec?.node_name.filter(|_| ready && pod.metadata.deletion_timestamp.is_none())
}
