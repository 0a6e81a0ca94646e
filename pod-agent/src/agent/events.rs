//! Warning events for pods whose traffic does not go as their author would expect.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use egress_common::api::Reason;
use egress_common::cache::Cache;
use egress_common::coverage::Stage;
use egress_common::ids::PodUid;
use egress_common::key::Key;
use egress_common::selection::{HOW_TO_LET_GO, Source};
use egress_model::backoff::Backoff;
use k8s_openapi::api::core::v1::ObjectReference;
use kube::Client;
use kube::runtime::events::{Event, EventType, Recorder};
use tokio::sync::watch;
use tokio::time::{Instant, sleep};

use super::desired_egress::{Allowance, DesiredEgress, DesiredEgressWatch};
use super::local_pods::LocalPod;
use super::pod_endpoints::PodEndpoints;
use super::selection::Selection;
use super::store::Store;
use super::with_api_deadline;
use crate::protocol::SandboxId;

const PAUSE: Duration = Duration::from_millis(500);
/// A pod that has ended shows as running for a moment after its tunnel has gone.
const NO_TUNNEL_GRACE: Duration = Duration::from_secs(10);
/// The reasons in a pod's status that no failover will end.
const LASTING_FAULTS: [Reason; 3] =
    [Reason::EgressLimitExceeded, Reason::PoliciesUnknown, Reason::RepairFailed];
/// Events expire after an hour.
const REPEAT_INTERVAL: Duration = Duration::from_secs(45 * 60);
const RETRIES: Backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(300));
/// The API server refuses a longer note.
const MAX_NOTE_BYTES: usize = 1024;

pub struct PodEvents {
    pub local_pods: Cache<LocalPod>,
    pub desired_egress: DesiredEgressWatch,
    pub selection: Selection,
    pub store: Store,
    /// Why running pods could not be adopted.
    pub failures: watch::Receiver<BTreeMap<PodUid, String>>,
    pub pod_endpoints: PodEndpoints,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct PodEvent {
    pod: Key,
    uid: PodUid,
    reason: Reason,
    note: String,
}

impl PodEvents {
    pub async fn publish(mut self, client: Client) {
        let mut due = BTreeMap::<PodEvent, (Instant, Backoff)>::new();
        let mut statuses = self.pod_endpoints.status_changes();
        loop {
            let events = self.find();
            due.retain(|event, _| events.contains(event));
            for event in events {
                let grace = if event.reason == Reason::GatewayTunnelMissing {
                    NO_TUNNEL_GRACE
                } else {
                    Duration::ZERO
                };
                let (at, backoff) =
                    due.entry(event.clone()).or_insert_with(|| (Instant::now() + grace, RETRIES));
                if *at <= Instant::now() {
                    match with_api_deadline(tell(&client, event)).await {
                        Ok(()) => *at = Instant::now() + REPEAT_INTERVAL,
                        Err(error) => {
                            tracing::debug!("cannot publish an event: {error:#}");
                            *at = Instant::now() + backoff.next_pause();
                        }
                    }
                }
            }
            sleep(PAUSE).await;
            tokio::select! {
                () = sleep(due.values().map(|(at, _)| *at - Instant::now()).min().unwrap_or(REPEAT_INTERVAL)) => {}
                () = self.local_pods.changed() => {}
                () = self.selection.changed() => {}
                Ok(()) = self.desired_egress.changed() => {}
                Ok(()) = self.failures.changed() => {}
                Ok(()) = statuses.changed() => {}
            }
        }
    }

    fn find(&self) -> BTreeSet<PodEvent> {
        let attachments = self.store.all();
        let (local_pods, desired_egress, mut all) =
            (self.local_pods.read(), self.desired_egress.borrow(), BTreeSet::new());
        for (key, pod) in &local_pods.valid {
            let Some(desired) = desired_egress.get(&pod.uid) else { continue };
            let event = |(reason, note)| PodEvent { pod: key.clone(), uid: pod.uid.clone(), reason, note };
            let attachment = attachments.iter().find(|attachment| attachment.pod_uid == pod.uid);
            let sandbox_id = attachment.map(|attachment| &attachment.sandbox_id);
            all.extend(self.about(pod, desired, sandbox_id).into_iter().map(event));
        }
        all
    }

