//! What a route table does to traffic for public addresses. A user route outranks a machine's public IP.

use std::net::Ipv4Addr;

use ipnet::Ipv4Net;

use crate::azure::view::RouteTable;

/// Routes that take this many public addresses, a quarter of IPv4, are a default route in pieces.
const DEFAULT_ROUTE_ADDRESSES: u64 = 1 << 30;
/// In the name of each route that the cloud provider makes for a node's pods.
const POD_ROUTE_SEPARATOR: &str = "____";
const NOT_PUBLIC: [Ipv4Net; 8] = [
    Ipv4Net::new_assert(Ipv4Addr::new(0, 0, 0, 0), 8),
    Ipv4Net::new_assert(Ipv4Addr::new(10, 0, 0, 0), 8),
    Ipv4Net::new_assert(Ipv4Addr::new(100, 64, 0, 0), 10),
    Ipv4Net::new_assert(Ipv4Addr::new(127, 0, 0, 0), 8),
    Ipv4Net::new_assert(Ipv4Addr::new(169, 254, 0, 0), 16),
    Ipv4Net::new_assert(Ipv4Addr::new(172, 16, 0, 0), 12),
    Ipv4Net::new_assert(Ipv4Addr::new(192, 168, 0, 0), 16),
    Ipv4Net::new_assert(Ipv4Addr::new(224, 0, 0, 0), 3),
];

/// How much public traffic a table keeps from the internet, with the routes that do it, widest first.
#[derive(Debug, PartialEq)]
pub enum Routing {
    Direct,
    PartlyDiverted(Vec<String>),
    Diverted(Vec<String>),
}

struct Route {
    range: Ipv4Net,
    /// `None` if it leads to the internet.
    diversion: Option<String>,
}

impl Routing {
    pub fn of(table: &RouteTable) -> Self {
        let (mut routes, mut service_tags) = (Vec::new(), Vec::new());
        for route in &table.routes {
            let (destination, hop) = (&route.destination, &route.next_hop_type);
            let diversion =
                (!hop.eq_ignore_ascii_case("Internet")).then(|| format!("{destination} to {hop}"));
            let is_for_pods =
                route.name.contains(POD_ROUTE_SEPARATOR) && hop.eq_ignore_ascii_case("VirtualAppliance");
            if is_for_pods || destination.contains(':') || destination.eq_ignore_ascii_case("VirtualNetwork")
            {
                continue;
            }
            if let Ok(range) = destination.parse::<Ipv4Net>() {
                routes.push(Route { range: range.trunc(), diversion });
            } else if destination.eq_ignore_ascii_case("Internet") {
                // A tag stands for ranges narrower than the default route, and loses a tie with a range.
                for range in Ipv4Net::default().subnets(1).into_iter().flatten() {
                    routes.insert(0, Route { range, diversion: diversion.clone() });
                }
            } else {
                service_tags.extend(diversion);
            }
        }
        let (addresses, mut diversions) = diverted(&routes);
        if addresses >= DEFAULT_ROUTE_ADDRESSES {
            return Self::Diverted(diversions);
        }
        diversions.extend(service_tags);
        if diversions.is_empty() { Self::Direct } else { Self::PartlyDiverted(diversions) }
    }
}

/// Counts the public addresses whose longest match is a diversion, and lists those diversions.
fn diverted(routes: &[Route]) -> (u64, Vec<String>) {
    let ranges = routes.iter().map(|route| &route.range).chain(&NOT_PUBLIC);
    let mut edges: Vec<u64> = ranges
        .flat_map(|range| [range.network().to_bits().into(), u64::from(range.broadcast().to_bits()) + 1])
        .collect();
    edges.sort_unstable();
    edges.dedup();

    let (mut addresses, mut diversions) = (0, Vec::new());
    // All addresses between two neighbouring edges have the same route.
    for (start, end) in edges.iter().zip(edges.iter().skip(1)) {
        let Ok(address) = u32::try_from(*start).map(Ipv4Addr::from) else { continue };
        let matching = routes.iter().filter(|route| route.range.contains(&address));
        if let Some(Route { range, diversion: Some(diversion) }) =
            matching.max_by_key(|route| route.range.prefix_len())
            && !NOT_PUBLIC.iter().any(|range| range.contains(&address))
        {
            addresses += end - start;
            diversions.push((range.prefix_len(), diversion.clone()));
        }
    }
    diversions.sort();
    diversions.dedup();
    (addresses, diversions.into_iter().map(|(_, diversion)| diversion).collect())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::{Value, json};

    use super::Routing::*;
    use super::*;
    use crate::azure::arbitrary::{misshapen, seeded};
    use crate::azure::view::View;

    fn routing(table: &Value) -> Routing {
        Routing::of(&RouteTable::read(table))
    }

    /// Each route as "DESTINATION to HOP".
    fn table(routes: &[&str]) -> Value {
        let route = |route: &&str| {
            let (destination, hop) = route.split_once(" to ").unwrap();
            json!({"name": "route", "properties": {"addressPrefix": destination, "nextHopType": hop}})
        };
        json!({"properties": {"routes": Vec::from_iter(routes.iter().map(route))}})
    }

    fn owned(routes: &[&str]) -> Vec<String> {
        routes.iter().map(ToString::to_string).collect()
    }

    #[test]
    fn a_default_route_counts_whole_or_in_pieces_and_whatever_its_hop() {
        for routes in [
            &["0.0.0.0/0 to VirtualAppliance"][..],
            &["0.0.0.0/0 to None"],
            &["0.0.0.0/1 to VirtualNetworkGateway", "128.0.0.0/1 to VirtualAppliance"],
            &["128.0.0.0/1 to VirtualAppliance"],
            &["Internet to VirtualAppliance"],
        ] {
            let beside = [routes, &["203.0.113.0/24 to Internet", "AzureCloud to Internet"]].concat();
            assert_eq!(routing(&table(&beside)), Diverted(owned(routes)));
        }
    }

    #[test]
    fn routes_that_are_outranked_private_or_for_ipv6_divert_nothing() {
        for routes in [
            &[][..],
            &["0.0.0.0/0 to internet"],
            &["0.0.0.0/0 to VirtualAppliance", "0.0.0.0/1 to Internet", "128.0.0.0/1 to Internet"],
            &["10.0.0.0/8 to VirtualAppliance", "100.64.0.0/10 to None", "::/0 to VirtualAppliance"],
        ] {
            assert_eq!(routing(&table(routes)), Direct, "{routes:?}");
        }
    }

    #[test]
    fn narrower_routes_and_service_tags_are_listed_but_not_those_for_pods() {
        let routes =
            ["198.51.100.0/24 to None", "203.0.113.7/32 to VirtualAppliance", "Storage to VirtualAppliance"];
        let mut table = table(&[&["11.0.1.0/24 to VirtualAppliance"], &routes[..]].concat());
        table["properties"]["routes"][0]["name"] = json!("aks-nodepool1-vmss000000____1101024");
        assert_eq!(routing(&table), PartlyDiverted(owned(&routes)));
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn no_reply_causes_a_panic(table in misshapen(table(&["255.255.255.255/32 to None", "Internet to None"]))) {
            routing(&table);
        }
    }
}
