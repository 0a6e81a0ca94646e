use std::net::{IpAddr, Ipv4Addr, SocketAddrV4};

use proptest::prelude::*;

use super::*;
use crate::pod::{LINK, Permit};
use crate::{PrivateKey, testing};

fn name() -> TunnelName {
    TunnelName { on_host: "wgtest".to_owned(), link: LINK.to_owned() }
}

/// Drawn from a small space, so that ranges often nest and coincide.
fn ranges() -> impl Strategy<Value = Ranges> {
    let range = (any::<u8>(), 0u8..=8)
        .prop_map(|(top, length)| IpNet::new(Ipv4Addr::new(top, 0, 0, 0).into(), length).unwrap().trunc());
    prop::collection::vec(range, 0..6).prop_map(Ranges::from)
}

fn spec() -> impl Strategy<Value = NetworkSpec> {
    let tunnels = prop::sample::subsequence(&TunnelId::ALL[..3], 1..=3).prop_shuffle();
    (ranges(), ranges(), prop::option::of((0u8..2, 6000u16..6002)), tunnels).prop_map(
        |(tunnelled, direct, gateway, tunnels)| NetworkSpec {
            tunnel: tunnels[0],
            draining_tunnels: tunnels[1..]
                .iter()
                .map(|tunnel| (*tunnel, SocketAddrV4::new(Ipv4Addr::new(10, 0, 0, 5), 6000)))
                .collect(),
            address: Ipv4Addr::new(10, 244, 0, 5),
            key: PrivateKey(wireguard_control::Key([7; 32])),
            mtu: 1340,
            other_gateway_tunnels: BTreeMap::new(),
            standby_tunnel: TunnelId::ALL[..3].iter().copied().find(|tunnel| !tunnels.contains(tunnel)),
            permits: (tunnels.len() == 2)
                .then(|| vec![Permit { destinations: Ranges::from_iter([Ipv4Net::default()]), ports: None }]),
            tunnelled,
            direct,
            services: Default::default(),
            gateway: gateway.map(|(key, port)| Peer {
                public_key: PublicKey([key; 32]),
                endpoint: SocketAddrV4::new(Ipv4Addr::new(10, 0, 0, 4), port),
            }),
        },
    )
}

fn plan(spec: &NetworkSpec, pod: &Observed) -> Vec<Step> {
    steer(spec, &name(), pod).unwrap()
}

fn is_for_gateway(spec: &NetworkSpec, destination: Ipv4Addr) -> bool {
    let listed = |ranges: &[IpNet]| ranges.iter().any(|range| range.contains(&IpAddr::from(destination)));
    listed(&spec.tunnelled) && !listed(&spec.direct)
}

fn link_to(pod: &Observed, destination: Ipv4Addr) -> Option<String> {
    let chosen = our_routes(pod)
        .filter(|route| route.destination.contains(&IpAddr::from(destination)))
        .max_by_key(|route| route.destination.prefix_len());
    chosen.filter(|_| pod.rules.contains(&RULE))?.link
}

fn enters_tunnel(pod: &Observed, destination: Ipv4Addr) -> bool {
    link_to(pod, destination).is_some()
}

/// The key of the gateway that a new connection would leave by, or `Some(None)` for the node.
/// `None` if it would be dropped.
fn exit(pod: &Observed, block: &NetworkSpec, destination: Ipv4Addr) -> Option<Option<PublicKey>> {
    match link_to(pod, destination) {
        Some(link) => pod.devices[&link].peers.keys().next().copied().map(Some),
        None => (!is_for_gateway(block, destination)).then_some(None),
    }
}

fn has_leak_guard(pod: &Observed, spec: &NetworkSpec) -> bool {
    pod.set_table(table(spec, None)).is_none()
}

fn converge(spec: &NetworkSpec, pod: &mut Observed) {
    for step in plan(spec, pod) {
        testing::apply(pod, &step);
    }
}

