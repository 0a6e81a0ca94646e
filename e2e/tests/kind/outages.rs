//! With our processes, or the API server, away.

use egress_e2e::cloud::text;
use serde_json::json;

use crate::lab::*;
use crate::nodes::*;

/// P1, P2 and P6.
#[test]
fn with_every_component_down_traffic_flows_plain_pods_start_and_leftovers_wait_to_be_collected() {
    let test = Test::start("down");
    test.apply(&[test.gateway("gw", json!({}))]);
    let prefix = test.prefix("gw");
    test.start_pods(&[test.pod("stays", Some("gw")), test.pod("goes", Some("gw"))]);
    let report = || test.system(&["get", "gatewaystatuses", "-o", "jsonpath={.items[*].spec}"]);
    let (report_before, uid) = (report(), test.get("sgc/gw")["metadata"]["uid"].clone());

    // Run from the node, because kubectl exec needs the API server.
    let stream = format!(
        "touch /tmp/in /tmp/out; exec 3<>/dev/tcp/{}/7; cat <&3 >>/tmp/out & tail -f /tmp/in | sed -u /^end/q >&3; kill $!",
        test.partner
    );
    let namespace = test.namespace_of("stays");
    lab(&[
        "run",
        "docker",
        "exec",
        "-d",
        test.worker(),
        "ip",
        "netns",
        "exec",
        &namespace,
        "bash",
        "-c",
        &stream,
    ]);
    let echoes = |word: &str| {
        on(test.worker(), &format!("echo {word} >>/tmp/in"));
        eventually(|| try_on(test.worker(), &format!("grep {word} /tmp/out")));
    };
    echoes("before");

    let stopped = test.stop(&["controller", "gateway-agent", "pod-agent"]);
    test.kubectl(&["delete", "pod/goes", "--timeout=60s"]);
    test.apply(&[test.pod_running("waits", Some("gw"), &test.first_act()), test.pod("plain", None)]);
    test.kubectl(&["wait", "pod/plain", "--for=condition=Ready", "--timeout=60s"]);
    test.await_event("waits", "waits for this node's static-egress pod agent");
    for node in test.names("gatewayNodes") {
        let probe = format!(
            "exec 3<>/dev/tcp/127.0.0.1/8082; printf 'GET /gw/{} HTTP/1.0\\r\\n\\r\\n' >&3; head -1 <&3",
            text(&uid)
        );
        assert!(on(node, &probe).contains(" 200 "));
    }
    on(CONTROL_PLANE, "kill -STOP $(pidof kube-apiserver)");
    let while_frozen = std::panic::catch_unwind(|| echoes("during"));
    on(CONTROL_PLANE, "kill -CONT $(pidof kube-apiserver)");
    while_frozen.unwrap();

    drop(stopped);
    assert!(prefix.contains(&test.first_seen_from("waits")));
    echoes("after");
    on(test.worker(), "echo end >>/tmp/in; rm /tmp/out");
    test.await_state_of(&["stays", "waits"]);
    assert_eq!(report(), report_before);
}

/// P13.
#[test]
fn a_deleted_gateways_traffic_is_dropped_and_resumes_when_it_returns() {
    let test = Test::start("return");
    let insist = format!("while :; do curl -sm1 {}; sleep 0.1; done >/dev/null & true", test.partner);
    test.start_pods(&[test.gateway("gw", json!({})), test.pod_running("pod", Some("gw"), &insist)]);
    test.kubectl(&["delete", "sgc/gw"]);
    eventually(|| {
        require(condition(&test.get("podendpoint/pod"), "Ready")["reason"] == "GatewayUnavailable", "ready")
    });
    assert!(test.fetch("pod", test.partner).is_err());

    test.apply(&[test.gateway("gw", json!({}))]);
    assert!(test.prefix("gw").contains(&eventually(|| test.try_seen_from("pod", test.partner))));
}
