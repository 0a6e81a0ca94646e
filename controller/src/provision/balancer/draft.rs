//! Edits of the load balancer's document. They change only the children and the fields that are ours.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use super::{NOTE_NAME_END, PORTS, PoolSpec, PortScope, Rule};
use crate::azure::Config;
use crate::azure::json::{self, items, reference, says};

pub const FRONTENDS: &str = "frontendIPConfigurations";
pub const BACKENDS: &str = "backendAddressPools";
pub const RULES: &str = "loadBalancingRules";
pub const PROBES: &str = "probes";

/// The load balancer as read, with its four lists of children taken out for editing.
#[derive(Clone)]
pub struct Draft<'a> {
    config: &'a Config,
    pub document: Value,
    pub lists: BTreeMap<&'static str, Vec<Value>>,
}

impl<'a> Draft<'a> {
    pub fn new(config: &'a Config, document: &Value) -> Self {
        let lists = [FRONTENDS, BACKENDS, RULES, PROBES]
            .map(|kind| (kind, items(&document["properties"][kind]).to_vec()));
        Self { config, document: document.clone(), lists: lists.into() }
    }

    pub fn into_document(mut self) -> Value {
        for (kind, list) in self.lists {
            json::set(&mut self.document, &["properties", kind], list.into());
        }
        self.document
    }

    fn list(&self, kind: &str) -> &[Value] {
        self.lists.get(kind).map_or(&[], Vec::as_slice)
    }

    /// Children of kinds that we never make: NAT rules, NAT pools and outbound rules.
    fn foreign_children(&self) -> impl Iterator<Item = &Value> {
        let properties = self.document["properties"].as_object().into_iter().flatten();
        properties
            .filter(|(kind, _)| !self.lists.contains_key(kind.as_str()))
            .flat_map(|(_, list)| items(list))
    }

    pub fn is_empty(&self) -> bool {
        self.lists.values().all(Vec::is_empty) && self.foreign_children().next().is_none()
    }

    fn remove(&mut self, kind: &'static str, name: &str) {
        self.lists.entry(kind).or_default().retain(|child| !says(&child["name"], name));
    }

    fn is_referred_to(&self, kind: &str, name: &str) -> bool {
        let id = self.config.balancer.child(kind, name);
        let mut fields = self
            .list(RULES)
            .iter()
            .chain(self.foreign_children())
            .filter_map(|child| child["properties"].as_object())
            .flatten();
        fields.any(|(_, field)| {
            json::refers_to(field, &id) || items(field).iter().any(|item| json::refers_to(item, &id))
        })
    }

    pub fn remove_unwanted(&mut self, pool_spec: &PoolSpec) {
        let mut pools = BTreeSet::new();
        for name in &pool_spec.unwanted_rules {
            // The rule says which pool it was in, even if that pool is gone.
            let backend = json::named(self.list(RULES), name)
                .and_then(|rule| json::id_of(&rule["properties"]["backendAddressPool"]));
            pools.extend(backend.filter(|_| pool_spec.pool_id.is_empty()).map(|id| id.name().to_owned()));
            pools.insert(pool_spec.pool_id.clone());
            self.remove(RULES, name);
            self.remove(PROBES, &format!("{name}{NOTE_NAME_END}"));
            if !self.is_referred_to(PROBES, name) {
                self.remove(PROBES, name);
            }
        }
        if pool_spec.rules.is_empty() && !pool_spec.has_members {
            pools.iter().for_each(|pool| self.remove_pool(pool));
        }
    }

    fn remove_pool(&mut self, name: &str) {
        let backend = json::named(self.list(BACKENDS), name);
        let has_foreign_members = backend
            .is_some_and(|backend| !items(&backend["properties"]["backendIPConfigurations"]).is_empty());
        if has_foreign_members || self.is_referred_to(BACKENDS, name) || self.is_referred_to(FRONTENDS, name)
        {
            return;
        }
        self.remove(BACKENDS, name);
        let mut without = self.clone();
        without.remove(FRONTENDS, name);
        // Azure wants a frontend for as long as there is any other child.
        if without.is_empty() || !without.list(FRONTENDS).is_empty() {
            *self = without;
        }
    }

