//! The network between the pod, the gateway and the server.

use std::collections::BTreeSet;
use std::io::ErrorKind;
use std::net::TcpListener;
use std::time::Duration;

use egress_datapath::Backend;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::rig::*;

const TEN_MEGABYTES: usize = 10_000_000;

#[test]
fn the_kernel_back_end_gives_each_flow_one_cpu_on_the_veth_unless_an_operator_has_chosen() {
    const CPUS: &str = "/sys/class/net/host-gateway/queues/rx-0/rps_cpus";
    run(async |rig| {
        let on_node = async |script: String| {
            sh(&rig.network, &format!("ip netns exec gateway sh -ec '{script}'")).await
        };
        let mask =
            async || on_node(format!("cat {CPUS}")).await.trim().trim_start_matches(['0', ',']).to_owned();
        let mounts = || std::fs::read_to_string("/proc/thread-self/mountinfo").unwrap();
        let sysfs =
            || Vec::from_iter(mounts().lines().filter(|line| line.contains(" /sys")).map(str::to_owned));
        let before = sysfs();
        rig.converge_gateway().await;
        assert_eq!(mask().await.is_empty(), backend() == Backend::Userspace);
        assert_eq!(sysfs(), before);

        on_node(format!("echo 1 >{CPUS}")).await;
        rig.steered_pod(PORT_A).await;
        assert_eq!(mask().await, "1");
    });
}

#[test]
fn ten_megabytes_pass_each_way_over_a_narrow_underlay_and_a_narrower_onward_hop() {
    run(async |rig| {
        let far = namespace("far").await;
        let narrow = "link set to-worker mtu 1400
            link set to-gateway mtu 1400
            link add to-far mtu 1300 up type veth peer uplink mtu 1300 netns far
            address add 192.0.2.1/24 dev to-far";
        ip(&rig.network, narrow).await;
        // The server does not give the narrow hop away, so the pod has to discover it.
        let uplink = format!(
            "link set uplink up\naddress add {FAR_OUTSIDE}/24 dev uplink\nroute add default via 192.0.2.1 advmss 1460"
        );
        ip(&far, &uplink).await;
        for node in [&rig.worker, &rig.gateway.host] {
            ip(node, "link set uplink mtu 1400").await;
        }
        serve(&far).await;
        let pod = rig.steered_pod(PORT_A).await;

        let flow = Flow::between(&pod.netns, &far, FAR_OUTSIDE).await;
        let mut datagram: Vec<u8> = (0..20_000).map(|index| (index % 251) as u8).collect();
        for number in 0..TEN_MEGABYTES / datagram.len() {
            datagram[..8].copy_from_slice(&(number as u64).to_be_bytes());
            flow.client_says(&datagram).await;
            flow.server_says(&datagram).await;
        }
        let mut stream = connect(&pod.netns, FAR_OUTSIDE.into(), 7, PATIENCE).await.unwrap();
        echo(&mut stream, TEN_MEGABYTES).await;
        assert!(sh(&pod.netns, &format!("ip route get {FAR_OUTSIDE}")).await.contains("mtu 1300"));
        assert_eq!(rig.leaked_packets().await, 0);
    });
}

#[test]
fn a_connection_lives_on_while_other_pods_and_gateways_come_and_go() {
    run(async |rig| {
        let pod = rig.steered_pod(PORT_A).await;
        let mut stream = pod.open_echo().await;
        echo(&mut stream, 1 << 16).await;
        rig.steered_pod(PORT_A).await;
        rig.intent.borrow_mut().tunnels.remove(&PORT_B);
        rig.converge_gateway().await;
        echo(&mut stream, 1 << 16).await;
        assert_eq!(rig.leaked_packets().await, 0);
    });
}

