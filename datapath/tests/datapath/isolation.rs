//! What a gateway drops, and counts.

use std::net::{Ipv4Addr, SocketAddrV4, UdpSocket};
use std::os::fd::AsRawFd;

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
fn stray_segments_are_dropped_and_counted_for_their_own_gateway() {
    run(async |rig| {
        let pod = rig.steered_pod(PORT_A).await;
        let dropped = async || {
            let counts = rig.gateway.counts().await.unwrap();
            [
                counts.tunnels["wg-6000"].untranslated,
                counts.tunnels["wg-6001"].untranslated,
                counts.untranslated_on_host,
            ]
        };
        assert_eq!(dropped().await, [0; 3]);
        send_stray(&pod, FIN_ACK).await;
        send_stray(&pod, RST).await;
        eventually("both are counted", async || dropped().await == [2, 0, 0]).await;

        rig.intent.borrow_mut().forbidden.push(OTHER_OUTSIDE.into());
        assert_eq!(rig.converge_gateway().await.steps, 1);
        assert_eq!(dropped().await, [2, 0, 0], "a new table lost the count");
        assert_eq!(rig.leaked_packets().await, 0);
    });
}

#[test]
fn flows_without_a_source_port_are_dropped_and_counted() {
    run(async |rig| {
        let pods = [rig.steered_pod(PORT_A).await, rig.steered_pod(PORT_A).await];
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
            rig.gateway.counts().await.unwrap().no_source_port > 0 && usage().await.ports_used > 0.8
        })
        .await;
        assert_eq!(usage().await.busiest, Some(SocketAddrV4::new(OUTSIDE, 9)));
        assert_eq!(pods[1].seen_from(OUTSIDE).await.unwrap(), SECONDARY_A);
        assert_eq!(rig.leaked_packets().await, 0);
    });
}

#[test]
fn the_tunnel_reaches_neither_the_cluster_nor_the_node_nor_the_platform() {
    run(async |rig| {
        let ranges = ["10.0.1.0/24", "10.0.1.4/32", "10.244.128.0/17", "10.244.200.7/24"];
        rig.intent.borrow_mut().forbidden = ranges.iter().map(|range| range.parse().unwrap()).collect();
        let (mut pod, other) = (rig.steered_pod(PORT_A).await, rig.steered_pod(PORT_B).await);
        pod.plan().direct = Default::default();
        pod.converge().await;

        // Azure's platform address is only looked up: the same set decides for all below.
        sh(&rig.inner(), "nft get element inet static-egress forbidden '{ 168.63.129.16 }'").await;
        let elsewhere = Ipv4Addr::new(10, 244, 130, 9);
        let targets =
            [other.spec.address, elsewhere, WORKER, PRIMARY, FRONTEND, SECONDARY_A, SECONDARY_B, LINK_LOCAL];
        for target in targets {
            pod.send_to(target).await;
        }
        let dropped = async || {
            let counts = rig.gateway.counts().await.unwrap();
            let (own, other) = (counts.tunnels["wg-6000"], counts.tunnels["wg-6001"]);
            [
                own.forbidden,
                other.forbidden,
                own.untranslated + counts.untranslated_on_host + counts.no_source_port,
            ]
        };
        eventually("each is dropped", async || dropped().await == [targets.len() as u64, 0, 0]).await;
        assert_eq!(rig.counter("from-a").await, 0);
        assert_eq!(pod.seen_from(OUTSIDE).await.unwrap(), SECONDARY_A);
        assert_eq!(rig.leaked_packets().await, 0);
    });
}
