//! A pool of gateway machines, in one shape whether it is a Uniform scale set, a Flexible one,
//! or plain VMs.

mod consistency;
mod nic_config;

use std::collections::BTreeSet;
use std::net::Ipv4Addr;

use egress_common::api::{Machine, PoolReference};
pub use nic_config::{NicConfig, Shape};
use serde_json::Value;
use uuid::Uuid;

use super::Node;
use crate::azure::ResourceId;
use crate::azure::json::{self, State, items, text};

pub const POOL_NAME_TAG: &str = "aks-managed-poolName";
pub const PREFIX_SIZE_TAG: &str = "aks-managed-gatewayIPPrefixSize";
const GATEWAY_NIC_TAG: &str = "aks-managed-static-gateway-nic";
/// The largest that Azure gives without a raised quota.
const LARGEST_PREFIX: u8 = 28;
const VM_POOL_NAMESPACE: Uuid = uuid::uuid!("2c96e82c-842f-11f0-8ea5-6bee14278ecd");

#[derive(Clone, Debug, Default)]
pub struct Pool {
    pub exists: bool,
    pub zones: BTreeSet<String>,
    /// From the pool's tag.
    pub prefix_length: Option<u8>,
    /// The size that a scale set is meant to have, which its members may not have reached.
    pub capacity: usize,
    /// Its tags say that it is meant for gateways.
    pub tagged_for_gateways: bool,
    /// What new members are made from.
    pub model: Option<NicConfig>,
    pub members: Vec<Member>,
    /// NICs beside the pool, among which are any that have left it with our addresses still on them.
    pub other_nics: Vec<NicConfig>,
    /// The scale set is being deleted. It cannot be written to, but still holds what it had.
    pub departing: bool,
    /// The NICs of instances of which the same is true.
    pub departing_nics: Vec<NicConfig>,
    /// Machines that are in none of these lists, because the listings disagree about them.
    pub unclear: Vec<consistency::Unclear>,
}

#[derive(Clone, Debug)]
pub struct Member {
    pub nic_config: NicConfig,
    /// The NIC as it is, which in a Uniform set can differ from the instance's configuration.
    pub nic: Value,
    /// `None` for a NIC that is waiting for a VM.
    pub vm: Option<Vm>,
    /// What kube-egress-gateway calls it in `gatewayVMProfiles`.
    pub profile_name: String,
}

#[derive(Clone, Debug)]
pub struct Vm {
    pub id: ResourceId,
    /// Under its computer name, and without addresses.
    pub machine: Machine,
    /// Azure's code, if provisioning has failed.
    pub failure: Option<String>,
}

pub fn is_tagged(resource: &Value, pool_name: &str) -> bool {
    json::tag(resource, POOL_NAME_TAG).is_some_and(|tag| tag.trim().eq_ignore_ascii_case(pool_name))
}

pub fn is_flexible(set: &Value) -> bool {
    json::says(&set["properties"]["orchestrationMode"], "Flexible")
}

pub fn scale_set_reference(set: &Value) -> PoolReference {
    PoolReference {
        id: text(&set["properties"]["uniqueId"]).to_owned(),
        scale_set_id: text(&set["id"]).to_owned(),
        name: String::new(),
    }
}

pub fn vm_pool_reference(name: &str) -> PoolReference {
    let id = Uuid::new_v3(&VM_POOL_NAMESPACE, name.as_bytes()).to_string();
    PoolReference { id, scale_set_id: String::new(), name: name.to_owned() }
}

pub fn primary_nic_id(vm: &Value) -> Option<ResourceId> {
    nic_config::primary(items(&vm["properties"]["networkProfile"]["networkInterfaces"])).and_then(json::id_of)
}

impl Pool {
    pub fn uniform(set: &Value, instances: &[Value], nics: &[Value]) -> Self {
        let mut pool = Self::scale_set(set, Shape::UniformModel);
        for instance in instances {
            let nic_config = NicConfig::new(Shape::Instance, instance)
                .filter(|nic_config| nic_config.state != State::Deleting);
            let (Some(nic_config), Some(vm)) =
                (nic_config, Vm::read(instance, &instance["properties"]["instanceView"]))
            else {
                let is_its = |nic: &NicConfig| json::id_of(instance).is_some_and(|id| nic.id.is_within(&id));
                pool.departing_nics
                    .extend(nics.iter().filter_map(|nic| NicConfig::new(Shape::Nic, nic)).filter(is_its));
                continue;
            };
            let nic_id = nic_config.id.child("networkInterfaces", nic_config.nic_name());
            let nic = nics.iter().find(|nic| json::refers_to(nic, &nic_id)).cloned().unwrap_or_default();
            let profile_name = text(&instance["properties"]["osProfile"]["computerName"]).to_owned();
            pool.members.push(Member { nic_config, nic, vm: Some(vm), profile_name });
        }
        pool.members.sort_by_key(|member| member.nic_config.id.name().parse::<u64>().ok());
        pool
    }

