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
        gateways.valid.insert(
            name(uid),
            Gateway { uid: uid.to_owned(), endpoint, public_key: None, draining: false, drained: false },
        );
        let secondary = Ipv4Addr::new(10, 0, 0, 20 + index);
        addresses.valid.insert(name(uid), Addresses { primary: Ipv4Addr::new(10, 0, 0, 4), secondary });
    }
    (gateways, addresses)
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
fn a_node_follows_only_its_own_drain_and_keeps_the_tunnel() {
    let node: Node = serde_json::from_value(json!({"metadata": {"name": "own"}})).unwrap();
    for (cordoned, reason, expected) in
        [("own", "Draining", (1, 0)), ("own", DRAINED, (0, 1)), ("other", DRAINED, (0, 0))]
    {
        let entry =
            json!({"name": cordoned, "reason": reason, "drain": {"startedAt": "2026-01-01T00:00:00Z"}});
        let status = json!({"gatewayServerProfile": {"ip": "10.0.0.9", "port": 6000}, "nodes": [entry]});
        let gateway = json!({"metadata": {"uid": "a"}, "spec": {}, "status": status});
        let (mut gateways, addresses) = two_gateways();
        gateways
            .valid
            .insert(name("a"), read_gateway(serde_json::from_value(gateway).unwrap(), &node).unwrap());

        let Assignment { drains, intent, .. } =
            assign(&gateways, &addresses, |_| Some(PrivateKey::generate()));
        assert_eq!((drains.running.len(), drains.finished.len()), expected);
        assert_eq!(intent.tunnels.len(), 2);
    }
}

#[test]
fn a_new_key_is_taken_only_once_the_status_shows_it() {
    let ((mut gateways, addresses), new) = (two_gateways(), PrivateKey::generate());
    for (told, served) in [(PrivateKey::generate(), false), (new.clone(), true)] {
        gateways.valid.get_mut(&name("a")).unwrap().public_key = Some(told.public_key());
        let intent = assign(&gateways, &addresses, |_| Some(new.clone())).intent;
        assert_eq!((intent.tunnels.contains_key(&6000), intent.incomplete), (served, !served));
    }
}
