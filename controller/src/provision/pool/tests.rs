//! The controller's reading of replies recorded from real Azure.

use serde_json::json;

use super::*;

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
    let pool = Pool::uniform(&set, items(&instances["value"]), &[]);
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

    let body = model.rewrite(model.ip_configurations().to_vec()).body.unwrap();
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
    let member = Pool::uniform(&Value::Null, &[instance], items(&nics["value"])).members.remove(0);
    assert_eq!(member.primary_ip(), Some(Ipv4Addr::new(10, 0, 0, 5)));
    assert_eq!(member.carrier.backend_pools().filter(|pool| member.is_in(pool)).count(), 4);
}

#[test]
fn a_recorded_nic_goes_back_with_every_field() {
    let (Some(mut vm), Some(nic)) = (sample("vm-get"), sample("nic-get-two-ipconfigs")) else { return };
    vm["tags"] = json!({"AKS-managed-poolName": "GwPool"});
    vm["properties"]["networkProfile"]["networkInterfaces"][0]["id"] = nic["id"].clone();
    let member = Pool::of_vms("gwpool", &[vm], &[], std::slice::from_ref(&nic)).members.remove(0);
    assert_eq!(
        (member.profile_name.as_str(), member.primary_ip()),
        ("nic0d31894433", Some(Ipv4Addr::new(10, 0, 0, 4)))
    );
    assert_eq!(member.carrier.rewrite(member.carrier.ip_configurations().to_vec()).body, Some(nic));
}
