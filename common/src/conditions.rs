//! Status conditions.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};
use k8s_openapi::jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::api::Reason;

/// A pod started now gets working egress.
pub const READY: &str = "Ready";
/// Something needs attention, whether or not traffic flows.
pub const DEGRADED: &str = "Degraded";

/// What a condition says, without its bookkeeping.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Verdict {
    pub holds: bool,
    pub reason: Reason,
    pub message: String,
}

impl Verdict {
    pub fn yes(reason: Reason, message: impl Into<String>) -> Self {
        Self { holds: true, reason, message: message.into() }
    }

    pub fn no(reason: Reason, message: impl Into<String>) -> Self {
        Self { holds: false, ..Self::yes(reason, message) }
    }

    /// The verdict of the condition of this type, if there is one.
    pub fn find(conditions: &[Condition], kind: &str) -> Option<Self> {
        let condition = conditions.iter().find(|condition| condition.type_ == kind)?;
        Some(Self {
            holds: condition.status == "True",
            reason: condition.reason.clone().into(),
            message: condition.message.clone(),
        })
    }

    /// Keeps the transition time in `previous` unless the status has changed.
    pub fn to_condition(
        &self,
        kind: &str,
        generation: Option<i64>,
        previous: &[Condition],
        now: Timestamp,
    ) -> Condition {
        let status = if self.holds { "True" } else { "False" };
        let unchanged = previous.iter().find(|old| old.type_ == kind && old.status == status);
        Condition {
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
        let first = [Verdict::no(Reason::Provisioning, "").to_condition(READY, None, &[], at(1))];
        let reworded = Verdict::no(Reason::NoMachines, "").to_condition(READY, None, &first, at(2));
        let flipped = Verdict::yes(Reason::Serving, "").to_condition(READY, None, &first, at(3));
        assert_eq!(reworded.last_transition_time.0, at(1));
        assert_eq!(flipped.last_transition_time.0, at(3));
    }
}
