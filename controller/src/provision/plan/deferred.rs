//! The changes that the planner leaves out until their prerequisites exist. They are for showing a whole plan,
//! and come from the same decisions as the changes themselves.

use egress_common::review::Verb;

use super::Planner;
use crate::azure::ResourceId;
use crate::provision::admission::{self, Admission};
use crate::provision::goal::Goal;
use crate::provision::placement::Role;

/// A change that will follow.
pub struct Deferred {
    pub verb: Verb,
    pub target: ResourceId,
    pub detail: Option<String>,
}

impl Planner<'_> {
    /// Some may be in [`Self::plan`] already.
    pub fn deferred(&self, goal: &Goal) -> Vec<Deferred> {
        let mut all = Vec::new();
        let mut defer =
            |verb, target: &ResourceId, detail| all.push(Deferred { verb, target: target.clone(), detail });
        if goal.admission == Admission::Serve {
            let (allocation, name) = (self.allocate(goal), goal.ip_configuration());
            for id in self.wanted_public_ips(goal, &allocation) {
                if !self.snapshot.public_ips.contains_key(&id) {
                    defer(Verb::Create, &id, None);
                }
            }
            for nic_config in self.awaiting_source(goal, &allocation) {
                let sign = if nic_config.has(name) { '~' } else { '+' };
                defer(Verb::Update, &nic_config.id, Some(format!("{sign} ipConfigurations {name}")));
            }
        } else if goal.admission == Admission::Release && admission::has_rule(self.snapshot, &goal.site) {
            defer(Verb::Update, &self.config.balancer, Some(format!("- loadBalancingRules {}", goal.rule())));
        }
        if let Some(prefix) = goal.prefix().filter(|prefix| prefix.may_be_deleted())
            && goal.placement.role == Role::Released
        {
            defer(Verb::Delete, &prefix.id, None);
        }
        all
    }
}
