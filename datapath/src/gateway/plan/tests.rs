use proptest::prelude::*;

use super::*;
use crate::{PrivateKey, PublicKey, model};

const PRIMARY: Ipv4Addr = Ipv4Addr::new(10, 0, 0, 4);

#[derive(Clone, Debug, PartialEq)]
struct World {
    host: Observed,
    inner: Observed,
}

impl World {
    fn new() -> Self {
        let mut host = Observed::default();
        model::add_link(&mut host, "enP1s0f0np0", None);
        host.addresses.insert(Address::single("enP1s0f0np0", PRIMARY));
        Self { host, inner: Observed::default() }
    }

    fn plan(&self, intent: &Intent) -> Vec<Planned> {
        serve(intent, self.host.clone(), self.inner.clone()).unwrap()
    }

    fn apply(&mut self, planned: &Planned) {
        if let Step::CreateVeth { on_host, .. } = planned.step {
            model::add_link(&mut self.host, on_host, None);
        }
        let side = if planned.side == Side::Host { &mut self.host } else { &mut self.inner };
        model::apply(side, &planned.step);
    }

    fn converge(&mut self, intent: &Intent) {
        self.plan(intent).iter().for_each(|planned| self.apply(planned));
    }

    /// The address that each pod's packets would leave from right now.
    fn exits(&self) -> Vec<(PublicKey, Ipv4Addr)> {
        let mappings = self.inner.table.iter().flat_map(|table| &table.mappings);
        mappings
            .filter_map(|(link, address)| Some((self.inner.devices.get(link)?, address.parse().ok()?)))
            .flat_map(|(device, address)| device.peers.keys().map(move |key| (*key, address)))
            .collect()
    }
}

fn exits(intent: &Intent) -> Vec<(PublicKey, Ipv4Addr)> {
    let tunnels = intent.tunnels.values();
    tunnels.flat_map(|tunnel| tunnel.pods.keys().map(|key| (*key, tunnel.secondary))).collect()
}

/// Up to three gateways, whose ports, addresses and pods change hands between any two draws.
fn intent() -> impl Strategy<Value = Intent> {
    let shuffled = |count: u8| Just((0..count).collect::<Vec<_>>()).prop_shuffle();
    (1usize..=3, shuffled(3), shuffled(4), shuffled(6), shuffled(6), 0u8..2).prop_map(
        |(count, ports, secondaries, keys, pods, frontend)| {
            let tunnel = |index: usize| Tunnel {
                key: PrivateKey(wireguard_control::Key([index as u8 * 8 + 8; 32])),
                primary: PRIMARY,
                frontend: Ipv4Addr::new(10, 0, 1, frontend),
                secondary: Ipv4Addr::new(10, 0, 2, secondaries[index]),
                pods: (index * 2..index * 2 + 2)
                    .map(|pod| (PublicKey([keys[pod]; 32]), Ipv4Addr::new(10, 244, 0, pods[pod])))
                    .collect(),
            };
            let tunnels = (0..count).map(|index| (6000 + u16::from(ports[index]), tunnel(index)));
            Intent { tunnels: tunnels.collect(), incomplete: false }
        },
    )
}

proptest! {
    #![proptest_config(model::config())]

    #[test]
    fn the_result_does_not_depend_on_what_was_there(old in intent(), new in intent(), done in 0usize..50) {
        let mut world = World::new();
        world.plan(&old).iter().take(done).for_each(|planned| world.apply(planned));
        world.converge(&new);
        prop_assert_eq!(world.plan(&new), vec![]);

        let mut fresh = World::new();
        fresh.converge(&new);
        prop_assert_eq!(world, fresh);
    }

    #[test]
    fn no_pod_ever_leaves_from_an_address_that_was_never_its_own(old in intent(), new in intent()) {
        let mut world = World::new();
        world.converge(&old);
        let allowed = [exits(&old), exits(&new)].concat();
        for planned in world.plan(&new) {
            world.apply(&planned);
            prop_assert!(world.exits().iter().all(|exit| allowed.contains(exit)), "after {planned:?}");
        }
    }

    #[test]
    fn an_incomplete_intent_prunes_nothing(all in intent()) {
        let mut world = World::new();
        world.converge(&all);
        let first = all.tunnels.into_iter().take(1).collect();
        prop_assert_eq!(world.plan(&Intent { tunnels: first, incomplete: true }), vec![]);
    }

    #[test]
    fn clearing_restores_the_host(intent in intent()) {
        let mut world = World::new();
        world.converge(&intent);
        clear_host(&world.host).iter().for_each(|step| model::apply(&mut world.host, step));
        prop_assert_eq!(world.host, World::new().host);
    }
}
