//! End-to-end tests in a running lab, which they reach only through `e2e/lab`.
//! Those in `tenants`, `traffic` and `waiting` can share it. The rest need it to themselves.
#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod bench;
mod damage;
mod failover;
mod installation;
mod lab;
mod lab_commands;
mod lifecycle;
mod nodes;
mod outages;
mod plugin;
mod pools;
mod sandboxes;
mod soak;
mod streams;
#[path = "../support/mod.rs"]
mod support;
mod tenants;
mod traffic;
mod waiting;
