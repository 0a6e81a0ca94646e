//! Machines that Azure's listings disagree about: one refers to something that another lacks.
//! Nothing is written to such a machine, and what is known of it stands.

use std::collections::BTreeMap;

use serde_json::Value;

use super::{Member, Pool, Shape, Vm, nic_config, primary_nic_id};
use crate::azure::ResourceId;
use crate::azure::json::{self, State, items, text};
use crate::provision::placement::NAME_START;

/// As much of a machine as the listings show.
#[derive(Clone, Debug, Default)]
pub struct Unclear {
    names: Vec<String>,
    primary_ip: String,
}

impl Unclear {
    pub fn is(&self, name: &str, primary_ip: &str) -> bool {
        self.names.iter().any(|own| own.eq_ignore_ascii_case(name))
            || (!primary_ip.is_empty() && self.primary_ip == primary_ip)
    }

    fn of_nic(nic: &Value) -> Self {
        let primary =
            nic_config::primary(items(&nic["properties"]["ipConfigurations"])).unwrap_or(&Value::Null);
        Self { names: Vec::new(), primary_ip: text(&primary["properties"]["privateIPAddress"]).to_owned() }
    }

    fn of_member(member: &Member) -> Self {
        Self { names: vec![member.profile_name.clone()], ..Self::of_nic(&member.nic) }
    }
}

fn our_configurations(nic: &Value) -> impl Iterator<Item = &Value> {
    items(&nic["properties"]["ipConfigurations"])
        .iter()
        .filter(|entry| text(&entry["name"]).starts_with(NAME_START))
}

impl Pool {
    /// `machines` is the listing of instances or VMs, and `covers` says whether a NIC's VM belongs in it.
    pub fn set_aside_unlisted_machines(
        &mut self,
        machines: &[Value],
        nics: &[Value],
        covers: impl Fn(&ResourceId) -> bool,
    ) {
        let is_unlisted =
            |id: &ResourceId| covers(id) && !machines.iter().any(|machine| json::refers_to(machine, id));
        for nic in nics.iter().filter(|nic| our_configurations(nic).next().is_some()) {
            let Some(id) = json::id_of(nic) else { continue };
            let machine = json::id_of(&nic["properties"]["virtualMachine"]).or_else(|| id.instance());
            if machine.as_ref().is_some_and(is_unlisted) {
                self.members.retain(|member| member.nic_config.id != id);
                self.other_nics.retain(|other| other.id != id);
                self.unclear.push(Unclear::of_nic(nic));
            }
        }
        self.exists |= self.model.is_none() && !self.unclear.is_empty();
    }

    /// `vms` are the pool's own, unless it is a Uniform set.
    pub fn set_aside_unlisted_nics<'a>(&mut self, vms: impl Iterator<Item = &'a Value>, nics: &[Value]) {
        let lacks_nic = |member: &mut Member| {
            member.nic.is_null() && member.nic_config.state != State::Failed && member.is_running()
        };
        self.unclear.extend(self.members.extract_if(.., lacks_nic).map(|member| Unclear::of_member(&member)));
        for vm in vms.filter(|vm| json::state(vm) != State::Deleting) {
            if let Some(id) = primary_nic_id(vm).filter(|id| !nics.iter().any(|nic| json::refers_to(nic, id)))
            {
                let name = Vm::read(vm, &Value::Null).map(|vm| vm.machine.name);
                self.unclear.push(Unclear {
                    names: name.into_iter().chain([id.name().to_owned()]).collect(),
                    ..Unclear::default()
                });
                self.exists = true;
            }
        }
    }

    /// `public_ips` are a Uniform set's own, or else those of `group`.
    pub fn set_aside_unlisted_public_ips(
        &mut self,
        public_ips: &BTreeMap<ResourceId, Value>,
        group: &ResourceId,
    ) {
        let lacks_one = |member: &mut Member| {
            let is_covered = |id: &ResourceId| {
                if member.nic_config.shape == Shape::Nic { id.is_within(group) } else { member.is_running() }
            };
            let mut referred = our_configurations(&member.nic)
                .filter_map(|entry| json::id_of(&entry["properties"]["publicIPAddress"]));
            referred.any(|id| is_covered(&id) && !public_ips.contains_key(&id))
        };
        self.unclear.extend(self.members.extract_if(.., lacks_one).map(|member| Unclear::of_member(&member)));
    }
}
