//! Pods whose gateway is not there, or cannot be theirs.

use egress_common::names::GATEWAY_ANNOTATION;
use serde_json::json;

use crate::lab::*;

#[test]
fn a_pod_waits_for_its_gateway_and_says_why() {
    let test = Test::start("wait");
    test.apply(&[test.pod_running("early", Some("gw"), &test.first_act())]);
    test.await_event("early", &format!("the gateway {}/gw does not exist", test.namespace));
    test.apply(&[test.gateway("gw", json!({})), test.pod_running("together", Some("gw"), &test.first_act())]);
    let prefix = test.prefix("gw");
    assert!(["early", "together"].iter().all(|pod| prefix.contains(&test.first_seen_from(pod))));
}

/// The link is made at the same time, and its success must not hide the refusal.
#[test]
fn a_pod_whose_endpoint_is_refused_says_why_and_starts_once_it_is_not() {
    const REFUSAL: &str = "no endpoints here";
    let test = Test::start("refused");
    let name = &test.namespace;
    let object = |kind: &str, spec| json!({"apiVersion": "admissionregistration.k8s.io/v1", "kind": kind, "metadata": {"name": name}, "spec": spec});
    let rule = json!({"apiGroups": ["*"], "apiVersions": ["*"], "operations": ["CREATE"], "resources": ["podendpoints"]});
    let policy = json!({
        "matchConstraints": {"resourceRules": [rule]},
        "validations": [{"expression": format!("request.namespace != '{name}'"), "message": REFUSAL}],
    });
    let binding = json!({"policyName": name, "validationActions": ["Deny"]});
    test.apply(&[
        object("ValidatingAdmissionPolicy", policy),
        object("ValidatingAdmissionPolicyBinding", binding),
        test.gateway("gw", json!({})),
    ]);
    let endpoint = json!({"apiVersion": "egressgateway.kubernetes.azure.com/v1alpha1", "kind": "PodEndpoint", "metadata": {"name": "trial"}, "spec": {}});
    eventually(|| {
        let trial = test.try_kubectl(&["create", "--dry-run=server", "-f", "-"], &endpoint.to_string());
        require(trial.as_ref().is_err_and(|error| error.contains(REFUSAL)), format!("{trial:?}"))
    });
    let prefix = test.prefix("gw");

    test.apply(&[test.pod_running("pod", Some("gw"), &test.first_act())]);
    test.await_event("pod", REFUSAL);
    test.kubectl(&["delete", "validatingadmissionpolicy,validatingadmissionpolicybinding", name]);
    assert!(prefix.contains(&test.first_seen_from("pod")));
}

#[test]
fn a_pod_that_is_not_covered_is_told_why() {
    let test = Test::start("uncovered");
    let [mut on_host, mut misspelt] = [test.pod("on-host", Some("gw")), test.pod("misspelt", None)];
    on_host["spec"]["hostNetwork"] = json!(true);
    misspelt["metadata"]["annotations"] = json!({"kubernetes.azure.com/static-gateway-configuraton": "gw"});
    // The handler is the ordinary one. Only the name is Kata's.
    let mut isolated = test.pod("isolated", Some("gw"));
    isolated["spec"]["runtimeClassName"] = json!("kata-vm-isolation");
    let class = json!({"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "metadata": {"name": "kata-vm-isolation"}, "handler": "runc"});
    test.apply(&[class]);
    eventually(|| test.try_kubectl(&["apply", "-f", "-"], &isolated.to_string()));
    // As a static pod, because any other is refused.
    let _on_host = test.run_static(on_host);
    test.apply(&[misspelt, test.pod("lost", Some("none"))]);
    test.await_event("isolated", "would bypass the gateway");
    test.await_event(&format!("on-host-{}", test.worker()), "a hostNetwork pod cannot use a gateway");
    test.await_event(
        "misspelt",
        &format!("static-gateway-configuraton, but needs the annotation {GATEWAY_ANNOTATION}"),
    );
    test.await_event("lost", &format!("the gateway {}/none does not exist", test.namespace));
}

#[test]
fn a_deleted_gateways_traffic_is_dropped_and_resumes_when_it_returns() {
    let test = Test::start("return");
    let insist = format!("while :; do curl -sm1 {}; sleep 0.1; done >/dev/null & true", test.partner);
    test.start_pods(&[test.gateway("gw", json!({})), test.pod_running("pod", Some("gw"), &insist)]);
    let prefix = test.prefix("gw");
    test.kubectl(&["delete", "sgc/gw"]);
    eventually(|| {
        require(condition(&test.get("podendpoint/pod"), "Ready")["reason"] == "GatewayUnavailable", "ready")
    });
    assert!(test.fetch("pod", test.partner).is_err());

    test.apply(&[test.gateway("gw", json!({}))]);
    assert!(prefix.contains(&eventually(|| test.try_seen_from("pod", test.partner))));
}

#[test]
fn a_deleted_gateways_selector_holds_its_pods_until_it_is_removed() {
    let test = Test::start("held");
    let selector = json!({"podSelector": {"matchLabels": {"egress": "yes"}}});
    let [old, new] = ["old", "new"].map(|name| {
        let mut pod = test.pod(name, None);
        pod["metadata"]["labels"]["egress"] = json!("yes");
        pod
    });
    test.start_pods(&[test.gateway("gw", selector), old]);
    assert!(test.prefix("gw").contains(&test.seen_from("old", test.partner)));
    test.kubectl(&["delete", "sgc/gw"]);
    test.apply(&[new, test.pod("plain", None)]);
    for pod in ["old", "new"] {
        test.await_event(pod, "apply it without its podSelector");
    }
    assert!(test.fetch("old", test.partner).is_err());
    assert_eq!(test.get("pod/new")["status"]["phase"], "Pending");
    assert_eq!(eventually(|| test.try_seen_from("plain", test.other_host)), test.shared_address);

    test.apply(&[test.gateway("gw", json!({}))]);
    for pod in ["old", "new"] {
        assert_eq!(eventually(|| test.try_seen_from(pod, test.other_host)), test.shared_address);
    }
}

#[test]
fn a_gateway_that_is_past_a_limit_blocks_the_running_pods_that_it_may_select() {
    let test = Test::start("excess");
    test.start_pods(&[test.pod("pod", None)]);
    let selector = |count: usize| {
        let values = Vec::from_iter((1..count).map(|number| number.to_string()).chain(["pod".to_owned()]));
        json!({"podSelector": {"matchExpressions": [{"key": "app", "operator": "In", "values": values}]}})
    };
    test.apply(&[test.gateway("gw", selector(1024))]);
    test.await_event("pod", "a selector has more than 1024 labels and values");
    eventually(|| require(test.fetch("pod", test.other_host).is_err(), "it still leaves by its node"));
    test.apply(&[test.gateway("gw", selector(1023))]);
    assert!(test.prefix("gw").contains(&eventually(|| test.try_seen_from("pod", test.partner))));
}
