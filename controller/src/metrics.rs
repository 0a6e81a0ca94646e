//! The controller's metrics. Those that begin with `controller_` are kube-egress-gateway's.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use egress_common::addresses::Summary;
use egress_common::api::StaticGatewayConfiguration;
use egress_common::cache::Objects;
use egress_common::conditions::{Condition, DEGRADED, READY};
use egress_common::coverage::Gap;
use egress_common::key::Key;
use egress_common::metrics::{Counter, Exporter, Gauge, Histogram, Instrument};

use crate::azure::{self, Kind, ResourceId};

pub(crate) static LEADING: Gauge<0> = Gauge::new(
    "static_egress_controller_leading",
    [],
    "1 on the replica that does the work. Only that one reports on gateways.",
);
static GATEWAY_READY: Gauge<1> =
    Gauge::new("static_egress_gateway_ready", ["gateway"], "1 if the gateway's condition Ready is true.");
static GATEWAY_DEGRADED: Gauge<1> = Gauge::new(
    "static_egress_gateway_degraded",
    ["gateway"],
    "1 if the gateway's condition Degraded is true.",
);
static NODE_READY: Gauge<2> = Gauge::new(
    "static_egress_gateway_node_ready",
    ["gateway", "node"],
    "1 if the gateway's status shows this node as ready.",
);
static RETAINED_SINCE: Gauge<2> = Gauge::new(
    "static_egress_retained_since_timestamp_seconds",
    ["addresses", "gateway"],
    "When these addresses became retained, and the gateway that had them last. Each prefix costs money until it is released.",
);
static GAPS: Gauge<2> = Gauge::new(
    "static_egress_pods_without_gateway",
    ["state", "node"],
    "The pod agent's metric of this name, for each node that has no ready one. It is counted every 15 s.",
);
static DRIFT_REPAIRS: Counter<1> = Counter::new(
    "static_egress_azure_drift_repairs_total",
    ["kind"],
    "Writes that put back what someone else had changed in a `load_balancer`, a `public_address` or a `machine`.",
);
static RECONCILE_TIME: Histogram<4> = Histogram::with_buckets(
    "controller_reconcile_latency",
    ["namespace", "operation", "subscription_id", "resource_group"],
    // The same bounds as kube-egress-gateway's, because queries name them.
    &[0.1, 0.2, 0.5, 1.0, 5.0, 10.0, 15.0, 20.0, 30.0, 40.0, 50.0, 60.0, 100.0, 200.0, 300.0, 600.0, 1200.0],
    "Seconds taken by each change for a gateway, in the cluster or in Azure.",
);
static RECONCILE_FAILURES: Counter<5> = Counter::new(
    "controller_reconcile_fail_count",
    ["namespace", "operation", "subscription_id", "resource_group", "resource"],
    "Those changes that failed, unless only because someone else wrote first. The resource is the gateway.",
);

pub static ALL: &[&dyn Instrument] = &[
    &LEADING,
    &GATEWAY_READY,
    &GATEWAY_DEGRADED,
    &NODE_READY,
    &RETAINED_SINCE,
    &GAPS,
    &azure::metrics::REQUESTS,
    &azure::metrics::REQUEST_TIME,
    &azure::metrics::THROTTLED,
    &azure::metrics::SIGN_IN_FAILURES,
    &DRIFT_REPAIRS,
    &RECONCILE_TIME,
    &RECONCILE_FAILURES,
];

static OWN_NAMESPACE: OnceLock<String> = OnceLock::new();

pub(crate) fn serve(port: u16, namespace: &str) -> anyhow::Result<()> {
    OWN_NAMESPACE.get_or_init(|| namespace.to_owned());
    LEADING.announce([]);
    azure::metrics::THROTTLED.announce([]);
    azure::metrics::SIGN_IN_FAILURES.announce([]);
    for kind in [Kind::LoadBalancer, Kind::Prefix, Kind::Instance] {
        DRIFT_REPAIRS.announce([drift_kind(Some(kind))]);
    }
    Exporter::new(ALL, None)?.serve(port, ());
    Ok(())
}

