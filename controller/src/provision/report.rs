//! From one reading of Azure to what a placement should say.

mod machines;

use std::net::Ipv4Addr;

use egress_common::api::Reason;
use egress_common::conditions::Condition;
use k8s_openapi::jiff::Timestamp;

use super::admission::{self, Admission};
use super::attempts::Attempts;
use super::goal::Goal;
use super::owner::{self, Owner};
use super::placement::{Observed, Placement, Role};
use super::plan::{Allocation, Change, Planner};
use super::pool::Shape;
use super::{Stage, balancer, outbound};
use crate::azure::json::{self, State, items};
use crate::azure::{Kind, ResourceId};

pub struct Reporter<'a> {
    pub planner: &'a Planner<'a>,
    pub changes: &'a [Change],
    pub attempts: &'a Attempts,
}

/// What a worker has found out about one placement.
pub struct Report {
    pub observed: Observed,
    addresses: String,
    /// The frontend and port, once they work.
    endpoint: Option<(Ipv4Addr, u16)>,
    /// The load balancer and the resource group that the configuration gave.
    home: (ResourceId, Option<String>),
    is_tagged: bool,
    /// The pool holds nothing of it any more.
    has_left: bool,
    /// They were retained private addresses, and have gone with their machines.
    pub is_gone: bool,
}

impl Report {
    /// Changes only a worker's part: the dispatcher may have changed its own since the reading.
    pub fn apply(self, goal: &Goal, placement: &mut Placement, now: Timestamp) {
        let then = &goal.placement;
        if (placement.pool(), placement.prefix_id(), placement.is_leaving())
            != (then.pool(), then.prefix_id(), then.is_leaving())
        {
            return;
        }
        let generation = goal.generation.filter(|_| placement.gateway_uid == then.gateway_uid);
        placement.observed =
            Observed { generation: generation.or(placement.observed.generation), ..self.observed };
        placement.addresses = self.addresses;
        if let Some(prefix) = placement.prefix.as_mut().filter(|_| self.is_tagged) {
            prefix.tagged.clone_from(&goal.owner);
        }
        if let Some((site, (frontend, port))) = placement.site.as_mut().zip(self.endpoint) {
            (site.frontend, site.port) = (Some(frontend), Some(port));
            (site.balancer, site.group) = (Some(self.home.0), self.home.1);
        }
        if self.has_left {
            (placement.site, placement.observed) = (None, Observed::default());
        } else if self.is_gone && placement.role == Role::Retained {
            *placement = placement.with_role(Role::Released, now);
        }
    }
}

