use serde_json::json;

use crate::cluster::*;

const LEASE: &str = "lease/0a299682.microsoft.com";
const LEADING: &str = "reconciling";

#[test]
fn only_the_holder_of_upstreams_lease_works() {
    let cluster = Cluster::start(1);
    let hold = |seconds: u32| {
        let spec = json!({"holderIdentity": "kube-egress-gateway", "leaseDurationSeconds": seconds});
        cluster.apply(&[json!({"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": {"name": "0a299682.microsoft.com", "namespace": SYSTEM}, "spec": spec})]);
    };
    hold(3600);
    cluster.apply(&[on_the_pool("a")]);
    let tracing = [("RUST_LOG", "info,kube_client=debug")];
    let mut replicas = vec![
        cluster.controller(&["--leader-elect"], &tracing),
        cluster.controller(&["--leader-elect=true"], &tracing),
    ];
    for replica in &replicas {
        eventually(|| {
            (replica.log().matches("requesting").count() >= 2)
                .then_some(())
                .ok_or("it has not asked twice".into())
        });
    }
    assert_eq!((cluster.calls(), cluster.kubectl(&["get", "gwlb", "-o", "name"])), (0, String::new()));

    hold(1);
    cluster.await_provisioned("a");
    replicas.sort_by_key(|replica| replica.log().contains(LEADING));
    let mut leader = replicas.pop().unwrap();
    assert!(leader.log().contains(LEADING) && !replicas[0].log().contains(LEADING));

    leader.terminate();
    cluster.apply(&[on_the_pool("b")]);
    cluster.await_provisioned("b");
}

#[test]
fn a_leader_that_loses_the_lease_stops_working_and_leads_again_without_a_restart() {
    let cluster = Cluster::start(1);
    let mut controller = cluster.controller(&["--leader-elect"], &[("RUST_LOG", "info,kube_client=debug")]);
    cluster.apply(&[on_the_pool("a")]);
    cluster.await_provisioned("a");

    let give_to = |holder: &str| {
        let spec = json!({"holderIdentity": holder, "leaseDurationSeconds": 3600});
        cluster.patch(&[LEASE, "-n", SYSTEM], json!({"spec": spec}));
    };
    give_to("usurper");
    let requests_since_loss = || {
        let log = controller.log();
        log.split_once("taken the leader's Lease").map(|(_, since)| since.matches("requesting").count())
    };
    eventually(|| require(requests_since_loss().is_some(), "it goes on without the Lease"));
    cluster.apply(&[on_the_pool("b")]);
    let (calls, requests) = (cluster.calls(), requests_since_loss().unwrap());
    eventually(|| require(requests_since_loss() >= Some(requests + 2), "it has not asked twice"));
    assert_eq!(cluster.calls(), calls);
    assert!(cluster.try_get(&["gwlb/b"]).is_err());

    give_to("");
    cluster.await_provisioned("b");
    assert!(!controller.has_failed());
}
