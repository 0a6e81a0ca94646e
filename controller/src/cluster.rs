//! Kubernetes' side of the controller: a loop for each kind of object that it keeps.
//!
//! The loops read the [`Watches`] and write through the [`ApiServer`]. Those that find a fault outside any
//! gateway tell the [`Warner`], and `gateways` puts it into each status.

mod add_on;
mod api;
mod gateway_node_pods;
mod gateway_objects;
mod gateways;
mod guards;
mod identity;
mod intent;
mod keys;
mod lease;
mod metrics;
mod node_keys;
mod nodes;
mod placements;
mod preview;
mod ranges;
mod record_store;
mod records;
mod selectors;
mod status;
mod unserved_nodes;
mod watches;

use std::sync::Arc;

use api::ApiServer;
use egress_common::review::Review;
pub use identity::identify;
use kube::Client;
pub use lease::Lease;
pub use nodes::list_nodes;
pub use ranges::PodNetwork;
use record_store::RecordStore;
use status::Warner;
use tokio::sync::watch;
use watches::Watches;

use crate::azure::Arm;
use crate::provision::{self, Settings};

/// What the loops are started from.
#[derive(Clone)]
pub struct Cluster {
    api: ApiServer,
    watches: Watches,
    warner: Warner,
}

impl Cluster {
    pub async fn watch(client: Client, namespace: &str, secret_namespace: &str, settings: Settings) -> Self {
        let api = ApiServer {
            client,
            namespace: namespace.to_owned(),
            secret_namespace: secret_namespace.to_owned(),
        };
        let warner = Warner::default();
        Self { watches: Watches::start(&api, settings, warner.subscribe()).await, api, warner }
    }

    /// Keeps the gateways' objects and their resources in Azure, until the future is dropped.
    pub async fn reconcile(self, arm: Arm) {
        let Self { api, watches, .. } = self;
        let records = RecordStore { api: api.clone(), watches: watches.clone() };
        records.discard_foreign_placements().await;
        let (intent, intents) = watch::channel(intent::of(&watches));
        tokio::select! {
            // A fixed order, here and below, lets the simulation replay a seed exactly.
            biased;
            () = intent::publish(watches.clone(), intent) => {}
            () = gateways::keep(api.clone(), watches.clone()) => {}
            () = selectors::Keeper { api, watches: watches.clone() }.run() => {}
            () = records.clone().keep_out_foreign_placements() => {}
            () = provision::run(arm, watches.settings.clone(), intents, Arc::new(records.clone())) => {}
        }
    }

    /// Keeps what nodes and agents need, until the future is dropped. `arm` is only read.
    pub(crate) async fn keep_nodes(self, arm: Arm, network: PodNetwork, has_drain_guards: bool) {
        let Self { api, watches, warner } = self;
        let nodes = || watches.nodes.clone();
        let guards = guards::Keeper { api: api.clone(), watches: watches.clone(), warner: warner.clone() };
        let ranges = ranges::Publisher { api: api.clone(), nodes: nodes(), warner: warner.clone() };
        tokio::select! {
            () = metrics::keep(watches.clone()) => {}
            () = guards.run(), if has_drain_guards => {}
            () = node_keys::Keeper { api: api.clone(), watches: watches.clone() }.run() => {}
            () = unserved_nodes::count_pods(&api, nodes()) => {}
            () = add_on::watch(&api.client, &warner) => {}
            () = gateway_node_pods::watch(&api.client, nodes(), &warner) => {}
            () = ranges.run(arm, network) => {}
        }
    }

    /// What the controller would do, and what would stop it.
    pub(crate) async fn review(self, arm: &Arm) -> Review {
        preview::review(RecordStore { api: self.api, watches: self.watches }, arm).await
    }
}
