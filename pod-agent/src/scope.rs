//! The file from which the plugin tells, without the agent, whether a selector or default can apply to a pod.

use std::collections::BTreeSet;
use std::io::ErrorKind;
use std::path::Path;

use serde::{Deserialize, Serialize};

/// It outlives a restart of the node, after which pods may start before the agent does.
pub const PATH: &str = "/var/lib/static-egress/scope.json";

/// Later releases must read what this one wrote.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Scope {
    /// Where static-egress is installed.
    pub own_namespace: String,
    /// Those in which no pod starts without the agent.
    pub namespaces: BTreeSet<String>,
    /// Those with a selector, whose pods were marked at creation if it matched them then.
    #[serde(default)]
    pub selecting: BTreeSet<String>,
    /// The UIDs of this node's pods that have a gateway, and no annotation that shows it.
    #[serde(default)]
    pub pods: BTreeSet<String>,
}

impl Scope {
    /// Empty if no agent has written it yet.
    pub fn read(path: &Path) -> anyhow::Result<Self> {
        match std::fs::read(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(Self::default()),
            bytes => Ok(serde_json::from_slice(&bytes?)?),
        }
    }
}
