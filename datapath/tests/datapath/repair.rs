//! Damage is noticed by event, leaks nothing meanwhile, and is repaired.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::path::Path;

use egress_datapath::{Monitor, Netns};
use egress_model::Lookup;
use egress_model::pod::Inputs;
use futures::FutureExt;

use crate::rig::*;

const MASQUERADE: &str =
    "nft 'add table ip other; add chain ip other out { type nat hook postrouting priority 50; }
    add rule ip other out oifname uplink masquerade'";

fn has_fired(monitor: &mut Monitor) -> bool {
    monitor.changed().now_or_never().is_some()
}

/// Runs the script while a monitor is waiting, which it must wake.
async fn damage(netns: &Netns, script: &str) {
    let mut monitor = Monitor::open(netns).await.unwrap();
    let woken = tokio::spawn(async move { monitor.changed().await });
    sh(netns, script).await;
    tokio::time::timeout(PATIENCE, woken).await.expect(script).unwrap();
}

async fn repair_gateway(rig: &Rig) {
    let outcome = rig.converge_gateway().await;
    assert!(outcome.steps > 0 && outcome.failed.is_empty(), "{outcome:?}");
}

#[test]
fn a_pod_leaves_with_its_connections_without_a_pass_and_wakes_nobody() {
    run(async |rig| {
        let stays = rig.steered_pod(PORT_A).await;
        let flow = Flow::open(rig, &stays).await;
        let mut monitor = Monitor::open(&rig.inner()).await.unwrap().ignoring_new_host_routes();
        // The kernel reports a new link's carrier up to a second late, so the first try may not do.
        eventually("a departure wakes nobody", async || {
            let pod = rig.steered_pod(PORT_A).await;
            let (_stream, key) = (pod.open_echo().await, pod.spec.key.public_key());
            let open =
                async || rig.gateway.connections().await.unwrap().get(&SECONDARY_A).copied().unwrap_or(0);
            let before = open().await;
            monitor.expect_removal([pod.spec.address].into_iter());
            rig.gateway.evict(&[(PORT_A, [(key, pod.spec.address)].into())].into()).await.unwrap();
            assert!(open().await < before && !pod.reaches(OUTSIDE).await);
            rig.intent.borrow_mut().tunnels.get_mut(&PORT_A).unwrap().pods.remove(&key);
            assert_eq!(rig.converge_gateway().await.steps, 0);
            !has_fired(&mut monitor)
        })
        .await;
        flow.server_says(b"still there").await;
    });
}

#[test]
fn a_newcomer_gets_through_without_a_pass_and_wakes_nobody() {
    run(async |rig| {
        let earlier = rig.steered_pod(PORT_A).await;
        let mut monitor = Monitor::open(&rig.inner()).await.unwrap().ignoring_new_host_routes();
        // The kernel reports a new link's carrier up to a second late, so the first try may not do.
        eventually("a newcomer wakes nobody", async || {
            let pod = rig.pod(PORT_B).await;
            rig.enrol(&pod);
            let new = [(pod.spec.key.public_key(), pod.spec.address)].into();
            rig.gateway.admit(&[(PORT_B, new)].into()).await.unwrap();
            pod.converge().await;
            assert_eq!(pod.seen_from(OUTSIDE).await.unwrap(), SECONDARY_B);
            assert_eq!(rig.converge_gateway().await.steps, 0);
            !has_fired(&mut monitor)
        })
        .await;
        for verb in ["replace", "delete"] {
            ip(&rig.inner(), &format!("route {verb} {} dev host0", earlier.spec.address)).await;
            assert!(has_fired(&mut monitor), "{verb}");
        }
    });
}

