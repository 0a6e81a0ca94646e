//! Every change that a pool needs and whose prerequisites exist. A pure function of one reading;
//! when to start each change is for [`super::attempts`] to say.

mod addresses;
mod allocation;
mod deferred;
mod fixed;
mod ip_configurations;
mod machines;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

pub use addresses::public_ip_name;
pub use allocation::Allocation;
pub use deferred::Deferred;
use egress_common::ids::PlacementId;
use egress_common::names;
pub use fixed::Standing;

use super::admission::Admission;
use super::balancer::{self, PoolSpec, PortScope};
use super::goal::Goal;
use super::placement::Role;
use super::pool::NicConfig;
use super::settings::after;
use super::snapshot::Snapshot;
use super::{Node, Settings, Tags, notes};
use crate::azure::view::Rule;
use crate::azure::{Config, ResourceId, Write};

#[derive(Clone, Debug, PartialEq)]
pub struct Change {
    pub target: ResourceId,
    pub phase: Phase,
    pub action: Action,
    /// An operation that is not ours is under way on the target.
    pub blocked: bool,
    /// The ids of the placements that it is for.
    pub placements: BTreeSet<PlacementId>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    Write(Write),
    Balance(PoolSpec),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    /// The load balancer, prefixes and public IPs: what machines will refer to.
    Prepare,
    /// A Uniform set's model, which cannot be written beside its instances.
    Model,
    Machine,
    /// Deleting what nothing refers to any more.
    Discard,
}

pub struct Planner<'a> {
    pub config: &'a Config,
    pub settings: &'a Settings,
    pub pool_id: &'a str,
    pub snapshot: &'a Snapshot,
    pub nodes: &'a [Node],
    pub goals: &'a [Goal],
    /// The port of every placement in any pool, by the name of its rule.
    pub ports: Arc<BTreeMap<String, u16>>,
    /// The resources whose last write Azure refused, each with a number that grows with every try.
    pub refusals: BTreeMap<ResourceId, usize>,
}

