//! The instances of Uniform scale sets, and the read-only NICs and public IPs that Azure makes for them.

use serde_json::{Value, json};

use super::nics::ip_configurations;
use super::scale_sets::{NICS, model_network, prefix_of};
use super::wire::{Refusal, ancestor, id_of, items, named, remove, same, text};
use super::{Cloud, Kind, Resource};

const NETWORK: &str = "networkProfileConfiguration";

pub fn take_model(instance: &mut Value, set: &Value) {
    instance["properties"][NETWORK] = model_network(set).clone();
    instance["properties"]["storageProfile"] =
        set["properties"]["virtualMachineProfile"]["storageProfile"].clone();
}

/// Six digits in base 36, in upper case, which a node's name is not.
fn computer_suffix(number: u64) -> String {
    let digit = |place: u32| char::from_digit((number / 36u64.pow(place) % 36) as u32, 36);
    (0..6).rev().filter_map(digit).collect::<String>().to_uppercase()
}

impl Cloud {
    pub(super) fn prepare_instance(&self, old: &Value, body: &mut Value) -> Result<(), Refusal> {
        ["latestModelApplied", "instanceView"]
            .iter()
            .for_each(|derived| remove(&mut body["properties"], derived));
        self.check_network_profile(
            &old["properties"][NETWORK],
            &mut body["properties"][NETWORK],
            text(&old["location"]),
        )
    }

    pub(super) fn create_instance(&mut self, set: &Resource) -> Result<(), Refusal> {
        let number = self.next_member_number(set.id());
        let id = format!("{}/virtualMachines/{number}", set.id());
        let prefix = text(&set.properties()["virtualMachineProfile"]["osProfile"]["computerNamePrefix"]);
        let name = self
            .free_machine(&id)
            .map_or_else(|| format!("{prefix}{}", computer_suffix(number)), |machine| machine.name);
        let nics = items(&model_network(&set.body)[NICS]).iter();
        let nics: Vec<_> =
            nics.map(|nic| json!({"id": format!("{id}/networkInterfaces/{}", text(&nic["name"]))})).collect();
        let size = &set.body["sku"]["name"];
        let mut body = json!({
            "location": set.body["location"], "instanceId": number.to_string(), "sku": {"name": size, "tier": "Standard"},
            "properties": {
                "modelDefinitionApplied": "VirtualMachineScaleSet", "vmId": self.store.guid(), "hardwareProfile": {"vmSize": size},
                "osProfile": {"computerName": name}, "networkProfile": {"networkInterfaces": nics}, "timeCreated": super::vms::TIME,
            },
        });
        take_model(&mut body, &set.body);
        if let Some(zones) = Self::zone_for(&set.body, number) {
            body["zones"] = zones;
        }
        self.store.put(&id, Kind::Instance, body);
        let outcome = self.apply_instance(&id);
        self.conclude(&id, &outcome);
        outcome
    }

    /// Brings the NICs to the configuration. An ipConfiguration that cannot be had stays in the
    /// configuration, with no address.
    pub(super) fn apply_instance(&mut self, id: &str) -> Result<(), Refusal> {
        let Some(instance) = self.store.get(id).cloned() else { return Ok(()) };
        let mut outcome = Ok(());
        for wanted in items(&instance.properties()[NETWORK][NICS]) {
            let nic_id = format!("{}/networkInterfaces/{}", instance.id(), text(&wanted["name"]));
            let old = self.store.get(&nic_id).map_or(Value::Null, |nic| nic.body.clone());
            self.release_public_ips(&nic_id, wanted, instance.running);
            let mut taken = self.private_addresses();
            let mut built = Vec::new();
            for configuration in ip_configurations(wanted) {
                let name = text(&configuration["name"]);
                let own_id = format!("{nic_id}/ipConfigurations/{name}");
                let is_primary =
                    ip_configurations(wanted).len() == 1 || configuration["properties"]["primary"] == true;
                let mut properties = configuration["properties"].clone();
                remove(&mut properties, "publicIPAddressConfiguration");
                properties["primary"] = json!(is_primary);
                let machine = self
                    .free_machine(id)
                    .filter(|_| is_primary)
                    .map(|machine| json!({"privateIPAddress": machine.address}));
                let previous = named(&old["properties"]["ipConfigurations"], name)
                    .map(|previous| &previous["properties"]);
                let assigned =
                    self.assign_private_address(&mut properties, previous.or(machine.as_ref()), &mut taken);
                match assigned
                    .and_then(|()| self.instance_public_ip(&own_id, configuration, instance.running))
                {
                    Ok(public_ip) => {
                        if let Some(public_ip) = public_ip {
                            properties["publicIPAddress"] = json!({"id": public_ip});
                        }
                        built.push(json!({"name": name, "id": own_id, "properties": properties}));
                    }
                    Err(refusal) => outcome = Err(refusal),
                }
            }
            let mut nic = json!({"properties": wanted["properties"]});
            nic["properties"]["ipConfigurations"] = built.into();
            self.touch_linked(&old, &nic);
            self.store.put_applied(&nic_id, Kind::InstanceNic, nic);
        }
        outcome
    }

