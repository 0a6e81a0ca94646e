//! What steps do to a namespace, for the planners' property tests.

use proptest::test_runner::{Config, RngSeed};

use crate::Backend;
use crate::state::{Device, Link, Observed, Step};

pub fn config() -> Config {
    Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

pub fn add_link(world: &mut Observed, name: &str, backend: Option<Backend>) {
    let link = Link { up: false, mtu: 1500, backend };
    assert!(world.links.insert(name.to_owned(), link).is_none(), "{name} exists");
}

/// Panics where the kernel would refuse.
pub fn apply(world: &mut Observed, step: &Step) {
    match step.clone() {
        Step::CreateTunnel(tunnel) => {
            add_link(world, &tunnel.link, Some(Backend::Kernel));
            world.devices.insert(tunnel.link, Device::default());
        }
        Step::DeleteTunnel(tunnel) => world.forget_link(&tunnel.link),
        Step::SetIdentity { tunnel, key, port } => {
            let device = world.devices.get_mut(&tunnel.link).unwrap();
            device.public_key = Some(key.public_key());
            device.port = port;
        }
        Step::AddPeers(tunnel, peers) => world.devices.get_mut(&tunnel.link).unwrap().peers.extend(peers),
        Step::RemovePeers(tunnel, keys) => {
            world.devices.get_mut(&tunnel.link).unwrap().peers.retain(|key, _| !keys.contains(key));
        }
        Step::CreateVeth { link, .. } => add_link(world, link, None),
        Step::DeleteLink(link) => world.forget_link(&link),
        Step::BringUp { link, mtu } => {
            let link = world.links.get_mut(&link).unwrap();
            (link.up, link.mtu) = (true, mtu);
        }
        Step::AddAddress(address) => {
            assert!(world.links.contains_key(&address.link));
            world.addresses.insert(address);
        }
        Step::RemoveAddress(address) => assert!(world.addresses.remove(&address)),
        Step::SetRoute(route) => {
            assert!(route.link.as_ref().is_none_or(|link| world.links[link].up));
            world.routes.retain(|old| (old.table, old.destination) != (route.table, route.destination));
            world.routes.insert(route);
        }
        Step::RemoveRoute(route) => assert!(world.routes.remove(&route)),
        Step::AddRule(rule) => assert!(world.rules.insert(rule)),
        Step::RemoveRule(rule) => assert!(world.rules.remove(&rule)),
        Step::SetSysctl(sysctl, value) => drop(world.sysctls.insert(sysctl, value.to_owned())),
        Step::SetTable(table) => world.table = Some(table.listing()),
        Step::DeleteTable => world.table = None,
    }
}
