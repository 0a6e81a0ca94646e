//! etcd, kube-apiserver and the fake for one test, each on loopback.

use std::fs;
use std::io::Write;
use std::net::Ipv4Addr;
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicU8, Ordering};

use egress_e2e::cloud::{SharedCloud, text};
use egress_e2e::seed::{self, Pool, PoolKind};
use egress_e2e::server;
use http::Method;
use serde_json::{Value, json};
use tempfile::TempDir;

pub use crate::process::*;
pub use crate::support::*;

pub const SYSTEM: &str = "egress-system";
pub const GROUP_VERSION: &str = "egressgateway.kubernetes.azure.com/v1alpha1";

pub struct Cluster {
    pub cloud: SharedCloud,
    pub pool: Pool,
    pub azure: String,
    servers: [Process; 2],
    address: Ipv4Addr,
    client: reqwest::Client,
    runtime: tokio::runtime::Runtime,
    pub folder: TempDir,
}

impl Cluster {
    pub fn start(pool_size: usize) -> Self {
        Self::start_with(pool_size, "")
    }

    /// With more flags for the API server.
    pub fn start_with(pool_size: usize, flags: &str) -> Self {
        // An address of its own lets every test use the same ports.
        static STARTED: AtomicU8 = AtomicU8::new(1);
        let [.., high, low] = std::process::id().to_be_bytes();
        let address = Ipv4Addr::new(127, high | 1, low, STARTED.fetch_add(1, Ordering::Relaxed));
        Self::start_at(address, pool_size, flags)
    }

    pub fn start_at(address: Ipv4Addr, pool_size: usize, flags: &str) -> Self {
        let folder = TempDir::new().unwrap();
        let servers = start_control_plane(address, &folder, flags);

        let (cloud, pool) = (SharedCloud::default(), Pool::for_lab(PoolKind::Uniform, pool_size));
        seed::subscription(&mut cloud.lock()).unwrap();
        pool.create(&mut cloud.lock()).unwrap();
        let runtime =
            tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
        let fake = runtime.block_on(server::start((address, 0).into(), cloud.clone())).unwrap();
        fs::write(folder.path().join("ca.pem"), fake.ca).unwrap();

        egress_common::process::install_crypto();
        let mut cluster = Self {
            cloud,
            pool,
            azure: format!("https://{}", fake.address),
            servers,
            address,
            client: reqwest::Client::builder()
                .no_proxy()
                .tls_danger_accept_invalid_certs(true)
                .build()
                .unwrap(),
            runtime,
            folder,
        };
        cluster.configure(json!({}));
        eventually(|| {
            assert!(!cluster.servers.iter_mut().any(Process::has_failed));
            cluster.try_kubectl(&["get", "--raw", "/readyz"], "")
        });
        cluster.helm(&[]).unwrap();
        cluster
    }

    /// Writes `azure.json`, with these changes.
    pub fn configure(&self, changes: Value) {
        let mut config = seed::cloud_config();
        config["resourceManagerEndpoint"] = json!(self.azure);
        config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        fs::write(self.folder.path().join("azure.new"), config.to_string()).unwrap();
        fs::rename(self.folder.path().join("azure.new"), self.folder.path().join("azure.json")).unwrap();
    }

    pub fn controller(&self, arguments: &[&str], variables: &[(&str, &str)]) -> Process {
        let mut command = Command::new(program("egress-controller"));
        command
            .current_dir(&self.folder)
            .env_clear()
            .envs([("KUBECONFIG", "controller"), ("MY_POD_NAMESPACE", SYSTEM)])
            .envs([("AZURE_AUTHORITY_HOST", &self.azure), ("AZURE_POD_IDENTITY_AUTHORITY_HOST", &self.azure)])
            .envs(variables.iter().copied())
            .args(["--cloud-config=azure.json", "--azure-ca-file=ca.pem", "--health-probe-bind-port=0"])
            .args(
                (!arguments.iter().any(|flag| flag.starts_with("--metrics")))
                    .then_some("--metrics-bind-port=0"),
            )
            .args(arguments);
        Process::start(
            &mut command,
            self.folder.path().join(format!("controller-{}.log", uuid::Uuid::new_v4())),
        )
    }

    /// The webhook, which gives pods a guard of the image `guard`.
    pub fn admission(&self) -> Process {
        let mut command = Command::new(program("egress-admission"));
        command
            .current_dir(&self.folder)
            .env_clear()
            .envs([("KUBECONFIG", "admission"), ("MY_POD_NAMESPACE", SYSTEM)])
            .args(["--guard-image=guard", "--health-probe-bind-port=0"])
            .arg(format!("--webhook-address={}", self.address));
        Process::start(&mut command, self.folder.path().join("admission.log"))
    }

