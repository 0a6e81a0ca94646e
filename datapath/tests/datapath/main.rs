//! The data path on a real kernel. `WIREGUARD_BACKEND` (`kernel` or `userspace`) picks the back end.
//! Each test needs root, and works in namespaces of its own.
#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod rig;

use std::io::ErrorKind;
use std::net::{Ipv4Addr, UdpSocket};

use egress_datapath::gateway::Intent;
use rig::*;

#[test]
fn each_pod_leaves_from_its_own_gateways_address() {
    run(async |rig| {
        let (a, b) = (rig.steered_pod(PORT_A).await, rig.steered_pod(PORT_B).await);
        assert_eq!(a.seen_from(OUTSIDE).await.unwrap(), SECONDARY_A);
        assert_eq!(b.seen_from(OUTSIDE).await.unwrap(), SECONDARY_B);
        assert_eq!(a.sandbox.backend().await.unwrap(), backend());

        let again = rig.converge_gateway().await;
        assert_eq!((again.steps, again.backend), (0, Some(backend())));
        // Which also shows that the gateway answered from its frontend, or the pod would have roamed.
        assert_eq!(a.sandbox.converge(&a.steering).await.unwrap(), 0);
        assert_eq!(rig.leaked_packets().await, 0);
    });
}

#[test]
fn only_tunnelled_destinations_use_the_gateway() {
    run(async |rig| {
        let mut pod = rig.steered_pod(PORT_A).await;
        let own = pod.steering.address;
        let other = format!("{OTHER_OUTSIDE}/32").parse().unwrap();
        pod.steering.direct.push(other);
        pod.converge().await;
        assert_eq!(pod.seen_from(OTHER_OUTSIDE).await.unwrap(), own);
        assert_eq!(pod.seen_from(OUTSIDE).await.unwrap(), SECONDARY_A);
        assert_eq!(rig.leaked_packets().await, 0);

        pod.steering.direct.pop();
        pod.steering.tunnelled = vec![other];
        pod.converge().await;
        assert_eq!(pod.seen_from(OTHER_OUTSIDE).await.unwrap(), SECONDARY_A);
        assert_eq!(pod.seen_from(OUTSIDE).await.unwrap(), own);
    });
}

#[test]
fn replies_to_inbound_connections_go_back_the_way_they_came() {
    run(async |rig| {
        let pod = rig.steered_pod(PORT_A).await;
        serve(&pod.netns).await;
        assert_eq!(seen_from(&rig.network, pod.steering.address.into()).await.unwrap(), OUTSIDE);
        assert_eq!(pod.seen_from(OUTSIDE).await.unwrap(), SECONDARY_A);
    });
}

#[test]
fn neither_a_lost_link_nor_lost_rules_leak_and_both_are_repaired() {
    run(async |rig| {
        let pod = rig.steered_pod(PORT_A).await;
        sh(&pod.netns, "nft flush ruleset").await;
        assert_eq!(pod.seen_from(OUTSIDE).await.unwrap(), SECONDARY_A);
        assert!(!pod.sandbox.is_converged(&pod.steering).await.unwrap());
        pod.converge().await;

        sh(&pod.netns, "ip link delete wg0").await;
        assert!(!pod.reaches(OUTSIDE).await);
        pod.converge().await;
        assert_eq!(pod.seen_from(OUTSIDE).await.unwrap(), SECONDARY_A);
        assert_eq!(rig.leaked_packets().await, 0);
    });
}

#[test]
fn without_a_gateway_traffic_is_dropped_until_it_returns() {
    run(async |rig| {
        let mut pod = rig.steered_pod(PORT_A).await;
        let gateway = pod.steering.gateway.take();
        pod.converge().await;
        assert!(!pod.reaches(OUTSIDE).await);
        pod.steering.gateway = gateway;
        pod.converge().await;
        assert_eq!(pod.seen_from(OUTSIDE).await.unwrap(), SECONDARY_A);
        assert_eq!(rig.leaked_packets().await, 0);
    });
}

#[test]
fn ipv6_for_the_gateway_is_refused_and_other_ipv6_works() {
    run(async |rig| {
        let mut pod = rig.steered_pod(PORT_A).await;
        let refused = seen_from(&pod.netns, OUTSIDE_V6.into()).await.unwrap_err();
        assert_eq!(refused.kind(), ErrorKind::ConnectionRefused);
        pod.steering.direct.push(format!("{OUTSIDE_V6}/128").parse().unwrap());
        pod.converge().await;
        assert!(seen_from(&pod.netns, OUTSIDE_V6.into()).await.unwrap().is_ipv6());
    });
}

#[test]
fn the_handshake_is_retried_until_the_gateway_has_the_key() {
    run(async |rig| {
        let pod = rig.pod(PORT_A).await;
        rig.converge_gateway().await;
        pod.sandbox.converge(&pod.steering).await.unwrap();
        let admit_late = async {
            while rig.counter("handshakes").await < 2 {}
            assert!(!pod.sandbox.has_shaken_hands().await.unwrap());
            rig.admit(&pod).await;
        };
        let gateway = pod.steering.gateway.unwrap();
        tokio::join!(pod.sandbox.shake_hands(&gateway), admit_late).0.unwrap();
        assert_eq!(pod.seen_from(OUTSIDE).await.unwrap(), SECONDARY_A);
    });
}

