//! Load balancers.

use std::net::Ipv4Addr;

use serde_json::Value;

use super::{Named, View, ids};
use crate::azure::ResourceId;
use crate::azure::json::{self, items, says, text};

#[derive(Clone, Debug)]
pub struct LoadBalancer {
    pub is_standard: bool,
    pub frontends: Vec<Frontend>,
    pub backend_pools: Vec<BackendPool>,
    pub rules: Vec<Rule>,
    pub probes: Vec<Probe>,
}

#[derive(Clone, Debug)]
pub struct Frontend {
    pub name: String,
    pub is_internal: bool,
    pub private_ip: Option<Ipv4Addr>,
}

#[derive(Clone, Debug)]
pub struct BackendPool {
    pub name: String,
    /// Their ipConfigurations.
    pub members: Vec<ResourceId>,
}

#[derive(Clone, Debug)]
pub struct Rule {
    pub name: String,
    pub port: Option<u16>,
    pub frontend: Option<ResourceId>,
    pub backend_pool: Option<ResourceId>,
}

#[derive(Clone, Debug)]
pub struct Probe {
    pub name: String,
    pub path: String,
}

impl Rule {
    pub fn uses(&self, backend_pool: &ResourceId) -> bool {
        self.backend_pool.as_ref() == Some(backend_pool)
    }
}

impl View for LoadBalancer {
    fn read(document: &Value) -> Self {
        let children = |kind: &str| {
            let list = items(&document["properties"][kind]).iter();
            list.map(|child| (text(&child["name"]).to_owned(), &child["properties"]))
        };
        let frontend = |(name, properties): (String, &Value)| Frontend {
            name,
            is_internal: properties["subnet"].is_object(),
            private_ip: json::address(&properties["privateIPAddress"]),
        };
        let rule = |(name, properties): (String, &Value)| Rule {
            name,
            port: properties["frontendPort"].as_u64().and_then(|port| port.try_into().ok()),
            frontend: json::id_of(&properties["frontendIPConfiguration"]),
            backend_pool: json::id_of(&properties["backendAddressPool"]),
        };
        Self {
            is_standard: says(&document["sku"]["name"], "Standard"),
            frontends: children("frontendIPConfigurations").map(frontend).collect(),
            backend_pools: children("backendAddressPools")
                .map(|(name, properties)| BackendPool {
                    name,
                    members: ids(&properties["backendIPConfigurations"]),
                })
                .collect(),
            rules: children("loadBalancingRules").map(rule).collect(),
            probes: children("probes")
                .map(|(name, properties)| Probe { name, path: text(&properties["requestPath"]).to_owned() })
                .collect(),
        }
    }
}

impl Named for Frontend {
    fn name(&self) -> &str {
        &self.name
    }
}

impl Named for BackendPool {
    fn name(&self) -> &str {
        &self.name
    }
}

impl Named for Rule {
    fn name(&self) -> &str {
        &self.name
    }
}

impl Named for Probe {
    fn name(&self) -> &str {
        &self.name
    }
}
