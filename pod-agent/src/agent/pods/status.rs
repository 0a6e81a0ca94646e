//! The status of a pod's PodEndpoint.

use egress_common::api::Reason;
use egress_common::conditions::Condition;
use egress_datapath::pod::Driver;
use egress_model::pod::TunnelStatus;

use crate::agent::attachment::gateway_of;
use crate::agent::desired_egress::Allowance;
use crate::agent::pod_endpoints::Status;
use crate::agent::routing::Routing;

/// For a pod whose netns cannot be brought up to date.
pub fn repair_failed(error: &str) -> Status {
    let message =
        format!("The pod's network cannot be brought up to date, and it cannot fail over: {error}.");
    Status { ready: Condition::no(Reason::RepairFailed, message), backend: None, node: String::new() }
}

/// For a pod whose netns has converged. `None` while it is too early to tell.
pub fn of(
    driver: &Driver,
    routing: &Routing,
    namespace: &str,
    allowance: Option<Allowance>,
) -> Option<Status> {
    let Some(gateway) = gateway_of(&driver.egress().plan) else {
        let message = "The pod has no gateway. Its last connections through one may finish.";
        return Some(Status {
            ready: Condition::no(Reason::Leaving, message),
            backend: driver.backend(),
            node: String::new(),
        });
    };
    let ready = match (routing.selection.refusal(&gateway, namespace), allowance) {
        (Some(refusal), _) => {
            Condition::no(refusal.reason, format!("Traffic for the gateway is dropped: {}.", refusal.message))
        }
        (_, Some(Allowance::PastLimit(limit))) => Condition::no(
            Reason::EgressLimitExceeded,
            format!("Traffic out of the cluster is dropped: {limit}."),
        ),
        (_, Some(Allowance::Unknown)) => Condition::no(
            Reason::PoliciesUnknown,
            "The pod's NetworkPolicies cannot be listed. It keeps those it had, or sends nothing.",
        ),
        _ => tunnel_condition(driver.status(&(&gateway).into()))?,
    };
    let peer = driver.egress().active(&(&gateway).into()).and_then(|(_, peer)| peer);
    let node = peer.and_then(|peer| routing.node_name(&gateway, peer.endpoint)).unwrap_or_default();
    Some(Status { ready, backend: driver.backend(), node })
}

fn tunnel_condition(status: TunnelStatus) -> Option<Condition> {
    let (reason, message) = match status {
        TunnelStatus::Pending => return None,
        TunnelStatus::Connected => return Some(Condition::yes(Reason::Connected, "")),
        TunnelStatus::NoPeer => (
            Reason::GatewayUnavailable,
            "The gateway is going or has no frontend. Traffic for it is dropped.",
        ),
        TunnelStatus::NodeSilent => {
            (Reason::NoNodeAnswers, "No node of the gateway answers this worker. Traffic for it is dropped.")
        }
        TunnelStatus::Stalled => (
            Reason::TunnelStalled,
            "No data comes back through the tunnel. Its WireGuard peer is being made anew.",
        ),
        TunnelStatus::NoHandshake => {
            (Reason::NoHandshake, "The gateway has not answered yet. Check its Ready condition.")
        }
    };
    Some(Condition::no(reason, message))
}
