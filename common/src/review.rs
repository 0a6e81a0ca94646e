//! What the controller tells `kubectl egress check` and `plan`. `-o json` prints these types.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::api::Reason;
use crate::conditions::Condition;

pub const PATH: &str = "/review";
/// Holds the UID of the controller's pod, which a caller that can only reach the port does not know.
pub const POD_UID_HEADER: &str = "x-pod-uid";

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Review {
    pub checks: Vec<Finding>,
    pub plan: Plan,
}

/// From best to worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Outcome {
    Ok,
    Warning,
    Unknown,
    Failed,
}

impl Outcome {
    pub fn label(self) -> &'static str {
        match self {
            Self::Ok => "ok",
            Self::Warning => "warning",
            Self::Unknown => "unknown",
            Self::Failed => "FAILED",
        }
    }
}

/// The result of one check, or of one step on a packet's way.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Finding {
    pub name: String,
    pub outcome: Outcome,
    /// One word, which docs/troubleshooting.md explains.
    #[serde(default, skip_serializing_if = "Reason::is_unstated")]
    pub reason: Reason,
    pub message: String,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub remedy: String,
}

impl Finding {
    pub fn ok(name: &str, message: impl Into<String>) -> Self {
        let (reason, remedy) = Default::default();
        Self { name: name.to_owned(), outcome: Outcome::Ok, reason, message: message.into(), remedy }
    }

    pub fn unknown(name: &str, message: impl Into<String>) -> Self {
        Self { outcome: Outcome::Unknown, ..Self::ok(name, message) }
    }

    pub fn warning(name: &str, why: Condition) -> Self {
        Self { outcome: Outcome::Warning, reason: why.reason, ..Self::ok(name, why.message) }
    }

    pub fn failed(name: &str, why: Condition) -> Self {
        Self { outcome: Outcome::Failed, ..Self::warning(name, why) }
    }

    /// Starts the message with what it is about.
    pub fn about(self, subject: impl fmt::Display) -> Self {
        Self { message: format!("{subject}: {}", self.message), ..self }
    }

    /// The message and the reason.
    pub fn text(&self) -> String {
        match &self.reason {
            Reason::Unstated => self.message.clone(),
            reason => format!("{} [{reason}]", self.message),
        }
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Plan {
    pub changes: Vec<Change>,
    /// Gateways that are refused or could not be read. `changes` has nothing for them.
    pub unplanned: Vec<Unplanned>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Change {
    pub verb: Verb,
    /// An Azure resource id.
    pub resource: String,
    /// As namespace/name.
    pub gateways: Vec<String>,
    pub details: Vec<String>,
    /// It starts only when other changes have ended.
    pub waits: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Verb {
    Create,
    Update,
    Delete,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Unplanned {
    pub gateway: String,
    pub reason: Reason,
    pub message: String,
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for change in &self.changes {
            let verb = match change.verb {
                Verb::Create => "create",
                Verb::Update => "update",
                Verb::Delete => "delete",
            };
            writeln!(f, "{}{verb} {}", if change.waits { "later " } else { "" }, change.resource)?;
            if !change.gateways.is_empty() {
                writeln!(f, "    for {}", change.gateways.join(", "))?;
            }
            change.details.iter().try_for_each(|detail| writeln!(f, "    {detail}"))?;
        }
        for Unplanned { gateway, reason, message } in &self.unplanned {
            writeln!(f, "not planned: {gateway}: {message} [{reason}]")?;
        }
        match (self.changes.len(), self.unplanned.len()) {
            (0, 0) => writeln!(f, "No changes."),
            (changes, 0) => writeln!(f, "Changes: {changes}."),
            (changes, gaps) => writeln!(f, "Incomplete. Changes: {changes}. Gateways not planned: {gaps}."),
        }
    }
}
