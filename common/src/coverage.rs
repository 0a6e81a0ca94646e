//! Whether a pod that should use a gateway does.

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use serde::{Deserialize, Serialize};

use crate::api::PodEndpoint;
use crate::conditions::{Condition, READY};
use crate::key::Key;
use crate::names::GUARD_CONTAINER;
use crate::selection::{Choice, PodInfo, parse_reference};

/// Where a pod agent answers for one of its pods, with a [`Report`]. The pod's UID follows.
pub const REPORT_PATH: &str = "/pods/";

/// What becomes of the traffic of a pod that should use a gateway and does not.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Gap {
    /// It leaves by the pod's node, or by another gateway.
    Bypassing,
    /// It is dropped, or the pod waits to start.
    Blocked,
}

impl Gap {
    pub const ALL: [Self; 2] = [Self::Bypassing, Self::Blocked];

    pub fn label(self) -> &'static str {
        match self {
            Self::Bypassing => "bypassing",
            Self::Blocked => "blocked",
        }
    }

    /// `tunnel` is the gateway that the pod has, and whether that works.
    pub fn of(stage: Stage, wanted: &Key, tunnel: Option<(&Key, bool)>) -> Option<Self> {
        match (stage, tunnel) {
            (Stage::Ended, _) => None,
            (_, Some((gateway, works))) if gateway == wanted => (!works).then_some(Self::Blocked),
            (Stage::Started, _) => Some(Self::Bypassing),
            (Stage::Starting | Stage::Held, _) => Some(Self::Blocked),
        }
    }

    /// By the pod's PodEndpoint. One that an earlier pod of its name left says nothing.
    pub fn by_endpoint(
        (uid, stage): (&str, Stage),
        wanted: &Key,
        endpoint: Option<&PodEndpoint>,
    ) -> Option<Self> {
        let is_its = |found: &&PodEndpoint| found.owner_references().iter().any(|owner| owner.uid == uid);
        let tunnel = endpoint.filter(is_its).map(|found| {
            let gateway = parse_reference(
                &found.namespace().unwrap_or_default(),
                &found.spec.static_gateway_configuration,
            );
            // kube-egress-gateway writes no status.
            let ready = found.status.as_ref().and_then(|status| Condition::find(&status.conditions, READY));
            (gateway, ready.is_none_or(|ready| ready.holds))
        });
        Self::of(stage, wanted, tunnel.as_ref().map(|(gateway, works)| (gateway, *works)))
    }
}

/// The gateway that a pod's author expects, even if the pod is on its node's network and can have none.
pub fn expected_gateway(pod: &PodInfo, choice: Option<&Choice>) -> Option<Key> {
    choice.map(|choice| &choice.gateway).or(pod.named_gateway.as_ref()).cloned()
}

/// How far a pod has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// It has no network yet.
    Starting,
    /// It has a network, and its guard keeps its containers from starting.
    Held,
    Started,
    /// Or is being deleted.
    Ended,
}

impl Stage {
    pub fn of(pod: &Pod) -> Self {
        let Some(status) = &pod.status else { return Self::Starting };
        let guard =
            status.init_container_statuses.iter().flatten().find(|found| found.name == GUARD_CONTAINER);
        let is_held = guard.is_some_and(|guard| {
            guard
                .state
                .as_ref()
                .and_then(|state| state.terminated.as_ref())
                .is_none_or(|end| end.exit_code != 0)
        });
        match status.phase.as_deref() {
            _ if pod.metadata.deletion_timestamp.is_some() => Self::Ended,
            Some("Succeeded" | "Failed") => Self::Ended,
            phase if phase != Some("Running") && status.pod_ip.is_none() => Self::Starting,
            _ if is_held => Self::Held,
            _ => Self::Started,
        }
    }
}

/// What a pod agent knows of one pod's tunnel at this moment.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Report {
    pub gateway: Option<Key>,
    /// The generation of the gateway's spec that the pod follows, if it follows one.
    pub generation: Option<i64>,
    pub ready: Condition,
    /// The gateway node of its new connections. Empty while the load balancer chooses.
    pub node: String,
}
