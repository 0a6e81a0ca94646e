//! Egress NetworkPolicy.

use std::net::Ipv4Addr;

use serde_json::{Value, json};

use crate::lab::*;
use crate::metrics::scrape;

fn policy(name: &str, egress: Value) -> Value {
    let spec =
        json!({"podSelector": {"matchLabels": {"app": "pod"}}, "policyTypes": ["Egress"], "egress": egress});
    json!({"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": {"name": name}, "spec": spec})
}

struct NotEnforcing<'a>(&'a Test);

impl Drop for NotEnforcing<'_> {
    fn drop(&mut self) {
        self.0.set_values("networkPolicy.enforce=true");
    }
}

/// With the partner's web port among them.
pub fn large_policy(test: &Test, name: &str, blocks: u32, ports: u32) -> Value {
    let block = |index| json!({"ipBlock": {"cidr": format!("{}/32", Ipv4Addr::from_bits(test.partner.to_bits() - 2 * index))}});
    let ports = (0..ports).map(|index| json!({"port": 80 + 2 * index}));
    policy(name, json!([{"to": Value::from_iter((0..blocks).map(block)), "ports": Value::from_iter(ports)}]))
}

#[test]
fn a_huge_policy_works_and_one_past_the_limit_closes_only_its_own_pods() {
    let (test, neighbour) = (Test::start("huge"), Test::start("neighbour"));
    let restarts = || {
        test.system(&[
            "get",
            "pods",
            "-l=app.kubernetes.io/component=pod-agent",
            "-o=jsonpath={..restartCount}",
        ])
    };
    let before = restarts();
    test.create(&[test.gateway("gw", json!({})), large_policy(&test, "huge", 5000, 11_000)]);
    neighbour.apply(&[neighbour.gateway("gw", json!({}))]);
    test.start_pods(&[test.pod_running("pod", Some("gw"), &test.first_act())]);
    assert!(test.prefix("gw").contains(&test.first_seen_from("pod")));
    assert!(test.fetch("pod", test.other_host).is_err());

    test.create(&[large_policy(&test, "more", 5000, 20)]);
    test.await_event("pod", "EgressLimitExceeded");
    assert!(test.fetch("pod", test.partner).is_err());
    neighbour.start_pods(&[neighbour.pod_running("pod", Some("gw"), &test.first_act())]);
    assert!(neighbour.prefix("gw").contains(&neighbour.first_seen_from("pod")));
    test.kubectl(&["delete", "networkpolicy/huge"]);
    eventually(|| test.try_seen_from("pod", test.partner));
    assert_eq!(restarts(), before);
}

#[test]
fn policies_hold_from_the_first_packet_and_follow_changes() {
    let test = Test::start("policy");
    test.apply(&[test.gateway("gw", json!({}))]);
    let prefix = test.prefix("gw");
    let packets_to =
        |host| sources().iter().filter(|seen| seen.destination == host).map(|seen| seen.packets).sum::<u64>();
    let before = [test.partner, test.other_host].map(packets_to);

    // Each round prints which of these were answered: TCP to two hosts, the echo port, and DNS over UDP.
    let (partner, other) = (test.partner, test.other_host);
    let round = format!(
        "curl -sm1 {partner} >/dev/null && echo web & curl -sm1 {other} >/dev/null && echo other &
        echo echo | timeout 1 nc {partner} 7 & timeout 1 nslookup -type=a a.invalid {partner} >/dev/null && echo dns & wait"
    );
    let insist = format!("while :; do echo round $( ({round}) 2>/dev/null | sort); sleep 0.2; done & true");
    test.start_pods(&[policy("deny", json!([])), test.pod_running("pod", Some("gw"), &insist)]);
    let reaches = |expected: &str| {
        eventually(|| {
            let log = test.kubectl(&["logs", "pod", "--tail=1"]);
            require(log.trim() == format!("round {expected}").trim(), log)
        });
    };
    reaches("");
    assert_eq!([partner, other].map(packets_to), before);
    let source = format!("{}/pod", test.namespace);
    assert!(
        scrape(&test).sum("static_egress_policy_denied_packets_total", &[("source_pod", &source)])
            >= Some(4.0)
    );

    // The lab's CNI enforces nothing, so this one gets out by its node until it joins.
    let mut joins = test.pod_running(
        "joins",
        None,
        &format!("while :; do curl -sm1 {other} || echo denied; sleep 0.1; done & true"),
    );
    joins["metadata"]["labels"]["app"] = json!("pod");
    test.start_pods(&[joins]);
    test.name_gateway("pod/joins", Some("gw"));
    let log = eventually(|| {
        let log = test.kubectl(&["logs", "joins"]);
        require(log.ends_with("denied\n"), &log).map(|()| log)
    });
    assert_eq!(log.replace(&test.shared_address.to_string(), "").replace("denied", "").trim(), "");
    test.kubectl(&["delete", "pod/joins"]);
    let before = packets_to(other);

    test.apply_from_manual("Limiting where pods may connect", &test);
    reaches("web");
    assert!(prefix.contains(&test.seen_from("pod", partner)));
    let all_but_partner =
        json!({"to": [{"ipBlock": {"cidr": "0.0.0.0/0", "except": [format!("{partner}/32")]}}]});
    let ports = json!({"ports": [{"protocol": "UDP", "port": 53}, {"port": 1, "endPort": 7}]});
    test.apply(&[policy("more", json!([ports]))]);
    reaches("dns echo web");
    assert_eq!(packets_to(other), before);

    let stream = test.stream("pod");
    test.kubectl(&["delete", "networkpolicy/partner-only"]);
    test.apply(&[policy("more", json!([all_but_partner]))]);
    reaches("other");
    stream.echoes();
    test.kubectl(&["label", "--overwrite", "pod/pod", "app=free"]);
    reaches("dns echo other web");
    assert!(!test.kubectl(&["get", "events"]).contains("NetworkPolicyBypassed"));

    test.kubectl(&["label", "--overwrite", "pod/pod", "app=pod"]);
    reaches("other");
    let _not_enforcing = NotEnforcing(&test);
    test.set_values("networkPolicy.enforce=false");
    reaches("dns echo other web");
    test.await_event("pod", "bypasses the pod's egress NetworkPolicy");
}
