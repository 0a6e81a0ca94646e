//! Whether a deny assignment, such as AKS's node resource group lockdown, stops what the roles allow.

use std::collections::{BTreeMap, BTreeSet};

use egress_common::api::Reason;
use egress_common::conditions::Condition;
use egress_common::review::Finding;

use crate::azure::{Arm, DENIED_REMEDY, DenyAssignments, ResourceId};

const LOCKDOWN: &str = "lockdown";

/// `needs` has the actions that are needed on each scope.
pub async fn check(arm: &Arm, needs: &BTreeMap<ResourceId, BTreeSet<String>>) -> Vec<Finding> {
    let (mut known, mut denials, mut unreadable) = (BTreeMap::new(), BTreeSet::new(), BTreeMap::new());
    for (scope, actions) in needs {
        // A group's listing covers its resources, but the identity's role may be on the resource alone.
        let mut position = scope.group();
        for candidate in [scope.group(), scope.clone()] {
            position = candidate;
            if !known.contains_key(&position) {
                known.insert(position.clone(), DenyAssignments::read(arm, &position).await);
            }
            if known.get(&position).is_some_and(Result::is_ok) {
                break;
            }
        }
        match known.get(&position) {
            Some(Ok(listed)) => {
                denials.extend(actions.iter().flat_map(|action| listed.denials(scope, action)))
            }
            Some(Err(error)) => drop(unreadable.entry(scope.group()).or_insert_with(|| error.to_string())),
            None => {}
        }
    }

    let mut findings = Vec::new();
    for denial in denials {
        let verb = if denial.is_certain { "stops" } else { "may stop" };
        let message = format!(
            "The deny assignment {:?} on {} {verb} the changes that gateways need. {DENIED_REMEDY}",
            denial.name, denial.scope
        );
        let finding = if denial.is_certain { Finding::failed } else { Finding::warning };
        findings.push(finding(LOCKDOWN, Condition::no(Reason::DenyAssignmentAuthorizationFailed, message)));
    }
    findings
        .extend(unreadable.into_iter().map(|(group, error)| Finding::unknown(LOCKDOWN, error).about(group)));
    if findings.is_empty() {
        findings.push(Finding::ok(LOCKDOWN, "No deny assignment stops the changes that gateways need."));
    }
    findings
}
