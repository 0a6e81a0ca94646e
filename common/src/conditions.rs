//! Status conditions.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition as StoredCondition, Time};
use k8s_openapi::jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::api::Reason;

/// A pod started now gets working egress.
pub const READY: &str = "Ready";
/// Something needs attention, whether or not traffic flows.
pub const DEGRADED: &str = "Degraded";

/// A status condition, without its type and times.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Condition {
    pub holds: bool,
    pub reason: Reason,
    pub message: String,
}

impl Condition {
    pub fn yes(reason: Reason, message: impl Into<String>) -> Self {
        Self { holds: true, reason, message: message.into() }
    }

    pub fn no(reason: Reason, message: impl Into<String>) -> Self {
        Self { holds: false, ..Self::yes(reason, message) }
    }

    /// The condition of this type, if there is one.
    pub fn find(stored: &[StoredCondition], kind: &str) -> Option<Self> {
        let found = stored.iter().find(|found| found.type_ == kind)?;
        Some(Self {
            holds: found.status == "True",
            reason: found.reason.clone().into(),
            message: found.message.clone(),
        })
    }

    /// Keeps the transition time in `previous` unless the status has changed.
    pub fn to_stored(
        &self,
        kind: &str,
        generation: Option<i64>,
        previous: &[StoredCondition],
        now: Timestamp,
    ) -> StoredCondition {
        let status = if self.holds { "True" } else { "False" };
        let unchanged = previous.iter().find(|old| old.type_ == kind && old.status == status);
        StoredCondition {
            type_: kind.to_owned(),
            status: status.to_owned(),
            reason: self.reason.to_string(),
            message: self.message.clone(),
            observed_generation: generation,
            last_transition_time: unchanged.map_or(Time(now), |old| old.last_transition_time.clone()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_transition_time_moves_only_with_the_status() {
        let at = |second| Timestamp::from_second(second).unwrap();
        let first = [Condition::no(Reason::Provisioning, "").to_stored(READY, None, &[], at(1))];
        let reworded = Condition::no(Reason::NoMachines, "").to_stored(READY, None, &first, at(2));
        let flipped = Condition::yes(Reason::Serving, "").to_stored(READY, None, &first, at(3));
        assert_eq!(reworded.last_transition_time.0, at(1));
        assert_eq!(flipped.last_transition_time.0, at(3));
    }
}
