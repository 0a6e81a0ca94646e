//! Scale sets, their instances, and VMs.

use std::sync::Arc;

use serde_json::Value;

use super::{Interface, Shape, View, ids, primary};
use crate::azure::ResourceId;
use crate::azure::json::{self, items, says, text};

#[derive(Clone, Debug)]
pub struct ScaleSet {
    /// It changes when a set is made again under its old name.
    pub unique_id: String,
    pub is_flexible: bool,
    /// The size that it is meant to have.
    pub capacity: usize,
    /// The primary NIC of its model. A Flexible set need have none.
    pub interface: Option<Arc<Interface>>,
}

impl View for ScaleSet {
    fn read(document: &Value) -> Self {
        Self {
            unique_id: text(&document["properties"]["uniqueId"]).to_owned(),
            is_flexible: says(&document["properties"]["orchestrationMode"], "Flexible"),
            capacity: document["sku"]["capacity"]
                .as_u64()
                .and_then(|count| count.try_into().ok())
                .unwrap_or(0),
            interface: Interface::read(Shape::UniformModel, document).map(Arc::new),
        }
    }
}

/// A VM, or an instance of a Uniform set.
#[derive(Clone, Debug)]
pub struct Machine {
    pub name: String,
    pub computer_name: Option<String>,
    pub size: String,
    pub fault_domain: Option<i64>,
    /// In Azure's own spelling.
    pub provisioning_state: String,
    pub instance_view: InstanceView,
    /// The Flexible set that a VM is in.
    pub scale_set: Option<ResourceId>,
    pub nics: Vec<ResourceId>,
    pub primary_nic: Option<ResourceId>,
    /// How an instance's primary NIC is configured.
    pub interface: Option<Arc<Interface>>,
}

/// How a machine is doing. Only some listings have it.
#[derive(Clone, Debug, Default)]
pub struct InstanceView {
    pub power_state: Option<String>,
    /// Azure's code, if provisioning has failed.
    pub failure: Option<String>,
    pub fault_domain: Option<i64>,
}

impl View for Machine {
    fn read(document: &Value) -> Self {
        let properties = &document["properties"];
        let (view, nics) = (&properties["instanceView"], &properties["networkProfile"]["networkInterfaces"]);
        let status = |prefix: &str| {
            let mut statuses = items(&view["statuses"]).iter();
            statuses.find_map(|status| text(&status["code"]).strip_prefix(prefix)).map(str::to_owned)
        };
        let size = properties["hardwareProfile"]["vmSize"].as_str().unwrap_or(text(&document["sku"]["name"]));
        Self {
            name: text(&document["name"]).to_owned(),
            computer_name: properties["osProfile"]["computerName"].as_str().map(str::to_owned),
            size: size.to_owned(),
            fault_domain: properties["platformFaultDomain"].as_i64(),
            provisioning_state: text(&properties["provisioningState"]).to_owned(),
            instance_view: InstanceView {
                power_state: status("PowerState/"),
                failure: status("ProvisioningState/failed/"),
                fault_domain: view["platformFaultDomain"].as_i64(),
            },
            scale_set: json::id_of(&properties["virtualMachineScaleSet"]),
            nics: ids(nics),
            primary_nic: primary(items(nics)).and_then(|place| json::id_of(&nics[place])),
            interface: Interface::read(Shape::Instance, document).map(Arc::new),
        }
    }
}
