//! The controller's reading of replies recorded from real Azure, and of replies of any shape.

use proptest::prelude::*;
use serde_json::{Value, json};

use super::*;
use crate::azure::arbitrary::{damaged, misshapen, seeded, spelling};
use crate::azure::json::{items, text};
use crate::azure::view::View;

fn read<V: View>(documents: &[Value]) -> Vec<Resource<V>> {
    documents.iter().cloned().filter_map(Resource::read).collect()
}

/// `None`, with a notice, where the recordings are not beside the checkout.
fn sample(name: &str) -> Option<Value> {
    let manifest = std::env::var("CARGO_MANIFEST_DIR").unwrap();
    let Ok(text) = std::fs::read_to_string(format!("{manifest}/../../shared/arm-samples/{name}.json")) else {
        eprintln!("skipped: the recorded reply {name} is not in ../shared/arm-samples");
        return None;
    };
    Some(serde_json::from_str(&text).unwrap())
}

#[test]
fn a_vm_pools_id_is_the_one_that_upstream_derives() {
    assert_eq!(vm_pool_reference("gwpool").id, "0ac85383-8182-3559-8e40-dd91da42e59e");
}

#[test]
fn reads_a_recorded_uniform_set() {
    let (Some(set), Some(mut instances), Some(view)) =
        (sample("vmss-uniform-get"), sample("vmssvm-list"), sample("vmssvm-instanceview"))
    else {
        return;
    };
    instances["value"][0]["properties"]["instanceView"] = view;
    let pool = Pool::uniform(&Resource::read(set.clone()).unwrap(), &read(items(&instances["value"])), &[]);
    let model = pool.model.unwrap();
    assert_eq!(model.subnet().unwrap().name(), "subnet1");
    let machine = &pool.members[0].vm.as_ref().unwrap().machine;
    let expected = Machine {
        name: "vmss000000".into(),
        fault_domain: Some(0),
        vm_size: "Standard_D2s_v3".into(),
        power_state: "running".into(),
        provisioning_state: "Succeeded".into(),
        ..Machine::default()
    };
    assert_eq!(*machine, expected);

    let body = model.unchanged_body().unwrap();
    let profile = &set["properties"]["virtualMachineProfile"]["networkProfile"];
    assert_eq!(
        body,
        json!({"location": "eastus2", "properties": {"virtualMachineProfile": {"networkProfile": profile}}})
    );
}

#[test]
fn finds_addresses_and_pools_on_a_recorded_instance_nic() {
    let Some(nics) = sample("vmssnic-list-instance") else { return };
    let nic = &nics["value"][0];
    let instance = json!({
        "id": text(&nic["properties"]["virtualMachine"]["id"]).to_uppercase(),
        "properties": {"networkProfileConfiguration": {"networkInterfaceConfigurations": [nic]}},
    });
    let member = Pool::uniform(
        &Resource::read(json!({"id": VM})).unwrap(),
        &read(&[instance]),
        &read(items(&nics["value"])),
    )
    .members
    .remove(0);
    assert_eq!(member.primary_ip(), Some(Ipv4Addr::new(10, 0, 0, 5)));
    assert_eq!(member.nic_config.backend_pools().filter(|pool| member.is_in(pool)).count(), 4);
}

#[test]
fn a_recorded_nic_goes_back_with_every_field() {
    let (Some(mut vm), Some(nic)) = (sample("vm-get"), sample("nic-get-two-ipconfigs")) else { return };
    vm["tags"] = json!({"AKS-managed-poolName": "GwPool"});
    vm["properties"]["networkProfile"]["networkInterfaces"][0]["id"] = nic["id"].clone();
    let member =
        Pool::of_vms("gwpool", &read(&[vm]), &[], &read(std::slice::from_ref(&nic))).members.remove(0);
    assert_eq!(
        (member.profile_name.as_str(), member.primary_ip()),
        ("nic0d31894433", Some(Ipv4Addr::new(10, 0, 0, 4)))
    );
    assert_eq!(member.nic_config.unchanged_body(), Some(nic));
}

const VM: &str = "/subscriptions/s/resourceGroups/g/providers/Microsoft.Compute/virtualMachines/vm";

/// Has the fields of a scale set, an instance, a VM and a NIC at once.
fn any_resource() -> Value {
    let list = json!([{"name": "first", "properties": {"primary": true, "privateIPAddress": "10.0.0.4"}}]);
    let profile = json!({"networkInterfaceConfigurations": [{"name": "nic", "properties": {"ipConfigurations": list}}]});
    json!({"id": VM, "zones": ["1"], "tags": {POOL_NAME_TAG: "pool", PREFIX_SIZE_TAG: "30"}, "properties": {
        "ipConfigurations": list, "networkProfileConfiguration": profile, "virtualMachineProfile": {"networkProfile": profile},
        "networkProfile": {"networkInterfaces": [{"id": VM}]},
        "instanceView": {"platformFaultDomain": 0, "statuses": [{"code": "PowerState/running"}]},
    }})
}

fn node(provider_id: &str) -> Node {
    Node { name: "node".to_owned(), provider_id: provider_id.to_owned(), ..Node::default() }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn tags_and_provider_ids_read_the_same_in_any_spelling(
        keys in (spelling(POOL_NAME_TAG), spelling(PREFIX_SIZE_TAG)),
        name in spelling("pool"),
        size in spelling("30"),
        id in spelling(VM),
    ) {
        let mut resource = any_resource();
        resource["tags"] = json!({keys.0.trim(): name, keys.1.trim(): size});
        let all = [resource];
        let pool = Pool::of_vms("pool", &read(&all), &read(&all), &read(&all));
        prop_assert_eq!(pool.prefix_length, Some(30));
        let nodes = [node(&format!("azure://{}", id.trim_start()))];
        prop_assert!(pool.members[0].node(&nodes).is_some());
    }

    #[test]
    fn no_reply_or_provider_id_causes_a_panic(resource in misshapen(any_resource()), provider_id in damaged(&format!("azure://{VM}"))) {
        let all = [resource];
        let (Some(set), vms, nics) = (read(&all).pop(), read(&all), read(&all)) else { return Ok(()) };
        for pool in [Pool::uniform(&set, &vms, &nics), Pool::flexible(&set, &vms, &nics), Pool::of_vms("pool", &vms, &vms, &nics)] {
            prop_assert!(pool.prefix_length.is_none_or(|length| (1..=31).contains(&length)));
            for nic_config in pool.nic_configs() {
                nic_config.unchanged_body();
            }
            for member in &pool.members {
                member.primary_ip();
                member.node(&[node(&provider_id)]);
            }
        }
    }
}
