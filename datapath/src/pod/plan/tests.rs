use std::net::{IpAddr, Ipv4Addr, SocketAddrV4};

use proptest::prelude::*;

use super::*;
use crate::pod::{LINK, Permit};
use crate::{PrivateKey, model};

fn tunnel() -> TunnelName {
    TunnelName { on_host: "wgtest".to_owned(), link: LINK.to_owned() }
}

/// Drawn from a small space, so that ranges often nest and coincide.
fn ranges() -> impl Strategy<Value = Ranges> {
    let range = (any::<u8>(), 0u8..=8)
        .prop_map(|(top, length)| IpNet::new(Ipv4Addr::new(top, 0, 0, 0).into(), length).unwrap().trunc());
    prop::collection::vec(range, 0..6).prop_map(Ranges::from)
}

fn steering() -> impl Strategy<Value = Steering> {
    let lanes = prop::sample::subsequence(&Lane::ALL[..3], 1..=3).prop_shuffle();
    (ranges(), ranges(), prop::option::of((0u8..2, 6000u16..6002)), lanes).prop_map(
        |(tunnelled, direct, gateway, lanes)| Steering {
            lane: lanes[0],
            old_lanes: lanes[1..]
                .iter()
                .map(|lane| (*lane, SocketAddrV4::new(Ipv4Addr::new(10, 0, 0, 5), 6000)))
                .collect(),
            address: Ipv4Addr::new(10, 244, 0, 5),
            key: PrivateKey(wireguard_control::Key([7; 32])),
            mtu: 1340,
            other_lanes: BTreeMap::new(),
            spare_lane: Lane::ALL[..3].iter().copied().find(|lane| !lanes.contains(lane)),
            permits: (lanes.len() == 2)
                .then(|| vec![Permit { destinations: Ranges::from_iter([Ipv4Net::default()]), ports: None }]),
            tunnelled,
            direct,
            services: Default::default(),
            gateway: gateway.map(|(key, port)| Gateway {
                public_key: PublicKey([key; 32]),
                endpoint: SocketAddrV4::new(Ipv4Addr::new(10, 0, 0, 4), port),
            }),
        },
    )
}

fn plan(steering: &Steering, pod: &Observed) -> Vec<Step> {
    steer(steering, &tunnel(), pod).unwrap()
}

fn is_for_gateway(steering: &Steering, destination: Ipv4Addr) -> bool {
    let listed = |ranges: &[IpNet]| ranges.iter().any(|range| range.contains(&IpAddr::from(destination)));
    listed(&steering.tunnelled) && !listed(&steering.direct)
}

fn lane_to(pod: &Observed, destination: Ipv4Addr) -> Option<String> {
    let chosen = our_routes(pod)
        .filter(|route| route.destination.contains(&IpAddr::from(destination)))
        .max_by_key(|route| route.destination.prefix_len());
    chosen.filter(|_| pod.rules.contains(&RULE))?.link
}

fn enters_tunnel(pod: &Observed, destination: Ipv4Addr) -> bool {
    lane_to(pod, destination).is_some()
}

/// The key of the gateway that a new connection would leave by, or `Some(None)` for the node.
/// `None` if it would be dropped.
fn exit(pod: &Observed, block: &Steering, destination: Ipv4Addr) -> Option<Option<PublicKey>> {
    match lane_to(pod, destination) {
        Some(link) => pod.devices[&link].peers.keys().next().copied().map(Some),
        None => (!is_for_gateway(block, destination)).then_some(None),
    }
}

fn has_block(pod: &Observed, steering: &Steering) -> bool {
    pod.set_table(table(steering, None)).is_none()
}

fn converge(steering: &Steering, pod: &mut Observed) {
    for step in plan(steering, pod) {
        model::apply(pod, &step);
    }
}

