//! Egress NetworkPolicy, as it applies to destinations outside the cluster.
//!
//! Such a destination has no labels and no named ports, so only `ipBlock` and numbers can match it.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;

use ipnet::Ipv4Net;
use k8s_openapi::api::networking::v1::{IPBlock, NetworkPolicy, NetworkPolicyEgressRule, NetworkPolicyPort};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use kube::core::Selector;

use crate::key::Key;
use crate::selection::{MOST_LABELS, PodInfo};

/// Ranges and ports, over all the policies that select one pod.
const MOST_ENTRIES: usize = 20_000;
/// Each takes rules of its own, which a new connection goes through in turn.
const MOST_PORT_LISTS: usize = 256;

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
    /// They are in order, and do not overlap. `None` for every protocol, ICMP included.
    pub ports: Option<Vec<Ports>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ports {
    /// The IP protocol's number.
    pub protocol: u8,
    pub first: u16,
    pub last: u16,
}

/// The policies that restrict one pod, by name.
pub struct Restriction<'a>(Vec<(&'a str, &'a Policy)>);

impl Permit {
    pub fn allows(&self, destination: Ipv4Addr, protocol: u8, port: u16) -> bool {
        let has_port =
            |ports: &Ports| ports.protocol == protocol && (ports.first..=ports.last).contains(&port);
        self.reaches(destination) && self.ports.as_ref().is_none_or(|ports| ports.iter().any(has_port))
    }

    pub fn reaches(&self, destination: Ipv4Addr) -> bool {
        self.destinations.iter().any(|range| range.contains(&destination))
    }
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
            permits: rules.iter().filter_map(permit).collect(),
        })
    }
}

impl<'a> Restriction<'a> {
    /// `None` if the pod may send anywhere. `policies` may hold those of any namespace.
    pub fn of(pod: &PodInfo, policies: impl IntoIterator<Item = (&'a Key, &'a Policy)>) -> Option<Self> {
        let selects = |(key, policy): &(&Key, &Policy)| {
            key.namespace == pod.namespace && policy.pods.as_ref().is_none_or(|pods| pod.matches(pods))
        };
        let all =
            Self(policies.into_iter().filter(selects).map(|(key, policy)| (&*key.name, policy)).collect());
        let everything = Permit { destinations: vec![Ipv4Net::default()], ports: None };
        let is_free = pod.labels.is_some() && all.parts().any(|permit| *permit == everything);
        (!all.0.is_empty() && !is_free).then_some(all)
    }

    pub fn names(&self) -> Vec<&'a str> {
        self.0.iter().map(|(name, _)| *name).collect()
    }

    /// Its ranges and ports.
    pub fn entries(&self) -> usize {
        self.parts().map(|permit| permit.destinations.len() + permit.ports.as_ref().map_or(0, Vec::len)).sum()
    }

    /// Why the pod is allowed nothing, whatever the policies say.
    pub fn excess(&self, pod: &PodInfo) -> Option<String> {
        if pod.labels.is_none() {
            Some(format!("it has more than {MOST_LABELS} labels"))
        } else if self.entries() > MOST_ENTRIES {
            Some(format!("its egress NetworkPolicies have more than {MOST_ENTRIES} ranges and ports"))
        } else if BTreeSet::from_iter(self.parts().map(|permit| &permit.ports)).len() > MOST_PORT_LISTS {
            Some(format!(
                "its egress NetworkPolicies have more than {MOST_PORT_LISTS} different lists of ports"
            ))
        } else {
            None
        }
    }

    /// One for each list of ports.
    pub fn permits(&self) -> Vec<Permit> {
        let mut by_ports = BTreeMap::<_, Vec<_>>::new();
        self.parts()
            .for_each(|permit| by_ports.entry(&permit.ports).or_default().extend(&permit.destinations));
        let merge = |(ports, ranges): (&Option<_>, _)| Permit {
            destinations: Ipv4Net::aggregate(&ranges),
            ports: ports.clone(),
        };
        by_ports.into_iter().map(merge).collect()
    }

    fn parts(&self) -> impl Iterator<Item = &'a Permit> {
        self.0.iter().flat_map(|(_, policy)| &policy.permits)
    }
}

/// For `TCP`, `UDP` and `SCTP`.
pub fn protocol_number(name: &str) -> Option<u8> {
    [("TCP", 6), ("UDP", 17), ("SCTP", 132)]
        .into_iter()
        .find_map(|(known, number)| (known == name).then_some(number))
}

/// `None` for a rule that allows nothing outside the cluster.
fn permit(rule: &NetworkPolicyEgressRule) -> Option<Permit> {
    let destinations = match rule.to.as_deref() {
        None | Some([]) => vec![Ipv4Net::default()],
        Some(peers) => Ipv4Net::aggregate(
            &peers.iter().filter_map(|peer| block(peer.ip_block.as_ref()?)).flatten().collect(),
        ),
    };
    let entries = rule.ports.as_ref().filter(|entries| !entries.is_empty());
    let ports = entries.map(|entries| join(entries.iter().filter_map(ports).collect()));
    let allows_some = !destinations.is_empty() && ports.as_ref().is_none_or(|ports| !ports.is_empty());
    allows_some.then_some(Permit { destinations, ports })
}

fn ports(entry: &NetworkPolicyPort) -> Option<Ports> {
    let (first, last) = match &entry.port {
        None => (0, u16::MAX),
        Some(IntOrString::Int(first)) => {
            ((*first).try_into().ok()?, entry.end_port.unwrap_or(*first).try_into().ok()?)
        }
        Some(IntOrString::String(_)) => return None,
    };
    let protocol = protocol_number(entry.protocol.as_deref().unwrap_or("TCP"))?;
    (first <= last).then_some(Ports { protocol, first, last })
}

/// Makes one run of those that overlap or touch.
fn join(mut ports: Vec<Ports>) -> Vec<Ports> {
    ports.sort();
    ports.dedup_by(|next, run| {
        let continues = next.protocol == run.protocol && next.first <= run.last.saturating_add(1);
        if continues {
            run.last = run.last.max(next.last);
        }
        continues
    });
    ports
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