/// An edit is planned from the last look, which the damage has outdated.
#[test]
fn damage_that_comes_with_an_edit_is_repaired_in_the_same_pass() {
    run(async |rig| {
        let mut pod = rig.steered_pod(PORT_A).await;
        // The kernel reports a new link's carrier up to a second late, which alone would bring a new look.
        for host in 1..=8 {
            let plan = RefCell::new(pod.plan().clone());
            let gateways =
                BTreeMap::from([(gateway_named(PORT_A), Lookup::Found(only_at(pod.peer().unwrap())))]);
            let agent =
                TestAgent::new(&pod, || Inputs { plan: plan.borrow().clone(), gateways: gateways.clone() });
            let (mut driver, mut environment) = agent.start().await;
            driver.reconcile(&mut environment).await;

            ip(&pod.netns, "route delete default table 8739").await;
            pod.add_direct(ipnet::Ipv4Net::from(Ipv4Addr::new(192, 0, 2, host)));
            plan.replace(pod.plan().clone());
            while driver.egress().plan != *plan.borrow() {
                driver.wait(&mut environment).await;
                driver.reconcile(&mut environment).await;
            }
            assert!(pod.sandbox.is_converged(&pod.spec).await.unwrap(), "edit {host}");
        }
    });
}

/// The server speaks first, which it can only if the gateway kept the connection.
async fn assert_lives(flow: &Flow, after: &str) {
    flow.server_says(after.as_bytes()).await;
    assert_eq!(flow.client_says(after.as_bytes()).await, flow.seen_as, "{after}");
}

#[test]
fn a_gateway_node_that_loses_either_table_leaks_nothing() {
    run(async |rig| {
        let host = &rig.gateway.host;
        sh(host, MASQUERADE).await;
        let pod = rig.steered_pod(PORT_A).await;
        let flow = Flow::open(rig, &pod).await;

        for script in ["nft delete table inet static-egress", "nft flush chain inet static-egress bypass-nat"]
        {
            damage(host, script).await;
            let before = expired_packets(host).await;
            // A connection that begins now must wait for the repair, and not fail.
            let waiting = pod.seen_from(OUTSIDE);
            let repair = async {
                eventually("the host refuses a packet", async || expired_packets(host).await > before).await;
                repair_gateway(rig).await;
            };
            assert_eq!(tokio::join!(async { waiting.await.unwrap() }, repair).0, SECONDARY_A);
            assert_lives(&flow, script).await;
        }

        damage(&rig.inner(), "nft flush ruleset").await;
        pod.send_to(OUTSIDE).await;
        eventually("the host drops it", async || {
            rig.gateway.counts().await.unwrap().untranslated_on_host > 0
        })
        .await;
        repair_gateway(rig).await;
        assert_eq!(pod.seen_from(OUTSIDE).await.unwrap(), SECONDARY_A);
        assert_eq!(rig.leaked_packets().await, 0);
    });
}

#[test]
fn a_gateway_nodes_links_routes_and_addresses_are_repaired_and_connections_live_on() {
    run(async |rig| {
        let host = &rig.gateway.host;
        sh(host, MASQUERADE).await;
        let pod = rig.steered_pod(PORT_A).await;
        let flow = Flow::open(rig, &pod).await;
        let inner = rig.inner();
        let cases = [
            (host, format!("ip route del {SECONDARY_A}")),
            (host, format!("ip address del {FRONTEND}/32 dev uplink")),
            (host, "iptables-nft -P FORWARD DROP".to_owned()),
            (host, "ip link set host-gateway down".to_owned()),
            (host, "ip link del host-gateway".to_owned()),
            (&inner, "echo 0 >/proc/sys/net/ipv4/ip_forward".to_owned()),
            (&inner, "ip -4 address flush dev host0".to_owned()),
            (&inner, format!("ip link set wg-{PORT_A} down")),
            (&inner, format!("ip link del wg-{PORT_A}")),
        ];
        for (netns, script) in &cases {
            damage(netns, script).await;
            pod.send_to(OUTSIDE).await;
            repair_gateway(rig).await;
            if script.contains("wg-") {
                pod.reconnect().await;
            } else if script.contains(&FRONTEND.to_string()) {
                // Kernel WireGuard forgets a source address that it could not use.
                flow.client_says(b"here").await;
            }
            assert_lives(&flow, script).await;
        }
        assert_eq!(rig.leaked_packets().await, 0);
    });
}

#[test]
fn a_deleted_gateway_namespace_is_made_again() {
    run(async |rig| {
        sh(&rig.gateway.host, MASQUERADE).await;
        let pod = rig.steered_pod(PORT_A).await;
        damage(&rig.gateway.host, "umount /run/netns/inner").await;
        pod.send_to(OUTSIDE).await;
        // The old namespace's ports come free a moment after it goes.
        eventually("all tunnels are back", async || rig.converge_gateway().await.failed.is_empty()).await;
        pod.reconnect().await;
        assert_eq!(pod.seen_from(OUTSIDE).await.unwrap(), SECONDARY_A);
        assert_eq!(rig.leaked_packets().await, 0);
    });
}

