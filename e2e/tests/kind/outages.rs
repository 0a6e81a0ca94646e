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

    let stream = test.stream("stays");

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
    let frozen = freeze_api_server();
    stream.echoes();
    drop(frozen);

    drop(stopped);
    assert!(prefix.contains(&test.first_seen_from("waits")));
    stream.echoes();
    test.await_state_of(&["stays", "waits"]);
    assert_eq!(report(), report_before);
}
