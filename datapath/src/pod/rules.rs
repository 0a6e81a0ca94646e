//! The nftables table inside a pod.

use ipnet::IpNet;
use serde_json::{Value, json};

use super::INBOUND_MARK;
use super::lane::{ABANDONED, Lane, MARK_MASK};
use crate::nft::words::*;
use crate::nft::{Chain, Table};

/// Neither list may overlap itself.
pub fn table(tunnelled: &[IpNet], direct: &[IpNet]) -> Table {
    let family = |ranges: &[IpNet], v4: bool| {
        let ranges = ranges.iter().filter(|range| range.addr().is_ipv4() == v4);
        ranges.copied().collect::<Vec<_>>().into_iter()
    };
    let with_mark = |mark: Value, bits: u32| assign(mark.clone(), json!({"|": [mark, bits]}));
    let has_lane = |bits: u32| is(json!({"&": [ct("mark"), MARK_MASK]}), bits);
    let outbound = || is(ct("direction"), "original");
    let pin =
        |lane: Lane| vec![is(meta("iifname"), lane.link()), has_lane(0), with_mark(ct("mark"), lane.mark())];
    let follow = |lane: Lane| vec![has_lane(lane.mark()), outbound(), with_mark(meta("mark"), lane.mark())];
    let inner_links =
        || json!({"set": Vec::from_iter(Lane::ALL.map(Lane::link).into_iter().chain(["lo".to_owned()]))});
    let tcp_reset = || json!({"reject": {"type": "tcp reset"}});
    let inbound_reply = |action: Value| {
        let inbound = is_not(json!({"&": [ct("mark"), INBOUND_MARK]}), 0);
        vec![inbound, is(ct("direction"), "reply"), action]
    };
    let meant_for_gateway = |protocol: &str, suffix: &str, action: Value| {
        vec![
            is(field(protocol, "daddr"), format!("@tunnelled{suffix}")),
            is_not(field(protocol, "daddr"), format!("@direct{suffix}")),
            then("counter"),
            action,
        ]
    };
    let by_link = |link: &str| vec![is(meta("oifname"), link), then("accept")];
    let discovery = json!({"set": ["nd-neighbor-solicit", "nd-neighbor-advert"]});
    let neighbour_discovery = vec![is(field("icmpv6", "type"), discovery), then("accept")];
    let mut reset_tcp = meant_for_gateway("ip6", "6", tcp_reset());
    reset_tcp.insert(0, is(meta("l4proto"), "tcp"));

    Table::default()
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
            rules: vec![vec![
                is_not(meta("iifname"), inner_links()),
                has_flag(ct("state"), "new"),
                with_mark(ct("mark"), INBOUND_MARK),
            ]],
        })
        .chain(Chain {
            name: "route-replies",
            kind: "route",
            hook: "output",
            priority: MANGLE,
            policy: "accept",
            rules: vec![inbound_reply(with_mark(meta("mark"), INBOUND_MARK))],
        })
        .chain(Chain {
            name: "pin-to-lane",
            kind: "filter",
            hook: "prerouting",
            priority: MANGLE,
            policy: "accept",
            rules: Lane::ALL.map(pin).into(),
        })
        .chain(Chain {
            name: "follow-lane",
            kind: "route",
            hook: "output",
            priority: MANGLE,
            policy: "accept",
            rules: Lane::ALL.map(follow).into(),
        })
        .chain(Chain {
            name: "reset-abandoned",
            kind: "filter",
            hook: "output",
            priority: FILTER,
            policy: "accept",
            rules: vec![vec![has_lane(ABANDONED), outbound(), is(meta("l4proto"), "tcp"), tcp_reset()]],
        })
        // The tunnel carries no IPv6. Refusing it at once makes clients fall back to IPv4.
        .chain(Chain {
            name: "refuse-ipv6",
            kind: "filter",
            hook: "output",
            priority: FILTER,
            policy: "accept",
            rules: vec![
                by_link("lo"),
                inbound_reply(then("accept")),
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
                inbound_reply(then("accept")),
                neighbour_discovery,
                meant_for_gateway("ip", "4", then("drop")),
                meant_for_gateway("ip6", "6", then("drop")),
            ],
        })
}
