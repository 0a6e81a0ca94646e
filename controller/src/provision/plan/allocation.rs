//! Which machines get one of a placement's addresses.

use std::collections::BTreeSet;

use super::Planner;
use crate::azure::ResourceId;
use crate::azure::json::{self, State, items};
use crate::provision::admission::Fate;
use crate::provision::placement::Role;
use crate::provision::pool::{Member, Shape};
use crate::provision::tenant::Tenant;

/// The members that should carry a placement's traffic.
#[derive(Clone, Debug, Default)]
pub struct Allocation {
    pub members: BTreeSet<ResourceId>,
    /// How many addresses of the prefix are not `foreign`. `None` until that is known.
    pub capacity: Option<usize>,
    /// The prefix's addresses that no placement of ours has.
    pub foreign: Vec<ResourceId>,
    /// A running machine gets none only because another placement has the prefix too.
    pub awaits_addresses: bool,
}

impl Planner<'_> {
    /// Where the prefix is too small, running machines come first, and then those that have an address.
    pub fn allocate(&self, tenant: &Tenant) -> Allocation {
        let all = self.world.pool.members.iter().filter(|_| matches!(tenant.fate, Fate::Serve | Fate::Keep));
        let mut members = Vec::from_iter(all.clone().filter(|member| is_eligible(tenant, member)));
        let mut allocation = Allocation::default();
        if let Some(prefix) = tenant.prefix_id()
            && let (Some(range), Some(found)) = (self.world.range(prefix), self.world.prefixes.get(prefix))
        {
            let name = tenant.ip_configuration();
            let is_own = |id: &ResourceId| {
                members.iter().map(|member| &member.carrier).any(|carrier| {
                    let configuration = carrier
                        .id
                        .child("networkInterfaces", carrier.nic_name())
                        .child("ipConfigurations", name);
                    id.is_within(&configuration) || *id == self.public_ip_id(prefix, &carrier.id)
                })
            };
            let pools =
                tenant.siblings.iter().filter_map(|sibling| sibling.pool()).chain([&tenant.site.pool]);
            let sets = Vec::from_iter(pools.filter_map(|pool| pool.scale_set_id.parse::<ResourceId>().ok()));
            let is_ours =
                |id: &ResourceId| sets.iter().any(|set| id.is_within(set)) || self.is_cut_by_us(prefix, id);
            let used = items(&found["properties"]["publicIPAddresses"]).iter().filter_map(json::id_of);
            let (ours, foreign): (Vec<_>, Vec<_>) = used.filter(|id| !is_own(id)).partition(is_ours);

            // A prefix may not list the addresses of scale sets, and a vacated one is the successor's.
            let held = tenant.siblings.iter().map(|sibling| sibling.observed.holders.len()).sum();
            let vacated = tenant.site.drains.iter().filter(|drain| drain.done).count();
            let capacity = (1usize << (32 - range.prefix_len())).saturating_sub(foreign.len());
            let is_addressed = |member: &Member| {
                self.world.public_ip(member, name).is_some_and(|address| range.contains(&address))
                    || self.public_ip(prefix, &member.carrier.id).is_some_and(|found| {
                        json::state(found) != State::Failed || found["properties"]["ipAddress"].is_string()
                    })
            };
            members.sort_by_key(|member| {
                (
                    !member.is_running(),
                    !is_addressed(member),
                    member.is_cordoned(self.nodes),
                    !member.carrier.has(name),
                )
            });
            // No count of others' addresses can be a reason to give up one that it has.
            let addressed = members.iter().filter(|member| is_addressed(member)).count();
            members.truncate(addressed.max(capacity.saturating_sub(ours.len().max(held).max(vacated))));

            let running = all.filter(|member| member.is_running()).count().min(capacity);
            allocation.awaits_addresses = !tenant.siblings.is_empty() && members.len() < running;
            (allocation.capacity, allocation.foreign) = (Some(capacity), foreign);
        }
        Allocation { members: members.iter().map(|member| member.carrier.id.clone()).collect(), ..allocation }
    }
}

fn is_eligible(tenant: &Tenant, member: &Member) -> bool {
    let primary_ip = member.primary_ip().map(|address| address.to_string()).unwrap_or_default();
    // A NIC's public IP has one name, whichever placement it is for.
    let mut siblings = tenant.siblings.iter().filter_map(|sibling| sibling.site.as_ref());
    let is_taken = member.carrier.shape == Shape::Nic
        && siblings.any(|site| member.carrier.has(&site.names.ip_configuration));
    let may_grow = tenant.placement.role != Role::Previous && !is_taken;
    !tenant.placement.has_vacated(&primary_ip) && (may_grow || member.carrier.has(tenant.ip_configuration()))
}
