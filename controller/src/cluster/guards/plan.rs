//! Which nodes get a guard, and which lose theirs.

use std::collections::BTreeSet;

use egress_common::api::{GatewayNode, StaticGatewayConfigurationStatus};
use egress_common::cache::Key;

use crate::cluster::status::{AGENT_NOT_RUNNING, Nodes, SETUP_FAILED, is_changing_key};
use crate::provision::PROVISIONING;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Guard {
    pub name: String,
    pub uid: String,
    pub node: String,
    pub revision: String,
    pub ended: bool,
    pub leaving: bool,
}

#[derive(Debug, PartialEq)]
pub enum Step {
    /// On this node.
    Create(String),
    Replace(Guard),
    Delete(Guard),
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
        let carries = |node: &&GatewayNode| node.ready || node.reason == AGENT_NOT_RUNNING;
        let is_in_doubt = |node: &&GatewayNode| {
            !is_known
                || node.reason == PROVISIONING
                || (node.reason == SETUP_FAILED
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
    for guard in guards.iter().filter(|guard| !guard.leaving) {
        let in_doubt = demand.in_doubt.contains(&guard.node);
        let is_outdated = !in_doubt && revision != Some(guard.revision.as_str());
        if may_create(&guard.node) && (guard.ended || is_outdated) {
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

#[cfg(test)]
mod tests;
