//! From the cluster's objects to what this node should serve.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{Ipv4Addr, SocketAddrV4};

use egress_common::api::{GatewayVMConfiguration, PodEndpoint, StaticGatewayConfiguration, VmProfile};
use egress_common::cache::{Cache, Key, Objects};
use egress_common::names;
use egress_datapath::gateway::{Intent, Tunnel};
use egress_datapath::{PrivateKey, PublicKey};
use ipnet::Ipv4Net;
use k8s_openapi::api::core::v1::{Node, Secret};
use k8s_openapi::jiff::Timestamp;
use kube::runtime::watcher::Config;
use kube::{Api, Client, ResourceExt};

/// This node's share of the gateways.
#[derive(Debug, Default)]
pub struct Assignment {
    pub intent: Intent,
    /// The UID and port of each gateway in `intent`.
    pub gateways: BTreeMap<Key, (String, u16)>,
    /// Gateways whose objects cannot be read, with the reason. Their tunnels are left alone.
    pub unknown: BTreeMap<Key, String>,
    /// Gateways that cannot be served, with the reason.
    pub refused: BTreeMap<Key, String>,
}

#[derive(Debug, PartialEq)]
struct Gateway {
    uid: String,
    endpoint: SocketAddrV4,
}

#[derive(Debug, PartialEq)]
struct Addresses {
    primary: Ipv4Addr,
    secondary: Ipv4Addr,
}

#[derive(Debug, PartialEq)]
struct Pod {
    gateway: Key,
    address: Ipv4Addr,
    key: PublicKey,
    created: Option<Timestamp>,
}

pub struct Inputs {
    gateways: Cache<Gateway>,
    addresses: Cache<Addresses>,
    keys: Cache<PrivateKey>,
    pods: Cache<Pod>,
    secret_namespace: String,
}

impl Inputs {
    /// Returns once everything has been listed, so that the first pass knows all peers.
    pub async fn watch(client: &Client, node: &Node, secret_namespace: &str) -> Self {
        let node = node.clone();
        let key_secrets = Config::default().labels(names::OWNER_NAMESPACE_LABEL);
        let (gateways, addresses, keys, pods) = tokio::join!(
            Cache::start(Api::all(client.clone()), Config::default(), read_gateway),
            Cache::start(Api::all(client.clone()), Config::default(), move |vms| read_addresses(vms, &node)),
            Cache::start(Api::namespaced(client.clone(), secret_namespace), key_secrets, read_key),
            Cache::start(Api::all(client.clone()), Config::default(), read_pod),
        );
        Self { gateways, addresses, keys, pods, secret_namespace: secret_namespace.to_owned() }
    }

    pub async fn changed(&mut self) {
        tokio::select! {
            () = self.gateways.changed() => {}
            () = self.addresses.changed() => {}
            () = self.keys.changed() => {}
            () = self.pods.changed() => {}
        }
    }

    pub fn assignment(&self) -> Assignment {
        let keys = self.keys.read();
        let key_of =
            |uid: &str| keys.valid.get(&Key::new(&self.secret_namespace, &names::key_secret(uid))).cloned();
        let mut assignment = assign(&self.gateways.read(), &self.addresses.read(), key_of);
        admit_pods(&mut assignment, self.pods.read().valid.values());
        assignment
    }
}

fn read_gateway(gateway: StaticGatewayConfiguration) -> Option<Gateway> {
    let endpoint = gateway.status?.gateway_server_profile.endpoint()?;
    let uid = gateway.metadata.uid?;
    gateway.metadata.deletion_timestamp.is_none().then_some(Gateway { uid, endpoint })
}

fn read_addresses(vms: GatewayVMConfiguration, node: &Node) -> Option<Addresses> {
    let profiles = vms.status?.gateway_vm_profiles;
    let own = node.status.iter().flat_map(|status| status.addresses.iter().flatten());
    let by_name = |profile: &&VmProfile| profile.node_name.eq_ignore_ascii_case(&node.name_any());
    let by_address = |profile: &&VmProfile| own.clone().any(|own| own.address == profile.primary_ip);
    let profile = profiles.iter().find(by_name).or_else(|| profiles.iter().find(by_address))?;
    Some(Addresses {
        primary: profile.primary_ip.parse().ok()?,
        secondary: profile.secondary_ip.parse().ok()?,
    })
}

