//! What shows that a lab runs on kernel WireGuard. `make test-kernel` takes its other tests from the other modules.

use egress_e2e::cloud::text;
use serde_json::json;

use crate::lab::*;
use crate::nodes::*;

#[test]
#[ignore = "needs e2e/lab up --kernel VERSION"]
fn both_ends_are_the_kernels_own_links_on_cgroup_v2() {
    let test = Test::start("kernel");
    test.apply(&[test.gateway("gw", json!({}))]);
    let prefix = test.prefix("gw");
    test.start_pods(&[test.pod_running("pod", Some("gw"), &test.first_act())]);
    assert!(prefix.contains(&test.first_seen_from("pod")));
    assert!(!test.system(&["get", "daemonsets", "-o=name"]).contains("userspace-wireguard"));

    let gateways = test.names("gatewayNodes").into_iter().map(|node| (node, GATEWAY_NAMESPACE.to_owned()));
    for (node, namespace) in gateways.chain([(test.worker(), test.namespace_of("pod"))]) {
        assert!(on(node, "uname -r").starts_with(&format!("{}.", text(&test.info["kernel"]))));
        assert_eq!(on(node, "stat -fc %T /sys/fs/cgroup"), "cgroup2fs\n");
        assert!(on(node, &format!("ip -n {namespace} link show type wireguard")).contains("wg"));
    }
    // Which the gateway agent turns on from inside its container.
    for node in test.names("gatewayNodes") {
        on(node, "grep '[1-9a-f]' /sys/class/net/host-gateway/queues/rx-0/rps_cpus");
    }
}

/// A container's network namespace may not change it, so only these nodes can show it.
#[test]
#[ignore = "needs e2e/lab up --kernel VERSION"]
fn a_gateway_nodes_connection_table_has_an_entry_for_each_8_kib_of_memory() {
    let test = Test::start("table");
    let number = |node, script| on(node, script).trim().parse::<u32>().unwrap();
    let size = |node| number(node, "sysctl -n net.netfilter.nf_conntrack_max");
    for node in test.names("gatewayNodes") {
        let kibibytes = number(node, "grep MemTotal /proc/meminfo | tr -dc 0-9");
        assert_eq!(size(node), kibibytes / 8);
        assert!(number(node, "sysctl -n net.netfilter.nf_conntrack_buckets") >= size(node));
        assert!(size(node) > size(test.worker()));
    }
}
