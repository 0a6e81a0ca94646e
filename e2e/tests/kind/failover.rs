//! Dead and drained nodes, and new keys.

use egress_common::names::{ROTATE_KEY_ANNOTATION, key_secret};
use egress_e2e::cloud::{items, text};
use serde_json::{Value, json};

use crate::lab::*;
use crate::nodes::*;

/// G8.
#[test]
fn a_dead_node_is_left_with_the_controller_and_the_api_server_down() {
    let test = Test::start("dead");
    test.apply(&[test.gateway("gw", json!({}))]);
    test.prefix("gw");
    test.start_pods(&[test.pod("victim", Some("gw"))]);
    let (dead, namespace) = (test.node_of("victim"), test.namespace_of("victim"));
    let before = test.seen_from("victim", test.partner);
    let bystander = (0..).map(|index| format!("bystander{index}")).find(|name| {
        test.start_pods(&[test.pod(name, Some("gw"))]);
        test.node_of(name) != dead
    });
    let (doomed, unaffected) = (test.stream("victim"), test.stream(&bystander.unwrap()));

    let stopped = test.stop(&["controller"]);
    let frozen = freeze_api_server();
    let cut = Undo::after(&["node", "cut", &dead], ("cut", "restore"));
    let after = eventually(|| test.try_seen_from_namespace(&namespace));
    drop((frozen, stopped));
    assert_ne!(after, before);
    let survivor = test.stream("victim");
    doomed.await_reset();
    assert_eq!(test.get("podendpoint/victim")["status"]["gatewayNode"], test.node_with(after));

    drop(cut);
    eventually(|| {
        require(test.try_seen_from("victim", test.partner)? == before, "the load has not evened out")
    });
    survivor.echoes();
    unaffected.echoes();
}

fn status_of(test: &Test, node: &str) -> Value {
    items(&test.get("sgc/gw")["status"]["nodes"]).iter().find(|found| found["name"] == node).unwrap().clone()
}

#[test]
fn kubectl_drain_waits_for_connections_and_spares_the_last_node_and_new_keys_break_nothing() {
    let test = Test::start("drain");
    test.apply(&[test.gateway("gw", json!({}))]);
    test.prefix("gw");
    let insist = format!("while :; do curl -sSm5 {} 2>&1; echo; sleep 0.2; done & true", test.partner);
    test.start_pods(&[test.pod_running("pod", Some("gw"), &insist)]);
    let (first, old) = (test.node_of("pod"), test.stream("pod"));
    let drain =
        |node: &str, timeout: &str| test.try_kubectl(&["drain", node, "--ignore-daemonsets", timeout], "");

    let cordoned = Undo::after(&["run", "kubectl", "cordon", &first], ("cordon", "uncordon"));
    let last =
        eventually(|| Some(test.node_of("pod")).filter(|node| *node != first).ok_or("not moved".into()));
    eventually(|| require(status_of(&test, &first)["drain"]["connections"] == 1, status_of(&test, &first)));
    assert!(drain(&first, "--timeout=2s").unwrap_err().contains("disruption budget"));
    old.echoes();
    drop(old);
    drain(&first, "--timeout=60s").unwrap();
    assert_eq!(status_of(&test, &first)["reason"], "Drained");

    let also_cordoned = Undo::after(&["run", "kubectl", "cordon", &last], ("cordon", "uncordon"));
    eventually(|| require(status_of(&test, &last)["reason"] == "LastNode", status_of(&test, &last)));
    assert!(drain(&last, "--timeout=2s").unwrap_err().contains("disruption budget"));
    drop((also_cordoned, cordoned));
    let prefix = test.prefix("gw");

    let stream = test.stream("pod");
    let survives = |change: &dyn Fn() -> String| {
        let key = || test.get("sgc/gw")["status"]["gatewayServerProfile"]["publicKey"].clone();
        let before = key();
        change();
        eventually(|| require(key() != before, "the key is the same"));
        test.prefix("gw");
        stream.echoes();
    };
    survives(&|| test.kubectl(&["annotate", "sgc/gw", &format!("{ROTATE_KEY_ANNOTATION}=1")]));
    survives(&|| {
        test.system(&["delete", "secret", &key_secret(text(&test.get("sgc/gw")["metadata"]["uid"]))])
    });
    let log = test.kubectl(&["logs", "pod"]);
    assert!(
        log.lines().all(|line| line.parse().is_ok_and(|seen: std::net::Ipv4Addr| prefix.contains(&seen))),
        "{log}"
    );
}
