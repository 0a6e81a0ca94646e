//! Addresses that change hands.

use std::net::Ipv4Addr;

use egress_model::wireguard::PrivateKey;

use crate::rig::*;

/// Whether the pod hears a server that writes to where it once saw the pod.
async fn is_heard(rig: &Rig, pod: &Pod, old: &Flow) -> bool {
    let fresh = Flow::open(rig, pod).await;
    old.server.send_to(b"secret", old.seen_as).await.unwrap();
    // It would have come before these, by the same way.
    fresh.server_says(b"one").await;
    fresh.server_says(b"two").await;
    old.client.try_recv(&mut [0; 16]).is_ok()
}

/// The new pod is the old namespace with a new key, so it listens on the old pod's very port.
#[test]
fn a_recycled_address_inherits_no_connection() {
    run(async |rig| {
        let (mut pod, bystander) = (rig.steered_pod(PORT_A).await, rig.steered_pod(PORT_A).await);
        for (port, secondary) in [(PORT_A, SECONDARY_A), (PORT_B, SECONDARY_B)] {
            let (old, unrelated) = (Flow::open(rig, &pod).await, Flow::open(rig, &bystander).await);
            assert!(is_heard(rig, &pod, &old).await);

            pod.spec.key = PrivateKey::generate();
            pod.port = port;
            pod.set_peer(Some(rig.gateway_at(port)));
            rig.admit(&pod).await;
            pod.reconnect().await;
            assert!(!is_heard(rig, &pod, &old).await, "inherited at port {port}");
            assert_eq!(pod.seen_from(OUTSIDE).await.unwrap(), secondary);
            unrelated.server_says(b"still there").await;
        }
        assert_eq!(rig.leaked_packets().await, 0);
    });
}

#[test]
fn flows_move_to_a_new_secondary_address_and_the_old_one_is_never_used_again() {
    run(async |rig| {
        let pod = rig.steered_pod(PORT_A).await;
        let flow = Flow::open(rig, &pod).await;
        let assign =
            |port, secondary| rig.intent.borrow_mut().tunnels.get_mut(&port).unwrap().secondary = secondary;

        // First one that another gateway had, and then one that is new.
        for (own, others) in [(SECONDARY_B, SECONDARY_A), (Ipv4Addr::new(10, 0, 2, 30), SECONDARY_A)] {
            assign(PORT_A, own);
            assign(PORT_B, others);
            rig.converge_gateway().await;
            let before = rig.counter("from-a").await;
            assert_eq!(flow.client_says(&own.octets()).await.ip(), own);
            assert_eq!(pod.seen_from(OUTSIDE).await.unwrap(), own);
            assert_eq!(rig.counter("from-a").await, before);
        }
        assert!(!routing(&rig.inner()).await.contains(&SECONDARY_B.to_string()));
        assert_eq!(rig.leaked_packets().await, 0);
    });
}
