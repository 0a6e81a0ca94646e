//! The steps that bring a pod's namespace to its steering, or back.

use std::collections::{BTreeMap, BTreeSet};

use ipnet::{IpNet, Ipv4Net};

use super::{Gateway, INBOUND_MARK, LINK, Steering, rules};
use crate::PublicKey;
use crate::state::{Address, Observed, Peer, Route, Rule, Step, Sysctl, TunnelName};

/// kube-egress-gateway uses table 8738.
const TABLE: u32 = 8739;

/// The last rule before the main table, so that a service mesh's own rules come first.
const RULE: Rule = Rule { priority: 32765, table: TABLE, unless_marked: INBOUND_MARK };

/// Keeps the flow known to the load balancer and the node's conntrack, so a server can speak first.
const KEEPALIVE_SECONDS: u16 = 25;

/// The block comes first, so that a failure at any later step drops traffic rather than leaks it.
pub fn steer(steering: &Steering, tunnel: &TunnelName, observed: &Observed) -> Vec<Step> {
    let tunnelled = IpNet::aggregate(&steering.tunnelled);
    let direct = IpNet::aggregate(&steering.direct);
    let mut steps = Vec::new();
    steps.extend(observed.set_table(rules::table(&tunnelled, &direct)));
    // Loose, because an inbound packet's way back appears to be the tunnel.
    steps.extend(observed.set_sysctl(Sysctl::ReversePathFilter, "2"));

    steps.extend(observed.create_tunnel(tunnel, &steering.key, 0));
    steps.extend(observed.bring_up(LINK, steering.mtu));
    steps.extend(observed.add_address(Address::single(LINK, steering.address)));

    let wanted = peers(steering.gateway.as_ref());
    let present = observed.devices.get(LINK).map(|device| device.peers.clone()).unwrap_or_default();
    if present != wanted {
        // Only a new peer starts a handshake, so a changed one is removed first.
        if !present.is_empty() {
            steps.push(Step::RemovePeers(tunnel.clone(), present.into_keys().collect()));
        }
        if !wanted.is_empty() {
            steps.push(Step::AddPeers(tunnel.clone(), wanted));
        }
    }

    let wanted = routes(&tunnelled, &direct);
    let destinations: BTreeSet<_> = wanted.iter().map(|route| route.destination).collect();
    steps.extend(wanted.into_iter().filter_map(|route| observed.set_route(route)));
    let stale = our_routes(observed).filter(|route| !destinations.contains(&route.destination));
    steps.extend(stale.map(Step::RemoveRoute));
    if !observed.rules.contains(&RULE) {
        steps.push(Step::AddRule(RULE));
    }
    steps
}

/// The block goes last, for the same reason.
pub fn remove(tunnel: &TunnelName, observed: &Observed) -> Vec<Step> {
    let mut steps = Vec::new();
    steps.extend(observed.rules.contains(&RULE).then_some(Step::RemoveRule(RULE)));
    steps.extend(our_routes(observed).map(Step::RemoveRoute));
    steps.extend(observed.links.contains_key(LINK).then(|| Step::DeleteTunnel(tunnel.clone())));
    steps.extend(observed.table.is_some().then_some(Step::DeleteTable));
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

fn our_routes(observed: &Observed) -> impl Iterator<Item = Route> {
    observed.routes.iter().filter(|route| route.table == TABLE).cloned()
}

/// The longest prefix wins in a routing table, so a tunnelled range inside a direct one is left out.
fn routes(tunnelled: &[IpNet], direct: &[IpNet]) -> Vec<Route> {
    let v4 = |range: &IpNet| match range {
        IpNet::V4(range) => Some(*range),
        IpNet::V6(_) => None,
    };
    let direct: BTreeSet<Ipv4Net> = direct.iter().filter_map(v4).collect();
    let is_direct = |range: &Ipv4Net| {
        std::iter::successors(Some(*range), Ipv4Net::supernet).any(|wider| direct.contains(&wider))
    };
    let route = |destination, link| Route { table: TABLE, destination, link, via: None };
    let thrown = direct.iter().map(|range| route(*range, None));
    let steered = tunnelled.iter().filter_map(v4).filter(|range| !is_direct(range));
    thrown.chain(steered.map(|range| route(range, Some(LINK.to_owned())))).collect()
}

#[cfg(test)]
mod tests {
    use std::net::{Ipv4Addr, SocketAddrV4};

    use proptest::prelude::*;

    use super::*;
    use crate::{PrivateKey, model};

    fn tunnel() -> TunnelName {
        TunnelName { on_host: "wgtest".to_owned(), link: LINK.to_owned() }
    }

    /// Drawn from a small space, so that ranges often nest and coincide.
    fn ranges() -> impl Strategy<Value = Vec<IpNet>> {
        let range = (any::<u8>(), 0u8..=8).prop_map(|(top, length)| {
            IpNet::new(Ipv4Addr::new(top, 0, 0, 0).into(), length).unwrap().trunc()
        });
        prop::collection::vec(range, 0..6)
    }

    fn steering() -> impl Strategy<Value = Steering> {
        (ranges(), ranges(), prop::option::of((0u8..2, 6000u16..6002))).prop_map(
            |(tunnelled, direct, gateway)| Steering {
                address: Ipv4Addr::new(10, 244, 0, 5),
                key: PrivateKey(wireguard_control::Key([7; 32])),
                mtu: 1340,
                tunnelled,
                direct,
                gateway: gateway.map(|(key, port)| Gateway {
                    public_key: PublicKey([key; 32]),
                    endpoint: SocketAddrV4::new(Ipv4Addr::new(10, 0, 0, 4), port),
                }),
            },
        )
    }

    fn converge(steering: &Steering, pod: &mut Observed) {
        for step in steer(steering, &tunnel(), pod) {
            model::apply(pod, &step);
        }
    }

    proptest! {
        #![proptest_config(model::config())]

        #[test]
        fn converges_in_one_pass_from_any_half_done_state(old in steering(), new in steering(), done in 0usize..20) {
            let mut pod = Observed::default();
            for step in steer(&old, &tunnel(), &pod).iter().take(done) {
                model::apply(&mut pod, step);
            }
            converge(&new, &mut pod);
            prop_assert_eq!(steer(&new, &tunnel(), &pod), vec![]);
        }

        #[test]
        fn routes_agree_with_the_lists(old in steering(), new in steering(), top: u8) {
            let mut pod = Observed::default();
            converge(&old, &mut pod);
            converge(&new, &mut pod);
            let destination = Ipv4Addr::new(top, 1, 2, 3);
            let listed = |ranges: &[IpNet]| ranges.iter().any(|range| range.contains(&std::net::IpAddr::from(destination)));
            let chosen = our_routes(&pod)
                .filter(|route| route.destination.contains(&destination))
                .max_by_key(|route| route.destination.prefix_len());
            prop_assert_eq!(chosen.is_some_and(|route| route.link.is_some()), listed(&new.tunnelled) && !listed(&new.direct));
        }

        #[test]
        fn the_block_goes_in_first_and_comes_out_last(steering in steering()) {
            let mut pod = Observed::default();
            prop_assert!(matches!(steer(&steering, &tunnel(), &pod)[0], Step::SetTable(_)));
            converge(&steering, &mut pod);
            let steps = remove(&tunnel(), &pod);
            prop_assert_eq!(steps.last(), Some(&Step::DeleteTable));
            for step in &steps {
                model::apply(&mut pod, step);
            }
            pod.sysctls.clear();
            prop_assert_eq!(pod, Observed::default());
        }
    }
}
