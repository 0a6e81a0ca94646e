//! The controller's real provisioner against the fake, in one process and on simulated time.
#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod backing;
mod contract;
mod cost;
mod isolation;
mod modes;
mod ownership;
mod pools;
mod rig;
mod scenarios;
mod sign_in;
mod simulation;
