//! Gateways and their records, as a user handles them.

use std::collections::BTreeMap;

use egress_common::addresses::{self, RELEASE_ANNOTATION, State, Summary};
use egress_e2e::cloud::{items, text};
use egress_e2e::seed;
use serde_json::{Value, json};

use super::{Rig, SYSTEM, balancer, managed_prefix, place_of};
use crate::api_server::{BALANCERS, GATEWAYS, MACHINES, place};

impl Rig {
    /// Creates the gateway, or changes its spec. A spec that names no pool gets the lab's.
    pub fn apply(&self, name: &str, mut spec: Value) {
        if spec["gatewayVmssProfile"].is_null() && spec["gatewayNodepoolName"].is_null() {
            spec["gatewayNodepoolName"] = json!(seed::POOL_NAME);
        }
        let mut gateway = self.gateway(name).unwrap_or(json!({
            "apiVersion": "egressgateway.kubernetes.azure.com/v1alpha1", "kind": "StaticGatewayConfiguration",
        }));
        gateway["spec"] = spec;
        self.api.lock().put(place_of(GATEWAYS, name), gateway);
    }

    pub fn gateway(&self, name: &str) -> Option<Value> {
        self.api.lock().get(&place_of(GATEWAYS, name)).cloned()
    }

    pub fn annotate(&self, name: &str, key: &str, value: &str) {
        self.api.lock().merge(place_of(GATEWAYS, name), &json!({"metadata": {"annotations": {key: value}}}));
    }

    /// One of the gateway's own conditions.
    pub fn condition(&self, name: &str, kind: &str) -> Value {
        let gateway = self.gateway(name).unwrap_or_default();
        items(&gateway["status"]["conditions"])
            .iter()
            .find(|found| found["type"] == kind)
            .cloned()
            .unwrap_or_default()
    }

    /// Whether this machine's agent is told to serve this address of the gateway.
    pub fn has_tunnel(&self, name: &str, profile: &egress_common::api::VmProfile) -> bool {
        let machines = self.api.lock().get(&place_of(MACHINES, name)).cloned().unwrap_or_default();
        items(&machines["status"]["tunnels"])
            .iter()
            .any(|tunnel| items(&tunnel["profiles"]).contains(&json!(profile)))
    }

    pub fn start_deleting(&self, name: &str) {
        self.api.lock().delete(&place_of(GATEWAYS, name));
    }

    /// Deletes the gateway, and nothing else.
    pub async fn prune(&self, name: &str) {
        self.start_deleting(name);
        self.until(name, |_| self.gateway(name).is_none()).await;
    }

    /// Deletes the gateway, and releases all that it had.
    pub async fn delete(&self, name: &str) {
        self.prune(name).await;
        let own = || self.retained().into_iter().filter(|(_, summary)| summary.owner.name == name);
        for (record, _) in own() {
            assert_eq!(self.release(&record).await, None);
        }
        self.until(name, |_| self.summaries().values().all(|summary| summary.owner.name != name)).await;
    }

    /// Every record of addresses, by the name of its ConfigMap.
    pub fn summaries(&self) -> BTreeMap<String, Summary> {
        let summary =
            |map: &Value| serde_json::from_str(text(&map["data"][addresses::SUMMARY_ENTRY])).unwrap();
        self.api.lock().list("configmaps").map(|(at, map)| (at.2.clone(), summary(map))).collect()
    }

    /// Also those that have no addresses yet.
    pub fn retained(&self) -> Vec<(String, Summary)> {
        self.summaries().into_iter().filter(|(_, summary)| summary.state == State::Retained).collect()
    }

    pub fn ask_to_release(&self, record: &str) -> String {
        let request = self.settings.clock.now().to_string();
        let patch = json!({"metadata": {"annotations": {RELEASE_ANNOTATION: request}}});
        let (mut store, at) = (self.api.lock(), place("configmaps", SYSTEM, record));
        if store.get(&at).is_some() {
            store.merge(at, &patch);
        }
        request
    }

    /// Returns the refusal, if any.
    pub async fn release(&self, record: &str) -> Option<String> {
        let request = self.ask_to_release(record);
        let answer = || {
            self.summaries()
                .remove(record)
                .map(|summary| summary.release.filter(|answer| answer.request == request))
        };
        self.until(record, |_| answer() != Some(None)).await;
        answer()??.refusal
    }

    /// Removes every Kubernetes object but the nodes, whatever their finalizers say.
    pub fn lose_objects(&self) {
        self.api.lock().remove_all(&[GATEWAYS, BALANCERS, MACHINES, "configmaps", "secrets"]);
    }

    /// Leaves of a gateway only what kube-egress-gateway would have stored, and stops the controller.
    pub fn as_upstream_left_it(&mut self, name: &str) {
        self.stop();
        let theirs =
            ["egressIpPrefix", "gatewayServerProfile", "frontendIp", "serverPort", "gatewayVMProfiles"];
        for at in [GATEWAYS, BALANCERS, MACHINES].map(|plural| place_of(plural, name)) {
            let mut object = self.api.lock().get(&at).unwrap().clone();
            object["status"].as_object_mut().unwrap().retain(|field, _| theirs.contains(&field.as_str()));
            self.api.lock().put(at, object);
        }
        self.api.lock().remove_all(&["configmaps"]);
        if self.exists(&managed_prefix(name)) {
            self.edit(&managed_prefix(name), |prefix| prefix["tags"] = json!({}));
        }
        self.edit(&balancer(), |balancer| {
            balancer["properties"]["probes"]
                .as_array_mut()
                .unwrap()
                .retain(|probe| !text(&probe["name"]).ends_with("-owner"));
        });
    }
}
