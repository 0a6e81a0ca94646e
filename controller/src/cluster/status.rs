//! A gateway's status, from its record and from what its nodes report.

use std::collections::BTreeMap;

use egress_common::api::{
    GatewayNode, GatewayStatusSpec, Machine, ServerProfile, StaticGatewayConfigurationStatus,
};
use egress_common::cache::Key;
use egress_common::conditions::{DEGRADED, READY, Verdict};
use k8s_openapi::api::core::v1::ObjectReference;
use k8s_openapi::jiff::Timestamp;
use kube::Resource;
use kube::runtime::events::{Event, EventType};

use super::family::{Family, is_deleted};
use super::{keys, records};
use crate::provision::{PROVISIONING, Record, Stage};

const NODES_READY: &str = "NodesReady";
const MAX_EVENT_NOTE_BYTES: usize = 1024;

/// The gateway nodes, by name.
pub type Nodes = BTreeMap<String, NodeState>;

pub struct NodeState {
    pub ready: bool,
    pub excluded: bool,
    pub agent_running: bool,
    pub report: GatewayStatusSpec,
}

/// `None` if there is nothing to add to what the gateway's status says.
pub fn compute(
    family: &Family,
    (secret, key): (&Key, Option<&keys::Stored>),
    nodes: &Nodes,
    now: Timestamp,
) -> Option<StaticGatewayConfigurationStatus> {
    let gateway = family.parent()?;
    let old = gateway.status.clone().unwrap_or_default();
    let record = records::read(family);
    // kube-egress-gateway, or an earlier child, left a working status. It stands until Azure has been read.
    if record.verdicts.is_empty() && !old.egress_ip_prefix.is_empty() {
        return None;
    }
    let public_key = key.map_or(old.gateway_server_profile.public_key.clone(), |key| {
        key.public_key.clone().unwrap_or_default()
    });
    let profile = ServerProfile {
        ip: record.frontend.map(|address| address.to_string()).unwrap_or_default(),
        port: record.port.unwrap_or_default().into(),
        private_key_secret_ref: Some(ObjectReference {
            api_version: Some("v1".to_owned()),
            kind: Some("Secret".to_owned()),
            namespace: Some(secret.namespace.clone()),
            name: Some(secret.name.clone()),
            ..ObjectReference::default()
        }),
        public_key,
    };
    let nodes: Vec<_> =
        record.machines.iter().map(|machine| node(&family.key, &record, &profile, machine, nodes)).collect();

    let waiting = || Verdict::no(PROVISIONING, "Waiting for the controller to read Azure.");
    let stage =
        |stage: Stage| (stage.condition_type(), record.verdicts.get(&stage).cloned().unwrap_or_else(waiting));
    let mut verdicts = Vec::from(Stage::ALL.map(stage));
    verdicts.push((NODES_READY, nodes_ready(&nodes, key, secret)));
    let causes = || verdicts.iter().map(|(_, verdict)| verdict).filter(|verdict| !verdict.holds);
    let problem = causes().find(|verdict| verdict.reason != PROVISIONING).cloned();
    let serving = nodes.iter().filter(|node| node.ready).count();

    let ready = if is_deleted(gateway.meta()) {
        Verdict::no("Deleting", problem.clone().unwrap_or_else(waiting).message)
    } else if serving > 0 && record.verdicts.get(&Stage::LoadBalancer).is_some_and(|verdict| verdict.holds) {
        Verdict::yes("Serving", format!("{serving} of {} nodes carry the gateway's traffic.", nodes.len()))
    } else {
        problem.clone().or_else(|| causes().next().cloned()).unwrap_or_else(waiting)
    };
    let degraded = match problem.filter(|_| !is_deleted(gateway.meta())) {
        Some(problem) => Verdict { holds: true, ..problem },
        None => Verdict::no("AsExpected", ""),
    };
    verdicts.splice(0..0, [(READY, ready), (DEGRADED, degraded)]);

    let generation = record.generation;
    let conditions =
        verdicts.iter().map(|(kind, verdict)| verdict.to_condition(kind, generation, &old.conditions, now));
    Some(StaticGatewayConfigurationStatus {
        conditions: conditions.collect(),
        egress_ip_prefix: record.addresses,
        gateway_server_profile: profile,
        azure_names: family.azure_names().filter(|_| family.is_complete()).unwrap_or(old.azure_names),
        nodes,
        observed_generation: generation,
    })
}

fn node(
    gateway: &Key,
    record: &Record,
    server: &ServerProfile,
    machine: &Machine,
    nodes: &Nodes,
) -> GatewayNode {
    let state = nodes.get(&machine.name);
    let verdict = node_verdict(gateway, record, server, machine, state);
    GatewayNode {
        machine: machine.clone(),
        ready: verdict.holds,
        reason: verdict.reason,
        message: verdict.message,
        wireguard_backend: state.map(|state| state.report.wireguard_backend.clone()).unwrap_or_default(),
    }
}

