//! Every change that a pool needs and whose prerequisites exist. A pure function of one reading;
//! when to start each change is for [`super::attempts`] to say.

mod addresses;
mod allocation;
mod machines;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

pub use addresses::public_ip_name;
pub use allocation::Allocation;
use egress_common::names;

use super::admission::Fate;
use super::balancer::{self, PortScope, Share};
use super::placement::Role;
use super::pool::Carrier;
use super::settings::after;
use super::tenant::Tenant;
use super::world::World;
use super::{Node, Settings, Tags, recovery};
use crate::azure::json::{self, State, items};
use crate::azure::{Config, ResourceId, Write};

#[derive(Clone, Debug, PartialEq)]
pub struct Change {
    pub target: ResourceId,
    pub phase: Phase,
    pub action: Action,
    /// An operation that is not ours is under way on the target.
    pub blocked: bool,
    /// The ids of the placements that it is for.
    pub placements: BTreeSet<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    Write(Write),
    Balance(Share),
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
    pub world: &'a World,
    pub nodes: &'a [Node],
    pub tenants: &'a [Tenant],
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
        let allocations: Vec<_> = self.active().map(|tenant| (tenant, self.allocate(tenant))).collect();
        let mut changes: Vec<_> = self.balancer_change().into_iter().collect();
        for (tenant, allocation) in &allocations {
            changes.extend(self.address_changes(tenant, allocation));
        }
        let changed = allocations.into_iter().filter(|(tenant, _)| tenant.fate != Fate::Keep);
        changes.extend(self.machine_changes(&Vec::from_iter(changed)));
        changes
    }

    /// Whether the model or any machine has the placement's ipConfiguration, or may have.
    pub fn is_on_machines(&self, tenant: &Tenant) -> bool {
        let (name, pool) = (tenant.ip_configuration(), &self.world.pool);
        pool.carriers().chain(&pool.other_nics).chain(&pool.departing_nics).any(|carrier| carrier.has(name))
            || pool.members.iter().any(|member| member.actual(name).is_some())
            || pool.departing
            || !pool.unclear.is_empty()
    }

    /// Whether the pool holds nothing of a placement that it is releasing.
    pub fn has_released<'c>(&self, tenant: &Tenant, mut changes: impl Iterator<Item = &'c Change>) -> bool {
        let last_out = !self.needs_backend_pool() && self.has_backend_members();
        !(self.is_on_machines(tenant)
            || last_out
            || changes.any(|change| change.placements.contains(tenant.id()))
            || self.world.balancer().is_some_and(|found| is_unsettled(json::state(found)))
            || !self.unwanted_public_ips(tenant, &Allocation::default()).is_empty())
    }

    /// The placements that something may be written for.
    fn active(&self) -> impl Iterator<Item = &Tenant> {
        self.tenants.iter().filter(|tenant| !matches!(tenant.fate, Fate::Hold(_)))
    }

    fn serving(&self) -> impl Iterator<Item = &Tenant> {
        self.tenants.iter().filter(|tenant| tenant.fate == Fate::Serve)
    }

    fn releasing(&self) -> impl Iterator<Item = &Tenant> {
        self.tenants.iter().filter(|tenant| tenant.fate == Fate::Release)
    }

    /// A frontend is zone-redundant where the pool has zones.
    fn zones(&self) -> Vec<String> {
        let mut zones = self.world.pool.zones.clone();
        if !zones.is_empty() {
            zones.extend(["1", "2", "3"].map(str::to_owned));
        }
        zones.into_iter().collect()
    }

    fn balancer_children(&self, kind: &str) -> &[serde_json::Value] {
        self.world.balancer().map_or(&[], |found| items(&found["properties"][kind]))
    }

    /// Also while any rule that is not leaving uses it, whoever that rule belongs to.
    fn needs_backend_pool(&self) -> bool {
        let is_leaving = |rule: &serde_json::Value| {
            self.releasing().any(|tenant| json::says(&rule["name"], tenant.rule()))
        };
        let mut rules = self.balancer_children("loadBalancingRules").iter();
        self.serving().next().is_some()
            || rules.any(|rule| balancer::rule_uses(rule, &self.world.backend_pool) && !is_leaving(rule))
    }

    fn is_listed_as_backend(&self, carrier: &Carrier) -> bool {
        let backend = json::named(self.balancer_children("backendAddressPools"), self.pool_id);
        let listed =
            backend.into_iter().flat_map(|found| items(&found["properties"]["backendIPConfigurations"]));
        listed.filter_map(json::id_of).any(|id| id.is_within(&carrier.id))
    }

    fn has_backend_members(&self) -> bool {
        let (pool, backend) = (&self.world.pool, &self.world.backend_pool);
        pool.departing
            || !pool.unclear.is_empty()
            // The load balancer's own list can lag, and what is left on it would be taken for a stranger's.
 || pool.carriers().chain(&pool.other_nics).any(|carrier| self.is_listed_as_backend(carrier))
            || pool
                .carriers()
                .chain(&pool.other_nics)
                .any(|carrier| carrier.backend_pools().any(|id| id == *backend))
            || pool.members.iter().any(|member| member.is_in(backend))
    }

    fn share<'t>(&self, tenants: impl Iterator<Item = &'t Tenant> + Clone) -> Share {
        let rule = |tenant: &Tenant| balancer::Rule {
            name: tenant.rule().to_owned(),
            probe_path: names::probe_path(&tenant.site.names.probe),
            port: tenant.site.port,
            avoided_ports: tenant.other_ports.clone(),
        };
        let note = |Tenant { placement, site, .. }: &Tenant| {
            let is_due = !site.taken_over
                || (placement.role == Role::Retained
                    && self.settings.clock.now() >= after(placement.since, self.settings.undo_period));
            recovery::note(placement, site, is_due)
        };
        Share {
            pool_id: self.pool_id.to_owned(),
            subnet: self.config.frontend_subnet(self.world.pool.subnet().as_ref()),
            zones: self.zones(),
            tags: self.settings.tags.clone(),
            probe_port: self.settings.probe_port,
            rules: tenants.clone().filter(|tenant| tenant.fate == Fate::Serve).map(rule).collect(),
            notes: tenants
                .clone()
                .filter(|tenant| matches!(tenant.fate, Fate::Serve | Fate::Keep))
                .map(note)
                .collect(),
            // Its note goes with its rule, and is all that would lead back to what is still on a machine.
            unwanted_rules: tenants
                .filter(|tenant| tenant.fate == Fate::Release && !self.is_on_machines(tenant))
                .map(|tenant| tenant.rule().to_owned())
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
        let existing = self.world.balancer();
        let is_needed =
            |share: &Share| balancer::plan(self.config, existing, &[share], PortScope::Frontend).is_some();
        let share = Some(self.share(self.tenants.iter())).filter(is_needed)?;
        // A gateway works without tags and notes, so it does not wait for them.
        let untagged = |tenant| Share {
            tags: Tags::default(),
            notes: Vec::new(),
            ..self.share(std::iter::once(tenant))
        };
        let affected = self.active().filter(|tenant| is_needed(&untagged(*tenant)));
        Some(Change {
            target: self.config.balancer.clone(),
            phase: Phase::Prepare,
            action: Action::Balance(share),
            blocked: existing.is_some_and(|found| is_unsettled(json::state(found))),
            placements: affected.map(|tenant| tenant.id().clone()).collect(),
        })
    }
}

fn is_unsettled(state: State) -> bool {
    matches!(state, State::Changing | State::Deleting)
}
