//! What a gateway drops, and counts.

use std::net::{Ipv4Addr, SocketAddrV4, UdpSocket};
use std::os::fd::AsRawFd;

use egress_datapath::gateway::Drops;
use nix::sys::socket::{
    AddressFamily, MsgFlags, SockFlag, SockProtocol, SockType, SockaddrIn, sendto, socket,
};

use crate::rig::*;

const FIN_ACK: u8 = 0x11;
const RST: u8 = 0x04;

/// A valid TCP segment that belongs to no connection.
async fn send_stray(pod: &Pod, flags: u8) {
    let mut segment = [0x9c, 0x40, 0, 80, 0, 0, 0, 1, 0, 0, 0, 1, 0x50, flags, 1, 0, 0, 0, 0, 0];
    let covered = [&pod.spec.address.octets()[..], &OUTSIDE.octets(), &[0, 6, 0, 20], &segment].concat();
    let sum: u32 = covered.chunks(2).map(|pair| u32::from(u16::from_be_bytes([pair[0], pair[1]]))).sum();
    segment[16..18].copy_from_slice(&(!((sum % 0xffff) as u16)).to_be_bytes());
    let send = pod.netns.run(move || {
        let raw = socket(AddressFamily::Inet, SockType::Raw, SockFlag::SOCK_CLOEXEC, SockProtocol::Tcp)?;
        let to = SockaddrIn::from(SocketAddrV4::new(OUTSIDE, 0));
        Ok(sendto(raw.as_raw_fd(), &segment, &to, MsgFlags::empty())?)
    });
    send.await.unwrap();
}

#[test]
fn stray_segments_and_flows_without_a_port_are_dropped_and_counted() {
    run(async |rig| {
        let pods = [rig.steered_pod(PORT_A).await, rig.steered_pod(PORT_A).await];
        let drops = async || rig.gateway.drops().await.unwrap();
        assert_eq!(drops().await, Drops::default());

        send_stray(&pods[0], FIN_ACK).await;
        send_stray(&pods[0], RST).await;
        eventually("both are counted", async || drops().await.untranslated == 2).await;
        let counts = rig.gateway.counts().await.unwrap().tunnels;
        assert_eq!((counts["wg-6000"].untranslated, counts["wg-6001"].untranslated), (2, 0));

        // NAT keeps ports below 512 below 512, so two pods want twice as many as there are.
        let _server = rig.network.run(|| Ok(UdpSocket::bind((OUTSIDE, 9))?)).await.unwrap();
        let from_every_low_port = || {
            (1..512).try_for_each(|port| {
                UdpSocket::bind(("0.0.0.0", port))?.send_to(b"x", (OUTSIDE, 9)).map(drop)
            })?;
            Ok(())
        };
        let usage = async || {
            rig.gateway.scan().await.unwrap().addresses.get(&SECONDARY_A).copied().unwrap_or_default()
        };
        // NAT gives up after a few tries, so the first drop can come while many ports are free.
        eventually("ports run out", async || {
            for pod in &pods {
                pod.netns.run(from_every_low_port).await.unwrap();
            }
            drops().await.no_source_port > 0 && usage().await.ports_used > 0.8
        })
        .await;
        assert_eq!(usage().await.busiest, Some(SocketAddrV4::new(OUTSIDE, 9)));
        assert!(rig.gateway.counts().await.unwrap().no_source_port > 0);
        assert_eq!(pods[1].seen_from(OUTSIDE).await.unwrap(), SECONDARY_A);

        rig.intent.borrow_mut().forbidden.push(OTHER_OUTSIDE.into());
        assert_eq!(rig.converge_gateway().await.steps, 1);
        assert_eq!(drops().await.untranslated, 2, "a new table lost the count");
        assert_eq!(rig.leaked_packets().await, 0);
    });
}

#[test]
fn the_tunnel_reaches_neither_the_cluster_nor_the_node_nor_the_platform() {
    run(async |rig| {
        let ranges = ["10.0.1.0/24", "10.0.1.4/32", "10.244.128.0/17", "10.244.200.7/24"];
        rig.intent.borrow_mut().forbidden = ranges.iter().map(|range| range.parse().unwrap()).collect();
        let (mut pod, other) = (rig.steered_pod(PORT_A).await, rig.steered_pod(PORT_B).await);
        pod.spec.direct = Default::default();
        pod.converge().await;

        // Azure's platform address is only looked up: the same set decides for all below.
        sh(&rig.inner(), "nft get element inet static-egress forbidden '{ 168.63.129.16 }'").await;
        let elsewhere = Ipv4Addr::new(10, 244, 130, 9);
        let targets =
            [other.spec.address, elsewhere, WORKER, PRIMARY, FRONTEND, SECONDARY_A, SECONDARY_B, LINK_LOCAL];
        for target in targets {
            pod.send_to(target).await;
        }
        let all = Drops { forbidden: targets.len() as u64, ..Drops::default() };
        eventually("each is dropped", async || rig.gateway.drops().await.unwrap() == all).await;
        let counts = rig.gateway.counts().await.unwrap().tunnels;
        assert_eq!((counts["wg-6000"].forbidden, counts["wg-6001"].forbidden), (all.forbidden, 0));
        assert_eq!(rig.counter("from-a").await, 0);
        assert_eq!(pod.seen_from(OUTSIDE).await.unwrap(), SECONDARY_A);
        assert_eq!(rig.leaked_packets().await, 0);
    });
}
