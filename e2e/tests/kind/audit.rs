//! `kubectl egress connections`, `top`, `verify` and `bundle`, and a gateway's limits, with real agents.

use egress_e2e::cloud::{items, text};
use serde_json::{Value, json};

use crate::lab::*;
use crate::metrics::scrape;
use crate::nodes::*;

impl Test {
    fn egress(&self, arguments: &[&str]) -> Result<String, String> {
        try_lab(&[&["run", "kubectl", "egress", "-n", &self.namespace], arguments].concat(), "")
    }

    /// Waits for a connection that matches and is as wanted.
    fn await_connection(&self, filters: &[&str], is_wanted: impl Fn(&Value) -> bool) -> Value {
        eventually(|| {
            let answer = self.egress(&[&["connections", "-o=json"], filters].concat())?;
            let found = items(&serde_json::from_str::<Value>(&answer).unwrap()["connections"])
                .iter()
                .find(|found| is_wanted(found))
                .cloned();
            found.ok_or(answer)
        })
    }

    /// Runs a script beside `kubectl`, with a folder of its own.
    pub fn script(&self, script: &str) -> Result<String, String> {
        let script = format!("cd $(mktemp -d); trap 'rm -r $PWD' EXIT; {script}");
        try_lab(
            &[
                "run",
                "env",
                &format!("ns={}", self.namespace),
                &format!("system={}", text(&self.info["namespace"])),
                "bash",
                "-euc",
                &script,
            ],
            "",
        )
    }
}

#[test]
fn a_partners_report_leads_to_the_pod_and_its_workload_after_the_pod_has_gone() {
    let test = Test::start("audit");
    let (name, template) = (test.names("echoNames")[0], test.pod("web", Some("gw")));
    test.apply(&[test.gateway("gw", json!({"destinations": [name]}))]);
    test.prefix("gw");
    let spec = json!({"selector": {"matchLabels": {"app": "web"}}, "template": {"metadata": template["metadata"], "spec": template["spec"]}});
    test.apply(&[
        json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "web"}, "spec": spec}),
    ]);
    test.kubectl(&["rollout", "status", "deploy/web", "--timeout=120s"]);
    let pod = test.kubectl(&["get", "pods", "-o=jsonpath={.items[0].metadata.name}"]);
    let seen = test.kubectl(&["exec", &pod, "--", "curl", "-sS", "--local-port", "41022", name]);
    eventually(|| {
        let table = test.kubectl(&["get", "podep"]);
        require(table.contains(&seen), table)
    });

    let source = format!("--source={seen}:41022");
    test.await_connection(&[&source], |found| found["destinationName"] == name);
    test.kubectl(&["delete", "deploy/web", "--cascade=foreground"]);
    let record = test.await_connection(&[&source, "--since=10m", "deploy/web"], |_| true);
    let expected = json!({
        "pod": pod, "namespace": test.namespace, "workload": "Deployment/web", "gateway": format!("{}/gw", test.namespace),
        "node": test.node_with(seen.parse().unwrap()), "publicAddress": seen, "publicPort": 41022, "state": "closed",
        "destination": test.partner, "destinationPort": 80, "destinationName": name,
    });
    expected
        .as_object()
        .unwrap()
        .iter()
        .for_each(|(field, value)| assert_eq!(record[field], *value, "{record}"));
    let table = test.egress(&["connections", "--destination", name]).unwrap();
    assert!(table.contains(&format!("{seen}:41022")) && table.contains("reaches back to"), "{table}");
    assert!(test.egress(&["connections", "--until=1h"]).unwrap().starts_with("No connection matches."));
    let top = test.egress(&["top"]).unwrap();
    assert!(top.contains(&pod) && top.contains(&format!("{name}:80")), "{top}");
}

#[test]
fn records_take_the_right_to_forward_ports_and_nodes_that_cannot_be_asked_are_named() {
    let test = Test::start("auditor");
    let ask_as = |role: &str| {
        test.script(&format!(
            r#"kubectl config view --raw -o json | jq '.users[0].user.as = "'$ns'"' >config; {role}
            kubectl egress connections --kubeconfig config"#
        ))
    };
    let reader = "kubectl create clusterrole $ns --verb=get,list --resource=nodes,pods,pods/proxy,deployments,daemonsets
        kubectl create clusterrolebinding $ns --clusterrole=$ns --user=$ns";
    let refused = ask_as(reader).unwrap_err();
    for node in test.names("gatewayNodes") {
        assert!(
            refused.contains(&format!("{node} could not be asked")) && refused.contains("pods/portforward"),
            "{refused}"
        );
    }
    let [granted] = commands_under(include_str!("../../../docs/audit.md"), "Who may read the records");
    let granted = granted
        .replace("static-egress-system", "$system")
        .replace("--group=auditors", "--user=$ns")
        .replace("egress-auditor", "$ns");
    let answer = ask_as(&format!("kubectl delete clusterrole,clusterrolebinding $ns\n{granted}")).unwrap();
    assert!(!answer.contains("could not be asked"), "{answer}");

    // Whoever reaches the agent's port and knows its pod's UID still gets nothing.
    let agent = test.system(&[
        "get",
        "pods",
        "--selector=app.kubernetes.io/component=gateway-agent",
        "-o=jsonpath={.items[0].status.podIP} {.items[0].metadata.uid}",
    ]);
    let (address, uid) = agent.split_once(' ').unwrap();
    let request = format!(
        "exec 3<>/dev/tcp/{address}/8081; printf 'POST /flows/search HTTP/1.0\\r\\nx-pod-uid: {uid}\\r\\n\\r\\n' >&3; cat <&3"
    );
    assert!(on(test.worker(), &request).contains("403 Forbidden"));
    test.script("kubectl delete -n $system clusterrole,clusterrolebinding,role,rolebinding $ns").unwrap();
}