    fn release_public_ips(&mut self, nic_id: &str, wanted: &Value, running: bool) {
        let is_wanted = |ip: &Resource| {
            let configuration = named(
                &wanted["properties"]["ipConfigurations"],
                super::wire::last_name(ancestor(ip.id(), 14)),
            );
            configuration
                .and_then(prefix_of)
                .is_some_and(|prefix| same(prefix, id_of(&ip.properties()["publicIPPrefix"])))
                && (running || self.switches.unverified.addresses_survive_reimage)
        };
        let unwanted = self.store.under(nic_id, Kind::InstancePublicIp).filter(|ip| !is_wanted(ip));
        for id in unwanted.map(|ip| ip.id().to_owned()).collect::<Vec<_>>() {
            self.store.remove(&id);
        }
    }

    /// The id of the ipConfiguration's public IP, which is made if it should have one.
    fn instance_public_ip(
        &mut self,
        holder: &str,
        configuration: &Value,
        running: bool,
    ) -> Result<Option<String>, Refusal> {
        let Some(prefix) = prefix_of(configuration) else { return Ok(None) };
        let id = format!(
            "{holder}/publicIPAddresses/{}",
            text(&configuration["properties"]["publicIPAddressConfiguration"]["name"])
        );
        if self.store.get(&id).is_none() && running {
            let message = format!("The prefix {prefix} has no free address for the scale set.");
            let address = self
                .free_address(prefix)
                .ok_or_else(|| Refusal::new(200, "PublicIpPrefixOutOfIpAddressesForVMScaleSet", message))?;
            let mut properties = json!({"ipAddress": address, "publicIPAddressVersion": "IPv4", "publicIPAllocationMethod": "Dynamic"});
            if !prefix.is_empty() {
                properties["publicIPPrefix"] = json!({"id": prefix});
            }
            self.store.put_applied(&id, Kind::InstancePublicIp, json!({"properties": properties}));
        }
        Ok(self.store.get(&id).is_some().then_some(id))
    }

    /// A reimage, start or deallocation. A plain VM's NIC keeps its addresses through all of them.
    pub(super) fn restart_member(&mut self, id: &str, running: bool) -> Result<(), Refusal> {
        let Some(member) = self.store.get_mut(id) else { return Ok(()) };
        member.running = running;
        if member.kind != Kind::Instance {
            return Ok(());
        }
        if !self.switches.unverified.addresses_survive_reimage {
            let mut taken = self.private_addresses();
            for mut nic in
                self.store.under(id, Kind::InstanceNic).map(|nic| nic.body.clone()).collect::<Vec<_>>()
            {
                for configuration in super::wire::children_mut(&mut nic, "ipConfigurations") {
                    if configuration["properties"]["primary"] != true {
                        self.assign_private_address(&mut configuration["properties"], None, &mut taken)?;
                    }
                }
                self.store.put_applied(id_of(&nic), Kind::InstanceNic, nic.clone());
            }
        }
        self.apply_instance(id)
    }

    pub(super) fn render_instance(&self, body: &mut Value) {
        let mut latest = body.clone();
        if let Some(set) = self.store.get(ancestor(id_of(body), 8)) {
            take_model(&mut latest, &set.body);
        }
        body["properties"]["latestModelApplied"] = json!(latest == *body);
        body["id"] = json!(super::vms::shout(id_of(body)));
        if body["properties"]["provisioningState"] == "Deleting" {
            [NETWORK, "osProfile"].iter().for_each(|field| remove(&mut body["properties"], field));
        }
    }
}
