//! The nftables table inside a pod.

use ipnet::IpNet;
use serde_json::{Value, json};

use super::lane::{ABANDONED, Lane, MARK_MASK};
use super::{DIRECT_MARK, Permit};
use crate::nft::words::*;
use crate::nft::{Chain, Table};
use crate::probe;

/// Neither list may overlap itself.
pub fn table(tunnelled: &[IpNet], direct: &[IpNet], permits: Option<&[Permit]>) -> Table {
    let family = |ranges: &[IpNet], v4: bool| {
        let ranges = ranges.iter().filter(|range| range.addr().is_ipv4() == v4);
        ranges.copied().collect::<Vec<_>>().into_iter()
    };
    let with_mark = |mark: Value, bits: u32| assign(mark.clone(), json!({"|": [mark, bits]}));
    let has_lane = |bits: u32| is(json!({"&": [ct("mark"), MARK_MASK]}), bits);
    let outbound = || is(ct("direction"), "original");
    let pin = |lane: Lane| vec![is(meta("iifname"), lane.link()), with_mark(ct("mark"), lane.mark())];
    let follow = |lane: Lane| {
        vec![has_lane(lane.mark()), outbound(), with_mark(meta("mark"), lane.mark()), then("accept")]
    };
    let inner_links =
        || json!({"set": Vec::from_iter(Lane::ALL.map(Lane::link).into_iter().chain(["lo".to_owned()]))});
    let tcp_reset = || json!({"reject": {"type": "tcp reset"}});
    let is_direct = || is_not(json!({"&": [ct("mark"), DIRECT_MARK]}), 0);
    // A new connection may have the ports of one that was never closed.
    let start_afresh = vec![
        is_direct(),
        is(json!({"&": [field("tcp", "flags"), {"|": ["syn", "ack"]}]}), "syn"),
        assign(ct("mark"), json!({"&": [ct("mark"), !DIRECT_MARK]})),
    ];
    let meant_for_gateway = |protocol: &str, suffix: &str, action: Value| {
        vec![
            is(field(protocol, "daddr"), format!("@tunnelled{suffix}")),
            is_not(field(protocol, "daddr"), format!("@direct{suffix}")),
            then("counter"),
            action,
        ]
    };
    let first_destination = || json!({"ct": {"key": "ip daddr", "dir": "original"}});
    let by_link = |link: &str| vec![is(meta("oifname"), link), then("accept")];
    let discovery = json!({"set": ["nd-neighbor-solicit", "nd-neighbor-advert"]});
    let neighbour_discovery = vec![is(field("icmpv6", "type"), discovery), then("accept")];
    let mut reset_tcp = meant_for_gateway("ip6", "6", tcp_reset());
    reset_tcp.insert(0, is(meta("l4proto"), "tcp"));
    let has_path = vec![is_not(json!({"&": [ct("mark"), MARK_MASK | DIRECT_MARK]}), 0), then("accept")];
    let came_directly = vec![
        is_not(meta("iifname"), inner_links()),
        has_flag(ct("state"), ["new", "established"]),
        with_mark(ct("mark"), DIRECT_MARK),
    ];
    let reply_directly = vec![is_direct(), with_mark(meta("mark"), DIRECT_MARK), then("accept")];
    let reset_abandoned = vec![has_lane(ABANDONED), outbound(), is(meta("l4proto"), "tcp"), tcp_reset()];
    // Kernel WireGuard fails a new connection outright while a lane has no peer, as for a moment in each
    // new handshake. Without its answer the SYN is sent again.
    let await_peer = vec![
        is(field("icmp", "type"), "destination-unreachable"),
        is(field("icmp", "code"), "host-unreachable"),
        is(meta("oifname"), "lo"),
        is(first_destination(), "@tunnelled4"),
        is_not(first_destination(), "@direct4"),
        then("drop"),
    ];

    // Every packet pays for each chain, so there are few, and the common case leaves them early.
    let table = Table::default()
        .ranges("tunnelled4", "ipv4_addr", family(tunnelled, true))
        .ranges("tunnelled6", "ipv6_addr", family(tunnelled, false))
        .ranges("direct4", "ipv4_addr", family(direct, true))
        .ranges("direct6", "ipv6_addr", family(direct, false))
        .chain(Chain {
            name: "mark-inbound",
            kind: "filter",
            hook: "prerouting",
            priority: MANGLE,
            policy: "accept",
            rules: [has_path, came_directly].into_iter().chain(Lane::ALL.map(pin)).collect(),
        })
        .chain(Chain {
            name: "follow-mark",
            kind: "route",
            hook: "output",
            priority: MANGLE,
            policy: "accept",
            rules: [start_afresh, reply_directly].into_iter().chain(Lane::ALL.map(follow)).collect(),
        })
        .chain(Chain {
            name: "refuse",
            kind: "filter",
            hook: "output",
            priority: FILTER,
            policy: "accept",
            rules: vec![
                reset_abandoned,
                await_peer,
                vec![is(meta("nfproto"), "ipv4"), then("accept")],
                // The tunnel carries no IPv6. Refusing it at once makes clients fall back to IPv4.
                by_link("lo"),
                vec![is_direct(), then("accept")],
                neighbour_discovery.clone(),
                reset_tcp,
                meant_for_gateway("ip6", "6", then("reject")),
            ],
        })
        .chain(Chain {
            name: "block-leaks",
            kind: "filter",
            hook: "postrouting",
            priority: AFTER_NAT,
            policy: "accept",
            rules: vec![
                vec![is(meta("oifname"), inner_links()), then("accept")],
                vec![is_direct(), then("accept")],
                vec![is_not(json!({"&": [ct("mark"), MARK_MASK]}), 0), then("counter"), then("drop")],
                neighbour_discovery,
                meant_for_gateway("ip", "4", then("drop")),
                meant_for_gateway("ip6", "6", then("drop")),
            ],
        });
    let Some(permits) = permits else { return table };
    // After NAT, so that what a sidecar redirects is judged when the sidecar sends it on.
    table.chain(Chain {
        name: "network-policy",
        kind: "filter",
        hook: "postrouting",
        priority: AFTER_NAT,
        policy: "accept",
        rules: only_permitted(permits),
    })
}

fn only_permitted(permits: &[Permit]) -> Vec<Vec<Value>> {
    let exempt = [
        is_not(meta("oifname"), json!({"set": Lane::ALL.map(Lane::link)})),
        has_flag(ct("state"), ["established", "related"]),
        is(field("ip", "daddr"), probe::ANSWERER),
    ];
    let conditions = |permit: &Permit| {
        let ranges: Vec<_> =
            ipnet::Ipv4Net::aggregate(&permit.destinations).into_iter().map(prefix).collect();
        let ports = permit.ports.iter().flat_map(|(protocol, ports)| {
            let numbers = [(">=", ports.start()), ("<=", ports.end())]
                .map(|(op, port)| json!({"match": {"op": op, "left": field("th", "dport"), "right": port}}));
            [is(meta("l4proto"), protocol)].into_iter().chain(numbers)
        });
        [is(field("ip", "daddr"), json!({"set": ranges}))].into_iter().chain(ports).collect()
    };
    let permitted = permits.iter().filter(|permit| !permit.destinations.is_empty()).map(conditions);
    let accepted = exempt.into_iter().map(|condition| vec![condition]).chain(permitted);
    let rules = accepted.map(|conditions| [conditions, vec![then("accept")]].concat());
    rules.chain([vec![then("counter"), then("drop")]]).collect()
}
