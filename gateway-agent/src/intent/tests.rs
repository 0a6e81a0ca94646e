use serde_json::json;

use super::*;

fn name(name: &str) -> Key {
    Key::new("team", name)
}

/// Gateways `a` and `b`, on ports 6000 and 6001.
fn two_gateways() -> (Objects<Gateway>, Objects<Addresses>) {
    let (mut gateways, mut addresses) = (Objects::default(), Objects::default());
    for (index, uid) in [(0, "a"), (1, "b")] {
        let endpoint = SocketAddrV4::new(Ipv4Addr::new(10, 0, 0, 9), 6000 + u16::from(index));
        gateways.valid.insert(name(uid), Gateway { uid: uid.to_owned(), endpoint });
        let secondary = Ipv4Addr::new(10, 0, 0, 20 + index);
        addresses.valid.insert(name(uid), Addresses { primary: Ipv4Addr::new(10, 0, 0, 4), secondary });
    }
    (gateways, addresses)
}

fn pod(gateway: &str, address: &str, key: PublicKey, second: i64) -> Option<Pod> {
    read_pod(
        serde_json::from_value(json!({
            "metadata": {"namespace": "team", "name": "p", "creationTimestamp": Timestamp::from_second(second).unwrap().to_string()},
            "spec": {"staticGatewayConfiguration": gateway, "podIpAddress": address, "podPublicKey": key},
        }))
        .unwrap(),
    )
}

fn new_key() -> PublicKey {
    PrivateKey::generate().public_key()
}

#[test]
fn a_node_finds_itself_by_name_in_any_case_or_by_address() {
    let node: Node = serde_json::from_value(json!({
        "metadata": {"name": "vmss00000a"},
        "status": {"addresses": [{"type": "InternalIP", "address": "10.0.0.4"}]},
    }))
    .unwrap();
    let secondary = |name: &str, primary: &str| {
        let profile = json!({"nodeName": name, "primaryIP": primary, "secondaryIP": "10.0.0.20"});
        let vms = json!({"metadata": {}, "spec": {}, "status": {"gatewayVMProfiles": [profile]}});
        read_addresses(serde_json::from_value(vms).unwrap(), &node).map(|found| found.secondary.to_string())
    };
    assert_eq!(secondary("vmss00000A", "10.0.0.5").as_deref(), Some("10.0.0.20"));
    assert_eq!(secondary("some-nic", "10.0.0.4").as_deref(), Some("10.0.0.20"));
    assert_eq!(secondary("other", "10.0.0.5"), None);
}

#[test]
fn a_gateway_that_cannot_be_read_is_unknown_and_the_other_is_served() {
    let (mut gateways, addresses) = two_gateways();
    let without_key = assign(&gateways, &addresses, |uid| (uid == "a").then(PrivateKey::generate));
    gateways.valid.remove(&name("b"));
    let deleted = assign(&gateways, &addresses, |_| Some(PrivateKey::generate()));
    gateways.malformed.insert(name("b"), "bad".to_owned());
    let malformed = assign(&gateways, &addresses, |_| Some(PrivateKey::generate()));

    for (assignment, incomplete) in [(without_key, true), (malformed, true), (deleted, false)] {
        assert_eq!(assignment.intent.incomplete, incomplete);
        assert_eq!(assignment.intent.tunnels.keys().collect::<Vec<_>>(), [&6000]);
    }
}

#[test]
fn an_endpoint_must_be_one_ordinary_address() {
    for address in ["0.0.0.0/0", "10.244.0.0/24", "0.0.0.0/32", "127.0.0.1/32", "fd00::1/128", ""] {
        assert_eq!(pod("a", address, new_key(), 1), None, "{address}");
    }
    assert!(pod("a", "10.244.0.7/32", new_key(), 1).is_some());
}

#[test]
fn an_address_goes_to_its_latest_holder_and_a_key_stays_with_its_first() {
    let (gateways, addresses) = two_gateways();
    let mut assignment = assign(&gateways, &addresses, |_| Some(PrivateKey::generate()));
    let (stale, recycled, copied) = (new_key(), new_key(), new_key());
    let pods = [
        pod("b", "10.244.0.7/32", recycled, 2),
        pod("a", "10.244.0.7/32", stale, 1),
        pod("a", "10.244.0.9/32", copied, 4),
        pod("a", "10.244.0.8/32", copied, 3),
        pod("a", "10.0.0.4/32", new_key(), 5),
    ];
    admit_pods(&mut assignment, pods.iter().flatten());
    let tunnels = &assignment.intent.tunnels;
    assert_eq!(tunnels[&6000].pods, BTreeMap::from([(copied, Ipv4Addr::new(10, 244, 0, 8))]));
    assert_eq!(tunnels[&6001].pods, BTreeMap::from([(recycled, Ipv4Addr::new(10, 244, 0, 7))]));
}