    /// Kubernetes' own controller manager, running this one controller.
    pub fn controller_manager(&self, controller: &str) -> Process {
        let flags =
            ["--kubeconfig=admin", "--leader-elect=false", "--secure-port=0", "--controllers", controller];
        Process::start(
            Command::new("kube-controller-manager").current_dir(&self.folder).args(flags),
            self.folder.path().join("kube-controller-manager.log"),
        )
    }

    pub fn run(&self, program: &str, arguments: &[&str], input: &str) -> Result<String, String> {
        let mut command = Command::new(program);
        command
            .args(arguments)
            .env("KUBECONFIG", self.folder.path().join("admin"))
            .env("HOME", self.folder.path());
        let mut child =
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let _ = child.stdin.take().unwrap().write_all(input.as_bytes());
        let output = child.wait_with_output().unwrap();
        let [out, err] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        if output.status.success() { Ok(out) } else { Err(err) }
    }

    pub fn helm(&self, arguments: &[&str]) -> Result<String, String> {
        let chart = format!("{}/../charts/static-egress", std::env::var("CARGO_MANIFEST_DIR").unwrap());
        self.run(
            "helm",
            &[&["upgrade", "--install", "test", &chart, "-n", SYSTEM, "--create-namespace"], arguments]
                .concat(),
            "",
        )
    }

    /// One call to the API server. kubectl would add calls of its own, with verbs that the caller may lack.
    pub fn request(&self, token: &str, method: Method, path: &str, body: &Value) -> Result<Value, String> {
        let format = match method {
            Method::PATCH if path.contains("fieldManager=") => "application/apply-patch+yaml",
            Method::PATCH => "application/merge-patch+json",
            _ => "application/json",
        };
        let request = self.client.request(method, format!("https://{}:16443{path}", self.address));
        let request = request.bearer_auth(token).header("content-type", format).body(body.to_string());
        self.runtime.block_on(async {
            let response = request.send().await.unwrap();
            let succeeded = response.status().is_success();
            let reply: Value = serde_json::from_slice(&response.bytes().await.unwrap()).unwrap();
            if succeeded { Ok(reply) } else { Err(text(&reply["message"]).to_owned()) }
        })
    }

    pub fn try_kubectl(&self, arguments: &[&str], input: &str) -> Result<String, String> {
        self.run("kubectl", arguments, input)
    }

    #[track_caller]
    pub fn kubectl(&self, arguments: &[&str]) -> String {
        self.try_kubectl(arguments, "").unwrap()
    }

    pub fn try_apply(&self, objects: &[Value]) -> Result<String, String> {
        self.try_kubectl(
            &["apply", "-f", "-"],
            &json!({"apiVersion": "v1", "kind": "List", "items": objects}).to_string(),
        )
    }

    #[track_caller]
    pub fn apply(&self, objects: &[Value]) {
        self.try_apply(objects).unwrap();
    }

    pub fn try_get(&self, arguments: &[&str]) -> Result<Value, String> {
        self.try_kubectl(&[&["get", "-o", "json"], arguments].concat(), "")
            .map(|text| serde_json::from_str(&text).unwrap())
    }

    pub fn get(&self, what: &str) -> Value {
        self.try_get(&[what]).unwrap()
    }

    pub fn patch(&self, arguments: &[&str], patch: Value) {
        self.kubectl(&[&["patch", "--type=merge", "-p", &patch.to_string()], arguments].concat());
    }

    /// Waits for a condition to have this reason, and returns the gateway.
    #[track_caller]
    pub fn await_reason(&self, name: &str, kind: &str, reason: &str) -> Value {
        eventually(|| {
            let gateway = self.try_get(&["sgc", name])?;
            if condition(&gateway, kind)["reason"] == reason {
                Ok(gateway)
            } else {
                Err(gateway["status"].to_string())
            }
        })
    }

    /// Waits until Azure has all that the gateway needs.
    #[track_caller]
    pub fn await_provisioned(&self, name: &str) -> Value {
        self.await_reason(name, "LoadBalancerReady", "Configured");
        self.await_reason(name, "MachinesReady", "Configured")
    }

    pub fn calls(&self) -> usize {
        self.cloud.lock().log.len()
    }

    pub fn writes(&self) -> usize {
        self.cloud.lock().log.iter().filter(|call| call.method != "GET").count()
    }

    /// Plays a gateway node that has joined, with its agent running and serving this gateway.
    pub fn play_node(&self, gateway: &Value) -> String {
        self.play_node_at(gateway, 0)
    }

    /// The same for any of the gateway's nodes. Its agent's pod is `agent-<index>`.
    pub fn play_node_at(&self, gateway: &Value, index: usize) -> String {
        self.play_node_with(gateway, index, json!({"podCIDRs": [format!("10.244.{}.0/24", index + 1)]}))
    }

