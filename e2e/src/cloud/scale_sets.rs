//! Scale sets: their models, sizes and rollouts.

use http::Method;
use serde_json::{Value, json};

use super::nics::ip_configurations;
use super::wire::{
    Call, Refusal, ancestor, children_mut, id_of, items, last_name, named, remove, same, text,
};
use super::{Cloud, Kind, Machine, Resource};

pub const NICS: &str = "networkInterfaceConfigurations";

pub fn is_flexible(set: &Resource) -> bool {
    same(text(&set.properties()["orchestrationMode"]), "Flexible")
}

pub fn model_network(set: &Value) -> &Value {
    &set["properties"]["virtualMachineProfile"]["networkProfile"]
}

pub fn prefix_of(configuration: &Value) -> Option<&str> {
    let public = configuration["properties"].get("publicIPAddressConfiguration")?;
    Some(id_of(&public["properties"]["publicIPPrefix"]))
}

impl Cloud {
    pub(super) fn prepare_scale_set(
        &mut self,
        call: &Call,
        old: &Value,
        body: &mut Value,
    ) -> Result<(), Refusal> {
        let is_flexible = same(text(&body["properties"]["orchestrationMode"]), "Flexible");
        if old.is_null()
            && !is_flexible
            && !(body["sku"].is_object()
                && body["properties"]["virtualMachineProfile"]["osProfile"].is_object())
        {
            return Err(Refusal::invalid("Required parameter 'sku' or 'osProfile' is missing (null)."));
        }
        let unique_id = old["properties"]["uniqueId"].as_str().map(str::to_owned);
        body["properties"]["uniqueId"] = json!(unique_id.unwrap_or_else(|| self.store.guid()));
        if model_network(&call.body).is_null() {
            return Ok(());
        }
        if is_flexible && !old.is_null() && model_network(old).is_null() {
            return Err(Refusal::invalid("A scale set without a virtualMachineProfile cannot be given one."));
        }
        if is_flexible && model_network(&call.body)["networkApiVersion"] != "2020-11-01" {
            return Err(Refusal::invalid("A Flexible scale set's networkProfile needs networkApiVersion."));
        }
        let location = text(&body["location"]).to_owned();
        let network = &mut body["properties"]["virtualMachineProfile"]["networkProfile"];
        remove(network, "networkApiVersion");
        self.check_network_profile(model_network(old), network, &location)?;
        if call.method == Method::PATCH {
            forget_what_patch_cannot_say(network);
        }
        Ok(())
    }

    pub(super) fn check_network_profile(
        &self,
        old: &Value,
        new: &mut Value,
        location: &str,
    ) -> Result<(), Refusal> {
        let nics = new
            .get_mut(NICS)
            .and_then(Value::as_array_mut)
            .filter(|nics| !nics.is_empty() && nics.iter().all(Value::is_object));
        for nic in nics.ok_or_else(|| Refusal::invalid("networkInterfaceConfigurations is missing."))? {
            self.check_ip_configurations(nic, true)?;
            let before = named(&old[NICS], text(&nic["name"]))
                .map_or(&Value::Null, |before| &before["properties"]["ipConfigurations"]);
            for configuration in ip_configurations(nic) {
                let Some(prefix) = prefix_of(configuration) else { continue };
                if !prefix.is_empty() {
                    self.check_prefix(prefix, location)?;
                }
                let previous = named(before, text(&configuration["name"])).and_then(prefix_of);
                let is_swap = previous.is_some_and(|previous| !prefix.is_empty() && !same(previous, prefix));
                if is_swap && !self.switches.unverified.prefix_swaps_in_one_write {
                    return Err(Refusal::new(
                        400,
                        "PropertyChangeNotAllowed",
                        "Changing property 'publicIPPrefix' is not allowed.",
                    ));
                }
            }
        }
        Ok(())
    }

