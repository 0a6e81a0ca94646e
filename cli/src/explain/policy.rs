//! Whether NetworkPolicy lets the traffic into the tunnel.

use std::net::IpAddr;

use egress_common::cache::Key;
use egress_common::conditions::Verdict;
use egress_common::policy::{Permit, Policy, Restriction, protocol_number};
use egress_common::review::Finding;
use k8s_openapi::api::networking::v1::NetworkPolicy;
use kube::api::ListParams;

use super::Case;
use crate::cluster::list;
use crate::output::some_of;

pub const STEP: &str = "policy";

pub async fn check(case: &Case<'_>) -> anyhow::Result<Finding> {
    let found =
        list::<NetworkPolicy>(case.cluster.within(Some(&case.key.namespace)), ListParams::default()).await?;
    let policies: Vec<_> =
        found.iter().filter_map(|policy| Some((Key::of(&policy.metadata), Policy::of(policy)?))).collect();
    let Some(restriction) =
        Restriction::of(&case.candidate, policies.iter().map(|(key, policy)| (key, policy)))
    else {
        return Ok(Finding::ok(STEP, "No NetworkPolicy restricts the pod's egress."));
    };
    let policy = format!("NetworkPolicy ({})", some_of(&restriction.policies));
    if !case.installation()?.is_some_and(|found| found.enforces_policy()) {
        let message = format!("{policy} selects the pod, but is not enforced on tunnelled traffic.");
        return Ok(Finding::warning(STEP, Verdict::no("PolicyNotEnforced", message)));
    }
    let denied = |what: String| {
        Ok(Finding::failed(STEP, Verdict::no("DeniedByPolicy", format!("{policy} allows nothing {what}."))))
    };
    let partly = |what: &str| {
        Ok(Finding::warning(
            STEP,
            Verdict::no("PolicyRestricts", format!("{policy} allows only some {what}.")),
        ))
    };
    let Some(destination) = &case.destination else {
        return match restriction.permits.is_empty() {
            true => denied("outside the cluster".to_owned()),
            false => partly("destinations"),
        };
    };

    let protocol = protocol_number(&destination.protocol).unwrap_or_default();
    let mut depends_on_port = false;
    for address in &destination.addresses {
        let IpAddr::V4(address) = address else { continue };
        let covers = |permit: &&Permit| permit.destinations.iter().any(|range| range.contains(address));
        let permits = || restriction.permits.iter().filter(covers);
        match destination.port {
            Some(port) if restriction.allows(*address, protocol, port) => {}
            Some(port) => return denied(format!("to {address} on {} port {port}", destination.protocol)),
            None if permits().next().is_none() => return denied(format!("to {address}")),
            None => depends_on_port |= permits().all(|permit| permit.ports.is_some()),
        }
    }
    if depends_on_port { partly("ports") } else { Ok(Finding::ok(STEP, format!("{policy} allows it."))) }
}
