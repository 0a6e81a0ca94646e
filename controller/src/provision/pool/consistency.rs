//! Machines that Azure's listings disagree about: one refers to something that another lacks.
//! Nothing is written to such a machine, and what is known of it stands.

use std::collections::BTreeMap;

use super::{Listed, Member, Pool, Shape, Vm};
use crate::azure::ResourceId;
use crate::azure::json::State;
use crate::azure::view::{Interface, IpConfiguration, Nic, PublicIp, Resource};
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

    fn of_nic(nic: Option<&Interface>) -> Self {
        let primary_ip = nic.and_then(|nic| nic.primary().private_ip).map(|address| address.to_string());
        Self { names: Vec::new(), primary_ip: primary_ip.unwrap_or_default() }
    }

    fn of_member(member: &Member) -> Self {
        Self { names: vec![member.profile_name.clone()], ..Self::of_nic(member.nic.as_deref()) }
    }
}

fn our_configurations(nic: Option<&Interface>) -> impl Iterator<Item = &IpConfiguration> {
    nic.into_iter().flat_map(|nic| &nic.ip_configurations).filter(|entry| entry.name.starts_with(NAME_START))
}

impl Pool {
    /// `machines` is the listing of instances or VMs, and `covers` says whether a NIC's VM belongs in it.
    pub fn set_aside_unlisted_machines(
        &mut self,
        machines: &[Listed],
        nics: &[Resource<Nic>],
        covers: impl Fn(&ResourceId) -> bool,
    ) {
        let is_unlisted = |id: &ResourceId| covers(id) && !machines.iter().any(|machine| machine.id == *id);
        for nic in nics.iter().filter(|nic| our_configurations(nic.interface.as_deref()).next().is_some()) {
            let machine = nic.machine.clone().or_else(|| nic.id.instance());
            if machine.as_ref().is_some_and(is_unlisted) {
                self.members.retain(|member| member.nic_config.id != nic.id);
                self.other_nics.retain(|other| other.id != nic.id);
                self.unclear.push(Unclear::of_nic(nic.interface.as_deref()));
            }
        }
        self.exists |= self.model.is_none() && !self.unclear.is_empty();
    }

    /// `vms` are the pool's own, unless it is a Uniform set.
    pub fn set_aside_unlisted_nics<'a>(
        &mut self,
        vms: impl Iterator<Item = &'a Listed>,
        nics: &[Resource<Nic>],
    ) {
        let lacks_nic = |member: &mut Member| {
            member.nic.is_none() && member.nic_config.state != State::Failed && member.is_running()
        };
        self.unclear.extend(self.members.extract_if(.., lacks_nic).map(|member| Unclear::of_member(&member)));
        for vm in vms.filter(|vm| vm.state != State::Deleting) {
            if let Some(id) = vm.primary_nic.as_ref().filter(|id| nics.iter().all(|nic| nic.id != **id)) {
                let name = Vm::of(vm, &vm.instance_view).machine.name;
                self.unclear.push(Unclear { names: vec![name, id.name().to_owned()], ..Unclear::default() });
                self.exists = true;
            }
        }
    }

    /// `public_ips` are a Uniform set's own, or else those of `group`.
    pub fn set_aside_unlisted_public_ips(
        &mut self,
        public_ips: &BTreeMap<ResourceId, Resource<PublicIp>>,
        group: &ResourceId,
    ) {
        let lacks_one = |member: &mut Member| {
            let is_covered = |id: &ResourceId| {
                if member.nic_config.shape == Shape::Nic { id.is_within(group) } else { member.is_running() }
            };
            let mut referred =
                our_configurations(member.nic.as_deref()).filter_map(|entry| entry.public_ip.as_ref());
            referred.any(|id| is_covered(id) && !public_ips.contains_key(id))
        };
        self.unclear.extend(self.members.extract_if(.., lacks_one).map(|member| Unclear::of_member(&member)));
    }
}
