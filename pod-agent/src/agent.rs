//! The agent on every node that runs ordinary pods.

mod attachment;
mod endpoints;
mod files;
mod install;
mod pods;
mod presence;
mod residents;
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
use tokio::sync::watch;
use tokio::time::{Instant, timeout, timeout_at};

use attachment::Store;
use endpoints::Endpoints;
use install::Installer;
use pods::{Depth, Pods};
use presence::Keeper;
use routing::Routing;

use crate::node::Presence;
use crate::uninstall;

/// An unreachable API server must not hold up work on the node for long.
const API_DEADLINE: Duration = Duration::from_secs(4);
/// Finds what raises no event: a changed WireGuard peer, or a sandbox that went without a DEL.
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

    /// The name of the network configuration to write. It gets a + in front if another sorts first.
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
    let (want, wanted) = watch::channel(true);
    let presence = Keeper::start(Installer::new(&options)?, wanted);

    let client = Client::try_default().await?;
    tokio::spawn(uninstall::follow(client.clone(), options.namespace.clone(), want));
    tokio::spawn(presence::mark_node(client.clone(), options.node_name.clone(), presence.clone()));
    let store = Store::open(options.socket.with_file_name("pods"))?;
    let (mut routing, endpoints, residents) = tokio::join!(
        Routing::watch(&client, &options.namespace, exceptions),
        Endpoints::watch(&client, &options.node_name),
        residents::watch(&client, &options.node_name),
    );
    tokio::spawn(endpoints.clone().keep_in_step(store.clone(), residents.clone()));
    tokio::spawn(residents::report_gaps(client.clone(), residents, store.clone()));
    let pods = Arc::new(Pods::new(pods::Setup {
        store,
        endpoints,
        routing: routing.clone(),
        host: Netns::current()?,
        wireguard: options.wireguard,
        mtu: options.tunnel_mtu,
        client,
    }));
    server::start(&options.socket, Arc::clone(&pods))?;
    tokio::spawn(report_health(health, presence));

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

async fn report_health(health: Health, mut presence: watch::Receiver<Presence>) {
    loop {
        health.set_ready(*presence.borrow_and_update() == Presence::InEffect);
        if presence.changed().await.is_err() {
            return;
        }
    }
}

async fn with_api_deadline<T>(call: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    timeout(API_DEADLINE, call).await.context("the API server does not answer")?
}