#[test]
fn bulk_data_passes_over_a_narrow_underlay_while_other_pods_come() {
    run(async |rig| {
        sh(&rig.network, "ip link set to-worker mtu 1400; ip link set to-gateway mtu 1400").await;
        let pod = rig.steered_pod(PORT_A).await;
        let mut stream = pod.open_echo().await;
        echo(&mut stream, 1 << 20).await;
        rig.steered_pod(PORT_A).await;
        rig.intent.borrow_mut().tunnels.remove(&PORT_B);
        rig.converge_gateway().await;
        echo(&mut stream, 1 << 20).await;
    });
}

#[test]
fn the_hosts_own_masquerade_and_addresses_change_nothing() {
    run(async |rig| {
        let masquerade = "add table ip other; add chain ip other out { type nat hook postrouting priority 50; }; add rule ip other out masquerade";
        sh(&rig.gateway.host, &format!("nft '{masquerade}'; ip address add {SECONDARY_A}/24 dev uplink"))
            .await;
        let pod = rig.steered_pod(PORT_A).await;
        assert_eq!(pod.seen_from(OUTSIDE).await.unwrap(), SECONDARY_A);
    });
}

#[test]
fn the_tunnel_reaches_neither_other_pods_nor_the_node_nor_link_local_hosts() {
    run(async |rig| {
        let (mut pod, other) = (rig.steered_pod(PORT_A).await, rig.steered_pod(PORT_B).await);
        serve(&other.netns).await;
        serve(&rig.gateway.host).await;
        let targets = [other.steering.address, PRIMARY, LINK_LOCAL];
        let everything = std::mem::take(&mut pod.steering.tunnelled);
        pod.converge().await;
        for target in targets {
            assert!(pod.seen_from(target).await.is_ok(), "{target} does not answer even without the tunnel");
        }
        (pod.steering.tunnelled, pod.steering.direct) = (everything, Vec::new());
        pod.converge().await;
        for target in targets {
            assert!(!pod.reaches(target).await, "{target} was reached");
        }
    });
}

#[test]
fn a_new_secondary_address_takes_over_and_the_old_one_is_never_used_again() {
    run(async |rig| {
        let pod = rig.steered_pod(PORT_A).await;
        let flow = pod.netns.run(|| Ok(UdpSocket::bind("0.0.0.0:0")?)).await.unwrap();
        flow.send_to(b"before", (OUTSIDE, 9)).unwrap();
        pod.seen_from(OUTSIDE).await.unwrap();

        let new = Ipv4Addr::new(10, 0, 2, 30);
        rig.intent.borrow_mut().tunnels.get_mut(&PORT_A).unwrap().secondary = new;
        rig.converge_gateway().await;
        let before = rig.counter("from-a").await;
        flow.send_to(b"after", (OUTSIDE, 9)).unwrap();
        assert_eq!(pod.seen_from(OUTSIDE).await.unwrap(), new);
        assert_eq!(rig.counter("from-a").await, before);
    });
}

#[test]
fn a_port_in_use_fails_only_its_own_gateway() {
    run(async |rig| {
        let squatter = rig.gateway.host.run(|| Ok(UdpSocket::bind(("0.0.0.0", PORT_A))?)).await.unwrap();
        let pod = rig.steered_pod(PORT_B).await;
        assert_eq!(pod.seen_from(OUTSIDE).await.unwrap(), SECONDARY_B);
        assert_eq!(Vec::from_iter(rig.converge_gateway().await.failed.into_keys()), [PORT_A]);

        drop(squatter);
        let pod = rig.steered_pod(PORT_A).await;
        assert_eq!(pod.seen_from(OUTSIDE).await.unwrap(), SECONDARY_A);
    });
}

#[test]
fn thousands_of_ranges_fit() {
    run(async |rig| {
        let mut pod = rig.steered_pod(PORT_A).await;
        let apart = (0..4096u32)
            .map(|index| ipnet::IpNet::from(std::net::IpAddr::V4((0x6440_0000 + index * 2).into())));
        pod.steering.direct.extend(apart);
        pod.converge().await;
        assert!(pod.sandbox.is_converged(&pod.steering).await.unwrap());
        assert_eq!(pod.seen_from(OUTSIDE).await.unwrap(), SECONDARY_A);
    });
}

#[test]
fn removal_leaves_the_pod_and_both_nodes_as_they_were() {
    run(async |rig| {
        let pod = rig.pod(PORT_A).await;
        let describe = async || {
            let script = "ip -o link | cut -d: -f2; ip -4 -o address; ip -4 route show table all; ip rule; nft list ruleset; ls /run/netns; ss -Hlun";
            [sh(&pod.netns, script).await, sh(&rig.worker, script).await, sh(&rig.gateway.host, script).await]
        };
        let before = describe().await;
        rig.admit(&pod).await;
        pod.converge().await;
        assert_ne!(describe().await, before);

        pod.sandbox.remove().await.unwrap();
        rig.gateway.converge(&Intent::default()).await.unwrap();
        assert_eq!(describe().await, before);
    });
}
