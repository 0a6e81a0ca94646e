//! With our processes, or the API server, away.

use egress_e2e::cloud::{items, text};
use serde_json::json;

use crate::lab::*;
use crate::nodes::*;

/// Also with the restart of a node that carries nothing.
#[test]
fn with_every_component_down_traffic_flows_plain_pods_start_and_leftovers_wait_to_be_collected() {
    let test = Test::start("down");
    test.apply(&[test.gateway("gw", json!({"podSelector": {"matchLabels": {"app": "selected"}}}))]);
    let prefix = test.prefix("gw");
    test.start_pods(&[test.pod("stays", Some("gw")), test.pod("goes", Some("gw"))]);
    let report = || test.system(&["get", "gatewaystatuses", "-o", "jsonpath={.items[*].spec}"]);
    let (report_before, uid) = (report(), test.get("sgc/gw")["metadata"]["uid"].clone());

    let stream = test.stream("stays");

    let stopped = test.stop(&["controller", "gateway-agent", "pod-agent"]);
    test.kubectl(&["delete", "pod/goes", "--timeout=60s"]);
    test.apply(&[test.pod_running("waits", Some("gw"), &test.first_act())]);
    test.await_event("waits", "waits for this node's static-egress pod agent");
    let no_webhook = test.stop(&["admission"]);
    test.apply(&[test.pod("plain", None)]);
    test.kubectl(&["wait", "pod/plain", "--for=condition=Ready", "--timeout=60s"]);
    let refusal =
        test.try_kubectl(&["create", "-f", "-"], &test.pod("selected", None).to_string()).unwrap_err();
    assert!(refusal.contains("static-egress-guard is not its first init container"), "{refusal}");
    let probe = format!(
        "exec 3<>/dev/tcp/127.0.0.1/8082; printf 'GET /gw/{} HTTP/1.0\\r\\n\\r\\n' >&3; head -1 <&3",
        text(&uid)
    );
    let probe_says = |node: &str, status: &str| require(on(node, &probe).contains(status), node);
    test.names("gatewayNodes").into_iter().for_each(|node| probe_says(node, " 200 ").unwrap());
    let carrier = test.node_of("stays");
    let spare = test.names("gatewayNodes").into_iter().find(|node| *node != carrier).unwrap();
    on(spare, &format!("rm /var/run/static-egress/gateways/*; ip netns delete {GATEWAY_NAMESPACE}"));
    probe_says(spare, " 503 ").unwrap();
    let frozen = freeze_api_server();
    stream.echoes();
    drop(frozen);

    drop((no_webhook, stopped));
    assert!(prefix.contains(&test.first_seen_from("waits")));
    stream.echoes();
    eventually(|| probe_says(spare, " 200 "));
    test.await_state_of(&["stays", "waits"]);
    eventually(|| require(report() == report_before, report()));

    let in_pod = format!("ip netns exec {}", test.namespace_of("stays"));
    let frozen = freeze_api_server();
    on(test.worker(), &format!("kill -KILL $(pidof egress-pod-agent); {in_pod} nft flush ruleset"));
    eventually(|| try_on(test.worker(), &format!("{in_pod} nft list table inet static-egress")));
    drop(frozen);
    test.await_rollouts(&["pod-agent"]);
    stream.echoes();
}

