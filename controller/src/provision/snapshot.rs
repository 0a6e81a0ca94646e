//! One reading of everything in Azure that a pool's plan depends on.

mod read;

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;

use ipnet::Ipv4Net;
pub use read::read_prefixes;
use serde_json::Value;

use super::pool::{Member, Pool};
use super::routes::Routing;
use crate::azure::json::{self, State};
use crate::azure::{Error, ResourceId};

type Resources = BTreeMap<ResourceId, Value>;

#[derive(Debug)]
pub struct Snapshot {
    pub pool: Pool,
    /// The id that the pool's backend pool has, or will have.
    pub backend_pool: ResourceId,
    /// Ours, and any other that the pool belongs to.
    pub balancers: Resources,
    pub prefixes: Resources,
    /// The prefixes that were looked for.
    sought_prefixes: BTreeSet<ResourceId>,
    /// Prefixes that the identity may not read. Only their own gateways suffer for it.
    pub forbidden_prefixes: BTreeMap<ResourceId, Error>,
    /// A Uniform set's own, or else those in our resource group.
    pub public_ips: Resources,
    /// Those that the machines are in.
    pub subnets: Resources,
    /// What each route table of those subnets does to public traffic, or why the identity may not read it.
    pub route_tables: BTreeMap<ResourceId, Result<Routing, Error>>,
}

impl Snapshot {
    pub fn balancer(&self) -> Option<&Value> {
        self.balancers.get(&self.backend_pool.root())
    }

    pub fn has_read(&self, prefix: &ResourceId) -> bool {
        self.sought_prefixes.contains(prefix)
    }

    /// The prefix that the pool's ipConfigurations of this name draw on.
    pub fn prefix_of(&self, name: &str) -> Option<ResourceId> {
        let nic_configs = self.pool.nic_configs().chain(&self.pool.other_nics);
        nic_configs.filter_map(|nic_config| json::named(nic_config.ip_configurations(), name)).find_map(|entry| {
            let properties = &entry["properties"];
            let public_ip = json::id_of(&properties["publicIPAddress"]).and_then(|id| self.public_ips.get(&id));
            json::id_of(&public_ip.unwrap_or(&properties["publicIPAddressConfiguration"])["properties"]["publicIPPrefix"])
        })
    }

    /// A prefix's addresses, once it has them.
    pub fn range(&self, prefix: &ResourceId) -> Option<Ipv4Net> {
        let prefix = self.prefixes.get(prefix).filter(|prefix| json::state(prefix) != State::Deleting)?;
        json::text(&prefix["properties"]["ipPrefix"]).parse().ok()
    }

    /// The public address of one of a member's ipConfigurations.
    pub fn public_ip(&self, member: &Member, name: &str) -> Option<Ipv4Addr> {
        let id = json::id_of(&member.actual(name)?["publicIPAddress"])?;
        json::address(&self.public_ips.get(&id)?["properties"]["ipAddress"])
    }
}
