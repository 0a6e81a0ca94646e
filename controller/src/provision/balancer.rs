//! The load balancer that all pools share. Each pool has a frontend and a backend pool named by
//! its id, and each placement a rule, a probe and a note.

mod draft;
mod writer;

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::sync::Arc;

use draft::Draft;
use serde_json::{Value, json};
pub use writer::Writer;

use super::Tags;
use crate::azure::json::{self, State};
use crate::azure::{Config, ResourceId, Write};

pub const PORTS: RangeInclusive<u16> = 6000..=6999;

/// Follows a rule's name in the name of its note.
pub const NOTE_NAME_END: &str = "-owner";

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

/// The write that gives every pool its spec, or `None` if they have it.
pub fn plan(
    config: &Config,
    existing: Option<&Value>,
    pool_specs: &[&PoolSpec],
    scope: PortScope,
) -> Option<Write> {
    let blank = json!({"location": config.location, "sku": {"name": "Standard", "tier": "Regional"}});
    let before = Draft::new(config, existing.unwrap_or(&blank));
    let (mut draft, mut lacks_tags) = (before.clone(), false);
    for pool_spec in pool_specs {
        draft.remove_unwanted(pool_spec);
        draft.add_wanted(pool_spec, scope);
        // Also on the way out, since a policy may refuse any write that lacks them.
        pool_spec.tags.put_on(&mut draft.document);
        lacks_tags |= !pool_spec.rules.is_empty() && draft.document["tags"] != before.document["tags"];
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
    let changed = has_changed || lacks_note || lacks_tags || json::state(existing) == State::Failed;
    changed.then(|| Write::update(id, existing, draft.into_document()))
}

#[cfg(test)]
mod tests;
