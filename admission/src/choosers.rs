//! The selectors and defaults by which a pod gets a gateway without naming one.

use std::collections::BTreeSet;

use egress_common::cache::{Cache, Key};
use egress_common::quota::Quota;
use egress_common::selection::{Candidate, Offer, Tenant};
use egress_common::selector_records;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::runtime::watcher::Config;
use kube::{Api, Client};
use serde_json::json;

/// All must fit into one configuration. The rest hold pods only while the webhook, or the node's agent, runs.
const MOST_HOLDING: usize = 128;
const LONGEST_SELECTOR: usize = 2048;

#[derive(Clone)]
pub struct Choosers {
    gateways: Cache<Offer>,
    records: Cache<(Key, Offer)>,
    tenants: Cache<Tenant>,
}

impl Choosers {
    pub async fn watch(client: &Client, own_namespace: &str) -> Self {
        let (gateways, records, tenants) = tokio::join!(
            Cache::start_judging(Quota::of_gateways(), Api::all(client.clone()), |gateway, verdict| {
                Ok(Some(Offer::within_quota(&gateway, &verdict)))
            }),
            selector_records::watch(client, own_namespace),
            Cache::start(Api::all(client.clone()), Config::default(), |namespace| {
                Some(Tenant { labels: Default::default(), ..Tenant::of(&namespace) })
                    .filter(|tenant| tenant.default_gateway.is_some())
            }),
        );
        Self { gateways, records, tenants }
    }

    pub async fn changed(&mut self) {
        tokio::select! {
            () = self.gateways.changed() => {}
            () = self.records.changed() => {}
            () = self.tenants.changed() => {}
        }
    }

    /// Those in which any of them applies.
    pub fn namespaces(&self) -> BTreeSet<String> {
        let (gateways, records) = (self.gateways.read(), self.records.read());
        let selecting = gateways.valid.iter().filter(|(_, offer)| offer.selects_pods()).map(|(key, _)| key);
        let all =
            selecting.chain(gateways.malformed.keys()).chain(records.valid.values().map(|(key, _)| key));
        let defaulting = Vec::from_iter(self.tenants.read().valid.keys().map(|key| key.name.clone()));
        all.map(|key| key.namespace.clone()).chain(defaulting).collect()
    }

    /// The selectors of deleted gateways that hold new pods, each with its namespace.
    pub fn holding(&self) -> Vec<(String, LabelSelector)> {
        let records = self.records.read();
        let holding =
            |(key, offer): &(Key, Offer)| Some((key.namespace.clone(), offer.holding()?.clone().into()));
        let is_small =
            |(_, selector): &(String, LabelSelector)| json!(selector).to_string().len() <= LONGEST_SELECTOR;
        records.valid.values().filter_map(holding).filter(is_small).take(MOST_HOLDING).collect()
    }

    /// Whether the pod has a gateway, or may have: a gateway that cannot be read may select any pod.
    pub fn may_choose(&self, pod: &Candidate) -> bool {
        let (gateways, records, tenants) = (self.gateways.read(), self.records.read(), self.tenants.read());
        let recorded = || records.valid.values().map(|(key, offer)| (key, offer));
        let tenant = tenants.valid.get(&Tenant::key(&pod.namespace));
        pod.choose(tenant, gateways.within(&pod.namespace).chain(recorded())).is_some()
            || (!pod.is_exempt && gateways.first_malformed(&pod.namespace).is_some())
    }
}
