//! Prefixes, and the public IPs that are cut from them for NICs.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::{Action, Allocation, Change, Phase, Planner};
use crate::azure::json::{self, State, reference};
use crate::azure::view::{PublicIp, Resource};
use crate::azure::{Kind, ResourceId, Write};
use crate::provision::Tags;
use crate::provision::admission::Admission;
use crate::provision::goal::Goal;
use crate::provision::pool::Shape;

/// Fewer digits than this could be the user's own suffix. One hash in a million is shorter.
const SHORTEST_CERTAIN_HASH: usize = 12;

/// FNV-1a 64, unpadded.
fn hash(text: &str) -> String {
    format!("{:x}", egress_model::hash::fnv1a(text.bytes()))
}

/// kube-egress-gateway's name for the public IP that a NIC gets from a prefix.
pub fn public_ip_name(prefix: &ResourceId, nic_name: &str) -> String {
    format!("{}-{}", prefix.name(), hash(nic_name))
}

impl Planner<'_> {
    /// The public IP that a NIC gets from a prefix. It has kube-egress-gateway's name, unless a prefix of
    /// the same name in another group has taken that.
    pub fn public_ip_id(&self, prefix: &ResourceId, nic: &ResourceId) -> ResourceId {
        let id = |hashed: &str| {
            self.config.group.resource("Microsoft.Network/publicIPAddresses", &public_ip_name(prefix, hashed))
        };
        let (usual, other) =
            (id(nic.name()), id(&format!("{}{}", nic.name(), prefix.group_name().to_lowercase())));
        let is_anothers = |found: &Resource<PublicIp>| found.prefix.as_ref() != Some(prefix);
        let public_ips = &self.snapshot.public_ips;
        if public_ips.contains_key(&other) || public_ips.get(&usual).is_some_and(is_anothers) {
            other
        } else {
            usual
        }
    }

    /// That public IP, if it exists.
    pub(super) fn public_ip(&self, prefix: &ResourceId, nic: &ResourceId) -> Option<&Resource<PublicIp>> {
        self.snapshot.public_ips.get(&self.public_ip_id(prefix, nic))
    }

    pub fn wanted_public_ips(&self, goal: &Goal, allocation: &Allocation) -> BTreeSet<ResourceId> {
        let nic_configs = self.snapshot.pool.members.iter().map(|member| &member.nic_config);
        let nics = nic_configs.filter(|nic_config| {
            nic_config.shape == Shape::Nic && allocation.members.contains(&nic_config.id)
        });
        nics.filter_map(|nic| Some(self.public_ip_id(goal.prefix_id()?, &nic.id))).collect()
    }

    pub(super) fn address_changes(&self, goal: &Goal, allocation: &Allocation) -> Vec<Change> {
        let Some(prefix) = goal.prefix() else { return Vec::new() };
        let mut changes = Vec::new();

        let existing = self.snapshot.prefixes.get(&prefix.id);
        if let Some(owner) = goal.owner.as_ref().filter(|_| goal.admission != Admission::Release) {
            let pool = &self.snapshot.pool;
            let length = goal.asked_length().or(pool.prefix_length).unwrap_or(pool.fitting_prefix_length());
            let properties = json!({"prefixLength": length, "publicIPAddressVersion": "IPv4"});
            let tags = owner.tags(prefix.tagged.as_ref(), existing, &self.settings.tags);
            // Without zones it is zone-redundant, and kube-egress-gateway can write its addresses again.
            changes.extend(ensure(goal, prefix.id.clone(), existing, &tags, self.standard(&[], properties)));
        }
        if let Some(found) =
            existing.filter(|_| allocation.capacity.is_some() && goal.admission == Admission::Serve)
        {
            let properties = json!({
                "publicIPAllocationMethod": "Static", "publicIPAddressVersion": "IPv4", "publicIPPrefix": reference(&prefix.id),
            });
            for id in self.wanted_public_ips(goal, allocation) {
                let (existing, body) =
                    (self.snapshot.public_ips.get(&id), self.standard(&found.zones, properties.clone()));
                changes.extend(ensure(goal, id, existing, &self.settings.tags, body));
            }
        }
        for found in self.unwanted_public_ips(goal, allocation) {
            if !found.is_attached && self.snapshot.pool.unclear.is_empty() {
                let write = Write::delete(found.id.clone(), found.document.tree());
                changes.push(change(goal, Phase::Discard, write, found.state.is_unsettled()));
            }
        }
        changes
    }

    fn standard(&self, zones: &[String], properties: Value) -> Value {
        let mut body = json!({"location": self.config.location, "sku": {"name": "Standard", "tier": "Regional"}, "properties": properties});
        if !zones.is_empty() {
            json::set(&mut body, &["zones"], json!(zones));
        }
        body
    }

    /// Whether we made this public IP of the prefix, going by its name.
    pub(super) fn is_cut_by_us(&self, prefix: &ResourceId, id: &ResourceId) -> bool {
        let pool = &self.snapshot.pool;
        let is_hash = |suffix: &str| {
            ((SHORTEST_CERTAIN_HASH..=16).contains(&suffix.len())
                && suffix.bytes().all(|byte| byte.is_ascii_hexdigit()))
                || pool.nic_configs().chain(&pool.other_nics).any(|nic| hash(nic.id.name()) == suffix)
        };
        let start = format!("{}-", prefix.name().to_ascii_lowercase());
        id.kind() == Some(Kind::PublicIp)
            && id.is_within(&self.config.group)
            && id.name().to_ascii_lowercase().strip_prefix(&start).is_some_and(is_hash)
    }

    /// Ours of the placement's prefix, that neither it nor another placement wants, and no stranger has.
    pub(super) fn unwanted_public_ips(
        &self,
        goal: &Goal,
        allocation: &Allocation,
    ) -> Vec<&Resource<PublicIp>> {
        let Some(prefix) = goal.prefix_id().filter(|_| goal.admission != Admission::Keep) else {
            return Vec::new();
        };
        let mut wanted = self.wanted_public_ips(goal, allocation);
        wanted.extend(goal.siblings.iter().flat_map(|sibling| sibling.observed.public_ips.clone()));
        let is_unwanted = |found: &&Resource<PublicIp>| {
            found.prefix.as_ref() == Some(prefix)
                && self.is_cut_by_us(prefix, &found.id)
                && !wanted.contains(&found.id)
                && found
                    .holder
                    .as_ref()
                    .is_none_or(|holder| holder.name().eq_ignore_ascii_case(goal.ip_configuration()))
        };
        self.snapshot.public_ips.values().filter(is_unwanted).collect()
    }
}

/// Creates a prefix or public IP from `body`, or writes one again that has failed or lacks its tags.
fn ensure<V>(
    goal: &Goal,
    id: ResourceId,
    existing: Option<&Resource<V>>,
    tags: &Tags,
    mut body: Value,
) -> Option<Change> {
    match existing {
        None if goal.admission == Admission::Serve => {
            tags.put_on(&mut body);
            Some(change(goal, Phase::Prepare, Write::create(id, body), false))
        }
        Some(found) if found.state == State::Failed || !tags.are_on(found) => Some(change(
            goal,
            Phase::Prepare,
            tags.rewrite(id, found.document.tree()),
            found.state.is_unsettled(),
        )),
        _ => None,
    }
}

fn change(goal: &Goal, phase: Phase, write: Write, blocked: bool) -> Change {
    Change {
        target: write.id.clone(),
        phase,
        action: Action::Write(write),
        blocked,
        placements: [goal.id().clone()].into(),
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_hash_is_upstreams() {
        assert_eq!(super::hash("nic0"), "90cbebab4cce793");
    }
}