#[test]
fn a_pod_that_loses_any_one_thing_leaks_nothing_and_is_repaired() {
    run(async |rig| {
        let pod = rig.steered_pod(PORT_A).await;
        let cases = [
            "nft flush ruleset",
            "nft 'delete element inet static-egress direct4 { 10.244.0.0/16 }
                add element inet static-egress direct4 { 10.245.0.0/16 }'",
            "nft 'chain inet static-egress refuse { policy drop; }'",
            "ip rule del priority 32765",
            "ip route flush table 8739",
            "echo 1 >/proc/sys/net/ipv4/conf/all/rp_filter",
            "ip -4 address flush dev wg0",
            "ip link set wg0 down",
            "ip link del wg0",
        ];
        for script in cases {
            damage(&pod.netns, script).await;
            pod.send_to(OUTSIDE).await;
            assert!(!pod.sandbox.is_converged(&pod.spec).await.unwrap(), "{script}");
            assert!(pod.sandbox.converge(&pod.spec).await.unwrap() > 0, "{script}");
            assert_eq!(pod.seen_from(OUTSIDE).await.expect(script), SECONDARY_A);
        }
        assert!(pod.sandbox.is_converged(&pod.spec).await.unwrap());
        assert_eq!(rig.leaked_packets().await, 0);
    });
}

#[test]
fn a_monitor_sleeps_through_our_looking_and_other_tables_but_not_an_overflow() {
    run(async |rig| {
        let host = &rig.gateway.host;
        sh(host, "iptables-nft -P FORWARD DROP; iptables-legacy -P FORWARD DROP").await;
        let pod = rig.steered_pod(PORT_A).await;
        let mut monitors = Vec::new();
        for netns in [host, &rig.inner(), &pod.netns] {
            monitors.push(Monitor::open(netns).await.unwrap());
        }
        // The kernel reports a new link's carrier up to a second late, so the first try may not do.
        eventually("a pass wakes nobody", async || {
            assert_eq!(rig.converge_gateway().await.steps, 0);
            assert_eq!(pod.sandbox.converge(&pod.spec).await.unwrap(), 0);
            rig.gateway.counts().await.unwrap();
            sh(host, "nft 'add table ip other; add chain ip other idle; add rule ip other idle accept'")
                .await;
            monitors.iter_mut().map(has_fired).filter(|fired| *fired).count() == 0
        })
        .await;

        let flood = "for n in $(seq 4000); do echo add chain ip other c$n; done | nft -f -";
        sh(host, flood).await;
        assert!(has_fired(&mut monitors[0]));
        assert!(!has_fired(&mut monitors[0]));
    });
}

#[test]
fn a_run_of_nft_that_hangs_is_killed_and_holds_up_no_other_repair() {
    run(async |rig| {
        let (other, mut pod) = (rig.steered_pod(PORT_A).await, rig.pod(PORT_A).await);
        // No other test has this range, so its table is in no cache.
        pod.add_direct("100.99.98.0/24".parse::<ipnet::IpNet>().unwrap());
        let hang = r#"printf '#!/bin/sh\necho $$ >/run/nft.pid; exec sleep 999\n' >/run/nft; chmod +x /run/nft
            mount --bind /run/nft "$(command -v nft)""#;
        sh(&rig.worker, hang).await;
        let pid = || std::fs::read_to_string("/run/nft.pid").unwrap_or_default();
        let is_running = || !pid().is_empty() && Path::new("/proc").join(pid().trim()).exists();

        let repair = async {
            eventually("nft hangs", async || is_running()).await;
            ip(&other.netns, "route flush table 8739").await;
            assert!(other.sandbox.converge(&other.spec).await.unwrap() > 0);
        };
        let error = tokio::join!(pod.sandbox.converge(&pod.spec), repair).0.unwrap_err();
        assert!(format!("{error:#}").contains("nft did not end within"), "{error:#}");
        eventually("it has been killed", async || !is_running()).await;
    });
}