    /// `sandbox_id` is set if the pod is steered.
    fn about(
        &self,
        pod: &LocalPod,
        desired: &DesiredEgress,
        sandbox_id: Option<&SandboxId>,
    ) -> Vec<(Reason, String)> {
        let uncovered = |reason, cause: &str| {
            (reason, format!("The pod's traffic does not leave by a static-egress gateway: {cause}."))
        };
        let Some(choice) = &desired.choice else {
            return match (&pod.info.named_gateway, &pod.misspelling) {
                (Some(_), _) if pod.is_on_host => {
                    vec![uncovered(
                        Reason::GatewayIgnoredOnHostNetwork,
                        "a hostNetwork pod cannot use a gateway",
                    )]
                }
                (None, Some(misspelling)) => vec![uncovered(Reason::GatewayAnnotationMisspelt, misspelling)],
                _ => Vec::new(),
            };
        };
        let (gateway, mut events) = (&choice.gateway, Vec::new());
        if let Some(misspelling) = &pod.misspelling {
            let note = format!("The pod uses the gateway {gateway}, by {}: {misspelling}.", choice.source);
            events.push((Reason::GatewayAnnotationMisspelt, note));
        }
        if !choice.overruled.is_empty() {
            let others = Vec::from_iter(choice.overruled.iter().map(Key::to_string)).join(", ");
            let note = format!(
                "The pod uses the gateway {gateway}, by {}. It also matches the podSelector of {others}.",
                choice.source
            );
            events.push((Reason::GatewayConflict, note));
        }
        if let Allowance::Despite(policies) = &desired.allowance {
            let note = format!(
                "Traffic through the gateway {gateway} bypasses the pod's egress NetworkPolicy. \
                 The chart value networkPolicy.enforce makes it apply. Policies: {}.",
                policies.join(", ")
            );
            events.push((Reason::NetworkPolicyBypassed, note));
        }
        let Some(sandbox_id) = sandbox_id else {
            events.extend(self.failures.borrow().get(&pod.uid).map(|cause| match pod.stage {
                Stage::Held => {
                    (Reason::GatewayTunnelMissing, format!("The pod waits for its tunnel: {cause}."))
                }
                _ => uncovered(Reason::GatewayTunnelMissing, cause),
            }));
            return events;
        };
        if choice.source == Source::DeletedGateway {
            let note = format!(
                "The pod's gateway {gateway} has been deleted, and its traffic for it is dropped. {HOW_TO_LET_GO}."
            );
            events.push((Reason::GatewayDeleted, note));
        } else if let Some(refusal) = self.selection.refusal(gateway, &pod.info.namespace) {
            events.push((
                refusal.reason,
                format!("The pod's traffic for its gateway is dropped: {}.", refusal.message),
            ));
        } else if let Some(status) = self.pod_endpoints.status(sandbox_id)
            && LASTING_FAULTS.contains(&status.ready.reason)
        {
            events.push((status.ready.reason, status.ready.message));
        }
        events
    }
}

async fn tell(client: &Client, PodEvent { pod, uid, reason, mut note }: PodEvent) -> anyhow::Result<()> {
    note.truncate(note.floor_char_boundary(MAX_NOTE_BYTES));
    let event = Event {
        type_: EventType::Warning,
        reason: reason.to_string(),
        note: Some(note),
        action: "Steer".to_owned(),
        secondary: None,
    };
    let reference = ObjectReference {
        api_version: Some("v1".to_owned()),
        kind: Some("Pod".to_owned()),
        namespace: Some(pod.namespace),
        name: Some(pod.name),
        uid: Some(uid.to_string()),
        ..ObjectReference::default()
    };
    // A lasting recorder would count a new note with the same reason as a repeat of the old one.
    Ok(Recorder::new(client.clone(), "egress-pod-agent".into()).publish(&event, &reference).await?)
}
