//! `kubectl egress`, held against what the outside host sees.

use egress_e2e::cloud::{items, text};
use serde_json::{Value, json};

use crate::lab::*;

#[test]
fn explain_gives_the_address_that_the_partner_sees_or_the_fault() {
    let test = Test::start("plugin");
    test.apply(&[test.gateway("gw", json!({"excludeCidrs": [test.other_host.to_string()]}))]);
    test.prefix("gw");
    test.start_pods(&[test.pod("client", Some("gw")), test.pod("plain", None)]);
    let egress = |arguments: &[&str]| {
        try_lab(&[&["run", "kubectl", "egress", "-n", &test.namespace], arguments].concat(), "")
    };
    let (partner, other_host) = (test.partner.to_string(), test.other_host.to_string());
    eventually(|| {
        let report: Value =
            serde_json::from_str(&egress(&["explain", "client", &partner, "-o", "json"])?).unwrap();
        require(report["addresses"] == json!([test.try_seen_from("client", test.partner)?]), report)
    });
    let is_blamed = |pod: &str, host: &str, reason: &str| {
        let answer = egress(&["explain", pod, host]).unwrap_err();
        assert!(answer.contains(&format!("[{reason}]")) && answer.contains("first broken step"), "{answer}");
    };
    is_blamed("plain", &partner, "NoGateway");
    is_blamed("client", &other_host, "NotTunnelled");
    assert_eq!(test.seen_from("client", test.other_host), test.shared_address);

    // These reach the controller through the API server.
    assert_eq!(egress(&["plan"]).unwrap(), "No changes.\n");
    let report: Value = serde_json::from_str(&egress(&["check", "-o", "json"]).unwrap()).unwrap();
    let passed = items(&report["checks"]).iter().filter(|check| check["outcome"] == "ok");
    let passed: Vec<_> = passed.map(|check| text(&check["name"])).collect();
    assert!(["agents", "CNI", "pool", "roles", "key"].iter().all(|name| passed.contains(name)), "{report}");

    test.kubectl(&["delete", "sgc/gw", "--wait=false"]);
    is_blamed("client", &partner, "GatewayNotFound");
}
