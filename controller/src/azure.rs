//! Azure Resource Manager. A reply is read once into a [`view`], and also kept as JSON for the next write, because
//! the SDK's types drop the fields that they do not know.

#[cfg(test)]
pub(crate) mod arbitrary;
mod client;
mod config;
mod credential;
mod error;
mod id;
pub(crate) mod json;
pub(crate) mod metrics;
mod permissions;
mod pod_addresses;
mod transport;
pub(crate) mod view;

pub use client::{Arm, Tokens};
pub(crate) use client::{Collection, Write};
pub(crate) use config::node_resource_group;
pub use config::{Config, Environment, PartialConfig};
pub use credential::Credential;
pub(crate) use error::DENIED_REMEDY;
pub use error::Error;
pub(crate) use id::Kind;
pub use id::ResourceId;
pub(crate) use id::is_name;
pub(crate) use permissions::{DenyAssignments, Permissions};
pub use pod_addresses::pod_addresses;
pub use transport::{Https, Transport};
