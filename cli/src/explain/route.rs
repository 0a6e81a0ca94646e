//! Whether the destination enters the tunnel.

use std::net::IpAddr;

use egress_common::api::{DefaultRoute, Reason};
use egress_common::cluster_ranges::Direct;
use egress_common::conditions::Condition;
use egress_common::policy::protocol_number;
use egress_common::review::Finding;
use egress_common::{cidr, routes};
use ipnet::IpNet;

use super::{Case, Chosen};
use crate::output::some_of;

pub const STEP: &str = "route";

pub async fn check(case: &Case<'_>, chosen: &Chosen) -> anyhow::Result<Finding> {
    let failed = |why| Ok(Finding::failed(STEP, why));
    let Some(installation) = case.installation()?.filter(|found| found.has_pod_agent()) else {
        return failed(Condition::no(
            Reason::NotInstalled,
            "static-egress has no pod agents in this cluster.",
        ));
    };
    let spec = &chosen.gateway.spec;
    let excluded = match cidr::parse_list(&spec.exclude_cidrs) {
        Ok(excluded) => excluded,
        Err(error) => {
            return failed(Condition::no(Reason::InvalidSpec, format!("In excludeCidrs, {error}.")));
        }
    };
    let Some(Direct { ranges: own, services }) = installation.cluster_ranges(case.cluster).await? else {
        let message = "The controller has not published the cluster's address ranges.";
        return failed(Condition::no(Reason::ControllerNotRunning, message));
    };
    let exceptions = installation.exceptions()?;
    let (tunnelled, direct) =
        routes::split(spec.default_route, &excluded, &[own.as_slice(), &exceptions].concat());
    let by_default = spec.default_route == DefaultRoute::StaticEgressGateway;

    let Some(destination) = &case.destination else {
        let direct = IpNet::aggregate(&direct);
        let is_used =
            |range: &IpNet| range.addr().is_ipv4() && !direct.iter().any(|wider| wider.contains(range));
        return match (tunnelled.iter().any(is_used), by_default, some_of(&excluded)) {
            (false, ..) => {
                failed(Condition::no(Reason::NotTunnelled, "No destination at all goes through the gateway."))
            }
            (_, false, ranges) => {
                Ok(Finding::ok(STEP, format!("Only these go through the gateway: {ranges}.")))
            }
            (_, true, ranges) => {
                let others = if ranges.is_empty() { ranges } else { format!(", except {ranges}") };
                Ok(Finding::ok(
                    STEP,
                    format!("What is outside the cluster goes through the gateway{others}."),
                ))
            }
        };
    };
    for address in &destination.addresses {
        let service = services.iter().find(|found| {
            found.is_for(&case.key.namespace)
                && found.address == *address
                && destination.port.is_none_or(|port| {
                    (Some(found.protocol), found.port) == (protocol_number(&destination.protocol), port)
                })
        });
        let cause = if let Some(service) = service {
            format!("is a Service of this cluster on port {}", service.port)
        } else if let Some(range) = holding(&own, address) {
            format!("is in the cluster's own range {range}")
        } else if let Some(range) = holding(&exceptions, address) {
            format!("is in {range}, of the chart's gatewayCNIManager.exceptionCidrs")
        } else if let Some(range) = holding(&excluded, address).filter(|_| by_default) {
            format!("is in {range}, of the gateway's excludeCidrs")
        } else if let Some(range) = holding(&direct, address) {
            format!("is in {range}, which never goes through a gateway")
        } else if holding(&tunnelled, address).is_none() {
            "is not in excludeCidrs, and the gateway's defaultRoute is azureNetworking".to_owned()
        } else if address.is_ipv6() {
            return failed(Condition::no(
                Reason::NotIPv4,
                format!("{address} is rejected: tunnels carry IPv4 only."),
            ));
        } else {
            continue;
        };
        return failed(Condition::no(
            Reason::NotTunnelled,
            format!("{address} {cause}. It is reached from the pod's node."),
        ));
    }
    let note = if destination.looked_up { " The name was looked up here, not in the pod." } else { "" };
    Ok(Finding::ok(STEP, format!("Traffic for {} enters the tunnel.{note}", some_of(&destination.addresses))))
}

fn holding<'a>(ranges: &'a [IpNet], address: &IpAddr) -> Option<&'a IpNet> {
    ranges.iter().find(|range| range.contains(address))
}