fn read_key(secret: Secret) -> Option<PrivateKey> {
    str::from_utf8(&secret.data?.get(names::PRIVATE_KEY_ENTRY)?.0).ok()?.parse().ok()
}

/// Anything wider than one address would take other pods' traffic.
fn read_pod(endpoint: PodEndpoint) -> Option<Pod> {
    let name = Key::of(&endpoint.metadata);
    let range = endpoint.spec.pod_ip_address.parse::<Ipv4Net>().ok();
    let address = range.filter(|range| range.prefix_len() == 32).map(|range| range.addr());
    let usable = |address: &Ipv4Addr| {
        !(address.is_unspecified()
            || address.is_loopback()
            || address.is_multicast()
            || address.is_broadcast())
    };
    let (Some(address), Ok(key)) = (address.filter(usable), endpoint.spec.pod_public_key.parse()) else {
        tracing::warn!(%name, "ignoring a PodEndpoint without one IPv4 address as a /32 and a valid key");
        return None;
    };
    Some(Pod {
        gateway: Key::new(&name.namespace, &endpoint.spec.static_gateway_configuration),
        address,
        key,
        created: endpoint.metadata.creation_timestamp.map(|time| time.0),
    })
}

fn assign(
    gateways: &Objects<Gateway>,
    addresses: &Objects<Addresses>,
    key_of: impl Fn(&str) -> Option<PrivateKey>,
) -> Assignment {
    let mut assignment = Assignment::default();
    for (name, error) in &addresses.malformed {
        assignment.unknown.insert(name.clone(), format!("its GatewayVMConfiguration is malformed: {error}"));
    }
    for (name, addresses) in &addresses.valid {
        let Some(gateway) = gateways.valid.get(name) else {
            if let Some(error) = gateways.malformed.get(name) {
                assignment.unknown.insert(name.clone(), format!("it is malformed: {error}"));
            }
            continue;
        };
        let Some(key) = key_of(&gateway.uid) else {
            let secret = names::key_secret(&gateway.uid);
            assignment.unknown.insert(name.clone(), format!("the Secret {secret} has no valid private key"));
            continue;
        };
        let port = gateway.endpoint.port();
        let tunnels = &mut assignment.intent.tunnels;
        if tunnels.contains_key(&port) || tunnels.values().any(|other| other.secondary == addresses.secondary)
        {
            let why = format!(
                "another gateway on this node has the port {port} or the address {}",
                addresses.secondary
            );
            assignment.refused.insert(name.clone(), why);
            continue;
        }
        let tunnel = Tunnel {
            key,
            primary: addresses.primary,
            frontend: *gateway.endpoint.ip(),
            secondary: addresses.secondary,
            pods: BTreeMap::new(),
        };
        tunnels.insert(port, tunnel);
        assignment.gateways.insert(name.clone(), (gateway.uid.clone(), port));
    }
    assignment.intent.incomplete = !assignment.unknown.is_empty();
    assignment
}

/// A key stays with its first holder. An address goes to its latest, because addresses are reused
/// and the earlier pod's endpoint may not have been deleted yet.
fn admit_pods<'a>(assignment: &mut Assignment, pods: impl Iterator<Item = &'a Pod>) {
    let mut pods: Vec<_> = pods.collect();
    pods.sort_by_key(|pod| pod.created);
    let mut keys = BTreeSet::new();
    pods.retain(|pod| keys.insert((&pod.gateway, pod.key)));

    let tunnels = &mut assignment.intent.tunnels;
    let mut taken: BTreeSet<_> =
        tunnels.values().flat_map(|tunnel| [tunnel.primary, tunnel.frontend, tunnel.secondary]).collect();
    for pod in pods.into_iter().rev() {
        let port = assignment.gateways.get(&pod.gateway).map(|(_, port)| port);
        if let Some(tunnel) = port.and_then(|port| tunnels.get_mut(port))
            && taken.insert(pod.address)
        {
            tunnel.pods.insert(pod.key, pod.address);
        }
    }
}

#[cfg(test)]
mod tests;
