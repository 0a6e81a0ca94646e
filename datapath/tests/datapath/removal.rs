//! What is left when a pod or the last gateway goes.

use egress_datapath::gateway::{Counts, Intent};
use egress_datapath::pod::discard;

use crate::rig::*;

#[test]
fn removal_leaves_the_pod_and_both_nodes_as_they_were() {
    run(async |rig| {
        let pod = rig.pod(PORT_A).await;
        let describe = async || {
            let mut all = Vec::new();
            for netns in [&pod.netns, &rig.worker, &rig.gateway.host] {
                all.push((routing(netns).await, nft(netns, "list ruleset").await, udp_sockets(netns).await));
            }
            (all, std::fs::read_dir("/run/netns").unwrap().count())
        };
        let before = describe().await;
        rig.admit(&pod).await;
        pod.converge().await;
        assert_ne!(routing(&pod.netns).await, before.0[0].0);

        pod.sandbox.remove().await.unwrap();
        rig.gateway.converge(&Intent::default()).await.unwrap();
        assert_eq!(describe().await, before);
        assert_eq!(rig.gateway.counts().await.unwrap(), Counts::default());
    });
}

#[test]
fn closing_keeps_the_leak_guard_or_puts_one_back() {
    run(async |rig| {
        let pod = rig.steered_pod(PORT_A).await;
        for before in ["true", "nft flush table inet static-egress"] {
            pod.converge().await;
            let orphan = Flow::open(rig, &pod).await;
            sh(&pod.netns, before).await;
            pod.sandbox.close().await.unwrap();
            pod.sandbox.close().await.unwrap();
            assert!(!routing(&pod.netns).await.contains("wg0"));
            let refused = orphan.client.send_to(b"late", (OUTSIDE, 9)).await.unwrap_err();
            assert_eq!(refused.kind(), std::io::ErrorKind::PermissionDenied);
        }
        assert_eq!(rig.leaked_packets().await, 0);
    });
}

#[test]
fn discarding_frees_what_a_crash_left_on_the_host_and_only_that() {
    run(async |rig| {
        let (pod, twin) = (rig.pod(PORT_A).await, namespace("twin").await);
        let id = |last: char| format!("{}{last}", "0".repeat(63));
        let address = pod.spec.address;
        let (pod, mut twin) = (
            rig.pod_in(pod.netns, &id('1'), address, PORT_A).await,
            rig.pod_in(twin, &id('2'), address, PORT_A).await,
        );
        twin.set_peer(None);
        rig.admit(&pod).await;
        pod.converge().await;
        let describe = async || (routing(&rig.worker).await, udp_sockets(&rig.worker).await);
        let before = describe().await;

        twin.converge().await;
        // Back to where, and what, it was before it was moved.
        sh(&twin.netns, "ip link set wg0 down netns worker name wg96f38cf03823b").await;
        assert_ne!(describe().await, before);
        for _ in 0..2 {
            discard(&rig.worker, &twin.id, &twin.spec.egress, &rig.worker_wireguard).await.unwrap();
        }
        eventually("the host is as it was", async || describe().await == before).await;
        assert_eq!(pod.seen_from(OUTSIDE).await.unwrap(), SECONDARY_A);
        assert_eq!(rig.leaked_packets().await, 0);
    });
}

#[test]
fn a_wg0_of_the_pods_own_is_neither_taken_nor_removed() {
    run(async |rig| {
        let pod = rig.pod(PORT_A).await;
        let make = match backend() {
            egress_datapath::Backend::Kernel => "ip link add wg0 type wireguard",
            egress_datapath::Backend::Userspace => "ip tuntap add wg0 mode tun",
        };
        sh(&pod.netns, make).await;
        let error = pod.sandbox.converge(&pod.spec).await.unwrap_err();
        assert!(error.to_string().contains("already has a link wg0"), "{error:#}");
        pod.sandbox.remove().await.unwrap();
        assert!(read(&pod.netns, "dev").await.contains("wg0"));
    });
}
