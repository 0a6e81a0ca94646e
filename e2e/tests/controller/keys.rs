//! Which nodes get a gateway's private key.

use base64::prelude::*;
use egress_common::names::key_secret;
use egress_common::sealing::NodeKey;
use egress_e2e::cloud::{items, text};
use serde_json::json;

use crate::cluster::*;

#[test]
fn a_node_gets_a_key_only_if_azure_lists_it_in_the_pool() {
    let cluster = Cluster::start(1);
    let _controller = cluster.controller(&[], &[]);
    cluster.apply(&[on_the_pool("gw")]);
    let gateway = cluster.await_provisioned("gw");
    let member = cluster.play_node(&gateway);
    // Its kubelet copies all that it can.
    let genuine = cluster.get(&format!("node/{member}"));
    cluster.apply(&[json!({
        "apiVersion": "v1", "kind": "Node", "metadata": {"name": "impostor", "labels": genuine["metadata"]["labels"]},
        "spec": {"providerID": cluster.pool.provider_id(0)},
    })]);

    let keys_of = |node: &str| {
        let own = NodeKey::generate();
        cluster.apply(&[json!({
            "apiVersion": GROUP_VERSION, "kind": "GatewayStatus", "metadata": {"name": node, "namespace": SYSTEM},
            "spec": {"nodePublicKey": own.public_key()},
        })]);
        eventually(|| {
            let report = cluster.try_get(&["gatewaystatus", node, "-n", SYSTEM])?;
            let keys = &report["status"]["keys"];
            require(keys["nodePublicKey"] == own.public_key(), &report)?;
            let opened = items(&keys["gateways"]).iter().map(|key| own.open(text(&key["sealed"])).unwrap());
            Ok(Vec::from_iter(opened.map(|key| BASE64_STANDARD.encode(key))))
        })
    };
    let secret =
        cluster.try_get(&["secret", &key_secret(text(&gateway["metadata"]["uid"])), "-n", SYSTEM]).unwrap();
    // The second time, the node has been reimaged and has a new key of its own.
    for _ in 0..2 {
        assert!(keys_of(&member) == [text(&secret["data"]["PrivateKey"])]);
    }
    assert!(keys_of("impostor").is_empty());
}
