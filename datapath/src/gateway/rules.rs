//! The nftables tables on a gateway node.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;

use ipnet::Ipv4Net;
use serde_json::json;

use super::{HOST_VETH, INNER_VETH, link_name};
use crate::nft::syntax::*;
use crate::nft::{Chain, Table};
use crate::{Ranges, probe};

pub const UNTRANSLATED: &str = "untranslated";
pub const FORBIDDEN: &str = "forbidden";
/// Sets in the host's table: the tunnels' addresses, and those with the other gateways'.
pub const SECONDARIES: &str = "secondaries";
pub const RESERVED: &str = "reserved";

/// What each tunnel has a counter for.
#[derive(Clone, Copy)]
pub enum Tally {
    Outbound,
    Inbound,
    NewConnections,
    Forbidden,
    Untranslated,
}

impl Tally {
    pub const ALL: [Self; 5] =
        [Self::Outbound, Self::Inbound, Self::NewConnections, Self::Forbidden, Self::Untranslated];

    pub fn suffix(self) -> &'static str {
        match self {
            Self::Outbound => "-outbound",
            Self::Inbound => "-inbound",
            Self::NewConnections => "-connections",
            Self::Forbidden => "-forbidden",
            Self::Untranslated => "-untranslated",
        }
    }

    pub fn counter(self, port: u16) -> String {
        link_name(port) + self.suffix()
    }
}

/// The metadata service and Azure's platform address would answer a pod as if it were this node.
const PLATFORM: [Ipv4Net; 2] = [
    Ipv4Net::new_assert(Ipv4Addr::new(169, 254, 0, 0), 16),
    Ipv4Net::new_assert(Ipv4Addr::new(168, 63, 129, 16), 32),
];

/// Packets cross the veth with a TTL of 1, and the rule that exempts them from the host's NAT
/// raises it. So a host that has lost that rule cannot forward them, and cannot masquerade them.
const TTL_ON_VETH: u8 = 1;
const TTL_ONWARD: u8 = 64;

/// In the gateway namespace. `translations` gives each tunnel's secondary address.
pub fn inner(
    primary: Ipv4Addr,
    translations: &BTreeMap<u16, Ipv4Addr>,
    forbidden: impl Iterator<Item = Ipv4Net>,
) -> Table {
    let forbidden = Ranges::from_iter(forbidden.chain(PLATFORM));
    let pairs = || translations.iter().map(|(port, address)| (link_name(*port), address.to_string()));
    let outbound = || is(meta("oifname"), INNER_VETH);
    let from_pod = || is(meta("iifname"), "wg-*");
    // Only pods' packets are counted: the namespace's own IPv6 chatter ends here too.
    let counted_drop = |counter| vec![from_pod(), count(counter), then("drop")];
    let from_prober = || is(field("ip", "saddr"), prefix(probe::RANGE));
    let ports = translations.iter().map(|(port, address)| (address.to_string(), port.to_string()));
    let port_of_link = Vec::from_iter(translations.keys().map(|port| (link_name(*port), port)));
    // The maps have no names, so a release that does not know them flushes them with the rules.
    let tally = |link: &str, tally: Tally| {
        count_by(meta(link), translations.keys().map(|port| (link_name(*port), tally.counter(*port))))
    };
    let last_hop = || assign(field("ip", "ttl"), json!(TTL_ON_VETH));
    let segment_size = json!({"tcp option": {"name": "maxseg", "field": "size"}});

    Table::default()
        .counter(UNTRANSLATED)
        .counter(FORBIDDEN)
        .counters(translations.keys().flat_map(|port| Tally::ALL.map(|tally| tally.counter(*port))))
        .ranges("forbidden", Family::V4, &forbidden)
        .map("secondary-of", ("ifname", "ipv4_addr"), pairs())
        .set("may-send-from", json!(["ifname", "ipv4_addr"]), pairs().map(|pair| json!({"concat": pair})))
        .chain(Chain {
            name: "input",
            kind: "filter",
            hook: "input",
            priority: FILTER,
            policy: "drop",
            rules: vec![
                vec![from_pod(), is(field("ip", "daddr"), probe::ANSWERER), is(field("icmp", "type"), "echo-request"), then("accept")],
                vec![tally("iifname", Tally::Forbidden)],
                counted_drop(FORBIDDEN),
            ],
        })
        // For a pod that is in two tunnels, its address does not tell which one a reply belongs in.
        .map("port-of", ("ipv4_addr", "mark"), ports)
        .chain(Chain {
            name: "mark-replies",
            kind: "filter",
            hook: "prerouting",
            priority: MANGLE,
            policy: "accept",
            rules: vec![vec![assign(meta("mark"), json!({"map": {"key": field("ip", "daddr"), "data": "@port-of"}}))],
                // The answer to a ping gets the same mark.
                vec![
                    is(field("ip", "daddr"), probe::ANSWERER),
                    assign(meta("mark"), json!({"map": {"key": meta("iifname"), "data": {"set": port_of_link}}})),
                ],
            ],
        })
        .chain(Chain {
            name: "forward",
            kind: "filter",
            hook: "forward",
            priority: FILTER,
            policy: "drop",
            rules: vec![
                vec![has_flag(field("tcp", "flags"), "syn"), assign(segment_size, json!({"rt": {"key": "mtu"}}))],
                vec![
                    from_pod(),
                    outbound(),
                    is_not(field("ip", "saddr"), prefix(probe::RANGE)),
                    is_not(field("ip", "daddr"), "@forbidden"),
                    then("accept"),
                ],
                // From a host that has lost our table. It would fail connections that a repair will save.
                vec![
                    is(field("icmp", "type"), "time-exceeded"),
                    is(meta("iifname"), INNER_VETH),
                    then("drop"),
                ],
                vec![
                    is(meta("iifname"), INNER_VETH),
                    has_flag(ct("state"), ["established", "related"]),
                    tally("oifname", Tally::Inbound),
                    then("accept"),
                ],
                vec![from_prober(), then("drop")],
                vec![tally("iifname", Tally::Forbidden)],
                counted_drop(FORBIDDEN),
            ],
        })
        .chain(Chain {
            name: "translate",
            kind: "nat",
            hook: "postrouting",
            priority: SOURCE_NAT,
            policy: "accept",
            rules: vec![vec![
                outbound(),
                tally("iifname", Tally::NewConnections),
                json!({"snat": {"family": "ip", "addr": {"map": {"key": meta("iifname"), "data": "@secondary-of"}}}}),
            ]],
        })
        // NAT lets through what conntrack cannot place, and old connections keep an old address.
        .chain(Chain {
            name: "check-source",
            kind: "filter",
            hook: "postrouting",
            priority: AFTER_NAT,
            policy: "drop",
            rules: vec![
                // A pod behind the load balancer learns from this which node it is on.
                vec![
                    is(field("ip", "saddr"), probe::ANSWERER),
                    is_not(field("ip", "daddr"), prefix(probe::RANGE)),
                    assign(field("ip", "saddr"), json!(primary)),
                ],
                vec![is_not(meta("oifname"), INNER_VETH), then("accept")],
                vec![is(json!({"concat": [meta("iifname"), field("ip", "saddr")]}), "@may-send-from"), tally("iifname", Tally::Outbound), last_hop(), then("accept")],
                // This namespace's own "fragmentation needed", which NAT gives the right address.
                vec![
                    is(field("icmp", "type"), "destination-unreachable"),
                    is(field("icmp", "code"), "frag-needed"),
                    has_flag(ct("state"), "related"),
                    last_hop(),
                    then("accept"),
                ],
                vec![tally("iifname", Tally::Untranslated)],
                counted_drop(UNTRANSLATED),
            ],
        })
}

