//! The controller's binary against a real API server and the fake, with the chart's own RBAC and no nodes.
#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod admission;
mod cluster;
mod credentials;
mod drain;
mod dry_run;
mod explain;
mod gateways;
mod leadership;
mod plugin;
#[path = "../support/mod.rs"]
mod support;
mod validation;
