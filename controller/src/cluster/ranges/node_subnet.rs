//! Reads the pods' addresses from Azure, for nodes whose pods have their NICs' secondary addresses.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use egress_common::cache::{Cache, Objects};
use egress_model::backoff::Backoff;
use ipnet::IpNet;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::{PAUSE, Reading, Source, latest, send_if_new};
use crate::azure::{self, Arm};
use crate::cluster::nodes::NodeFacts;

const READ_DEADLINE: Duration = Duration::from_secs(120);
/// Each reading lists whole scale sets, so nodes that join together share one.
const PAUSE_AFTER_READING: Duration = Duration::from_secs(5);
const RETRIES: Backoff = Backoff::new(PAUSE_AFTER_READING, Duration::from_secs(300));
/// A NIC can get other addresses while its node stays.
const REFRESH_INTERVAL: Duration = Duration::from_secs(30 * 60);

/// The secondary addresses of one machine.
#[derive(Default)]
struct Machine {
    /// From the last reading that succeeded.
    ranges: Vec<IpNet>,
    error: Option<String>,
}

/// By provider id.
type Machines = BTreeMap<String, Machine>;

pub async fn follow(
    arm: &Arm,
    mut nodes: Cache<NodeFacts>,
    mut configs: Source,
    exceptions: &[IpNet],
    sender: watch::Sender<Option<Reading>>,
) {
    let mut machines = Machines::new();
    let (mut due_at, mut failures) = (Instant::now(), 0);
    loop {
        let configured = latest(&mut configs).await.names;
        let wanted = wanted(&nodes.read(), &configured, exceptions, &machines);
        machines.retain(|id, _| wanted.contains(id));
        let is_due = due_at <= Instant::now();
        let unread: Vec<String> =
            wanted.into_iter().filter(|id| is_due || !machines.contains_key(id)).collect();
        if !unread.is_empty() {
            read(arm, &unread, &mut machines).await;
        }

        let error = machines.values().find_map(|machine| machine.error.as_ref());
        if is_due {
            due_at = Instant::now() + REFRESH_INTERVAL;
        }
        let retry_at = Instant::now() + RETRIES.pause_after(failures);
        if error.is_none() {
            failures = 0;
        } else if due_at > retry_at {
            (due_at, failures) = (retry_at, failures + 1);
        }
        let reading = Reading {
            ranges: IpNet::aggregate(
                &machines.values().flat_map(|machine| &machine.ranges).copied().collect(),
            ),
            error: error.map(|cause| format!("Cannot list the pods' addresses on the nodes' NICs: {cause}")),
            ..Reading::default()
        };
        send_if_new(&sender, reading);

        sleep(if unread.is_empty() { PAUSE } else { PAUSE_AFTER_READING }).await;
        tokio::select! {
            () = nodes.changed() => {}
            Ok(()) = configs.changed() => {}
            () = sleep_until(due_at) => {}
        }
    }
}

/// The provider ids of the nodes that only Azure can tell about. `configured` have a NodeNetworkConfig.
fn wanted(
    nodes: &Objects<NodeFacts>,
    configured: &BTreeSet<String>,
    exceptions: &[IpNet],
    machines: &Machines,
) -> BTreeSet<String> {
    let is_wanted = |name: &String, node: &NodeFacts| {
        // Its pods are in its subnet, which the user has given.
        let is_excepted = exceptions.iter().any(|given| {
            given.prefix_len() < given.max_prefix_len() && node.ranges.iter().any(|own| given.contains(own))
        });
        // In a cluster that has NodeNetworkConfigs, a new node gets its own before it is ready.
        let is_starting = !configured.is_empty() && !node.ready && !machines.contains_key(&node.provider_id);
        let has_range = node.has_pod_cidr || configured.contains(name) || is_excepted;
        !node.provider_id.is_empty() && !has_range && !is_starting
    };
    let nodes = nodes.valid.iter().filter(|(key, node)| is_wanted(&key.name, node));
    nodes.map(|(_, node)| node.provider_id.clone()).collect()
}

async fn read(arm: &Arm, ids: &[String], machines: &mut Machines) {
    let mut results = timeout(READ_DEADLINE, azure::pod_addresses(arm, ids)).await.unwrap_or_default();
    for id in ids {
        let machine = machines.entry(id.clone()).or_default();
        match results.remove(id).unwrap_or_else(|| Err("Azure does not answer.".to_owned())) {
            Ok(addresses) => {
                let ranges = IpNet::aggregate(&addresses.into_iter().map(IpNet::from).collect());
                *machine = Machine { ranges, error: None };
            }
            Err(error) => machine.error = Some(error),
        }
    }
}
