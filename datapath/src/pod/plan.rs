//! The steps that bring a pod's namespace to its steering, or back.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::ensure;
use ipnet::{IpNet, Ipv4Net, Ipv6Net};

use super::own_networks::OwnNetworks;
use super::rules::{self, Contents};
use super::{DIRECT_MARK, Gateway, Lane, Steering};
use crate::nft::{Listing, Table};
use crate::state::{Address, Observed, Peer, Route, Rule, Step, Sysctl, TunnelName};
use crate::{PublicKey, Ranges};

/// kube-egress-gateway uses table 8738.
const TABLE: u32 = 8739;

/// The last rule before the main table, so that a service mesh's own rules come first.
const RULE: Rule =
    Rule { priority: 32765, table: TABLE, mark: DIRECT_MARK, mask: DIRECT_MARK, inverted: true, ipv6: false };
/// A lane carries no IPv6, but cannot leak it either.
const IPV6_RULE: Rule = Rule { ipv6: true, ..RULE };

/// Keeps the flow known to the load balancer and the node's conntrack, so a server can speak first.
const KEEPALIVE_SECONDS: u16 = 25;

/// The block comes first, so that a failure at any later step drops traffic rather than leaks it.
pub fn steer(steering: &Steering, tunnel: &TunnelName, observed: &Observed) -> anyhow::Result<Vec<Step>> {
    let lanes = steering.wanted_lanes();
    for link in lanes.keys().map(|lane| lane.link()) {
        let is_free = observed.links.get(&link).is_none_or(|link| link.ours);
        ensure!(is_free, "the pod already has a link {link} that other software made");
    }
    let own = OwnNetworks::find(observed, steering.address);
    let mut steps = Vec::new();
    steps.extend(observed.set_table(table(steering, own.as_ref())));
    // Loose, because an inbound packet's way back appears to be the tunnel.
    steps.extend(observed.set_sysctl(Sysctl::ReversePathFilter, "2"));

    for (lane, gateway) in &lanes {
        steps.extend(open_lane(steering, *lane, gateway.as_ref(), &lane.tunnel(tunnel), observed));
    }

    let mut wanted = routes(steering, own.as_ref());
    wanted.retain(|route| observed.has_ipv6 || route.host().is_some());
    let destinations: BTreeSet<_> = wanted.iter().map(|route| route.destination).collect();
    steps.extend(wanted.into_iter().filter_map(|route| observed.set_route(route)));
    let stale = our_routes(observed).filter(|route| !destinations.contains(&route.destination));
    steps.extend(stale.map(Step::RemoveRoute));
    steps.extend(observed.add_rule(RULE));
    steps.extend(observed.add_rule(IPV6_RULE).filter(|_| observed.has_ipv6));
    for lane in Lane::ALL.into_iter().filter(|lane| !lanes.contains_key(lane)) {
        let closing = close_lane(lane, tunnel, observed);
        // While there is still something to show that it has to be done.
        steps.extend((!closing.is_empty()).then(|| lane.reset()));
        steps.extend(closing);
    }
    Ok(steps)
}

fn table(steering: &Steering, own: Option<&OwnNetworks>) -> Table {
    rules::table(&Contents {
        tunnelled: steering.tunnelled.clone(),
        direct: steering.direct.clone(),
        services: steering.services.clone(),
        permits: steering.permits.as_deref(),
        own,
    })
}

/// The first steps of a plan that may be taken at once, and the rest. The table and a new link each
/// wait tens of milliseconds for the kernel, and a link carries nothing until later steps.
pub fn split_preparations(steps: &[Step]) -> (&[Step], &[Step]) {
    let prepares =
        |step: &&Step| matches!(step, Step::SetTable(_) | Step::SetSysctl(..) | Step::CreateTunnel(_));
    steps.split_at(steps.iter().take_while(prepares).count())
}

