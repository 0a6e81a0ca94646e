use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};

use egress_common::names::GATEWAY_ANNOTATION;
use egress_e2e::cloud::{Effect, Fault, text};
use egress_e2e::seed;
use http::Method;
use serde_json::{Value, json};

use crate::cluster::*;
use crate::scrape::Scrape;

const GATEWAY: [(&str, &str); 1] = [("gateway", "default/gw")];
const RETAINED: &str = "static_egress_retained_since_timestamp_seconds";
const REPAIRS: &str = "static_egress_azure_drift_repairs_total";

fn await_figure(port: u16, name: &str, labels: &[(&str, &str)], expected: Option<f64>) -> Scrape {
    eventually(|| {
        let (mut scrape, mut response) = (Scrape::default(), String::new());
        let mut stream =
            TcpStream::connect((Ipv4Addr::LOCALHOST, port)).map_err(|error| error.to_string())?;
        stream.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").unwrap();
        stream.read_to_string(&mut response).unwrap();
        scrape.add("controller", "only", &response);
        require(scrape.sum(name, labels) == expected, format!("{name} is not {expected:?} in {response}"))
            .map(|()| scrape)
    })
}

#[test]
fn metrics_wait_for_their_port_and_follow_a_gateway_through_throttling_drift_and_deletion() {
    let cluster = Cluster::start(1);
    let holder = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    let port = holder.local_addr().unwrap().port();
    let effect =
        Effect::Refuse { status: 429, code: "SubscriptionRequestsThrottled".into(), retry_after: Some(1) };
    cluster.cloud.lock().faults.push(Fault {
        method: "PUT".into(),
        path: "loadBalancers".into(),
        times: 1,
        effect,
    });
    let controller =
        cluster.controller(&[&format!("--metrics-bind-port={port}"), "--azure-sync-seconds=1"], &[]);
    cluster.apply(&[on_the_pool("gw")]);
    let gateway = cluster.await_provisioned("gw");
    assert_eq!(controller.log().matches("no metrics until the port is free").count(), 1);
    drop(holder);

    await_figure(port, "static_egress_gateway_ready", &GATEWAY, Some(0.0));
    let node = cluster.play_node(&gateway);
    let scrape = await_figure(port, "static_egress_gateway_ready", &GATEWAY, Some(1.0));
    let failed = [
        ("namespace", SYSTEM),
        ("operation", "reconcile_gateway_lb_configuration"),
        ("resource", "default/gw"),
    ];
    for (name, labels, expected) in [
        ("static_egress_controller_leading", &[][..], 1),
        ("static_egress_gateway_degraded", &GATEWAY, 0),
        ("static_egress_gateway_node_ready", &[("node", &node)], 1),
        ("static_egress_azure_requests_total", &[("method", "PUT")], cluster.writes()),
        ("static_egress_azure_requests_total", &[("code", "429")], 1),
        ("static_egress_azure_throttled_total", &[], 1),
        ("controller_reconcile_fail_count", &failed, 1),
        ("controller_reconcile_fail_count", &[], 1),
        ("controller_reconcile_latency_count", &failed[..2], 2),
        (REPAIRS, &[], 0),
    ] {
        assert_eq!(scrape.sum(name, labels), Some(expected as f64), "{name} {labels:?}");
    }

    let id = seed::network_id("loadBalancers", "kubeegressgateway-ilb");
    let mut balancer = seed::call(&mut cluster.cloud.lock(), Method::GET, &id, Value::Null).unwrap();
    balancer["properties"]["loadBalancingRules"] = json!([]);
    seed::put(&mut cluster.cloud.lock(), &id, balancer).unwrap();
    await_figure(port, REPAIRS, &[("kind", "load_balancer")], Some(1.0));

    // Neither a new gateway nor a deletion is a repair.
    cluster.apply(&[on_the_pool("other")]);
    cluster.await_provisioned("other");
    cluster.kubectl(&["delete", "sgc/gw"]);
    let scrape = await_figure(port, "static_egress_gateway_ready", &GATEWAY, None);
    assert_eq!(scrape.sum("controller_reconcile_fail_count", &failed[2..]), None);
    assert_eq!(scrape.sum(REPAIRS, &[]), Some(1.0));
    let retained = [GATEWAY[0], ("addresses", text(&gateway["status"]["egressIpPrefix"]))];
    let age =
        std::time::UNIX_EPOCH.elapsed().unwrap().as_secs_f64() - scrape.sum(RETAINED, &retained).unwrap();
    assert!((0.0..600.0).contains(&age), "{age}");
    cluster.kubectl(&["create", "serviceaccount", "default"]);
    cluster.apply(&[json!({
        "apiVersion": "v1", "kind": "Pod", "metadata": {"name": "astray", "annotations": {GATEWAY_ANNOTATION: "other"}},
        "spec": {"nodeName": node, "initContainers": guard_containers(), "containers": [{"name": "a", "image": "a"}]},
    })]);
    cluster.patch(&["pod/astray", "--subresource=status"], json!({"status": {"phase": "Running"}}));
    let on_its_node = [("state", "bypassing"), ("node", &node)];
    let scrape = await_figure(port, "static_egress_pods_without_gateway", &on_its_node, Some(1.0));
    let own = egress_controller::metrics::ALL;
    scrape.check_queries(|query| own.iter().any(|metric| query.contains(metric.describe().name)));
    cluster.egress("release gw --yes").assert(0, &[]);
    await_figure(port, RETAINED, &[], None);
}
