//! The ipConfigurations and backend membership of a pool's model and machines.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::{Action, Allocation, Change, Phase, Planner, is_unsettled};
use crate::azure::ResourceId;
use crate::azure::json::{self, State, items, reference, says};
use crate::provision::admission::{Fate, has_rule};
use crate::provision::pool::{Carrier, Member, Shape};
use crate::provision::tenant::Tenant;

const BACKEND_POOLS: &str = "loadBalancerBackendAddressPools";

/// What should become of one placement's ipConfiguration on one carrier.
#[derive(Debug, PartialEq)]
enum Desire {
    /// Its source is not ready.
    Untouched,
    Absent,
    Private,
    /// From this prefix in a Uniform set; this public IP on a NIC.
    Public(ResourceId),
}

enum Place<'a> {
    Model,
    Member(&'a Member),
    Outside,
}

impl Planner<'_> {
    /// At most one write for each carrier, whatever the number of placements.
    pub(super) fn machine_changes(&self, allocations: &[(&Tenant, Allocation)]) -> Vec<Change> {
        let pool = &self.world.pool;
        let model = pool.model.iter().map(|carrier| (carrier, Place::Model));
        let members = pool.members.iter().map(|member| (&member.carrier, Place::Member(member)));
        let others = pool.other_nics.iter().map(|carrier| (carrier, Place::Outside));
        let all = model.chain(members).chain(others);
        all.filter_map(|(carrier, place)| self.carrier_change(carrier, &place, allocations)).collect()
    }

    fn carrier_change(
        &self,
        carrier: &Carrier,
        place: &Place,
        allocations: &[(&Tenant, Allocation)],
    ) -> Option<Change> {
        let (mut list, placements) = self.edit(carrier, place, allocations);
        if placements.is_empty() {
            return None;
        }
        // Azure does not say whose part of a shared write it refused, so the placements take turns.
        if let Some(turn) = self.refusals.get(&carrier.id) {
            let waiting: Vec<_> =
                allocations.iter().filter(|(tenant, _)| placements.contains(tenant.id())).collect();
            let chosen = waiting.get(turn % waiting.len())?.0.id();
            // With automatic upgrades, the instances lose whatever the model is written without.
            let is_at_stake = |tenant: &Tenant| {
                carrier.shape == Shape::UniformModel && !tenant.placement.observed.profiles.is_empty()
            };
            let written =
                waiting.into_iter().filter(|(tenant, _)| tenant.id() == chosen || is_at_stake(tenant));
            (list, _) = self.edit(carrier, place, &Vec::from_iter(written.cloned()));
        }
        // Azure refuses a second ipConfiguration unless the first is marked.
        if list.len() > 1
            && let Some(primary) = list.iter_mut().find(|entry| entry["name"] == carrier.primary()["name"])
        {
            json::set(primary, &["properties", "primary"], json!(true));
        }
        // Writing an instance now could cancel the operation on its scale set.
        let set_is_changing = self.world.pool.model.as_ref().is_some_and(|model| is_unsettled(model.state));
        Some(Change {
            target: carrier.id.clone(),
            phase: if carrier.shape == Shape::UniformModel { Phase::Model } else { Phase::Machine },
            action: Action::Write(carrier.rewrite(list)),
            blocked: is_unsettled(carrier.state) || (carrier.shape == Shape::Instance && set_is_changing),
            placements,
        })
    }

    /// The carrier's new ipConfigurations, and the placements that need them written.
    fn edit(
        &self,
        carrier: &Carrier,
        place: &Place,
        allocations: &[(&Tenant, Allocation)],
    ) -> (Vec<Value>, BTreeSet<String>) {
        let mut list = carrier.ip_configurations().to_vec();
        let mut placements = BTreeSet::new();
        if let Some(wanted) = self.membership(place) {
            let is_in = match place {
                Place::Member(member) => member.is_in(&self.world.backend_pool),
                Place::Outside => self.is_listed_as_backend(carrier),
                Place::Model => wanted,
            };
            let lags = carrier.state == State::Failed && is_in != wanted;
            if set_membership(&mut list, carrier, &self.world.backend_pool, wanted) || lags {
                placements.extend(allocations.iter().map(|(tenant, _)| tenant.id().clone()));
            }
        }
        for (tenant, allocation) in allocations {
            let (name, desire) = (tenant.ip_configuration(), self.desire(tenant, allocation, carrier, place));
            // Nothing shows whether a failed write let go of a prefix, and it cannot be deleted until one has.
            let may_hold_prefix = carrier.state == State::Failed
                && matches!(carrier.shape, Shape::UniformModel | Shape::Instance)
                && tenant.fate == Fate::Release
                && tenant.prefix().is_some();
            if fulfil(&mut list, carrier, name, &desire)
                || may_hold_prefix
                || self.failed_half_way(carrier, place, name, &desire)
            {
                placements.insert(tenant.id().clone());
            }
        }
        (list, placements)
    }

    /// Whether the carrier should be in the backend pool. `None` leaves it as it is.
    fn membership(&self, place: &Place) -> Option<bool> {
        let backend = json::named(self.balancer_children("backendAddressPools"), self.pool_id);
        match place {
            Place::Outside => Some(false).filter(|_| !self.pool_id.is_empty()),
            _ if !self.needs_backend_pool() => Some(false),
            _ if self.serving().next().is_none() => None,
            // AKS takes a cordoned node out before a reimage. Until then its connections are draining.
            Place::Member(member) if member.is_cordoned(self.nodes) => None,
            _ => backend.map(|_| true),
        }
    }

    fn desire(&self, tenant: &Tenant, allocation: &Allocation, carrier: &Carrier, place: &Place) -> Desire {
        let included = match place {
            // A Flexible set would name its VMs' public IPs itself, and fail to create a VM when the prefix is full.
            Place::Model => carrier.shape == Shape::UniformModel && tenant.fate == Fate::Serve,
            Place::Member(_) => allocation.members.contains(&carrier.id),
            Place::Outside => false,
        };
        // Without tags on a prefix, only the note that comes with the rule says whose an address is.
        let is_unrecorded = !tenant.placement.is_managed()
            && tenant.placement.observed.holders.is_empty()
            && !has_rule(self.world, &tenant.site);
        match tenant.prefix_id() {
            _ if !included => Desire::Absent,
            _ if is_unrecorded => Desire::Untouched,
            None => Desire::Private,
            Some(_) if allocation.capacity.is_none() => Desire::Untouched,
            Some(prefix) if carrier.shape != Shape::Nic => Desire::Public(prefix.clone()),
            Some(prefix) => match self.public_ip(prefix, &carrier.id) {
                Some(found) if json::state(found) == State::Succeeded => {
                    Desire::Public(self.public_ip_id(prefix, &carrier.id))
                }
                _ => Desire::Untouched,
            },
        }
    }

    /// A failed write can keep the new configuration without having applied it.
    fn failed_half_way(&self, carrier: &Carrier, place: &Place, name: &str, desire: &Desire) -> bool {
        let Place::Member(member) = place else {
            // Only the public IP shows that a NIC outside the pool is still holding it.
            let id = carrier.id.child("ipConfigurations", name);
            let mut public_ips = self.world.public_ips.values();
            return carrier.state == State::Failed
                && public_ips.any(|found| json::refers_to(&found["properties"]["ipConfiguration"], &id));
        };
        let actual = member.actual(name);
        carrier.state == State::Failed
            && match desire {
                Desire::Untouched => false,
                _ if carrier.shape == Shape::Nic => true,
                Desire::Absent => actual.is_some(),
                Desire::Private => actual.is_none_or(|found| found["publicIPAddress"].is_object()),
                Desire::Public(prefix) => {
                    let range = self.world.range(prefix);
                    !self
                        .world
                        .public_ip(member, name)
                        .is_some_and(|address| range.is_some_and(|range| range.contains(&address)))
                }
            }
    }
}

