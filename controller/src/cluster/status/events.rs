//! A gateway's events.

use egress_common::api::{Reason, StaticGatewayConfigurationStatus};
use egress_common::conditions::{Condition, DEGRADED, READY};
use kube::runtime::events::{Event, EventType};

const MAX_EVENT_NOTE_BYTES: usize = 1024;

/// What is news between two statuses.
pub fn events(
    old: Option<&StaticGatewayConfigurationStatus>,
    new: &StaticGatewayConfigurationStatus,
) -> Vec<Event> {
    let event = |type_, reason: Reason, mut note: String| {
        note.truncate(note.floor_char_boundary(MAX_EVENT_NOTE_BYTES));
        Event {
            type_,
            reason: reason.to_string(),
            note: Some(note),
            action: "Reconcile".to_owned(),
            secondary: None,
        }
    };
    let find = |status: &StaticGatewayConfigurationStatus, kind| {
        Condition::find(&status.conditions, kind).filter(|condition| condition.holds)
    };
    let newly = |kind| {
        find(new, kind).filter(|now| {
            old.and_then(|old| find(old, kind)).is_none_or(|before| before.reason != now.reason)
        })
    };

    let mut events = Vec::new();
    let before = old.map_or("", |old| &old.egress_ip_prefix);
    if new.egress_ip_prefix != before && !new.egress_ip_prefix.is_empty() {
        let note = format!("Traffic leaves from {}.", new.egress_ip_prefix);
        events.push(match before {
            "" => event(EventType::Normal, Reason::AddressesAssigned, note),
            _ => {
                event(EventType::Warning, Reason::AddressesChanged, format!("{note} It left from {before}."))
            }
        });
    }
    let old_key = old.map_or("", |old| &old.gateway_server_profile.public_key);
    let new_key = new.gateway_server_profile.public_key.as_str();
    if new_key != old_key && !new_key.is_empty() && !old_key.is_empty() {
        let note = "The gateway has a new WireGuard key. Nodes and pods follow by themselves.";
        events.push(event(EventType::Normal, Reason::KeyRotated, note.to_owned()));
    }
    events.extend(newly(READY).map(|ready| event(EventType::Normal, Reason::Ready, ready.message)));
    events
        .extend(newly(DEGRADED).map(|degraded| event(EventType::Warning, degraded.reason, degraded.message)));
    events
}
