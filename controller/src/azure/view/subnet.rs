//! Subnets, and their NAT gateways and route tables.

use ipnet::Ipv4Net;
use serde_json::Value;

use super::{View, ids};
use crate::azure::ResourceId;
use crate::azure::json::{self, items, text};

#[derive(Clone, Debug)]
pub struct Subnet {
    pub ranges: Vec<Ipv4Net>,
    pub route_table: Option<ResourceId>,
    /// Whether it has one, even if `nat_gateway` cannot be read.
    pub has_nat_gateway: bool,
    pub nat_gateway: Option<ResourceId>,
    /// It is given over to a service, whose machines it does not list.
    pub is_delegated: bool,
}

impl View for Subnet {
    fn read(document: &Value) -> Self {
        let properties = &document["properties"];
        let ranges = [&properties["addressPrefix"]].into_iter().chain(items(&properties["addressPrefixes"]));
        Self {
            ranges: ranges.filter_map(|range| text(range).parse().ok()).collect(),
            route_table: json::id_of(&properties["routeTable"]),
            has_nat_gateway: properties["natGateway"].is_object(),
            nat_gateway: json::id_of(&properties["natGateway"]),
            is_delegated: !items(&properties["delegations"]).is_empty(),
        }
    }
}

impl super::Resource<Subnet> {
    /// Each ipConfiguration and frontend in it. There can be thousands, so they are read only when they are needed.
    pub fn occupants(&self) -> Vec<ResourceId> {
        ids(&self.document.tree()["properties"]["ipConfigurations"])
    }
}

#[derive(Clone, Debug)]
pub struct NatGateway {
    pub public_ips: Vec<ResourceId>,
    pub prefixes: Vec<ResourceId>,
    pub subnets: Vec<ResourceId>,
    /// A virtual network, all of whose subnets it serves.
    pub network: Option<ResourceId>,
}

impl View for NatGateway {
    fn read(document: &Value) -> Self {
        let properties = &document["properties"];
        Self {
            public_ips: ids(&properties["publicIpAddresses"]),
            prefixes: ids(&properties["publicIpPrefixes"]),
            subnets: ids(&properties["subnets"]),
            network: json::id_of(&properties["sourceVirtualNetwork"]),
        }
    }
}

#[derive(Clone, Debug)]
pub struct RouteTable {
    pub routes: Vec<UserRoute>,
}

#[derive(Clone, Debug)]
pub struct UserRoute {
    pub name: String,
    /// A range or a service tag.
    pub destination: String,
    pub next_hop_type: String,
}

impl View for RouteTable {
    fn read(document: &Value) -> Self {
        let route = |route: &Value| UserRoute {
            name: text(&route["name"]).to_owned(),
            destination: text(&route["properties"]["addressPrefix"]).trim().to_owned(),
            next_hop_type: text(&route["properties"]["nextHopType"]).to_owned(),
        };
        Self { routes: items(&document["properties"]["routes"]).iter().map(route).collect() }
    }
}
