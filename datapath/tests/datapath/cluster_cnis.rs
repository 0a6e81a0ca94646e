//! The pod networks that clusters' own CNIs make, without their eBPF programs and policies.

use std::net::Ipv4Addr;

use crate::rig::*;

struct Cni {
    /// Also names the pod's namespace and the host's end of its veth.
    name: &'static str,
    pod_link: &'static str,
    address: Ipv4Addr,
    proxy_arp: bool,
    on_node: &'static str,
    in_pod: &'static str,
}

const CNIS: [Cni; 5] = [
    // Azure CNI in transparent mode, with the pod in the node's subnet.
    Cni {
        name: "azvsubnet",
        pod_link: "eth0",
        address: Ipv4Addr::new(10, 0, 1, 50),
        proxy_arp: true,
        on_node: "link set azvsubnet address aa:aa:aa:aa:aa:aa
            route add 10.0.1.50 dev azvsubnet",
        in_pod: "address add 10.0.1.50/24 dev eth0
            route del 10.0.1.0/24 dev eth0
            route add 169.254.1.1 dev eth0
            route add default via 169.254.1.1
            neighbor add 169.254.1.1 lladdr aa:aa:aa:aa:aa:aa dev eth0 nud permanent",
    },
    Cni {
        name: "azvoverlay",
        pod_link: "eth0",
        address: Ipv4Addr::new(10, 244, 1, 50),
        proxy_arp: true,
        on_node: "link set azvoverlay address aa:aa:aa:aa:aa:aa
            route add 10.244.1.50 dev azvoverlay",
        in_pod: "address add 10.244.1.50/16 dev eth0
            route del 10.244.0.0/16 dev eth0
            route add 169.254.1.1 dev eth0
            route add default via 169.254.1.1
            neighbor add 169.254.1.1 lladdr aa:aa:aa:aa:aa:aa dev eth0 nud permanent",
    },
    // Cilium.
    Cni {
        name: "lxc1",
        pod_link: "eth0",
        address: Ipv4Addr::new(10, 244, 2, 50),
        proxy_arp: false,
        on_node: "link add cilium_host up type veth peer cilium_net
            link set cilium_net up
            address add 10.244.2.1/32 dev cilium_host
            route add 10.244.2.50 dev lxc1",
        in_pod: "address add 10.244.2.50/32 dev eth0
            route add 10.244.2.1 dev eth0 scope link
            route add default via 10.244.2.1 mtu 1450",
    },
    // Calico, asked for another name than the usual one.
    Cni {
        name: "cali1",
        pod_link: "net1",
        address: Ipv4Addr::new(10, 244, 3, 50),
        proxy_arp: true,
        on_node: "link set cali1 address ee:ee:ee:ee:ee:ee
            route add 10.244.3.50 dev cali1",
        in_pod: "address add 10.244.3.50/32 dev net1
            route add 169.254.1.1 dev net1 scope link
            route add default via 169.254.1.1",
    },
    // kubenet.
    Cni {
        name: "veth1",
        pod_link: "eth0",
        address: Ipv4Addr::new(10, 244, 4, 50),
        proxy_arp: false,
        on_node: "link add cbr0 up type bridge
            link set veth1 master cbr0
            address add 10.244.4.1/24 dev cbr0",
        in_pod: "address add 10.244.4.50/24 dev eth0
            route add default via 10.244.4.1",
    },
];

const FIRST_NODE_PORT: u16 = 30000;

async fn add(rig: &Rig, cni: &Cni) -> Pod {
    let Cni { name, pod_link, on_node, in_pod, .. } = cni;
    let netns = namespace(name).await;
    ip(&rig.worker, &format!("link add {name} up type veth peer {pod_link} netns {name}\n{on_node}")).await;
    ip(&netns, &format!("link set {pod_link} up\n{in_pod}")).await;
    if cni.proxy_arp {
        sysctl(&rig.worker, &format!("ipv4/conf/{name}/proxy_arp"), "1").await;
        sysctl(&rig.worker, &format!("ipv4/neigh/{name}/proxy_delay"), "0").await;
    }
    sysctl(&netns, &format!("ipv4/conf/{pod_link}/rp_filter"), "1").await;
    serve(&netns).await;
    let mut pod = rig.pod_in(netns, name, cni.address, PORT_A).await;
    pod.add_direct(ipnet::Ipv4Net::from(LINK_LOCAL));
    pod
}

async fn assert_answers_udp(rig: &Rig, pod: &Pod) {
    let client = udp(&rig.network, OTHER_OUTSIDE).await;
    let server = udp(&pod.netns, Ipv4Addr::UNSPECIFIED).await;
    let service = (pod.spec.address, server.local_addr().unwrap().port()).into();
    let caller = deliver(b"question", &client, service, &server).await;
    assert_eq!(deliver(b"answer", &server, caller, &client).await, service);
}

/// Neither the node nor the client is among the pod's direct ranges, so replies to them
/// would take the tunnel if they were routed like anything else.
#[test]
fn every_cni_has_gateway_direct_and_inbound_traffic_and_is_left_as_it_was() {
    run(async |rig| {
        let node_ports = CNIS.iter().zip(FIRST_NODE_PORT..).map(|(cni, port)| {
            format!("add rule ip node in ip daddr {WORKER} tcp dport {port} dnat to {}:80\n", cni.address)
        });
        let nat = format!(
            "add table ip node
            add chain ip node out {{ type nat hook postrouting priority 100; }}
            add rule ip node out ip saddr 10.244.0.0/16 ip daddr != 10.244.0.0/16 masquerade
            add chain ip node in {{ type nat hook prerouting priority -100; }}
            {}",
            String::from_iter(node_ports)
        );
        nft(&rig.worker, &nat).await;
        // Azure's network knows which node has a pod's address.
        ip(&rig.network, &format!("route add {} via {WORKER} src {OTHER_OUTSIDE}", CNIS[0].address)).await;
        let mut pods = Vec::new();
        for cni in &CNIS {
            pods.push(add(rig, cni).await);
        }
        pods.iter().for_each(|pod| rig.enrol(pod));
        rig.converge_gateway().await;

        for ((Cni { name, address, .. }, pod), node_port) in CNIS.iter().zip(&pods).zip(FIRST_NODE_PORT..) {
            let before = routing(&pod.netns).await;
            let ordinary = pod.seen_from(LINK_LOCAL).await.expect(name);
            assert_eq!(ordinary, if *name == "azvsubnet" { *address } else { WORKER });

            pod.converge().await;
            assert_eq!(pod.seen_from(OUTSIDE).await.expect(name), SECONDARY_A);
            assert_eq!(pod.seen_from(LINK_LOCAL).await.expect(name), ordinary);
            seen_from(&rig.worker, (*address).into()).await.expect(name);
            assert_eq!(seen_from(&rig.network, (*address).into()).await.expect(name), OTHER_OUTSIDE);
            seen_at_port(&rig.network, WORKER.into(), node_port).await.expect(name);
            assert_answers_udp(rig, pod).await;
            // Having been called by a host gives the pod no direct way to it.
            assert_eq!(pod.seen_from(OTHER_OUTSIDE).await.expect(name), SECONDARY_A);

            pod.sandbox.remove().await.unwrap();
            assert_eq!(routing(&pod.netns).await, before, "{name}");
            assert_eq!(nft(&pod.netns, "list ruleset").await, "", "{name}");
            assert_eq!(pod.seen_from(OTHER_OUTSIDE).await.expect(name), ordinary);
        }
        assert_eq!(rig.leaked_packets().await, 0);
    });
}
