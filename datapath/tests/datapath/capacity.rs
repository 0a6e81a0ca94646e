//! The stated limits. They do not depend on the WireGuard back end.

use std::net::Ipv4Addr;

use ipnet::Ipv4Net;

use crate::rig::*;

#[test]
fn lists_of_8192_ranges_fit() {
    run(async |rig| {
        // None next to another, so that they cannot be merged.
        let apart = |first: u32| (0..8192).map(move |index| Ipv4Net::from(Ipv4Addr::from(first + index * 2)));
        let mut pod = rig.pod(PORT_A).await;
        let ending_at = |last: Ipv4Addr| apart(last.to_bits() - 8191 * 2);
        pod.steering.tunnelled = ending_at(OUTSIDE).chain([OTHER_OUTSIDE.into()]).map(Into::into).collect();
        pod.steering.direct = ending_at(OTHER_OUTSIDE).map(Into::into).collect();
        rig.intent.borrow_mut().forbidden = ending_at(OTHER_OUTSIDE).collect();
        rig.admit(&pod).await;
        pod.converge().await;

        assert!(pod.sandbox.is_converged(&pod.steering).await.unwrap());
        assert_eq!(rig.converge_gateway().await.steps, 0);
        assert_eq!(pod.seen_from(OUTSIDE).await.unwrap(), SECONDARY_A);
        assert_eq!(pod.seen_from(OTHER_OUTSIDE).await.unwrap(), pod.steering.address);
        assert_eq!(rig.leaked_packets().await, 0);
    });
}
