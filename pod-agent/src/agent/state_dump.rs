//! What the agent shows of its state. Each field is picked here, so that no private key can get in.

use egress_common::state_dump::Requests;
use egress_datapath::probe::Reports;
use serde_json::{Value, json};
use tokio::sync::watch;

use super::attachment::Attachment;
use super::endpoints::Endpoints;
use super::store::Store;

pub async fn answer(
    mut requests: Requests,
    store: Store,
    endpoints: Endpoints,
    probes: watch::Receiver<Reports>,
) {
    while let Some(reply) = requests.recv().await {
        let pods = Vec::from_iter(store.all().iter().map(|attachment| pod(attachment, &endpoints)));
        let probes = Value::from_iter(
            probes.borrow().iter().map(|(node, report)| (node.to_string(), format!("{:?}", report.health))),
        );
        let _ = reply.send(json!({"pods": pods, "probes": probes}));
    }
}

fn pod(attachment: &Attachment, endpoints: &Endpoints) -> Value {
    let steering = &attachment.steering;
    let own = steering.lanes().map(|(lane, endpoint)| (lane, attachment.gateway.clone(), endpoint));
    let others = (steering.other_lanes.keys().zip(attachment.other_gateways()))
        .map(|(lane, (gateway, other))| (*lane, Some(gateway), other.gateway.endpoint));
    let tunnels = own.chain(others).map(|(lane, gateway, endpoint)| {
        json!({
            "link": lane.link(),
            "gateway": gateway.map(|gateway| gateway.to_string()),
            "endpoint": endpoint,
            "takesNewConnections": lane == steering.lane,
        })
    });
    json!({
        "pod": attachment.pod.to_string(),
        "sandboxId": attachment.sandbox_id,
        "address": steering.address,
        "publicKey": steering.key.public_key(),
        "gateway": attachment.gateway.as_ref().map(ToString::to_string),
        "tunnels": Vec::from_iter(tunnels),
        "tunnelledRanges": steering.tunnelled.len(),
        "directRanges": steering.direct.len(),
        "isRestricted": steering.permits.is_some(),
        "ready": endpoints.status(&attachment.sandbox_id).map(|status| status.ready),
    })
}
