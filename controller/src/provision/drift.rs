//! Tells a repair from the work that a new spec or a new machine brings. Only metrics depend on it.

use std::collections::{BTreeMap, BTreeSet};

use egress_common::ids::PlacementId;

use super::Node;
use super::admission::Admission;
use super::plan::{Change, Planner};
use super::report::Report;
use crate::azure::ResourceId;

#[derive(Default)]
pub struct Drift {
    pool: (BTreeSet<ResourceId>, Vec<Node>),
    /// By id, the generation and serial at which each placement needed nothing of the pool as it is now.
    settled: BTreeMap<PlacementId, (Option<i64>, u32)>,
}

impl Drift {
    pub fn observe(&mut self, planner: &Planner, changes: &[Change], reports: &[Report]) {
        let members = planner.snapshot.pool.members.iter().map(|member| member.nic_config.id.clone());
        let pool = (members.collect(), planner.nodes.to_vec());
        let mut before = std::mem::take(&mut self.settled);
        if pool != self.pool {
            self.pool = pool;
            before.clear();
        }
        for (goal, report) in planner.goals.iter().zip(reports) {
            let needs_nothing = || {
                changes.iter().all(|change| !change.placements.contains(goal.id()))
                    && report.observed.conditions.values().all(|condition| condition.holds)
            };
            let version = (goal.generation, goal.placement.serial);
            let is_moving = !goal.siblings.is_empty();
            if goal.admission == Admission::Serve
                && !is_moving
                && (before.get(goal.id()) == Some(&version) || needs_nothing())
            {
                self.settled.insert(goal.id().clone(), version);
            }
        }
    }

    /// A write that a new gateway needs too may only seem to be for the others.
    pub fn is_repair(&self, change: &Change) -> bool {
        !change.placements.is_empty() && change.placements.iter().all(|id| self.settled.contains_key(id))
    }
}
