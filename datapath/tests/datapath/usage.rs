//! What a gateway node counts for each of its gateways.

use std::net::{Ipv4Addr, SocketAddrV4};

use egress_datapath::gateway::{Count, TunnelCounts};

use crate::rig::*;

const HEADERS: u64 = 28;

#[test]
fn each_gateways_traffic_is_counted_exactly_and_its_counts_go_when_it_does() {
    run(async |rig| {
        let (pod, _idle) = (rig.steered_pod(PORT_A).await, rig.steered_pod(PORT_B).await);
        let (client, server) =
            (udp(&pod.netns, Ipv4Addr::UNSPECIFIED).await, udp(&rig.network, OUTSIDE).await);
        for _ in 0..3 {
            client.send_to(&[0; 100], server.local_addr().unwrap()).await.unwrap();
            let (_, caller) = server.recv_from(&mut [0; 100]).await.unwrap();
            server.send_to(&[0; 1000], caller).await.unwrap();
            client.recv(&mut [0; 1000]).await.unwrap();
        }
        let expected = TunnelCounts {
            outbound: Count { packets: 3, bytes: 3 * (100 + HEADERS) },
            inbound: Count { packets: 3, bytes: 3 * (1000 + HEADERS) },
            new_connections: 1,
            ..TunnelCounts::default()
        };
        let counts = async || Vec::from_iter(rig.gateway.counts().await.unwrap().tunnels.into_values());
        assert_eq!(counts().await, [expected, TunnelCounts::default()]);

        rig.intent.borrow_mut().forbidden.push(OTHER_OUTSIDE.into());
        assert_eq!(rig.converge_gateway().await.steps, 1);
        assert_eq!(counts().await, [expected, TunnelCounts::default()], "a new table lost the counts");

        let tunnel = rig.intent.borrow_mut().tunnels.remove(&PORT_A).unwrap();
        rig.converge_gateway().await;
        assert_eq!(counts().await, [TunnelCounts::default()]);
        rig.intent.borrow_mut().tunnels.insert(PORT_A, tunnel);
        rig.converge_gateway().await;
        assert_eq!(counts().await, [TunnelCounts::default(); 2]);
    });
}

#[test]
fn ports_are_counted_for_each_destination_and_closed_connections_still_hold_theirs() {
    run(async |rig| {
        let pod = rig.steered_pod(PORT_A).await;
        let _open = [pod.open_echo().await, pod.open_echo().await];
        for host in [OUTSIDE, OUTSIDE, OUTSIDE, OTHER_OUTSIDE, OTHER_OUTSIDE] {
            pod.seen_from(host).await.unwrap();
        }
        let scan = async || rig.gateway.scan().await.unwrap();
        eventually("five have closed", async || scan().await.addresses[&SECONDARY_A].open == 2).await;

        let scan = scan().await;
        let usage = scan.addresses[&SECONDARY_A];
        assert_eq!((usage.busiest, usage.ports_used), (Some(SocketAddrV4::new(OUTSIDE, 80)), 3.0 / 64512.0));
        assert_eq!((scan.addresses.len(), scan.tracked), (1, 7));
        assert!(scan.limit > scan.tracked);
    });
}
