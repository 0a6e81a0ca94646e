use egress_common::names::GATEWAY_ANNOTATION;
use egress_e2e::cloud::text;
use egress_e2e::fabric::Visit;
use serde_json::json;

use crate::lab::*;
use crate::nodes::{CONTROL_PLANE, on};

const WEB_SERVER: &str = "echo hello >/tmp/index.html; httpd -h /tmp";

#[test]
fn an_annotated_pod_uses_the_gateway_from_its_first_connection_and_a_plain_pod_does_not() {
    let test = Test::start("first");
    test.apply(&[test.gateway("gw", json!({}))]);
    let prefix = test.prefix("gw");
    test.start_pods(&[test.pod_running("annotated", Some("gw"), &test.first_act()), test.pod("plain", None)]);
    assert!(prefix.contains(&test.first_seen_from("annotated")));
    assert_eq!(test.seen_from("plain", test.other_host), test.shared_address);
    eventually(|| {
        require(
            condition(&test.get("podendpoint/annotated"), "Ready")["status"] == "True",
            "the endpoint is not ready",
        )
    });
    assert_eq!(lab(&["run", "kubectl", "egress", "ips", "-n", &test.namespace]), format!("{prefix}\n"));
}

#[test]
fn two_gateways_on_one_pool_each_give_their_own_prefix() {
    let test = Test::start("two");
    test.apply(&[test.gateway("a", json!({})), test.gateway("b", json!({}))]);
    let (a, b) = (test.prefix("a"), test.prefix("b"));
    assert!(!a.contains(&b) && !b.contains(&a));
    let pods = ["a1", "a2", "a3", "b1", "b2", "b3"];
    test.start_pods(&pods.map(|name| test.pod(name, Some(&name[..1]))));
    for pod in pods {
        let seen = test.seen_from(pod, test.partner);
        assert!(if pod.starts_with('a') { a } else { b }.contains(&seen), "{pod} was seen from {seen}");
    }

    // Behind the leak check's back, which must then object.
    test.kubectl(&["annotate", "--overwrite", "pod/a2", &format!("{GATEWAY_ANNOTATION}=b")]);
    eventually(|| require(b.contains(&test.try_seen_from("a2", test.partner)?), "not moved"));
    let (pod, gateway) = (format!("{}/a2", test.namespace), format!("{}/b", test.namespace));
    assert_eq!(test.strays(), [Visit { pod, gateway }]);
    test.give("a2", Some("b"));

    test.kubectl(&["delete", "sgc/a"]);
    assert!(test.fetch("a1", test.partner).is_err());
    assert!(b.contains(&test.seen_from("b1", test.partner)));
}

#[test]
fn excluded_ranges_leave_by_the_node() {
    let test = Test::start("exclude");
    test.apply(&[test.gateway("gw", json!({"excludeCidrs": [format!(" {}/24 ", test.other_host), ""]}))]);
    let prefix = test.prefix("gw");
    test.start_pods(&[test.pod("pod", Some("gw"))]);
    assert!(prefix.contains(&test.seen_from("pod", test.partner)));
    assert_eq!(test.seen_from("pod", test.other_host), test.shared_address);
}

#[test]
fn with_azure_networking_only_the_listed_ranges_use_the_gateway_and_services_work() {
    let test = Test::start("azure-networking");
    test.apply(&[
        test.gateway("gw", json!({"defaultRoute": "azureNetworking", "excludeCidrs": [test.partner]}))
    ]);
    let prefix = test.prefix("gw");
    test.start_pods(&[test.pod("pod", Some("gw"))]);
    assert!(prefix.contains(&test.seen_from("pod", test.partner)));
    assert_eq!(test.seen_from("pod", test.other_host), test.shared_address);

    assert!(prefix.contains(&test.seen_from_name("pod", 0)));
    assert_eq!(test.seen_from_name("pod", 1), test.shared_address);
}

/// On any of the lab's networks, with no range given in the values.
#[test]
fn names_resolve_and_other_nodes_pods_and_the_api_server_are_reached_directly() {
    let test = Test::start("ranges");
    test.apply(&[test.gateway("gw", json!({}))]);
    let prefix = test.prefix("gw");
    let mut far = test.pod_running("far", None, WEB_SERVER);
    (far["spec"]["nodeName"], far["spec"]["tolerations"]) =
        (json!(CONTROL_PLANE), json!([{"operator": "Exists"}]));
    test.start_pods(&[test.pod("pod", Some("gw")), far]);
    assert!(prefix.contains(&test.seen_from_name("pod", 0)));

    let far = test.pod_address("far");
    assert_eq!(test.link_to("pod", &far), "eth0");
    assert_eq!(test.fetch("pod", &far).unwrap(), "hello\n");
    let tunnel = format!("if!{}", test.link_to("pod", test.partner));
    assert!(
        test.try_kubectl(&["exec", "pod", "--", "curl", "-sSm2", "--interface", &tunnel, &far], "").is_err()
    );
    assert_eq!(
        test.kubectl(&["exec", "pod", "--", "curl", "-sSkm10", "https://kubernetes.default/livez"]),
        "ok"
    );
}

