//! The plugin and the real agent, called by hand in orders that a runtime takes only now and then.

use std::net::Ipv4Addr;

use egress_common::names::GATEWAY_ANNOTATION;
use serde_json::{Value, json};

use crate::lab::*;
use crate::nodes::*;

/// Calls the plugin for a sandbox of our own making, on a network that the runtime does not use.
fn cni(test: &Test, command: &str, id: &str, pod: &str, address: &str) -> Result<String, String> {
    let input = json!({
        "cniVersion": "1.1.0", "name": "by-hand", "type": "egress-cni", "cni.dev/valid-attachments": [{"containerID": id}],
        "runtimeConfig": {"io.kubernetes.cri.pod-annotations": {GATEWAY_ANNOTATION: "gw"}},
        "prevResult": {"ips": [{"address": format!("{address}/24")}]},
    });
    let script = format!(
        "[ {command} != ADD ] || [ -e /var/run/netns/{id} ] || ip netns add {id}
        CNI_COMMAND={command} CNI_CONTAINERID={id} CNI_NETNS=/var/run/netns/{id} CNI_IFNAME=eth0 \
        CNI_ARGS='K8S_POD_NAMESPACE={};K8S_POD_NAME={pod}' {PLUGIN} <<<'{input}'",
        test.namespace
    );
    try_on(test.worker(), &script)
}

fn contents(test: &Test, id: &str) -> String {
    on(
        test.worker(),
        &format!(
            "ip -n {id} -o link | cut -d: -f2; ip -n {id} rule | grep -o 8739 || true; ip netns exec {id} nft list tables"
        ),
    )
}

/// Bound to the worker, but it never starts, so it has no sandbox but ours.
fn stuck_pod(test: &Test, name: &str) -> Value {
    let mut pod = test.pod(name, Some("gw"));
    pod["spec"]["nodeName"] = json!(test.worker());
    pod["spec"]["volumes"] = json!([{"name": "none", "configMap": {"name": "none"}}]);
    pod["spec"]["containers"][0]["volumeMounts"] = json!([{"name": "none", "mountPath": "/none"}]);
    pod
}

#[test]
fn late_repeated_and_failing_calls_harm_no_other_pod_and_leave_nothing() {
    let test = Test::start("calls");
    test.apply(&[test.gateway("gw", json!({})), test.gateway("other", json!({}))]);
    test.apply(&["web", "collected", "unanswered"].map(|name| stuck_pod(&test, name)));
    let (prefix, other_prefix) = (test.prefix("gw"), test.prefix("other"));
    let frontend = test.get("sgc/gw")["status"]["gatewayServerProfile"]["ip"].as_str().unwrap().to_owned();

    std::thread::scope(|scope| {
        // No gateway admits a pod with this address, so the call runs into its deadline.
        let unanswered = scope.spawn(|| cni(&test, "ADD", "unanswered", "unanswered", &frontend));

        for _ in 0..2 {
            cni(&test, "ADD", "old", "web", "10.244.200.1").unwrap();
        }
        cni(&test, "CHECK", "old", "web", "10.244.200.1").unwrap();
        test.kubectl(&["delete", "pod/web"]);
        test.apply(&[test.pod_running("web", Some("gw"), &test.first_act())]);
        assert!(prefix.contains(&test.first_seen_from("web")));
        for _ in 0..2 {
            cni(&test, "DEL", "old", "web", "10.244.200.1").unwrap();
        }
        assert_eq!(contents(&test, "old"), " lo\ntable inet static-egress\n");
        assert!(prefix.contains(&test.seen_from("web", test.partner)));

        let address: Ipv4Addr = test.pod_address("web").parse().unwrap();
        test.kubectl(&["delete", "pod/web"]);
        let previous = Ipv4Addr::from_bits(address.to_bits() - 1);
        on(test.worker(), &format!("printf {previous} >/var/lib/cni/networks/azure/last_reserved_ip.0"));
        test.apply(&[test.pod_running("heir", Some("other"), &test.first_act())]);
        assert!(other_prefix.contains(&test.first_seen_from("heir")));
        assert_eq!(test.pod_address("heir"), address.to_string());

        assert!(unanswered.join().unwrap().unwrap_err().contains("is ready but does not answer"));
        assert_eq!(contents(&test, "unanswered"), " lo\n");
    });

    cni(&test, "ADD", "collected", "collected", "10.244.200.2").unwrap();
    cni(&test, "GC", "collected", "", "").unwrap();
    assert!(contents(&test, "collected").contains("wg"));
    cni(&test, "GC", "another", "", "").unwrap();
    assert!(!contents(&test, "collected").contains("wg"));
    on(test.worker(), "for id in old unanswered collected; do ip netns delete $id; done");
    cni(&test, "DEL", "collected", "collected", "").unwrap();
    test.await_state_of(&["heir"]);
    assert!(other_prefix.contains(&test.seen_from("heir", test.partner)));
}

#[test]
fn the_socket_and_a_pods_key_are_roots_alone_and_ten_pods_start_with_8192_ranges() {
    let test = Test::start("private");
    let ranges = Vec::from_iter((0..8192).map(|index| Ipv4Addr::from_bits(0x6440_0000 + index * 2)));
    test.apply(&[test.gateway("gw", json!({"excludeCidrs": ranges}))]);
    let restarts = || {
        let counts = "--output=jsonpath={.items[*].status.containerStatuses[*].restartCount}";
        test.system(&["get", "pods", "--selector=app.kubernetes.io/component=pod-agent", counts])
    };
    let earlier_restarts = restarts();
    let (prefix, names) = (test.prefix("gw"), Vec::from_iter((0..10).map(|number| format!("pod{number}"))));
    test.start_pods(&Vec::from_iter(
        names.iter().map(|name| test.pod_running(name, Some("gw"), &test.first_act())),
    ));
    assert!(names.iter().all(|name| prefix.contains(&test.first_seen_from(name))));
    assert_eq!(restarts(), earlier_restarts, "a pod agent was killed");

    let modes = on(test.worker(), "cd /var/run/static-egress; stat -c '%U %a' agent.sock pods pods/* | uniq");
    assert_eq!(modes, "root 600\nroot 700\nroot 600\n");
    let key = on(test.worker(), r#"grep -ohP '"key":"\K[^"]*' /var/run/static-egress/pods/*"#);
    let published = test.kubectl(&["get", "podendpoints,pods,events", "-o", "json"])
        + &test.system_logs(&[
            "-l",
            "app.kubernetes.io/name=static-egress",
            "--tail=-1",
            "--max-log-requests=20",
        ]);
    assert!(key.lines().count() == 10 && key.lines().all(|key| !published.contains(key)));
}
