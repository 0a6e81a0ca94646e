//! A pod as kube-egress-gateway leaves it. The end-to-end takeover runs on only one back end.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;

use egress_datapath::Backend;
use egress_datapath::pod::NetworkSpec;
use wireguard_control::{DeviceUpdate, Key, PeerConfigBuilder};

use crate::rig::*;

const BULK: usize = 1 << 16;

async fn steer_as_upstream(rig: &Rig, pod: &Pod, iptables: &str) {
    let (born_as, gateway) = (format!("wg{}", pod.id), pod.peer().unwrap());
    let control = if backend() == Backend::Kernel {
        ip(&rig.worker, &format!("link add {born_as} type wireguard")).await;
        wireguard_control::Backend::Kernel
    } else {
        let mut engine = UnixStream::connect(&rig.worker_wireguard.engine_socket).unwrap();
        writeln!(engine, "create {born_as}").unwrap();
        assert_eq!(BufReader::new(engine).lines().next().unwrap().unwrap(), "ok");
        wireguard_control::Backend::Userspace
    };
    let peer = PeerConfigBuilder::new(&Key::from_base64(&gateway.public_key.to_string()).unwrap());
    let update = DeviceUpdate::new()
        .set_private_key(Key::from_base64(&String::from(pod.spec.key.clone())).unwrap())
        .add_peer(peer.allow_all_ips().set_endpoint(gateway.endpoint.0));
    let name = born_as.parse().unwrap();
    rig.worker.run(move || Ok(update.apply(&name, control)?)).await.unwrap();
    ip(&rig.worker, &format!("link set {born_as} netns {} name wg0", pod.id)).await;
    let script = format!(
        "router=$(ip route show default | cut -d' ' -f3)
        ip link set wg0 mtu 1420 up; ip route flush dev eth0; ip route add $router dev eth0
        ip -4 route add 0.0.0.0/0 via inet6 fe80::1 dev wg0; ip route add default via $router table 8738
        ip rule add fwmark 8738 table 8738; echo 2 >/proc/sys/net/ipv4/conf/all/rp_filter
        {iptables} -t mangle -A PREROUTING -i eth0 -j MARK --set-mark 8738
        {iptables} -t mangle -A PREROUTING -j CONNMARK --save-mark
        {iptables} -t mangle -A OUTPUT -m connmark --mark 8738 -j CONNMARK --restore-mark"
    );
    sh(&pod.netns, &script).await;
}

#[test]
fn a_pod_keeps_its_key_and_its_connections_in_both_directions() {
    run(async |rig| {
        for iptables in ["iptables-nft", "iptables-legacy"] {
            let pod = rig.pod(PORT_A).await;
            rig.admit(&pod).await;
            steer_as_upstream(rig, &pod, iptables).await;
            serve(&pod.netns).await;
            let inbound = connect(&rig.network, pod.spec.address.into(), 7, PATIENCE).await.unwrap();
            let mut streams = [pod.open_echo().await, inbound];

            let (found, peer) = pod.sandbox.foreign_tunnel(pod.spec.address).await.unwrap().unwrap();
            assert_eq!((&found.key, peer, found.mtu), (&pod.spec.key, pod.peer(), 1420));
            let mut spec = NetworkSpec { mtu: found.mtu, ..pod.spec.clone() };
            for _ in 0..2 {
                pod.sandbox.take_over(&spec).await.unwrap();
            }
            assert_eq!(pod.seen_from(OUTSIDE).await.unwrap(), SECONDARY_A);
            let left = routing(&pod.netns).await + &sh(&pod.netns, &format!("{iptables} -t mangle -S")).await;
            assert!(["8738", "MARK", "inet6"].iter().all(|its| !left.contains(its)), "{left}");

            // Both have been silent, so only the takeover can have given them their paths.
            spec.egress.set_plan(Default::default()).unwrap();
            pod.sandbox.converge(&spec).await.unwrap();
            assert_eq!(pod.seen_from(OTHER_OUTSIDE).await.unwrap(), spec.address);
            for stream in &mut streams {
                echo(stream, BULK).await;
            }
        }
        assert_eq!(rig.leaked_packets().await, 0);
    });
}
