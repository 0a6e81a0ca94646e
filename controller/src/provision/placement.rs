//! A placement: one source of addresses, and the resources that make it usable in one pool.
//!
//! A gateway has one, and two or more while it changes its source or pool. A placement outlives its
//! gateway, as a PersistentVolume outlives its claim. It is stored before Azure is written for it.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;

use egress_common::addresses::{ReleaseAnswer, State, Summary};
use egress_common::api::{AzureNames, Machine, PoolReference, Reason, TunnelDrain, VmProfile};
use egress_common::conditions::Condition;
use egress_common::ids::{GatewayUid, PlacementId};
use egress_common::key::Key;
use ipnet::Ipv4Net;
use k8s_openapi::jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::owner::Owner;
use super::{Settings, Stage};
use crate::azure::{Config, ResourceId};

/// What the name of each of our ipConfigurations starts with.
pub const NAME_START: &str = "egressgateway-";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Placement {
    pub id: PlacementId,
    /// The gateway that has it, or had it last.
    pub owner: Key,
    /// The gateway that it is bound to.
    pub gateway_uid: Option<GatewayUid>,
    pub role: Role,
    /// When it got that role.
    pub since: Timestamp,
    /// Orders the sources that an owner has used, and the owners of a prefix. 0 if no pod has used it.
    pub serial: u32,
    /// `None` for private addresses.
    pub prefix: Option<Prefix>,
    /// The prefix's range, or private addresses joined by commas. Empty until Azure has given them.
    pub addresses: String,
    /// `None` for a prefix that is on no machine.
    pub site: Option<Site>,
    pub observed: Observed,
    pub release: Option<ReleaseAnswer>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Role {
    /// Being set up beside the current one. No pod uses it yet.
    Next,
    Current,
    /// Replaced. Its connections may finish.
    Previous,
    /// Without a gateway or a tunnel.
    Retained,
    /// To be removed from Azure, with its prefix if we made that.
    Released,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Prefix {
    pub id: ResourceId,
    /// Made by this cluster's controller, and not by the user.
    pub managed: bool,
    /// The last spec that asked for it named it, so no reclaim policy deletes it.
    pub named: bool,
    /// That spec's size, 0 if it had none. `None` if that spec is unknown.
    pub asked_size: Option<u8>,
    /// The tags that we have seen our own write leave on it.
    pub tagged: Option<Owner>,
}

/// A placement's part of a pool.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Site {
    pub pool: PoolReference,
    pub names: AzureNames,
    /// The pool has accepted it, so Azure may hold something of it.
    pub admitted: bool,
    /// It was taken over from kube-egress-gateway, which is no reason to write the load balancer.
    pub taken_over: bool,
    /// It is being removed from the pool, and cannot be bound again.
    pub leaving: bool,
    /// The load balancer that it is in.
    pub balancer: Option<ResourceId>,
    /// The resource group that its NICs or public IPs were looked for in, unless its pool is a Uniform set.
    pub group: Option<String>,
    pub frontend: Option<Ipv4Addr>,
    pub port: Option<u16>,
    pub drains: Vec<TunnelDrain>,
}

/// What the last reading of Azure showed.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Observed {
    /// The last generation of its gateway that asked for it.
    pub generation: Option<i64>,
    pub conditions: BTreeMap<Stage, Condition>,
    pub machines: Vec<Machine>,
    /// The machines that have its ipConfiguration.
    pub holders: Vec<VmProfile>,
    /// Those of them whose traffic would leave from its addresses.
    pub profiles: Vec<VmProfile>,
    /// The public IPs that its NICs have or are to get.
    pub public_ips: BTreeSet<ResourceId>,
    /// What else has addresses of its prefix, other placements aside.
    pub used_by: Vec<String>,
    /// Some machine lacks an address only because another placement has the prefix too.
    pub awaits_addresses: bool,
}

impl Placement {
    pub(super) fn new(id: PlacementId, owner: Key, role: Role, since: Timestamp) -> Self {
        Self {
            id,
            owner,
            gateway_uid: None,
            role,
            since,
            serial: 0,
            prefix: None,
            addresses: String::new(),
            site: None,
            observed: Observed::default(),
            release: None,
        }
    }

