//! The controller's binary against a real API server and the fake, with the chart's own RBAC and no nodes.
#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod admission;
mod cluster;
mod credentials;
mod drain;
mod gateways;
mod leadership;
mod metrics;
#[path = "../support/scrape.rs"]
mod scrape;
mod manifests;
mod packaging;
mod references;
#[path = "../support/mod.rs"]
mod support;
mod validation;
