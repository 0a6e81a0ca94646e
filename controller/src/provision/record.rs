//! What is known about each gateway in Azure, stored so that it survives the controller.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;

use async_trait::async_trait;
use egress_common::api::{Machine, PoolReference, VmProfile};
use egress_common::conditions::Verdict;

use super::Gateway;
use crate::azure::ResourceId;

/// A condition is false only because first-time work is under way.
pub const PROVISIONING: &str = "Provisioning";
/// Machines that were set up need work again, because one was added or someone changed one.
pub(super) const RECONFIGURING: &str = "Reconfiguring";
pub(super) const MOVING: &str = "Moving";
pub(super) const DELETING: &str = "Deleting";

pub(super) fn is_passing(verdict: &Verdict) -> bool {
    [PROVISIONING, RECONFIGURING, MOVING, DELETING].contains(&verdict.reason.as_str())
}

/// `pool`, `claimed_prefixes` and `managed_prefix` are stored before Azure is written to, so they
/// cover everything that may need cleaning up.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Record {
    pub pool: Option<PoolReference>,
    pub claimed_prefixes: BTreeSet<ResourceId>,
    /// The only prefix that may be deleted.
    pub managed_prefix: Option<ResourceId>,
    pub frontend: Option<Ipv4Addr>,
    pub port: Option<u16>,
    /// A public prefix, or private addresses joined by commas.
    pub addresses: String,
    pub profiles: Vec<VmProfile>,
    pub machines: Vec<Machine>,
    /// The generation of the gateway that the verdicts are about.
    pub generation: Option<i64>,
    pub verdicts: BTreeMap<Stage, Verdict>,
}

impl Record {
    /// Whether Azure may hold anything of this gateway's.
    pub(super) fn has_footprint(&self) -> bool {
        self.pool.is_some()
            || !self.claimed_prefixes.is_empty()
            || self.frontend.is_some()
            || !self.addresses.is_empty()
    }

    /// Whether it is waiting for Azure rather than for a person.
    pub(super) fn is_in_transition(&self) -> bool {
        self.verdicts.values().any(is_passing)
    }

    pub fn holds(&self, stage: Stage) -> bool {
        self.verdicts.get(&stage).is_some_and(|verdict| verdict.holds)
    }
}

/// In the order in which a user should look at them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stage {
    AzureSynced,
    Accepted,
    LoadBalancer,
    Addresses,
    Machines,
}

impl Stage {
    pub const ALL: [Self; 5] =
        [Self::AzureSynced, Self::Accepted, Self::LoadBalancer, Self::Addresses, Self::Machines];

    pub fn condition_type(self) -> &'static str {
        match self {
            Self::AzureSynced => "AzureSynced",
            Self::Accepted => "Accepted",
            Self::LoadBalancer => "LoadBalancerReady",
            Self::Addresses => "AddressesReady",
            Self::Machines => "MachinesReady",
        }
    }
}

#[async_trait]
pub trait Records: Send + Sync {
    /// Read once for each gateway. From then on the provisioner's own copy is the truth.
    fn load(&self, gateway: &Gateway) -> Record;

    /// Unless `changed`, the same was saved before, and needs writing only if it has been lost.
    async fn save(&self, gateway: &Gateway, record: &Record, changed: bool) -> anyhow::Result<()>;

    /// The gateway is being deleted, and Azure holds nothing of its any more.
    async fn finish(&self, gateway: &Gateway) -> anyhow::Result<()>;
}
