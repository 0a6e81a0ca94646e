//! The nftables table inside a pod.

use serde_json::{Value, json};

use super::own_networks::OwnNetworks;
use super::tunnel::{ABANDONED, MARK_MASK, TunnelId};
use super::{DIRECT_MARK, Permit, ServicePort, policy};
use crate::nft::syntax::*;
use crate::nft::{Chain, Table};
use crate::{Ranges, Shared};

type Rule = Vec<Value>;

/// What the table is made from. The default blocks nothing, and only marks the connections that are direct.
#[derive(Default)]
pub struct Contents<'a> {
    pub tunnelled: Ranges,
    pub direct: Ranges,
    pub services: Shared<ServicePort>,
    pub permits: Option<&'a [Permit]>,
    pub own: Option<&'a OwnNetworks>,
}

pub fn table(contents: &Contents) -> Table {
    let first_destination = || json!({"ct": {"key": "ip daddr", "dir": "original"}});
    let discovery = json!({"set": ["nd-neighbor-solicit", "nd-neighbor-advert"]});
    let neighbour_discovery = vec![is(field("icmpv6", "type"), discovery), then("accept")];
    let has_path = || vec![is_not(json!({"&": [ct("mark"), MARK_MASK | DIRECT_MARK]}), 0), then("accept")];
    let came_directly = || {
        vec![
            is_not(meta("iifname"), inner_links()),
            has_flag(ct("state"), ["new", "established"]),
            with_mark(ct("mark"), DIRECT_MARK),
        ]
    };
    // What the pod forwards comes in by another link too, and must get no mark for that.
    let answered_directly = [vec![is(ct("direction"), "reply")], came_directly()].concat();
    let pin =
        |tunnel: TunnelId| vec![is(meta("iifname"), tunnel.link()), with_mark(ct("mark"), tunnel.mark())];
    // Kernel WireGuard fails a new connection outright while a tunnel has no peer, as for a moment in each
    // new handshake. Without its answer the SYN is sent again.
    let await_peer = vec![
        is(field("icmp", "type"), "destination-unreachable"),
        is(field("icmp", "code"), "host-unreachable"),
        is(meta("oifname"), "lo"),
        is(first_destination(), "@tunnelled4"),
        is_not(first_destination(), "@direct4"),
        then("drop"),
    ];
    let refuse = [
        vec![reset_abandoned(), await_peer, vec![is(meta("nfproto"), "ipv4"), then("accept")]],
        vec![vec![is(meta("oifname"), "lo"), then("accept")], neighbour_discovery.clone()],
        refuse_ipv6(contents),
    ];
    let block = [
        vec![vec![is(meta("oifname"), inner_links()), then("accept")], vec![is_direct(), then("accept")]],
        to_own_networks(contents),
        vec![
            vec![is_not(json!({"&": [ct("mark"), MARK_MASK]}), 0), then("counter"), then("drop")],
            neighbour_discovery,
            meant_for_gateway(Family::V4, then("drop")),
            meant_for_gateway(Family::V6, then("drop")),
        ],
    ];
    let mark_inbound = [has_path(), answered_directly].into_iter().chain(TunnelId::ALL.map(pin)).collect();

    // Every packet pays for each chain, so there are few, and the common case leaves them early.
    let mut table = Table::default()
        .ranges("tunnelled4", Family::V4, &contents.tunnelled)
        .ranges("tunnelled6", Family::V6, &contents.tunnelled)
        .ranges("direct4", Family::V4, &contents.direct)
        .ranges("direct6", Family::V6, &contents.direct)
        .chain(chain("mark-inbound", ("filter", "prerouting", MANGLE), mark_inbound))
        .chain(chain("mark-accepted", ("filter", "input", MANGLE), vec![has_path(), came_directly()]))
        .chain(chain("follow-mark", ("route", "output", MANGLE), follow_marks(contents)))
        .chain(chain("refuse", ("filter", "output", FILTER), refuse.concat()))
        .chain(chain("block-leaks", ("filter", "postrouting", AFTER_NAT), block.concat()));
    if !contents.services.is_empty() {
        table = table.long_set(
            "services",
            json!({"type": ["ipv4_addr", "inet_proto", "inet_service"]}),
            &contents.services,
            |_| true,
            |(address, protocol, port)| json!({"concat": [address, protocol, port]}),
        );
    }
    if let Some(own) = contents.own {
        table = forward(table, contents, own);
    }
    match contents.permits {
        Some(permits) => policy::restrict(table, permits),
        None => table,
    }
}

