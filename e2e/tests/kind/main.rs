//! End-to-end tests in a running lab, which they reach only through `e2e/lab`. One at a time.
#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod damage;
mod installation;
mod lab;
mod lab_commands;
mod lifecycle;
mod nodes;
mod outages;
mod pools;
mod sandboxes;
mod soak;
#[path = "../support/mod.rs"]
mod support;
mod traffic;
