//! Whether the pod has a working tunnel to its gateway.

use std::time::Duration;

use anyhow::Context;
use egress_common::api::{PodEndpoint, Reason};
use egress_common::conditions::{Condition, READY};
use egress_common::coverage::{REPORT_PATH, Report, Stage};
use egress_common::review::Finding;
use egress_common::selection::parse_reference;
use k8s_openapi::api::core::v1::{Event, Node, Pod};
use kube::ResourceExt;
use kube::api::ListParams;
use tokio::time::timeout;

use super::{Case, Chosen};
use crate::cluster::{self, get, list};
use crate::installation::{POD_AGENT, argument};

pub const STEP: &str = "tunnel";

/// Longer than the agent waits for its own work on the pod.
const ANSWER_DEADLINE: Duration = Duration::from_secs(8);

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
        return Ok(Finding::failed(STEP, Condition::no(Reason::NotScheduled, message)));
    };
    let agent = match find_agent(case, node).await {
        Ok(Err(why)) => return Ok(Finding::failed(STEP, why)),
        Ok(Ok(agent)) => Ok(agent),
        Err(error) => Err(error),
    };

    let why = match own_endpoint(case).await? {
        None if Stage::of(&case.pod) == Stage::Started => {
            let message = format!(
                "The pod runs with no tunnel, and so leaves by its node.{}",
                last_warning(case).await
            );
            return Ok(Finding::failed(STEP, Condition::no(Reason::GatewayTunnelMissing, message)));
        }
        None => Condition::no(
            Reason::PodStarting,
            format!("The pod has no tunnel yet.{}", last_warning(case).await),
        ),
        Some(endpoint) => {
            let answer = match agent {
                Ok(agent) => ask(case, &agent).await,
                Err(error) => Err(error),
            };
            let report = answer.as_ref().ok().cloned().unwrap_or_else(|| last_report(case, endpoint));
            if report.gateway.as_ref() != Some(&chosen.key) {
                let old = report.gateway.map_or("no gateway".to_owned(), |gateway| gateway.to_string());
                Condition::no(Reason::NotMovedYet, format!("The pod's new connections still use {old}."))
            } else if !report.ready.holds {
                report.ready
            } else if answer.is_ok() && report.generation < chosen.gateway.metadata.generation {
                Condition::no(
                    Reason::NotMovedYet,
                    "The pod's routes do not follow the gateway's latest edit yet.",
                )
            } else {
                let via = Some(report.node).filter(|name| !name.is_empty());
                let way = via.clone().unwrap_or_else(|| "the load balancer".to_owned());
                *link = Link::Connected(via);
                return Ok(match answer {
                    Ok(_) => Finding::ok(STEP, format!("It is connected from {node} to {way}.")),
                    Err(error) => {
                        Finding::unknown(STEP, format!("It was connected when last reported; {error:#}"))
                    }
                });
            }
        }
    };
    if chosen.is_ready() {
        return Ok(Finding::failed(STEP, why));
    }
    *link = Link::Waiting;
    Ok(Finding::warning(
        STEP,
        Condition::no(Reason::Unstated, format!("It waits for the gateway. {}", why.message)),
    ))
}

/// One that an earlier pod of this name left says nothing about this pod.
pub async fn own_endpoint(case: &Case<'_>) -> anyhow::Result<Option<PodEndpoint>> {
    let endpoint = get::<PodEndpoint>(case.cluster.within(Some(&case.key.namespace)), &case.key.name).await?;
    Ok(endpoint.filter(|found| {
        found.owner_references().iter().any(|owner| Some(&owner.uid) == case.pod.metadata.uid.as_ref())
    }))
}

/// A PodEndpoint goes on saying that all is well after its agent has hung, or has been cut off.
async fn ask(case: &Case<'_>, agent: &Pod) -> anyhow::Result<Report> {
    let (namespace, name) = (agent.namespace().unwrap_or_default(), agent.name_any());
    let port =
        agent.spec.as_ref().and_then(|spec| argument(spec, "--health-probe-bind-port")?.parse::<u16>().ok());
    let (port, uid) = (
        port.with_context(|| format!("the pod agent {name} names no port"))?,
        case.pod.uid().unwrap_or_default(),
    );
    let request = http::Request::get(format!(
        "/api/v1/namespaces/{namespace}/pods/{name}:{port}/proxy{REPORT_PATH}{uid}"
    ));
    let answer = timeout(ANSWER_DEADLINE, case.cluster.client.request(request.body(Vec::new())?)).await;
    let answer = answer.with_context(|| format!("the pod agent {name} does not answer"))?;
    answer.map_err(cluster::brief).with_context(|| format!("cannot ask the pod agent {name}"))
}

fn last_report(case: &Case<'_>, endpoint: PodEndpoint) -> Report {
    let (gateway, status) = (endpoint.spec.static_gateway_configuration, endpoint.status.unwrap_or_default());
    let unreported = || Condition::no(Reason::NoHandshake, "The pod agent has not reported a handshake yet.");
    Report {
        gateway: (!gateway.is_empty()).then(|| parse_reference(&case.key.namespace, &gateway)),
        generation: None,
        ready: Condition::find(&status.conditions, READY).unwrap_or_else(unreported),
        node: status.gateway_node,
    }
}

/// The node's ready pod agent, or why it has none.
async fn find_agent(case: &Case<'_>, name: &str) -> anyhow::Result<Result<Pod, Condition>> {
    let installation = case.installation()?.context("static-egress is not installed")?;
    let agents = installation.pods(case.cluster, POD_AGENT, Some(name)).await?;
    if let Some(agent) = agents.iter().find(|agent| cluster::is_ready(agent)) {
        return Ok(Ok(agent.clone()));
    }
    let Some(agent) = agents.first() else {
        let node = get::<Node>(case.cluster.all(), name).await.ok().flatten();
        let kind = if node.as_ref().is_some_and(cluster::is_gateway_node) { "gateway node" } else { "node" };
        return Ok(Err(Condition::no(
            Reason::NoPodAgent,
            format!("The pod is on the {kind} {name}, which has no pod agent."),
        )));
    };
    let message = format!(
        "The pod agent {}/{} on {name} is not ready. A tunnel that exists goes on working, but its state is unknown, and no new one is made.",
        installation.namespace,
        agent.name_any()
    );
    Ok(Err(Condition::no(Reason::PodAgentNotReady, message)))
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
