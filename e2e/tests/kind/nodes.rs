//! Reaching into the lab's nodes, and stopping what runs on them.

use egress_common::names::GATEWAY_ANNOTATION;
use egress_e2e::cloud::{items, text};
use serde_json::{Value, json};

use crate::lab::*;

pub const CONFIGURATION: &str = "/etc/cni/net.d/01-egressgateway.conflist";
pub const PLUGIN: &str = "/opt/cni/bin/egress-cni";
pub const CONTROL_PLANE: &str = "egress-control-plane";
pub const GATEWAY_NAMESPACE: &str = "ns-static-egress-gateway";

pub fn try_on(node: &str, script: &str) -> Result<String, String> {
    try_lab(&["run", "docker", "exec", node, "bash", "-ec", script], "")
}

#[track_caller]
pub fn on(node: &str, script: &str) -> String {
    try_on(node, script).unwrap()
}

/// Components that stay away until this is dropped.
pub struct Stopped<'a>(&'a Test, &'a [&'a str]);

impl Drop for Stopped<'_> {
    fn drop(&mut self) {
        self.0.schedule(self.1, Value::Null);
        self.0.await_rollouts(self.1);
    }
}

fn workload(component: &str) -> String {
    format!(
        "{}/static-egress-{component}",
        if ["admission", "controller"].contains(&component) { "deployment" } else { "daemonset" }
    )
}

impl Test {
    pub fn worker(&self) -> &str {
        self.names("workers")[0]
    }

    /// kubectl, in the chart's namespace.
    #[track_caller]
    pub fn system(&self, arguments: &[&str]) -> String {
        lab(&[&["run", "kubectl", "-n", text(&self.info["namespace"])], arguments].concat())
    }

    /// Of our own pods. kubectl fails while one is starting, as drain guards do after a new gateway.
    #[track_caller]
    pub fn system_logs(&self, arguments: &[&str]) -> String {
        let logs = ["run", "kubectl", "-n", text(&self.info["namespace"]), "logs"];
        eventually(|| try_lab(&[&logs, arguments].concat(), ""))
    }

    pub fn helm(&self, command: &str, arguments: &[&str], input: &str) -> String {
        let (release, namespace) = (text(&self.info["release"]), text(&self.info["namespace"]));
        let command: Vec<_> = command.split(' ').collect();
        try_lab(&[&["run", "helm"], &command[..], &[release, "-n", namespace], arguments].concat(), input)
            .unwrap()
    }

