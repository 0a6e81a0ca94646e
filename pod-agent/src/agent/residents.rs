//! The pods on this node.

use egress_common::cache::Cache;
use egress_common::misspelling;
use egress_common::selection::Candidate;
use k8s_openapi::api::core::v1::Pod;
use kube::runtime::watcher::Config;
use kube::{Api, Client, ResourceExt};

/// Parts of the usual names of runtime classes that write straight to the pod's link.
const OWN_NETWORK_STACKS: [&str; 3] = ["kata", "gvisor", "runsc"];

#[derive(Debug, PartialEq)]
pub struct Resident {
    pub uid: String,
    pub running: bool,
    /// Its sandbox has been set up.
    pub has_address: bool,
    pub is_ending: bool,
    pub is_on_host: bool,
    pub candidate: Candidate,
    /// Why no gateway could hold it.
    pub obstacle: Option<String>,
    /// What is wrong with an annotation or label that was probably meant to be ours.
    pub slip: Option<String>,
}

pub async fn watch(client: &Client, node_name: &str, own_namespace: String) -> Cache<Resident> {
    let here = Config::default().fields(&format!("spec.nodeName={node_name}"));
    Cache::start(Api::all(client.clone()), here, move |pod| read(&pod, &own_namespace)).await
}

/// `None` for a pod that has ended.
fn read(pod: &Pod, own_namespace: &str) -> Option<Resident> {
    let phase = pod.status.as_ref().and_then(|status| status.phase.as_deref());
    let resident = Resident {
        uid: pod.uid()?,
        running: phase == Some("Running"),
        has_address: pod.status.as_ref().is_some_and(|status| status.pod_ip.is_some()),
        is_ending: pod.metadata.deletion_timestamp.is_some(),
        is_on_host: pod.spec.as_ref().is_some_and(|spec| spec.host_network == Some(true)),
        candidate: Candidate::of(pod, own_namespace),
        obstacle: obstacle(pod),
        slip: misspelling::find(pod),
    };
    (!matches!(phase, Some("Succeeded" | "Failed"))).then_some(resident)
}

pub fn obstacle(pod: &Pod) -> Option<String> {
    let class = pod.spec.as_ref()?.runtime_class_name.as_deref()?;
    OWN_NETWORK_STACKS.iter().any(|runtime| class.contains(runtime)).then(|| {
        format!("the runtime class {class} has a network stack of its own, which would bypass the gateway")
    })
}
