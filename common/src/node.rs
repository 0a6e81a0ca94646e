//! Reading Node objects.

use std::net::{IpAddr, Ipv4Addr};

use k8s_openapi::api::core::v1::Node;

/// None at first: a cloud provider sets them late.
pub fn internal_addresses(node: &Node) -> impl Iterator<Item = IpAddr> {
    let all = node.status.iter().flat_map(|status| status.addresses.iter().flatten());
    all.filter(|entry| entry.type_ == "InternalIP").filter_map(|entry| entry.address.parse().ok())
}

/// The address that tunnels run between.
pub fn primary_address(node: &Node) -> Option<Ipv4Addr> {
    internal_addresses(node).find_map(|address| if let IpAddr::V4(v4) = address { Some(v4) } else { None })
}
