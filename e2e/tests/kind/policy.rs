//! Egress NetworkPolicy, with `networkPolicy.enforce` on.

use serde_json::{Value, json};

use crate::lab::*;

fn policy(name: &str, egress: Value) -> Value {
    let spec =
        json!({"podSelector": {"matchLabels": {"app": "pod"}}, "policyTypes": ["Egress"], "egress": egress});
    json!({"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": {"name": name}, "spec": spec})
}

struct Enforcing<'a>(&'a Test);

impl Drop for Enforcing<'_> {
    fn drop(&mut self) {
        self.0.set_values("networkPolicy.enforce=false");
    }
}

#[test]
fn policies_hold_from_the_first_packet_and_follow_changes() {
    let test = Test::start("policy");
    test.apply(&[test.gateway("gw", json!({}))]);
    let _enforcing = Enforcing(&test);
    test.set_values("networkPolicy.enforce=true");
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
}
