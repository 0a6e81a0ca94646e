//! From the watched objects to what the provisioner is asked for.

use std::collections::BTreeMap;

use egress_common::api::{Reason, Tunnel};
use egress_common::ids::{GatewayUid, PlacementId};
use egress_common::key::Key;
use kube::Resource;
use tokio::sync::watch;

use super::gateway_objects::{GatewayObjects, inherit_from, is_deleted};
use super::status;
use super::watches::Watches;
use crate::provision::{Declared, Gateway, Intent, NodeReport};

pub fn of(watches: &Watches) -> Intent {
    let mut all_objects = watches.all_objects();
    all_objects.sort_by_key(GatewayObjects::created);
    let nodes = watches.node_view();
    let gateway = |objects: &GatewayObjects| {
        Some(Gateway { reports: reports(objects, &nodes), ..objects.to_provision()? })
    };
    let gateways = watches.gateways.read();
    let unreadable = |key: &Key| Declared {
        key: key.clone(),
        uid: None,
        deleting: false,
        source: None,
        fixed: Vec::new(),
        inherit_from: None,
    };
    let declared = gateways.valid.iter().map(|(key, gateway)| Declared {
        key: key.clone(),
        uid: GatewayUid::of(gateway.meta()),
        deleting: is_deleted(gateway.meta()),
        source: [&gateway.spec.egress.public_ip_prefix_id, &gateway.spec.egress.nat_gateway_id]
            .into_iter()
            .find_map(|id| id.parse().ok()),
        fixed: gateway.spec.egress.fixed_addresses().unwrap_or_default(),
        inherit_from: inherit_from(gateway),
    });
    let placements = watches.own_placements();
    let stored =
        placements.iter().map(|stored| (stored.placement.id.clone(), stored.release_request.clone()));
    Intent {
        gateways: all_objects.iter().filter_map(gateway).collect(),
        declared: declared.chain(gateways.malformed.keys().map(unreadable)).collect(),
        nodes: watches.nodes.read().valid.values().filter_map(|node| node.gateway.clone()).collect(),
        stored: stored.collect(),
    }
}

/// Sends each new intent.
pub async fn publish(mut watches: Watches, sender: watch::Sender<Intent>) {
    loop {
        let intent = of(&watches);
        sender.send_if_modified(|old| std::mem::replace(old, intent) != *old);
        watches.changed().await;
    }
}

/// Empty for a gateway with one tunnel, whose nodes' ups and downs are no reason to look at Azure.
fn reports(objects: &GatewayObjects, states: &status::Nodes) -> BTreeMap<PlacementId, Vec<NodeReport>> {
    let status = objects.machines.as_ref().and_then(|child| child.status.as_ref());
    let tunnels = status.map(|status| &status.tunnels).filter(|tunnels| tunnels.len() > 1);
    let public_key = objects
        .parent()
        .and_then(|gateway| Some(&gateway.status.as_ref()?.gateway_server_profile.public_key));
    let of = |tunnel: &Tunnel| {
        let nodes = status::nodes_of(&objects.key, tunnel, public_key.map_or("", |key| key), states);
        let report = |node: egress_common::api::GatewayNode| {
            let state = states.get(&node.machine.name).filter(|_| node.reason != Reason::NotRunning)?;
            let connections = state.served(&objects.key, tunnel.port).and_then(|served| served.connections);
            Some(NodeReport {
                cordoned: state.cordoned,
                ready: node.ready,
                idle: node.drain.is_some() && connections == Some(0),
                primary_ip: node.machine.primary_ip,
            })
        };
        (PlacementId::new(&tunnel.placement), nodes.into_iter().filter_map(report).collect())
    };
    tunnels.into_iter().flatten().map(of).collect()
}
