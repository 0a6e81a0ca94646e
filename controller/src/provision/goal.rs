//! What a pool's planner is to achieve for one placement.

use egress_common::ids::PlacementId;

use super::Settings;
use super::admission::Admission;
use super::owner::Owner;
use super::placement::{Placement, Placements, Prefix, Site};
use crate::azure::ResourceId;

#[derive(Clone, Debug)]
pub struct Goal {
    pub placement: Placement,
    pub site: Site,
    pub admission: Admission,
    /// The generation of the gateway, if that asks for this placement.
    pub generation: Option<i64>,
    /// What its prefix should be tagged with.
    pub owner: Option<Owner>,
    /// The other placements that have its prefix in a pool.
    pub siblings: Vec<Placement>,
    /// The ports of its gateway's other placements. Pods tell tunnels apart by them.
    pub other_ports: Vec<u16>,
}

impl Goal {
    pub fn new(
        placement: Placement,
        admission: Admission,
        generation: Option<i64>,
        all: &Placements,
        settings: &Settings,
    ) -> Option<Self> {
        let others = placement
            .gateway_uid
            .iter()
            .flat_map(|uid| all.bound_to(uid))
            .filter(|other| other.id != placement.id);
        Some(Self {
            site: placement.site.clone()?,
            admission,
            generation,
            owner: placement.wanted_tags(all, settings),
            siblings: all.siblings(&placement).filter(|other| other.site.is_some()).cloned().collect(),
            other_ports: others.filter_map(|other| other.site.as_ref()?.port).collect(),
            placement,
        })
    }

    pub fn id(&self) -> &PlacementId {
        &self.placement.id
    }

    pub fn prefix(&self) -> Option<&Prefix> {
        self.placement.prefix.as_ref()
    }

    pub fn prefix_id(&self) -> Option<&ResourceId> {
        self.placement.prefix_id()
    }

    pub fn ip_configuration(&self) -> &str {
        &self.site.names.ip_configuration
    }

    pub fn rule(&self) -> &str {
        &self.site.names.load_balancer_rule
    }

    /// The length that the spec asks for.
    pub fn asked_length(&self) -> Option<u8> {
        self.prefix()?.asked_size.filter(|size| *size != 0)
    }
}
