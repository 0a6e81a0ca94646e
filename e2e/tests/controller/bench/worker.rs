//! What the rest of a large cluster costs one real worker.

use std::net::Ipv4Addr;
use std::thread::sleep;
use std::time::Duration;

use http::Method;
use serde_json::json;

use super::network::{self, Network, Node};
use super::sample;
use super::writes::start_pod;
use crate::cluster::*;

const JOINS: u32 = 11;
/// The first bucket of the API server's histogram of watch events.
const SMALL_EVENT_BYTES: usize = 1024;

/// None is next to another, as with a node subnet, so they cannot be merged.
fn node_address(number: u32) -> Ipv4Addr {
    Ipv4Addr::from_bits(0x0a80_0000 + number * 32)
}

fn join(network: &Network, number: u32) {
    let node = json!({
        "metadata": {"name": format!("node{number}")},
        "spec": {"podCIDRs": [format!("{}/24", Ipv4Addr::from_bits(0x6440_0000 + (number << 8)))]},
        "status": {"addresses": [{"type": "InternalIP", "address": node_address(number)}]},
    });
    network.create("/api/v1/nodes", &node);
}

fn await_route(worker: &Node, number: u32) {
    let show = format!("ip -n pod0-0 route show table 8739 {}", node_address(number));
    eventually(|| require(worker.shell(&show).contains("throw"), "the pod has no route to that node"));
}

/// All that comes over the worker's link, from the join until its pod has the route.
#[test]
#[ignore = "make bench"]
fn a_node_joins() {
    let network = network::start(1);
    let (gateway_node, worker) = (network.gateway_node(0), network.worker(0));
    let _agents = [gateway_node.gateway_agent(), worker.pod_agent()];
    gateway_node.mark_as_probed();
    start_pod(&network, &worker, 0, 0);
    let mut joined = 0;
    for size in [500, 5000] {
        network.create_many(joined..size, |number| join(&network, number));
        join(&network, size);
        await_route(&worker, size);
        joined = size + 1 + JOINS;
        for number in size + 1..joined {
            let before = worker.bytes_received();
            join(&network, number);
            await_route(&worker, number);
            sample(&format!("join-bytes-{size}"), worker.bytes_received() - before);
        }
    }
}

fn add_policy(network: &Network, namespace: &str, name: &str) {
    let egress = json!([{"to": [{"ipBlock": {"cidr": "192.0.2.0/24"}}], "ports": [{"port": 443}]}]);
    // So that its event cannot pass for a bookmark.
    let metadata = json!({"name": name, "annotations": {"padding": "x".repeat(SMALL_EVENT_BYTES)}});
    let policy = json!({"metadata": metadata, "spec": {"podSelector": {}, "egress": egress}});
    network.create(&format!("/apis/networking.k8s.io/v1/namespaces/{namespace}/networkpolicies"), &policy);
}

/// With two policies. Each tenth has a gateway, whose status is a copy of the real one's.
fn add_namespace(network: &Network, number: u32) {
    let name = format!("team-{number:05}");
    let labels =
        json!({"team": name, "environment": "production", "pod-security.kubernetes.io/enforce": "baseline"});
    network.create("/api/v1/namespaces", &json!({"metadata": {"name": name, "labels": labels}}));
    ["one", "two"].into_iter().for_each(|policy| add_policy(network, &name, policy));
    if number.is_multiple_of(10) {
        let gateways = format!("/apis/{GROUP_VERSION}/namespaces/{name}/staticgatewayconfigurations");
        network.create(&gateways, &on_the_pool("gw"));
        let status = json!({"status": network.gateway["status"]});
        network.cluster.request("admin", Method::PATCH, &format!("{gateways}/gw/status"), &status).unwrap();
    }
}

#[test]
#[ignore = "make bench"]
fn other_namespaces() {
    let mut network = network::start(3);
    let controller = network.controller.take();
    let (gateway_node, worker) = (network.gateway_node(0), network.worker(0));
    let _gateway_agent = gateway_node.gateway_agent();
    gateway_node.mark_as_probed();
    let agent = worker.pod_agent();
    start_pod(&network, &worker, 0, 0);
    // It would provision the other gateways.
    drop(controller);

    // No other client watches policies. Every watch also gets a bookmark each minute, which holds no object.
    let up_to = |bytes: &str| {
        let labels = format!(r#"resource="networkpolicies",version="v1",le="{bytes}""#);
        network.metric("apiserver_watch_events_sizes_bucket", &labels)
    };
    let bookmarks = || up_to(&SMALL_EVENT_BYTES.to_string());
    let events = || up_to("+Inf") - bookmarks();
    let (before, empty_worker) = (events(), network.worker(1));
    for namespaces in [0..500, 500..5000] {
        network.create_many(namespaces.clone(), |number| add_namespace(&network, number));
        for _ in 0..3 {
            let new_agent = empty_worker.pod_agent();
            sleep(Duration::from_secs(2));
            sample(&format!("pod-agent-memory-namespaces-{}", namespaces.end), new_agent.peak_mebibytes());
        }
    }
    let foreign = events() - before;
    add_policy(&network, "default", "own");
    eventually(|| require(events() == before + foreign + 1.0, "its own policy's event is not counted"));
    sample("foreign-policy-events", foreign);
    println!("beside {} bookmarks", bookmarks());
    drop(agent);
}
