//! The speed of a node that records and is fair, beside one that does neither.

use std::time::Duration;

use serde_json::json;

use super::load::{self, Work};
use super::{Scene, network, routed_node, sample, start_pod};
use crate::cluster::*;

/// Each has a new network, since two equal nodes can differ by chance for as long as they live.
const ROUNDS: usize = 12;
/// Short, so that both sides meet the same changes in the machine's speed.
const TURN: Duration = Duration::from_millis(100);
const CONNECTION_TURNS: usize = 80;
const UPLOAD_TURNS: usize = 30;
/// Not timed. The agent reads events late, and would otherwise do one turn's work in the next.
const LEAD_IN: Duration = Duration::from_millis(30);
const RECORD_NOTHING: &str = r#"
    for name in acct timestamp events; do echo 0 >/proc/sys/net/netfilter/nf_conntrack_$name; done
    rule=$(nft -a list chain inet static-egress translate | grep "ct event")
    kept=$(echo "$rule" | sed "s/ct event set [a-z,]*//; s/#.*//")
    nft "replace rule inet static-egress translate handle ${rule##* } $kept"
"#;
const ON: usize = 0;
const OFF: usize = 1;

/// What each side has done.
#[derive(Default)]
struct Round {
    connections: [Work; 2],
    upload: [Work; 2],
    lost_records: f64,
}

#[test]
#[ignore = "make bench"]
fn with_and_without_recording_and_fairness() {
    // A network takes its thread with it.
    let rounds = Vec::from_iter(
        (0..ROUNDS).map(|number| std::thread::spawn(move || round(number % 2)).join().unwrap()),
    );
    report("connections", rounds.iter().map(|round| round.connections).collect());
    report("throughput", rounds.iter().map(|round| round.upload).collect());
    sample("records-lost", rounds.iter().map(|round| round.lost_records).sum());
}

/// Over all turns, since a median would hide the work that is done only now and then.
fn report(name: &str, rounds: Vec<[Work; 2]>) {
    for (side, label) in [(ON, "on"), (OFF, "off")] {
        let mut total = Work::default();
        rounds.iter().for_each(|round| total += round[side]);
        sample(&format!("{name}-recording-{label}"), total.a_second());
    }
    let ratios = Vec::from_iter(rounds.iter().map(|round| round[ON].a_second() / round[OFF].a_second()));
    println!("{name}: {ratios:.3?}");
    sample(&format!("{name}-recording-error"), 100.0 * egress_e2e::figures::error_of_mean(&ratios));
}

/// The node of that index records. The other has no agent, no rules for fairness, and no events or counts in its kernel.
fn round(index: usize) -> Round {
    let network = network::start(2);
    let (scene, plain) = (Scene::new(&network, index), routed_node(&network, 1 - index));
    let (_agent, pod_agent) = (scene.agent(), scene.worker.pod_agent());
    let plain_agent = plain.agent("egress-gateway-agent", &["--fairness=false"]);
    scene.node.mark_as_probed();
    plain.mark_as_probed();
    network.cluster.await_reason("gw", "Ready", "Serving");

    // Each pod chooses its node. The first takes the one that answers first, and may move later.
    start_pod(&network, &scene.worker, 0, 0);
    let mut pods = [None; 2];
    for pod in 1.. {
        start_pod(&network, &scene.worker, 0, pod);
        let node = eventually(|| {
            let endpoint = network.cluster.get(&format!("podendpoint/pod0-{pod}"));
            endpoint["status"]["gatewayNode"]
                .as_str()
                .map(str::to_owned)
                .ok_or("the pod has no node".to_owned())
        });
        pods[if node == scene.node.name { ON } else { OFF }] = Some(pod);
        if !pods.contains(&None) {
            break;
        }
    }
    let pods = pods.map(Option::unwrap);
    drop(plain_agent);
    plain.shell(&format!("ip netns exec ns-static-egress-gateway sh -ec '{RECORD_NOTHING}'"));

    let (mut round, mut made) = (Round::default(), 0.0);
    let mut connect = |side: usize, lead_in, turn| {
        let [first, timed] = scene.in_pod(pods[side], || [lead_in, turn].map(load::connect_for));
        made += if side == ON { first.amount + timed.amount } else { 0.0 };
        timed
    };
    for side in [ON, OFF] {
        // Ports are soon used again, so that each turn has as many ends as starts.
        let narrow = || std::fs::write("/proc/sys/net/ipv4/ip_local_port_range", "40000 40999");
        scene.in_pod(pods[side], narrow).unwrap();
        connect(side, LEAD_IN, TURN * 10);
    }
    for side in [ON, OFF, OFF, ON].repeat(CONNECTION_TURNS / 2) {
        round.connections[side] += connect(side, LEAD_IN, TURN);
    }
    for side in [ON, OFF, OFF, ON].repeat(UPLOAD_TURNS / 2) {
        round.upload[side] += scene.in_pod(pods[side], || load::upload_for(TURN)).unwrap();
    }

    let recorded = scene.count(json!({"destinationPort": 80})) as f64;
    assert!(
        !pod_agent.log().lines().any(|line| line.contains("moved") && !line.contains("pod0-0")),
        "a pod has changed its node"
    );
    let metrics = scene.ask(8080, "GET /metrics", "");
    let losses = metrics.lines().filter(|line| line.contains("records_lost_total{"));
    let counted: f64 = losses.map(|line| line.rsplit_once(' ').unwrap().1.parse::<f64>().unwrap()).sum();
    Round { lost_records: counted.max((made - recorded).abs()), ..round }
}
