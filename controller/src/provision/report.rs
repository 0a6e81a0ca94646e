//! From one reading of Azure to what a placement should say.

mod machines;

use std::net::Ipv4Addr;

use egress_common::api::Reason;
use egress_common::conditions::Verdict;
use k8s_openapi::jiff::Timestamp;

use super::admission::{self, Fate};
use super::attempts::Attempts;
use super::owner::{self, Owner};
use super::placement::{Observed, Placement, Role};
use super::plan::{Allocation, Change, Planner};
use super::pool::Shape;
use super::tenant::Tenant;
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
    pub fn apply(self, tenant: &Tenant, placement: &mut Placement, now: Timestamp) {
        let then = &tenant.placement;
        if (placement.pool(), placement.prefix_id(), placement.is_leaving())
            != (then.pool(), then.prefix_id(), then.is_leaving())
        {
            return;
        }
        let generation = tenant.generation.filter(|_| placement.gateway_uid == then.gateway_uid);
        placement.observed =
            Observed { generation: generation.or(placement.observed.generation), ..self.observed };
        placement.addresses = self.addresses;
        if let Some(prefix) = placement.prefix.as_mut().filter(|_| self.is_tagged) {
            prefix.tagged.clone_from(&tenant.owner);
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
    pub fn report(&self, tenant: &Tenant) -> Report {
        let (planner, world) = (self.planner, self.planner.world);
        let has_nics =
            world.pool.carriers().any(|carrier| matches!(carrier.shape, Shape::Nic | Shape::FlexibleModel));
        let prefix = tenant.prefix_id().and_then(|id| world.prefixes.get(id));
        let mut report = Report {
            observed: tenant.placement.observed.clone(),
            addresses: tenant.placement.addresses.clone(),
            endpoint: None,
            home: (
                planner.config.balancer.clone(),
                has_nics.then(|| planner.config.group.group_name().to_owned()),
            ),
            is_tagged: tenant.owner.is_some() && prefix.and_then(Owner::tagged_on) == tenant.owner,
            has_left: false,
            is_gone: false,
        };
        let verdicts = &mut report.observed.verdicts;
        verdicts.insert(Stage::AzureSynced, Verdict::yes(Reason::Synced, ""));
        match &tenant.fate {
            Fate::Serve | Fate::Keep => self.serving(tenant, &mut report),
            Fate::Release => {
                let waiting = Verdict::no(
                    Reason::Deleting,
                    "Waiting for Azure to take the addresses off the machines.",
                );
                *verdicts = [(Stage::Accepted, self.failure(tenant, |_| true).unwrap_or(waiting))].into();
                self.describe_machines(tenant, &mut report.addresses.clone(), &mut report.observed);
                (report.observed.profiles, report.observed.public_ips) = Default::default();
                report.has_left = self.has_left(tenant);
            }
            Fate::Hold(why) => {
                verdicts.insert(Stage::Accepted, why.clone());
                if tenant.site.admitted {
                    if !admission::has_rule(world, &tenant.site) {
                        let message =
                            "The gateway has no load balancer rule, and gets none until it is accepted.";
                        verdicts.insert(Stage::LoadBalancer, Verdict::no(Reason::RuleMissing, message));
                    }
                    self.describe_machines(tenant, &mut report.addresses, &mut report.observed);
                }
            }
        }
        report
    }

    fn has_left(&self, tenant: &Tenant) -> bool {
        // A scale set can stay Failed for reasons of its own. Then what it shows has to be enough.
        let is_awaited = |change: &&Change| {
            !(matches!(change.target.kind(), Some(Kind::ScaleSet | Kind::Instance))
                && self.attempts.keeps_failing(&change.target))
        };
        self.planner.has_released(tenant, self.changes.iter().filter(is_awaited))
            && !self.attempts.is_running_for(tenant.id())
    }

    fn serving(&self, tenant: &Tenant, report: &mut Report) {
        let (planner, before) = (self.planner, &tenant.placement.observed);
        let allocation = planner.allocate(tenant);
        if let Some(range) = tenant.prefix_id().and_then(|prefix| planner.world.range(prefix)) {
            report.addresses = range.to_string();
        }
        let observed = &mut report.observed;
        self.describe_machines(tenant, &mut report.addresses, observed);
        observed.public_ips = planner.wanted_public_ips(tenant, &allocation);
        observed.used_by = owner::describe_users(allocation.foreign.iter().cloned());
        observed.awaits_addresses = allocation.awaits_addresses;

        let was_set_up = before
            .verdicts
            .get(&Stage::Machines)
            .is_some_and(|verdict| verdict.reason != Reason::Provisioning);
        let balancer = self.balancer(tenant);
        let addresses = self.addresses(tenant, &allocation);
        let machines = self.machines(tenant, &allocation, observed, &addresses, was_set_up);
        report.endpoint = balancer.as_ref().ok().copied();
        observed.verdicts = [
            (Stage::AzureSynced, Verdict::yes(Reason::Synced, "")),
            (Stage::Accepted, Verdict::yes(Reason::Accepted, "")),
            (Stage::LoadBalancer, balancer.err().unwrap_or(Verdict::yes(Reason::Configured, ""))),
            (Stage::Addresses, addresses),
            (Stage::Machines, machines),
        ]
        .into();
        report.is_gone = tenant.fate == Fate::Keep
            && tenant.prefix().is_none()
            && !planner.is_on_machines(tenant)
            && !self.attempts.is_running_for(tenant.id());
    }

    fn changes_for<'s>(&'s self, tenant: &'s Tenant) -> impl Iterator<Item = &'s Change> {
        self.changes.iter().filter(|change| change.placements.contains(tenant.id()))
    }

    /// The first error among the placement's changes to these kinds of resource.
    fn failure(&self, tenant: &Tenant, among: impl Fn(Option<Kind>) -> bool) -> Option<Verdict> {
        let mut targets =
            self.changes_for(tenant).map(|change| &change.target).filter(|target| among(target.kind()));
        targets.find_map(|target| {
            let error = self.attempts.error(target)?;
            Some(Verdict::no(
                error.reason(),
                format!("Cannot write {}: {error} It will be tried again.", short_name(target)),
            ))
        })
    }

    /// The frontend and the port, or why they do not work.
    fn balancer(&self, tenant: &Tenant) -> Result<(Ipv4Addr, u16), Verdict> {
        let world = self.planner.world;
        let is_balancer = |kind| kind == Some(Kind::LoadBalancer);
        let child = |kind: &str, name: &str| json::named(items(&world.balancer()?["properties"][kind]), name);
        let frontend = child("frontendIPConfigurations", self.planner.pool_id)
            .and_then(|frontend| json::address(&frontend["properties"]["privateIPAddress"]));
        let port = child("loadBalancingRules", tenant.rule()).and_then(balancer::port_of);
        let is_pending = self.changes_for(tenant).any(|change| is_balancer(change.target.kind()));
        // Another gateway's write, even a failed one, leaves a rule that was working as it is.
        let was_working = tenant.placement.holds(Stage::LoadBalancer)
            && (tenant.site.frontend, tenant.site.port) == (frontend, port);
        let is_applied = match world.balancer().map(json::state) {
            Some(State::Succeeded) => !is_pending,
            Some(State::Changing) => was_working && !is_pending,
            Some(State::Failed) => was_working,
            _ => false,
        };
        frontend.zip(port).filter(|_| is_applied).ok_or_else(|| {
            self.failure(tenant, is_balancer).unwrap_or(Verdict::no(
                Reason::Provisioning,
                "Waiting for Azure to update the load balancer.",
            ))
        })
    }

    fn addresses(&self, tenant: &Tenant, allocation: &Allocation) -> Verdict {
        if let Some(failure) =
            self.failure(tenant, |kind| matches!(kind, Some(Kind::Prefix | Kind::PublicIp)))
        {
            return failure;
        }
        let Some(prefix) = tenant.prefix() else {
            return Verdict::yes(Reason::Private, "");
        };
        let world = self.planner.world;
        let (Some(range), Some(capacity)) = (world.range(&prefix.id), allocation.capacity) else {
            return Verdict::no(Reason::Provisioning, "Waiting for Azure to allocate the prefix.");
        };
        let (machines, foreign) = (world.pool.members.len(), allocation.foreign.len());
        if machines > capacity && foreign > 0 {
            let message = format!(
                "{foreign} of the {} addresses of {range} are held by {}. That leaves {capacity} for the pool's {machines} machines. Free some there, or use another prefix.",
                capacity + foreign,
                owner::some_of(&owner::describe_users(allocation.foreign.iter().cloned()))
            );
            Verdict::no(Reason::PrefixShared, message)
        } else if machines > capacity {
            let message = format!(
                "The pool has {machines} machines, but the prefix {range} has {capacity} addresses for them. Shrink the pool, or use a larger prefix."
            );
            Verdict::no(Reason::PrefixTooSmall, message)
        } else if let Some(wanted) =
            tenant.asked_length().filter(|wanted| *wanted != range.prefix_len() && !prefix.named)
        {
            let message = format!(
                "The gateway keeps its prefix {range}, although its size is {wanted}. For other addresses, set the size to {} and then to {wanted} again.",
                range.prefix_len()
            );
            Verdict::no(Reason::PrefixSizeIsFixed, message)
        } else {
            outbound::unreadable_table(world)
                .or_else(|| outbound::narrower_routes(world))
                .unwrap_or(Verdict::yes(Reason::Allocated, ""))
        }
    }
}

fn short_name(id: &ResourceId) -> String {
    match id.kind() {
        Some(Kind::Instance) => format!("instance {} of {}", id.name(), id.root_name()),
        _ => id.name().to_owned(),
    }
}
