//! What recording and fairness cost a gateway node, and what they achieve.

mod cost;
#[path = "../../../../datapath/tests/datapath/bench/load.rs"]
#[expect(dead_code, reason = "the data path's benchmarks use the rest")]
mod load;

use std::fs::File;
use std::io::{Read, Write};
use std::net::{Ipv4Addr, SocketAddrV4, TcpListener, TcpStream, UdpSocket};
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use egress_datapath::Netns;
use egress_datapath::gateway::{Count, Flow};
use egress_e2e::cloud::text;
use egress_gateway_agent::flows::{Entry, Exit, History, Kind, Pod};
use nix::sched::{CloneFlags, setns};
use nix::sys::socket::{self, AddressFamily, SockFlag, SockType, SockaddrIn};
use serde_json::{Value, json};

use super::network::{self, API_SERVER, Network, Node, shell};
use super::sample;
use super::writes::start_pod;
use crate::cluster::*;

/// An address of the benchmark's own namespace.
const OUTSIDE: Ipv4Addr = Ipv4Addr::new(198, 51, 100, 10);
const OPEN_CONNECTIONS: u64 = 200_000;
const RECORDS: u32 = 1_000_000;
const ATTEMPTS: u32 = 1000;

/// A gateway node, and a worker with two pods that reach `OUTSIDE` through it.
struct Scene<'a> {
    node: Node<'a>,
    worker: Node<'a>,
}

fn with_scene(measure: impl FnOnce(&Scene)) {
    let network = network::start(1);
    let scene = Scene::new(&network, 0);
    let _pod_agent = scene.worker.pod_agent();
    {
        let _agent = scene.agent();
        scene.node.mark_as_probed();
        (0..2).for_each(|index| start_pod(&network, &scene.worker, 0, index));
    }
    measure(&scene);
}

impl<'a> Scene<'a> {
    fn new(network: &'a Network, index: usize) -> Self {
        shell(&format!("ip address add {OUTSIDE} dev lo"));
        tokio::runtime::Runtime::new().unwrap().block_on(load::serve(&Netns::current().unwrap()));
        let closer = TcpListener::bind((OUTSIDE, 80)).unwrap();
        std::thread::spawn(move || closer.incoming().for_each(drop));
        Self { node: routed_node(network, index), worker: network.worker(0) }
    }

    fn agent(&self) -> Process {
        self.node.agent("egress-gateway-agent", &["--pod-uid=uid"])
    }

    fn in_pod<T: Send>(&self, index: u8, work: impl FnOnce() -> T + Send) -> T {
        within(&self.worker.path(&format!("root/run/netns/pod0-{index}")), work)
    }

    /// The body of the agent's answer to a request from its node's loopback.
    fn ask(&self, port: u16, request: &str, body: &str) -> String {
        let reply = within(&self.node.path("ns/net"), || {
            let (mut stream, mut reply) =
                (TcpStream::connect((Ipv4Addr::LOCALHOST, port)).unwrap(), String::new());
            let headers =
                format!("x-pod-uid: uid\r\ncontent-type: application/json\r\ncontent-length: {}", body.len());
            write!(stream, "{request} HTTP/1.0\r\n{headers}\r\n\r\n{body}").unwrap();
            stream.read_to_string(&mut reply).map(|_| reply).unwrap()
        });
        reply.split_once("\r\n\r\n").unwrap().1.to_owned()
    }

    fn count(&self, query: Value) -> u64 {
        let answer = self.ask(8081, "POST /flows/search", &query.to_string());
        serde_json::from_str::<Value>(&answer).expect(&answer)["found"]["total"].as_u64().unwrap()
    }
}

/// A gateway node with the routes to `OUTSIDE` and back.
fn routed_node(network: &Network, index: usize) -> Node<'_> {
    let (node, secondary) =
        (network.gateway_node(index), text(&network.gateway["status"]["nodes"][index]["privateIp"]));
    shell(&format!("ip route add {secondary} via {}", node.address));
    node.shell(&format!("ip route add {OUTSIDE} via {API_SERVER}; echo 1 >/proc/sys/net/ipv4/ip_forward"));
    node
}

fn within<T: Send>(netns: &std::path::Path, work: impl FnOnce() -> T + Send) -> T {
    let enter = || setns(File::open(netns).unwrap(), CloneFlags::CLONE_NEWNET).map(|()| work()).unwrap();
    std::thread::scope(|scope| scope.spawn(enter).join().unwrap())
}