/// Says whether that changed the list.
fn set_membership(list: &mut [Value], carrier: &Carrier, backend: &ResourceId, wanted: bool) -> bool {
    let Some(primary) = list.iter_mut().find(|entry| *entry == carrier.primary()) else {
        return false;
    };
    let mut pools = items(&primary["properties"][BACKEND_POOLS]).to_vec();
    if pools.iter().any(|pool| json::refers_to(pool, backend)) == wanted {
        return false;
    }
    pools.retain(|pool| !json::refers_to(pool, backend));
    pools.extend(wanted.then(|| reference(backend)));
    json::set(primary, &["properties", BACKEND_POOLS], pools.into());
    true
}

/// Says whether that changed the list.
fn fulfil(list: &mut Vec<Value>, carrier: &Carrier, name: &str, desire: &Desire) -> bool {
    let position = list.iter().position(|entry| says(&entry["name"], name));
    let source = match (desire, position) {
        (Desire::Untouched, _) | (Desire::Absent, None) => return false,
        (Desire::Absent, Some(position)) => {
            list.remove(position);
            return true;
        }
        (Desire::Private, _) => None,
        (Desire::Public(source), _) => Some(source),
    };
    let Some((position, entry)) = position.and_then(|position| Some((position, list.get_mut(position)?)))
    else {
        list.push(ip_configuration(carrier, name, source));
        return true;
    };
    let properties = &entry["properties"];
    let current = match carrier.shape {
        Shape::Nic => json::id_of(&properties["publicIPAddress"]),
        _ => json::id_of(&properties["publicIPAddressConfiguration"]["properties"]["publicIPPrefix"]),
    };
    // A public IP configuration that has lost its prefix gives addresses from anywhere.
    let is_loose = current.is_none() && properties["publicIPAddressConfiguration"].is_object();
    if current.as_ref() == source && !is_loose {
        return false;
    }
    if carrier.shape == Shape::Nic {
        json::set(entry, &["properties", "publicIPAddress"], source.map(reference).into());
    } else {
        // Whether a scale set lets one write change the source is unknown, so the next adds it again.
        list.remove(position);
    }
    true
}

fn ip_configuration(carrier: &Carrier, name: &str, source: Option<&ResourceId>) -> Value {
    let subnet = carrier.subnet().as_ref().map(reference);
    let mut entry = json!({"name": name, "properties": {"primary": false, "privateIPAddressVersion": "IPv4", "subnet": subnet}});
    let mut set = |key, value| json::set(&mut entry, &["properties", key], value);
    // Azure wants the same groups on all of a NIC's ipConfigurations.
    if let Some(groups) = carrier.primary()["properties"].get("applicationSecurityGroups") {
        set("applicationSecurityGroups", groups.clone());
    }
    if carrier.shape == Shape::Nic {
        set("privateIPAllocationMethod", json!("Dynamic"));
    }
    match source {
        Some(public_ip) if carrier.shape == Shape::Nic => set("publicIPAddress", reference(public_ip)),
        Some(prefix) => set(
            "publicIPAddressConfiguration",
            json!({"name": name, "properties": {"publicIPPrefix": reference(prefix)}}),
        ),
        None => {}
    }
    entry
}