proptest! {
    #![proptest_config(model::config())]

    #[test]
    fn converges_in_one_pass_from_any_half_done_state(old in steering(), new in steering(), done in 0usize..20) {
        let mut pod = Observed::default();
        for step in plan(&old, &pod).iter().take(done) {
            model::apply(&mut pod, step);
        }
        converge(&new, &mut pod);
        prop_assert_eq!(plan(&new, &pod), vec![]);
    }

    #[test]
    fn a_link_that_is_made_beside_a_block_that_fails_changes_no_way(
        old in prop::option::of(steering()),
        new in steering(),
        top: u8,
    ) {
        let (mut pod, destination) = (Observed::default(), Ipv4Addr::new(top, 1, 2, 3));
        old.iter().for_each(|old| converge(old, &mut pod));
        let (steps, before) = (plan(&new, &pod), pod.clone());
        let (together, _) = split_preparations(&steps);
        if let (None, Some(first)) = (&old, new.wanted_lanes().keys().next()) {
            prop_assert!(together.contains(&Step::CreateTunnel(first.tunnel(&tunnel()))));
        }
        for step in together.iter().filter(|step| !matches!(step, Step::SetTable(_))) {
            model::apply(&mut pod, step);
        }
        prop_assert_eq!(exit(&pod, &new, destination), exit(&before, &new, destination));
        prop_assert_eq!((pod.routes, pod.rules), (before.routes, before.rules));
    }

    #[test]
    fn routes_agree_with_the_lists(old in steering(), new in steering(), top: u8) {
        let mut pod = Observed::default();
        converge(&old, &mut pod);
        converge(&new, &mut pod);
        let destination = Ipv4Addr::new(top, 1, 2, 3);
        prop_assert_eq!(enters_tunnel(&pod, destination), is_for_gateway(&new, destination));
    }

    /// Whichever step is the last to succeed.
    #[test]
    fn a_failure_after_any_step_leaks_nothing(old in prop::option::of(steering()), new in steering()) {
        let mut pod = Observed::default();
        old.iter().for_each(|old| converge(old, &mut pod));
        for step in plan(&new, &pod) {
            model::apply(&mut pod, &step);
            prop_assert!(has_block(&pod, &new), "after {step:?}");
        }
        for step in close(&tunnel(), &pod) {
            model::apply(&mut pod, &step);
            prop_assert!(has_block(&pod, &new), "after {step:?}");
        }
        prop_assert!(pod.links.is_empty() && pod.routes.is_empty() && pod.rules.is_empty());
        prop_assert_eq!(close(&tunnel(), &pod), vec![]);
    }

    #[test]
    fn no_step_of_a_change_opens_a_way_that_was_right_neither_before_nor_after(
        old in steering(), tunnelled in ranges(), direct in ranges(), to in prop::option::of("old|new"),
    ) {
        let mut new = old.clone();
        (new.tunnelled, new.direct) = (tunnelled, direct);
        if to.as_deref() != Some("old") {
            let ranges = (new.tunnelled, new.direct);
            new = old.clone();
            new.change_gateway("old", to.as_deref());
            if to.is_some() {
                (new.tunnelled, new.direct) = ranges;
                new.gateway = Some(Gateway { public_key: PublicKey([9; 32]), endpoint: "10.0.0.9:6009".parse().unwrap() });
            }
        }
        let mut before = Observed::default();
        converge(&old, &mut before);
        let (mut pod, mut after) = (before.clone(), before.clone());
        converge(&new, &mut after);
        for step in plan(&new, &pod) {
            model::apply(&mut pod, &step);
            for destination in (0..=255).map(|top| Ipv4Addr::new(top, 1, 2, 3)) {
                let allowed = [None, exit(&before, &old, destination), exit(&after, &new, destination)];
                prop_assert!(allowed.contains(&exit(&pod, &new, destination)), "{destination} after {step:?}");
            }
        }
        for (lane, _) in old.lanes() {
            prop_assert_eq!(&pod.devices[&lane.link()], &before.devices[&lane.link()]);
        }
    }

    #[test]
    fn going_back_to_a_gateway_takes_up_its_lanes_again(old in steering(), away in prop::option::of("new")) {
        let mut steering = old.clone();
        steering.change_gateway("old", away.as_deref());
        prop_assert_eq!(steering.lanes().count(), 0);
        steering.change_gateway("new", Some("old"));
        prop_assert_eq!(BTreeMap::from_iter(steering.lanes()), BTreeMap::from_iter(old.lanes()));
        prop_assert!(steering.other_lanes.is_empty());
    }

    #[test]
    fn any_damage_is_repaired_in_one_pass(steering in steering(), damage: [bool; 6]) {
        let mut whole = Observed::default();
        converge(&steering, &mut whole);
        let mut pod = whole.clone();
        model::damage(&mut pod, LINK, damage);
        converge(&steering, &mut pod);
        prop_assert_eq!(pod, whole);
    }

    #[test]
    fn the_last_addresses_are_steered_like_any_other(length in 24u8..=32, last in 248u8..=255, mut steering in steering()) {
        let destination = Ipv4Addr::new(255, 255, 255, last);
        steering.tunnelled = vec![IpNet::new(destination.into(), length).unwrap()].into();
        steering.direct = Ranges::default();
        let mut pod = Observed::default();
        converge(&steering, &mut pod);
        prop_assert!(enters_tunnel(&pod, destination));
    }

    #[test]
    fn a_link_of_the_pods_own_is_neither_taken_nor_removed(steering in steering()) {
        prop_assume!(!steering.tunnelled.is_empty());
        let mut pod = Observed::default();
        model::add_link(&mut pod, &steering.lane.link(), Some(crate::Backend::Kernel));
        pod.links.get_mut(&steering.lane.link()).unwrap().ours = false;
        prop_assert!(steer(&steering, &tunnel(), &pod).is_err());
        prop_assert_eq!([remove(&tunnel(), &pod), close(&tunnel(), &pod)], [vec![], vec![]]);
    }

    #[test]
    fn the_block_goes_in_first_and_comes_out_last(steering in steering()) {
        let mut pod = Observed::default();
        prop_assert!(matches!(plan(&steering, &pod)[0], Step::SetTable(_)));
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
