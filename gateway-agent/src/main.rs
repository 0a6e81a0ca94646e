//! The agent on each gateway node.

mod intent;
mod probe;
mod report;
mod service;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Context;
use clap::Parser;
use egress_common::cache::Key;
use egress_common::process::{self, Health};
use egress_datapath::gateway;
use egress_datapath::{Netns, WireGuard};
use k8s_openapi::api::core::v1::Node;
use kube::{Api, Client};
use tokio::sync::watch;

use intent::Inputs;
use service::Service;

/// Finds what others changed on the node, and retries what failed.
const RESYNC_INTERVAL: Duration = Duration::from_secs(5);

/// Sets up WireGuard, routes and SNAT on a static-egress gateway node.
#[derive(Parser)]
#[command(version)]
struct Options {
    /// The node that this agent runs on.
    #[arg(long, env = "MY_NODE_NAME")]
    node_name: String,

    /// The namespace that static-egress is installed in.
    #[arg(long, env = "MY_POD_NAMESPACE")]
    namespace: String,

    /// The namespace of the gateways' key Secrets [default: --namespace].
    #[arg(long)]
    secret_namespace: Option<String>,

    /// The port of /healthz and /readyz.
    #[arg(long, default_value_t = 8081)]
    health_probe_bind_port: u16,

    /// The port that the load balancer probes.
    #[arg(long, default_value_t = 8082)]
    gateway_lb_probe_port: u16,

    #[command(flatten)]
    wireguard: WireGuard,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let options = Options::parse();
    // Stopping leaves the kernel's state in place, and traffic with it.
    process::run(async {
        tokio::select! {
            result = run(options) => result,
            result = process::stop_requested() => result,
        }
    })
    .await
}

async fn run(options: Options) -> anyhow::Result<()> {
    let health = Health::serve(options.health_probe_bind_port).await?;
    let client = Client::try_default().await?;
    let node = own_node(&client, &options.node_name).await?;
    let secret_namespace = options.secret_namespace.as_ref().unwrap_or(&options.namespace);
    let mut inputs = Inputs::watch(&client, &node, secret_namespace).await;
    let datapath = gateway::Node {
        host: Netns::current()?,
        namespace_path: PathBuf::from(gateway::DEFAULT_NAMESPACE_PATH),
        wireguard: options.wireguard,
    };

    let mut service = Service::default();
    service.converge(&datapath, inputs.assignment()).await;
    let (publish, published) = watch::channel(service.clone());
    let (probes, probed) = watch::channel(Default::default());
    process::serve(options.gateway_lb_probe_port, probe::routes(published.clone(), probes)).await?;
    tokio::spawn(report::run(client, Key::new(&options.namespace, &options.node_name), published, probed));
    health.set_ready(true);
    loop {
        let _ = tokio::time::timeout(RESYNC_INTERVAL, inputs.changed()).await;
        service.converge(&datapath, inputs.assignment()).await;
        publish.send_if_modified(|old| std::mem::replace(old, service.clone()) != service);
    }
}

/// In a pool of VMs only its address identifies the node, and a cloud provider sets that late.
async fn own_node(client: &Client, name: &str) -> anyhow::Result<Node> {
    loop {
        let node = Api::<Node>::all(client.clone())
            .get(name)
            .await
            .with_context(|| format!("cannot read the node {name}"))?;
        let mut addresses = node.status.iter().flat_map(|status| status.addresses.iter().flatten());
        if addresses.any(|address| address.type_ == "InternalIP") {
            return Ok(node);
        }
        tracing::info!("waiting for the node to get its address");
        tokio::time::sleep(RESYNC_INTERVAL).await;
    }
}
