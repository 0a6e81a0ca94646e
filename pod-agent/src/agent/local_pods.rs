//! The pods on this node.

use egress_common::cache::Cache;
use egress_common::coverage::Stage;
use egress_common::ids::{PodUid, RuntimePodUid};
use egress_common::listing::SMALL_PAGE;
use egress_common::misspelling;
use egress_common::names::{GATEWAY_ANNOTATION, SELECTED_ANNOTATION};
use egress_common::selection::{MIRROR_ANNOTATION, PodInfo};
use k8s_openapi::api::core::v1::Pod;
use kube::runtime::watcher::Config;
use kube::{Api, Client, ResourceExt};

/// Parts of the usual names of runtime classes that write straight to the pod's link.
const OWN_NETWORK_STACKS: [&str; 3] = ["kata", "gvisor", "runsc"];

#[derive(Debug, PartialEq)]
pub struct LocalPod {
    pub uid: PodUid,
    pub sandbox_uid: RuntimePodUid,
    pub running: bool,
    pub stage: Stage,
    /// An annotation shows the plugin that it may have a gateway.
    pub is_marked: bool,
    pub is_on_host: bool,
    pub info: PodInfo,
    /// Why no gateway could hold it.
    pub obstacle: Option<String>,
    /// What is wrong with an annotation or label that was probably meant to be ours.
    pub misspelling: Option<String>,
}

pub async fn watch(client: &Client, node_name: &str, own_namespace: String) -> Cache<LocalPod> {
    let here = Config::default().fields(&format!("spec.nodeName={node_name}"));
    // One pod at a time, since each may be huge. Pages cost the API server a walk through all pods.
    let here = here.streaming_lists().page_size(SMALL_PAGE);
    Cache::start(Api::all(client.clone()), here, move |pod| read(&pod, &own_namespace)).await
}

/// `None` for a pod that has ended.
fn read(pod: &Pod, own_namespace: &str) -> Option<LocalPod> {
    let phase = pod.status.as_ref().and_then(|status| status.phase.as_deref());
    let local_pod = LocalPod {
        uid: PodUid::of(&pod.metadata)?,
        running: phase == Some("Running"),
        sandbox_uid: sandbox_uid(pod),
        stage: Stage::of(pod),
        is_marked: [GATEWAY_ANNOTATION, SELECTED_ANNOTATION]
            .iter()
            .any(|key| pod.annotations().contains_key(*key)),
        is_on_host: pod.spec.as_ref().is_some_and(|spec| spec.host_network == Some(true)),
        info: PodInfo::of(pod, own_namespace),
        obstacle: obstacle(pod),
        misspelling: misspelling::find(pod),
    };
    (!matches!(phase, Some("Succeeded" | "Failed"))).then_some(local_pod)
}

/// The UID by which the runtime knows the pod. The API server has only a mirror of a static pod, with another.
pub fn sandbox_uid(pod: &Pod) -> RuntimePodUid {
    RuntimePodUid::new(
        pod.annotations().get(MIRROR_ANNOTATION).cloned().or_else(|| pod.uid()).unwrap_or_default(),
    )
}

pub fn obstacle(pod: &Pod) -> Option<String> {
    let class = pod.spec.as_ref()?.runtime_class_name.as_deref()?;
    OWN_NETWORK_STACKS.iter().any(|runtime| class.contains(runtime)).then(|| {
        format!("the runtime class {class} has a network stack of its own, which would bypass the gateway")
    })
}
