//! Anything that has a list of ipConfigurations for us to edit.

use serde_json::{Value, json};

use crate::azure::json::{self, State, items, text};
use crate::azure::{ResourceId, Write};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shape {
    UniformModel,
    FlexibleModel,
    Instance,
    Nic,
}

#[derive(Clone, Debug)]
pub struct NicConfig {
    pub id: ResourceId,
    pub shape: Shape,
    pub state: State,
    document: Value,
    /// The primary NIC, or its configuration.
    nic: Value,
}

impl Shape {
    /// Where a Compute resource keeps its NICs' configurations.
    fn network_profile(self) -> &'static [&'static str] {
        match self {
            Self::UniformModel | Self::FlexibleModel => {
                &["properties", "virtualMachineProfile", "networkProfile"]
            }
            Self::Instance => &["properties", "networkProfileConfiguration"],
            Self::Nic => &[],
        }
    }
}

/// The entry marked primary. A lone one often has no mark.
pub fn primary(list: &[Value]) -> Option<&Value> {
    let marked = |value: bool| move |entry: &&Value| entry["properties"]["primary"] == value;
    list.iter()
        .find(marked(true))
        .or_else(|| list.iter().find(|entry| !marked(false)(entry)))
        .or(list.first())
}

pub fn backend_pools(ip_configuration: &Value) -> impl Iterator<Item = ResourceId> {
    items(&ip_configuration["properties"]["loadBalancerBackendAddressPools"]).iter().filter_map(json::id_of)
}

impl NicConfig {
    /// `None` if it has no ipConfiguration, as with a Flexible set without a VM profile.
    pub fn new(shape: Shape, document: &Value) -> Option<Self> {
        let profile = shape.network_profile().iter().fold(document, |value, key| &value[*key]);
        let nic = match shape {
            Shape::Nic => document,
            _ => primary(items(&profile["networkInterfaceConfigurations"]))?,
        };
        let nic_config = Self {
            id: json::id_of(document)?,
            shape,
            state: json::state(document),
            document: document.clone(),
            nic: nic.clone(),
        };
        (!nic_config.ip_configurations().is_empty()).then_some(nic_config)
    }

    pub fn nic_name(&self) -> &str {
        text(&self.nic["name"])
    }

    pub fn ip_configurations(&self) -> &[Value] {
        items(&self.nic["properties"]["ipConfigurations"])
    }

    pub fn has(&self, name: &str) -> bool {
        json::named(self.ip_configurations(), name).is_some()
    }

    pub fn primary(&self) -> &Value {
        primary(self.ip_configurations()).unwrap_or(&Value::Null)
    }

    pub fn subnet(&self) -> Option<ResourceId> {
        json::id_of(&self.primary()["properties"]["subnet"])
    }

    pub fn backend_pools(&self) -> impl Iterator<Item = ResourceId> {
        self.ip_configurations().iter().flat_map(backend_pools)
    }

    /// A Network PUT replaces, so a NIC goes back whole. A Compute PUT merges, so only the network
    /// profile is sent: a stale `sku` would resize the set, and an AKS image would be refused.
    /// A scale set's tags go along, for a policy that demands them of every write.
    pub fn rewrite(&self, ip_configurations: Vec<Value>) -> Write {
        let mut nic = self.nic.clone();
        json::set(&mut nic, &["properties", "ipConfigurations"], ip_configurations.into());
        if self.shape == Shape::Nic {
            return Write::update(self.id.clone(), &self.document, nic);
        }
        let path = self.shape.network_profile();
        let mut profile = path.iter().fold(&self.document, |value, key| &value[*key]).clone();
        let nics = items(&profile["networkInterfaceConfigurations"]).iter();
        let nics = nics.map(|other| if *other == self.nic { nic.clone() } else { other.clone() }).collect();
        json::set(&mut profile, &["networkInterfaceConfigurations"], nics);
        if self.shape == Shape::FlexibleModel && profile["networkApiVersion"].is_null() {
            json::set(&mut profile, &["networkApiVersion"], json!("2020-11-01"));
        }
        let mut body = json!({"location": self.document["location"]});
        json::set(&mut body, path, profile);
        if let Some(tags) = self.document["tags"].as_object()
            && !tags.is_empty()
            && self.shape != Shape::Instance
        {
            json::set(&mut body, &["tags"], tags.clone().into());
        }
        Write::update(self.id.clone(), &self.document, body)
    }
}
