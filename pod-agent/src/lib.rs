//! Steers pods into their gateway's tunnel.
//!
//! The container runtime runs [`plugin`] for every pod. For a pod that may have a gateway, the plugin
//! hands over to the node's [`agent`], which does the work and looks after the pod from then on.

pub mod agent;
mod node;
pub mod plugin;
mod protocol;
mod scope;
#[cfg(test)]
mod testing;
pub mod uninstall;
