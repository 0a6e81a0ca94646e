//! The rules that hold each pod to its limits and its fair share, and that log what is refused.
//!
//! A packet that is to be refused gets a mark, with the reason above its tunnel's port. Later rules log and refuse by that.

use std::collections::BTreeMap;

use egress_model::Shared;
use egress_model::sharing::spare::{BANDS, FLOOD_PORTS};
use egress_model::sharing::{Limits, Refusal};

use super::link_name;
use super::rules::Tally;
use crate::nft::syntax::*;
use crate::nft::{Chain, METER, Table};

/// The sets that the tracker fills: pods with a destination, protocol and port, and pods alone.
pub const SHORT_OF_PORTS: &str = "held-for-ports";
pub const SHORT_OF_ENTRIES: &str = "held-for-table";
/// And those for [`egress_model::sharing::spare`]: pods with the destination that they flood, and each band's destinations.
pub const FLOODS: &str = "held-floods";
pub const IN_BAND: [&str; BANDS.len()] = ["held-to-low-band", "held-to-high-band"];
/// The counters of refused connections, and of those among them that were logged.
pub const REFUSED: &str = "refused";
pub const LOGGED: &str = "logged";
pub const LOG_GROUP: u16 = 1;

/// For each pod, so that none can hide another's.
const LOGS_A_SECOND: u32 = 100;
const PORT_MASK: u32 = 0xffff;
const REASON_MASK: u32 = 0xff << u16::BITS;
/// In the mark of a packet that was on its way to the pod.
const INBOUND: u32 = 1 << 24;
/// Conntrack's `new`, `related` and `destroy`.
const START_AND_END: u32 = 0b111;

/// What a node does beside carrying traffic.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Controls {
    /// It refuses the pods that a [`super::Tracker`] finds to hold more than their share.
    pub is_fair: bool,
    /// It tells the tracker what it refuses, and chooses the events that each connection has.
    pub is_tracked: bool,
    /// By the tunnel's port.
    pub limits: BTreeMap<u16, Limits>,
}

/// What the mark of a logged packet says.
pub struct Verdict {
    pub reason: Refusal,
    pub tunnel: u16,
    pub is_inbound: bool,
}

impl Verdict {
    pub fn read(mark: u32) -> Option<Self> {
        let reason = Refusal::numbered((mark >> u16::BITS) as u8)?;
        Some(Self { reason, tunnel: mark as u16, is_inbound: mark & INBOUND != 0 })
    }
}

impl Controls {
    /// What to try if the kernel cannot do these. Counts of connections, the log and rates each need a module of their own.
    pub(super) fn fewer(&self) -> Option<Self> {
        let mut uncounted = self.clone();
        uncounted.limits.values_mut().for_each(|limits| limits.connections = None);
        let unlogged = Self { is_tracked: false, ..uncounted.clone() };
        let only_fair = Self { is_fair: self.is_fair, ..Self::default() };
        [uncounted, unlogged, only_fair, Self::default()].into_iter().find(|fewer| fewer != self)
    }

    /// Also returns rules for the forward chain, which only packets of no known connection must reach.
    pub(super) fn add_to(&self, mut table: Table, ports: &[u16]) -> (Table, Vec<Rule>) {
        let is_new = || [has_flag(ct("state"), ["new"]), is(reason(), 0)];
        let mut rules = Vec::new();
        let mut refuse = |tests: Vec<Statement>, why, ports: &[u16]| {
            rules.push([&is_new()[..], &tests, &mark_as(why, Iifname, ports)].concat());
        };
        refuse(vec![is(field("ip", "daddr"), "@forbidden")], Refusal::Forbidden, ports);
        if self.is_fair {
            let types = [SetType::Ipv4Addr, SetType::Ipv4Addr, SetType::InetProto, SetType::InetService];
            table = table.expiring(SHORT_OF_PORTS, &types).expiring(SHORT_OF_ENTRIES, &types[..1]);
            table = IN_BAND
                .iter()
                .fold(table.expiring(FLOODS, &types), |table, set| table.expiring(set, &types[1..]));
            refuse(vec![is(flow(), format!("@{SHORT_OF_PORTS}"))], Refusal::SourcePortsShort, ports);
            refuse(vec![is(pod(), format!("@{SHORT_OF_ENTRIES}"))], Refusal::ConnectionTableShort, ports);
        }
        for (port, limits) in self.limits.iter().filter(|(port, _)| ports.contains(port)) {
            let in_tunnel = || is(meta(Iifname), link_name(*port));
            // The rate comes first, because a count walks all of the pod's connections.
            if let Some(rate) = limits.new_connections_a_second {
                let meter = format!("{METER}-{port}-rate-{rate}");
                table = table.meter(&meter, true);
                let is_over = over_rate(&meter, pod(), Rate::Packets(rate));
                refuse(vec![in_tunnel(), is_over], Refusal::ConnectionRateLimit, &[*port]);
            }
            if let Some(most) = limits.connections {
                let meter = format!("{METER}-{port}-count-{most}");
                table = table.meter(&meter, false);
                refuse(
                    vec![in_tunnel(), over_count(&meter, pod(), most)],
                    Refusal::ConnectionLimit,
                    &[*port],
                );
            }
        }
        if self.is_tracked {
            let meter = format!("{METER}-refusals");
            table = table.meter(&meter, true).counters([REFUSED, LOGGED].map(str::to_owned));
            let is_within = within_rate(&meter, pod(), Rate::Packets(LOGS_A_SECOND));
            rules.push(vec![
                is_not(reason(), 0),
                count(REFUSED),
                is_within,
                count(LOGGED),
                log_to(LOG_GROUP),
            ]);
        }
        // The answer takes the packet's mark, whose port leads it into the right tunnel.
        let is_limited = || [is_not(reason(), 0), is_not(reason(), bits(Refusal::Forbidden))];
        let keep_port = || assign(meta(Mark), and(meta(Mark), PORT_MASK));
        if self.is_fair || !self.limits.is_empty() {
            rules.push([&is_limited()[..], &[is(meta(L4proto), "tcp"), keep_port(), TCP_RESET]].concat());
            rules.push([&is_limited()[..], &[keep_port(), REJECT]].concat());
        }
        (self.add_bandwidth(table, ports), rules)
    }

