//! Which nodes get a guard, and which lose theirs.

use std::collections::{BTreeMap, BTreeSet};

use egress_common::api::{GatewayNode, Reason, StaticGatewayConfigurationStatus};
use egress_common::key::Key;

use crate::cluster::status::{Nodes, is_changing_key};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Guard {
    pub name: String,
    pub uid: String,
    pub node: String,
    pub revision: String,
    pub running: bool,
    pub ended: bool,
    /// Why it ended, if the kubelet says.
    pub message: String,
    /// Its grace period has begun, and whoever evicted it waits for it to go.
    pub evicted: bool,
    /// Its grace period is over, and only a finalizer keeps it.
    pub released: bool,
}

#[derive(Debug, PartialEq)]
pub enum Step {
    /// On this node.
    Create(String),
    Replace(Guard),
    Delete(Guard),
}

impl Step {
    pub fn node(&self) -> &str {
        match self {
            Self::Create(node) | Self::Replace(Guard { node, .. }) | Self::Delete(Guard { node, .. }) => node,
        }
    }
}

/// What the gateways need of nodes, by name.
#[derive(Default)]
pub struct Demand {
    pub carrying: BTreeSet<String>,
    /// These may carry traffic. They keep a guard that they have, but get none.
    pub in_doubt: BTreeSet<String>,
}

impl Demand {
    /// A node is let go only if both statuses agree: `stored` may be from before a restart, and
    /// the agents have yet to hear of `due`.
    pub fn add(
        &mut self,
        gateway: &Key,
        stored: Option<&StaticGatewayConfigurationStatus>,
        due: Option<&StaticGatewayConfigurationStatus>,
        states: &Nodes,
    ) {
        let name = |node: &GatewayNode| node.machine.name.clone();
        let listed = || stored.into_iter().chain(due).flat_map(|status| &status.nodes);
        let is_known = due.is_some_and(|due| {
            !is_changing_key(gateway, &due.gateway_server_profile.public_key, &due.nodes, states)
        });
        let carries = |node: &&GatewayNode| node.ready || node.reason == Reason::AgentNotRunning;
        let is_in_doubt = |node: &&GatewayNode| {
            !is_known
                || node.reason == Reason::Provisioning
                || (node.reason == Reason::SetupFailed
                    && states.get(&node.machine.name).is_some_and(|state| state.cordoned))
        };
        self.carrying.extend(listed().filter(carries).map(name));
        self.in_doubt.extend(listed().filter(is_in_doubt).map(name));
        // kube-egress-gateway's status names no nodes, so its traffic could be on any.
        if due.is_none() && stored.is_some_and(|old| old.nodes.is_empty() && !old.egress_ip_prefix.is_empty())
        {
            self.in_doubt.extend(states.keys().cloned());
        }
    }
}

/// `revision` is the template's, if there is one.
pub fn plan(demand: &Demand, states: &Nodes, guards: &[Guard], revision: Option<&str>) -> Vec<Step> {
    // Whoever deletes the guard of a cordoned node is forcing the drain.
    let may_create = |node: &String| {
        revision.is_some()
            && demand.carrying.contains(node)
            && states.get(node).is_some_and(|state| !state.cordoned)
    };
    let mut steps = Vec::new();
    for guard in guards.iter().filter(|guard| !guard.released) {
        let in_doubt = demand.in_doubt.contains(&guard.node);
        let is_outdated = !in_doubt && revision != Some(guard.revision.as_str());
        if may_create(&guard.node) && (guard.ended || guard.evicted || is_outdated) {
            steps.push(Step::Replace(guard.clone()));
        } else if !in_doubt && !demand.carrying.contains(&guard.node) {
            steps.push(Step::Delete(guard.clone()));
        }
    }
    let is_bare = |node: &String| guards.iter().all(|guard| guard.node != *node);
    steps.extend(
        demand.carrying.iter().filter(|node| may_create(node) && is_bare(node)).cloned().map(Step::Create),
    );
    steps
}

/// Why each node that should have a guard has none. `refusals` are the errors of the last writes.
///
/// A guard that is merely on its way is no news, but neither does it end a complaint about one that ended.
pub fn unguarded(
    demand: &Demand,
    guards: &[Guard],
    has_template: bool,
    refusals: &BTreeMap<String, String>,
    before: &BTreeMap<String, String>,
) -> BTreeMap<String, String> {
    const ENDED: &str = "its guard pod has ended.";
    let cause = |node: &String| match guards.iter().find(|guard| guard.node == *node) {
        Some(guard) if guard.running => None,
        Some(guard) if guard.ended && !guard.evicted => {
            Some(format!("{ENDED} {}", guard.message).trim_end().to_owned())
        }
        None if !has_template => Some("the chart's PodTemplate is missing. Run helm upgrade.".to_owned()),
        None if refusals.contains_key(node) => refusals.get(node).cloned(),
        _ => before.get(node).filter(|cause| cause.starts_with(ENDED)).cloned(),
    };
    demand.carrying.iter().filter_map(|node| Some((node.clone(), cause(node)?))).collect()
}

#[cfg(test)]
mod tests;