#[test]
fn connections_into_an_annotated_pod_and_within_the_cluster_work() {
    let test = Test::start("inbound");
    let service = |name: &str| json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": name}, "spec": {"type": "NodePort", "externalTrafficPolicy": "Local", "selector": {"app": name}, "ports": [{"port": 80}]}});
    test.apply(&[test.gateway("gw", json!({})), service("annotated"), service("plain")]);
    let prefix = test.prefix("gw");
    on(test.worker(), "sysctl net.ipv4.conf.all.rp_filter=1");
    let mut annotated = test.pod_running("annotated", Some("gw"), WEB_SERVER);
    annotated["spec"]["containers"][0]["readinessProbe"] =
        json!({"httpGet": {"port": 80}, "periodSeconds": 1});
    test.start_pods(&[annotated, test.pod_running("plain", None, WEB_SERVER)]);

    for (from, to) in [("plain", "annotated"), ("annotated", "plain")] {
        let service = test.get(&format!("service/{to}"));
        assert_eq!(eventually(|| test.fetch(from, text(&service["spec"]["clusterIP"]))), "hello\n");
    }
    // The fabric's address is not the cluster's, so the pod's route to it is the tunnel.
    let status = &test.get("pod/annotated")["status"];
    let node_port = &test.get("service/annotated")["spec"]["ports"][0]["nodePort"];
    for target in
        [format!("{}/80", text(&status["podIP"])), format!("{}/{node_port}", text(&status["hostIP"]))]
    {
        let request = format!("exec 3<>/dev/tcp/{target}; printf 'GET / HTTP/1.0\\r\\n\\r\\n' >&3; cat <&3");
        assert!(
            lab(&["run", "docker", "exec", "egress-azure", "timeout", "5", "bash", "-c", &request])
                .ends_with("hello\n")
        );
    }
    assert!(prefix.contains(&test.seen_from("annotated", test.partner)));
}

#[test]
fn a_service_is_reached_at_its_external_and_load_balancer_addresses() {
    let test = Test::start("external");
    let (external, balanced) = ("192.0.2.210", "192.0.2.211");
    let spec = json!({
        "type": "LoadBalancer", "loadBalancerClass": "example.org/none", "externalIPs": [external],
        "selector": {"app": "server"}, "ports": [{"port": 80}],
    });
    test.apply(&[
        json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": "server"}, "spec": spec}),
    ]);
    let status = json!({"status": {"loadBalancer": {"ingress": [{"ip": balanced}]}}});
    test.kubectl(&["patch", "service/server", "--subresource=status", "-p", &status.to_string()]);
    test.start_pods(&[
        test.gateway("gw", json!({})),
        test.pod("pod", Some("gw")),
        test.pod_running("server", None, WEB_SERVER),
    ]);
    for address in [external, balanced] {
        assert_eq!(eventually(|| test.fetch("pod", address)), "hello\n");
    }
}

#[test]
fn a_udp_traceroute_ends_at_its_destination() {
    let test = Test::start("traceroute");
    test.start_pods(&[test.gateway("gw", json!({})), test.pod("pod", Some("gw"))]);
    let partner = test.partner.to_string();
    let hops = test.kubectl(&["exec", "pod", "--", "traceroute", "-n", "-w1", "-q2", "-m6", &partner]);
    assert!(hops.lines().last().unwrap().contains(&format!(" {partner} ")), "{hops}");
}

#[test]
fn ten_megabytes_pass_each_way() {
    let test = Test::start("bulk");
    test.apply(&[test.gateway("gw", json!({}))]);
    test.prefix("gw");
    test.start_pods(&[test.pod("pod", Some("gw"))]);
    let script = format!(
        "head -c 10000000 /dev/urandom >/tmp/out; nc -w 60 {} 7 </tmp/out >/tmp/back; cmp /tmp/out /tmp/back && wc -c </tmp/back",
        test.partner
    );
    assert_eq!(test.kubectl(&["exec", "pod", "--", "sh", "-c", &script]).trim(), "10000000");
}
