//! Other software's nftables tables, and the versions of `nft` that make and list them.

use std::net::Ipv4Addr;
use std::path::PathBuf;

use egress_datapath::gateway::{Controls, Intent};
use egress_model::sharing::Limits;

use crate::rig::*;

const VERSIONS: [&str; 3] = ["0.9.8", "1.0.6", "1.1.3"];

/// The kinds of set that crash an older `nft`, and a chain that needs our accept rules.
const OTHERS: &str = "{
    set addresses { type ipv4_addr; elements = { 192.0.2.1 }; }
    set pairs { type ipv4_addr . inet_service; elements = { 192.0.2.1 . 80 }; }
    counter packets_seen {}
    chain forward { type filter hook forward priority 10; policy drop; ct state vmap { invalid : drop, related : accept }; }
}";

/// Puts `program` in the place of `nft` for the calling test alone.
async fn replace_nft(rig: &Rig, program: &str) {
    sh(&rig.network, &format!("mount --bind {program} $(command -v nft)")).await;
}

/// Tests share a process, which compiles no table twice. So each needs tables of its own.
async fn pod_with_unique_tables(rig: &Rig, number: u8) -> Pod {
    let address = Ipv4Addr::new(10, 0, 3, 100 + number);
    rig.intent.borrow_mut().tunnels.get_mut(&PORT_B).unwrap().frontend = address;
    let limits =
        Limits { connections: Some(9), new_connections_a_second: Some(9), bytes_a_second: Some(1 << 20) };
    rig.intent.borrow_mut().controls =
        Controls { is_fair: true, is_tracked: true, limits: [(PORT_A, limits)].into() };
    let mut pod = rig.pod(PORT_A).await;
    pod.add_direct(ipnet::Ipv4Net::from(address));
    pod
}

async fn assert_works_and_has_converged(rig: &Rig, pod: &Pod) {
    rig.admit(pod).await;
    pod.converge().await;
    assert_eq!(pod.seen_from(OUTSIDE).await.unwrap(), SECONDARY_A);
    let outcome = rig.converge_gateway().await;
    assert_eq!((outcome.steps, outcome.lacking), (0, None));
    let reopened = rig.pod_in(pod.netns.clone(), &pod.id, pod.spec.address, pod.port).await;
    assert!(reopened.sandbox.is_converged(&pod.spec).await.unwrap());
    assert_eq!(rig.gateway.counts().await.unwrap().tunnels["wg-6000"].new_connections, 1);
}

fn works_beside_every_version(ours: &'static str, number: u8) {
    let Some(folder) = std::env::var_os("NFT_VERSIONS").map(PathBuf::from) else {
        return eprintln!("skipped: NFT_VERSIONS does not name the folder that `e2e/lab nft` prints");
    };
    run(async move |rig| {
        let program = |version: &str| folder.join(format!("nft-{version}")).display().to_string();
        let pod = pod_with_unique_tables(rig, number).await;
        let shared = [&rig.gateway.host, &pod.netns];
        // Oldest first, because none can work beside a newer one's table.
        for netns in shared {
            for version in VERSIONS {
                sh(netns, &format!("{} 'table inet v{version} {OTHERS}'", program(version))).await;
            }
        }
        replace_nft(rig, &program(ours)).await;
        assert_works_and_has_converged(rig, &pod).await;

        let deletions = VERSIONS.map(|version| format!("delete table inet v{version}")).join(";");
        for netns in shared {
            sh(netns, &format!("{} '{deletions}'", program("1.1.3"))).await;
        }
        let expected = [
            (&rig.gateway.host, "ip daddr @secondaries notrack"),
            (&rig.inner(), "\"wg-6000\" : 10.0.2.20"),
            (&pod.netns, "ip daddr @tunnelled4 ip daddr != @direct4"),
        ];
        for (netns, text) in expected {
            for version in VERSIONS {
                let listing = sh(netns, &format!("{} list ruleset", program(version))).await;
                assert!(listing.contains(text), "{version}: {listing}");
            }
        }
    });
}

#[test]
fn with_1_0_6_we_work_beside_every_versions_tables_and_every_version_lists_ours() {
    works_beside_every_version("1.0.6", 0);
}

#[test]
fn with_1_1_3_we_work_beside_every_versions_tables_and_every_version_lists_ours() {
    works_beside_every_version("1.1.3", 1);
}

/// Nearly every command makes `nft` load all the chains and sets of its namespace.
#[test]
fn nft_is_never_run_where_it_would_load_other_softwares_tables() {
    run(async |rig| {
        let (pod, host) = (pod_with_unique_tables(rig, 2).await, &rig.gateway.host);
        let services = String::from_iter((0..500).map(|number| format!("chain service-{number} {{}}\n")));
        nft(host, &format!("table ip proxy {{\n{services}}}\ntable ip other {OTHERS}")).await;
        nft(&pod.netns, &format!("table inet other {OTHERS}")).await;
        let script = r#"cp $(command -v nft) /run/real-nft
            printf '#!/bin/sh\n[ -z "$(/run/real-nft list tables)" ] && exec /run/real-nft "$@"\n' >/run/wary-nft
            chmod +x /run/wary-nft"#;
        sh(host, script).await;
        replace_nft(rig, "/run/wary-nft").await;

        assert_works_and_has_converged(rig, &pod).await;
        pod.sandbox.remove().await.unwrap();
        rig.gateway.converge(&Intent::default()).await.unwrap();
        for netns in [host, &pod.netns] {
            assert!(!sh(netns, "/run/real-nft list ruleset").await.contains("static-egress"));
        }
    });
}