/// Treats what comes from the pod's own networks as it does what the pod sends.
fn forward(table: Table, contents: &Contents, own: &OwnNetworks) -> Table {
    let from_elsewhere = vec![is_not(meta("iifname"), json!({"set": own.links})), then("accept")];
    let refuse = [vec![reset_abandoned()], refuse_ipv6(contents)];
    // A gateway takes no other source. Ahead of the pod's own masquerade rule, which may name only eth0.
    let translate = vec![
        is(meta("oifname"), json!({"set": TunnelId::ALL.map(TunnelId::link)})),
        is_not(field("ip", "saddr"), own.address),
        json!({"snat": {"family": "ip", "addr": own.address}}),
    ];
    let follow = [vec![from_elsewhere], follow_marks(contents)];
    table
        .ranges("own4", Family::V4, &own.ranges)
        .ranges("own6", Family::V6, &own.ranges)
        .chain(chain("follow-mark-forwarded", ("filter", "prerouting", MANGLE + 1), follow.concat()))
        .chain(chain("refuse-forwarded", ("filter", "forward", FILTER), refuse.concat()))
        .chain(chain("translate-forwarded", ("nat", "postrouting", SOURCE_NAT - 1), vec![translate]))
}

/// Gives each packet the mark by which its connection is routed.
fn follow_marks(contents: &Contents) -> Vec<Rule> {
    // A new connection may have the ports of one that was never closed.
    let start_afresh = vec![
        is_direct(),
        is(json!({"&": [field("tcp", "flags"), {"|": ["syn", "ack"]}]}), "syn"),
        assign(ct("mark"), json!({"&": [ct("mark"), !DIRECT_MARK]})),
    ];
    let go_directly = || [with_mark(meta("mark"), DIRECT_MARK), then("accept")];
    let follow = |tunnel: TunnelId| {
        vec![
            has_tunnel_mark(tunnel.mark()),
            outbound(),
            with_mark(meta("mark"), tunnel.mark()),
            then("accept"),
        ]
    };
    let to_service = (!contents.services.is_empty()).then(|| {
        let destination = json!({"concat": [field("ip", "daddr"), meta("l4proto"), field("th", "dport")]});
        let is_new = has_flag(ct("state"), "new");
        [&[is_new, is(destination, "@services"), with_mark(ct("mark"), DIRECT_MARK)][..], &go_directly()]
            .concat()
    });
    let stay_direct = [&[is_direct()][..], &go_directly()].concat();
    [start_afresh, stay_direct].into_iter().chain(TunnelId::ALL.map(follow)).chain(to_service).collect()
}

/// The tunnel carries no IPv6. Refusing it at once makes clients fall back to IPv4.
fn refuse_ipv6(contents: &Contents) -> Vec<Rule> {
    let reset_tcp = [vec![is(meta("l4proto"), "tcp")], meant_for_gateway(Family::V6, tcp_reset())].concat();
    let refusals = vec![reset_tcp, meant_for_gateway(Family::V6, then("reject"))];
    [vec![vec![is_direct(), then("accept")]], to_own_networks(contents), refusals].concat()
}

/// By link too, so that nothing gets out by the cluster's link once such a route has gone.
fn to_own_networks(contents: &Contents) -> Vec<Rule> {
    let accept = |own: &OwnNetworks| {
        [Family::V4, Family::V6].map(|family| {
            let destination = is(family.destination(), format!("@own{}", family.number()));
            vec![is(meta("oifname"), json!({"set": own.links})), destination, then("accept")]
        })
    };
    contents.own.into_iter().flat_map(accept).collect()
}

fn meant_for_gateway(family: Family, action: Value) -> Rule {
    vec![
        is(family.destination(), format!("@tunnelled{}", family.number())),
        is_not(family.destination(), format!("@direct{}", family.number())),
        then("counter"),
        action,
    ]
}

fn reset_abandoned() -> Rule {
    vec![has_tunnel_mark(ABANDONED), outbound(), is(meta("l4proto"), "tcp"), tcp_reset()]
}

fn chain(
    name: &'static str,
    (kind, hook, priority): (&'static str, &'static str, i32),
    rules: Vec<Rule>,
) -> Chain {
    Chain { name, kind, hook, priority, policy: "accept", rules }
}

fn with_mark(mark: Value, bits: u32) -> Value {
    assign(mark.clone(), json!({"|": [mark, bits]}))
}

fn has_tunnel_mark(bits: u32) -> Value {
    is(json!({"&": [ct("mark"), MARK_MASK]}), bits)
}

fn is_direct() -> Value {
    is_not(json!({"&": [ct("mark"), DIRECT_MARK]}), 0)
}

fn outbound() -> Value {
    is(ct("direction"), "original")
}

fn inner_links() -> Value {
    json!({"set": Vec::from_iter(TunnelId::ALL.map(TunnelId::link).into_iter().chain(["lo".to_owned()]))})
}

fn tcp_reset() -> Value {
    json!({"reject": {"type": "tcp reset"}})
}
