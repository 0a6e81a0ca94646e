//! The plugin's files, label and taint, through an upgrade and `helm uninstall`.

use egress_common::names::{CNI_NOT_READY_TAINT, CNI_READY_LABEL};
use egress_e2e::cloud::text;
use serde_json::json;

use crate::lab::*;
use crate::nodes::*;

/// The two values restart the controller and both agents.
#[test]
fn an_upgrade_disturbs_no_pod_or_file_and_files_that_others_remove_come_back() {
    let test = Test::start("upgrade");
    test.apply(&[test.gateway("gw", json!({}))]);
    test.prefix("gw");
    test.start_pods(&[test.busy_pod("pod", Some("gw"))]);
    let link_to = |address: &str| test.link_to("pod", address);
    let node = test.get(&format!("node/{}", test.names("gatewayNodes")[0]));
    let node_address = text(&node["status"]["addresses"][0]["address"]);
    for address in ["10.96.0.10", node_address, &name_server_pod(), "169.254.20.10", "168.63.129.16"] {
        assert_eq!(link_to(address), "eth0", "{address}");
    }
    // One that an earlier run in this lab is unlikely to have set.
    let number = std::process::id() % 250;
    let exception = format!("192.0.2.{number}");
    assert!(link_to(&exception).starts_with("wg"));
    let (stream, one_node) = (test.stream("pod"), test.seen_from("pod", test.partner));

    let watch = format!(
        "touch /tmp/watching; : >/tmp/gaps; while [ -e /tmp/watching ]; do
            grep -q egress-cni {CONFIGURATION} && echo '{{}}' | CNI_COMMAND=VERSION {PLUGIN} >/dev/null || date >>/tmp/gaps; sleep 0.02
        done"
    );
    lab(&["run", "docker", "exec", "-d", test.worker(), "bash", "-c", &watch]);
    let binary = || on(test.worker(), &format!("stat -c '%i %z' {PLUGIN}"));
    let before = binary();
    let values =
        format!("gatewayCNIManager.exceptionCidrs={{{exception}}},drain.deadlineSeconds={}", 601 + number);
    let settings = ["--reuse-values", "--wait", "--set", &values];
    test.helm("upgrade", &[&[chart().as_str()], &settings[..]].concat(), "");
    eventually(|| require(link_to(&exception) == "eth0", "still in the tunnel"));
    test.await_rollouts(&["controller", "gateway-agent", "pod-agent"]);
    assert_ne!(binary(), before);
    stream.echoes();
    test.trail("pod").turns_to(one_node);
    assert_eq!(on(test.worker(), "rm /tmp/watching; cat /tmp/gaps"), "");

    on(
        test.worker(),
        &format!("rm {CONFIGURATION} {PLUGIN}; cd /etc/cni/net.d; cp 10-azure.conflist 00-other.conflist"),
    );
    let first_has_us =
        format!("test -x {PLUGIN}; cd /etc/cni/net.d; grep egress-cni -- $(LC_ALL=C ls | head -1)");
    eventually(|| try_on(test.worker(), &first_has_us));
    test.start_pods(&[test.pod_running("later", Some("gw"), &test.first_act())]);
    on(test.worker(), "rm /etc/cni/net.d/00-other.conflist");
    assert!(test.prefix("gw").contains(&test.first_seen_from("later")));
    eventually(|| {
        require(
            on(test.worker(), "ls /etc/cni/net.d") == "01-egressgateway.conflist\n10-azure.conflist\n",
            "more files",
        )
    });
}

#[test]
fn uninstalling_removes_the_plugin_and_our_taint_and_keeps_every_gateway_and_prefix() {
    let test = Test::start("uninstall");
    test.apply(&[test.gateway("gw", json!({}))]);
    let (prefix, azure) = (test.prefix("gw"), azure_resources());
    // No pod agent runs there, so only the hook can remove this one.
    test.create(&[json!({
        "apiVersion": "v1", "kind": "Node", "metadata": {"name": "unserved"},
        "spec": {"taints": [{"key": CNI_NOT_READY_TAINT, "value": "true", "effect": "NoSchedule"}]},
    })]);
    let values = test.helm("get values", &["-o", "json"], "");

    test.helm("uninstall", &["--wait", "--cascade=foreground"], "");
    let left = std::panic::catch_unwind(|| {
        for node in [test.worker(), CONTROL_PLANE, test.names("gatewayNodes")[0]] {
            assert_eq!(on(node, "ls /etc/cni/net.d /opt/cni/bin | grep egress || true"), "");
        }
        assert_eq!(test.system(&["get", "pods", "-o=name"]), "");
        let nodes = test.get("nodes").to_string();
        assert!(!nodes.contains(CNI_NOT_READY_TAINT) && !nodes.contains(CNI_READY_LABEL));
        eventually(|| {
            let webhooks = test.kubectl(&["get", "mutatingwebhookconfigurations", "-o=name"]);
            require(!webhooks.contains("static-egress"), webhooks)
        });
        test.start_pods(&[test.pod("plain", None)]);
        assert_eq!(test.seen_from("plain", test.other_host), test.shared_address);
        assert_eq!(test.get("sgc/gw")["status"]["egressIpPrefix"], prefix.to_string());
        assert_eq!(azure_resources(), azure);
    });
    test.kubectl(&["delete", "node/unserved", "--ignore-not-found"]);
    test.helm("install", &[&chart(), "--values", "-", "--wait"], &values);
    left.unwrap();

    test.start_pods(&[test.pod_running("again", Some("gw"), &test.first_act())]);
    assert!(prefix.contains(&test.first_seen_from("again")));
}