fn node_verdict(
    gateway: &Key,
    record: &Record,
    server: &ServerProfile,
    machine: &Machine,
    state: Option<&NodeState>,
) -> Verdict {
    let name = gateway.to_string();
    if state.is_some_and(|state| state.excluded) {
        return Verdict::no(
            "Excluded",
            "The node is labelled node.kubernetes.io/exclude-from-external-load-balancers.",
        );
    }
    if !matches!(machine.power_state.as_str(), "running" | "") {
        return Verdict::no("NotRunning", format!("The VM is {}.", machine.power_state));
    }
    if !record.profiles.iter().any(|profile| profile.secondary_ip == machine.private_ip) {
        return Verdict::no(
            "NoAddress",
            "The VM lacks the gateway's address. See the conditions AddressesReady and MachinesReady.",
        );
    }
    let Some(state) = state else {
        return Verdict::no(
            "NodeNotFound",
            "The VM has not joined the cluster, or its node lacks the label kubeegressgateway.azure.com/mode=true.",
        );
    };
    if !state.ready {
        return Verdict::no("NodeNotReady", "The node is not ready. Check it with kubectl describe node.");
    }
    if !state.agent_running {
        return Verdict::no("AgentNotRunning", "The node has no ready gateway agent. Check its pod.");
    }
    if let Some(failed) = state
        .report
        .failed_gateway_configurations
        .iter()
        .find(|failed| failed.static_gateway_configuration == name)
    {
        return Verdict::no("SetupFailed", &failed.message);
    }
    let is_current = state.report.ready_gateway_configurations.iter().any(|ready| {
        ready.static_gateway_configuration == name
            && ready.secondary_ip == machine.private_ip
            && ready.public_key == server.public_key
            && ready.interface_name == format!("wg-{}", server.port)
    });
    match is_current {
        true => Verdict::yes("Serving", ""),
        false => Verdict::no(
            PROVISIONING,
            "Waiting for the gateway agent, and for the load balancer's first probe. If this lasts, check that probes reach the node.",
        ),
    }
}

/// Machines without an address, and excluded ones, are other conditions' business or nobody's.
fn nodes_ready(nodes: &[GatewayNode], key: Option<&keys::Stored>, secret: &Key) -> Verdict {
    if key.is_some_and(|key| key.public_key.is_none()) {
        return Verdict::no(
            "InvalidKey",
            format!(
                "The Secret {secret} has no valid PrivateKey. Restore it, or delete it to get a new key."
            ),
        );
    }
    let unready = || {
        nodes.iter().filter(|node| !node.ready && !matches!(node.reason.as_str(), "Excluded" | "NoAddress"))
    };
    match unready().find(|node| node.reason != PROVISIONING).or_else(|| unready().next()) {
        Some(node) => Verdict::no(&node.reason, format!("{}: {}", node.machine.name, node.message)),
        None if nodes.iter().any(|node| node.ready) => Verdict::yes("Serving", ""),
        None => Verdict::no(PROVISIONING, "No node has the gateway's address yet."),
    }
}

/// What is news between two statuses.
pub fn events(
    old: Option<&StaticGatewayConfigurationStatus>,
    new: &StaticGatewayConfigurationStatus,
) -> Vec<Event> {
    let event = |type_, reason: &str, mut note: String| {
        note.truncate(note.floor_char_boundary(MAX_EVENT_NOTE_BYTES));
        Event {
            type_,
            reason: reason.to_owned(),
            note: Some(note),
            action: "Reconcile".to_owned(),
            secondary: None,
        }
    };
    let find = |status: &StaticGatewayConfigurationStatus, kind| {
        Verdict::find(&status.conditions, kind).filter(|verdict| verdict.holds)
    };
    let newly = |kind| {
        find(new, kind).filter(|now| {
            old.and_then(|old| find(old, kind)).is_none_or(|before| before.reason != now.reason)
        })
    };

    let mut events = Vec::new();
    let before = old.map_or("", |old| &old.egress_ip_prefix);
    if new.egress_ip_prefix != before && !new.egress_ip_prefix.is_empty() {
        let note = format!("Traffic leaves from {}.", new.egress_ip_prefix);
        events.push(match before {
            "" => event(EventType::Normal, "AddressesAssigned", note),
            _ => event(EventType::Warning, "AddressesChanged", format!("{note} It left from {before}.")),
        });
    }
    events.extend(newly(READY).map(|ready| event(EventType::Normal, READY, ready.message)));
    events.extend(
        newly(DEGRADED).map(|degraded| event(EventType::Warning, &degraded.reason, degraded.message)),
    );
    events
}