impl Reporter<'_> {
    pub fn report(&self, goal: &Goal) -> Report {
        let (planner, snapshot) = (self.planner, self.planner.snapshot);
        let has_nics = snapshot
            .pool
            .nic_configs()
            .any(|nic_config| matches!(nic_config.shape, Shape::Nic | Shape::FlexibleModel));
        let prefix = goal.prefix_id().and_then(|id| snapshot.prefixes.get(id));
        let mut report = Report {
            observed: goal.placement.observed.clone(),
            addresses: goal.placement.addresses.clone(),
            endpoint: None,
            home: (
                planner.config.balancer.clone(),
                has_nics.then(|| planner.config.group.group_name().to_owned()),
            ),
            is_tagged: goal.owner.is_some() && prefix.and_then(Owner::tagged_on) == goal.owner,
            has_left: false,
            is_gone: false,
        };
        let conditions = &mut report.observed.conditions;
        conditions.insert(Stage::AzureSynced, Condition::yes(Reason::Synced, ""));
        match &goal.admission {
            Admission::Serve | Admission::Keep => self.serving(goal, &mut report),
            Admission::Release => {
                let waiting = Condition::no(
                    Reason::Deleting,
                    "Waiting for Azure to take the addresses off the machines.",
                );
                *conditions = [(Stage::Accepted, self.failure(goal, |_| true).unwrap_or(waiting))].into();
                self.describe_machines(goal, &mut report.addresses.clone(), &mut report.observed);
                (report.observed.profiles, report.observed.public_ips) = Default::default();
                report.has_left = self.has_left(goal);
            }
            Admission::Hold(why) => {
                conditions.insert(Stage::Accepted, why.clone());
                if goal.site.admitted {
                    if !admission::has_rule(snapshot, &goal.site) {
                        let message =
                            "The gateway has no load balancer rule, and gets none until it is accepted.";
                        conditions.insert(Stage::LoadBalancer, Condition::no(Reason::RuleMissing, message));
                    }
                    self.describe_machines(goal, &mut report.addresses, &mut report.observed);
                }
            }
        }
        report
    }

    fn has_left(&self, goal: &Goal) -> bool {
        // A scale set can stay Failed for reasons of its own. Then what it shows has to be enough.
        let is_awaited = |change: &&Change| {
            !(matches!(change.target.kind(), Some(Kind::ScaleSet | Kind::Instance))
                && self.attempts.keeps_failing(&change.target))
        };
        self.planner.has_released(goal, self.changes.iter().filter(is_awaited))
            && !self.attempts.is_running_for(goal.id())
    }

    fn serving(&self, goal: &Goal, report: &mut Report) {
        let (planner, before) = (self.planner, &goal.placement.observed);
        let allocation = planner.allocate(goal);
        if let Some(range) = goal.prefix_id().and_then(|prefix| planner.snapshot.range(prefix)) {
            report.addresses = range.to_string();
        }
        let observed = &mut report.observed;
        self.describe_machines(goal, &mut report.addresses, observed);
        observed.public_ips = planner.wanted_public_ips(goal, &allocation);
        observed.used_by = owner::describe_users(allocation.foreign.iter().cloned());
        observed.awaits_addresses = allocation.awaits_addresses;

        let was_set_up = before
            .conditions
            .get(&Stage::Machines)
            .is_some_and(|condition| condition.reason != Reason::Provisioning);
        let balancer = self.balancer(goal);
        let addresses = self.addresses(goal, &allocation);
        let machines = self.machines(goal, &allocation, observed, &addresses, was_set_up);
        report.endpoint = balancer.as_ref().ok().copied();
        observed.conditions = [
            (Stage::AzureSynced, Condition::yes(Reason::Synced, "")),
            (Stage::Accepted, Condition::yes(Reason::Accepted, "")),
            (Stage::LoadBalancer, balancer.err().unwrap_or(Condition::yes(Reason::Configured, ""))),
            (Stage::Addresses, addresses),
            (Stage::Machines, machines),
        ]
        .into();
        report.is_gone = goal.admission == Admission::Keep
            && goal.prefix().is_none()
            && !planner.is_on_machines(goal)
            && !self.attempts.is_running_for(goal.id());
    }

    fn changes_for<'s>(&'s self, goal: &'s Goal) -> impl Iterator<Item = &'s Change> {
        self.changes.iter().filter(|change| change.placements.contains(goal.id()))
    }

    /// The first error among the placement's changes to these kinds of resource.
    fn failure(&self, goal: &Goal, among: impl Fn(Option<Kind>) -> bool) -> Option<Condition> {
        let mut targets =
            self.changes_for(goal).map(|change| &change.target).filter(|target| among(target.kind()));
        targets.find_map(|target| {
            let error = self.attempts.error(target)?;
            Some(Condition::no(
                error.reason(),
                format!("Cannot write {}: {error} It will be tried again.", short_name(target)),
            ))
        })
    }

    /// The frontend and the port, or why they do not work.
    fn balancer(&self, goal: &Goal) -> Result<(Ipv4Addr, u16), Condition> {
        let snapshot = self.planner.snapshot;
        let is_balancer = |kind| kind == Some(Kind::LoadBalancer);
        let child =
            |kind: &str, name: &str| json::named(items(&snapshot.balancer()?["properties"][kind]), name);
        let frontend = child("frontendIPConfigurations", self.planner.pool_id)
            .and_then(|frontend| json::address(&frontend["properties"]["privateIPAddress"]));
        let port = child("loadBalancingRules", goal.rule()).and_then(balancer::port_of);
        let is_pending = self.changes_for(goal).any(|change| is_balancer(change.target.kind()));
        // Another gateway's write, even a failed one, leaves a rule that was working as it is.
        let was_working = goal.placement.holds(Stage::LoadBalancer)
            && (goal.site.frontend, goal.site.port) == (frontend, port);
        let is_applied = match snapshot.balancer().map(json::state) {
            Some(State::Succeeded) => !is_pending,
            Some(State::Changing) => was_working && !is_pending,
            Some(State::Failed) => was_working,
            _ => false,
        };
        frontend.zip(port).filter(|_| is_applied).ok_or_else(|| {
            self.failure(goal, is_balancer).unwrap_or(Condition::no(
                Reason::Provisioning,
                "Waiting for Azure to update the load balancer.",
            ))
        })
    }

    fn addresses(&self, goal: &Goal, allocation: &Allocation) -> Condition {
        if let Some(failure) = self.failure(goal, |kind| matches!(kind, Some(Kind::Prefix | Kind::PublicIp)))
        {
            return failure;
        }
        let Some(prefix) = goal.prefix() else {
            return Condition::yes(Reason::Private, "");
        };
        let snapshot = self.planner.snapshot;
        let (Some(range), Some(capacity)) = (snapshot.range(&prefix.id), allocation.capacity) else {
            return Condition::no(Reason::Provisioning, "Waiting for Azure to allocate the prefix.");
        };
        let (machines, foreign) = (snapshot.pool.members.len(), allocation.foreign.len());
        if machines > capacity && foreign > 0 {
            let message = format!(
                "{foreign} of the {} addresses of {range} are held by {}. That leaves {capacity} for the pool's {machines} machines. Free some there, or use another prefix.",
                capacity + foreign,
                owner::some_of(&owner::describe_users(allocation.foreign.iter().cloned()))
            );
            Condition::no(Reason::PrefixShared, message)
        } else if machines > capacity {
            let message = format!(
                "The pool has {machines} machines, but the prefix {range} has {capacity} addresses for them. Shrink the pool, or use a larger prefix."
            );
            Condition::no(Reason::PrefixTooSmall, message)
        } else if let Some(wanted) =
            goal.asked_length().filter(|wanted| *wanted != range.prefix_len() && !prefix.named)
        {
            let message = format!(
                "The gateway keeps its prefix {range}, although its size is {wanted}. For other addresses, set the size to {} and then to {wanted} again.",
                range.prefix_len()
            );
            Condition::no(Reason::PrefixSizeIsFixed, message)
        } else {
            outbound::unreadable_table(snapshot)
                .or_else(|| outbound::narrower_routes(snapshot))
                .unwrap_or(Condition::yes(Reason::Allocated, ""))
        }
    }
}

fn short_name(id: &ResourceId) -> String {
    match id.kind() {
        Some(Kind::Instance) => format!("instance {} of {}", id.name(), id.root_name()),
        _ => id.name().to_owned(),
    }
}
