//! Whether the pod has a working tunnel to its gateway.

use egress_common::api::PodEndpoint;
use egress_common::conditions::{READY, Verdict};
use egress_common::review::Finding;
use egress_common::selection::parse_reference;
use k8s_openapi::api::core::v1::{Event, Node};
use kube::ResourceExt;
use kube::api::ListParams;

use super::{Case, Chosen};
use crate::cluster::{self, get, list};
use crate::installation::POD_AGENT;

pub const STEP: &str = "tunnel";

pub enum Link {
    Unknown,
    /// Down because the gateway is. A later step has the cause.
    Waiting,
    /// To this node, or through the load balancer.
    Connected(Option<String>),
}

pub async fn check(case: &Case<'_>, chosen: &Chosen, link: &mut Link) -> anyhow::Result<Finding> {
    let Some(node) = cluster::node_of(&case.pod) else {
        let message = format!("The pod is on no node yet.{}", last_warning(case).await);
        return Ok(Finding::failed(STEP, Verdict::no("NotScheduled", message)));
    };
    let agent = agent_problem(case, node).await;
    if let Ok(Some(why)) = agent {
        return Ok(Finding::failed(STEP, why));
    }
    let endpoint = own_endpoint(case).await?;

    let why = match endpoint {
        None if case.phase() == "Running" => {
            let message = format!(
                "The pod runs with no tunnel, and so leaves by its node.{}",
                last_warning(case).await
            );
            return Ok(Finding::failed(STEP, Verdict::no("GatewayTunnelMissing", message)));
        }
        None => Verdict::no("PodStarting", format!("The pod has no tunnel yet.{}", last_warning(case).await)),
        Some(endpoint) => {
            let (current, status) =
                (&endpoint.spec.static_gateway_configuration, endpoint.status.unwrap_or_default());
            match Verdict::find(&status.conditions, READY) {
                _ if parse_reference(&case.key.namespace, current) != chosen.key => {
                    let old = if current.is_empty() { "no gateway" } else { current };
                    Verdict::no("NotMovedYet", format!("The pod's new connections still use {old}."))
                }
                None => Verdict::no("NoHandshake", "The pod agent has not reported a handshake yet."),
                Some(ready) if !ready.holds => ready,
                Some(_) => {
                    let via = Some(status.gateway_node).filter(|name| !name.is_empty());
                    let way = via.clone().unwrap_or_else(|| "the load balancer".to_owned());
                    *link = Link::Connected(via);
                    return Ok(match agent {
                        Ok(_) => Finding::ok(STEP, format!("It is connected from {node} to {way}.")),
                        Err(error) => {
                            Finding::unknown(STEP, format!("It was connected when last reported; {error:#}"))
                        }
                    });
                }
            }
        }
    };
    if chosen.is_ready() {
        return Ok(Finding::failed(STEP, why));
    }
    *link = Link::Waiting;
    Ok(Finding::warning(STEP, Verdict::no("", format!("It waits for the gateway. {}", why.message))))
}

/// One that an earlier pod of this name left says nothing about this pod.
pub async fn own_endpoint(case: &Case<'_>) -> anyhow::Result<Option<PodEndpoint>> {
    let endpoint = get::<PodEndpoint>(case.cluster.within(Some(&case.key.namespace)), &case.key.name).await?;
    Ok(endpoint.filter(|found| {
        found.owner_references().iter().any(|owner| Some(&owner.uid) == case.pod.metadata.uid.as_ref())
    }))
}

/// Only a ready agent keeps the PodEndpoint's status true.
async fn agent_problem(case: &Case<'_>, name: &str) -> anyhow::Result<Option<Verdict>> {
    let Some(installation) = case.installation()? else { return Ok(None) };
    let agents = installation.pods(case.cluster, POD_AGENT, Some(name)).await?;
    if agents.iter().any(cluster::is_ready) {
        return Ok(None);
    }
    let Some(agent) = agents.first() else {
        let node = get::<Node>(case.cluster.all(), name).await.ok().flatten();
        let kind = if node.as_ref().is_some_and(cluster::is_gateway_node) { "gateway node" } else { "node" };
        return Ok(Some(Verdict::no(
            "NoPodAgent",
            format!("The pod is on the {kind} {name}, which has no pod agent."),
        )));
    };
    let message = format!(
        "The pod agent {}/{} on {name} is not ready. A tunnel that exists goes on working, but its state is unknown, and no new one is made.",
        installation.namespace,
        agent.name_any()
    );
    Ok(Some(Verdict::no("PodAgentNotReady", message)))
}

/// A sentence to append, or nothing.
async fn last_warning(case: &Case<'_>) -> String {
    let fields = format!("type=Warning,involvedObject.uid={}", case.pod.uid().unwrap_or_default());
    let events =
        list::<Event>(case.cluster.within(Some(&case.key.namespace)), ListParams::default().fields(&fields));
    let when = |event: &Event| event.last_timestamp.clone().or_else(|| event.creation_timestamp());
    let last = events.await.unwrap_or_default().into_iter().max_by_key(when);
    last.and_then(|event| event.message)
        .map(|message| format!(" Its last warning: {message}"))
        .unwrap_or_default()
}