    /// The same for a Node with this spec.
    pub fn play_node_with(&self, gateway: &Value, index: usize, spec: Value) -> String {
        let (name, agent) = (text(&gateway["status"]["nodes"][index]["name"]), format!("agent-{index}"));
        let ready = json!({"status": {"conditions": [{"type": "Ready", "status": "True"}]}});
        // The second keeps a gateway pool out of the cluster's own load balancers.
        let labels = json!({
            "kubernetes.azure.com/mode": "gateway", "node.kubernetes.io/exclude-from-external-load-balancers": "true",
        });
        self.apply(&[
            json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": name, "labels": labels}, "spec": spec}),
            json!({
                "apiVersion": "v1", "kind": "Pod", "metadata": {"name": agent, "namespace": SYSTEM, "labels": {"app.kubernetes.io/component": "gateway-agent"}},
                "spec": {"nodeName": name, "serviceAccountName": "static-egress-gateway-agent", "containers": [{"name": "a", "image": "a"}]},
            }),
            report(gateway, index, None),
        ]);
        self.patch(&["node", name, "--subresource=status"], ready.clone());
        self.patch(&["pod", &agent, "-n", SYSTEM, "--subresource=status"], ready);
        name.to_owned()
    }
}

pub fn gateway(name: &str, spec: Value) -> Value {
    json!({"apiVersion": GROUP_VERSION, "kind": "StaticGatewayConfiguration", "metadata": {"name": name}, "spec": spec})
}

/// The GatewayStatus of a node that serves this gateway.
pub fn report(gateway: &Value, index: usize, connections: Option<u32>) -> Value {
    let (server, node) = (&gateway["status"]["gatewayServerProfile"], &gateway["status"]["nodes"][index]);
    let mut served = json!({
        "staticGatewayConfiguration": format!("default/{}", text(&gateway["metadata"]["name"])), "secondaryIp": node["privateIp"],
        "interfaceName": format!("wg-{}", server["port"]), "publicKey": server["publicKey"],
    });
    if let Some(connections) = connections {
        served["connections"] = json!(connections);
    }
    json!({"apiVersion": GROUP_VERSION, "kind": "GatewayStatus", "metadata": {"name": node["name"], "namespace": SYSTEM}, "spec": {"readyGatewayConfigurations": [served]}})
}

/// The `initContainers` that the webhook would give a gateway's pod.
pub fn guard_containers() -> Value {
    json!([{"name": egress_common::names::GUARD_CONTAINER, "image": "guard"}])
}

pub fn on_the_pool(name: &str) -> Value {
    gateway(name, json!({"gatewayNodepoolName": seed::POOL_NAME}))
}

fn start_control_plane(address: Ipv4Addr, folder: &TempDir, more_flags: &str) -> [Process; 2] {
    let write = |name: &str, content: String| fs::write(folder.path().join(name), content).unwrap();
    let key = rcgen::KeyPair::generate().unwrap();
    write("accounts.key", key.serialize_pem() + &key.public_key_pem());
    write(
        "tokens.csv",
        ["controller", "admission"]
            .into_iter()
            .fold("admin,admin,1,system:masters\n".to_owned(), |file, user| {
                format!("{file}{user},system:serviceaccount:{SYSTEM}:static-egress-{user},{user}\n")
            }),
    );
    for user in ["admin", "controller", "admission"] {
        let config = json!({
            "apiVersion": "v1", "kind": "Config", "current-context": "test",
            "clusters": [{"name": "test", "cluster": {"server": format!("https://{address}:16443"), "insecure-skip-tls-verify": true}}],
            "users": [{"name": user, "user": {"token": user}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": user}}],
        });
        write(user, config.to_string());
    }
    let start = |program: &str, flags: String| {
        Process::start(
            Command::new(program).current_dir(folder).args(flags.split_whitespace()),
            folder.path().join(format!("{program}.log")),
        )
    };
    let (clients, peers) = (format!("http://{address}:12379"), format!("http://{address}:12380"));
    let etcd = format!(
        "--unsafe-no-fsync --listen-client-urls={clients} --advertise-client-urls={clients} --listen-peer-urls={peers}
        --initial-advertise-peer-urls={peers} --initial-cluster=default={peers}"
    );
    let api_server = format!(
        "--etcd-servers={clients} --bind-address={address} --advertise-address={address} --secure-port=16443 --cert-dir=certificates
        --endpoint-reconciler-type=none --service-cluster-ip-range=10.96.0.0/16 --authorization-mode=RBAC --token-auth-file=tokens.csv
        --allow-privileged --service-account-issuer=test --service-account-key-file=accounts.key --service-account-signing-key-file=accounts.key
        {more_flags}"
    );
    [start("etcd", etcd), start("kube-apiserver", api_server)]
}