    pub fn add_wanted(&mut self, pool_spec: &PoolSpec, scope: PortScope) {
        if pool_spec.rules.is_empty() {
            return;
        }
        let (balancer, pool) = (&self.config.balancer, &pool_spec.pool_id);
        if json::named(self.list(FRONTENDS), pool).is_none() {
            let Some(subnet) = &pool_spec.subnet else { return };
            let mut frontend = json!({"name": pool, "properties": {
                "privateIPAllocationMethod": "Dynamic",
                "privateIPAddressVersion": "IPv4",
                "subnet": reference(subnet),
            }});
            if !pool_spec.zones.is_empty() {
                json::set(&mut frontend, &["zones"], json!(pool_spec.zones));
            }
            self.lists.entry(FRONTENDS).or_default().push(frontend);
        }
        self.ensure(BACKENDS, pool, &json!({}));
        for (rule, port) in self.choose_ports(pool_spec, scope) {
            let probe = json!({
                "protocol": "Http", "port": pool_spec.probe_port, "requestPath": rule.probe_path,
                "intervalInSeconds": 5, "probeThreshold": 1,
            });
            self.ensure(PROBES, &rule.name, &probe);
            let properties = json!({
                "protocol": "Udp", "enableFloatingIP": true, "frontendPort": port, "backendPort": port,
                "frontendIPConfiguration": reference(&balancer.child(FRONTENDS, pool)),
                "backendAddressPool": reference(&balancer.child(BACKENDS, pool)),
                "probe": reference(&balancer.child(PROBES, &rule.name)),
            });
            self.ensure(RULES, &rule.name, &properties);
        }
    }

    /// Says whether one of them cannot wait for the next write.
    pub fn add_notes(&mut self, pool_spec: &PoolSpec) -> bool {
        let mut is_urgent = false;
        for note in &pool_spec.notes {
            let name = format!("{}{NOTE_NAME_END}", note.rule);
            let old = json::named(self.list(PROBES), &name).map(|probe| &probe["properties"]["requestPath"]);
            if old.is_none() && json::named(self.list(RULES), &note.rule).is_none() {
                continue;
            }
            is_urgent |= old.map_or(note.must_exist, |path| note.must_be_right && !says(path, &note.path));
            self.ensure(
                PROBES,
                &name,
                &json!({"protocol": "Http", "port": pool_spec.probe_port, "requestPath": note.path}),
            );
        }
        is_urgent
    }

    /// A rule keeps the port that pods use, else the one that it has, whatever the scope. Only a new
    /// one gets the lowest that is free, and is left out if there is none.
    fn choose_ports<'s>(&self, pool_spec: &'s PoolSpec, scope: PortScope) -> Vec<(&'s Rule, u16)> {
        let frontend = self.config.balancer.child(FRONTENDS, &pool_spec.pool_id);
        let is_rival = |other: &&Value| {
            json::refers_to(&other["properties"]["frontendIPConfiguration"], &frontend)
                && pool_spec.rules.iter().all(|rule| !says(&other["name"], &rule.name))
        };
        let mut taken: BTreeSet<_> = self.list(RULES).iter().filter(is_rival).filter_map(port_of).collect();
        // One with no port on record may have been published since the pool's spec was made.
        let preferences = |rule: &Rule| {
            let current = json::named(self.list(RULES), &rule.name).and_then(port_of);
            [current.filter(|port| rule.port.is_none_or(|wanted| wanted == *port)), rule.port, current]
        };
        let mut ports = vec![None; pool_spec.rules.len()];
        for rank in 0..3 {
            for (rule, port) in pool_spec.rules.iter().zip(&mut ports).filter(|(_, port)| port.is_none()) {
                *port =
                    preferences(rule)[rank].filter(|wanted| PORTS.contains(wanted) && taken.insert(*wanted));
            }
        }
        if ports.contains(&None) {
            let missing = pool_spec
                .known_ports
                .iter()
                .filter(|(name, _)| json::named(self.list(RULES), name).is_none());
            taken.extend(missing.map(|(_, port)| port));
            taken
                .extend(self.list(RULES).iter().filter(|_| scope == PortScope::Balancer).filter_map(port_of));
        }
        let mut free = |rule: &Rule| {
            PORTS.into_iter().find(|port| !rule.avoided_ports.contains(port) && taken.insert(*port))
        };
        pool_spec
            .rules
            .iter()
            .zip(ports)
            .filter_map(|(rule, port)| Some((rule, port.or_else(|| free(rule))?)))
            .collect()
    }

    /// Adds the child, or corrects these properties of it and leaves the rest.
    fn ensure(&mut self, kind: &'static str, name: &str, properties: &Value) {
        let list = self.lists.entry(kind).or_default();
        let Some(child) = list.iter_mut().find(|child| says(&child["name"], name)) else {
            list.push(json!({"name": name, "properties": properties}));
            return;
        };
        for (key, wanted) in properties.as_object().into_iter().flatten() {
            let found = &child["properties"][key];
            let same = match wanted {
                Value::String(text) => says(found, text),
                Value::Object(_) => says(&found["id"], json::text(&wanted["id"])),
                _ => found == wanted,
            };
            if !same {
                json::set(child, &["properties", key], wanted.clone());
            }
        }
    }
}

pub fn port_of(rule: &Value) -> Option<u16> {
    rule["properties"]["frontendPort"].as_u64()?.try_into().ok()
}
