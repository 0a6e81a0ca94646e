//! What an AKS cluster may have around us: routes, a proxy, lockdown, a node subnet and GitOps.

use std::net::Ipv4Addr;

use egress_common::names::{
    API_SERVER_ENTRY, CLUSTER_CHANGE_CONFIG_MAP, CLUSTER_CONFIG_MAP, CNI_READY_LABEL,
};
use egress_e2e::cloud::{items, text};
use egress_e2e::seed;
use serde_json::{Value, json};

use crate::lab::*;
use crate::nodes::*;

/// A route in the subnets' table, until this is dropped.
struct Route {
    subnets: [Value; 2],
    table: Value,
}

impl Route {
    fn to_firewall(test: &Test, range: &str) -> Self {
        let subnets =
            [&seed::subnet_id(), text(&test.info["gatewaySubnetId"])].map(|id| arm("GET", id, Value::Null));
        let table = match subnets[0]["properties"]["routeTable"]["id"].as_str() {
            Some(id) => arm("GET", id, Value::Null),
            None => {
                let empty = json!({"location": seed::LOCATION, "properties": {"routes": []}});
                arm("PUT", &seed::network_id("routeTables", "to-the-hub"), empty)
            }
        };
        let mut routed = table.clone();
        let hop = json!({"addressPrefix": range, "nextHopType": "VirtualAppliance", "nextHopIpAddress": "10.250.0.4"});
        routed["properties"]["routes"]
            .as_array_mut()
            .unwrap()
            .push(json!({"name": "hub", "properties": hop}));
        arm("PUT", text(&table["id"]), routed);
        for subnet in &subnets {
            arm("PATCH", text(&subnet["id"]), json!({"properties": {"routeTable": {"id": table["id"]}}}));
        }
        Self { subnets, table }
    }
}

impl Drop for Route {
    fn drop(&mut self) {
        for resource in self.subnets.iter().chain([&self.table]) {
            arm("PUT", text(&resource["id"]), resource.clone());
        }
    }
}

#[test]
fn behind_a_default_route_to_a_firewall_a_gateway_is_not_ready_and_drops_its_traffic() {
    let test = Test::start("route");
    test.start_pods(&[test.gateway("gw", json!({})), test.pod("pod", Some("gw")), test.pod("plain", None)]);
    let prefix = test.prefix("gw");

    let route = Route::to_firewall(&test, "0.0.0.0/0");
    assert!(test.await_unready("SubnetHasDefaultRoute").contains(text(&route.table["name"])));
    assert_eq!(test.seen_from("plain", test.other_host).to_string(), test.info["firewallIp"]);
    eventually(|| require(test.fetch("pod", test.other_host).is_err(), "it still gets out"));

    drop(route);
    assert_eq!(test.prefix("gw"), prefix);
    assert!(prefix.contains(&eventually(|| test.try_seen_from("pod", test.partner))));
}

#[test]
fn behind_a_firewall_verify_says_that_a_private_gateways_address_may_have_been_translated() {
    let test = Test::start("firewall");
    test.apply(&[test.gateway("gw", json!({"provisionPublicIps": false}))]);
    test.serving_on("gw", test.names("gatewayNodes").len());
    test.start_pods(&[test.pod("pod", Some("gw"))]);
    let (_route, firewall) = (Route::to_firewall(&test, "0.0.0.0/0"), text(&test.info["firewallIp"]));
    eventually(|| require(test.try_seen_from("pod", test.other_host)?.to_string() == firewall, "not routed"));

    let verify = format!("kubectl egress verify -n $ns pod http://{} || echo exit $?", test.other_host);
    let answer = test.script(&verify).unwrap();
    assert!(answer.contains(&format!("as {firewall}, which your network may have put in place")), "{answer}");
    assert!(answer.ends_with("exit 2\n"), "{answer}");
}