    pub fn flexible(set: &Value, vms: &[Value], nics: &[Value]) -> Self {
        let mut pool = Self::scale_set(set, Shape::FlexibleModel);
        pool.add_nics(vms.iter().map(|vm| (vm, &vm["properties"]["instanceView"])), nics, |_| false);
        for member in &mut pool.members {
            member.profile_name = member.vm.as_ref().map(|vm| vm.machine.name.clone()).unwrap_or_default();
        }
        pool
    }

    /// `statuses` holds the VMs' instance views, which their own listing lacks.
    pub fn of_vms(name: &str, vms: &[Value], statuses: &[Value], nics: &[Value]) -> Self {
        let is_reserved = |nic: &Value| is_tagged(nic, name) && json::tag(nic, GATEWAY_NIC_TAG).is_some();
        let on_reserved_nic = |vm: &Value| {
            primary_nic_id(vm)
                .is_some_and(|id| nics.iter().any(|nic| json::refers_to(nic, &id) && is_reserved(nic)))
        };
        let vms: Vec<_> = vms.iter().filter(|vm| is_tagged(vm, name) || on_reserved_nic(vm)).collect();
        let view = |vm: &Value| {
            let status = statuses.iter().find(|status| json::says(&status["id"], text(&vm["id"])));
            status.map_or(&Value::Null, |status| &status["properties"]["instanceView"])
        };
        let mut pool = Self::default();
        pool.add_nics(vms.iter().map(|vm| (*vm, view(vm))), nics, is_reserved);
        pool.exists = !pool.members.is_empty();
        pool.zones = vms.iter().flat_map(|vm| zones(vm)).collect();
        let tagged = || vms.iter().copied().chain(nics.iter().filter(|nic| is_reserved(nic)));
        pool.prefix_length = tagged().find_map(prefix_length);
        pool.tagged_for_gateways = pool.prefix_length.is_some() || nics.iter().any(is_reserved);
        pool
    }

    /// A pool that no longer exists, or is being deleted.
    pub fn gone(departing: bool, nics: &[Value]) -> Self {
        let mut pool = Self { departing, ..Self::default() };
        pool.add_nics(std::iter::empty(), nics, |_| false);
        pool
    }

    fn scale_set(set: &Value, shape: Shape) -> Self {
        Self {
            exists: true,
            zones: zones(set).collect(),
            prefix_length: prefix_length(set),
            capacity: set["sku"]["capacity"].as_u64().and_then(|count| count.try_into().ok()).unwrap_or(0),
            tagged_for_gateways: json::tag(set, PREFIX_SIZE_TAG).is_some(),
            model: NicConfig::new(shape, set),
            ..Self::default()
        }
    }

    fn add_nics<'a>(
        &mut self,
        vms: impl Iterator<Item = (&'a Value, &'a Value)>,
        nics: &[Value],
        is_reserved: impl Fn(&Value) -> bool,
    ) {
        let vms: Vec<_> = vms.filter(|(vm, _)| json::state(vm) != State::Deleting).collect();
        for nic in nics {
            let Some(nic_config) = NicConfig::new(Shape::Nic, nic) else { continue };
            let vm = vms.iter().find(|(vm, _)| primary_nic_id(vm).as_ref() == Some(&nic_config.id));
            let vm = vm.and_then(|(vm, view)| Vm::read(vm, view));
            if nic_config.state != State::Deleting && (vm.is_some() || is_reserved(nic)) {
                self.members.push(Member {
                    profile_name: nic_config.id.name().to_owned(),
                    nic_config,
                    nic: nic.clone(),
                    vm,
                });
            } else {
                self.other_nics.push(nic_config);
            }
        }
        self.members.sort_by(|a, b| a.nic_config.id.cmp(&b.nic_config.id));
    }

    /// The length of the smallest prefix with an address for each machine and one for a surge node.
    pub fn fitting_prefix_length(&self) -> u8 {
        let machines = (self.members.len() + self.unclear.len()).max(self.capacity);
        let fits = |length: &u8| 1 << (32 - length) > machines;
        (LARGEST_PREFIX..=31).rev().find(fits).unwrap_or(LARGEST_PREFIX)
    }

    /// The subnet of the model's primary ipConfiguration, or else of the first member's.
    pub fn subnet(&self) -> Option<ResourceId> {
        self.nic_configs().find_map(NicConfig::subnet)
    }

    /// The model and the members.
    pub fn nic_configs(&self) -> impl Iterator<Item = &NicConfig> {
        self.model.iter().chain(self.members.iter().map(|member| &member.nic_config))
    }
}

