//! What the agent shows of its state. Each field is picked here, so that no private key can get in.

use std::collections::BTreeMap;

use egress_common::key::Key;
use serde_json::{Value, json};

use crate::intent::Assignment;

/// The tunnels that the node is to serve, and the gateways that it cannot.
pub fn of(assignment: &Assignment) -> Value {
    let mut tunnels = Vec::new();
    for (gateway, ports) in &assignment.gateways {
        for (port, probe) in ports {
            let Some(tunnel) = assignment.intent.tunnels.get(port) else { continue };
            tunnels.push(json!({
                "gateway": gateway.to_string(),
                "port": port,
                "publicKey": tunnel.key.public_key(),
                "frontend": tunnel.frontend,
                "sourceAddress": tunnel.secondary,
                "isDraining": assignment.drains.running.contains(probe),
                "isDrained": assignment.drains.finished.contains(probe),
                "peers": tunnel.pods,
            }));
        }
    }
    json!({
        "tunnels": tunnels,
        "refused": by_name(&assignment.refused),
        "unreadable": by_name(&assignment.unknown),
        "forbiddenRanges": assignment.intent.forbidden.len(),
    })
}

fn by_name(causes: &BTreeMap<Key, String>) -> Value {
    causes.iter().map(|(gateway, cause)| (gateway.to_string(), cause.as_str())).collect()
}
