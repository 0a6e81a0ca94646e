use egress_e2e::cloud::{items, text};
use serde_json::json;

use crate::lab::*;

/// What we might have left on each node. kube-proxy's own table comes and goes with Services.
fn node_states(test: &Test) -> Vec<String> {
    let script = "ip -o link | cut -d: -f2; ip -4 -o address | cut -d: -f2-; ip route; ip rule; nft list tables
        ls /var/run/netns /var/run/wireguard /var/run/static-egress/{pods,gateways} 2>&1; ss -Hlun | awk '{print $4}' | sort";
    let nodes = [test.names("gatewayNodes"), test.names("workers")].concat();
    nodes.iter().map(|node| lab(&["run", "docker", "exec", node, "bash", "-c", script])).collect()
}

#[test]
fn deleting_everything_leaves_azure_and_the_nodes_as_they_were() {
    let test = Test::start("clean");
    let secrets =
        || lab(&["run", "kubectl", "get", "secrets", "-n", text(&test.info["namespace"]), "-o", "name"]);
    let nodes_before = eventually(|| {
        let states = node_states(&test);
        require(!states.concat().contains("wg"), "an earlier test's tunnel is still there").map(|()| states)
    });
    let (azure_before, secrets_before) = (azure_resources(), secrets());

    test.apply(&[test.gateway("a", json!({})), test.gateway("b", json!({"provisionPublicIps": false}))]);
    let prefix = test.prefix("a");
    test.start_pods(&[test.pod("a", Some("a")), test.pod("b", Some("b"))]);
    assert!(prefix.contains(&test.seen_from("a", test.partner)));
    assert!(node_states(&test).iter().zip(&nodes_before).all(|(now, before)| now != before));

    test.delete_everything();
    assert_eq!(azure_resources(), azure_before);
    assert_eq!(secrets(), secrets_before);
    assert_eq!(test.kubectl(&["get", "gwlb,gwvm,podep", "-o", "name"]), "");
    eventually(|| {
        let now = node_states(&test);
        require(now == nodes_before, format!("{}\n-- was --\n{}", now.concat(), nodes_before.concat()))
    });
}

#[test]
fn a_connection_outlives_a_restart_of_the_controller_and_both_agents() {
    let test = Test::start("restart");
    test.apply(&[test.gateway("gw", json!({}))]);
    let prefix = test.prefix("gw");
    // Without a request, the agents that start beside it on an emulated node leave it no CPU for many seconds.
    let mut pod = test.busy_pod("pod", Some("gw"));
    pod["spec"]["containers"][0]["resources"] = json!({"requests": {"cpu": "200m"}});
    test.start_pods(&[pod]);
    let (stream, one_node) = (test.stream("pod"), test.seen_from("pod", test.partner));

    let calls_before = lab(&["arm-log"]).lines().count();
    test.system(&["rollout", "restart", "daemonset/static-egress-gateway-probe"]);
    test.system(&[
        "delete",
        "pods",
        "-l",
        "app.kubernetes.io/component in (controller,gateway-agent,pod-agent)",
    ]);
    test.await_rollouts(&["gateway-agent", "gateway-probe", "pod-agent"]);
    eventually(|| {
        require(lab(&["arm-log"]).lines().count() > calls_before, "the new controller has not read Azure")
    });
    stream.echoes();
    test.trail("pod").turns_to(one_node);
    assert!(lab(&["arm-log"]).lines().skip(calls_before).all(|line| line.contains(r#""method":"GET""#)));

    // The new agent still looks after the pod.
    test.apply(&[test.gateway("gw", json!({"excludeCidrs": [test.other_host]}))]);
    eventually(|| {
        require(
            test.try_seen_from("pod", test.other_host)? == test.shared_address,
            "still through the gateway",
        )
    });
    assert!(prefix.contains(&test.seen_from("pod", test.partner)));
}

#[test]
fn the_controller_is_unprivileged_and_secrets_stay_in_our_namespace() {
    let test = Test::start("rights");
    let ours = text(&test.info["namespace"]);
    let may_list_secrets = |component: &str, namespace: &str| {
        let account = format!("--as=system:serviceaccount:{ours}:static-egress-{component}");
        try_lab(&["run", "kubectl", "auth", "can-i", "list", "secrets", "-n", namespace, &account], "")
            .is_ok()
    };
    let components = ["controller", "gateway-agent", "pod-agent"];
    assert_eq!(components.map(|component| may_list_secrets(component, ours)), [true, false, false]);
    assert_eq!(components.map(|component| may_list_secrets(component, &test.namespace)), [false; 3]);

    let status = lab(&[
        "run",
        "kubectl",
        "exec",
        "-n",
        ours,
        "deployment/static-egress-controller",
        "--",
        "cat",
        "/proc/1/status",
    ]);
    assert!(status.contains("Uid:\t65532") && status.contains("CapBnd:\t0000000000000000"), "{status}");
    let pods = lab(&["run", "kubectl", "get", "pods", "-n", ours, "-o", "json"]);
    for pod in items(&serde_json::from_str::<serde_json::Value>(&pods).unwrap()["items"]) {
        assert_eq!(pod["status"]["containerStatuses"][0]["restartCount"], 0, "{}", pod["metadata"]["name"]);
    }
}