#[test]
fn a_limit_reaches_a_running_pod_which_gets_an_event_a_record_and_a_count() {
    let test = Test::start("limits");
    test.apply(&[test.gateway("gw", json!({}))]);
    test.prefix("gw");
    test.start_pods(&[test.pod("pod", Some("gw"))]);
    let set = |limits: Value| {
        test.kubectl(&[
            "patch",
            "sgc/gw",
            "--type=merge",
            "-p",
            &json!({"spec": {"limits": limits}}).to_string(),
        ])
    };
    set(json!({"newConnectionsPerSecondPerPod": 1, "connectionsPerPod": 100, "bandwidthPerPod": "100M"}));
    let burst = format!("for try in 1 2 3 4 5; do curl -sS {0} || exit; done", test.partner);
    eventually(|| {
        require(test.try_kubectl(&["exec", "pod", "--", "sh", "-c", &burst], "").is_err(), "none was refused")
    });
    test.await_event("pod", "limits.newConnectionsPerSecondPerPod");
    assert_eq!(test.await_connection(&["pod", "--refused"], |_| true)["reason"], "ConnectionRateLimit");
    let gateway = format!("{}/gw", test.namespace);
    let count = || {
        scrape(&test).sum(
            "static_egress_gateway_limited_total",
            &[("gateway", &gateway), ("limit", "connection_rate")],
        )
    };
    eventually(|| require(count() >= Some(1.0), "it was not counted"));
    set(Value::Null);
    eventually(|| test.try_kubectl(&["exec", "pod", "--", "sh", "-c", &burst], ""));
}

#[test]
fn verify_asks_from_the_pod_and_compares_with_the_gateway() {
    let (test, hub) = (Test::start("verify"), Test::start("verify-hub"));
    hub.apply(&[hub.gateway("gw", json!({"allowedNamespaces": {}, "excludeCidrs": [test.other_host]}))]);
    let (prefix, gateway) = (hub.prefix("gw"), format!("{}/gw", hub.namespace));
    test.start_pods(&[test.pod("pod", Some(&gateway)), test.pod("plain", None)]);
    let seen = test.seen_from("pod", test.partner);
    let answer = test
        .egress(&["verify", "pod", &format!("http://{}?format=text", test.names("echoNames")[0])])
        .unwrap();
    assert!(answer.contains(&format!("as {seen}, which is an address of the gateway {gateway}")), "{answer}");
    for pod in ["pod", "plain"] {
        let answer = test.egress(&["verify", pod, &format!("http://{}", test.other_host)]).unwrap_err();
        assert!(answer.contains(&format!("as {}, and no gateway carries", test.shared_address)), "{answer}");
    }
    assert!(
        test.egress(&["verify", "pod", &format!("http://{}:1", test.partner)])
            .unwrap_err()
            .contains("cannot connect")
    );
    assert!(test.egress(&["verify", "pod", "http://127.0.0.1:1"]).unwrap_err().contains("beyond the pod"));
    assert!(test.egress(&["verify", "pod"]).unwrap_err().contains("<URL>"));

    let verify = "kubectl egress verify -n $ns pod https://kubernetes.default.svc/version";
    assert!(test.script(verify).unwrap_err().contains("cannot make a TLS connection"));
    let trusting = format!(
        "kubectl get -n $ns configmap/kube-root-ca.crt -o 'jsonpath={{.data.ca\\.crt}}' >ca; SSL_CERT_FILE=ca {verify}"
    );
    assert!(test.script(&trusting).unwrap_err().contains("has no IPv4 address"));

    // All that a viewer of the pod's namespace can read of the gateway.
    eventually(|| {
        let copy = test.tunnel_of("pod", &gateway);
        let expected = [json!(seen), json!(prefix), json!([format!("{}/32", test.other_host)])];
        require(
            ["egressAddress", "egressIpPrefix", "allBut"].map(|field| copy[field].clone()) == expected,
            copy,
        )
    });
}

#[test]
fn a_bundle_has_objects_logs_and_states_and_no_key_or_secret() {
    let test = Test::start("bundle");
    test.start_pods(&[test.gateway("gw", json!({})), test.pod("pod", Some("gw"))]);
    let script = r#"kubectl egress bundle --file all.tar.gz; tar -xzf all.tar.gz; find . -type f -size +0
        kubectl get secrets -n $system -o json | jq -r '.items[].data | del(.PublicKey)[] | ., @base64d | select(test("^[ -~]{40,}$"))' >secrets
        kubectl get gwstatus -n $system -o json | jq -r '.items[].status.keys.gateways[].sealed' >>secrets
        kubectl get pods -n $system -o json | jq -r '.items[].metadata.uid' >>secrets
        echo "sought $(wc -l <secrets)"; grep -l $ns static*/gateways.json static*/state/*; ! grep -rFf secrets static*/"#;
    let listing = test.script(script).unwrap();
    for part in [
        "check.json",
        "pod-endpoints.json",
        "logs/static-egress-controller",
        "state/static-egress-pod-agent",
        "state/static-egress-gateway-agent",
    ] {
        assert!(listing.contains(part) && !listing.contains("sought 0"), "{part}: {listing}");
    }
    assert!(test.script("touch old; kubectl egress bundle --file old").unwrap_err().contains("exists"));
}
