//! What the plugin and the agent say to each other: one line of JSON each way.
//! A plugin and an agent of different releases meet during an upgrade, so only add to it.

use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::time::Duration;

use egress_common::cache::Key;
use serde::{Deserialize, Serialize};

pub const DEFAULT_SOCKET: &str = "/var/run/static-egress/agent.sock";
pub const MAX_MESSAGE_BYTES: u64 = 64 * 1024;

/// The agent gives up on an ADD after this long, and undoes it.
pub const ADD_DEADLINE: Duration = Duration::from_secs(25);

#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "command", rename_all = "camelCase", rename_all_fields = "camelCase")]
pub enum Request {
    Add(Sandbox),
    Check(Sandbox),
    Delete { sandbox_id: String },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Sandbox {
    pub sandbox_id: String,
    pub netns: PathBuf,
    pub pod: Key,
    pub pod_uid: Option<String>,
    pub address: Option<Ipv4Addr>,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "outcome", rename_all = "camelCase")]
pub enum Reply {
    Steered,
    /// The pod uses no gateway, or no longer does.
    NotSteered,
    Failed {
        message: String,
    },
}

/// The CNI specification's rule. It also makes the id safe as a file's name.
pub fn is_sandbox_id(id: &str) -> bool {
    id.len() <= 200
        && id.starts_with(|first: char| first.is_ascii_alphanumeric())
        && id.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_.-".contains(&byte))
}
