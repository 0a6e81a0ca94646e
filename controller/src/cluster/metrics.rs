//! Keeps the metrics that follow from the watched objects.

use std::time::Duration;

use egress_common::addresses;

use super::watches::Watches;

/// Each update sets the gauges of all gateways, so changes share one.
const PAUSE: Duration = Duration::from_millis(250);

pub async fn keep(mut watches: Watches) {
    loop {
        crate::metrics::show_gateways(&watches.gateways.read());
        let placements = watches.own_placements().into_iter();
        let summaries = Vec::from_iter(
            placements.map(|stored| (stored.placement.id.clone(), stored.placement.summary())),
        );
        crate::metrics::show_retained(addresses::retained(
            summaries.iter().map(|(id, summary)| (id.as_str(), summary)),
        ));
        tokio::time::sleep(PAUSE).await;
        tokio::select! {
            () = watches.gateways.changed() => {}
            () = watches.placements.changed() => {}
        }
    }
}