/// The lab's API server has a node's address, so an outside host stands in for AKS's public one.
#[test]
fn a_public_api_server_is_reached_directly_and_an_earlier_connection_to_it_goes_on() {
    let test = Test::start("api-server");
    test.start_pods(&[test.gateway("gw", json!({})), test.pod("pod", Some("gw"))]);
    let stream = test.stream_to("pod", test.other_host);

    let _stopped = test.stop(&["controller"]);
    let patch = json!({"data": {API_SERVER_ENTRY: format!("{}/32", test.other_host)}});
    test.system(&["patch", "configmap", CLUSTER_CONFIG_MAP, "-p", &patch.to_string()]);
    // A change that does not fit has the agents read the whole list.
    test.system(&["patch", "configmap", CLUSTER_CHANGE_CONFIG_MAP, "-p", r#"{"data": {"to": "other"}}"#]);
    eventually(|| require(test.try_seen_from("pod", test.other_host)? == test.shared_address, "tunnelled"));
    stream.echoes();
}

#[test]
#[ignore = "needs e2e/lab enable http-proxy"]
fn with_an_http_proxy_azure_is_reached_and_drains_are_guarded() {
    let test = Test::start("proxy");
    test.start_pods(&[test.gateway("gw", json!({})), test.pod("pod", Some("gw"))]);
    assert!(test.prefix("gw").contains(&test.seen_from("pod", test.partner)));
    for node in test.names("gatewayNodes") {
        assert!(test.guard_on(node)["spec"].to_string().contains("HTTPS_PROXY"));
    }
    // The controller keeps its connection, and this is the proxy's port.
    eventually(|| try_on("egress-azure", "ss -Htn state established sport = :3128 | grep ."));
}

#[test]
#[ignore = "make test-aks"]
fn lockdown_is_named_and_the_gateway_comes_up_once_it_is_lifted() {
    let test = Test::start("lockdown");
    lab(&["enable", "lockdown"]);
    test.apply(&[test.gateway("gw", json!({}))]);
    let message = test.await_unready("DenyAssignmentAuthorizationFailed");
    let check = try_lab(&["run", "kubectl", "egress", "check"], "");
    edit_fake("directory", |directory| directory["denyAssignments"] = json!([]));
    for advice in [message, check.unwrap_err()] {
        assert!(advice.contains("--nrg-lockdown-restriction-level"), "{advice}");
    }
    test.prefix("gw");
}

#[test]
#[ignore = "needs e2e/lab up --network node-subnet"]
fn a_pod_that_is_given_a_gateways_address_is_reported_and_cannot_send_from_it() {
    let test = Test::start("squatter");
    test.start_pods(&[test.gateway("gw", json!({})), test.pod("pod", Some("gw"))]);
    let (prefix, node) = (test.prefix("gw"), test.node_of("pod"));
    let (address, stream) = (text(&test.status_of(&node)["privateIp"]).to_owned(), test.stream("pod"));

    // Every other address of the NIC is taken, so the next pod gets the gateway's.
    let others = format!(
        r#"mkdir -p /var/lib/cni/networks/azure; cd /var/lib/cni/networks/azure; exec 3<>/dev/tcp/10.224.0.2/8081
        printf 'GET / HTTP/1.0\r\n\r\n' >&3; grep -oP 'rangeStart":"\K[^"]*' <&3 | grep -vxF {address}"#
    );
    on(&node, &format!("{others} | xargs touch"));
    let insist =
        format!("while :; do curl -sm1 {} || printf none; echo; sleep 0.1; done & true", test.other_host);
    let mut squatter = test.pod_running("squatter", None, &insist);
    (squatter["spec"]["nodeName"], squatter["spec"]["tolerations"]) =
        (json!(node), json!([{"operator": "Exists"}]));
    test.start_pods(&[squatter]);
    on(&node, &format!("{others} | xargs rm"));
    assert_eq!(test.pod_address("squatter"), address);

    eventually(|| {
        let status = test.get("sgc/gw")["status"].to_string();
        require(status.contains(&format!("{}/squatter", test.namespace)), status)
    });
    stream.echoes();
    assert!(prefix.contains(&test.seen_from("pod", test.partner)));
    let log = eventually(|| {
        let log = test.kubectl(&["logs", "squatter"]);
        require(log.lines().count() > 3, &log).map(|()| log)
    });
    assert!(
        !log.lines().any(|line| line.parse::<Ipv4Addr>().is_ok_and(|seen| prefix.contains(&seen))),
        "{log}"
    );

    test.kubectl(&["delete", "pod/squatter"]);
    test.prefix("gw");
    stream.echoes();
}

#[test]
#[ignore = "make test-aks"]
fn the_rendered_chart_works_when_applied_and_can_be_removed_without_hooks() {
    let test = Test::start("rendered");
    let (values, namespace) = (test.helm("get values", &["-o=json"], ""), text(&test.info["namespace"]));
    let render = |more: &[&str]| test.helm("template", &[&[chart().as_str(), "-f-"], more].concat(), &values);
    let kubectl = |verb: &str, manifest: &str| {
        try_lab(&["run", "kubectl", "-n", namespace, verb, "-f-"], manifest).unwrap();
    };
    test.helm("uninstall", &["--wait", "--cascade=foreground"], "");

    let outcome = std::panic::catch_unwind(|| {
        kubectl("apply", &render(&[]));
        test.await_rollouts(&["controller", "gateway-agent", "pod-agent"]);
        assert!(
            items(
                &serde_json::from_str::<Value>(&test.system(&["get", "jobs", "-o=json"])).unwrap()["items"]
            )
            .is_empty()
        );
        test.start_pods(&[
            test.gateway("gw", json!({})),
            test.pod_running("pod", Some("gw"), &test.first_act()),
        ]);
        assert!(test.prefix("gw").contains(&test.first_seen_from("pod")));
        test.delete_everything();

        kubectl("apply", &render(&["--set=gatewayCNIManager.removePlugin=true"]));
        for node in [test.worker(), CONTROL_PLANE] {
            eventually(|| try_on(node, "! ls /etc/cni/net.d /opt/cni/bin | grep egress"));
        }
        eventually(|| require(!test.get("nodes").to_string().contains(CNI_READY_LABEL), "still labelled"));
    });
    kubectl("delete", &render(&[]));
    test.start_pods(&[test.pod("plain", None)]);
    test.system(&["wait", "--for=delete", "pods", "--all", "--timeout=60s"]);
    test.helm("install", &[&chart(), "--values", "-", "--wait"], &values);
    outcome.unwrap();
}
