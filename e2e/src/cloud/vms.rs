//! Ordinary VMs, the members of Flexible scale sets among them.

use serde_json::{Value, json};

use super::nics::ip_configurations;
use super::scale_sets::{NICS, model_network, prefix_of};
use super::wire::{Refusal, ancestor, children_mut, id_of, items, last_name, remove, same, text};
use super::{Cloud, Kind, Resource};

pub const TIME: &str = "2001-02-03T04:05:06Z";

/// Compute upper-cases the resource group in the ids that it gives back.
pub fn shout(id: &str) -> String {
    let group = ancestor(id, 4);
    let name = last_name(group);
    format!("{}{}{}", &group[..group.len() - name.len()], name.to_uppercase(), &id[group.len()..])
}

fn nics(vm: &Value) -> &[Value] {
    items(&vm["properties"]["networkProfile"]["networkInterfaces"])
}

pub fn render(body: &mut Value) {
    for nic in body["properties"]["networkProfile"]["networkInterfaces"].as_array_mut().into_iter().flatten()
    {
        nic["id"] = json!(shout(id_of(nic)));
    }
    for link in ["availabilitySet", "virtualMachineScaleSet"] {
        if let Some(link) = body["properties"].get_mut(link) {
            *link = json!({"id": shout(id_of(link))});
        }
    }
}

impl Cloud {
    pub(super) fn prepare_vm(&mut self, id: &str, body: &mut Value) -> Result<(), Refusal> {
        if nics(body).is_empty() {
            return Err(Refusal::invalid("A VM needs a NIC."));
        }
        for nic in nics(body).iter().map(id_of) {
            self.store.get(nic).ok_or_else(|| Refusal::dangling(nic))?;
            if self.vm_of(nic).is_some_and(|vm| !same(vm.id(), id)) {
                return Err(Refusal::new(400, "NicInUse", format!("{nic} is used by another VM.")));
            }
        }
        if body["properties"]["vmId"].is_null() {
            body["properties"]["vmId"] = json!(self.store.guid());
            body["properties"]["timeCreated"] = json!(TIME);
        }
        Ok(())
    }

    /// The VM or instance that a NIC belongs to.
    pub fn vm_of(&self, nic: &str) -> Option<&Resource> {
        match Kind::of(nic)? {
            Kind::InstanceNic => self.store.get(ancestor(nic, 10)),
            _ => self.store.all(Kind::Vm).find(|vm| nics(&vm.body).iter().any(|link| same(id_of(link), nic))),
        }
    }

    pub(super) fn delete_nics_of(&mut self, vm: &str) {
        let body = self.store.get(vm).map_or(Value::Null, |vm| vm.body.clone());
        for nic in nics(&body).iter().filter(|nic| nic["properties"]["deleteOption"] == "Delete") {
            let before = self.store.get(id_of(nic)).map_or(Value::Null, |nic| nic.applied.clone());
            self.store.remove(id_of(nic));
            self.touch_linked(&before, &Value::Null);
        }
    }

    pub(super) fn flexible_members(&self, set: &str) -> Vec<String> {
        let members = self
            .store
            .all(Kind::Vm)
            .filter(|vm| same(id_of(&vm.properties()["virtualMachineScaleSet"]), set));
        members.map(|vm| vm.id().to_owned()).collect()
    }

    /// Unlike an instance's, this NIC and any public IP on it are ordinary resources.
    pub(super) fn create_flexible_member(&mut self, set: &Resource) -> Result<(), Refusal> {
        let mut nic = items(&model_network(&set.body)[NICS])
            .first()
            .cloned()
            .ok_or_else(|| Refusal::invalid("The scale set has no VM profile."))?;
        let number = self.next_member_number(set.id());
        let name = format!("{}_{number:08x}", last_name(set.id()));
        let in_group = |kind: &str, name: &str| format!("{}/providers/{kind}/{name}", ancestor(set.id(), 4));
        let nic_id =
            in_group("Microsoft.Network/networkInterfaces", &format!("{}-{number:08x}", text(&nic["name"])));
        let machine = self.free_machine(set.id());
        let is_alone = ip_configurations(&nic).len() == 1;
        for configuration in children_mut(&mut nic, "ipConfigurations") {
            if let Some(prefix) = prefix_of(configuration) {
                let address = self.free_address(prefix);
                let address = address.ok_or_else(|| {
                    Refusal::new(200, "PublicIpPrefixOutOfIpAddressesForVMScaleSet", "The prefix is full.")
                })?;
                let id = in_group(
                    "Microsoft.Network/publicIPAddresses",
                    &format!("{}-{number:08x}", text(&configuration["name"])),
                );
                self.store.put_applied(
                    &id,
                    Kind::PublicIp,
                    json!({"properties": {"ipAddress": address, "publicIPPrefix": {"id": prefix}}}),
                );
                remove(&mut configuration["properties"], "publicIPAddressConfiguration");
                configuration["properties"]["publicIPAddress"] = json!({"id": id});
            }
            if let Some(machine) =
                machine.as_ref().filter(|_| is_alone || configuration["properties"]["primary"] == true)
            {
                configuration["properties"]["privateIPAllocationMethod"] = json!("Static");
                configuration["properties"]["privateIPAddress"] = json!(machine.address);
            }
        }
        nic["location"] = set.body["location"].clone();
        nic["properties"]["resourceGuid"] = json!(self.store.guid());
        self.address_nic(&nic_id, &Value::Null, &mut nic)?;
        self.touch_linked(&Value::Null, &nic);
        self.store.put_applied(&nic_id, Kind::Nic, nic);

        let prefix = text(&set.properties()["virtualMachineProfile"]["osProfile"]["computerNamePrefix"]);
        let mut vm = json!({
            "location": set.body["location"], "tags": set.body["tags"],
            "properties": {
                "hardwareProfile": {"vmSize": set.body["sku"]["name"]}, "virtualMachineScaleSet": {"id": set.id()},
                "osProfile": {"computerName": machine.map_or_else(|| format!("{prefix}{number:06X}"), |machine| machine.name)},
                "networkProfile": {"networkInterfaces": [{"id": nic_id, "properties": {"primary": true, "deleteOption": "Delete"}}]},
            },
        });
        if let Some(zones) = Self::zone_for(&set.body, number) {
            vm["zones"] = zones;
        }
        let id = in_group("Microsoft.Compute/virtualMachines", &name);
        self.prepare_vm(&id, &mut vm)?;
        self.store.put_applied(&id, Kind::Vm, vm);
        Ok(())
    }

    pub(super) fn instance_view(&self, vm: &Resource) -> Value {
        let provisioning = match &vm.failure {
            Some(code) if vm.state() == "Failed" => format!("ProvisioningState/failed/{code}"),
            _ => format!("ProvisioningState/{}", vm.state().to_lowercase()),
        };
        let power = if vm.running { "PowerState/running" } else { "PowerState/deallocated" };
        json!({
            "platformUpdateDomain": 0,
            "platformFaultDomain": vm.properties()["platformFaultDomain"].as_u64().unwrap_or_default(),
            "computerName": vm.properties()["osProfile"]["computerName"],
            "statuses": [{"code": provisioning, "level": "Info", "time": TIME}, {"code": power, "level": "Info"}],
        })
    }
}
