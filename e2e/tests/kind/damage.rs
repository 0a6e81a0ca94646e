//! Other software, and other tenants, at work on a running gateway.

use egress_e2e::cloud::text;
use serde_json::json;

use crate::lab::*;
use crate::nodes::*;

/// G1 and G2, while the pod keeps connecting. The lab's nodes masquerade all that they can.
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
        &format!("{in_pod} ip link delete wg0"),
        &format!("{in_pod} ip route show table 8739 | grep wg0"),
    );
    spoil(&gateways, &format!("nft delete {table}"), &format!("nft list {table}"));
    spoil(&gateways, &format!("{inner} nft flush ruleset"), &format!("{inner} nft list {table}"));
    spoil(&gateways, "ip link delete host-gateway", "ip route | grep host-gateway");
    for iptables in ["iptables-nft", "iptables-legacy"] {
        spoil(
            &gateways,
            &format!("{iptables} -P FORWARD DROP"),
            &format!("{iptables} -S FORWARD | grep host-gateway"),
        );
        gateways.iter().for_each(|node| drop(on(node, &format!("{iptables} -P FORWARD ACCEPT"))));
    }
}

/// G4 and G5.
#[test]
fn a_tenant_reaches_no_other_through_its_tunnel_and_takes_nothing_with_an_endpoint() {
    let test = Test::start("tenants");
    test.apply(&[test.gateway("victim", json!({})), test.gateway("rival", json!({}))]);
    let prefix = test.prefix("victim");
    test.prefix("rival");
    let server = "echo hello >/tmp/index.html; httpd -h /tmp";
    test.start_pods(&[
        test.pod("victim", Some("victim")),
        test.pod("rival", Some("rival")),
        test.pod_running("plain", None, server),
    ]);

    let by_tunnel = |host: &str| {
        test.try_kubectl(&["exec", "rival", "--", "curl", "-sSm2", "--interface", "if!wg0", host], "")
    };
    let plain = test.pod_address("plain");
    assert_eq!(test.fetch("rival", &plain).unwrap(), "hello\n");
    assert!(by_tunnel(&test.partner.to_string()).is_ok() && by_tunnel(&plain).is_err());

    let own = test.get("podendpoint/victim")["spec"].clone();
    let any_key = format!("{}=", "A".repeat(43));
    let claim = |name: &str, address: &str, key: &str| {
        let spec =
            json!({"staticGatewayConfiguration": "rival", "podIpAddress": address, "podPublicKey": key});
        json!({"apiVersion": "egressgateway.kubernetes.azure.com/v1alpha1", "kind": "PodEndpoint", "metadata": {"name": name}, "spec": spec})
    };
    test.apply(&[
        claim("everything", "0.0.0.0/0", &any_key),
        claim("its-address", text(&own["podIpAddress"]), &any_key),
        claim("its-key", "10.244.200.1/32", text(&own["podPublicKey"])),
    ]);
    for node in test.names("gatewayNodes") {
        // The last claim harms nobody and is served, so the two before it have been seen.
        eventually(|| try_on(node, &format!("ip -n {GATEWAY_NAMESPACE} route | grep 10.244.200.1")));
    }
    assert!(prefix.contains(&test.seen_from("victim", test.partner)));
    test.kubectl(&["delete", "podendpoints", "everything", "its-address", "its-key"]);
}
