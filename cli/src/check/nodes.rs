//! The nodes' labels, taints, agents and kernels.

use std::collections::{BTreeMap, BTreeSet};

use egress_common::api::{GatewayStatus, PodEndpoint, Reason};
use egress_common::conditions::Condition;
use egress_common::review::Finding;
use k8s_openapi::api::core::v1::{Node, Taint};
use kube::ResourceExt;
use kube::api::ListParams;

use super::Findings;
use crate::cluster::{Cluster, Object, is_gateway_node, list};
use crate::installation::{GATEWAY_AGENT, Installation, POD_AGENT};
use crate::output::some_of;

pub const GATEWAY_NODES: &str = "gateway nodes";
pub const AGENTS: &str = "agents";
pub const KERNEL: &str = "kernel";

pub fn is_linux(node: &Node) -> bool {
    node.labels().get("kubernetes.io/os").is_none_or(|system| system == "linux")
}

/// `None` if there are none.
fn names<'a>(nodes: impl Iterator<Item = &'a Node>) -> Option<String> {
    Some(some_of(nodes.map(ResourceExt::name_any))).filter(|names| !names.is_empty())
}

pub fn gateway_nodes(nodes: &[Node]) -> Vec<Finding> {
    let gateways = || nodes.iter().filter(|node| is_gateway_node(node));
    let Some(all) = names(gateways()) else {
        return vec![Finding::failed(
            GATEWAY_NODES,
            Condition::no(Reason::NoGatewayNodes, "No node has a gateway label."),
        )];
    };
    // Kubernetes' own taints come and go.
    let repels =
        |taint: &Taint| taint.effect != "PreferNoSchedule" && !taint.key.starts_with("node.kubernetes.io/");
    let is_open = |node: &&Node| !node.spec.iter().flat_map(|spec| spec.taints.iter().flatten()).any(repels);
    let is_down = |node: &&Node| {
        let mut conditions = node.status.iter().flat_map(|status| status.conditions.iter().flatten());
        !conditions.any(|condition| condition.type_ == "Ready" && condition.status == "True")
    };
    let open = names(gateways().filter(is_open))
        .map(|names| Condition::no(Reason::GatewayNodeNotTainted, format!("Any pod can land on {names}.")));
    let down = names(gateways().filter(is_down))
        .map(|names| Condition::no(Reason::NodeNotReady, format!("Not ready: {names}.")));
    let mut findings: Vec<_> =
        open.into_iter().chain(down).map(|why| Finding::warning(GATEWAY_NODES, why)).collect();
    if findings.is_empty() {
        findings.push(Finding::ok(GATEWAY_NODES, format!("Labelled, tainted and ready: {all}.")));
    }
    findings
}

pub async fn agents(cluster: &Cluster, installation: Option<&Installation>, nodes: &[Node]) -> Findings {
    let mut findings = Vec::new();
    if let Some(names) = names(nodes.iter().filter(|node| !is_linux(node))) {
        let why =
            Condition::no(Reason::NoPodAgent, format!("Only Linux nodes can have one, so not {names}."));
        findings.push(Finding::warning(AGENTS, why));
    }
    let Some(installation) = installation.filter(|found| !found.is_dry_run()) else {
        findings.push(Finding::unknown(AGENTS, "None is installed yet."));
        return Ok(findings);
    };
    for (component, on_gateways) in [(GATEWAY_AGENT, true), (POD_AGENT, false)] {
        let ready = installation.ready_on(cluster, component).await?;
        let expected = nodes.iter().filter(|node| is_linux(node) && (is_gateway_node(node) || !on_gateways));
        findings.push(match names(expected.filter(|node| !ready.contains(&node.name_any()))) {
            None => Finding::ok(AGENTS, format!("Each node that needs a {component} has a ready one.")),
            Some(names) => {
                let reason = if on_gateways { Reason::AgentNotRunning } else { Reason::NoPodAgent };
                Finding::failed(AGENTS, Condition::no(reason, format!("No {component} is ready on {names}.")))
            }
        });
    }
    Ok(findings)
}

/// A kernel is known to have WireGuard only once some node that runs it has made a tunnel.
pub async fn kernels(cluster: &Cluster, nodes: &[Node]) -> Findings {
    let mut backends = BTreeSet::new();
    for report in list_if_defined::<GatewayStatus>(cluster).await? {
        // kube-egress-gateway names no back end, and has only the kernel's.
        let is_upstreams =
            report.spec.wireguard_backend.is_empty() && !report.spec.ready_gateway_configurations.is_empty();
        backends.insert((
            report.name_any(),
            if is_upstreams { "kernel".to_owned() } else { report.spec.wireguard_backend },
        ));
    }
    for endpoint in list_if_defined::<PodEndpoint>(cluster).await? {
        backends.insert((endpoint.spec.node_name, endpoint.status.unwrap_or_default().wireguard_backend));
    }
    let mut builds = BTreeMap::<_, Vec<_>>::new();
    for node in nodes.iter().filter(|node| is_linux(node)) {
        let info = node.status.as_ref().and_then(|status| status.node_info.clone()).unwrap_or_default();
        builds.entry((info.os_image, info.kernel_version)).or_default().push(node.name_any());
    }
    let assess = |((image, version), names): ((String, String), Vec<String>)| {
        let uses =
            |backend: &str| names.iter().any(|name| backends.contains(&(name.clone(), backend.to_owned())));
        let finding = if uses("kernel") && !version.is_empty() {
            Finding::ok(KERNEL, "It has the WireGuard module.")
        } else if uses("userspace") {
            Finding::warning(
                KERNEL,
                Condition::no(Reason::NoKernelWireGuard, "Tunnels use the userspace engine."),
            )
        } else {
            let remedy = "On such a node, run: modinfo wireguard nf_tables".to_owned();
            Finding {
                remedy,
                ..Finding::unknown(KERNEL, "No tunnel shows yet whether it has the WireGuard module.")
            }
        };
        finding.about(format!("{image} {version} on {}", some_of(&names)).trim())
    };
    Ok(builds.into_iter().map(assess).collect())
}

async fn list_if_defined<K: Object>(cluster: &Cluster) -> anyhow::Result<Vec<K>> {
    match cluster.all::<K>().list(&ListParams::default().limit(1)).await {
        Err(kube::Error::Api(status)) if status.code == 404 => Ok(Vec::new()),
        _ => list(cluster.all(), ListParams::default()).await,
    }
}
