//! The load balancer that all pools share. Each pool has a frontend and a backend pool named by
//! its id, and each placement a rule, a probe and a note.

mod writer;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;
use std::sync::Arc;

use serde_json::{Value, json};
pub use writer::Writer;

use super::Tags;
use crate::azure::json::{self, State, items, reference, says};
use crate::azure::{Config, ResourceId, Write};

pub const PORTS: RangeInclusive<u16> = 6000..=6999;

/// Follows a rule's name in the name of its note.
pub const NOTE_NAME_END: &str = "-owner";

const FRONTENDS: &str = "frontendIPConfigurations";
const BACKENDS: &str = "backendAddressPools";
const RULES: &str = "loadBalancingRules";
const PROBES: &str = "probes";

/// What one pool wants of the load balancer.
#[derive(Clone, Debug, PartialEq)]
pub struct PoolSpec {
    pub pool_id: String,
    /// Where a missing frontend is made. `None` while an empty pool shows no subnet.
    pub subnet: Option<ResourceId>,
    pub zones: Vec<String>,
    pub tags: Tags,
    pub probe_port: u16,
    pub rules: Vec<Rule>,
    pub unwanted_rules: Vec<String>,
    pub notes: Vec<Note>,
    /// The port of every placement in any pool, by the name of its rule, which may be missing for now.
    pub known_ports: Arc<BTreeMap<String, u16>>,
    /// The pool's model or machines still refer to the backend pool.
    pub has_members: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Rule {
    pub name: String,
    pub probe_path: String,
    /// The port that pods already use.
    pub port: Option<u16>,
    /// What a new port must not be.
    pub avoided_ports: Vec<u16>,
}

/// A probe that no rule uses, and whose path is a record. It joins any write, and mostly causes none.
#[derive(Clone, Debug, PartialEq)]
pub struct Note {
    pub rule: String,
    pub path: String,
    /// One with another path is reason enough for a write.
    pub must_be_right: bool,
    /// So is its absence.
    pub must_exist: bool,
}

/// How far a new rule's port must be unique.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PortScope {
    Frontend,
    Balancer,
}

pub fn rule_uses(rule: &Value, backend_pool: &ResourceId) -> bool {
    json::refers_to(&rule["properties"]["backendAddressPool"], backend_pool)
}

pub fn port_of(rule: &Value) -> Option<u16> {
    rule["properties"]["frontendPort"].as_u64()?.try_into().ok()
}

/// The write that gives every pool its spec, or `None` if they have it.
pub fn plan(
    config: &Config,
    existing: Option<&Value>,
    pool_specs: &[&PoolSpec],
    scope: PortScope,
) -> Option<Write> {
    let blank = json!({"location": config.location, "sku": {"name": "Standard", "tier": "Regional"}});
    let before = Draft::new(config, existing.unwrap_or(&blank));
    let mut draft = before.clone();
    for pool_spec in pool_specs {
        draft.remove_unwanted(pool_spec);
        draft.add_wanted(pool_spec, scope);
        // Also on the way out, since a policy may refuse any write that lacks them.
        pool_spec.tags.put_on(&mut draft.document);
    }
    let has_changed = draft.lists != before.lists;
    let mut lacks_note = false;
    for pool_spec in pool_specs {
        lacks_note |= draft.add_notes(pool_spec);
    }
    let id = config.balancer.clone();
    let Some(existing) = existing else {
        return has_changed.then(|| Write::create(id, draft.into_document()));
    };
    let is_leaving = pool_specs.iter().any(|pool_spec| !pool_spec.unwanted_rules.is_empty());
    if is_leaving && draft.is_empty() {
        return Some(Write::delete(id, existing));
    }
    // Writing it again is how a failed resource is repaired.
    let lacks_tags =
        pool_specs.iter().any(|pool_spec| !pool_spec.rules.is_empty() && !pool_spec.tags.are_on(existing));
    let changed = has_changed || lacks_note || lacks_tags || json::state(existing) == State::Failed;
    changed.then(|| Write::update(id, existing, draft.into_document()))
}

/// The load balancer as read, with its four lists of children taken out for editing.
#[derive(Clone)]
struct Draft<'a> {
    config: &'a Config,
    document: Value,
    lists: BTreeMap<&'static str, Vec<Value>>,
}

impl<'a> Draft<'a> {
    fn new(config: &'a Config, document: &Value) -> Self {
        let lists = [FRONTENDS, BACKENDS, RULES, PROBES]
            .map(|kind| (kind, items(&document["properties"][kind]).to_vec()));
        Self { config, document: document.clone(), lists: lists.into() }
    }

    fn into_document(mut self) -> Value {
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

    fn is_empty(&self) -> bool {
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

    fn remove_unwanted(&mut self, pool_spec: &PoolSpec) {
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

    fn add_wanted(&mut self, pool_spec: &PoolSpec, scope: PortScope) {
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
    fn add_notes(&mut self, pool_spec: &PoolSpec) -> bool {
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

#[cfg(test)]
mod tests;