/// Removes what only the leader reports.
pub(crate) fn step_down() {
    LEADING.set([], false);
    show_gateways(&Objects::default());
    show_retained(Vec::new());
    show_gaps(&BTreeMap::new());
}

/// Also removes the series of gateways that have gone.
pub(crate) fn show_gateways(gateways: &Objects<Arc<StaticGatewayConfiguration>>) {
    GATEWAY_READY.clear();
    GATEWAY_DEGRADED.clear();
    NODE_READY.clear();
    for (key, gateway) in &gateways.valid {
        let (name, status) = (key.to_string(), gateway.status.as_ref());
        let holds = |kind| {
            status
                .and_then(|status| Condition::find(&status.conditions, kind))
                .is_some_and(|found| found.holds)
        };
        GATEWAY_READY.set([&name], holds(READY));
        GATEWAY_DEGRADED.set([&name], holds(DEGRADED));
        for node in status.iter().flat_map(|status| &status.nodes) {
            NODE_READY.set([&name, &node.machine.name], node.ready);
        }
    }
    // Whether it is ready is unknown, but it needs attention.
    gateways.malformed.keys().for_each(|key| GATEWAY_DEGRADED.set([&key.to_string()], true));
    let names: BTreeSet<_> =
        gateways.valid.keys().chain(gateways.malformed.keys()).map(Key::to_string).collect();
    RECONCILE_FAILURES.retain("resource", |name| names.contains(name));
}

pub(crate) fn show_retained(retained: Vec<(&str, &Summary)>) {
    RETAINED_SINCE.clear();
    for (_, summary) in retained {
        RETAINED_SINCE.set(
            [&summary.addresses.join(","), &summary.owner.to_string()],
            summary.since.as_duration().as_secs_f64().floor(),
        );
    }
}

pub(crate) fn show_gaps(by_node: &BTreeMap<String, Vec<Gap>>) {
    GAPS.clear();
    for (node, gaps) in by_node {
        for gap in Gap::ALL {
            GAPS.set([gap.label(), node], gaps.iter().filter(|found| **found == gap).count() as f64);
        }
    }
}

pub(crate) fn count_repair(target: &ResourceId) {
    DRIFT_REPAIRS.add([drift_kind(target.kind())], 1);
}

fn drift_kind(kind: Option<Kind>) -> &'static str {
    match kind {
        Some(Kind::LoadBalancer) => "load_balancer",
        Some(Kind::Prefix | Kind::PublicIp) => "public_address",
        _ => "machine",
    }
}

/// One gateway's share in a change, under the name of the loop that made it in kube-egress-gateway.
pub(crate) struct Reconciliation {
    pub gateway: Key,
    pub deleting: bool,
}

impl Reconciliation {
    pub fn record_in_cluster(&self, time: Duration, failed: bool) {
        self.record("static_gateway", ("n/a", "n/a"), time, failed);
    }

    /// `group` is the configured one, so that no gateway's spec can add series.
    pub fn record_in_azure(&self, target: &ResourceId, group: &ResourceId, time: Duration, failed: bool) {
        let object = if target.kind() == Some(Kind::LoadBalancer) { "gateway_lb" } else { "gateway_vm" };
        self.record(object, (group.subscription(), group.group_name()), time, failed);
    }

    fn record(&self, object: &str, (subscription, group): (&str, &str), time: Duration, failed: bool) {
        let namespace = OWN_NAMESPACE.get().map_or("", String::as_str);
        let operation =
            format!("{}_{object}_configuration", if self.deleting { "delete" } else { "reconcile" });
        RECONCILE_TIME.observe([namespace, &operation, subscription, group], time);
        // A success can end the gateway, after which nothing would remove a series made for it.
        if failed || !self.deleting {
            let gateway = self.gateway.to_string();
            RECONCILE_FAILURES.add([namespace, &operation, subscription, group, &gateway], failed.into());
        }
    }
}
