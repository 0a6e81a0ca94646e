//! The load balancer's health probe.

use std::collections::BTreeSet;

use axum::Router;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::routing::get;
use tokio::sync::watch;

use crate::service::Service;

/// The UIDs of the gateways that the load balancer has been told are healthy.
pub type Probed = BTreeSet<String>;

type Shared = (watch::Receiver<Service>, watch::Sender<Probed>);

pub fn routes(service: watch::Receiver<Service>, probed: watch::Sender<Probed>) -> Router {
    Router::new()
        .route(&egress_common::names::probe_path("{*uid}"), get(answer))
        .with_state((service, probed))
}

async fn answer(State((service, probed)): State<Shared>, Path(uid): Path<String>) -> StatusCode {
    if uid.contains('/') {
        return StatusCode::BAD_REQUEST;
    }
    let service = service.borrow();
    let is_served = |uid: &String| service.ready.values().any(|(ready, _)| ready == uid);
    let healthy = is_served(&uid);
    probed.send_if_modified(|probed| {
        probed.retain(is_served);
        healthy && probed.insert(uid)
    });
    if healthy { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE }
}
