use std::net::{IpAddr, Ipv4Addr, SocketAddrV4};

use proptest::prelude::*;

use super::*;
use crate::pod::LINK;
use crate::{PrivateKey, model};

fn tunnel() -> TunnelName {
    TunnelName { on_host: "wgtest".to_owned(), link: LINK.to_owned() }
}

/// Drawn from a small space, so that ranges often nest and coincide.
fn ranges() -> impl Strategy<Value = Vec<IpNet>> {
    let range = (any::<u8>(), 0u8..=8)
        .prop_map(|(top, length)| IpNet::new(Ipv4Addr::new(top, 0, 0, 0).into(), length).unwrap().trunc());
    prop::collection::vec(range, 0..6)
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
            tunnelled,
            direct,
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

fn enters_tunnel(pod: &Observed, destination: Ipv4Addr) -> bool {
    let chosen = our_routes(pod)
        .filter(|route| route.destination.contains(&destination))
        .max_by_key(|route| route.destination.prefix_len());
    pod.rules.contains(&RULE) && chosen.is_some_and(|route| route.link.is_some())
}

fn has_block(pod: &Observed, steering: &Steering) -> bool {
    let table = rules::table(&IpNet::aggregate(&steering.tunnelled), &IpNet::aggregate(&steering.direct));
    pod.set_table(table).is_none()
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
    fn routes_agree_with_the_lists(old in steering(), new in steering(), top: u8) {
        let mut pod = Observed::default();
        converge(&old, &mut pod);
        converge(&new, &mut pod);
        let destination = Ipv4Addr::new(top, 1, 2, 3);
        prop_assert_eq!(enters_tunnel(&pod, destination), is_for_gateway(&new, destination));
    }

    /// P3: whichever step is the last to succeed.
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

    /// G2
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
        steering.tunnelled = vec![IpNet::new(destination.into(), length).unwrap()];
        steering.direct.clear();
        let mut pod = Observed::default();
        converge(&steering, &mut pod);
        prop_assert!(enters_tunnel(&pod, destination));
    }

    #[test]
    fn a_link_of_the_pods_own_is_neither_taken_nor_removed(steering in steering()) {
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
