//! Other software at work on a running gateway.

use serde_json::json;

use crate::lab::*;
use crate::nodes::*;

/// The pod keeps connecting meanwhile. The lab's nodes masquerade all that they can.
#[test]
fn flushed_rules_deleted_links_and_closed_firewalls_are_repaired_and_nothing_leaks_meanwhile() {
    let test = Test::start("damage");
    let insist = format!("while :; do curl -sm1 {} & sleep 0.05; done >/dev/null & true", test.partner);
    test.start_pods(&[test.gateway("gw", json!({})), test.pod_running("pod", Some("gw"), &insist)]);
    let prefix = test.prefix("gw");
    let works = || assert!(prefix.contains(&eventually(|| test.try_seen_from("pod", test.partner))));
    let spoil = |nodes: &[&str], damage: &str, repaired: &str| {
        nodes.iter().for_each(|node| drop(on(node, damage)));
        nodes.iter().for_each(|node| drop(eventually(|| try_on(node, repaired))));
        works();
    };

    let table = "table inet static-egress";
    let in_pod = format!("ip netns exec {}", test.namespace_of("pod"));
    let inner = format!("ip netns exec {GATEWAY_NAMESPACE}");
    let (worker, gateways) = ([test.worker()], test.names("gatewayNodes"));
    spoil(&worker, &format!("{in_pod} nft flush ruleset"), &format!("{in_pod} nft list {table}"));
    spoil(
        &worker,
        &format!("{in_pod} ip link delete {}", test.link_to("pod", test.partner)),
        &format!("{in_pod} ip route show table 8739 | grep wg"),
    );
    spoil(&gateways, &format!("nft delete {table}"), &format!("nft list {table}"));
    spoil(&gateways, &format!("{inner} nft flush ruleset"), &format!("{inner} nft list {table}"));
    spoil(&gateways, "ip link delete host-gateway", "ip route | grep host-gateway");
    // All that a restart of the node takes.
    let lose_everything = format!(
        "rm /var/run/static-egress/gateways/*; ip netns delete {GATEWAY_NAMESPACE}; nft delete {table}"
    );
    spoil(&gateways, &lose_everything, "test -s /var/run/static-egress/gateways/*");
    for iptables in ["iptables-nft", "iptables-legacy"] {
        spoil(
            &gateways,
            &format!("{iptables} -P FORWARD DROP"),
            &format!("{iptables} -S FORWARD | grep host-gateway"),
        );
        gateways.iter().for_each(|node| drop(on(node, &format!("{iptables} -P FORWARD ACCEPT"))));
    }
}

#[test]
fn a_lost_or_full_state_folder_lifts_no_block_and_stops_no_failover() {
    let test = Test::start("folder");
    test.start_pods(&[test.gateway("gw", json!({})), test.busy_pod("pod", Some("gw"))]);
    let (prefix, mut trail, stream) = (test.prefix("gw"), test.trail("pod"), test.stream("pod"));
    trail.turns_to(prefix);
    let exclude = |address: &str| {
        test.apply(&[test.gateway("gw", json!({"excludeCidrs": [address]}))]);
        eventually(|| require(test.link_to("pod", address) == "eth0", "the edit has not been followed"));
    };
    on(test.worker(), "rm -r /var/run/static-egress/pods");
    exclude("192.0.2.201");
    test.await_state_of(&["pod"]);
    // Now only the kernel knows the pod's key.
    on(
        test.worker(),
        "agent=$(pidof egress-pod-agent); kill -STOP $agent; rm -r /var/run/static-egress/pods; kill -KILL $agent",
    );
    exclude("192.0.2.202");
    test.await_rollouts(&["pod-agent"]);
    stream.echoes();
    trail.holds();

    let (namespace, node) = (test.namespace_of("pod"), test.node_of("pod"));
    {
        let _full = fill_run(test.worker());
        let _cut = Undo::after(&["node", "cut", &node], ("cut", "restore"));
        let other = test.node_with(eventually(|| test.try_seen_from_namespace(&namespace)));
        eventually(|| {
            let status = test.get("podendpoint/pod")["status"].clone();
            require(other != node && status["gatewayNode"] == other, status)
        });
    }
    test.prefix("gw");
}
