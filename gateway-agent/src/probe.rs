//! The load balancer's health probe.

use axum::Router;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::routing::get;
use tokio::sync::watch;

use crate::service::Service;

pub fn routes(service: watch::Receiver<Service>) -> Router {
    Router::new().route(&egress_common::names::probe_path("{*uid}"), get(answer)).with_state(service)
}

async fn answer(State(service): State<watch::Receiver<Service>>, Path(uid): Path<String>) -> StatusCode {
    if uid.contains('/') {
        StatusCode::BAD_REQUEST
    } else if service.borrow().ready.values().any(|(ready, _)| *ready == uid) {
        StatusCode::OK
    } else {
        StatusCode::SERVICE_UNAVAILABLE
    }
}
