//! The agent on every node that runs ordinary pods.

mod attachment;
mod endpoints;
mod files;
mod install;
mod pods;
mod routing;
mod server;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use egress_common::cidr;
use egress_common::process::Health;
use egress_datapath::{Netns, WireGuard};
use kube::Client;
use tokio::time::{Instant, timeout_at};

use attachment::Store;
use endpoints::Endpoints;
use install::Installer;
use pods::{Depth, Pods};
use routing::Routing;

const INSTALL_INTERVAL: Duration = Duration::from_secs(1);
/// Finds what others changed in pods, and sandboxes that went without a DEL.
const AUDIT_INTERVAL: Duration = Duration::from_secs(15);

/// Steers a node's pods into their static-egress gateway.
#[derive(clap::Parser)]
#[command(name = "egress-pod-agent", version)]
pub struct Options {
    /// The node that this agent runs on.
    #[arg(long, env = "MY_NODE_NAME")]
    node_name: String,

    /// The namespace that static-egress is installed in.
    #[arg(long, env = "MY_POD_NAMESPACE")]
    namespace: String,

    /// The port of /healthz and /readyz. It is the node's, so the default is an uncommon one.
    #[arg(long, default_value_t = 8739)]
    health_probe_bind_port: u16,

    /// Ranges that no pod sends through a gateway, besides the cluster's own.
    #[arg(long, value_delimiter = ',')]
    exception_cidrs: Vec<String>,

    /// The MTU of a pod's tunnel. With WireGuard's 60 bytes, the default stays within the 1400
    /// above which Azure may fragment.
    #[arg(long, default_value_t = 1340, value_parser = clap::value_parser!(u32).range(1280..=1420))]
    tunnel_mtu: u32,

    /// The name of the network configuration to write. It must sort first in its folder.
    #[arg(long, default_value = "01-egressgateway.conflist")]
    cni_conf_file: String,

    /// The container runtime's folder of network configurations.
    #[arg(long, default_value = "/etc/cni/net.d")]
    cni_conf_dir: PathBuf,

    /// The container runtime's folder of plugins.
    #[arg(long, default_value = "/opt/cni/bin")]
    cni_bin_dir: PathBuf,

    /// Where to listen for the plugin. The pods' state is kept beside it.
    #[arg(long, default_value = crate::protocol::DEFAULT_SOCKET)]
    socket: PathBuf,

    #[command(flatten)]
    wireguard: WireGuard,
}

pub async fn run(options: Options) -> anyhow::Result<()> {
    let exceptions = cidr::parse_list(&options.exception_cidrs).context("invalid --exception-cidrs")?;
    let health = Health::serve(options.health_probe_bind_port).await?;
    // First of all: until the plugin is in place, a gateway's pod would start without a tunnel.
    let installer = Installer::new(&options)?;
    let (installed, is_installed) = tokio::sync::watch::channel(false);
    tokio::spawn(installer.keep_installed(INSTALL_INTERVAL, installed));

    let client = Client::try_default().await?;
    let mut routing = Routing::watch(&client, &options.namespace, exceptions).await;
    let pods = Arc::new(Pods::new(pods::Setup {
        store: Store::open(options.socket.with_file_name("pods"))?,
        endpoints: Endpoints::watch(&client, &options.node_name).await,
        routing: routing.clone(),
        host: Netns::current()?,
        wireguard: options.wireguard,
        mtu: options.tunnel_mtu,
        client,
    }));
    server::start(&options.socket, Arc::clone(&pods))?;
    tokio::spawn(report_health(health, is_installed));

    let mut next_audit = Instant::now();
    loop {
        if timeout_at(next_audit, routing.changed()).await.is_ok() && Instant::now() < next_audit {
            pods.refresh(Depth::Changes).await;
        } else {
            pods.refresh(Depth::Audit).await;
            next_audit = Instant::now() + AUDIT_INTERVAL;
        }
    }
}

async fn report_health(health: Health, mut installed: tokio::sync::watch::Receiver<bool>) {
    loop {
        health.set_ready(*installed.borrow_and_update());
        if installed.changed().await.is_err() {
            return;
        }
    }
}
