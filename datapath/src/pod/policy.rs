//! NetworkPolicy, as a chain in the pod's table.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};
use serde_json::json;

use super::TunnelId;
use crate::nft::syntax::*;
use crate::nft::{self, Chain, Table};
use crate::{Netns, Ranges, Shared, probe};

const DENIED: &str = "denied";

/// An IP protocol's number, and a run of its destination ports.
pub type Ports = (u8, RangeInclusive<u16>);

/// Connections that a pod may open through its tunnel.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Permit {
    /// IPv4 only.
    pub destinations: Ranges,
    /// None overlaps another. `None` for every protocol.
    pub ports: Option<Shared<Ports>>,
}

/// The packets that policy has dropped in a pod. `None` if none has ever applied to it.
pub async fn denied_packets(pod: &Netns) -> anyhow::Result<Option<u64>> {
    Ok(pod.run(nft::counters).await?.get(DENIED).map(|count| count.packets))
}

/// A permit's ranges and ports are sets of their own, so its cost is their sum and not their product.
pub(super) fn restrict(mut table: Table, permits: &[Permit]) -> Table {
    let exempt = [
        is_not(meta("oifname"), json!({"set": TunnelId::ALL.map(TunnelId::link)})),
        has_flag(ct("state"), ["established", "related"]),
        is(field("ip", "daddr"), probe::ANSWERER),
    ];
    let mut rules = Vec::from(exempt.map(|condition| vec![condition, then("accept")]));
    for (index, Permit { destinations, ports }) in permits.iter().enumerate() {
        let name = format!("permit{index}");
        table = table.ranges(&name, Family::V4, destinations);
        let to_destination = || is(field("ip", "daddr"), format!("@{name}"));
        let Some(ports) = ports else {
            rules.push(vec![to_destination(), then("accept")]);
            continue;
        };
        for protocol in BTreeSet::from_iter(ports.iter().map(|(protocol, _)| *protocol)) {
            let name = format!("{name}-{protocol}");
            table = table.long_set(
                &name,
                json!({"type": "inet_service", "flags": ["interval"]}),
                ports,
                move |ports| ports.0 == protocol,
                |(_, numbers)| match (numbers.start(), numbers.end()) {
                    (first, last) if first == last => json!(first),
                    (first, last) => json!({"range": [first, last]}),
                },
            );
            let to_port = is(field("th", "dport"), format!("@{name}"));
            rules.push(vec![to_destination(), is(meta("l4proto"), protocol), to_port, then("accept")]);
        }
    }
    rules.push(vec![count(DENIED), then("drop")]);
    // After NAT, so that what a sidecar redirects is judged when the sidecar sends it on.
    table.counter(DENIED).chain(Chain {
        name: "network-policy",
        kind: "filter",
        hook: "postrouting",
        priority: AFTER_NAT,
        policy: "accept",
        rules,
    })
}