impl Planner<'_> {
    pub fn plan(&self) -> Vec<Change> {
        if self.active().next().is_none() {
            return Vec::new();
        }
        let allocations: Vec<_> = self.active().map(|goal| (goal, self.allocate(goal))).collect();
        let mut changes: Vec<_> = self.balancer_change().into_iter().collect();
        for (goal, allocation) in &allocations {
            changes.extend(self.address_changes(goal, allocation));
        }
        let is_yielding =
            |goal: &Goal| goal.placement.is_private() && goal.site.drains.iter().any(|drain| drain.done);
        let changed = allocations
            .into_iter()
            .filter(|(goal, _)| goal.admission != Admission::Keep || is_yielding(goal));
        changes.extend(self.machine_changes(&Vec::from_iter(changed)));
        changes
    }

    /// Whether the model or any machine has the placement's ipConfiguration, or may have.
    pub fn is_on_machines(&self, goal: &Goal) -> bool {
        let (name, pool) = (goal.ip_configuration(), &self.snapshot.pool);
        pool.nic_configs()
            .chain(&pool.other_nics)
            .chain(&pool.departing_nics)
            .any(|nic_config| nic_config.has(name))
            || pool.members.iter().any(|member| member.actual(name).is_some())
            || pool.departing
            || !pool.unclear.is_empty()
    }

    /// Whether the pool holds nothing of a placement that it is releasing.
    pub fn has_released<'c>(&self, goal: &Goal, mut changes: impl Iterator<Item = &'c Change>) -> bool {
        let last_out = !self.needs_backend_pool() && self.has_backend_members();
        !(self.is_on_machines(goal)
            || last_out
            || changes.any(|change| change.placements.contains(goal.id()))
            || self.snapshot.balancer().is_some_and(|found| found.state.is_unsettled())
            || !self.unwanted_public_ips(goal, &Allocation::default()).is_empty())
    }

    /// The placements that something may be written for.
    fn active(&self) -> impl Iterator<Item = &Goal> {
        self.goals.iter().filter(|goal| !matches!(goal.admission, Admission::Hold(_)))
    }

    fn serving(&self) -> impl Iterator<Item = &Goal> {
        self.goals.iter().filter(|goal| goal.admission == Admission::Serve)
    }

    fn releasing(&self) -> impl Iterator<Item = &Goal> {
        self.goals.iter().filter(|goal| goal.admission == Admission::Release)
    }

    /// A frontend is zone-redundant where the pool has zones.
    fn zones(&self) -> Vec<String> {
        let mut zones = self.snapshot.pool.zones.clone();
        if !zones.is_empty() {
            zones.extend(["1", "2", "3"].map(str::to_owned));
        }
        zones.into_iter().collect()
    }

    /// Also while any rule that is not leaving uses it, whoever that rule belongs to.
    fn needs_backend_pool(&self) -> bool {
        let is_leaving =
            |rule: &Rule| self.releasing().any(|goal| rule.name.eq_ignore_ascii_case(goal.rule()));
        self.serving().next().is_some()
            || self
                .snapshot
                .rules()
                .iter()
                .any(|rule| rule.uses(&self.snapshot.backend_pool) && !is_leaving(rule))
    }

    fn is_listed_as_backend(&self, nic_config: &NicConfig) -> bool {
        self.snapshot.backend_members().into_iter().flatten().any(|id| id.is_within(&nic_config.id))
    }

    fn has_backend_members(&self) -> bool {
        let (pool, backend) = (&self.snapshot.pool, &self.snapshot.backend_pool);
        // The load balancer's own list can lag, and what is left on it would be taken for a stranger's.
        let is_member = |nic_config: &NicConfig| {
            self.is_listed_as_backend(nic_config) || nic_config.backend_pools().any(|id| id == backend)
        };
        pool.departing
            || !pool.unclear.is_empty()
            || pool.nic_configs().chain(&pool.other_nics).any(is_member)
            || pool.members.iter().any(|member| member.is_in(backend))
    }

    fn pool_spec<'t>(&self, goals: impl Iterator<Item = &'t Goal> + Clone) -> PoolSpec {
        let rule = |goal: &Goal| balancer::Rule {
            name: goal.rule().to_owned(),
            probe_path: names::probe_path(&goal.site.names.probe),
            port: goal.site.port,
            avoided_ports: goal.other_ports.clone(),
        };
        let note = |Goal { placement, site, .. }: &Goal| {
            let is_due = !site.taken_over
                || (placement.role == Role::Retained
                    && self.settings.clock.now() >= after(placement.since, self.settings.undo_period));
            notes::note(placement, site, is_due)
        };
        PoolSpec {
            pool_id: self.pool_id.to_owned(),
            subnet: self.config.frontend_subnet(self.snapshot.pool.subnet().as_ref()),
            zones: self.zones(),
            tags: self.settings.tags.clone(),
            probe_port: self.settings.probe_port,
            rules: goals.clone().filter(|goal| goal.admission == Admission::Serve).map(rule).collect(),
            notes: goals
                .clone()
                .filter(|goal| matches!(goal.admission, Admission::Serve | Admission::Keep))
                .map(note)
                .collect(),
            // Its note goes with its rule, and is all that would lead back to what is still on a machine.
            unwanted_rules: goals
                .filter(|goal| goal.admission == Admission::Release && !self.is_on_machines(goal))
                .map(|goal| goal.rule().to_owned())
                .collect(),
            known_ports: Arc::clone(&self.ports),
            has_members: self.needs_backend_pool() || self.has_backend_members(),
        }
    }

    fn balancer_change(&self) -> Option<Change> {
        // The last rules go with the backend pool, in one write, once the machines have left it.
        if !self.needs_backend_pool() && self.has_backend_members() {
            return None;
        }
        let existing = self.snapshot.balancer();
        let is_needed = |pool_spec: &PoolSpec| {
            balancer::plan(
                self.config,
                existing.map(|found| found.document.tree()),
                &[pool_spec],
                PortScope::Frontend,
            )
            .is_some()
        };
        let pool_spec = Some(self.pool_spec(self.goals.iter())).filter(is_needed)?;
        // A gateway works without tags and notes, so it does not wait for them.
        let untagged = |goal| PoolSpec {
            tags: Tags::default(),
            notes: Vec::new(),
            ..self.pool_spec(std::iter::once(goal))
        };
        let affected = self.active().filter(|goal| is_needed(&untagged(*goal)));
        Some(Change {
            target: self.config.balancer.clone(),
            phase: Phase::Prepare,
            action: Action::Balance(pool_spec),
            blocked: existing.is_some_and(|found| found.state.is_unsettled()),
            placements: affected.map(|goal| goal.id().clone()).collect(),
        })
    }
}
