//! One reading of everything in Azure that a pool's plan depends on.

mod read;

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;

use ipnet::Ipv4Net;
pub use read::read_prefixes;

use super::pool::{Member, Pool};
use super::routes::Routing;
use crate::azure::json::State;
use crate::azure::view::{LoadBalancer, Probe, PublicIp, PublicIpPrefix, Resource, Rule, Subnet, named};
use crate::azure::{Error, ResourceId};

type Resources<V> = BTreeMap<ResourceId, Resource<V>>;

#[derive(Debug)]
pub struct Snapshot {
    pub pool: Pool,
    /// The id that the pool's backend pool has, or will have.
    pub backend_pool: ResourceId,
    /// Ours, and any other that the pool belongs to.
    pub balancers: Resources<LoadBalancer>,
    pub prefixes: Resources<PublicIpPrefix>,
    /// The prefixes that were looked for.
    sought_prefixes: BTreeSet<ResourceId>,
    /// Prefixes that the identity may not read. Only their own gateways suffer for it.
    pub forbidden_prefixes: BTreeMap<ResourceId, Error>,
    /// A Uniform set's own, or else those in our resource group.
    pub public_ips: Resources<PublicIp>,
    /// Those that the machines are in.
    pub subnets: Resources<Subnet>,
    /// What each route table of those subnets does to public traffic, or why the identity may not read it.
    pub route_tables: BTreeMap<ResourceId, Result<Routing, Error>>,
}

impl Snapshot {
    pub fn balancer(&self) -> Option<&Resource<LoadBalancer>> {
        self.balancers.get(&self.backend_pool.root())
    }

    /// The rules of our load balancer, for all pools.
    pub fn rules(&self) -> &[Rule] {
        self.balancer().map_or(&[], |balancer| &balancer.rules)
    }

    pub fn probes(&self) -> &[Probe] {
        self.balancer().map_or(&[], |balancer| &balancer.probes)
    }

    /// The ipConfigurations that the load balancer lists in the pool's backend pool. `None` if it has no such pool.
    pub fn backend_members(&self) -> Option<&[ResourceId]> {
        Some(&named(&self.balancer()?.backend_pools, self.backend_pool.name())?.members)
    }

    pub fn has_read(&self, prefix: &ResourceId) -> bool {
        self.sought_prefixes.contains(prefix)
    }

    /// The prefix that the pool's ipConfigurations of this name draw on.
    pub fn prefix_of(&self, name: &str) -> Option<ResourceId> {
        let nic_configs = self.pool.nic_configs().chain(&self.pool.other_nics);
        nic_configs.filter_map(|nic_config| nic_config.get(name)).find_map(|entry| {
            let public_ip = entry.public_ip.as_ref().and_then(|id| self.public_ips.get(id));
            public_ip.map_or(&entry.prefix, |public_ip| &public_ip.prefix).clone()
        })
    }

    /// A prefix's addresses, once it has them.
    pub fn range(&self, prefix: &ResourceId) -> Option<Ipv4Net> {
        let prefix = self.prefixes.get(prefix).filter(|prefix| prefix.state != State::Deleting)?;
        prefix.range
    }

    /// The public address of one of a member's ipConfigurations.
    pub fn public_ip(&self, member: &Member, name: &str) -> Option<Ipv4Addr> {
        self.public_ips.get(member.actual(name)?.public_ip.as_ref()?)?.address
    }
}