    pub(super) fn with(&self, edit: impl FnOnce(&mut Self)) -> Self {
        let mut edited = self.clone();
        edit(&mut edited);
        edited
    }

    pub(super) fn with_site(&self, edit: impl FnOnce(&mut Site)) -> Self {
        self.with(|edited| edited.site.as_mut().map_or((), edit))
    }

    /// A retained placement has no gateway.
    pub(super) fn with_role(&self, role: Role, now: Timestamp) -> Self {
        self.with(|edited| {
            (edited.role, edited.since) = (role, now);
            if role == Role::Retained {
                (edited.gateway_uid, edited.observed.generation) = (None, None);
            }
        })
    }

    /// Whether gateway nodes have a tunnel for it.
    pub(super) fn is_live(&self) -> bool {
        matches!(self.role, Role::Next | Role::Current | Role::Previous)
    }

    /// Whether it is no more than a request, which can be dropped.
    pub(super) fn is_tentative(&self) -> bool {
        self.site.as_ref().is_some_and(|site| !site.admitted)
    }

    pub(super) fn is_leaving(&self) -> bool {
        self.role == Role::Released || self.site.as_ref().is_some_and(|site| site.leaving)
    }

    pub(super) fn is_managed(&self) -> bool {
        self.prefix.as_ref().is_some_and(|prefix| prefix.managed)
    }

    /// What its prefix should be tagged with. `None` if that is not this placement's to say.
    pub(super) fn wanted_tags(&self, all: &Placements, settings: &Settings) -> Option<Owner> {
        // A new cluster id must not take the prefix from a cluster that shares the old one.
        let is_shared = self.has_another_clusters_tags(settings) && !self.observed.used_by.is_empty();
        (self.is_managed() && self.role != Role::Released && all.owns_its_prefix(self) && !is_shared).then(
            || Owner {
                cluster: settings.cluster.id.to_lowercase(),
                gateway: self.owner.clone(),
                serial: self.serial,
            },
        )
    }

    /// Whether its prefix is tagged for another cluster, as it is once this cluster's id has been changed.
    pub(super) fn has_another_clusters_tags(&self, settings: &Settings) -> bool {
        let tagged = self.prefix.as_ref().and_then(|prefix| prefix.tagged.as_ref());
        tagged.is_some_and(|owner| !settings.cluster.is(&owner.cluster))
    }

    pub(super) fn prefix_id(&self) -> Option<&ResourceId> {
        Some(&self.prefix.as_ref()?.id)
    }

    pub(super) fn range(&self) -> Option<Ipv4Net> {
        self.addresses.parse().ok()
    }

    pub(super) fn pool(&self) -> Option<&PoolReference> {
        Some(&self.site.as_ref()?.pool)
    }

    pub(super) fn drains(&self) -> &[TunnelDrain] {
        self.site.as_ref().map_or(&[], |site| &site.drains)
    }

    /// Whether it has given up the machine with this primary address.
    pub(super) fn has_vacated(&self, primary_ip: &str) -> bool {
        self.drains().iter().any(|drain| drain.done && drain.primary_ip == primary_ip)
    }

    pub(super) fn holds(&self, stage: Stage) -> bool {
        self.observed.conditions.get(&stage).is_some_and(|condition| condition.holds)
    }

    pub(super) fn is_refused_as(&self, reason: Reason) -> bool {
        self.observed.conditions.get(&Stage::Accepted).is_some_and(|condition| condition.reason == reason)
    }

    /// Of the placements that share a prefix, the greatest speaks for it.
    fn rank(&self) -> impl Ord + use<'_> {
        let role = (self.role == Role::Current, self.is_live());
        (role, self.serial, self.role == Role::Released, self.site.is_some(), self.since, &self.id)
    }

    pub fn summary(&self) -> Summary {
        let addresses = self.addresses.split(',').filter(|address| !address.is_empty());
        Summary {
            addresses: addresses.map(str::to_owned).collect(),
            prefix_id: self.prefix_id().map(ToString::to_string).unwrap_or_default(),
            is_users: self.prefix.is_some() && !self.is_managed(),
            owner: self.owner.clone(),
            state: match self.role {
                Role::Retained => State::Retained,
                Role::Released => State::Releasing,
                _ => State::InUse,
            },
            since: self.since,
            holders: self.observed.holders.clone(),
            used_by: self.observed.used_by.clone(),
            release: self.release.clone(),
        }
    }
}

