//! The agent on each gateway node.
//!
//! The node has one *tunnel*, a WireGuard link with its own UDP port and SNAT address, for each source of addresses
//! that a gateway has: one, or two while it changes them. All the gateway's pods share that link. Its *peers* are
//! those pods, and the workers that probe it.
//!
//! Each pass of the loop in [`run`] goes through these modules:
//!
//! 1. [`intent`] works out the node's tunnels from the gateways and from its [`keys`].
//! 2. [`peers`] adds the PodEndpoints that may use each.
//! 3. [`node_status`] has the data path converge on that, and notes what works.
//! 4. [`report`] writes that into the node's GatewayStatus, and `probe` shows it to the load balancer.
//!
//! Beside that loop, `flows` records the pods' connections and keeps each pod to its share.

mod intent;
mod keys;
mod node_status;
mod peers;
mod ports;
mod report;
mod state_dump;
mod table_size;

use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use clap::Parser;
use egress_common::key::Key;
use egress_common::node::primary_address;
use egress_common::process::{self, Health};
use egress_common::tasks::TASKS;
use egress_common::{cidr, port_forward};
use egress_datapath::{Monitor, Netns, WireGuard, gateway};
use egress_gateway_agent::flows::{self, Flows};
use egress_gateway_agent::metrics;
use egress_gateway_agent::probe::ProbeFiles;
use futures::future::OptionFuture;
use k8s_openapi::api::core::v1::Node;
use kube::{Api, Client};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, sleep_until};

use intent::{Assignment, Inputs};
use node_status::NodeStatus;
use peers::{PeerChange, Peers};

/// Finds what raises no event: a changed WireGuard peer, or a rule in iptables-legacy.
const RESYNC_INTERVAL: RangeInclusive<Duration> = Duration::from_secs(5)..=Duration::from_secs(35);
/// Within those bounds. A pass reads every peer back, and so takes about 1% of this.
const RESYNC_INTERVAL_PER_PEER: Duration = Duration::from_micros(700);
const RETRY_INTERVAL: Duration = Duration::from_secs(1);
const REPAIR_PAUSE: Duration = Duration::from_millis(50);
/// kube-egress-gateway's daemon puts its rules back for as long as it runs.
const RETIREMENT_INTERVAL: Duration = Duration::from_secs(30);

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

    /// Where the key is kept for which the controller seals the gateways' keys.
    #[arg(long, default_value = "/var/lib/static-egress/node.key")]
    node_key_file: PathBuf,

    /// The UID of the agent's pod, which a caller must know to get its state or flow records [default: nobody can].
    #[arg(long, env = "MY_POD_UID")]
    pod_uid: Option<String>,

    /// The port of /healthz and /readyz.
    #[arg(long, default_value_t = 8081)]
    health_probe_bind_port: u16,

    /// The port of /metrics, or 0 for none. If it is in use, the agent works on and waits for it.
    #[arg(long, default_value_t = 8080)]
    metrics_bind_port: u16,

    /// Ranges that no tunnel may reach, besides the cluster's own.
    #[arg(long, value_delimiter = ',')]
    exception_cidrs: Vec<String>,

    /// Where the history of connections is kept.
    #[arg(long, default_value = "/var/lib/static-egress/flows")]
    flow_history_dir: PathBuf,

    /// How much room that history may take, or 0 for none.
    #[arg(long, default_value_t = 512)]
    flow_history_mib: u32,

    /// Whether flow records also go to standard output, as lines of JSON.
    #[arg(long, default_value_t = false, action = clap::ArgAction::Set)]
    log_flows: bool,

    /// Whether the heaviest pod is refused first when source ports or the connection table run short.
    #[arg(long, default_value_t = true, action = clap::ArgAction::Set)]
    fairness: bool,

    /// The health port of the pod agents, which know the DNS names of their pods' destinations.
    #[arg(long, default_value_t = 8739)]
    pod_agent_port: u16,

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
    let exceptions = cidr::parse_list(&options.exception_cidrs).context("invalid --exception-cidrs")?;
    let (flows, notices) = Flows::start(flows::Settings {
        node: options.node_name.clone(),
        history_folder: options.flow_history_dir,
        history_bytes: u64::from(options.flow_history_mib) << 20,
        logs: options.log_flows,
        is_fair: options.fairness,
        pod_agent_port: options.pod_agent_port,
    });
    let (dump_route, mut dump_requests) = egress_common::state_dump::route(options.pod_uid.clone());
    let routes = dump_route.merge(port_forward::guard(flows.routes(), options.pod_uid));
    let health = Health::serve_with(options.health_probe_bind_port, routes).await?;
    let client = egress_common::api_server::connect(kube::Config::infer().await?)?;
    TASKS.spawn("events", flows::publish(client.clone(), options.node_name.clone(), notices));
    TASKS.spawn("table size", table_size::keep());
    let node = own_node(&client, &options.node_name).await;
    let (key, node_key) =
        (Key::new(&options.namespace, &options.node_name), keys::node_key(&options.node_key_file));
    let public_key = node_key.public_key();
    let keys = keys::watch(&client, &key, node_key).await;
    let (mut inputs, mut peers) = tokio::join!(
        Inputs::watch(&client, &node, &options.namespace, keys, exceptions),
        Peers::watch(&client),
    );
    let datapath = Arc::new(gateway::Node {
        host: Netns::current()?,
        namespace_path: PathBuf::from(gateway::DEFAULT_NAMESPACE_PATH),
        wireguard: options.wireguard,
    });
    TASKS.spawn("heap trimming", egress_datapath::heap::keep_trimmed());

    let (probe_files, mut node_status) = (ProbeFiles::default(), NodeStatus::default());
    let (publish, published) = watch::channel(node_status.clone());
    let served = {
        let (node_status, probe_files) = (published.clone(), probe_files.clone());
        move || node_status.borrow().to_spec(&probe_files, None).ready_gateway_configurations
    };
    TASKS.spawn("port warnings", ports::keep_warning(Arc::clone(&datapath), served.clone()));
    metrics::serve(options.metrics_bind_port, &options.node_name, Arc::clone(&datapath), served)?;
    let mut reporter =
        Some(report::run(client, (key, public_key), published, probe_files.clone(), Arc::clone(&datapath)));
    let mut host_events = Monitor::open(&datapath.host).await?;
    let mut next_retirement = Instant::now();
    let mut stalls = gateway::StallDetector::default();
    peers.check().await;
    loop {
        // Anew for each pass, because it would keep a deleted namespace, and its ports, alive.
        let mut inner_events = watch_namespace(&datapath).await;
        let mut assignment = inputs.assignment(|probe| probe_files.has(probe));
        peers.admit_all(&mut assignment);
        (assignment.intent.controls.is_fair, assignment.intent.controls.is_tracked) =
            (options.fairness, true);
        let name_pods = async |namespace: &Netns| {
            let (intent, holder) = (&assignment.intent, |key, address| peers.holder(key, address));
            let served =
                intent.tunnels.values().flat_map(|tunnel| tunnel.pods.iter().map(|(key, pod)| (*key, *pod)));
            flows.assign(served, holder, &assignment.exits, !intent.incomplete).await;
            flows.follow(Some(namespace)).await;
        };
        let serves_all = !assignment.intent.incomplete && !assignment.intent.tunnels.is_empty();
        let succeeded =
            node_status.converge(&datapath, &probe_files, &assignment, &mut stalls, &peers, &name_pods).await;
        if matches!(Netns::open(&datapath.namespace_path), Ok(None)) {
            flows.follow(None).await;
        }
        if succeeded && serves_all && Instant::now() >= next_retirement {
            next_retirement = Instant::now() + RETIREMENT_INTERVAL;
            TASKS.spawn_finite("takeover", retire_upstream(Arc::clone(&datapath)));
        }
        publish.send_if_modified(|old| std::mem::replace(old, node_status.clone()) != node_status);
        if let Some(reporter) = reporter.take() {
            TASKS.spawn("GatewayStatus", reporter);
            health.set_ready(true);
        }

        // Our own changes are events too, so a step that keeps failing would never rest.
        let rested = Instant::now() + if succeeded { REPAIR_PAUSE } else { RETRY_INTERVAL };
        let resync = Instant::now() + if succeeded { resync_interval(&assignment) } else { RETRY_INTERVAL };
        // Until then, pods that only come and go need no pass, whose cost grows with the pods that are there.
        loop {
            let look_again = async {
                sleep_until(rested).await;
                tokio::select! {
                    () = sleep_until(resync) => {}
                    () = host_events.changed() => {}
                    Some(()) = OptionFuture::from(inner_events.as_mut().map(Monitor::changed)) => {}
                }
            };
            let only_peers_changed = tokio::select! {
                biased;
                () = look_again => break,
                () = inputs.changed() => false,
                () = peers.changed() => true,
                Some(reply) = dump_requests.recv() => {
                    let _ = reply.send(state_dump::of(&assignment));
                    continue;
                }
            };
            let _step = TASKS.step("peers");
            peers.check().await;
            if !(succeeded && only_peers_changed) {
                break;
            }
            let PeerChange::Only { gone, new } = peers.admit(&mut assignment) else { break };
            let leaving = Vec::from_iter(gone.values().flat_map(|pods| pods.values().copied()));
            inner_events.iter_mut().for_each(|events| events.expect_removal(leaving.iter().copied()));
            let change = async {
                datapath.evict(&gone).await?;
                flows.forget(&leaving).await;
                let arrivals = new.values().flatten().map(|(key, pod)| (*key, *pod));
                flows
                    .assign(arrivals, |key, address| peers.holder(key, address), &assignment.exits, false)
                    .await;
                datapath.admit(&new).await
            };
            if let Err(error) = change.await {
                tracing::debug!("looking again: {error:#}");
                break;
            }
        }
    }
}

