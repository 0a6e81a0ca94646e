//! Connections in conntrack zones, where a service mesh's DNS capture puts them.

use std::io::ErrorKind;

use tokio::io::AsyncReadExt;

use crate::rig::*;

#[test]
fn giving_a_tunnel_up_ends_its_connections_in_any_zone() {
    run(async |rig| {
        for zone in ["ct zone set 1", "ct zone set 2", "ct original zone set 3", "ct reply zone set 4"] {
            let pod = rig.steered_pod(PORT_A).await;
            // The pod cannot send a question mark on a flow that is remembered.
            let rules = format!(
                "table ip mesh {{
                    chain out {{ type filter hook output priority raw; {zone}; }}
                    chain in {{ type filter hook prerouting priority raw; {zone}; }}
                    chain tell {{ type filter hook output priority 10; ct state established meta l4proto udp @th,64,8 0x3f drop; }}
                }}"
            );
            nft(&pod.netns, &rules).await;
            let (flow, mut stream) = (Flow::open(rig, &pod).await, pod.open_echo().await);
            flow.server_says(b"welcome").await;
            let is_remembered =
                async || flow.client.send_to(b"?", flow.server.local_addr().unwrap()).await.is_err();
            assert!(is_remembered().await, "{zone}");

            pod.sandbox.reset_connections(pod.tunnel()).await.unwrap();
            assert!(!is_remembered().await, "{zone}");
            assert_eq!(stream.read(&mut [0]).await.unwrap_err().kind(), ErrorKind::ConnectionReset, "{zone}");
        }
    });
}
