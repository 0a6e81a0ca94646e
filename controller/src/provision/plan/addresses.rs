//! Prefixes, and the public IPs that are cut from them for NICs.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::{Action, Allocation, Change, Phase, Planner, is_unsettled};
use crate::azure::json::{self, State, items, reference};
use crate::azure::{Kind, ResourceId, Write};
use crate::provision::Tags;
use crate::provision::admission::Admission;
use crate::provision::goal::Goal;
use crate::provision::pool::Shape;

/// Fewer digits than this could be the user's own suffix. One hash in a million is shorter.
const SHORTEST_CERTAIN_HASH: usize = 12;

/// FNV-1a 64, unpadded.
fn hash(text: &str) -> String {
    let step = |hash: u64, byte: u8| (hash ^ u64::from(byte)).wrapping_mul(0x0100_0000_01b3);
    format!("{:x}", text.bytes().fold(0xcbf2_9ce4_8422_2325, step))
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
        let is_anothers = |found: &Value| !json::refers_to(&found["properties"]["publicIPPrefix"], prefix);
        let public_ips = &self.snapshot.public_ips;
        if public_ips.contains_key(&other) || public_ips.get(&usual).is_some_and(is_anothers) {
            other
        } else {
            usual
        }
    }

    /// That public IP, if it exists.
    pub(super) fn public_ip(&self, prefix: &ResourceId, nic: &ResourceId) -> Option<&Value> {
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
        let change = |phase, write: Write, existing: Option<&Value>| Change {
            target: write.id.clone(),
            phase,
            action: Action::Write(write),
            blocked: existing.is_some_and(|found| is_unsettled(json::state(found))),
            placements: [goal.id().clone()].into(),
        };
        let ensure = |id: ResourceId, existing: Option<&Value>, tags: &Tags, mut body: Value| match existing {
            None if goal.admission == Admission::Serve => {
                tags.put_on(&mut body);
                Some(change(Phase::Prepare, Write::create(id, body), None))
            }
            Some(found) if json::state(found) == State::Failed || !tags.are_on(found) => {
                Some(change(Phase::Prepare, tags.rewrite(id, found), Some(found)))
            }
            _ => None,
        };
        let mut changes = Vec::new();

        let existing = self.snapshot.prefixes.get(&prefix.id);
        if let Some(owner) = goal.owner.as_ref().filter(|_| goal.admission != Admission::Release) {
            let pool = &self.snapshot.pool;
            let length = goal.asked_length().or(pool.prefix_length).unwrap_or(pool.fitting_prefix_length());
            let properties = json!({"prefixLength": length, "publicIPAddressVersion": "IPv4"});
            let tags = owner.tags(prefix, existing, &self.settings.tags);
            // Without zones it is zone-redundant, and kube-egress-gateway can write its addresses again.
            changes.extend(ensure(
                prefix.id.clone(),
                existing,
                &tags,
                self.standard(Value::Null, properties),
            ));
        }
        if let Some(found) =
            existing.filter(|_| allocation.capacity.is_some() && goal.admission == Admission::Serve)
        {
            let properties = json!({
                "publicIPAllocationMethod": "Static", "publicIPAddressVersion": "IPv4", "publicIPPrefix": reference(&prefix.id),
            });
            for id in self.wanted_public_ips(goal, allocation) {
                let (existing, body) = (
                    self.snapshot.public_ips.get(&id),
                    self.standard(found["zones"].clone(), properties.clone()),
                );
                changes.extend(ensure(id, existing, &self.settings.tags, body));
            }
        }
        for (id, found) in self.unwanted_public_ips(goal, allocation) {
            if found["properties"]["ipConfiguration"].is_null() && self.snapshot.pool.unclear.is_empty() {
                changes.push(change(Phase::Discard, Write::delete(id.clone(), found), Some(found)));
            }
        }
        changes
    }

    fn standard(&self, zones: Value, properties: Value) -> Value {
        let mut body = json!({"location": self.config.location, "sku": {"name": "Standard", "tier": "Regional"}, "properties": properties});
        if !items(&zones).is_empty() {
            json::set(&mut body, &["zones"], zones);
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
    ) -> Vec<(&ResourceId, &Value)> {
        let Some(prefix) = goal.prefix_id().filter(|_| goal.admission != Admission::Keep) else {
            return Vec::new();
        };
        let mut wanted = self.wanted_public_ips(goal, allocation);
        wanted.extend(goal.siblings.iter().flat_map(|sibling| sibling.observed.public_ips.clone()));
        let is_unwanted = |(id, found): &(&ResourceId, &Value)| {
            let holder = json::id_of(&found["properties"]["ipConfiguration"]);
            json::refers_to(&found["properties"]["publicIPPrefix"], prefix)
                && self.is_cut_by_us(prefix, id)
                && !wanted.contains(id)
                && holder.is_none_or(|holder| holder.name().eq_ignore_ascii_case(goal.ip_configuration()))
        };
        self.snapshot.public_ips.iter().filter(is_unwanted).collect()
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_hash_is_upstreams() {
        assert_eq!(super::hash("nic0"), "90cbebab4cce793");
    }
}