    pub(super) fn apply_scale_set(&mut self, id: &str) -> Result<(), Refusal> {
        let Some(set) = self.store.get(id).cloned() else { return Ok(()) };
        let mut members = self.members(&set);
        let capacity =
            set.body["sku"]["capacity"].as_u64().map_or(members.len(), |capacity| capacity as usize);
        let kind = if is_flexible(&set) { Kind::Vm } else { Kind::Instance };
        for surplus in members.split_off(capacity.min(members.len())) {
            self.destroy(&surplus, kind);
        }
        let spreads =
            !same(text(&set.properties()["upgradePolicy"]["mode"]), "Manual") && kind == Kind::Instance;
        let has_changed =
            set.applied["properties"]["virtualMachineProfile"] != set.properties()["virtualMachineProfile"];
        let mut outcome = if spreads && has_changed { self.upgrade(id, &["*".to_owned()]) } else { Ok(()) };
        for _ in members.len()..capacity {
            outcome = outcome.and(if kind == Kind::Vm {
                self.create_flexible_member(&set)
            } else {
                self.create_instance(&set)
            });
        }
        // The model is in effect even if some instances could not follow it.
        if let Some(set) = self.store.get_mut(id) {
            set.applied = set.body.clone();
        }
        outcome
    }

    /// Oldest first.
    fn members(&self, set: &Resource) -> Vec<String> {
        if is_flexible(set) {
            return self.flexible_members(set.id());
        }
        let mut ids: Vec<_> =
            self.store.under(set.id(), Kind::Instance).map(|instance| instance.id().to_owned()).collect();
        ids.sort_by_key(|id| last_name(id).parse::<u64>().ok());
        ids
    }

    pub(super) fn recount(&mut self, id: &str) {
        let count = self.store.get(id).map(|set| self.members(set).len());
        if let Some(set) = self.store.get_mut(id).filter(|set| set.body["sku"].is_object()) {
            set.body["sku"]["capacity"] = json!(count);
        }
    }

    /// The model replaces whatever was written to the instances themselves.
    pub(super) fn upgrade(&mut self, id: &str, instance_ids: &[String]) -> Result<(), Refusal> {
        let Some(set) = self.store.get(id).cloned() else { return Ok(()) };
        let mut outcome = Ok(());
        for member in self.members(&set) {
            let is_chosen = instance_ids.iter().any(|wanted| wanted == "*" || wanted == last_name(&member));
            let Some(instance) =
                self.store.get(&member).filter(|instance| is_chosen && instance.state() != "Deleting")
            else {
                continue;
            };
            let mut body = instance.body.clone();
            super::instances::take_model(&mut body, &set.body);
            self.store.put(&member, Kind::Instance, body);
            let applied = self.apply_instance(&member);
            self.conclude(&member, &applied);
            outcome = outcome.and(applied);
        }
        outcome
    }

    /// The first of the set's computers that no VM is on.
    pub(super) fn free_machine(&self, member: &str) -> Option<Machine> {
        let taken = self.private_addresses();
        let machines = self.hardware.get(&ancestor(member, 8).to_lowercase())?;
        machines.iter().find(|machine| !taken.contains(&machine.address)).cloned()
    }

    /// A number that no member of the set has had, with gaps such as overprovisioning leaves.
    pub(super) fn next_member_number(&mut self, set: &str) -> u64 {
        let count = self.members_made.entry(set.to_lowercase()).or_default();
        *count += 1;
        (*count - 1) * 3
    }

    pub(super) fn zone_for(set: &Value, number: u64) -> Option<Value> {
        let zones = items(&set["zones"]);
        zones.get((number / 3) as usize % zones.len().max(1)).map(|zone| json!([zone]))
    }
}

/// The PATCH schema has no place for these two.
fn forget_what_patch_cannot_say(network: &mut Value) {
    for nic in network[NICS].as_array_mut().into_iter().flatten() {
        for configuration in children_mut(nic, "ipConfigurations") {
            if let Some(public) =
                configuration.pointer_mut("/properties/publicIPAddressConfiguration/properties")
            {
                ["ipTags", "publicIPAddressVersion"].iter().for_each(|field| remove(public, field));
            }
        }
    }
}
