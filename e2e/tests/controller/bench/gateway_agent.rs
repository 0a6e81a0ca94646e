//! Both agents in a cluster of up to 10,000 gateway pods.

use std::net::{Ipv4Addr, UdpSocket};
use std::ops::Range;
use std::sync::Arc;
use std::thread::sleep;
use std::time::{Duration, Instant};

use base64::prelude::*;
use egress_e2e::cloud::text;
use gotatun::noise::Tunn;
use gotatun::noise::index_table::IndexTable;
use gotatun::noise::rate_limiter::RateLimiter;
use gotatun::x25519::{PublicKey, StaticSecret};
use http::Method;
use serde_json::{Value, json};

use super::network::{self, Network, Node};
use super::sample;
use crate::cluster::*;

const PODS_PER_NODE: u32 = 50;
const COLD_STARTS: usize = 5;
const ADDITIONS: u32 = 21;
/// WireGuard limits handshakes by the second. Not a multiple of any of the agent's intervals, so that
/// additions meet its other work as by chance.
const REST: Duration = Duration::from_millis(1137);
const HANDSHAKE_RESPONSE: u8 = 2;

fn endpoints() -> String {
    format!("/apis/{GROUP_VERSION}/namespaces/default/podendpoints")
}

/// Creates the pod, and returns the PodEndpoint that its node would write.
fn endpoint_for(network: &Network, number: u32, key: [u8; 32]) -> Value {
    let (name, host) = (format!("pod{number}"), number / PODS_PER_NODE);
    let node = format!("elsewhere{host}");
    let owner =
        json!({"apiVersion": "v1", "kind": "Pod", "name": name, "uid": network.create_pod(&name, &node)});
    let probe_key = [host.to_be_bytes(); 8].concat().iter().map(|byte| byte ^ 0x55).collect::<Vec<_>>();
    json!({
        "apiVersion": GROUP_VERSION, "kind": "PodEndpoint",
        "metadata": {"name": name, "ownerReferences": [owner], "labels": {"egressgateway.kubernetes.azure.com/node": node}},
        "spec": {
            "staticGatewayConfiguration": "gw", "nodeName": node, "podPublicKey": BASE64_STANDARD.encode(key),
            "podIpAddress": format!("{}/32", Ipv4Addr::from_bits(0x0af0_0000 + number)),
            "probe": {"publicKey": BASE64_STANDARD.encode(probe_key), "nodeAddress": Ipv4Addr::from_bits(0x0ae0_6400 + host)},
        },
    })
}

fn populate(network: &Network, numbers: Range<u32>) {
    std::thread::scope(|scope| {
        for offset in 0..4 {
            let numbers = numbers.clone().skip(offset).step_by(4);
            scope.spawn(|| {
                numbers.for_each(|number| {
                    drop(network.create(&endpoints(), &endpoint_for(network, number, rand::random())))
                })
            });
        }
    });
}

/// From the process's start, on an empty kernel, until it is ready.
fn cold_starts(network: &Network, pods: u32) {
    for _ in 0..COLD_STARTS {
        let node = network.gateway_node(0);
        let start = Instant::now();
        let agent = node.gateway_agent();
        sample(&format!("cold-start-{pods}"), start.elapsed().as_secs_f64());
        let peers: u32 = node.shell("wg show all peers | wc -l").trim().parse().unwrap();
        assert_eq!(peers, pods + pods / PODS_PER_NODE);
        sample(&format!("gateway-agent-memory-{pods}"), agent.peak_mebibytes());
    }
}

/// From just before the PodEndpoint is created until the gateway answers that pod's handshake.
fn time_to_handshake(network: &Network, node: &Node, number: u32) -> Duration {
    let server = &network.gateway["status"]["gatewayServerProfile"];
    let their_key: [u8; 32] = BASE64_STANDARD.decode(text(&server["publicKey"])).unwrap().try_into().unwrap();
    let key = StaticSecret::from(rand::random::<[u8; 32]>());
    let public = PublicKey::from(&key);
    let limiter = Arc::new(RateLimiter::new(&public, 100));
    let mut tunnel = Tunn::new(key, their_key.into(), None, None, IndexTable::from_os_rng(), limiter);
    let handshake = tunnel.format_handshake_initiation(true).unwrap().into_bytes();
    let socket = UdpSocket::bind("0.0.0.0:0").unwrap();
    socket.connect((node.address, server["port"].as_u64().unwrap() as u16)).unwrap();
    let endpoint = endpoint_for(network, number, public.to_bytes());
    sleep(REST);

    let (start, mut reply) = (Instant::now(), [0; 256]);
    network.create(&endpoints(), &endpoint);
    socket.set_nonblocking(true).unwrap();
    while !socket.recv(&mut reply).is_ok_and(|_| reply[0] == HANDSHAKE_RESPONSE) {
        assert!(start.elapsed() < Duration::from_secs(60));
        socket.send(&handshake).unwrap();
        // Ever slower, to stay under WireGuard's limit on handshakes.
        sleep(Duration::from_millis(1).max(start.elapsed() / 16));
    }
    start.elapsed()
}

fn additions(network: &Network, pods: u32) {
    let node = network.gateway_node(0);
    let agent = node.gateway_agent();
    let added = pods..pods + ADDITIONS;
    for number in added.clone() {
        sample(&format!("add-beside-{pods}"), time_to_handshake(network, &node, number).as_secs_f64() * 1e3);
    }
    sample(&format!("gateway-agent-memory-{pods}"), agent.peak_mebibytes());
    sample(&format!("gateway-engine-memory-{pods}"), node.engine_mebibytes());
    for collection in [endpoints(), "/api/v1/namespaces/default/pods".to_owned()] {
        for number in added.clone() {
            let at_once = json!({"gracePeriodSeconds": 0});
            network
                .cluster
                .request("admin", Method::DELETE, &format!("{collection}/pod{number}"), &at_once)
                .unwrap();
        }
    }
}

/// A fresh agent each time, since one that listed the cluster would do so as it starts.
fn pod_agent_memory(network: &Network, pods: u32) {
    let worker = network.worker(0);
    for _ in 0..3 {
        let agent = worker.pod_agent();
        sleep(Duration::from_secs(2));
        sample(&format!("pod-agent-memory-{pods}"), agent.peak_mebibytes());
    }
}

#[test]
#[ignore = "make bench"]
fn up_to_ten_thousand_pods() {
    let network = network::start(1);
    pod_agent_memory(&network, 0);
    populate(&network, 0..100);
    additions(&network, 100);
    populate(&network, 100..1000);
    cold_starts(&network, 1000);
    populate(&network, 1000..10_000);
    pod_agent_memory(&network, 10_000);
    cold_starts(&network, 10_000);
    additions(&network, 10_000);
}
