//! The addresses that Azure CNI gives to pods on a node subnet: the secondary ones of the nodes' NICs.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use futures::future::{join_all, try_join_all};

use super::client::is_absent;
use super::view::{Machine, Nic, Resource};
use super::{Arm, Collection, Error, Kind, ResourceId};

/// How the name of every gateway's ipConfiguration starts.
const GATEWAY_CONFIGURATION: &str = "egressgateway-";

/// Each provider id's addresses, or why they are unknown. A machine that is gone, or not Azure's, has none.
/// It takes one listing for each scale set, and one for each resource group of plain VMs.
pub async fn pod_addresses(
    arm: &Arm,
    provider_ids: &[String],
) -> BTreeMap<String, Result<Vec<IpAddr>, String>> {
    let mut found = BTreeMap::new();
    let mut by_parent: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for provider_id in provider_ids {
        let Some(vm) = ResourceId::from_provider_id(provider_id) else {
            found.insert(provider_id.clone(), Ok(Vec::new()));
            continue;
        };
        let parent = if vm.kind() == Some(Kind::Instance) { vm.root() } else { vm.group() };
        by_parent.entry(parent).or_default().push((provider_id, vm));
    }
    let listings = by_parent
        .iter()
        .map(|(parent, nodes)| list_nics(arm, parent, nodes.iter().map(|(_, vm)| vm).collect()));
    for (nics, nodes) in join_all(listings).await.iter().zip(by_parent.values()) {
        for (provider_id, vm) in nodes {
            let addresses = nics.as_ref().map(|nics| secondary_addresses(nics, vm));
            found.insert((*provider_id).clone(), addresses.map_err(ToString::to_string));
        }
    }
    found
}

/// Lists at least the NICs of `vms`, which are all in one scale set or resource group.
async fn list_nics(
    arm: &Arm,
    parent: &ResourceId,
    vms: Vec<&ResourceId>,
) -> Result<Vec<Resource<Nic>>, Error> {
    if parent.kind() == Some(Kind::ScaleSet) {
        return match arm.list(Collection::ScaleSetNics(parent.clone())).await {
            Err(error) if is_absent(&error) && arm.get::<()>(parent).await?.is_none() => Ok(Vec::new()),
            listed => listed,
        };
    }
    let mut nics = arm.list(Collection::Nics(parent.clone())).await?;
    if vms.iter().any(|vm| !nics.iter().any(|nic| belongs_to(nic, vm))) {
        // A NIC need not be in its VM's group.
        let listed = arm.list::<Machine>(Collection::Vms(parent.clone())).await?;
        let groups: BTreeSet<_> = listed
            .iter()
            .filter(|found| vms.iter().any(|vm| found.id == **vm))
            .flat_map(|found| &found.nics)
            .filter_map(|nic| Some(nic.group()).filter(|group| group != parent))
            .collect();
        let listings = groups.into_iter().map(|group| arm.list(Collection::Nics(group)));
        nics.extend(try_join_all(listings).await?.concat());
    }
    Ok(nics)
}

fn belongs_to(nic: &Resource<Nic>, vm: &ResourceId) -> bool {
    nic.machine.as_ref() == Some(vm)
}

fn secondary_addresses(nics: &[Resource<Nic>], vm: &ResourceId) -> Vec<IpAddr> {
    nics.iter()
        .filter(|nic| belongs_to(nic, vm))
        .map(|nic| nic.ip_configurations())
        // A lone ipConfiguration is the primary one even without the mark.
        .filter(|list| list.len() > 1)
        .flatten()
        .filter(|entry| {
            !entry.is_marked_primary && !entry.name.to_ascii_lowercase().starts_with(GATEWAY_CONFIGURATION)
        })
        .filter_map(|entry| entry.private_ip)
        .collect()
}