/// With no translations it only guards `reserved`, so that kube-egress-gateway's tunnels go on working.
pub fn host(
    translations: &BTreeMap<u16, Ipv4Addr>,
    frontends: &BTreeSet<Ipv4Addr>,
    reserved: &BTreeSet<Ipv4Addr>,
) -> Table {
    let secondaries: BTreeSet<_> = translations.values().copied().collect();
    // A pod on this node that has been given a gateway's address.
    let drop_impostor = vec![
        is_not(meta("iifname"), HOST_VETH),
        is(field("ip", "saddr"), "@reserved"),
        then("counter"),
        then("drop"),
    ];
    let bypass_nat = |rules| Chain {
        name: "bypass-nat",
        kind: "filter",
        hook: "prerouting",
        priority: RAW,
        policy: "accept",
        rules,
    };

    let table = Table::default()
        .counter(UNTRANSLATED)
        .set(SECONDARIES, json!("ipv4_addr"), secondaries.iter().map(|address| json!(address)))
        .set(RESERVED, json!("ipv4_addr"), reserved.union(&secondaries).map(|address| json!(address)))
        .set("frontends", json!("ipv4_addr"), frontends.iter().map(|address| json!(address)))
        .set("ports", json!("inet_service"), translations.keys().map(|port| json!(port)));
    if translations.is_empty() {
        return table.chain(bypass_nat(vec![drop_impostor]));
    }
    table
        // Untracked packets skip NAT in every table, so no masquerade rule can change their source.
        .chain(bypass_nat(vec![
            drop_impostor,
            vec![is(field("ip", "daddr"), "@secondaries"), then("notrack")],
            // Most packets leave here: the tunnels' datagrams, one for each segment.
            vec![is_not(meta("iifname"), HOST_VETH), then("accept")],
            // What the namespace sends if it has lost its own table.
            vec![is_not(field("ip", "saddr"), "@secondaries"), count(UNTRANSLATED), then("drop")],
            vec![then("notrack"), assign(field("ip", "ttl"), json!(TTL_ONWARD))],
        ]))
        // For a host that has lost our routes, and has that pod's.
        .chain(Chain {
            name: "keep-replies",
            kind: "filter",
            hook: "forward",
            priority: FILTER,
            policy: "accept",
            rules: vec![vec![
                is_not(meta("oifname"), HOST_VETH),
                is(field("ip", "daddr"), "@secondaries"),
                then("counter"),
                then("drop"),
            ]],
        })
        .chain(Chain {
            name: "protect-node",
            kind: "filter",
            hook: "input",
            priority: FILTER,
            policy: "accept",
            rules: vec![vec![is(meta("iifname"), HOST_VETH), then("counter"), then("drop")]],
        })
        // A pod behind the load balancer that heard from the node's own address would stick to it.
        .chain(Chain {
            name: "speak-as-frontend",
            kind: "filter",
            hook: "output",
            priority: FILTER,
            policy: "accept",
            rules: vec![
                vec![is(ct("direction"), "reply"), then("accept")],
                vec![
                    is(field("udp", "sport"), "@ports"),
                    is_not(field("ip", "saddr"), "@frontends"),
                    then("counter"),
                    then("drop"),
                ],
            ],
        })
}
