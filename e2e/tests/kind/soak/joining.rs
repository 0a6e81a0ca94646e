//! A second worker that leaves the cluster and joins it anew. The API server may be killed at any step.

use ipnet::Ipv4Net;
use serde_json::json;

use crate::guard::{names, pods_on};
use crate::lab::*;
use crate::nodes::*;

/// The gateway's pods are waiting when it registers, so they race our agent. It is left cordoned.
pub fn join_with_pods_waiting(test: &Test, gateway: &str, prefix: Ipv4Net) {
    let node = test.names("workers")[1];
    let insist = |arguments: &[&str]| eventually(|| test.try_kubectl(arguments, ""));
    let on_it = format!("--field-selector=spec.nodeName={node}");
    insist(&["delete", "node", node, "--ignore-not-found"]);
    insist(&["delete", "pods", "--all-namespaces", &on_it, "--timeout=60s"]);
    on(node, &format!("rm -rf {CONFIGURATION} {PLUGIN} /var/lib/static-egress /var/run/static-egress"));

    let pods = pods_on(test, node, gateway, "joining");
    let list = json!({"apiVersion": "v1", "kind": "List", "items": pods}).to_string();
    eventually(|| test.try_kubectl(&["apply", "-f", "-"], &list));
    on(node, "kill $(pidof kubelet)");
    for pod in names(&pods) {
        let seen = test.first_seen_from(pod);
        assert!(prefix.contains(&seen), "{pod} was seen from {seen}");
    }
    insist(&["cordon", node]);
    names(&pods).for_each(|pod| drop(insist(&["delete", "pod", pod, "--ignore-not-found"])));
}
