//! What all components share: the custom resources, their names, and process plumbing.
//! This crate knows neither Azure nor netlink.

pub mod addresses;
pub mod api;
pub mod api_server;
pub mod backoff;
pub mod cache;
pub mod cidr;
pub mod cluster_ranges;
pub mod conditions;
pub mod coverage;
pub mod listing;
pub mod metrics;
pub mod misspelling;
pub mod names;
pub mod node;
pub mod policy;
pub mod process;
pub mod quota;
pub mod remedies;
pub mod review;
pub mod routes;
pub mod sealing;
pub mod selection;
pub mod selector_records;
pub mod services;
pub mod state_dump;
pub mod tasks;
#[cfg(test)]
mod testing;
pub mod turns;
