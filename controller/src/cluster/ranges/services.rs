//! The ports that Services have at external addresses.
//!
//! Whoever can write a Service can give it any `externalIPs`, such as another tenant's partner's. So those
//! count only in its own namespace. A load balancer's address comes from the cloud provider, and counts everywhere.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;

use egress_common::cache::Objects;
use egress_common::policy::protocol_number;
use egress_common::services::ExternalPort;
use k8s_openapi::api::core::v1::Service;
use kube::ResourceExt;

/// Any more go through the gateway.
const MOST_PER_NAMESPACE: usize = 512;
const MOST: usize = 8192;
const MOST_ADDRESSES_PER_SERVICE: usize = 32;
/// On a Service that kube-proxy leaves to other software.
const OTHER_PROXY_LABEL: &str = "service.kubernetes.io/service-proxy-name";

#[derive(Debug, PartialEq)]
pub struct Exposure {
    /// Each with whether it is a load balancer's.
    addresses: Vec<(Ipv4Addr, bool)>,
    ports: Vec<(u8, u16)>,
}

/// `None` unless nodes translate some external address of it. Traffic for any other would leave by the node.
pub fn read(service: Service) -> Option<Exposure> {
    let spec = service.spec.as_ref().filter(|_| !service.labels().contains_key(OTHER_PROXY_LABEL))?;
    let has_ipv4 = spec.cluster_ips.iter().flatten().any(|address| address.parse::<Ipv4Addr>().is_ok());
    let ingress =
        service.status.iter().filter_map(|status| status.load_balancer.as_ref()?.ingress.as_ref()).flatten();
    let balanced = ingress
        .filter(|entry| entry.ip_mode.as_deref() != Some("Proxy"))
        .filter_map(|entry| entry.ip.as_ref());
    let all = balanced
        .map(|address| (address, true))
        .chain(spec.external_ips.iter().flatten().map(|address| (address, false)));
    let addresses = all.filter_map(|(address, is_balanced)| Some((address.parse().ok()?, is_balanced)));
    let ports = spec.ports.iter().flatten().filter_map(|port| {
        Some((protocol_number(port.protocol.as_deref().unwrap_or("TCP"))?, port.port.try_into().ok()?))
    });
    let exposure = Exposure {
        addresses: addresses.take(MOST_ADDRESSES_PER_SERVICE).collect(),
        ports: ports.take(MOST_PER_NAMESPACE).collect(),
    };
    (has_ipv4 && !exposure.addresses.is_empty()).then_some(exposure)
}

pub fn plan(services: &Objects<Exposure>) -> Vec<ExternalPort> {
    let (mut all, mut used) = (BTreeSet::new(), BTreeMap::<_, usize>::new());
    for (key, Exposure { addresses, ports }) in &services.valid {
        let each = addresses.iter().flat_map(|&(address, is_balanced)| {
            let namespace = (!is_balanced).then(|| key.namespace.clone());
            ports.iter().map(move |&(protocol, port)| ExternalPort {
                namespace: namespace.clone(),
                address,
                protocol,
                port,
            })
        });
        let used = used.entry(&key.namespace).or_default();
        all.extend(each.take(MOST_PER_NAMESPACE - *used).inspect(|_| *used += 1));
    }
    // Those of load balancers come first.
    all.into_iter().take(MOST).collect()
}

#[cfg(test)]
mod tests {
    use egress_common::key::Key;
    use serde_json::{Value, json};

    use super::*;

    fn published(services: &[(&str, Value)]) -> Vec<String> {
        let read = |(namespace, changes): &(&str, Value)| {
            let mut service =
                json!({"metadata": {}, "spec": {"clusterIPs": ["10.96.0.9"], "ports": [{"port": 443}]}});
            for (part, fields) in changes.as_object()? {
                fields.as_object()?.iter().for_each(|(name, value)| service[part][name] = value.clone());
            }
            Some((Key::new(namespace, "web"), read(serde_json::from_value(service).unwrap())?))
        };
        let services = Objects { valid: services.iter().filter_map(read).collect(), ..Objects::default() };
        plan(&services).iter().map(ToString::to_string).collect()
    }

    #[test]
    fn only_what_nodes_translate_is_published_and_a_tenants_own_claims_only_for_itself() {
        let balanced = |mode: &str| json!({"status": {"loadBalancer": {"ingress": [{"ip": "192.0.2.1", "ipMode": mode}]}}});
        let external = json!({"externalIPs": ["192.0.2.2"]});
        let found = published(&[
            ("balanced", balanced("VIP")),
            ("proxied", balanced("Proxy")),
            ("claims", json!({"spec": external})),
            ("headless", json!({"spec": {"externalIPs": ["192.0.2.3"], "clusterIPs": ["None"]}})),
            ("foreign", json!({"spec": external, "metadata": {"labels": {OTHER_PROXY_LABEL: "other"}}})),
        ]);
        assert_eq!(found, ["192.0.2.1 6 443 *", "192.0.2.2 6 443 claims"]);
    }

    #[test]
    fn one_namespace_cannot_crowd_out_another() {
        let addresses = Vec::from_iter((0..1000).map(Ipv4Addr::from_bits));
        let ports = Vec::from_iter((1..1000).map(|port| json!({"port": port})));
        let greedy = json!({"spec": {"externalIPs": addresses, "ports": ports}});
        let found =
            published(&[("greedy", greedy), ("other", json!({"spec": {"externalIPs": ["192.0.2.2"]}}))]);
        assert_eq!(
            (found.len(), found.last().unwrap().as_str()),
            (MOST_PER_NAMESPACE + 1, "192.0.2.2 6 443 other")
        );
    }
}
