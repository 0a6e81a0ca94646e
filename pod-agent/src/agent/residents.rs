//! The pods on this node, and events for those that seem to want a gateway but are not covered.

use std::collections::BTreeMap;
use std::time::Duration;

use egress_common::cache::{Cache, Key};
use egress_common::names::GATEWAY_ANNOTATION;
use k8s_openapi::api::core::v1::{ObjectReference, Pod};
use kube::runtime::events::{Event, EventType, Recorder};
use kube::runtime::watcher::Config;
use kube::{Api, Client, ResourceExt};
use tokio::time::{Instant, timeout};

use super::attachment::Store;
use super::with_api_deadline;

const RETRY_INTERVAL: Duration = Duration::from_secs(2);
/// A pod that has ended shows as running for a moment after its tunnel has gone.
const NO_TUNNEL_GRACE: Duration = Duration::from_secs(10);
/// Events expire after an hour.
const REPEAT_INTERVAL: Duration = Duration::from_secs(45 * 60);
const MAX_TYPOS: usize = 3;

#[derive(Debug, PartialEq)]
pub struct Resident {
    pub uid: String,
    pub running: bool,
    wish: Option<Wish>,
}

#[derive(Debug, PartialEq)]
enum Wish {
    Gateway,
    /// With what is wrong.
    Uncovered(Gap),
}

#[derive(Clone, Debug, PartialEq)]
struct Gap {
    reason: &'static str,
    cause: String,
}

pub async fn watch(client: &Client, node_name: &str) -> Cache<Resident> {
    let here = Config::default().fields(&format!("spec.nodeName={node_name}"));
    Cache::start(Api::all(client.clone()), here, |pod| read(&pod)).await
}

/// `None` for a pod that has ended.
fn read(pod: &Pod) -> Option<Resident> {
    let phase = pod.status.as_ref().and_then(|status| status.phase.as_deref());
    let resident = Resident { uid: pod.uid()?, running: phase == Some("Running"), wish: wish(pod) };
    (!matches!(phase, Some("Succeeded" | "Failed"))).then_some(resident)
}

fn wish(pod: &Pod) -> Option<Wish> {
    let uncovered = |reason, cause| Some(Wish::Uncovered(Gap { reason, cause }));
    if pod.metadata.deletion_timestamp.is_some() {
        None
    } else if !pod.annotations().contains_key(GATEWAY_ANNOTATION) {
        let annotations = pod.annotations().keys().map(|key| ("annotation", key));
        let mut keys = annotations.chain(pod.labels().keys().map(|key| ("label", key)));
        let (kind, key) = keys.find(|(_, key)| resembles_the_annotation(key))?;
        uncovered(
            "GatewayAnnotationMisspelt",
            format!("it has the {kind} {key}, but needs the annotation {GATEWAY_ANNOTATION}"),
        )
    } else if pod.spec.as_ref().is_some_and(|spec| spec.host_network == Some(true)) {
        uncovered("GatewayIgnoredOnHostNetwork", "a hostNetwork pod cannot use a gateway".to_owned())
    } else {
        Some(Wish::Gateway)
    }
}

/// Whatever its prefix, case and punctuation.
fn resembles_the_annotation(key: &str) -> bool {
    let name = key.rsplit('/').next().unwrap_or(key).to_lowercase().replace(['-', '_', '.'], "");
    name == "staticgateway"
        || name == "staticgatewayconfig"
        || strsim::levenshtein(&name, "staticgatewayconfiguration") <= MAX_TYPOS
}

pub async fn report_gaps(client: Client, mut residents: Cache<Resident>, store: Store) {
    let recorder = Recorder::new(client, "egress-pod-agent".into());
    // When to tell each pod, by its UID.
    let mut due = BTreeMap::<String, Instant>::new();
    loop {
        let gaps = find_gaps(&residents, &store);
        due.retain(|uid, _| gaps.contains_key(uid));
        for (uid, (pod, gap, grace)) in gaps {
            let at = due.entry(uid.clone()).or_insert_with(|| Instant::now() + grace);
            if *at <= Instant::now() {
                match with_api_deadline(tell(&recorder, pod, uid, gap)).await {
                    Ok(()) => *at = Instant::now() + REPEAT_INTERVAL,
                    Err(error) => tracing::debug!("cannot publish an event: {error:#}"),
                }
            }
        }
        let next = due.values().min().map_or(REPEAT_INTERVAL, |at| *at - Instant::now());
        let _ = timeout(next.max(RETRY_INTERVAL), residents.changed()).await;
    }
}

fn find_gaps(residents: &Cache<Resident>, store: &Store) -> BTreeMap<String, (Key, Gap, Duration)> {
    let steered = store.load_all().ok();
    let lacks_tunnel = |uid: &str| {
        steered.as_ref().is_some_and(|all| all.iter().all(|attachment| attachment.pod_uid != uid))
    };
    let gap = |resident: &Resident| match resident.wish.as_ref()? {
        Wish::Uncovered(gap) => Some((gap.clone(), Duration::ZERO)),
        Wish::Gateway => (resident.running && lacks_tunnel(&resident.uid)).then(|| {
            let cause =
                "it started before the CNI plugin was on its node, or was annotated later. Restart it";
            (Gap { reason: "GatewayTunnelMissing", cause: cause.to_owned() }, NO_TUNNEL_GRACE)
        }),
    };
    let residents = residents.read();
    let gaps = residents.valid.iter().filter_map(|(key, resident)| Some((key, resident, gap(resident)?)));
    gaps.map(|(key, resident, (gap, grace))| (resident.uid.clone(), (key.clone(), gap, grace))).collect()
}

async fn tell(recorder: &Recorder, pod: Key, uid: String, gap: Gap) -> anyhow::Result<()> {
    let event = Event {
        type_: EventType::Warning,
        reason: gap.reason.to_owned(),
        note: Some(format!("The pod's traffic does not leave by a static-egress gateway: {}.", gap.cause)),
        action: "Steer".to_owned(),
        secondary: None,
    };
    let reference = ObjectReference {
        api_version: Some("v1".to_owned()),
        kind: Some("Pod".to_owned()),
        namespace: Some(pod.namespace),
        name: Some(pod.name),
        uid: Some(uid),
        ..ObjectReference::default()
    };
    Ok(recorder.publish(&event, &reference).await?)
}

#[cfg(test)]
mod tests {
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
