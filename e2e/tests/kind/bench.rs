//! Samples for `make bench`, from the lab.

mod destinations;
mod starting;

use std::net::Ipv4Addr;
use std::thread::sleep;
use std::time::{Duration, Instant};

use egress_e2e::cloud::{items, text};
use egress_e2e::figures::sample;
use serde_json::json;

use crate::lab::*;
use crate::nodes::*;

/// For the load balancer, or the worker's probes, to see that the last trial's node is back.
const BALANCER_REST: Duration = Duration::from_secs(6);
const DIRECT_REST: Duration = Duration::from_secs(2);
/// The least that a cut lasts. Asking for the result any sooner would take the CPU that is being measured.
const OUTAGE: Duration = Duration::from_millis(1500);
/// For the probes of new gateways to come to rest.
const SETTLING: Duration = Duration::from_secs(20);
const PROBING_SECONDS: u64 = 60;
const IDLE_SECONDS: u64 = 30;
const EDITS: usize = 10;
const FULL_FAILOVERS: usize = 4;
/// Each pod makes a standby tunnel 3 s after it has moved.
const SPARE_REST: Duration = Duration::from_secs(8);

fn configure(test: &Test, path: &str, probing: bool) {
    test.set_values(&format!("tunnel.path={path},tunnel.probing={probing}"));
}

/// The times just before and just after a cut, in milliseconds.
type Cut = [u64; 2];

fn read_cut(times: &str) -> Cut {
    Vec::from_iter(times.split_whitespace().map(|time| time.parse().unwrap())).try_into().unwrap()
}

fn cut(node: &str) -> Cut {
    read_cut(&on("egress-azure", &format!("date +%s%3N; fake-azure cut {node} >/dev/null; date +%s%3N")))
}

/// How many milliseconds a node's clock is ahead of the machine's, by the quickest of some round trips. An emulated node has its own.
fn clock_lead(node: &str) -> i64 {
    let ask = format!(
        "coproc docker exec -i {node} bash -c 'while read -r _; do echo ${{EPOCHREALTIME/./}}; done'
        for _ in {{1..50}}; do
            sent=${{EPOCHREALTIME/./}}; echo >&${{COPROC[1]}}; read -ru ${{COPROC[0]}} there; back=${{EPOCHREALTIME/./}}
            echo $((back - sent)) $(((there - (sent + back) / 2) / 1000))
        done"
    );
    let read = |line: &str| line.split_once(' ').map(|(trip, lead)| [trip, lead].map(|n| n.parse().unwrap()));
    let [_, lead] = lab(&["run", "bash", "-ec", &ask]).lines().filter_map(read).min().unwrap();
    lead
}

/// Has a pod start a connection to the partner every 50 ms while `cut` runs. Returns the milliseconds from just before
/// the cut until one that began after it is made.
fn time_to_connect(test: &Test, namespace: &str, cut: impl FnOnce() -> Cut) -> u64 {
    let client = format!(
        "mkfifo /tmp/never$$; exec 4<>/tmp/never$$; rm /tmp/never$$; : >/tmp/connections
        while [ -e /tmp/connections ]; do
            (began=$EPOCHREALTIME; exec 3<>/dev/tcp/{}/80 && echo $began $EPOCHREALTIME >&5) 2>/dev/null 5>>/tmp/made &
            read -t0.05 -u4
        done; kill $(jobs -p) 2>/dev/null; rm /tmp/made",
        test.partner
    );
    let first_after = |time: u64| {
        let find =
            format!("awk '$1 * 1000 > {time} {{ printf \"%.0f\", $2 * 1000; exit }}' /tmp/made | grep .");
        try_on(test.worker(), &find).map(|made| made.trim().parse::<u64>().unwrap())
    };
    let lead = clock_lead(test.worker());
    std::thread::scope(|scope| {
        scope.spawn(|| {
            on(test.worker(), &format!("ip netns exec {namespace} timeout 300 bash -c '{client}'"))
        });
        eventually(|| first_after(0));
        let [before, after] = cut().map(|time| time.saturating_add_signed(lead));
        sleep(OUTAGE);
        let made = eventually(|| first_after(after));
        on(test.worker(), "rm /tmp/connections");
        made - before
    })
}

/// Milliseconds from just before the cut of a pod's node until a new connection is made.
fn failover_times(test: &Test, name: &str, path: &str, probing: bool, trials: u64) {
    configure(test, path, probing);
    test.start_pods(&[test.pod("pod", Some("gw"))]);
    let namespace = test.namespace_of("pod");
    sleep(SETTLING);
    let trial = |_| {
        sleep(if path == "Direct" { DIRECT_REST } else { BALANCER_REST });
        let node = test.node_with(eventually(|| test.try_seen_from_namespace(&namespace)));
        let time = time_to_connect(test, &namespace, || cut(&node));
        lab(&["node", "restore", &node]);
        time
    };
    (0..trials).map(trial).for_each(|time| sample(name, time as f64));
    test.kubectl(&["delete", "pod/pod"]);
}

