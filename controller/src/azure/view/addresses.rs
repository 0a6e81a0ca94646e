//! Public IP prefixes and public IPs.

use std::net::Ipv4Addr;

use ipnet::Ipv4Net;
use serde_json::Value;

use super::{View, ids};
use crate::azure::ResourceId;
use crate::azure::json::{self, says, text};

#[derive(Clone, Debug)]
pub struct PublicIpPrefix {
    /// `None` until Azure has allocated it, and for IPv6.
    pub range: Option<Ipv4Net>,
    pub length: Option<u64>,
    pub is_ipv6: bool,
    pub sku: String,
    pub tier: String,
    pub location: String,
    /// The addresses that are in use. Those of scale sets may be missing.
    pub public_ips: Vec<ResourceId>,
    /// A NAT gateway or a load balancer's frontend, which has all of it.
    pub sole_users: Vec<ResourceId>,
}

impl PublicIpPrefix {
    /// Its range as a status shows it. Empty until it has one.
    pub fn addresses(&self) -> String {
        self.range.map(|range| range.to_string()).unwrap_or_default()
    }
}

impl View for PublicIpPrefix {
    fn read(document: &Value) -> Self {
        let properties = &document["properties"];
        let sole_users = [&properties["natGateway"], &properties["loadBalancerFrontendIpConfiguration"]];
        Self {
            range: text(&properties["ipPrefix"]).parse().ok(),
            length: properties["prefixLength"].as_u64(),
            is_ipv6: says(&properties["publicIPAddressVersion"], "IPv6"),
            sku: text(&document["sku"]["name"]).to_owned(),
            tier: text(&document["sku"]["tier"]).to_owned(),
            location: text(&document["location"]).to_owned(),
            public_ips: ids(&properties["publicIPAddresses"]),
            sole_users: sole_users.into_iter().filter_map(json::id_of).collect(),
        }
    }
}

#[derive(Clone, Debug)]
pub struct PublicIp {
    pub address: Option<Ipv4Addr>,
    pub prefix: Option<ResourceId>,
    /// Whether something has it, even if `holder` cannot be read.
    pub is_attached: bool,
    /// The ipConfiguration that has it.
    pub holder: Option<ResourceId>,
}

impl View for PublicIp {
    fn read(document: &Value) -> Self {
        let properties = &document["properties"];
        Self {
            address: json::address(&properties["ipAddress"]),
            prefix: json::id_of(&properties["publicIPPrefix"]),
            is_attached: !properties["ipConfiguration"].is_null(),
            holder: json::id_of(&properties["ipConfiguration"]),
        }
    }
}
