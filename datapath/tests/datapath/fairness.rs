//! No pod can starve another. The tests drive the tracker themselves, since no real table may be filled.

use std::io::ErrorKind;
use std::net::{Ipv4Addr, TcpStream, UdpSocket};

use egress_datapath::gateway::Tracker;
use egress_model::sharing::Refusal;

use crate::rig::*;

/// NAT keeps a source port from 600 to 1023 in that range.
const NARROW_RANGE: usize = 424;

async fn fair_node(rig: &Rig) -> ([Pod; 2], Tracker) {
    rig.intent.borrow_mut().controls.is_fair = true;
    let pods = [rig.steered_pod(PORT_A).await, rig.steered_pod(PORT_A).await];
    (pods, Tracker::open(&rig.inner(), true).await.unwrap())
}

/// Opens connections until one is refused. The tracker looks after each.
async fn flood(pod: &Pod, host: Ipv4Addr, mut tracker: Tracker) -> (Vec<TcpStream>, Tracker) {
    let flood = move || {
        let mut streams = Vec::new();
        loop {
            match TcpStream::connect_timeout(&(host, 80).into(), PATIENCE) {
                Err(error) if error.kind() == ErrorKind::ConnectionRefused => return Ok((streams, tracker)),
                stream => streams.push(stream?),
            }
            anyhow::ensure!(streams.len() < NARROW_RANGE, "nothing was refused");
            tracker.read(drop)?;
            tracker.enforce()?;
        }
    };
    pod.netns.run(flood).await.unwrap()
}

async fn limited(rig: &Rig, limit: Refusal) -> u64 {
    let place = Refusal::LIMITS.iter().position(|other| *other == limit).unwrap();
    rig.gateway.counts().await.unwrap().tunnels["wg-6000"].limited[place]
}

#[test]
fn a_pod_that_takes_a_destinations_ports_is_refused_and_its_neighbour_connects() {
    run(async |rig| {
        let ([heavy, light], tracker) = fair_node(rig).await;
        for pod in [&heavy, &light] {
            sysctl(&pod.netns, "ipv4/ip_unprivileged_port_start", "0").await;
            sysctl(&pod.netns, "ipv4/ip_local_port_range", "600 1023").await;
        }
        let (streams, _) = flood(&heavy, OUTSIDE, tracker).await;
        assert_eq!(
            (streams.len() * 100 / NARROW_RANGE, limited(rig, Refusal::SourcePortsShort).await),
            (89, 1)
        );
        for _ in 0..5 {
            assert_eq!(light.seen_from(OUTSIDE).await.unwrap(), SECONDARY_A);
        }
        assert_eq!(heavy.seen_from(OTHER_OUTSIDE).await.unwrap(), SECONDARY_A);
        assert_eq!(rig.leaked_packets().await, 0);
    });
}

#[test]
fn beside_a_flood_a_neighbour_gets_ports_from_a_band_with_room_and_the_flood_keeps_its_own() {
    run(async |rig| {
        let ([heavy, light], mut tracker) = fair_node(rig).await;
        let server = rig.network.run(|| Ok(UdpSocket::bind((OUTSIDE, 5000))?)).await.unwrap();
        server.set_read_timeout(Some(PATIENCE)).unwrap();
        let mut seen = async |pod: &Pod, ports: Vec<u16>| {
            let server = server.try_clone().unwrap();
            let send = move |port| {
                UdpSocket::bind(("0.0.0.0", port))?.send_to(b"?", (OUTSIDE, 5000))?;
                Ok(server.recv_from(&mut [0])?.1.port())
            };
            let seen: Vec<_> = pod.netns.run(move || ports.into_iter().map(send).collect()).await.unwrap();
            tracker.read(drop).and_then(|()| tracker.enforce()).unwrap();
            seen
        };
        assert_eq!(seen(&light, vec![50_000]).await, [50_000]);
        for first in (33_000..46_000).step_by(500) {
            let ports = Vec::from_iter(first..first + 500);
            assert_eq!(seen(&heavy, ports.clone()).await, ports);
        }
        let taken = seen(&light, (40_000..40_050).collect()).await;
        assert!(taken.iter().all(|port| (1024..32_768).contains(port)), "{taken:?}");
        assert_eq!(seen(&light, vec![700]).await, [700]);

        for first in (2000..24_000).step_by(500) {
            // For one that is taken, NAT would search among the flood's own runs, and may give up.
            let ports = Vec::from_iter((first..first + 500).filter(|port| !taken.contains(port)));
            assert_eq!(seen(&heavy, ports.clone()).await, ports);
        }
        let ports = seen(&light, (41_000..41_050).collect()).await;
        assert!(ports.iter().all(|port| *port >= 61_000), "{ports:?}");
    });
}

#[test]
fn a_pod_that_fills_the_table_is_refused_everywhere_and_keeps_what_it_has() {
    run(async |rig| {
        let ([heavy, light], mut tracker) = fair_node(rig).await;
        tracker.assume_table_size(100);
        let mut open = heavy.open_echo().await;
        let (streams, _) = flood(&heavy, OTHER_OUTSIDE, tracker).await;
        assert!(!heavy.reaches(OUTSIDE).await && streams.len() > 80, "{}", streams.len());
        assert_eq!(limited(rig, Refusal::ConnectionTableShort).await, 2);
        assert_eq!(light.seen_from(OUTSIDE).await.unwrap(), SECONDARY_A);
        echo(&mut open, 1000).await;
    });
}

#[test]
fn a_refusal_is_no_damage_to_the_table_and_lapses_without_the_agent() {
    run(async |rig| {
        let ([heavy, _], mut tracker) = fair_node(rig).await;
        tracker.assume_table_size(10);
        let _open = flood(&heavy, OUTSIDE, tracker).await.0;
        assert_eq!(rig.converge_gateway().await.steps, 0);
        eventually("the pod connects again", async || heavy.reaches(OUTSIDE).await).await;
    });
}
