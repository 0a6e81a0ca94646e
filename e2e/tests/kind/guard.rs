//! Gateways' pods on nodes that lack the plugin. Each connects as its first act.

use egress_common::names::{CNI_NOT_READY_TAINT, CNI_READY_LABEL};
use serde_json::{Value, json};

use crate::lab::*;
use crate::nodes::*;

/// One that the scheduler puts on the node, whatever its taints, and one that names the node itself.
pub fn pods_on(test: &Test, node: &str, gateway: &str, prefix: &str) -> [Value; 2] {
    let [mut scheduled, mut pinned] = ["scheduled", "pinned"]
        .map(|way| test.pod_running(&format!("{prefix}-{way}"), Some(gateway), &test.first_act()));
    scheduled["spec"]["tolerations"] = json!([{"operator": "Exists"}]);
    scheduled["spec"]["nodeSelector"] = json!({"kubernetes.io/hostname": node});
    pinned["spec"]["nodeName"] = json!(node);
    [scheduled, pinned]
}

pub fn names(pods: &[Value]) -> impl Iterator<Item = &str> {
    pods.iter().map(|pod| pod["metadata"]["name"].as_str().unwrap())
}

/// Until the pod has the node's own network, and only its guard runs.
fn await_held(test: &Test, pod: &str) {
    eventually(|| {
        let log = test.try_kubectl(&["logs", pod, "-c", "static-egress-guard"], "")?;
        require(log.contains("Waiting for this node's"), log)
    });
    assert_eq!(test.get(&format!("pod/{pod}"))["status"]["phase"], "Pending");
}

/// Also with a pod that was running before the plugin was there.
#[test]
fn on_a_new_or_reimaged_node_a_gateways_pod_sends_nothing_until_it_has_its_tunnel() {
    let test = Test::start("new-node");
    test.apply(&[test.gateway("gw", json!({}))]);
    let prefix = test.prefix("gw");
    let stopped = test.stop(&["pod-agent"]);
    let (reimaged, new) = (test.worker(), CONTROL_PLANE);
    for node in [reimaged, new] {
        on(node, &format!("rm {CONFIGURATION} {PLUGIN} /var/lib/static-egress/scope.json"));
    }
    test.kubectl(&["label", "node", new, &format!("{CNI_READY_LABEL}-")]);
    test.kubectl(&["label", "--overwrite", "node", reimaged, &format!("{CNI_READY_LABEL}=true")]);
    test.kubectl(&["taint", "node", new, &format!("{CNI_NOT_READY_TAINT}=true:NoSchedule")]);

    let held = [pods_on(&test, new, "gw", "new"), pods_on(&test, reimaged, "gw", "reimaged")].concat();
    let [mut by_label, _] = pods_on(&test, new, "gw", "old-label");
    by_label["spec"]["nodeSelector"][CNI_READY_LABEL] = json!("true");
    test.apply(&[&held[..], &[by_label, test.pod("plain", None)]].concat());
    test.kubectl(&["wait", "pod/plain", "--for=condition=Ready", "--timeout=60s"]);
    names(&held).for_each(|pod| await_held(&test, pod));
    test.name_gateway("pod/plain", Some("gw"));
    let stream = test.stream_to("plain", test.other_host);
    let status = try_lab(&["run", "kubectl", "egress", "status", "-n", &test.namespace], "").unwrap_err();
    assert!(status.contains(&format!("{}/plain on {reimaged}", test.namespace)), "{status}");

    drop(stopped);
    for pod in names(&held).chain(["old-label-scheduled"]) {
        assert!(prefix.contains(&test.first_seen_from(pod)), "{pod}");
    }
    assert!(!test.get(&format!("node/{new}"))["spec"].to_string().contains(CNI_NOT_READY_TAINT));
    eventually(|| {
        require(prefix.contains(&test.try_seen_from("plain", test.other_host)?), "still by the node")
    });
    stream.echoes();

    // The agent is ready and its node has the label, but it has not put the file back yet.
    let agent = on(reimaged, "pidof egress-pod-agent");
    let frozen =
        Undo::after(&["run", "docker", "exec", reimaged, "kill", "-STOP", agent.trim()], ("-STOP", "-CONT"));
    on(reimaged, &format!("rm {CONFIGURATION}"));
    let held = pods_on(&test, reimaged, "gw", "no-file");
    test.apply(&held);
    names(&held).for_each(|pod| await_held(&test, pod));
    drop(frozen);
    names(&held).for_each(|pod| assert!(prefix.contains(&test.first_seen_from(pod)), "{pod}"));
}
