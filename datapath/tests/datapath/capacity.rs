//! The stated limits. They do not depend on the WireGuard back end.

use std::net::Ipv4Addr;

use egress_model::pod::Permit;
use ipnet::Ipv4Net;

use crate::rig::*;

#[test]
fn lists_of_8192_ranges_fit() {
    run(async |rig| {
        // None next to another, so that they cannot be merged.
        let apart = |first: u32| (0..8192).map(move |index| Ipv4Net::from(Ipv4Addr::from(first + index * 2)));
        let mut pod = rig.pod(PORT_A).await;
        let ending_at = |last: Ipv4Addr| apart(last.to_bits() - 8191 * 2);
        pod.set_tunnelled(ending_at(OUTSIDE).chain([OTHER_OUTSIDE.into()]).collect());
        pod.plan().direct = ending_at(OTHER_OUTSIDE).collect();
        rig.intent.borrow_mut().forbidden = ending_at(OTHER_OUTSIDE).collect();
        rig.admit(&pod).await;
        pod.converge().await;

        assert!(pod.sandbox.is_converged(&pod.spec).await.unwrap());
        assert_eq!(rig.converge_gateway().await.steps, 0);
        assert_eq!(pod.seen_from(OUTSIDE).await.unwrap(), SECONDARY_A);
        assert_eq!(pod.seen_from(OTHER_OUTSIDE).await.unwrap(), pod.spec.address);
        assert_eq!(rig.leaked_packets().await, 0);
    });
}

#[test]
fn a_policy_of_5000_blocks_and_11000_ports_fits() {
    run(async |rig| {
        let mut pod = rig.steered_pod(PORT_A).await;
        let blocks = (0..5000).map(|index| Ipv4Net::from(Ipv4Addr::from(OUTSIDE.to_bits() - index * 2)));
        let ports = (0..11_000).map(|index| (6, 80 + index * 2..=80 + index * 2));
        pod.plan().permits =
            Some(vec![Permit { destinations: blocks.collect(), ports: Some(ports.collect()) }]);
        pod.converge().await;

        assert!(pod.sandbox.is_converged(&pod.spec).await.unwrap());
        assert_eq!(pod.seen_from(OUTSIDE).await.unwrap(), SECONDARY_A);
        assert!(connect(&pod.netns, OUTSIDE.into(), 7, SILENCE).await.is_err());
        assert!(!pod.reaches(OTHER_OUTSIDE).await);
    });
}