#[test]
#[ignore = "make bench"]
fn failover() {
    let test = Test::start("bench");
    // Or a node's return would move the pod again, and each trial would have to wait that out.
    try_lab(&["arm", "PUT", "/fake/switches"], r#"{"unverified": {"udpFlowsStick": true}}"#).unwrap();
    test.apply(&[test.gateway("gw", json!({}))]);
    test.prefix("gw");
    let trials = setting("TRIALS", 20);
    failover_times(&test, "failover-direct", "Direct", true, trials);
    failover_times(&test, "failover-balancer", "LoadBalancer", true, trials.div_ceil(4));
    failover_times(&test, "failover-baseline", "LoadBalancer", false, trials);
    configure(&test, "Direct", true);
}

/// Milliseconds from the time that `act` returns until each of so many route changes in the worker's pods.
/// Asking the outside host from each pod would take the CPU that is being measured.
/// `ip` cannot name the links of another namespace, so a pattern must not either.
fn times_to_routes(test: &Test, pattern: &str, count: usize, act: impl FnOnce() -> u64) -> Vec<u64> {
    let watch = format!(
        "exec 3< <(exec stdbuf -oL ip -4 monitor route all-nsid); monitor=$!; sleep 0.3; touch /tmp/watching
        timeout 60 grep --line-buffered -Em{count} '{pattern}' <&3 |
            while read -r _; do echo $((${{EPOCHREALTIME/./}} / 1000)); done; kill $monitor"
    );
    std::thread::scope(|scope| {
        let watcher = scope.spawn(|| on(test.worker(), &watch));
        eventually(|| try_on(test.worker(), "rm /tmp/watching"));
        let start = act();
        let times = watcher.join().unwrap();
        assert_eq!(times.lines().count(), count);
        times.lines().map(|time| time.parse::<u64>().unwrap() - start).collect()
    })
}

/// From just before `act` until the last of them.
fn time_to_routes(test: &Test, pattern: &str, count: usize, act: impl FnOnce()) -> u64 {
    let timed = || {
        let start = std::time::UNIX_EPOCH.elapsed().unwrap().as_millis() as u64;
        act();
        start
    };
    times_to_routes(test, pattern, count, timed).pop().unwrap()
}

fn edit_times(test: &Test) {
    let trial = |number: usize| {
        let excluded = Vec::from_iter(number.is_multiple_of(2).then_some(test.other_host));
        // No edit repeats an earlier list, whose table the agent would still have compiled.
        let unused = Ipv4Addr::new(192, 0, 2, number as u8 + 1);
        let patch = json!({"spec": {"excludeCidrs": ([&excluded[..], &[unused]].concat())}}).to_string();
        let time = time_to_routes(test, &format!("throw {}", test.other_host), 100, || {
            test.kubectl(&["patch", "sgc/gw", "--type=merge", "-p", &patch]);
        });
        assert_eq!(test.seen_from("pod4-19", test.other_host) == test.shared_address, !excluded.is_empty());
        sleep(DIRECT_REST);
        time
    };
    (0..EDITS).map(trial).for_each(|time| sample("edit", time as f64));
}

/// One pod changes its gateway, leaves it and joins again.
fn annotation_times(test: &Test) {
    test.apply(&[test.gateway("other", json!({}))]);
    test.prefix("other");
    let trial = |gateway: Option<&str>| {
        let pattern =
            if gateway.is_some() { "]default .* table 8739" } else { "Deleted default .* table 8739" };
        let time = time_to_routes(test, pattern, 1, || test.name_gateway("pod/pod0-0", gateway));
        let way = gateway.map_or(test.shared_address.into(), |name| test.prefix(name));
        assert!(way.contains(&test.seen_from("pod0-0", test.other_host)));
        time
    };
    for gateway in [Some("other"), None, Some("gw")].repeat(4) {
        sample("annotation", trial(gateway) as f64);
    }
}

/// Each gateway node in turn, with the pods that have come back to it.
fn full_failover_times(test: &Test) {
    for node in test.names("gatewayNodes").into_iter().cycle().take(FULL_FAILOVERS) {
        let pods_on_it = || {
            let endpoints = test.get("podendpoints");
            items(&endpoints["items"]).iter().filter(|pod| pod["status"]["gatewayNode"] == node).count()
        };
        let count = eventually(|| {
            let before = pods_on_it();
            sleep(SPARE_REST);
            let is_spread = (1..100).contains(&before) && pods_on_it() == before;
            is_spread.then_some(before).ok_or(format!("{node} has {before} pods"))
        });
        let endpoints = test.get("podendpoints");
        let victim =
            items(&endpoints["items"]).iter().find(|pod| pod["status"]["gatewayNode"] == node).unwrap();
        let (namespace, mut times) = (test.namespace_of(text(&victim["metadata"]["name"])), Vec::new());
        let connected = time_to_connect(test, &namespace, || {
            let mut made = [0; 2];
            times = times_to_routes(test, "]default .* table 8739", count, || {
                made = cut(node);
                made[0]
            });
            made
        });
        sample("failover-among-many", connected as f64);
        lab(&["node", "restore", node]);
        times.into_iter().for_each(|time| sample("failover-many", time as f64));
    }
}

#[test]
#[ignore = "make bench"]
fn a_worker_with_100_pods() {
    let test = Test::start("full");
    test.apply(&[test.gateway("gw", json!({}))]);
    test.prefix("gw");
    for batch in 0..5 {
        test.start_pods(&Vec::from_iter(
            (0..20).map(|index| test.pod(&format!("pod{batch}-{index}"), Some("gw"))),
        ));
    }
    // A tick is a hundredth of a second.
    let script = format!(
        "pid=$(pidof egress-pod-agent); ticks() {{ cut -d' ' -f14-17 /proc/$pid/stat | tr ' ' +; }}
        sleep 20; before=$(ticks); sleep {IDLE_SECONDS}; echo $(($(ticks) - (before)))"
    );
    let percent = || on(test.worker(), &script).trim().parse::<f64>().unwrap() / IDLE_SECONDS as f64;
    let with = percent();
    edit_times(&test);
    annotation_times(&test);

    full_failover_times(&test);

    configure(&test, "Direct", false);
    sample("idle-without-probing", percent());
    sample("idle-with-probing", with);
    configure(&test, "Direct", true);
}

/// Each gateway has one idle pod on the worker. Only the prober's socket is counted.
#[test]
#[ignore = "make bench"]
fn an_idle_workers_probes() {
    let test = Test::start("probes");
    let count = format!(
        "port=$(ss -Hulpn | grep egress-pod-ag | awk '{{print $4}}' | cut -d: -f2)
        nft \"table ip probes {{ chain out {{ type filter hook output priority 0; udp sport $port counter; }}; }}\"
        sleep {PROBING_SECONDS}; nft list table ip probes | grep -oP 'packets \\K[0-9]+'; nft delete table ip probes"
    );
    for gateways in [0..1, 1..10] {
        for name in gateways.clone().map(|number| format!("gw{number}")) {
            test.start_pods(&[test.gateway(&name, json!({})), test.pod(&name, Some(&name))]);
        }
        sleep(SETTLING);
        let packets: f64 = on(test.worker(), &count).trim().parse().unwrap();
        assert!(packets > 0.0);
        sample(&format!("probes-{}", gateways.end), packets / PROBING_SECONDS as f64);
    }
}

/// Seconds from just before `kubectl apply` until the partner sees a running pod through that gateway.
fn time_to_egress(test: &Test, namespace: &str, gateway: &serde_json::Value) -> (f64, Ipv4Addr) {
    let start = Instant::now();
    test.apply(std::slice::from_ref(gateway));
    loop {
        if let Ok(seen) = test.try_seen_from_namespace(namespace) {
            return (start.elapsed().as_secs_f64(), seen);
        }
        assert!(start.elapsed() < Duration::from_secs(900));
    }
}

#[test]
#[ignore = "make bench"]
fn a_pruned_gateway_comes_back() {
    let test = Test::start("back");
    let gateway = test.gateway("gw", json!({}));
    test.start_pods(&[gateway.clone(), test.pod("pod", Some("gw"))]);
    let namespace = test.namespace_of("pod");
    let prune = || {
        test.kubectl(&["delete", "sgc/gw"]);
        eventually(|| require(test.try_seen_from_namespace(&namespace).is_err(), "it still gets through"));
    };
    prune();
    eventually(|| test.release_all());
    let set_pace = |factor: u8| {
        edit_fake("switches", |all| {
            (all["durationFactor"], all["throttling"]) = (json!(factor), json!(factor > 0))
        });
    };
    set_pace(1);
    sample("new-gateway", time_to_egress(&test, &namespace, &gateway).0);
    let prefix = test.prefix("gw");
    for _ in 0..EDITS {
        prune();
        let (time, seen) = time_to_egress(&test, &namespace, &gateway);
        assert!(prefix.contains(&seen));
        sample("pruned-gateway", time);
    }
    set_pace(0);
}
