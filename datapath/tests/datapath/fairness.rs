//! No pod can starve another. The tests drive the tracker themselves, since no real table may be filled.

use std::io::{ErrorKind, Read};
use std::net::{Ipv4Addr, SocketAddrV4, TcpListener, TcpStream, UdpSocket};
use std::os::fd::AsRawFd;

use egress_datapath::gateway::{Controls, Event, Tracker};
use egress_model::sharing::Refusal;
use nix::sys::socket::{self, AddressFamily, SockFlag, SockType, SockaddrIn};

use crate::rig::*;

/// NAT keeps a source port from 600 to 1023 in that range.
const NARROW_RANGE: usize = 424;

async fn fair_node(rig: &Rig) -> ([Pod; 2], Tracker) {
    rig.intent.borrow_mut().controls = Controls { is_fair: true, is_tracked: true, ..Controls::default() };
    let pods = [rig.steered_pod(PORT_A).await, rig.steered_pod(PORT_A).await];
    let tracker = Tracker::open(&rig.inner(), true).await.unwrap();
    // The agent opens it in the middle of a pass.
    rig.converge_gateway().await;
    (pods, tracker)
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

/// The port that the server sees of a connection from this one. The server closes first, and so waits in TIME_WAIT.
async fn port_seen(pod: &Pod, port: u16, server: &TcpListener) -> std::io::Result<u16> {
    let server = server.try_clone()?;
    let call = move || {
        let own = socket::socket(AddressFamily::Inet, SockType::Stream, SockFlag::empty(), None)?;
        socket::setsockopt(&own, socket::sockopt::ReuseAddr, &true)?;
        socket::bind(own.as_raw_fd(), &SockaddrIn::new(0, 0, 0, 0, port))?;
        let to = SockaddrIn::from(SocketAddrV4::new(OUTSIDE, server.local_addr()?.port()));
        if let Err(error) = socket::connect(own.as_raw_fd(), &to) {
            return Ok(Err(error.into()));
        }
        let seen = server.accept()?.1.port();
        TcpStream::from(own).read_to_end(&mut Vec::new())?;
        Ok(Ok(seen))
    };
    let seen = pod.netns.run(call).await.unwrap();
    let is_closed = async || sh(&pod.netns, &format!("ss -Htn sport = :{port}")).await.is_empty();
    eventually("the server has had the pod's FIN", is_closed).await;
    seen
}

#[test]
fn a_port_stays_held_when_its_pod_uses_the_local_port_again_and_gets_another() {
    run(async |rig| {
        let ([first, second], mut tracker) = fair_node(rig).await;
        let server = rig.network.run(|| Ok(TcpListener::bind((OUTSIDE, 8080))?)).await.unwrap();
        assert_eq!(port_seen(&first, 40_000, &server).await.unwrap(), 40_000);
        let given = port_seen(&second, 40_000, &server).await.unwrap();
        port_seen(&second, 40_000, &server).await.unwrap();
        tracker.read(drop).unwrap();
        assert_ne!(port_seen(&first, given, &server).await.unwrap(), given);
        // A port that NAT has kept is the same pod's again.
        for _ in 0..2 {
            assert_eq!(port_seen(&first, 40_000, &server).await.unwrap(), 40_000);
            tracker.read(drop).unwrap();
        }
    });
}

#[test]
fn ports_that_are_held_for_a_pod_count_as_its_own() {
    run(async |rig| {
        let ([light, heavy], mut tracker) = fair_node(rig).await;
        tracker.assume_table_size(20);
        let server = rig.network.run(|| Ok(TcpListener::bind((OUTSIDE, 8080))?)).await.unwrap();
        port_seen(&light, 40_000, &server).await.unwrap();
        let mut made = 0;
        while port_seen(&heavy, 40_000, &server).await.is_ok() {
            made += 1;
            assert!(made < 30, "nothing was refused");
            tracker.read(drop).and_then(|()| tracker.enforce()).unwrap();
        }
        assert_eq!(limited(rig, Refusal::ConnectionTableShort).await, 1);
        port_seen(&light, 40_001, &server).await.unwrap();
    });
}

#[test]
fn only_the_rules_ask_for_events_unless_the_kernel_cannot_have_them() {
    run(async |rig| {
        let setting = async || sh(&rig.inner(), "cat /proc/sys/net/netfilter/nf_conntrack_events").await;
        let ([pod, _], mut tracker) = fair_node(rig).await;
        let server = rig.network.run(|| Ok(TcpListener::bind((OUTSIDE, 8080))?)).await.unwrap();
        for (is_tracked, expected) in [(true, "0"), (false, "1")] {
            rig.intent.borrow_mut().controls.is_tracked = is_tracked;
            rig.converge_gateway().await;
            assert_eq!(setting().await.trim(), expected);
            port_seen(&pod, 40_000 + u16::from(is_tracked), &server).await.unwrap();
            flush_conntrack(&rig.inner()).await;
            let mut told = Vec::new();
            tracker.read(|event| told.push(event)).unwrap();
            assert!(matches!(told[..], [Event::Began(_), Event::Ended(_)]), "{} events", told.len());
        }
    });
}
