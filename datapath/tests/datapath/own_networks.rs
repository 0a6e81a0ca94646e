//! A pod that runs containers of its own behind a bridge, as Docker does.

use std::net::Ipv4Addr;

use egress_model::pod::{Tunnel, TunnelId};
use egress_model::wireguard::{Endpoint, Peer};

use crate::rig::*;

const BRIDGE: Ipv4Addr = Ipv4Addr::new(172, 17, 0, 1);
const CONTAINER: Ipv4Addr = Ipv4Addr::new(172, 17, 0, 2);

#[test]
fn its_containers_reach_the_pod_and_leave_by_the_gateway_each_connection_on_its_own_tunnel() {
    run(async |rig| {
        let mut pod = rig.steered_pod(PORT_A).await;
        let container = namespace("container").await;
        let bridge = format!(
            "link add docker0 up type veth peer eth0 netns container\naddress add {BRIDGE}/16 dev docker0"
        );
        ip(&pod.netns, &bridge).await;
        let inside =
            format!("link set eth0 up\naddress add {CONTAINER}/16 dev eth0\nroute add default via {BRIDGE}");
        ip(&container, &inside).await;
        let masquerade = "table ip docker { chain out { type nat hook postrouting priority 100
            ip saddr 172.17.0.0/16 oifname != docker0 masquerade; }; }";
        nft(&pod.netns, masquerade).await;
        serve(&container).await;
        ip(
            &pod.netns,
            &format!("route add 0.0.0.0/1 via {CONTAINER}\nroute add 128.0.0.0/1 via {CONTAINER}"),
        )
        .await;
        pod.converge().await;

        assert_eq!(pod.seen_from(CONTAINER).await.unwrap(), BRIDGE);
        assert_eq!(seen_from(&container, OUTSIDE.into()).await.unwrap(), SECONDARY_A);
        let mut open = connect(&container, OUTSIDE.into(), 7, PATIENCE).await.unwrap();
        echo(&mut open, 1 << 16).await;

        // New connections now go to a node that never answers.
        let (gateway, old) = (gateway_named(PORT_A), pod.peer().unwrap());
        let new = Some(Peer { endpoint: Endpoint::new(FRONTEND, 9), ..old });
        pod.spec.egress.tunnels = [
            (pod.tunnel(), Tunnel::Draining { gateway: gateway.clone(), peer: old }),
            (TunnelId(1), Tunnel::Active { gateway, peer: new }),
        ]
        .into();
        pod.sandbox.converge(&pod.spec).await.unwrap();
        echo(&mut open, 1 << 16).await;
        assert!(connect(&container, OUTSIDE.into(), 80, SILENCE).await.is_err());

        sh(&pod.netns, "ip route flush via 172.17.0.2; ip route flush table 8739").await;
        assert!(connect(&container, OUTSIDE.into(), 80, SILENCE).await.is_err());
        assert_eq!(rig.leaked_packets().await, 0);
    });
}