#[test]
#[ignore = "make bench"]
fn memory_with_many_open_connections() {
    with_scene(|scene| {
        let agent = scene.agent();
        // Each has a destination of its own, which costs the most.
        shell("ip route add local 198.51.100.0/29 dev lo");
        scene.node.shell(&format!("ip route add 198.51.100.0/29 via {API_SERVER}"));
        scene.in_pod(0, || {
            let socket = UdpSocket::bind("0.0.0.0:0").unwrap();
            for number in 0..OPEN_CONNECTIONS {
                let host = Ipv4Addr::new(198, 51, 100, 1 + (number % 4) as u8);
                socket.send_to(b"?", (host, 10_000 + (number / 4) as u16)).unwrap();
                // It takes the same way, and so keeps the queues short.
                if number % 32 == 0 {
                    TcpStream::connect((OUTSIDE, 80)).unwrap();
                }
            }
        });
        assert!(scene.count(json!({"state": "open", "limit": 10_000})) >= OPEN_CONNECTIONS);
        scene.ask(8081, "POST /flows/top", r#"{"limit": 1000}"#);
        sample("gateway-agent-memory-connections", agent.peak_mebibytes());
    });
}

/// Each connection has its start and its end, and 1,000 pods take turns.
#[test]
#[ignore = "make bench"]
fn a_search_of_a_million_records() {
    with_scene(|scene| {
        let mut history = History::new(&scene.node.path("root/var/lib/static-egress/flows"), 512 << 20);
        let pods = Vec::from_iter(
            (0..1000).map(|number| Arc::new(Pod { name: format!("pod{number}"), ..Pod::default() })),
        );
        let (private_address, public) = (Ipv4Addr::new(10, 0, 0, 9), vec!["198.18.0.1/32".parse().unwrap()]);
        let exit = Arc::new(Exit {
            gateway: "default/gw".into(),
            private_address,
            public,
            is_behind_nat_gateway: false,
            has_names: false,
        });
        let entry = |kind, id: u32| {
            let (start, port) = (Some(i64::from(id + 1) * 1000), 1024 + (id % 60_000) as u16);
            let flow = Flow {
                id,
                protocol: 6,
                pod: SocketAddrV4::new(Ipv4Addr::from_bits(0x0af0_0000 + id % 1000), port),
                destination: SocketAddrV4::new(OUTSIDE, 443),
                translated: SocketAddrV4::new(private_address, port),
                start,
                end: start.filter(|_| kind == Kind::Ended),
                sent: Count::default(),
                received: Count::default(),
            };
            Entry {
                kind,
                flow,
                pod: Some(Arc::clone(&pods[id as usize % 1000])),
                exit: Some(Arc::clone(&exit)),
                name: None,
            }
        };
        for first in (0..RECORDS).step_by(1000) {
            for kind in [Kind::Began, Kind::Ended] {
                history
                    .append(&Vec::from_iter((first..first + 1000).map(|id| entry(kind, id))), None)
                    .unwrap();
            }
        }
        let _agent = scene.agent();
        let searches = [
            (json!({"destinationPort": 443}), RECORDS),
            (json!({"pod": "pod7"}), RECORDS / 1000),
            (json!({"source": "198.18.0.1/32", "sourcePort": 2024, "until": 5_000_000}), 1),
        ];
        for (mut query, matches) in searches {
            query["limit"] = json!(100);
            let start = Instant::now();
            assert_eq!(scene.count(query), u64::from(matches));
            sample("search-million", start.elapsed().as_secs_f64());
        }
    });
}

/// The flood takes every source port in turn. A connection counts only if its first SYN is answered.
#[test]
#[ignore = "make bench"]
fn a_neighbour_beside_a_flood() {
    with_scene(|scene| {
        let (_agent, is_refused, is_over) = (scene.agent(), AtomicBool::new(false), AtomicBool::new(false));
        let flood = |first: u16| {
            let start = Instant::now();
            for port in (first..=u16::MAX).step_by(4).cycle() {
                if is_over.load(Ordering::Relaxed) || start.elapsed() > Duration::from_secs(120) {
                    return;
                }
                let own =
                    socket::socket(AddressFamily::Inet, SockType::Stream, SockFlag::empty(), None).unwrap();
                let bound = socket::bind(own.as_raw_fd(), &SockaddrIn::new(0, 0, 0, 0, port));
                match bound.and_then(|()| {
                    socket::connect(own.as_raw_fd(), &SockaddrIn::from(SocketAddrV4::new(OUTSIDE, 80)))
                }) {
                    Ok(()) => drop(TcpStream::from(own).read(&mut [0])),
                    Err(nix::Error::ECONNREFUSED) => is_refused.store(true, Ordering::Relaxed),
                    Err(_) => {}
                }
            }
        };
        let pod = scene.worker.path("root/run/netns/pod0-0");
        std::thread::scope(|scope| {
            for first in 1024..1028 {
                let (pod, flood) = (&pod, &flood);
                scope.spawn(move || within(pod, || flood(first)));
            }
            eventually(|| require(is_refused.load(Ordering::Relaxed), "the flood has not been refused"));
            let connects = |_: &u32| {
                TcpStream::connect_timeout(&(OUTSIDE, 80).into(), Duration::from_millis(900)).is_ok()
            };
            let made = scene.in_pod(1, || (0..ATTEMPTS).filter(connects).count());
            is_over.store(true, Ordering::Relaxed);
            sample("neighbour-connects", made as f64);
            sample("neighbour-tries", ATTEMPTS.into());
        });
    });
}
