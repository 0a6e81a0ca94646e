//! Warns when a gateway's source ports for a destination run short, whether or not anything scrapes the metrics.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use egress_common::api::ReadyGateway;
use egress_datapath::gateway;
use tokio::time::sleep;

const INTERVAL: Duration = Duration::from_secs(60);
/// The chart's alert has the same threshold.
const SCARCE_PORTS: f64 = 0.8;

/// A destination is named once when it gets busy, and again while connections are being dropped. As a metric's
/// label it would have no bound. `served` lists the node's gateways.
pub async fn keep_warning(datapath: Arc<gateway::Node>, served: impl Fn() -> Vec<ReadyGateway>) {
    let (mut named, mut last_count) = (BTreeSet::new(), None);
    loop {
        let count = datapath.counts().await.ok().map(|counts| counts.no_source_port);
        let dropped = count.zip(last_count).and_then(|(now, before)| now.checked_sub(before)).unwrap_or(0);
        let scan = datapath.scan().await.unwrap_or_default();
        let busy = |ready: ReadyGateway| {
            let usage = scan.addresses.get(&ready.secondary_ip.parse().ok()?)?;
            let destination = usage.busiest.filter(|_| usage.ports_used > SCARCE_PORTS)?;
            Some((ready.static_gateway_configuration, destination))
        };
        let busy = BTreeSet::from_iter(served().into_iter().filter_map(busy));
        for (gateway, destination) in busy.iter().filter(|found| dropped > 0 || !named.contains(*found)) {
            tracing::warn!(gateway, %destination, dropped, "few source ports are left for a destination: add nodes to the pool");
        }
        if dropped > 0 && busy.is_empty() {
            tracing::warn!(dropped, "no source port was free for new connections: add nodes to the pool");
        }
        (named, last_count) = (busy, count);
        sleep(INTERVAL).await;
    }
}