/// With a DEL for a namespace that has gone, and for a configuration that cannot be read.
#[test]
fn with_the_pod_agent_down_selected_pods_wait_consent_is_enforced_and_changes_are_caught_up() {
    let (host, test) = (Test::start("owner"), Test::start("asleep"));
    let shared = format!("{}/shared", host.namespace);
    host.apply(&[host.gateway("shared", json!({"allowedNamespaces": {}})), host.gateway("gw", json!({}))]);
    let (shared_prefix, prefix) = (host.prefix("shared"), host.prefix("gw"));
    test.start_pods(&[test.pod("guest", Some(&shared))]);
    host.start_pods(&[host.busy_pod("joins", None), host.busy_pod("leaves", Some("shared"))]);
    let (mut joins, mut leaves) = (host.trail("joins"), host.trail("leaves"));
    joins.turns_to(host.shared_address);
    leaves.turns_to(shared_prefix);
    let (stream, guests_stream) = (host.stream_to("joins", host.other_host), test.stream("guest"));

    // A default that names no gateway would keep any captured pod from starting.
    let defaults = [&test.namespace, text(&test.info["namespace"])].map(|name| format!("namespace/{name}"));
    test.name_gateway(&defaults[0], Some(&shared));
    let annotation = format!("{}=none", egress_common::names::GATEWAY_ANNOTATION);
    let unannotate = annotation.replace("=none", "-");
    let _ours =
        Undo::after(&["run", "kubectl", "annotate", &defaults[1], &annotation], (&annotation, &unannotate));
    let is_listed = format!(
        r#"grep -E '"namespaces".*"{}"' /var/lib/static-egress/scope.json"#,
        text(&test.info["namespace"])
    );
    eventually(|| try_on(test.worker(), &is_listed));

    let stopped = test.stop(&["pod-agent"]);
    test.system(&["delete", "pods", "-l", "app.kubernetes.io/component=controller"]);
    for input in [r#"{"cniVersion": "1.0.0", "name": "lab"}"#, "{"] {
        let delete = format!(
            "CNI_COMMAND=DEL CNI_CONTAINERID=gone CNI_NETNS=/var/run/netns/gone {PLUGIN} <<<'{input}'"
        );
        on(test.worker(), &format!("{delete}; {delete}"));
    }
    host.name_gateway("pod/joins", Some("gw"));
    host.name_gateway("pod/leaves", None);
    // The node never hears of this selector, so it is the pod that has to say so.
    host.apply(&[
        host.gateway("gw", json!({"podSelector": {"matchLabels": {"app": "selected"}}})),
        host.gateway("shared", json!({})),
    ]);
    let selected = host.pod_running("selected", None, &host.first_act());
    eventually(|| {
        let admitted =
            host.try_kubectl(&["create", "--dry-run=server", "-o=json", "-f", "-"], &selected.to_string())?;
        require(admitted.contains(egress_common::names::SELECTED_ANNOTATION), admitted)
    });
    host.apply(&[selected, host.pod("plain", None)]);
    test.give("by-default", Some(&shared));
    test.apply(&[test.pod_running("by-default", None, &test.first_act())]);
    host.kubectl(&["wait", "pod/plain", "--for=condition=Ready", "--timeout=60s"]);
    host.await_event("selected", "waits for this node's static-egress pod agent");
    test.await_event("by-default", "waits for this node's static-egress pod agent");
    eventually(|| require(test.fetch("guest", test.partner).is_err(), "the gateway still serves the guest"));
    guests_stream.await_silence();
    test.await_rollouts(&["controller"]);

    host.apply(&[host.gateway("shared", json!({"allowedNamespaces": {}}))]);
    drop(stopped);
    joins.turns_to(prefix);
    leaves.turns_to(host.shared_address);
    stream.echoes();
    assert!(prefix.contains(&host.first_seen_from("selected")));
    assert!(shared_prefix.contains(&test.first_seen_from("by-default")));
    let ours: serde_json::Value =
        serde_json::from_str(&test.system(&["get", "podendpoints", "-o=json"])).unwrap();
    assert!(items(&ours["items"]).is_empty());
}

/// Long enough for every retry to have backed off as far as it will.
#[test]
#[ignore = "make soak"]
fn after_the_api_server_has_been_away_a_new_pod_starts_at_its_first_attempt() {
    let test = Test::start("away");
    test.start_pods(&[test.gateway("gw", json!({})), test.pod("old", Some("gw"))]);
    let prefix = test.prefix("gw");
    let manifest = "/etc/kubernetes/manifests/kube-apiserver.yaml";
    on(CONTROL_PLANE, &format!("mv {manifest} /tmp; sleep 70; mv /tmp/kube-apiserver.yaml {manifest}"));
    let pod = test.pod_running("new", Some("gw"), &test.first_act());
    let mut pinned = [pod, test.pod("plain", None)];
    for pod in &mut pinned {
        pod["spec"]["nodeName"] = json!(test.worker());
        eventually(|| test.try_kubectl(&["apply", "-f", "-"], &pod.to_string()));
    }
    test.kubectl(&["wait", "pod/plain", "--for=condition=Ready", "--timeout=120s"]);
    let plain_started = std::time::Instant::now();
    assert!(prefix.contains(&test.first_seen_from("new")));
    println!(
        "after an outage, a gateway's pod had connected {:.1?} after a plain one started",
        plain_started.elapsed()
    );
    let events = test.kubectl(&["get", "events"]);
    assert!(!events.contains("UDP") && !events.contains("FailedCreatePodSandBox"), "{events}");
    test.await_rollouts(&["controller"]);
}