    /// For a connection's first packet. See [`super::tracking::choose_events`].
    pub(super) fn ask_for_events(&self) -> Vec<Statement> {
        Vec::from_iter(self.is_tracked.then(|| assign(ct("event"), START_AND_END)))
    }

    /// The rules that translate a new connection to `address`, if its port is to come from a part of the range.
    pub(super) fn steer(&self, address: &Expression) -> Vec<Rule> {
        let destination = || concat([field("ip", "daddr"), meta(L4proto), field("th", "dport")]);
        let bands =
            IN_BAND.iter().zip(BANDS).map(|(set, ports)| (is(destination(), format!("@{set}")), ports));
        let cases = [(is(flow(), format!("@{FLOODS}")), FLOOD_PORTS)].into_iter().chain(bands);
        let rule = |(is_case, ports)| {
            // A privileged port must stay one.
            let is_high = is(field("th", "sport"), range(1024, u16::MAX));
            let has_ports = is(meta(L4proto), any_of(["tcp", "udp"]));
            vec![is_case, has_ports, is_high, snat(address.clone(), Some(ports))]
        };
        cases.filter(|_| self.is_fair).map(rule).collect()
    }

    /// A chain that a node has only while some gateway's bandwidth is limited.
    fn add_bandwidth(&self, mut table: Table, ports: &[u16]) -> Table {
        let rates = Vec::from_iter(
            ports.iter().filter_map(|port| Some((*port, self.limits.get(port)?.bytes_a_second?))),
        );
        if rates.is_empty() {
            return table;
        }
        let is_free = |link| is_not(meta(link), "@limited");
        let mut rules = vec![vec![is_free(Iifname), is_free(Oifname), ACCEPT]];
        let notices = format!("{METER}-notices");
        for (link, pod, direction) in [(Iifname, pod(), 0), (Oifname, field("ip", "daddr"), INBOUND)] {
            for (port, rate) in &rates {
                let meter = format!("{METER}-{port}-bytes-{rate}-{direction}");
                table = table.meter(&meter, true);
                let is_over =
                    [is(meta(link), link_name(*port)), over_rate(&meter, pod.clone(), Rate::Bytes(*rate))];
                rules.push([&is_over[..], &mark_as(Refusal::BandwidthLimit, link, &[*port])].concat());
            }
            if self.is_tracked {
                rules.push(vec![
                    is_not(reason(), 0),
                    within_rate(&notices, pod, Rate::Packets(1)),
                    assign(meta(Mark), or(meta(Mark), direction)),
                    log_to(LOG_GROUP),
                ]);
            }
            rules.push(vec![is_not(reason(), 0), DROP]);
        }
        let links = Shared::from_iter(rates.iter().map(|(port, _)| link_name(*port)));
        table
            .meter(&notices, true)
            .set("limited", &[SetType::Ifname], links, |link| value(link.as_str()))
            .chain(Chain {
                name: "limit-bandwidth",
                kind: ChainType::Filter,
                hook: Hook::Forward,
                priority: FILTER - 1,
                policy: Policy::Accept,
                rules,
            })
    }
}

fn pod() -> Expression {
    field("ip", "saddr")
}

fn flow() -> Expression {
    concat([pod(), field("ip", "daddr"), meta(L4proto), field("th", "dport")])
}

fn reason() -> Expression {
    and(meta(Mark), REASON_MASK)
}

fn bits(reason: Refusal) -> u32 {
    (reason as u32) << u16::BITS
}

/// Marks a packet of one of these tunnels, and counts it unless the forward chain's end does.
fn mark_as(why: Refusal, link: MetaKey, ports: &[u16]) -> Vec<Statement> {
    let counter = |port: u16| Tally::Limited(why).counter(port);
    let mark = |port: u16| bits(why) | u32::from(port);
    let (marking, counting) = match *ports {
        [port] => (value(mark(port)), count(&counter(port))),
        _ => (
            look_up(meta(link), mapping(ports.iter().map(|port| (link_name(*port), mark(*port))))),
            count_by(meta(link), ports.iter().map(|port| (link_name(*port), counter(*port)))),
        ),
    };
    [assign(meta(Mark), marking)].into_iter().chain((why != Refusal::Forbidden).then_some(counting)).collect()
}
