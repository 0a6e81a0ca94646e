//! The planner's changes, as a person reads them.

use egress_common::review::{self, Verb};
use serde_json::Value;

use super::difference;
use crate::azure::{Config, ResourceId, Write};
use crate::provision::balancer::{self, PoolSpec, PortScope};
use crate::provision::goal::Goal;
use crate::provision::placements::Placements;
use crate::provision::plan::{Action, Change, Deferred, Phase, Planner};
use crate::provision::snapshot::Snapshot;

#[derive(Default)]
pub struct Changes {
    listed: Vec<review::Change>,
    /// All pools share one write to the load balancer.
    pool_specs: Vec<PoolSpec>,
    balancer: Option<Value>,
    balancer_gateways: Vec<String>,
}

impl Changes {
    pub fn add(&mut self, planner: &Planner, changes: &[Change]) {
        let is_preparing = changes.iter().any(|change| change.phase == Phase::Prepare);
        for change in changes {
            let goals = planner.goals.iter().filter(|goal| change.placements.contains(goal.id()));
            let gateways: Vec<_> = goals.map(|goal| goal.placement.owner.to_string()).collect();
            match &change.action {
                Action::Balance(pool_spec) => {
                    self.pool_specs.push(pool_spec.clone());
                    self.balancer = planner.snapshot.balancer().map(|found| found.document.tree().clone());
                    self.balancer_gateways.extend(gateways);
                }
                Action::Write(write) => {
                    let waits = change.blocked
                        || (is_preparing && matches!(change.phase, Phase::Model | Phase::Machine));
                    let described = describe(write, present(planner.snapshot, &write.id).as_ref(), gateways);
                    self.listed.push(review::Change { waits, ..described });
                }
            }
        }
        for goal in planner.goals {
            let is_planned = |id: &ResourceId| {
                changes.iter().any(|change| change.target == *id && change.placements.contains(goal.id()))
            };
            for deferred in
                planner.deferred(goal).into_iter().filter(|deferred| !is_planned(&deferred.target))
            {
                self.add_later(deferred, goal);
            }
        }
    }

    /// Adds the changes to prefixes that are in no pool.
    pub fn add_unplaced(&mut self, changes: &[Change], placements: &Placements) {
        for change in changes {
            let owners =
                change.placements.iter().filter_map(|id| Some(placements.0.get(id)?.owner.to_string()));
            if let Action::Write(write) = &change.action {
                let (verb, details) = match write.body {
                    Some(_) => (Verb::Update, vec!["~ tags".to_owned()]),
                    None => (Verb::Delete, Vec::new()),
                };
                let (resource, gateways) = (write.id.to_string(), owners.collect());
                self.listed.retain(|listed| listed.resource != resource);
                self.listed.push(review::Change { verb, resource, gateways, details, waits: change.blocked });
            }
        }
    }

    fn add_later(&mut self, Deferred { verb, target: id, detail }: Deferred, goal: &Goal) {
        let gateway = goal.placement.owner.to_string();
        match self.listed.iter_mut().find(|change| change.waits && change.resource == id.as_str()) {
            Some(change) => {
                change.gateways.push(gateway);
                change.details.extend(detail);
            }
            None => self.listed.push(review::Change {
                verb,
                resource: id.to_string(),
                gateways: vec![gateway],
                details: detail.into_iter().collect(),
                waits: true,
            }),
        }
    }

    pub fn finish(mut self, config: &Config) -> Vec<review::Change> {
        let (pool_specs, existing) = (Vec::from_iter(&self.pool_specs), self.balancer.as_ref());
        if let Some(write) = balancer::plan(config, existing, &pool_specs, PortScope::Frontend) {
            self.listed.insert(0, describe(&write, existing, self.balancer_gateways));
        }
        self.listed.sort_by_key(|change| change.waits);
        self.listed
    }
}

/// The resource as it is, in the form in which it would be written.
fn present(snapshot: &Snapshot, id: &ResourceId) -> Option<Value> {
    match snapshot.pool.nic_configs().chain(&snapshot.pool.other_nics).find(|nic_config| nic_config.id == *id)
    {
        Some(nic_config) => nic_config.unchanged_body(),
        None => {
            let prefix = snapshot.prefixes.get(id).map(|found| found.document.tree());
            prefix.or(snapshot.public_ips.get(id).map(|found| found.document.tree())).cloned()
        }
    }
}

fn describe(write: &Write, before: Option<&Value>, gateways: Vec<String>) -> review::Change {
    let (verb, details) = match (before, &write.body) {
        (_, None) => (Verb::Delete, Vec::new()),
        (None, Some(body)) => (Verb::Create, difference::describe(&Value::Null, body)),
        (Some(before), Some(body)) => match difference::describe(before, body) {
            none if none.is_empty() => {
                (Verb::Update, vec!["written again, because its last write failed".to_owned()])
            }
            details => (Verb::Update, details),
        },
    };
    review::Change { verb, resource: write.id.to_string(), gateways, details, waits: false }
}
