//! Features of AKS that static-egress cannot work beside.

use egress_common::api::Reason;
use egress_common::conditions::Condition;
use egress_common::review::Finding;
use k8s_openapi::api::admissionregistration::v1::ValidatingAdmissionPolicy;
use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::api::core::v1::Node;
use kube::api::{ApiResource, DynamicObject, GroupVersionKind, ListParams};
use kube::{Api, ResourceExt};
use serde::Deserialize;

use super::Findings;
use crate::cluster::{Cluster, brief, get, list};
use crate::output::some_of;

const SAFEGUARDS: &str = "safeguards";
const HOST_ROUTING: &str = "host routing";
const ADD_ON: &str = "managed add-on";
const AUTOMATIC: &str = "cluster SKU";

const CLUSTER_LABEL: &str = "kubernetes.azure.com/cluster";
const HOST_ROUTING_LABEL: &str = "kubernetes.azure.com/ebpf-host-routing";
const HOSTED_TAINT: &str = "kubernetes.azure.com/hostedvm";
const ADD_ON_NAMESPACE: &str = "aks-static-egress-gateway";
const AUTOMATIC_POLICY: &str = "aks-managed-protect-system-namespaces";
const CONSTRAINTS: (&str, &str) = ("constraints.gatekeeper.sh", "v1beta1");

pub fn is_aks_node(node: &Node) -> bool {
    node.labels().contains_key(CLUSTER_LABEL)
}

/// Whether the node is in the system pool that AKS Automatic runs outside the user's subscription.
pub fn is_hosted(node: &Node) -> bool {
    node.spec.iter().flat_map(|spec| spec.taints.iter().flatten()).any(|taint| taint.key == HOSTED_TAINT)
}

/// The result of each check, by its name. `namespace` is the chart's.
pub async fn all(cluster: &Cluster, nodes: &[Node], namespace: &str) -> Vec<(&'static str, Findings)> {
    if !nodes.iter().any(is_aks_node) {
        return Vec::new();
    }
    vec![
        (AUTOMATIC, automatic(cluster, nodes).await),
        (SAFEGUARDS, safeguards(cluster, namespace).await),
        (HOST_ROUTING, Ok(vec![host_routing(nodes)])),
        (ADD_ON, add_on(cluster).await),
    ]
}

/// A warning only: the SKU itself shows in Azure alone, and these signs may outlast a change of it.
async fn automatic(cluster: &Cluster, nodes: &[Node]) -> Findings {
    let sign = if nodes.iter().any(is_hosted) {
        "hosted system nodes".to_owned()
    } else if get::<ValidatingAdmissionPolicy>(cluster.all(), AUTOMATIC_POLICY).await?.is_some() {
        format!("the admission policy {AUTOMATIC_POLICY}")
    } else {
        return Ok(vec![Finding::ok(AUTOMATIC, "Nothing points to AKS Automatic.")]);
    };
    let message = format!(
        "The cluster has {sign}, as AKS Automatic does, which locks the node resource group and enforces deployment safeguards."
    );
    Ok(vec![Finding::warning(AUTOMATIC, Condition::no(Reason::AksAutomatic, message))])
}

/// The spec of Gatekeeper's constraint on edits of nodes.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Constraint {
    enforcement_action: Option<String>,
    scoped_enforcement_actions: Vec<ScopedAction>,
    parameters: Exemptions,
}

#[derive(Deserialize)]
struct ScopedAction {
    action: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Exemptions {
    allowed_users: Vec<String>,
    allowed_groups: Vec<String>,
}

impl Constraint {
    fn denies_the_pod_agent(&self, namespace: &str) -> bool {
        let denies = match self.enforcement_action.as_deref().unwrap_or("deny") {
            "scoped" => self.scoped_enforcement_actions.iter().any(|scoped| scoped.action == "deny"),
            action => action == "deny",
        };
        let Exemptions { allowed_users, allowed_groups } = &self.parameters;
        denies
            && !allowed_users.contains(&format!("system:serviceaccount:{namespace}:static-egress-pod-agent"))
            && !allowed_groups.contains(&format!("system:serviceaccounts:{namespace}"))
    }
}

async fn safeguards(cluster: &Cluster, namespace: &str) -> Findings {
    let (group, version) = CONSTRAINTS;
    let kinds = match cluster.client.list_api_group_resources(&format!("{group}/{version}")).await {
        Err(kube::Error::Api(status)) if status.code == 404 => Vec::new(),
        listed => listed.map_err(brief)?.resources,
    };
    // The kind's name holds the policy's version.
    for kind in kinds.iter().filter(|kind| kind.name.ends_with("restrictednodeedits")) {
        let resource =
            ApiResource::from_gvk_with_plural(&GroupVersionKind::gvk(group, version, &kind.kind), &kind.name);
        let api = Api::<DynamicObject>::all_with(cluster.client.clone(), &resource);
        for found in api.list(&ListParams::default()).await.map_err(brief)? {
            let spec = found.data.get("spec").map(Constraint::deserialize).transpose()?.unwrap_or_default();
            if spec.denies_the_pod_agent(namespace) {
                let message = format!(
                    "Deployment safeguards are enforced, so the pod agent cannot label its node ({}).",
                    found.name_any()
                );
                return Ok(vec![Finding::failed(
                    SAFEGUARDS,
                    Condition::no(Reason::DeploymentSafeguards, message),
                )]);
            }
        }
    }
    Ok(vec![Finding::ok(SAFEGUARDS, "No deployment safeguard stops the pod agent from labelling its node.")])
}

fn host_routing(nodes: &[Node]) -> Finding {
    let has_it = |node: &&Node| node.labels().get(HOST_ROUTING_LABEL).is_some_and(|value| value == "true");
    let names = some_of(nodes.iter().filter(has_it).map(ResourceExt::name_any));
    if names.is_empty() {
        return Finding::ok(HOST_ROUTING, "No node uses eBPF host routing.");
    }
    let message = format!("eBPF host routing bypasses the firewall rules of {names}.");
    Finding::failed(HOST_ROUTING, Condition::no(Reason::EbpfHostRouting, message))
}

async fn add_on(cluster: &Cluster) -> Findings {
    if list::<DaemonSet>(cluster.within(Some(ADD_ON_NAMESPACE)), ListParams::default()).await?.is_empty() {
        return Ok(vec![Finding::ok(ADD_ON, "AKS's own Static Egress Gateway is off.")]);
    }
    let message = format!(
        "AKS's own Static Egress Gateway runs in {ADD_ON_NAMESPACE}, and manages the same objects and CNI file."
    );
    Ok(vec![Finding::failed(ADD_ON, Condition::no(Reason::ManagedAddOn, message))])
}
