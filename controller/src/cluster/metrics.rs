//! Keeps the metrics that follow from the watched objects.

use egress_common::addresses;

use super::placements;
use super::watches::Watches;

pub async fn keep(mut watches: Watches) {
    loop {
        crate::metrics::show_gateways(&watches.gateways.read());
        let summarise =
            |stored: placements::Stored| (stored.placement.id.clone(), stored.placement.summary());
        let summaries = Vec::from_iter(watches.own_placements().into_iter().map(summarise));
        crate::metrics::show_retained(addresses::retained(
            summaries.iter().map(|(id, summary)| (id.as_str(), summary)),
        ));
        tokio::select! {
            () = watches.gateways.changed() => {}
            () = watches.placements.changed() => {}
        }
    }
}
