//! Egress NetworkPolicy, as it applies to destinations outside the cluster.
//!
//! Such a destination has no labels and no named ports, so only `ipBlock` and numbers can match it.

use std::net::Ipv4Addr;
use std::ops::RangeInclusive;

use ipnet::Ipv4Net;
use k8s_openapi::api::networking::v1::{IPBlock, NetworkPolicy, NetworkPolicyEgressRule, NetworkPolicyPort};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use kube::core::{Selector, SelectorExt};

use crate::cache::Key;
use crate::selection::Candidate;

/// A NetworkPolicy that isolates its pods for egress.
#[derive(Clone, Debug, PartialEq)]
pub struct Policy {
    /// `None` if it cannot be read, and then the policy applies to every pod.
    pods: Option<Selector>,
    permits: Vec<Permit>,
}

/// Traffic that a policy allows.
#[derive(Clone, Debug, PartialEq)]
pub struct Permit {
    /// They do not overlap, and there is at least one.
    pub destinations: Vec<Ipv4Net>,
    /// `None` for every protocol, ICMP included.
    pub ports: Option<Ports>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Ports {
    /// The IP protocol's number.
    pub protocol: u8,
    pub numbers: RangeInclusive<u16>,
}

/// All the policies that apply to one pod.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Restriction {
    pub policies: Vec<String>,
    pub permits: Vec<Permit>,
}

impl Policy {
    /// `None` for a policy about ingress alone.
    pub fn of(policy: &NetworkPolicy) -> Option<Self> {
        let spec = policy.spec.as_ref()?;
        let rules = spec.egress.as_deref().unwrap_or_default();
        let is_egress = match spec.policy_types.as_deref() {
            None | Some([]) => !rules.is_empty(),
            Some(types) => types.iter().any(|kind| kind == "Egress"),
        };
        is_egress.then(|| Self {
            pods: Selector::try_from(spec.pod_selector.clone().unwrap_or_default()).ok(),
            permits: rules.iter().flat_map(permits).collect(),
        })
    }
}

impl Restriction {
    /// `None` if the pod may send anywhere. `policies` may hold those of any namespace.
    pub fn of<'a>(
        pod: &Candidate,
        policies: impl IntoIterator<Item = (&'a Key, &'a Policy)>,
    ) -> Option<Self> {
        let mut all = Self::default();
        for (key, policy) in policies {
            if key.namespace == pod.namespace
                && policy.pods.as_ref().is_none_or(|pods| pods.matches(&pod.labels))
            {
                all.policies.push(key.name.clone());
                all.permits.extend_from_slice(&policy.permits);
            }
        }
        let everything = Permit { destinations: vec![Ipv4Net::default()], ports: None };
        (!all.policies.is_empty() && !all.permits.contains(&everything)).then_some(all)
    }

    pub fn allows(&self, destination: Ipv4Addr, protocol: u8, port: u16) -> bool {
        self.permits.iter().any(|permit| {
            permit.destinations.iter().any(|range| range.contains(&destination))
                && permit
                    .ports
                    .as_ref()
                    .is_none_or(|ports| ports.protocol == protocol && ports.numbers.contains(&port))
        })
    }
}

/// For `TCP`, `UDP` and `SCTP`.
pub fn protocol_number(name: &str) -> Option<u8> {
    [("TCP", 6), ("UDP", 17), ("SCTP", 132)]
        .into_iter()
        .find_map(|(known, number)| (known == name).then_some(number))
}

fn permits(rule: &NetworkPolicyEgressRule) -> Vec<Permit> {
    let destinations = match rule.to.as_deref() {
        None | Some([]) => vec![Ipv4Net::default()],
        Some(peers) => Ipv4Net::aggregate(
            &peers.iter().filter_map(|peer| block(peer.ip_block.as_ref()?)).flatten().collect(),
        ),
    };
    let permit = |ports| Permit { destinations: destinations.clone(), ports };
    match rule.ports.as_deref() {
        _ if destinations.is_empty() => Vec::new(),
        None | Some([]) => vec![permit(None)],
        Some(entries) => entries.iter().filter_map(ports).map(Some).map(permit).collect(),
    }
}

fn ports(entry: &NetworkPolicyPort) -> Option<Ports> {
    let numbers = match &entry.port {
        None => 0..=u16::MAX,
        Some(IntOrString::Int(first)) => {
            (*first).try_into().ok()?..=entry.end_port.unwrap_or(*first).try_into().ok()?
        }
        Some(IntOrString::String(_)) => return None,
    };
    let protocol = protocol_number(entry.protocol.as_deref().unwrap_or("TCP"))?;
    (!numbers.is_empty()).then_some(Ports { protocol, numbers })
}

/// `None` for IPv6, and for a block with an exception that cannot be read.
fn block(block: &IPBlock) -> Option<Vec<Ipv4Net>> {
    let read = |text: &String| text.parse::<Ipv4Net>().ok().map(|range| range.trunc());
    let holes: Vec<_> = block.except.iter().flatten().map(read).collect::<Option<_>>()?;
    Some(subtract(read(&block.cidr)?, &holes))
}

fn subtract(range: Ipv4Net, holes: &[Ipv4Net]) -> Vec<Ipv4Net> {
    let inside: Vec<_> = holes.iter().filter(|hole| range.contains(*hole)).copied().collect();
    if holes.iter().any(|hole| hole.contains(&range)) {
        Vec::new()
    } else if inside.is_empty() {
        vec![range]
    } else {
        let halves = range.subnets(range.prefix_len() + 1).into_iter().flatten();
        halves.flat_map(|half| subtract(half, &inside)).collect()
    }
}

#[cfg(test)]
mod tests;
