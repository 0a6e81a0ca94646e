//! The pods on this node.

use egress_common::cache::Cache;
use egress_common::selection::Candidate;
use k8s_openapi::api::core::v1::Pod;
use kube::runtime::watcher::Config;
use kube::{Api, Client, ResourceExt};

const MAX_TYPOS: usize = 3;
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
    /// An annotation or label that was probably meant to be ours.
    pub slip: Option<String>,
}

pub async fn watch(client: &Client, node_name: &str, own_namespace: String) -> Cache<Resident> {
    let here = Config::default().fields(&format!("spec.nodeName={node_name}"));
    Cache::start(Api::all(client.clone()), here, move |pod| read(&pod, &own_namespace)).await
}

/// `None` for a pod that has ended.
fn read(pod: &Pod, own_namespace: &str) -> Option<Resident> {
    let phase = pod.status.as_ref().and_then(|status| status.phase.as_deref());
    let annotations = pod.annotations().keys().map(|key| ("annotation", key));
    let mut keys = annotations.chain(pod.labels().keys().map(|key| ("label", key)));
    let resident = Resident {
        uid: pod.uid()?,
        running: phase == Some("Running"),
        has_address: pod.status.as_ref().is_some_and(|status| status.pod_ip.is_some()),
        is_ending: pod.metadata.deletion_timestamp.is_some(),
        is_on_host: pod.spec.as_ref().is_some_and(|spec| spec.host_network == Some(true)),
        candidate: Candidate::of(pod, own_namespace),
        obstacle: obstacle(pod),
        slip: keys
            .find(|(_, key)| resembles_the_annotation(key))
            .map(|(kind, key)| format!("the {kind} {key}")),
    };
    (!matches!(phase, Some("Succeeded" | "Failed"))).then_some(resident)
}

pub fn obstacle(pod: &Pod) -> Option<String> {
    let class = pod.spec.as_ref()?.runtime_class_name.as_deref()?;
    OWN_NETWORK_STACKS.iter().any(|runtime| class.contains(runtime)).then(|| {
        format!("the runtime class {class} has a network stack of its own, which would bypass the gateway")
    })
}

/// Whatever its prefix, case and punctuation.
fn resembles_the_annotation(key: &str) -> bool {
    let name = key.rsplit('/').next().unwrap_or(key).to_lowercase().replace(['-', '_', '.'], "");
    name == "staticgateway"
        || name == "staticgatewayconfig"
        || strsim::levenshtein(&name, "staticgatewayconfiguration") <= MAX_TYPOS
}

#[cfg(test)]
mod tests {
    use egress_common::names::GATEWAY_ANNOTATION;
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn other_products_keys_are_not_taken_for_ours() {
        for key in
            ["gateway.istio.io/managed", "gateway.networking.k8s.io/gateway-name", "static", "configuration"]
        {
            assert!(!resembles_the_annotation(key), "{key}");
        }
        for key in [
            "kubernetes.azure.com/StaticGatewayConfiguration",
            "static-gateway-config",
            "azure.com/static_gateway",
        ] {
            assert!(resembles_the_annotation(key), "{key}");
        }
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn any_one_slip_is_noticed(place in 0..GATEWAY_ANNOTATION.len(), typed in "[a-z]{0,2}") {
            prop_assume!(GATEWAY_ANNOTATION.as_bytes()[place] != b'/');
            let mut key = GATEWAY_ANNOTATION.to_owned();
            key.replace_range(place..=place, &typed);
            prop_assert!(resembles_the_annotation(&key));
        }
    }
}
