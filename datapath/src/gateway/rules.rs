//! The nftables tables on a gateway node.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;

use egress_model::sharing::Refusal;
use egress_model::{Ranges, Shared};
use ipnet::Ipv4Net;

use super::{Controls, HOST_VETH, INNER_VETH, link_name};
use crate::nft::syntax::*;
use crate::nft::{Chain, Table};
use crate::probe;

/// The host's counter of packets that came from the namespace without a gateway's address.
pub const UNTRANSLATED: &str = "untranslated";
/// The namespace's counter of all tunnels' new connections.
pub const BEGUN: &str = "begun";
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
    Limited(Refusal),
}

impl Tally {
    pub fn all() -> impl Iterator<Item = Self> {
        let plain =
            [Self::Outbound, Self::Inbound, Self::NewConnections, Self::Forbidden, Self::Untranslated];
        plain.into_iter().chain(Refusal::LIMITS.map(Self::Limited))
    }

    pub fn suffix(self) -> String {
        match self {
            Self::Outbound => "-outbound".to_owned(),
            Self::Inbound => "-inbound".to_owned(),
            Self::NewConnections => "-connections".to_owned(),
            Self::Forbidden => "-forbidden".to_owned(),
            Self::Untranslated => "-untranslated".to_owned(),
            Self::Limited(limit) => format!("-limited-{}", limit.label()),
        }
    }

    pub fn counter(self, port: u16) -> String {
        link_name(port) + &self.suffix()
    }
}

/// The metadata service and Azure's platform address would answer a pod as if it were this node.
const PLATFORM: [Ipv4Net; 2] = [
    Ipv4Net::new_assert(Ipv4Addr::new(169, 254, 0, 0), 16),
    Ipv4Net::new_assert(Ipv4Addr::new(168, 63, 129, 16), 32),
];

/// Packets cross the veth with a TTL of 1, and the rule that exempts them from the host's NAT
/// raises it. So a host that has lost that rule cannot forward them, and cannot masquerade them.
const TTL_ON_VETH: u32 = 1;
const TTL_ONWARD: u32 = 64;

