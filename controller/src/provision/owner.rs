//! The tags that say whose a prefix is. They are the record that outlives the cluster.

use egress_common::cache::Key;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::placement::{Placement, Placements, Prefix, Role};
use super::{Settings, Tags};
use crate::azure::json::{self, State, items, text};

const CLUSTER_TAG: &str = "static-egress-cluster";
const NAMESPACE_TAG: &str = "static-egress-namespace";
const NAME_TAG: &str = "static-egress-name";
const SERIAL_TAG: &str = "static-egress-serial";
pub const OWNER_TAGS: [&str; 4] = [CLUSTER_TAG, NAMESPACE_TAG, NAME_TAG, SERIAL_TAG];
/// kube-egress-gateway's, which the prefix's owner sets.
pub const CONSENT_TAG: &str = "kube-egress-gateway-allowed-namespaces";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Owner {
    /// In lower case.
    pub cluster: String,
    pub gateway: Key,
    pub serial: u32,
}

impl Owner {
    pub fn tagged_on(prefix: &Value) -> Option<Self> {
        let tag = |name| json::tag(prefix, name).map(|value| value.trim().to_lowercase());
        Some(Self {
            cluster: tag(CLUSTER_TAG)?,
            gateway: Key::new(&tag(NAMESPACE_TAG)?, &tag(NAME_TAG)?),
            serial: tag(SERIAL_TAG).and_then(|serial| serial.parse().ok()).unwrap_or_default(),
        })
    }

    /// What a placement's prefix should be tagged with. `None` if that is not this placement's to say.
    pub fn of(placement: &Placement, all: &Placements, settings: &Settings) -> Option<Self> {
        // A new cluster id must not take the prefix from a cluster that shares the old one.
        let is_shared =
            placement.has_another_clusters_tags(settings) && !placement.observed.used_by.is_empty();
        (placement.is_managed()
            && placement.role != Role::Released
            && all.owns_its_prefix(placement)
            && !is_shared)
            .then(|| Self {
                cluster: settings.cluster.id.to_lowercase(),
                gateway: placement.owner.clone(),
                serial: placement.serial,
            })
    }

    /// The user's tags, with these unless another cluster has written over them. Two would otherwise
    /// take turns for ever.
    pub fn tags(&self, prefix: &Prefix, existing: Option<&Value>, users: &Tags) -> Tags {
        if prefix.tagged.as_ref() == Some(self) && existing.and_then(Self::tagged_on).is_some() {
            return users.clone();
        }
        let values = [&self.cluster, &self.gateway.namespace, &self.gateway.name, &self.serial.to_string()];
        users.and(OWNER_TAGS.into_iter().zip(values.map(String::as_str)))
    }
}

pub fn consents_to(prefix: &Value, namespace: &str) -> bool {
    let mut allowed = json::tag(prefix, CONSENT_TAG).unwrap_or_default().split([',', ';']).map(str::trim);
    allowed.any(|entry| entry == "*" || entry.eq_ignore_ascii_case(namespace))
}

/// The record of a prefix that is tagged for this cluster, and that no placement knows to be.
pub fn rediscovered(prefix: &Value, all: &Placements, settings: &Settings) -> Option<Placement> {
    let owner = Owner::tagged_on(prefix).filter(|owner| settings.cluster.is(&owner.cluster))?;
    let id = json::id_of(prefix).filter(|id| !all.holding(id).any(Placement::is_managed))?;
    let blank =
        Placement::new(all.new_id(id.as_str()), owner.gateway.clone(), Role::Retained, settings.clock.now());
    let mut placement = Placement {
        serial: owner.serial,
        addresses: text(&prefix["properties"]["ipPrefix"]).to_owned(),
        prefix: Some(Prefix { id, managed: true, named: false, asked_size: None, tagged: Some(owner) }),
        ..blank
    };
    placement.observed.used_by = users_of(prefix);
    (json::state(prefix) != State::Deleting).then_some(placement)
}

/// Everything that draws on a prefix.
pub fn users_of(prefix: &Value) -> Vec<String> {
    let properties = &prefix["properties"];
    let whole = [&properties["natGateway"], &properties["loadBalancerFrontendIpConfiguration"]];
    describe_users(items(&properties["publicIPAddresses"]).iter().chain(whole).filter_map(json::id_of))
}

/// Each scale set, public IP or other resource, with how many of these addresses it has.
pub fn describe_users(addresses: impl Iterator<Item = crate::azure::ResourceId>) -> Vec<String> {
    let mut counts = std::collections::BTreeMap::<_, usize>::new();
    addresses.for_each(|id| *counts.entry(id.root()).or_default() += 1);
    counts.iter().map(|(id, count)| format!("{} in {} ({count})", id.name(), id.group_name())).collect()
}

/// The first few, for a message.
pub fn some_of(users: &[String]) -> String {
    const SHOWN: usize = 5;
    match users.split_at_checked(SHOWN) {
        Some((first, rest)) if !rest.is_empty() => format!("{} and {} more", first.join(", "), rest.len()),
        _ => users.join(", "),
    }
}