fn resync_interval(assignment: &Assignment) -> Duration {
    let peers: usize = assignment.intent.tunnels.values().map(|tunnel| tunnel.pods.len()).sum();
    let interval = RESYNC_INTERVAL_PER_PEER.saturating_mul(peers.try_into().unwrap_or(u32::MAX));
    interval.clamp(*RESYNC_INTERVAL.start(), *RESYNC_INTERVAL.end())
}

async fn retire_upstream(datapath: Arc<gateway::Node>) {
    match datapath.retire_upstream().await {
        Ok(true) => tracing::info!("removed kube-egress-gateway's iptables rules"),
        Ok(false) => {}
        Err(error) => tracing::warn!("cannot remove kube-egress-gateway's iptables rules: {error:#}"),
    }
}

async fn watch_namespace(datapath: &gateway::Node) -> Option<Monitor> {
    let namespace = Netns::open(&datapath.namespace_path).ok()??;
    let opened = Monitor::open(&namespace).await.map(Monitor::ignoring_new_host_routes);
    opened.inspect_err(|error| tracing::warn!("cannot watch the gateway namespace: {error:#}")).ok()
}

/// In a pool of VMs only its address identifies the node, and a cloud provider sets that late.
async fn own_node(client: &Client, name: &str) -> Node {
    loop {
        match Api::<Node>::all(client.clone()).get(name).await {
            Ok(node) if primary_address(&node).is_some() => return node,
            Ok(_) => tracing::info!("waiting for the node to get its address"),
            Err(error) => tracing::warn!(%error, "cannot read the node {name}"),
        }
        sleep(RETRY_INTERVAL).await;
    }
}
