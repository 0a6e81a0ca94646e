//! Why a call to Azure failed.

use std::time::Duration;

use egress_common::api::Reason;
use egress_common::conditions::Condition;
use serde_json::Value;

use super::json::{items, text};

const MAX_MESSAGE_CHARACTERS: usize = 900;

pub(crate) const DENIED_REMEDY: &str = "No role overrides a deny assignment. If it is AKS's node resource group lockdown, lift it with `az aks update --nrg-lockdown-restriction-level Unrestricted`; AKS Automatic first needs `az aks update --sku base`.";

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{code}: {message}")]
pub struct Error {
    /// `None` if no reply came, or the failure was reported by an operation.
    pub(crate) status: Option<u16>,
    pub(crate) code: String,
    pub(crate) message: String,
    pub(crate) retry_after: Option<Duration>,
}

impl Error {
    pub fn new(code: impl ToString, message: impl AsRef<str>) -> Self {
        Self {
            status: None,
            code: code.to_string(),
            message: message.as_ref().chars().take(MAX_MESSAGE_CHARACTERS).collect(),
            retry_after: None,
        }
    }

    /// From an error reply or a failed operation. Compute's 429 has no `error` wrapper.
    pub(super) fn from_body(body: &Value, fallback_code: impl ToString) -> Self {
        let error = body.get("error").unwrap_or(body);
        let mut message = text(&error["message"]).to_owned();
        for detail in items(&error["details"]) {
            message += &format!(" [{}: {}]", text(&detail["code"]), text(&detail["message"]));
        }
        Self::new(error["code"].as_str().unwrap_or(&fallback_code.to_string()), message)
    }

    /// Azure's code, in the form that a condition's reason must have.
    pub(crate) fn reason(&self) -> Reason {
        if self.is_throttling() {
            return Reason::AzureThrottled;
        }
        if self.is_denied() {
            return Reason::DenyAssignmentAuthorizationFailed;
        }
        let code: String = self.code.chars().filter(char::is_ascii_alphanumeric).take(100).collect();
        if code.starts_with(char::is_alphabetic) { code.into() } else { Reason::AzureError }
    }

    pub(crate) fn condition(&self) -> Condition {
        Condition::no(self.reason(), self.to_string())
    }

    /// A deny assignment on a resource that the body only names comes under the code for a missing role.
    fn is_denied(&self) -> bool {
        self.code == "DenyAssignmentAuthorizationFailed"
            || (self.status == Some(403) && self.message.contains("deny assignment"))
    }

    /// What the user can do about a refusal that is not about the request itself.
    pub(super) fn remedy(&self, identity: &str) -> Option<String> {
        if self.is_denied() {
            Some(DENIED_REMEDY.to_owned())
        } else if self.code == "RequestDisallowedByPolicy" {
            Some("If the policy demands tags, give them in the chart value azureTags, or for a scale set or NIC on its pool. Otherwise ask for an exemption from it.".to_owned())
        } else if self.status == Some(403) && self.code.ends_with("AuthorizationFailed") {
            Some(format!("Grant {identity} a role with that action on that scope."))
        } else {
            None
        }
    }

    pub(super) fn is_throttling(&self) -> bool {
        self.status == Some(429) && !self.is_lost_race()
    }

    /// Azure objects to what was asked, so asking the same again is unlikely to help.
    pub(crate) fn is_refusal(&self) -> bool {
        matches!(self.status, Some(400 | 403 | 409)) && !self.is_lost_race()
    }

    /// Someone else wrote first. Reading again is all it takes, so it is no news to the user.
    pub(crate) fn is_lost_race(&self) -> bool {
        let races = [
            "OperationPreempted",
            "Canceled",
            "AnotherOperationInProgress",
            "Conflict",
            "RetryableError",
            "RetryableErrorDueToAnotherOperation",
        ];
        self.status == Some(412)
            || self.code == Reason::EtagMissing.to_string()
            || races.contains(&self.code.as_str())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;
    use crate::azure::arbitrary::{misshapen, seeded, text};

    fn body(code: &str, message: &str) -> Value {
        json!({"code": code, "message": message, "details": [{"code": "Inner", "message": "why"}]})
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn the_wrapper_makes_no_difference(code in text(), message in text()) {
            let bare = body(&code, &message);
            let error = Error::from_body(&json!({"error": bare}), "Fallback");
            prop_assert_eq!(&error, &Error::from_body(&bare, "Fallback"));
            prop_assert_eq!((error.code, error.message), (code, format!("{message} [Inner: why]")));
        }

        #[test]
        fn any_body_fits_in_a_condition(body in misshapen(json!({"error": body(&"A.b".repeat(99), &"é".repeat(999))}))) {
            let error = Error::from_body(&body, "Http500");
            let reason = error.reason().to_string();
            prop_assert!(reason.starts_with(|first: char| first.is_ascii_alphabetic()));
            prop_assert!(reason.len() <= 100 && reason.chars().all(|c| c.is_ascii_alphanumeric()));
            prop_assert!(error.message.chars().count() <= MAX_MESSAGE_CHARACTERS);
        }
    }
}