impl Member {
    /// One of the NIC's ipConfigurations, as it is.
    pub fn actual(&self, name: &str) -> Option<&Value> {
        json::named(items(&self.nic["properties"]["ipConfigurations"]), name)
            .map(|found| &found["properties"])
    }

    fn actual_primary(&self) -> Option<&Value> {
        nic_config::primary(items(&self.nic["properties"]["ipConfigurations"]))
    }

    pub fn primary_ip(&self) -> Option<Ipv4Addr> {
        json::address(&self.actual_primary()?["properties"]["privateIPAddress"])
    }

    pub fn is_in(&self, backend_pool: &ResourceId) -> bool {
        self.actual_primary()
            .is_some_and(|primary| nic_config::backend_pools(primary).any(|id| id == *backend_pool))
    }

    pub fn is_running(&self) -> bool {
        self.vm
            .as_ref()
            .is_some_and(|vm| matches!(vm.machine.power_state.as_str(), "running" | "starting" | ""))
    }

    pub fn is_cordoned(&self, nodes: &[Node]) -> bool {
        self.node(nodes).is_some_and(|node| node.cordoned)
    }

    /// By provider id, or else by computer name. A node whose provider id names another VM is not it.
    pub fn node<'a>(&self, nodes: &'a [Node]) -> Option<&'a Node> {
        let vm = self.vm.as_ref()?;
        let vm_of = |node: &Node| ResourceId::from_provider_id(&node.provider_id);
        let by_name = |node: &&Node| {
            node.name.eq_ignore_ascii_case(&vm.machine.name)
                && (vm_of(node).is_none() || node.address == self.primary_ip())
        };
        // Any kubelet can claim the provider id, so the name decides among those that do.
        let by_id = nodes.iter().filter(|node| vm_of(node).as_ref() == Some(&vm.id));
        by_id.min_by_key(|node| node.name != vm.machine.name).or_else(|| nodes.iter().find(by_name))
    }
}

impl Vm {
    fn read(vm: &Value, view: &Value) -> Option<Self> {
        let properties = &vm["properties"];
        let status = |prefix: &str| {
            items(&view["statuses"])
                .iter()
                .find_map(|status| text(&status["code"]).strip_prefix(prefix))
                .map(str::to_owned)
        };
        let first =
            |values: [&Value; 2]| values.into_iter().find_map(Value::as_str).unwrap_or_default().to_owned();
        let fault_domain =
            view["platformFaultDomain"].as_i64().or(properties["platformFaultDomain"].as_i64());
        let machine = Machine {
            name: first([&properties["osProfile"]["computerName"], &vm["name"]]).to_lowercase(),
            zone: zones(vm).next().unwrap_or_default(),
            fault_domain: fault_domain.and_then(|domain| domain.try_into().ok()),
            vm_size: first([&properties["hardwareProfile"]["vmSize"], &vm["sku"]["name"]]),
            power_state: status("PowerState/").unwrap_or_default(),
            provisioning_state: text(&properties["provisioningState"]).to_owned(),
            ..Machine::default()
        };
        Some(Self { id: json::id_of(vm)?, machine, failure: status("ProvisioningState/failed/") })
    }
}

fn zones(resource: &Value) -> impl Iterator<Item = String> {
    items(&resource["zones"]).iter().map(|zone| text(zone).to_owned())
}

fn prefix_length(resource: &Value) -> Option<u8> {
    json::tag(resource, PREFIX_SIZE_TAG)?.trim().parse().ok().filter(|length| (1..=31).contains(length))
}

#[cfg(test)]
mod tests;