    pub fn stop<'a>(&'a self, components: &'a [&'a str]) -> Stopped<'a> {
        self.schedule(components, json!("true"));
        let stopped = Stopped(self, components);
        let selector = format!("app.kubernetes.io/component in ({})", components.join(","));
        eventually(|| {
            let left = self.system(&["get", "pods", "-l", &selector, "-o", "name"]);
            require(left.is_empty(), left)
        });
        stopped
    }

    fn schedule(&self, components: &[&str], nowhere: Value) {
        for component in components {
            let spec = match *component {
                "controller" => json!({"replicas": u8::from(nowhere.is_null())}),
                "admission" => json!({"replicas": 2 * u8::from(nowhere.is_null())}),
                _ => json!({"template": {"spec": {"nodeSelector": {"nowhere": nowhere}}}}),
            };
            self.system(&["patch", &workload(component), "-p", &json!({"spec": spec}).to_string()]);
        }
    }

    /// Changes chart values, and waits for the agents.
    pub fn set_values(&self, settings: &str) {
        self.helm("upgrade", &[&chart(), "--reuse-values", "--wait", "--set", settings], "");
        self.await_rollouts(&["pod-agent"]);
    }

    /// `None` removes the annotation.
    pub fn name_gateway(&self, object: &str, gateway: Option<&str>) {
        object.strip_prefix("pod/").into_iter().for_each(|pod| self.give(pod, gateway));
        let change =
            gateway.map_or(format!("{GATEWAY_ANNOTATION}-"), |name| format!("{GATEWAY_ANNOTATION}={name}"));
        self.kubectl(&["annotate", "--overwrite", object, &change]);
    }

    /// On the worker, whose name its mirror has at the end of its own.
    pub fn run_static(&self, mut pod: Value) -> Undo {
        pod["metadata"]["namespace"] = json!(self.namespace);
        let file = format!("/etc/kubernetes/manifests/{}.json", self.namespace);
        let write = format!("cat >{file} <<'END'\n{pod}\nEND");
        Undo::after(
            &["run", "docker", "exec", self.worker(), "bash", "-ec", &write],
            (&write, &format!("rm {file}")),
        )
    }

    pub fn await_rollouts(&self, components: &[&str]) {
        for component in components {
            self.system(&["rollout", "status", &workload(component), "--timeout=120s"]);
        }
    }

    /// A node's entry in the status of the gateway `gw`.
    pub fn status_of(&self, node: &str) -> Value {
        let gateway = self.get("sgc/gw");
        items(&gateway["status"]["nodes"])
            .iter()
            .find(|found| found["name"] == node)
            .cloned()
            .unwrap_or_default()
    }

    pub fn drain(&self, node: &str, seconds: u32) -> Result<String, String> {
        self.try_kubectl(&["drain", node, "--ignore-daemonsets", &format!("--timeout={seconds}s")], "")
    }

    /// Waits until the node's drain guard runs, and returns it.
    pub fn guard_on(&self, node: &str) -> Value {
        let name = format!("pod/static-egress-drain-guard-{node}");
        eventually(|| {
            let pod = try_lab(
                &["run", "kubectl", "-n", text(&self.info["namespace"]), "get", &name, "-o=json"],
                "",
            )?;
            let pod: Value = serde_json::from_str(&pod).unwrap();
            require(
                pod["status"]["phase"] == "Running" && pod["metadata"]["deletionTimestamp"].is_null(),
                &pod,
            )?;
            Ok(pod)
        })
    }

    pub fn await_event(&self, pod: &str, words: &str) {
        eventually(|| {
            let events =
                self.kubectl(&["get", "events", &format!("--field-selector=involvedObject.name={pod}")]);
            require(events.contains(words), events)
        });
    }

    pub fn pod_address(&self, pod: &str) -> String {
        text(&self.get(&format!("pod/{pod}"))["status"]["podIP"]).to_owned()
    }

    /// The name of a pod's network namespace on the worker.
    pub fn namespace_of(&self, pod: &str) -> String {
        let address = self.pod_address(pod);
        let find = format!(
            "for name in $(ls /var/run/netns); do if ip -n $name -o address | grep -qF ' {address}/'; then echo $name; fi; done"
        );
        on(self.worker(), &find).trim().to_owned()
    }

    /// The link by which a pod would send. Nothing is sent.
    pub fn link_to(&self, pod: &str, address: impl ToString) -> String {
        let route = self.kubectl(&["exec", pod, "--", "ip", "route", "get", &address.to_string()]);
        route.split_whitespace().skip_while(|word| *word != "dev").nth(1).unwrap().to_owned()
    }

    /// Waits until the worker, each gateway node and the API server hold state for exactly these pods,
    /// each with its standby tunnel, besides the port and the peer of the worker's probes.
    pub fn await_state_of(&self, pods: &[&str]) {
        let mut expected: Vec<_> = pods.iter().map(|pod| self.pod_address(pod)).collect();
        expected.sort();
        let holds = |what: &str, found: Vec<&str>| {
            let mut found = found;
            found.sort();
            require(found == expected, format!("{what}: {found:?}, not {expected:?}"))
        };
        eventually(|| {
            let endpoints = self.get("podendpoints");
            let claimed =
                items(&endpoints["items"]).iter().map(|endpoint| text(&endpoint["spec"]["podIpAddress"]));
            holds("endpoints", claimed.map(|range| range.trim_end_matches("/32")).collect())?;
            let files =
                r#"find /var/run/static-egress/pods -type f -exec grep -ohP '"address":"\K[^"]*' {} +"#;
            holds("files", try_on(self.worker(), files)?.lines().collect())?;
            let ports =
                try_on(self.worker(), "ss -Hlun4 src 0.0.0.0 | wc -l; ip -o link | grep -c ': wg' || true")?;
            require(
                ports == format!("{}\n0\n", 2 * pods.len() + 1),
                format!("UDP ports, and links on the host: {ports}"),
            )?;
            for node in self.names("gatewayNodes") {
                let routes = format!("ip -n {GATEWAY_NAMESPACE} route | awk '/^10.* wg-/ {{print $1}}'");
                holds("routes", try_on(node, &routes)?.lines().collect())?;
                let peers = format!(
                    "ip netns exec {GATEWAY_NAMESPACE} wg show all allowed-ips | cut -f3 | cut -d/ -f1 | grep -v ^24"
                );
                holds("peers", try_on(node, &peers)?.lines().collect())?;
            }
            Ok(())
        });
    }
}

/// The address of a pod on another node than the worker.
pub fn name_server_pod() -> String {
    let address = "-o=jsonpath={.items[0].status.podIP}";
    lab(&["run", "kubectl", "get", "pods", "-n", "kube-system", "-l", "k8s-app=kube-dns", address])
}

pub fn chart() -> String {
    format!("{}/../charts/static-egress", std::env::var("CARGO_MANIFEST_DIR").unwrap())
}

pub fn freeze_api_server() -> Undo {
    let pid = on(CONTROL_PLANE, "pidof kube-apiserver");
    Undo::after(&["run", "docker", "exec", CONTROL_PLANE, "kill", "-STOP", pid.trim()], ("-STOP", "-CONT"))
}

/// Leaves no room in the node's `/run`, which has the agents' state.
pub fn fill_run(node: &str) -> Undo {
    let restore =
        format!("mount -o remount,size={} /run; rm /run/filler", on(node, "findmnt -nbo SIZE /run").trim());
    let fill = "mount -o remount,size=$(findmnt -nbo USED /run) /run; ! cat /dev/zero >/run/filler";
    Undo::after(&["run", "docker", "exec", node, "bash", "-ec", fill], (fill, &restore))
}
