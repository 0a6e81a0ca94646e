//! Anything that has a list of ipConfigurations for us to edit.

use std::ops::Deref;
use std::sync::Arc;

use serde_json::{Value, json};

use crate::azure::json::{self, State, items};
use crate::azure::view::{Document, Interface, Machine, Nic, Resource, ScaleSet, Shape};
use crate::azure::{ResourceId, Write};

/// A scale set's model, an instance or a NIC. It dereferences to its primary NIC, or that NIC's configuration.
#[derive(Clone, Debug)]
pub struct NicConfig {
    pub id: ResourceId,
    pub shape: Shape,
    pub state: State,
    document: Document,
    interface: Arc<Interface>,
}

impl Deref for NicConfig {
    type Target = Interface;

    fn deref(&self) -> &Interface {
        &self.interface
    }
}

impl NicConfig {
    pub fn of_model(set: &Resource<ScaleSet>, shape: Shape) -> Option<Self> {
        Self::new(set, shape, set.interface.as_ref())
    }

    pub fn of_instance(instance: &Resource<Machine>) -> Option<Self> {
        Self::new(instance, Shape::Instance, instance.interface.as_ref())
    }

    pub fn of_nic(nic: &Resource<Nic>) -> Option<Self> {
        Self::new(nic, Shape::Nic, nic.interface.as_ref())
    }

    fn new<V>(resource: &Resource<V>, shape: Shape, interface: Option<&Arc<Interface>>) -> Option<Self> {
        let (id, document) = (resource.id.clone(), resource.document.clone());
        Some(Self { id, shape, state: resource.state, document, interface: Arc::clone(interface?) })
    }

    pub fn has(&self, name: &str) -> bool {
        self.get(name).is_some()
    }

    pub fn subnet(&self) -> Option<ResourceId> {
        self.primary().subnet.clone()
    }

    fn raw_interface(&self) -> &Value {
        self.shape.interface_in(self.document.tree()).unwrap_or(&Value::Null)
    }

    /// Its ipConfigurations as Azure sent them, to be edited and given to [`Self::rewrite`].
    pub fn raw_ip_configurations(&self) -> &[Value] {
        items(&self.raw_interface()["properties"]["ipConfigurations"])
    }

    /// What a write that changes nothing would send.
    pub fn unchanged_body(&self) -> Option<Value> {
        self.rewrite(self.raw_ip_configurations().to_vec()).body
    }

    /// A Network PUT replaces, so a NIC goes back whole. A Compute PUT merges, so only the network
    /// profile is sent: a stale `sku` would resize the set, and an AKS image would be refused.
    /// A scale set's tags go along, for a policy that demands them of every write.
    pub fn rewrite(&self, ip_configurations: Vec<Value>) -> Write {
        let (document, old) = (self.document.tree(), self.raw_interface());
        let mut nic = old.clone();
        json::set(&mut nic, &["properties", "ipConfigurations"], ip_configurations.into());
        if self.shape == Shape::Nic {
            return Write::update(self.id.clone(), document, nic);
        }
        let path = self.shape.network_profile();
        let mut profile = path.iter().fold(document, |value, key| &value[*key]).clone();
        let nics = items(&profile["networkInterfaceConfigurations"]).iter();
        let nics = nics.map(|other| if other == old { nic.clone() } else { other.clone() }).collect();
        json::set(&mut profile, &["networkInterfaceConfigurations"], nics);
        if self.shape == Shape::FlexibleModel && profile["networkApiVersion"].is_null() {
            json::set(&mut profile, &["networkApiVersion"], json!("2020-11-01"));
        }
        let mut body = json!({"location": document["location"]});
        json::set(&mut body, path, profile);
        if let Some(tags) = document["tags"].as_object()
            && !tags.is_empty()
            && self.shape != Shape::Instance
        {
            json::set(&mut body, &["tags"], tags.clone().into());
        }
        Write::update(self.id.clone(), document, body)
    }
}
