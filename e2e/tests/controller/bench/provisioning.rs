//! From `kubectl apply` to provisioned, in real time, with Azure's recorded durations and its throttling.

use std::thread::sleep;
use std::time::{Duration, Instant};

use egress_e2e::cloud::{Switches, items};
use egress_e2e::seed::{Pool, PoolKind};
use http::Method;
use serde_json::{Value, json};

use super::sample;
use crate::cluster::*;

const DEADLINE: Duration = Duration::from_secs(1200);
const STAGES: [&str; 3] = ["AddressesReady", "LoadBalancerReady", "MachinesReady"];

fn provision(cluster: &Cluster, gateways: usize, pools: usize, instances: usize) {
    let pool_name = |index: usize| format!("pool{}", index % pools);
    for index in 0..pools {
        let pool = Pool { name: pool_name(index), ..Pool::for_lab(PoolKind::Uniform, instances) };
        pool.create(&mut cluster.cloud.lock()).unwrap();
    }
    cluster.cloud.lock().switches =
        Switches { duration_factor: 1.0, throttling: true, ..Switches::default() };
    let controller = cluster.controller(&["--leader-elect"], &[]);
    eventually(|| {
        cluster
            .try_get(&["lease", "-n", SYSTEM])
            .and_then(|all| require(all["items"][0].is_object(), "no leader"))
    });

    let start = Instant::now();
    let spread = |index| gateway(&format!("gw{index}"), json!({"gatewayNodepoolName": pool_name(index)}));
    cluster.apply(&Vec::from_iter((0..gateways).map(spread)));
    let is_provisioned = |gateway: &&Value| {
        STAGES.iter().all(|stage| condition(gateway, stage)["status"] == "True")
            && items(&gateway["status"]["nodes"]).iter().filter(|node| node["publicIp"].is_string()).count()
                == instances
    };
    loop {
        let path = format!("/apis/{GROUP_VERSION}/staticgatewayconfigurations");
        let all = cluster.request("admin", Method::GET, &path, &Value::Null).unwrap();
        let Some(late) = items(&all["items"]).iter().find(|gateway| !is_provisioned(gateway)) else { break };
        assert!(start.elapsed() < DEADLINE, "{late}");
        sleep(Duration::from_secs(1));
    }
    sample(&format!("provision-{gateways}"), start.elapsed().as_secs_f64());
    sample(&format!("controller-memory-{gateways}"), controller.peak_mebibytes());
}

/// Side by side, because each mostly waits.
#[test]
#[ignore = "make bench"]
fn one_ten_and_a_hundred_gateways() {
    let cases = [(1, 1, 1), (10, 1, 8), (100, 5, 8)].map(|case| (Cluster::start(1), case));
    std::thread::scope(|scope| {
        for (cluster, (gateways, pools, instances)) in &cases {
            scope.spawn(|| provision(cluster, *gateways, *pools, *instances));
        }
    });
}
