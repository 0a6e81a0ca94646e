//! Which gateway each pod is given, and whether it may use it.

use std::collections::BTreeSet;

use egress_common::api::Reason;
use egress_common::cache::Cache;
use egress_common::key::Key;
use egress_common::names::GATEWAY_ANNOTATION;
use egress_common::selection::{
    Choice, GatewaySelectors, NamespaceInfo, PodInfo, is_well_formed, selector_records,
};
use egress_model::Lookup;
use kube::runtime::watcher::Config;
use kube::{Api, Client};

use super::gateways::{self, GatewayInfo};

/// Why a pod cannot use its gateway.
pub struct Refusal {
    pub reason: Reason,
    pub message: String,
}

/// The watched objects from which each pod's gateway follows. Each clone notices changes on its own.
#[derive(Clone)]
pub struct Selection {
    pub gateways: Cache<GatewayInfo>,
    pub namespaces: Cache<NamespaceInfo>,
    /// The selectors that outlive their gateways.
    records: Cache<(Key, GatewaySelectors)>,
}

impl Selection {
    /// `namespace` is the chart's.
    pub async fn watch(client: &Client, namespace: &str) -> Self {
        let read_namespace = |namespace| Some(NamespaceInfo::of(&namespace));
        let (gateways, records, namespaces) = tokio::join!(
            gateways::watch(client),
            selector_records::watch(client, namespace),
            Cache::start(Api::all(client.clone()), Config::default(), read_namespace),
        );
        Self { gateways, namespaces, records }
    }

    pub async fn changed(&mut self) {
        tokio::select! {
            () = self.gateways.changed() => {}
            () = self.namespaces.changed() => {}
            () = self.records.changed() => {}
        }
    }

    /// The pod's gateway.
    pub fn choose(&self, pod: &PodInfo) -> Lookup<Choice> {
        let (gateways, namespaces) = (self.gateways.read(), self.namespaces.read());
        let namespace_info = namespaces.valid.get(&NamespaceInfo::key(&pod.namespace));
        let is_known = namespace_info.is_some() && gateways.first_malformed(&pod.namespace).is_none();
        let records = self.records.read();
        let all_selectors = gateways.within(&pod.namespace).map(|(key, info)| (key, &info.selectors));
        let all_selectors =
            all_selectors.chain(records.valid.values().map(|(key, selectors)| (key, selectors)));
        if is_known || pod.decides_alone() {
            pod.choose(namespace_info, all_selectors).into()
        } else {
            Lookup::Unknown
        }
    }

    pub fn namespaces_with_a_default(&self) -> BTreeSet<String> {
        let namespaces = self.namespaces.read();
        let defaulting =
            namespaces.valid.iter().filter(|(_, namespace_info)| namespace_info.default_gateway.is_some());
        defaulting.map(|(key, _)| key.name.clone()).collect()
    }

    /// The namespaces in which a selector may choose a pod.
    pub fn selecting_namespaces(&self) -> BTreeSet<String> {
        let (gateways, records) = (self.gateways.read(), self.records.read());
        let selecting =
            gateways.valid.iter().filter(|(_, info)| info.selectors.selects_pods()).map(|(key, _)| key);
        let all =
            selecting.chain(gateways.malformed.keys()).chain(records.valid.values().map(|(key, _)| key));
        all.map(|key| key.namespace.clone()).collect()
    }

    /// How many ranges the gateway lists.
    pub fn range_count(&self, gateway: &Key) -> usize {
        self.gateways
            .read()
            .valid
            .get(gateway)
            .and_then(|info| info.excluded.as_ref().ok())
            .map_or(0, Vec::len)
    }

    /// Why pods of that namespace cannot use the gateway, whatever its state.
    pub fn refusal(&self, gateway: &Key, namespace: &str) -> Option<Refusal> {
        let (gateways, namespaces) = (self.gateways.read(), self.namespaces.read());
        let refuse = |reason, message| Some(Refusal { reason, message });
        match gateways.valid.get(gateway) {
            Some(GatewayInfo { excess: Some(limit), .. }) => {
                refuse(Reason::EgressLimitExceeded, format!("the gateway {gateway} is past a limit: {limit}"))
            }
            Some(info)
                if info.selectors.consents(
                    gateway,
                    namespace,
                    namespaces.valid.get(&NamespaceInfo::key(namespace)),
                ) =>
            {
                None
            }
            Some(_) => refuse(
                Reason::GatewayNotAllowed,
                format!(
                    "the gateway {gateway} does not allow the namespace {namespace}: its allowedNamespaces must select it"
                ),
            ),
            None if gateways.malformed.contains_key(gateway) => None,
            None if is_well_formed(gateway) => {
                refuse(Reason::GatewayUnavailable, format!("the gateway {gateway} does not exist"))
            }
            None => refuse(
                Reason::GatewayUnavailable,
                format!(
                    "the annotation {GATEWAY_ANNOTATION} must be NAME or NAMESPACE/NAME, but reads as {:?}",
                    gateway.to_string()
                ),
            ),
        }
    }
}
