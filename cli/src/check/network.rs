//! The cluster's own network plugin, and its pods' addresses.

use std::collections::BTreeSet;
use std::net::IpAddr;

use egress_common::api::Reason;
use egress_common::conditions::Condition;
use egress_common::key::Key;
use egress_common::listing;
use egress_common::names::CNI_READY_LABEL;
use egress_common::review::Finding;
use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::api::core::v1::{ConfigMap, Node, Pod};
use kube::api::ListParams;
use kube::{Api, ResourceExt};

use super::Findings;
use super::nodes::is_linux;
use crate::cluster::{Cluster, is_gateway_node, list};
use crate::installation::Installation;
use crate::output::some_of;

pub const CNI: &str = "CNI";
pub const POD_RANGES: &str = "pod ranges";

/// By the name of the DaemonSet.
const PLUGINS: [(&str, &str); 6] = [
    ("azure-cns", "Azure CNI"),
    ("calico-node", "Calico"),
    ("cilium", "Cilium"),
    ("kindnet", "kindnet"),
    ("kube-flannel-ds", "Flannel"),
    ("kube-multus-ds", "Multus"),
];

pub async fn cni(cluster: &Cluster, nodes: &[Node]) -> Findings {
    let maps =
        list::<ConfigMap>(cluster.all(), ListParams::default().fields("metadata.name=cilium-config")).await?;
    let is_exclusive = |map: &&ConfigMap| {
        map.data
            .as_ref()
            .and_then(|data| data.get("cni-exclusive"))
            .is_some_and(|value| value.trim() == "true")
    };
    if let Some(map) = maps.iter().find(is_exclusive) {
        let home = map.namespace().unwrap_or_default();
        let message =
            format!("{home}/cilium-config has cni-exclusive, so Cilium removes our plugin's configuration.");
        return Ok(vec![Finding::failed(CNI, Condition::no(Reason::CniExclusive, message))]);
    }

    let sets = list::<DaemonSet>(cluster.all(), ListParams::default()).await?;
    let sets: BTreeSet<_> = sets.iter().map(ResourceExt::name_any).collect();
    let found = some_of(PLUGINS.iter().filter(|(set, _)| sets.contains(*set)).map(|(_, name)| name));
    let found = if found.is_empty() { "No known network plugin".to_owned() } else { found };
    let workers = nodes.iter().filter(|node| is_linux(node) && !is_gateway_node(node));
    let (chained, others): (Vec<_>, Vec<_>) =
        workers.partition(|node| node.labels().contains_key(CNI_READY_LABEL));
    let finding = if chained.is_empty() {
        Finding::unknown(CNI, "Whether ours can be chained shows only once a pod agent runs.")
    } else if others.is_empty() {
        Finding::ok(CNI, "Ours is in effect on every worker node.")
    } else {
        let names = some_of(others.iter().map(|node| node.name_any()));
        Finding::failed(
            CNI,
            Condition::no(Reason::PluginNotInEffect, format!("Ours is not in effect on {names}.")),
        )
    };
    Ok(vec![Finding { message: format!("{found} was found. {}", finding.message), ..finding }])
}

/// Traffic to a pod outside the known ranges would enter the tunnel, and tunnels could reach that pod.
pub async fn pod_ranges(cluster: &Cluster, installation: Option<&Installation>) -> Findings {
    let Some(installation) = installation.filter(|found| found.has_pod_agent()) else {
        return Ok(Vec::new());
    };
    let Some(mut ranges) = installation.cluster_ranges(cluster).await?.map(|direct| direct.ranges) else {
        return Ok(vec![Finding::unknown(
            POD_RANGES,
            "Not checked, because the controller has not started.",
        )]);
    };
    ranges.extend(installation.exceptions()?);
    // Not everyone may list all pods.
    let (pods, which) = match pod_addresses(cluster.all()).await {
        Ok(pods) => (pods, String::new()),
        Err(_) => {
            let home = &installation.namespace;
            (pod_addresses(cluster.within(Some(home))).await?, format!(" in {home}, the only ones seen,"))
        }
    };
    let outside = pods.iter().filter(|(_, address)| !ranges.iter().any(|range| range.contains(address)));
    let outside = some_of(outside.map(|(pod, address)| format!("{pod} ({address})")));
    Ok(vec![if pods.is_empty() {
        Finding::unknown(POD_RANGES, "Not checked, because no pod is running.")
    } else if outside.is_empty() {
        Finding::ok(POD_RANGES, format!("Traffic to the running pods{which} stays out of tunnels."))
    } else {
        let message = format!("Traffic to these pods would enter the tunnel: {outside}.");
        Finding::failed(POD_RANGES, Condition::no(Reason::PodRangeUnknown, message))
    }])
}

/// The addresses of running pods that have a network of their own. Pages bound the memory that this takes.
async fn pod_addresses(api: Api<Pod>) -> anyhow::Result<Vec<(Key, IpAddr)>> {
    let running = ListParams::default().fields("status.phase=Running,spec.hostNetwork=false").limit(500);
    let mut found = Vec::new();
    let keep = |pod: Pod| {
        let addresses = pod.status.iter().flat_map(|status| status.pod_ips.iter().flatten());
        found.extend(addresses.filter_map(|entry| Some((Key::of(&pod.metadata), entry.ip.parse().ok()?))));
        Ok(())
    };
    listing::for_each(&api, running, keep).await.map(|()| found)
}