#[test]
fn ipv6_for_the_gateway_is_refused_and_other_ipv6_works() {
    run(async |rig| {
        let mut pod = rig.steered_pod(PORT_A).await;
        let refused = seen_from(&pod.netns, OUTSIDE_V6.into()).await.unwrap_err();
        assert_eq!(refused.kind(), ErrorKind::ConnectionRefused);
        let socket = pod.netns.run(|| Ok(std::net::UdpSocket::bind("[::]:0")?)).await.unwrap();
        assert_eq!(
            socket.send_to(b"query", (OUTSIDE_V6, 9)).unwrap_err().kind(),
            ErrorKind::PermissionDenied
        );
        serve(&pod.netns).await;
        let own: std::net::IpAddr = "fd00:244::2".parse().unwrap();
        assert!(seen_from(&rig.network, own).await.unwrap().is_ipv6());

        // The routes alone keep it in.
        nft(&pod.netns, "flush ruleset").await;
        assert!(connect(&pod.netns, OUTSIDE_V6.into(), 80, Duration::from_secs(1)).await.is_err());

        pod.add_direct(format!("{OUTSIDE_V6}/128").parse::<ipnet::IpNet>().unwrap());
        pod.converge().await;
        assert!(seen_from(&pod.netns, OUTSIDE_V6.into()).await.unwrap().is_ipv6());
    });
}

/// The rig's worker, gateway node and frontend are in three subnets.
#[test]
fn a_pool_in_its_own_subnet_gains_only_single_addresses() {
    run(async |rig| {
        let script = "ip -4 -o address | tr -s ' ' | cut -d' ' -f4; ip -4 route | cut -d' ' -f1";
        let describe =
            async || BTreeSet::from_iter(sh(&rig.gateway.host, script).await.lines().map(str::to_owned));
        let before = describe().await;
        let pod = rig.steered_pod(PORT_A).await;
        assert_eq!(pod.seen_from(OUTSIDE).await.unwrap(), SECONDARY_A);

        // `ip route` prints a /32 as a bare address.
        let added = [format!("{FRONTEND}/32"), SECONDARY_A.to_string(), SECONDARY_B.to_string()];
        assert_eq!(describe().await, before.into_iter().chain(added).collect());
        let inside = sh(&rig.inner(), script).await;
        assert!(inside.lines().all(|line| line.ends_with("/32") || !line.contains('/')), "{inside}");
        assert_eq!(rig.leaked_packets().await, 0);
    });
}

#[test]
fn a_server_that_speaks_first_is_heard_after_a_firewall_forgot_the_tunnel() {
    run(async |rig| {
        let firewall = "add table ip other; add chain ip other in { type filter hook input priority 0; }
            add rule ip other in iifname uplink meta l4proto udp ct state != established drop";
        nft(&rig.worker, firewall).await;
        let pod = rig.steered_pod(PORT_A).await;
        let listener = rig.network.run(|| Ok(TcpListener::bind((OUTSIDE, 81))?)).await.unwrap();
        let mut client = connect(&pod.netns, OUTSIDE.into(), 81, PATIENCE).await.unwrap();
        listener.set_nonblocking(true).unwrap();
        let (mut server, _) = tokio::net::TcpListener::from_std(listener).unwrap().accept().await.unwrap();

        // Until WireGuard has acknowledged the last data, its other timers would reopen the flow.
        let before = rig.counter("keepalives").await;
        eventually("the tunnel is idle", async || {
            // Each look is a process, which is dear under QEMU.
            tokio::time::sleep(Duration::from_secs(2)).await;
            rig.counter("keepalives").await > before
        })
        .await;
        flush_conntrack(&rig.worker).await;
        let is_known = async || read(&rig.worker, "nf_conntrack").await.contains(&format!("dport={PORT_A}"));
        assert!(!is_known().await);
        eventually("the pod's keepalive reopens the flow", is_known).await;

        server.write_u8(7).await.unwrap();
        assert_eq!(tokio::time::timeout(PATIENCE, client.read_u8()).await.unwrap().unwrap(), 7);
        assert_eq!(rig.leaked_packets().await, 0);
    });
}
