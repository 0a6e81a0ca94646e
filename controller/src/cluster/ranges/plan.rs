//! What to publish, from the readings of every source.

use std::collections::BTreeSet;

use egress_common::api::Reason;
use egress_common::cache::Objects;
use egress_common::conditions::Condition;
use ipnet::IpNet;

use super::PodNetwork;

/// The longest list that the data path is tested with.
const MAX_RANGES: usize = 8192;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Published {
    pub ranges: Vec<IpNet>,
    pub api_server: Vec<IpNet>,
}

/// The ranges that one source gives.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Reading {
    pub ranges: Vec<IpNet>,
    /// The names of the objects that were read, if the source keeps them.
    pub names: BTreeSet<String>,
    /// Why some may be missing.
    pub error: Option<String>,
}

impl Reading {
    pub fn failed(error: String) -> Self {
        Self { error: Some(error), ..Self::default() }
    }

    pub fn of<T>(objects: &Objects<T>, kind: &str, ranges: impl Fn(&T) -> &Vec<IpNet>) -> Self {
        let malformed = objects.malformed.iter().next();
        Self {
            ranges: IpNet::aggregate(&objects.valid.values().flat_map(ranges).copied().collect()),
            names: BTreeSet::new(),
            error: malformed.map(|(key, error)| format!("The {kind} {} cannot be read: {error}", key.name)),
        }
    }
}

/// The lists, and what to tell the user about them.
pub fn plan(
    old: Option<&Published>,
    cluster: &[Reading],
    api_server: &Reading,
    network: &PodNetwork,
) -> (Published, Option<Condition>) {
    let new = Published {
        ranges: merge(old.map(|old| &old.ranges), cluster),
        api_server: merge(old.map(|old| &old.api_server), std::slice::from_ref(api_server)),
    };
    let error = cluster.iter().chain([api_server]).find_map(|reading| reading.error.as_deref());
    let known = || new.ranges.iter().chain(&network.exceptions);
    let uncovered = network.sample.filter(|address| !known().any(|range| range.contains(address)));
    let warning = if new.ranges.len() > MAX_RANGES {
        let message = format!(
            "The cluster's addresses make more than {MAX_RANGES} ranges. Add the nodes' subnet to gatewayCNIManager.exceptionCidrs."
        );
        Some(Condition::no(Reason::TooManyRanges, message))
    } else if let Some(error) = error {
        Some(unreadable(error))
    } else {
        uncovered.map(|address| {
            let message = format!(
                "No range that the cluster publishes holds the pod address {address}, so traffic to pods would enter the tunnel. Add the pods' range to gatewayCNIManager.exceptionCidrs."
            );
            Condition::no(Reason::PodRangeUnknown, message)
        })
    };
    (new, warning)
}

pub fn unreadable(cause: &str) -> Condition {
    Condition::no(
        Reason::RangesUnreadable,
        format!("Traffic within the cluster may enter the tunnel. {cause}"),
    )
}

/// Never wider than what was read: an address between two pods' may be a host that expects a gateway's.
fn merge(old: Option<&Vec<IpNet>>, readings: &[Reading]) -> Vec<IpNet> {
    let mut ranges: Vec<IpNet> = readings.iter().flat_map(|reading| &reading.ranges).copied().collect();
    if readings.iter().any(|reading| reading.error.is_some()) {
        ranges.extend(old.into_iter().flatten());
    }
    IpNet::aggregate(&ranges)
}

#[cfg(test)]
mod tests {
    use std::net::{IpAddr, Ipv4Addr};

    use egress_common::cidr;

    use super::*;

    fn list(text: &str) -> Vec<IpNet> {
        cidr::parse_list(text.split(' ')).unwrap()
    }

    fn read(ranges: Vec<IpNet>) -> Reading {
        Reading { ranges, ..Reading::default() }
    }

    fn outcome(old: &str, cluster: &[Reading], exceptions: &str) -> (Vec<IpNet>, Option<Reason>) {
        let old = Published { ranges: list(old), api_server: Vec::new() };
        let network = PodNetwork { sample: Some([10, 0, 0, 8].into()), exceptions: list(exceptions) };
        let (new, warning) = plan(Some(&old), cluster, &Reading::default(), &network);
        (new.ranges, warning.map(|warning| warning.reason))
    }

    #[test]
    fn only_a_complete_reading_shrinks_the_list() {
        let (old, found) = ("10.0.0.0/24 10.2.0.0/24", "10.0.0.0/24 10.4.0.0/24");
        assert_eq!(outcome(old, &[read(list(found))], ""), (list(found), None));
        assert_eq!(
            outcome(old, &[read(list(found)), Reading::failed("No.".to_owned())], ""),
            (list("10.0.0.0/24 10.2.0.0/24 10.4.0.0/24"), Some(Reason::RangesUnreadable))
        );
    }

    #[test]
    fn a_pod_range_that_nobody_gives_is_reported() {
        let services = [read(list("10.96.0.0/16"))];
        assert_eq!(outcome("", &services, "169.254.169.254").1, Some(Reason::PodRangeUnknown));
        assert_eq!(outcome("", &services, "10.0.0.0/16").1, None);
    }

    #[test]
    fn the_addresses_of_5000_nodes_make_a_short_list_that_spares_their_neighbours() {
        let address = |index: u32| IpAddr::V4(Ipv4Addr::from_bits(0x0a00_0004 + index));
        // Each has 31 addresses, and every 50th place in the subnet is another machine's.
        let is_ours = |index: &u32| index / 31 % 50 != 49;
        let ours = (0..5100 * 31).filter(is_ours).map(|index| address(index).into());
        let (ranges, warning) = outcome("", &[read(ours.collect())], "");
        assert!(ranges.len() < 1200 && warning.is_none(), "{} {warning:?}", ranges.len());
        assert!(!ranges.iter().any(|range| range.contains(&address(49 * 31))));

        let scattered = (0..9000).map(|index| address(index * 2).into());
        assert_eq!(outcome("", &[read(scattered.collect())], "").1, Some(Reason::TooManyRanges));
    }
}