proptest! {
    #![proptest_config(testing::config())]

    #[test]
    fn converges_in_one_pass_from_any_half_done_state(old in spec(), new in spec(), done in 0usize..20) {
        let mut pod = Observed::default();
        for step in plan(&old, &pod).iter().take(done) {
            testing::apply(&mut pod, step);
        }
        converge(&new, &mut pod);
        prop_assert_eq!(plan(&new, &pod), vec![]);
    }

    #[test]
    fn a_link_that_is_made_beside_a_leak_guard_that_fails_changes_no_path(
        old in prop::option::of(spec()),
        new in spec(),
        top: u8,
    ) {
        let (mut pod, destination) = (Observed::default(), Ipv4Addr::new(top, 1, 2, 3));
        old.iter().for_each(|old| converge(old, &mut pod));
        let (steps, before) = (plan(&new, &pod), pod.clone());
        let (together, _) = split_preparations(&steps);
        if let (None, Some(first)) = (&old, new.wanted_tunnels().keys().next()) {
            prop_assert!(together.contains(&Step::CreateTunnel(first.name(&name()))));
        }
        for step in together.iter().filter(|step| !matches!(step, Step::SetTable(_))) {
            testing::apply(&mut pod, step);
        }
        prop_assert_eq!(exit(&pod, &new, destination), exit(&before, &new, destination));
        prop_assert_eq!((pod.routes, pod.rules), (before.routes, before.rules));
    }

    #[test]
    fn routes_agree_with_the_lists(old in spec(), new in spec(), top: u8) {
        let mut pod = Observed::default();
        converge(&old, &mut pod);
        converge(&new, &mut pod);
        let destination = Ipv4Addr::new(top, 1, 2, 3);
        prop_assert_eq!(enters_tunnel(&pod, destination), is_for_gateway(&new, destination));
    }

    /// Whichever step is the last to succeed.
    #[test]
    fn a_failure_after_any_step_leaks_nothing(old in prop::option::of(spec()), new in spec()) {
        let mut pod = Observed::default();
        old.iter().for_each(|old| converge(old, &mut pod));
        for step in plan(&new, &pod) {
            testing::apply(&mut pod, &step);
            prop_assert!(has_leak_guard(&pod, &new), "after {step:?}");
        }
        for step in close(&name(), &pod) {
            testing::apply(&mut pod, &step);
            prop_assert!(has_leak_guard(&pod, &new), "after {step:?}");
        }
        prop_assert!(pod.links.is_empty() && pod.routes.is_empty() && pod.rules.is_empty());
        prop_assert_eq!(close(&name(), &pod), vec![]);
    }

    #[test]
    fn no_step_of_a_change_opens_a_path_that_was_right_neither_before_nor_after(
        old in spec(), tunnelled in ranges(), direct in ranges(), to in prop::option::of("old|new"),
    ) {
        let mut new = old.clone();
        (new.tunnelled, new.direct) = (tunnelled, direct);
        if to.as_deref() != Some("old") {
            let ranges = (new.tunnelled, new.direct);
            new = old.clone();
            new.change_gateway("old", to.as_deref());
            if to.is_some() {
                (new.tunnelled, new.direct) = ranges;
                new.gateway = Some(Peer { public_key: PublicKey([9; 32]), endpoint: "10.0.0.9:6009".parse().unwrap() });
            }
        }
        let mut before = Observed::default();
        converge(&old, &mut before);
        let (mut pod, mut after) = (before.clone(), before.clone());
        converge(&new, &mut after);
        for step in plan(&new, &pod) {
            testing::apply(&mut pod, &step);
            for destination in (0..=255).map(|top| Ipv4Addr::new(top, 1, 2, 3)) {
                let allowed = [None, exit(&before, &old, destination), exit(&after, &new, destination)];
                prop_assert!(allowed.contains(&exit(&pod, &new, destination)), "{destination} after {step:?}");
            }
        }
        for (tunnel, _) in old.tunnels() {
            prop_assert_eq!(&pod.devices[&tunnel.link()], &before.devices[&tunnel.link()]);
        }
    }

    #[test]
    fn going_back_to_a_gateway_takes_up_its_tunnels_again(old in spec(), away in prop::option::of("new")) {
        let mut spec = old.clone();
        spec.change_gateway("old", away.as_deref());
        prop_assert_eq!(spec.tunnels().count(), 0);
        spec.change_gateway("new", Some("old"));
        prop_assert_eq!(BTreeMap::from_iter(spec.tunnels()), BTreeMap::from_iter(old.tunnels()));
        prop_assert!(spec.other_gateway_tunnels.is_empty());
    }

    #[test]
    fn any_damage_is_repaired_in_one_pass(spec in spec(), damage: [bool; 6]) {
        let mut whole = Observed::default();
        converge(&spec, &mut whole);
        let mut pod = whole.clone();
        testing::damage(&mut pod, LINK, damage);
        converge(&spec, &mut pod);
        prop_assert_eq!(pod, whole);
    }

    #[test]
    fn the_last_addresses_are_steered_like_any_other(length in 24u8..=32, last in 248u8..=255, mut spec in spec()) {
        let destination = Ipv4Addr::new(255, 255, 255, last);
        spec.tunnelled = vec![IpNet::new(destination.into(), length).unwrap()].into();
        spec.direct = Ranges::default();
        let mut pod = Observed::default();
        converge(&spec, &mut pod);
        prop_assert!(enters_tunnel(&pod, destination));
    }

    #[test]
    fn a_link_of_the_pods_own_is_neither_taken_nor_removed(spec in spec()) {
        prop_assume!(!spec.tunnelled.is_empty());
        let mut pod = Observed::default();
        testing::add_link(&mut pod, &spec.tunnel.link(), Some(crate::Backend::Kernel));
        pod.links.get_mut(&spec.tunnel.link()).unwrap().ours = false;
        prop_assert!(steer(&spec, &name(), &pod).is_err());
        prop_assert_eq!([remove(&name(), &pod), close(&name(), &pod)], [vec![], vec![]]);
    }

    #[test]
    fn the_leak_guard_goes_in_first_and_comes_out_last(spec in spec()) {
        let mut pod = Observed::default();
        prop_assert!(matches!(plan(&spec, &pod)[0], Step::SetTable(_)));
        converge(&spec, &mut pod);
        let steps = remove(&name(), &pod);
        prop_assert_eq!(steps.last(), Some(&Step::DeleteTable));
        for step in &steps {
            testing::apply(&mut pod, step);
        }
        pod.sysctls.clear();
        prop_assert_eq!(pod, Observed::default());
    }
}
