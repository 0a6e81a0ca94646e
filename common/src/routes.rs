//! Which of a pod's destinations go through its gateway.

use ipnet::IpNet;

use crate::api::DefaultRoute;

/// Loopback, link-local, multicast, and Azure's DNS and health address: none has meaning at a gateway.
const ALWAYS_DIRECT: [&str; 8] = [
    "127.0.0.0/8",
    "169.254.0.0/16",
    "168.63.129.16/32",
    "224.0.0.0/4",
    "255.255.255.255/32",
    "::1/128",
    "fe80::/10",
    "ff00::/8",
];

/// What is tunnelled, and what is direct. An address in both is direct.
/// `local` is the cluster's ranges and the exceptions.
pub fn split(default_route: DefaultRoute, excluded: &[IpNet], local: &[IpNet]) -> (Vec<IpNet>, Vec<IpNet>) {
    let mut direct = local.to_vec();
    direct.extend(ALWAYS_DIRECT.iter().filter_map(|range| range.parse::<IpNet>().ok()));
    let tunnelled = match default_route {
        DefaultRoute::StaticEgressGateway => {
            direct.extend(excluded);
            vec![IpNet::V4(Default::default()), IpNet::V6(Default::default())]
        }
        DefaultRoute::AzureNetworking => excluded.to_vec(),
    };
    (tunnelled, direct)
}