impl Prefix {
    /// Whether releasing its placement deletes it.
    pub(super) fn may_be_deleted(&self) -> bool {
        self.managed && !self.named
    }

    pub(super) fn of_the_user(id: ResourceId) -> Self {
        Self { id, managed: false, named: false, asked_size: None, tagged: None }
    }
}

impl Site {
    /// One that only has the pool remove the prefix's public IPs. Nothing in Azure has its names.
    pub(super) fn for_leftovers(pool: PoolReference, placement_id: &PlacementId) -> Self {
        let name = format!("{NAME_START}{placement_id}");
        let names =
            AzureNames { load_balancer_rule: name.clone(), ip_configuration: name.clone(), probe: name };
        Self { pool, names, admitted: true, leaving: true, ..Self::default() }
    }

    /// Why the configuration no longer leads to its resources. Nothing is then read or written for it.
    pub(super) fn stranded(&self, config: &Config) -> Option<Condition> {
        let remedy = "It keeps its addresses, but nothing is repaired. Set the Azure configuration back.";
        if let Some(old) = self.balancer.as_ref().filter(|old| **old != config.balancer) {
            let message = format!(
                "The gateway is in the load balancer {old}, and not in {}. {remedy}",
                config.balancer
            );
            return Some(Condition::no(Reason::LoadBalancerChanged, message));
        }
        let new = config.group.group_name();
        let old = self.group.as_ref().filter(|old| !old.eq_ignore_ascii_case(new))?;
        let message = format!("The gateway was set up with the resourceGroup {old}, and not {new}. {remedy}");
        Some(Condition::no(Reason::ResourceGroupChanged, message))
    }
}

/// All placements, by id.
#[derive(Clone, Debug, Default)]
pub struct Placements(pub BTreeMap<PlacementId, Placement>);

impl Placements {
    pub fn iter(&self) -> impl Iterator<Item = &Placement> + Clone {
        self.0.values()
    }

    pub fn bound_to<'a>(
        &'a self,
        gateway_uid: &'a GatewayUid,
    ) -> impl Iterator<Item = &'a Placement> + Clone {
        self.iter().filter(move |placement| placement.gateway_uid.as_ref() == Some(gateway_uid))
    }

    /// Those that have this prefix, and not merely ask for it.
    pub fn holding<'a>(&'a self, prefix: &'a ResourceId) -> impl Iterator<Item = &'a Placement> + Clone {
        self.iter()
            .filter(move |placement| placement.prefix_id() == Some(prefix) && !placement.is_tentative())
    }

    /// The others that have this one's prefix.
    pub fn siblings<'a>(&'a self, placement: &'a Placement) -> impl Iterator<Item = &'a Placement> + Clone {
        let all = placement.prefix_id().into_iter().flat_map(|prefix| self.holding(prefix));
        all.filter(|other| other.id != placement.id)
    }

    /// The placement that says whose the prefix is.
    pub fn owner_of<'a>(&'a self, prefix: &'a ResourceId) -> Option<&'a Placement> {
        self.holding(prefix).max_by_key(|placement| placement.rank())
    }

    pub fn owns_its_prefix(&self, placement: &Placement) -> bool {
        self.siblings(placement).all(|other| other.rank() < placement.rank())
    }

    pub fn sites(&self) -> impl Iterator<Item = &Site> + Clone {
        self.iter().filter_map(|placement| placement.site.as_ref())
    }

    /// An id that is free, and can be part of a ConfigMap's name.
    pub fn new_id(&self, hint: &str) -> PlacementId {
        let stem =
            uuid::Uuid::new_v3(&uuid::Uuid::nil(), hint.to_lowercase().as_bytes()).simple().to_string();
        PlacementId::new(first_free(&stem, |id| self.0.contains_key(&PlacementId::new(id))))
    }
}

/// `stem`, or else `stem-2`, `stem-3` and so on.
pub fn first_free(stem: &str, is_taken: impl Fn(&str) -> bool) -> String {
    let numbered = (2..u32::MAX).map(|number| format!("{stem}-{number}"));
    std::iter::once(stem.to_owned()).chain(numbered).find(|name| !is_taken(name)).unwrap_or_default()
}
