//! Namespaces, links, routes, WireGuard and nftables for both agents. It knows no Kubernetes.
//!
//! [`gateway`] and [`pod`] each observe the kernel, plan steps with a pure function, and apply
//! them. [`engine`] is WireGuard for kernels that lack it.

mod apply;
pub mod engine;
pub mod gateway;
mod keys;
#[cfg(test)]
mod model;
mod netlink;
mod netns;
mod nft;
pub mod pod;
mod state;
mod wireguard;

pub use keys::{PrivateKey, PublicKey};
pub use netns::Netns;
pub use wireguard::{Backend, BackendChoice, WireGuard};
