//! The lab itself: a leak check that could not see a wrong address would make every other test empty.

use egress_e2e::cloud::{items, text};
use serde_json::{Value, json};

use crate::lab::*;
use crate::nodes::on;

#[test]
fn the_fabric_drops_and_records_a_source_that_azure_did_not_assign() {
    let test = Test::start("forged");
    let mut pod = test.pod("forger", None);
    pod["spec"]["hostNetwork"] = json!(true);
    pod["spec"]["containers"][0]["securityContext"] = json!({"capabilities": {"add": ["NET_ADMIN"]}});
    test.start_pods(&[pod]);
    let on_node = |script: &str| {
        lab(&[
            "run",
            "docker",
            "exec",
            text(&test.get("pod/forger")["spec"]["nodeName"]),
            "sh",
            "-ec",
            script,
        ])
    };
    on_node(
        "ip address add 10.224.200.1/32 dev eth0; iptables -t nat -I POSTROUTING -s 10.224.200.1 -j ACCEPT",
    );
    let forged = test.try_kubectl(
        &[
            "exec",
            "forger",
            "--",
            "curl",
            "-sm1",
            "--interface",
            "10.224.200.1",
            &test.other_host.to_string(),
        ],
        "",
    );
    on_node(
        "ip address delete 10.224.200.1/32 dev eth0; iptables -t nat -D POSTROUTING -s 10.224.200.1 -j ACCEPT",
    );
    assert!(forged.is_err());
    assert!(
        sources()
            .iter()
            .any(|seen| seen.source.to_string() == "10.224.200.1" && seen.dropped && seen.packets > 0)
    );
    assert_eq!(test.seen_from("forger", test.other_host), test.shared_address);
}

#[test]
fn a_cut_node_is_silent_until_it_is_restored() {
    let test = Test::start("cut");
    let node = test.names("gatewayNodes")[0];
    let connect = format!("exec 3<>/dev/tcp/{}/80", test.other_host);
    let reaches_out =
        || try_lab(&["run", "docker", "exec", node, "timeout", "1", "bash", "-c", &connect], "").is_ok();
    lab(&["node", "cut", node]);
    let while_cut = reaches_out();
    lab(&["node", "restore", node]);
    assert_eq!((while_cut, reaches_out()), (false, true));
    assert!(try_lab(&["node", "cut", "no-such-node"], "").unwrap_err().contains("no node no-such-node"));
}

#[test]
fn the_default_lab_is_as_strict_as_aks_and_has_the_readmes_values() {
    let test = Test::start("strict");
    let nodes = test.get("nodes");
    assert!(items(&nodes["items"]).iter().all(|node| node["spec"]["podCIDRs"].is_null()));
    assert!(!test.kubectl(&["api-resources", "-o=name"]).contains("mutatingadmissionpolicies"));
    assert!(on(test.worker(), "iptables-save -t nat").contains("KUBE-SVC-"));
    let gateway_node = test.names("gatewayNodes")[0];
    let untaint = test.try_kubectl(&["taint", "node", gateway_node, "kubeegressgateway.azure.com/mode-"], "");
    assert!(untaint.unwrap_err().contains("belongs to the AKS node pool"));

    let resources = azure_resources();
    assert!(!resources.to_string().contains("aks-managed-gatewayIPPrefixSize"));
    let balanced = items(&resources).iter().filter(|resource| {
        resource["instanceId"].is_string() && resource.to_string().contains("kubernetes-internal")
    });
    let balanced = Vec::from_iter(balanced.map(|vm| text(&vm["properties"]["osProfile"]["computerName"])));
    assert_eq!(balanced, test.names("workers"));

    let values: Value = serde_json::from_str(&test.helm("get values", &["-o=json"], "")).unwrap();
    assert_eq!(values["gatewayControllerManager"]["workloadIdentityClientId"], test.info["clientId"]);
    assert_eq!(
        values["config"]["azureCloudConfig"],
        json!({"resourceManagerEndpoint": "https://10.224.0.2"})
    );
}

#[test]
fn commands_pass_input_and_failure_on() {
    assert_eq!(try_lab(&["run", "cat"], "piped").unwrap(), "piped");
    assert!(try_lab(&["run", "false"], "").is_err());
    let missing = egress_e2e::seed::network_id("loadBalancers", "none?api-version=2024-03-01");
    assert!(try_lab(&["arm", "GET", &missing], "").unwrap_err().contains("ResourceNotFound"));
}
