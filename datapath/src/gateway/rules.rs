//! The nftables tables on a gateway node.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;

use serde_json::json;

use super::{HOST_VETH, INNER_VETH, link_name};
use crate::nft::words::*;
use crate::nft::{Chain, Table};

/// In the gateway namespace. `translations` gives each tunnel's secondary address.
pub fn inner(translations: &BTreeMap<u16, Ipv4Addr>) -> Table {
    let pairs = || translations.iter().map(|(port, address)| (link_name(*port), address.to_string()));
    let outbound = || is(meta("oifname"), INNER_VETH);
    let counted_drop = || vec![then("counter"), then("drop")];
    // The metadata service and Azure's platform address would answer a pod as if it were this node.
    let platform = json!({"set": [{"prefix": {"addr": "169.254.0.0", "len": 16}}, "168.63.129.16"]});
    let segment_size = json!({"tcp option": {"name": "maxseg", "field": "size"}});

    Table::default()
        .map("secondary-of", ("ifname", "ipv4_addr"), pairs())
        .set("may-send-from", json!(["ifname", "ipv4_addr"]), pairs().map(|pair| json!({"concat": pair})))
        .chain(Chain {
            name: "input",
            kind: "filter",
            hook: "input",
            priority: FILTER,
            policy: "drop",
            rules: vec![counted_drop()],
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
                    is(meta("iifname"), INNER_VETH),
                    has_flag(ct("state"), ["established", "related"]),
                    then("accept"),
                ],
                vec![
                    is_not(meta("iifname"), INNER_VETH),
                    outbound(),
                    is_not(field("ip", "daddr"), platform),
                    then("accept"),
                ],
                counted_drop(),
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
                vec![is_not(meta("oifname"), INNER_VETH), then("accept")],
                vec![is(json!({"concat": [meta("iifname"), field("ip", "saddr")]}), "@may-send-from"), then("accept")],
                // This namespace's own "fragmentation needed", which NAT gives the right address.
                vec![
                    is(field("icmp", "type"), "destination-unreachable"),
                    is(field("icmp", "code"), "frag-needed"),
                    has_flag(ct("state"), "related"),
                    then("accept"),
                ],
                counted_drop(),
            ],
        })
}

pub fn host(translations: &BTreeMap<u16, Ipv4Addr>, frontends: &BTreeSet<Ipv4Addr>) -> Table {
    let secondaries: BTreeSet<_> = translations.values().collect();
    let from_gateway = || is(meta("iifname"), HOST_VETH);

    Table::default()
        .set("secondaries", json!("ipv4_addr"), secondaries.iter().map(|address| json!(address)))
        .set("frontends", json!("ipv4_addr"), frontends.iter().map(|address| json!(address)))
        .set("ports", json!("inet_service"), translations.keys().map(|port| json!(port)))
        // Untracked packets skip NAT in every table, so no masquerade rule can change their source.
        .chain(Chain {
            name: "bypass-nat",
            kind: "filter",
            hook: "prerouting",
            priority: RAW,
            policy: "accept",
            rules: vec![
                vec![from_gateway(), then("notrack")],
                vec![is(field("ip", "daddr"), "@secondaries"), then("notrack")],
            ],
        })
        .chain(Chain {
            name: "protect-node",
            kind: "filter",
            hook: "input",
            priority: FILTER,
            policy: "accept",
            rules: vec![vec![from_gateway(), then("counter"), then("drop")]],
        })
        // A pod that heard from the node's own address would stick to it, and be stranded with it.
        .chain(Chain {
            name: "speak-as-frontend",
            kind: "filter",
            hook: "output",
            priority: FILTER,
            policy: "accept",
            rules: vec![vec![
                is(field("udp", "sport"), "@ports"),
                is_not(field("ip", "saddr"), "@frontends"),
                then("counter"),
                then("drop"),
            ]],
        })
}