/// In the gateway namespace. `translations` gives each tunnel's secondary address.
pub fn inner(
    primary: Ipv4Addr,
    translations: &BTreeMap<u16, Ipv4Addr>,
    forbidden: impl Iterator<Item = Ipv4Net>,
    controls: &Controls,
) -> Table {
    let forbidden = Ranges::from_iter(forbidden.chain(PLATFORM));
    let secondaries =
        Shared::from_iter(translations.iter().map(|(port, address)| (link_name(*port), *address)));
    let outbound = || is(meta(Oifname), INNER_VETH);
    let from_pod = || is(meta(Iifname), "wg-*");
    let from_prober = || is(field("ip", "saddr"), prefix(probe::RANGE));
    let ports = translations.iter().map(|(port, address)| (*address, u32::from(*port))).collect();
    let port_of_link = mapping(translations.keys().map(|port| (link_name(*port), u32::from(*port))));
    let tally = |link: MetaKey, tally: Tally| {
        count_by(meta(link), translations.keys().map(|port| (link_name(*port), tally.counter(*port))))
    };
    let last_hop = || assign(field("ip", "ttl"), TTL_ON_VETH);

    let is_allowed = || is_not(field("ip", "daddr"), "@forbidden");
    let (table, refusals) = controls.add_to(Table::default(), &Vec::from_iter(translations.keys().copied()));
    let secondary = look_up(meta(Iifname), "@secondary-of");
    let known_connections = vec![
        vec![has_flag(field("tcp", "flags"), ["syn"]), assign(tcp_segment_size(), route_mtu())],
        vec![from_pod(), outbound(), has_flag(ct("status"), ["confirmed"]), is_allowed(), ACCEPT],
        // From a host that has lost our table. It would fail connections that a repair will save.
        vec![is(field("icmp", "type"), "time-exceeded"), is(meta(Iifname), INNER_VETH), DROP],
        vec![
            is(meta(Iifname), INNER_VETH),
            has_flag(ct("state"), ["established", "related"]),
            tally(Oifname, Tally::Inbound),
            ACCEPT,
        ],
        vec![from_prober(), DROP],
    ];
    let is_probe = vec![
        from_pod(),
        is(field("ip", "daddr"), probe::ANSWERER),
        is(field("icmp", "type"), "echo-request"),
    ];
    let new_connections =
        vec![vec![from_pod(), outbound(), is_allowed(), ACCEPT], vec![tally(Iifname, Tally::Forbidden)]];

    table
        .counters(translations.keys().flat_map(|port| Tally::all().map(|tally| tally.counter(*port))))
        .counters([BEGUN.to_owned()])
        .ranges("forbidden", Family::V4, &forbidden)
        .address_of_link("secondary-of", secondaries.clone())
        .set("may-send-from", &[SetType::Ifname, SetType::Ipv4Addr], secondaries, |(link, address)| {
            concat([value(link.as_str()), value(*address)])
        })
        .chain(Chain {
            name: "input",
            kind: ChainType::Filter,
            hook: Hook::Input,
            priority: FILTER,
            policy: Policy::Drop,
            rules: vec![
                [is_probe, controls.ask_for_events(), vec![ACCEPT]].concat(),
                vec![tally(Iifname, Tally::Forbidden)],
            ],
        })
        // For a pod that is in two tunnels, its address does not tell which one a reply belongs in.
        .mark_of_address("port-of", ports)
        .chain(Chain {
            name: "mark-replies",
            kind: ChainType::Filter,
            hook: Hook::Prerouting,
            priority: MANGLE,
            policy: Policy::Accept,
            rules: vec![
                vec![assign(meta(Mark), look_up(field("ip", "daddr"), "@port-of"))],
                // The answer to a ping gets the same mark.
                vec![
                    is(field("ip", "daddr"), probe::ANSWERER),
                    assign(meta(Mark), look_up(meta(Iifname), port_of_link)),
                ],
            ],
        })
        .chain(Chain {
            name: "forward",
            kind: ChainType::Filter,
            hook: Hook::Forward,
            priority: FILTER,
            policy: Policy::Drop,
            rules: [known_connections, refusals, new_connections].concat(),
        })
        .chain(Chain {
            name: "translate",
            kind: ChainType::NAT,
            hook: Hook::Postrouting,
            priority: SOURCE_NAT,
            policy: Policy::Accept,
            rules: [
                vec![vec![is_not(meta(Oifname), INNER_VETH), ACCEPT]],
                vec![
                    [controls.ask_for_events(), vec![tally(Iifname, Tally::NewConnections), count(BEGUN)]]
                        .concat(),
                ],
                controls.steer(&secondary),
                vec![vec![snat(secondary, None)]],
            ]
            .concat(),
        })
        // NAT lets through what conntrack cannot place, and old connections keep an old address.
        .chain(Chain {
            name: "check-source",
            kind: ChainType::Filter,
            hook: Hook::Postrouting,
            priority: AFTER_NAT,
            policy: Policy::Drop,
            rules: vec![
                // A pod behind the load balancer learns from this which node it is on.
                vec![
                    is(field("ip", "saddr"), probe::ANSWERER),
                    is_not(field("ip", "daddr"), prefix(probe::RANGE)),
                    assign(field("ip", "saddr"), primary),
                ],
                vec![is_not(meta(Oifname), INNER_VETH), ACCEPT],
                vec![
                    is(concat([meta(Iifname), field("ip", "saddr")]), "@may-send-from"),
                    tally(Iifname, Tally::Outbound),
                    last_hop(),
                    ACCEPT,
                ],
                // This namespace's own "fragmentation needed", which NAT gives the right address.
                vec![
                    is(field("icmp", "type"), "destination-unreachable"),
                    is(field("icmp", "code"), "frag-needed"),
                    has_flag(ct("state"), ["related"]),
                    last_hop(),
                    ACCEPT,
                ],
                vec![tally(Iifname, Tally::Untranslated)],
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
    let drop_impostor =
        vec![is_not(meta(Iifname), HOST_VETH), is(field("ip", "saddr"), "@reserved"), counter(), DROP];
    let bypass_nat = |rules| Chain {
        name: "bypass-nat",
        kind: ChainType::Filter,
        hook: Hook::Prerouting,
        priority: RAW,
        policy: Policy::Accept,
        rules,
    };

    let table = Table::default()
        .counters([UNTRANSLATED.to_owned()])
        .addresses(SECONDARIES, secondaries.iter().copied())
        .addresses(RESERVED, reserved.union(&secondaries).copied())
        .addresses("frontends", frontends.iter().copied())
        .set("ports", &[SetType::InetService], translations.keys().copied().collect(), |port| number(*port));
    if translations.is_empty() {
        return table.chain(bypass_nat(vec![drop_impostor]));
    }
    table
        // Untracked packets skip NAT in every table, so no masquerade rule can change their source.
        .chain(bypass_nat(vec![
            drop_impostor,
            vec![is(field("ip", "daddr"), "@secondaries"), NOTRACK],
            // Most packets leave here: the tunnels' datagrams, one for each segment.
            vec![is_not(meta(Iifname), HOST_VETH), ACCEPT],
            // What the namespace sends if it has lost its own table.
            vec![is_not(field("ip", "saddr"), "@secondaries"), count(UNTRANSLATED), DROP],
            vec![NOTRACK, assign(field("ip", "ttl"), TTL_ONWARD)],
        ]))
        // For a host that has lost our routes, and has that pod's.
        .chain(Chain {
            name: "keep-replies",
            kind: ChainType::Filter,
            hook: Hook::Forward,
            priority: FILTER,
            policy: Policy::Accept,
            rules: vec![vec![
                is_not(meta(Oifname), HOST_VETH),
                is(field("ip", "daddr"), "@secondaries"),
                counter(),
                DROP,
            ]],
        })
        .chain(Chain {
            name: "protect-node",
            kind: ChainType::Filter,
            hook: Hook::Input,
            priority: FILTER,
            policy: Policy::Accept,
            rules: vec![vec![is(meta(Iifname), HOST_VETH), counter(), DROP]],
        })
        // A pod behind the load balancer that heard from the node's own address would stick to it.
        .chain(Chain {
            name: "speak-as-frontend",
            kind: ChainType::Filter,
            hook: Hook::Output,
            priority: FILTER,
            policy: Policy::Accept,
            rules: vec![
                vec![is(ct("direction"), "reply"), ACCEPT],
                vec![
                    is(field("udp", "sport"), "@ports"),
                    is_not(field("ip", "saddr"), "@frontends"),
                    counter(),
                    DROP,
                ],
            ],
        })
}
