//! Subnets and their route tables.

use serde_json::Value;

use super::View;
use crate::azure::ResourceId;
use crate::azure::json::{self, items, text};

#[derive(Clone, Debug)]
pub struct Subnet {
    pub route_table: Option<ResourceId>,
    pub has_nat_gateway: bool,
}

impl View for Subnet {
    fn read(document: &Value) -> Self {
        Self {
            route_table: json::id_of(&document["properties"]["routeTable"]),
            has_nat_gateway: document["properties"]["natGateway"].is_object(),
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
