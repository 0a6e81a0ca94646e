//! Changing where a running pod's traffic goes.

use std::cell::RefCell;

use egress_datapath::pod::PodNetns;
use egress_model::pod::{Egress, EgressPlan};
use ipnet::Ipv4Net;

use crate::rig::*;

const BULK: usize = 1 << 17;

/// The same destinations, for the gateway on that port.
fn with_gateway(plan: &EgressPlan, port: u16) -> EgressPlan {
    EgressPlan { rules: vec![all_but(port, &[])], ..plan.clone() }
}

async fn change_plan(agent: &TestAgent<'_>, wanted: &RefCell<EgressPlan>, plan: EgressPlan) {
    wanted.replace(plan.clone());
    eventually("the plan is in force", async || agent.egress().plan == plan).await;
}

#[test]
fn each_connection_keeps_its_path_while_the_pod_joins_changes_and_leaves_gateways() {
    run(async |rig| {
        let mut pod = rig.pod(PORT_A).await;
        let (own, Egress { plan, .. }) = (pod.spec.address, std::mem::take(&mut pod.spec.egress));
        serve(&pod.netns).await;
        let open = async || {
            let mut stream = connect(&pod.netns, OTHER_OUTSIDE.into(), 7, PATIENCE).await.unwrap();
            echo(&mut stream, 1).await;
            (stream, Flow::between(&pod.netns, &rig.network, OTHER_OUTSIDE).await)
        };
        let (first, flow) = open().await;
        flow.client.connect(flow.server.local_addr().unwrap()).await.unwrap();
        let mut others = vec![
            connect(&pod.netns, OUTSIDE_V6.into(), 7, PATIENCE).await.unwrap(),
            connect(&rig.network, own.into(), 7, PATIENCE).await.unwrap(),
        ];
        let mut open_ones = vec![(first, flow)];
        assert!(pod.sandbox.keep_open_connections().await.unwrap());
        rig.admit(&pod).await;
        rig.admit_also(&pod, PORT_B).await;

        let wanted = RefCell::new(EgressPlan::default());
        let agent = TestAgent::new(&pod, || rig.inputs(&wanted.borrow()));
        let changes = async {
            for (plan, expected) in [
                (plan.clone(), SECONDARY_A),
                (EgressPlan { direct: plan.direct.with(Ipv4Net::from(OTHER_OUTSIDE)), ..plan.clone() }, own),
                (with_gateway(&plan, PORT_B), SECONDARY_B),
                (EgressPlan::default(), own),
            ] {
                change_plan(&agent, &wanted, plan).await;
                assert!(!pod.sandbox.keep_open_connections().await.unwrap());
                for (stream, flow) in &mut open_ones {
                    echo(stream, BULK).await;
                    assert_eq!(flow.client_says(expected.to_string().as_bytes()).await, flow.seen_as);
                }
                for stream in &mut others {
                    echo(stream, BULK).await;
                }
                assert_eq!(pod.seen_from(OTHER_OUTSIDE).await.unwrap(), expected);
                let (stream, flow) = open().await;
                flow.server_says(b"answered").await;
                open_ones.push((stream, flow));
            }
        };
        tokio::select! {
            () = changes => {}
            () = agent.run() => {}
        }

        // The first gateway lets the pod go, and the second does not notice.
        rig.intent.borrow_mut().tunnels.get_mut(&PORT_A).unwrap().pods.clear();
        rig.converge_gateway().await;
        let left = rig.gateway.connections().await.unwrap();
        assert!(!left.contains_key(&SECONDARY_A) && left.contains_key(&SECONDARY_B), "{left:?}");
        let (stream, flow) = &mut open_ones[3];
        flow.server_says(b"still here").await;
        echo(stream, BULK).await;
    });
}

#[test]
fn an_edit_of_ranges_leaves_the_rules_alone_unless_they_are_damaged() {
    run(async |rig| {
        let mut pod = rig.steered_pod(PORT_A).await;
        let (netns, tunnelled) = (pod.netns.clone(), pod.spec.egress.plan.clone());
        let direct =
            EgressPlan { direct: tunnelled.direct.with(Ipv4Net::from(OTHER_OUTSIDE)), ..tunnelled.clone() };
        let rules = async |options| {
            sh(&netns, &format!("nft {options} list chain inet static-egress follow-mark")).await
        };
        let (numbered, plain) = (rules("--handle").await, rules("").await);

        pod.spec.egress.plan = direct;
        pod.converge().await;
        assert_eq!(pod.seen_from(OTHER_OUTSIDE).await.unwrap(), pod.spec.address);
        assert_eq!(rules("--handle").await, numbered);
        let fresh = PodNetns::new(&rig.worker, &netns, &pod.id, &rig.worker_wireguard);
        assert!(fresh.is_converged(&pod.spec).await.unwrap());

        nft(&netns, "flush chain inet static-egress follow-mark").await;
        pod.spec.egress.plan = tunnelled;
        pod.sandbox.converge(&pod.spec).await.unwrap();
        assert_eq!(rules("").await, plain);
        assert_eq!(pod.seen_from(OTHER_OUTSIDE).await.unwrap(), SECONDARY_A);
    });
}

#[test]
fn a_flow_that_is_never_answered_survives_a_change_to_a_gateway_on_the_same_node() {
    run(async |rig| {
        let pod = rig.steered_pod(PORT_A).await;
        let flow = Flow::open(rig, &pod).await;
        rig.admit_also(&pod, PORT_B).await;
        let wanted = RefCell::new(pod.spec.egress.plan.clone());
        let agent = TestAgent::new(&pod, || rig.inputs(&wanted.borrow()));
        tokio::select! {
            () = change_plan(&agent, &wanted, with_gateway(&pod.spec.egress.plan, PORT_B)) => {}
            () = agent.run() => {}
        }
        assert_eq!(pod.seen_from(OUTSIDE).await.unwrap(), SECONDARY_B);
        assert_eq!(flow.client_says(b"later").await, flow.seen_as);
    });
}

/// As Istio does it: all TCP is redirected, except what the proxy's group sends.
#[test]
fn what_a_sidecar_redirects_and_sends_on_leaves_by_the_gateway() {
    run(async |rig| {
        let pod = rig.steered_pod(PORT_A).await;
        let redirect = "iptables-nft -t nat -N ISTIO_OUTPUT
            iptables-nft -t nat -A OUTPUT -p tcp -j ISTIO_OUTPUT
            iptables-nft -t nat -A ISTIO_OUTPUT -m owner --gid-owner 1337 -j RETURN
            iptables-nft -t nat -A ISTIO_OUTPUT -p tcp -j REDIRECT --to-ports 15001";
        sh(&pod.netns, redirect).await;
        let listener = pod.netns.run(|| Ok(std::net::TcpListener::bind("0.0.0.0:15001")?)).await.unwrap();
        let proxy = pod.netns.run(move || {
            nix::unistd::setfsgid(1337.into());
            let mut upstream = std::net::TcpStream::connect((OUTSIDE, 80))?;
            Ok(std::io::copy(&mut upstream, &mut listener.accept()?.0)?)
        });
        // Nothing answers on this port, so only the proxy can.
        let (seen, copied) = tokio::join!(seen_at_port(&pod.netns, OUTSIDE.into(), 81), proxy);
        assert!(seen.unwrap() == SECONDARY_A && copied.unwrap() > 0);
        assert_eq!(rig.leaked_packets().await, 0);
    });
}