fn open_lane(
    steering: &Steering,
    lane: Lane,
    gateway: Option<&Gateway>,
    tunnel: &TunnelName,
    observed: &Observed,
) -> Vec<Step> {
    let link = &tunnel.link;
    let mut steps = observed.create_tunnel(tunnel, &steering.key, 0);
    steps.extend(observed.bring_up(link, steering.mtu));
    steps.extend(observed.add_address(Address::single(link, steering.address)));

    let wanted = peers(gateway);
    let present = observed.devices.get(link).map(|device| device.peers.clone()).unwrap_or_default();
    if present != wanted {
        // Only a new peer starts a handshake, so a changed one is removed first.
        if !present.is_empty() {
            steps.push(Step::RemovePeers(tunnel.clone(), present.into_keys().collect()));
        }
        if !wanted.is_empty() {
            steps.push(Step::AddPeers(tunnel.clone(), wanted));
        }
    }
    let rule = lane.rule();
    let route = Route {
        table: rule.table,
        destination: Ipv4Net::default().into(),
        link: Some(link.clone()),
        via: None,
    };
    steps.extend(observed.set_route(route));
    steps.extend(observed.add_rule(rule));
    steps
}

fn close_lane(lane: Lane, first: &TunnelName, observed: &Observed) -> Vec<Step> {
    let has_link = observed.links.get(&lane.link()).is_some_and(|link| link.ours);
    let rule = observed.remove_rule(lane.rule());
    has_link.then(|| Step::DeleteTunnel(lane.tunnel(first))).into_iter().chain(rule).collect()
}

/// The block goes last, for the same reason.
pub fn remove(tunnel: &TunnelName, observed: &Observed) -> Vec<Step> {
    let mut steps = unsteer(tunnel, observed);
    steps.extend(observed.table.is_some().then_some(Step::DeleteTable));
    steps
}

/// If the block was lost, what it covered is unknown, and one for everything takes its place.
pub fn close(tunnel: &TunnelName, observed: &Observed) -> Vec<Step> {
    let mut steps = unsteer(tunnel, observed);
    if !steps.is_empty() && !observed.table.as_ref().is_some_and(Listing::has_rules) {
        let tunnelled = Ranges::from_iter([IpNet::V4(Ipv4Net::default()), IpNet::V6(Ipv6Net::default())]);
        steps.insert(0, Step::SetTable(rules::table(&Contents { tunnelled, ..Contents::default() })));
    }
    steps
}

fn unsteer(tunnel: &TunnelName, observed: &Observed) -> Vec<Step> {
    let mut steps = Vec::new();
    steps.extend([RULE, IPV6_RULE].into_iter().filter_map(|rule| observed.remove_rule(rule)));
    steps.extend(Lane::ALL.into_iter().flat_map(|lane| close_lane(lane, tunnel, observed)));
    // The others went with the links.
    steps.extend(our_routes(observed).filter(|route| route.link.is_none()).map(Step::RemoveRoute));
    steps
}

pub fn peers(gateway: Option<&Gateway>) -> BTreeMap<PublicKey, Peer> {
    let peer = |gateway: &Gateway| Peer {
        allowed: vec![Ipv4Net::default()],
        endpoint: Some(gateway.endpoint.into()),
        keepalive_seconds: Some(KEEPALIVE_SECONDS),
    };
    gateway.map(|gateway| (gateway.public_key, peer(gateway))).into_iter().collect()
}

pub fn our_routes(observed: &Observed) -> impl Iterator<Item = Route> {
    observed.routes.iter().filter(|route| route.table == TABLE).cloned()
}

/// The longest prefix wins in a routing table, so a tunnelled range inside a direct one is left out.
fn routes(steering: &Steering, own: Option<&OwnNetworks>) -> Vec<Route> {
    let direct = match own {
        Some(own) => steering.direct.iter().chain(own.ranges.iter()).copied().collect(),
        None => steering.direct.clone(),
    };
    let route = |destination, link| Route { table: TABLE, destination, link, via: None };
    let thrown = direct.iter().map(|range| route(*range, None));
    let steered = steering.tunnelled.iter().filter(|range| !direct.covers(range));
    thrown.chain(steered.map(|range| route(*range, Some(steering.lane.link())))).collect()
}

#[cfg(test)]
mod tests;
