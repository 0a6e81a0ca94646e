//! A pod that is ready before its gateway is.

use crate::rig::*;

#[test]
fn the_handshake_is_retried_until_the_gateway_has_the_key() {
    run(async |rig| {
        let pod = rig.pod(PORT_A).await;
        rig.converge_gateway().await;
        pod.sandbox.converge(&pod.spec).await.unwrap();
        let admit_late = async {
            while rig.counter("handshakes").await < 2 {}
            assert!(!pod.sandbox.has_handshake(pod.tunnel()).await.unwrap());
            rig.admit(&pod).await;
        };
        tokio::join!(pod.converge(), admit_late);
        assert_eq!(pod.seen_from(OUTSIDE).await.unwrap(), SECONDARY_A);
        assert_eq!(rig.leaked_packets().await, 0);
    });
}

#[test]
fn a_pod_whose_flow_leads_nowhere_tries_another_port() {
    run(async |rig| {
        let mut pod = rig.pod(PORT_A).await;
        rig.admit(&pod).await;
        let peer = pod.peer();
        pod.set_peer(None);
        pod.converge().await;
        let sockets = udp_sockets(&rig.worker).await;
        let (_, port) = sockets[0].split_once(':').unwrap();
        nft(&rig.network, &format!("add rule ip leak_check watch ip saddr {WORKER} udp sport 0x{port} drop"))
            .await;

        pod.set_peer(peer);
        tokio::time::timeout(PATIENCE, pod.converge()).await.expect("the pod kept its port");
        assert_eq!(pod.seen_from(OUTSIDE).await.unwrap(), SECONDARY_A);
        assert!(pod.sandbox.is_converged(&pod.spec).await.unwrap());
        assert_eq!(rig.leaked_packets().await, 0);
    });
}
