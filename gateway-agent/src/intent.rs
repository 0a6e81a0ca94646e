//! From the cluster's objects to what this node should serve.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{Ipv4Addr, SocketAddrV4};

use egress_common::api::{DRAINED, GatewayVMConfiguration, StaticGatewayConfiguration};
use egress_common::cache::{Cache, Key, Objects};
use egress_common::{cluster_ranges, names};
use egress_datapath::gateway::{Intent, Tunnel};
use egress_datapath::{PrivateKey, PublicKey};
use ipnet::IpNet;
use k8s_openapi::api::core::v1::{Node, Secret};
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
    pub drains: Drains,
}

/// The UIDs of the gateways that are leaving this node.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Drains {
    pub running: BTreeSet<String>,
    pub finished: BTreeSet<String>,
}

#[derive(Debug, PartialEq)]
struct Gateway {
    uid: String,
    endpoint: SocketAddrV4,
    /// The key that pods have been told.
    public_key: Option<PublicKey>,
    draining: bool,
    drained: bool,
}

#[derive(Debug, PartialEq)]
struct Addresses {
    primary: Ipv4Addr,
    secondary: Ipv4Addr,
}

pub struct Inputs {
    gateways: Cache<Gateway>,
    addresses: Cache<Addresses>,
    keys: Cache<PrivateKey>,
    cluster: Cache<Vec<IpNet>>,
    /// The cluster's own ranges when they were last known.
    cluster_ranges: Vec<IpNet>,
    exceptions: Vec<IpNet>,
    secret_namespace: String,
}

impl Inputs {
    /// Returns once everything has been listed.
    pub async fn watch(
        client: &Client,
        node: &Node,
        namespace: &str,
        secret_namespace: &str,
        exceptions: Vec<IpNet>,
    ) -> Self {
        let (node, same_node) = (node.clone(), node.clone());
        let key_secrets = Config::default().labels(names::OWNER_NAMESPACE_LABEL);
        let (gateways, addresses, keys, cluster) = tokio::join!(
            Cache::start(Api::all(client.clone()), Config::default(), move |gateway| read_gateway(
                gateway, &same_node
            )),
            Cache::start(Api::all(client.clone()), Config::default(), move |vms| read_addresses(vms, &node)),
            Cache::start(Api::namespaced(client.clone(), secret_namespace), key_secrets, read_key),
            cluster_ranges::watch(client, namespace),
        );
        Self {
            gateways,
            addresses,
            keys,
            cluster,
            cluster_ranges: Vec::new(),
            exceptions,
            secret_namespace: secret_namespace.to_owned(),
        }
    }

    pub async fn changed(&mut self) {
        tokio::select! {
            () = self.gateways.changed() => {}
            () = self.addresses.changed() => {}
            () = self.keys.changed() => {}
            () = self.cluster.changed() => {}
        }
    }

    /// With no pods yet.
    pub fn assignment(&mut self) -> Assignment {
        if let Some(ranges) = self.cluster.read().valid.values().next() {
            self.cluster_ranges.clone_from(ranges);
        }
        let keys = self.keys.read();
        let key_of =
            |uid: &str| keys.valid.get(&Key::new(&self.secret_namespace, &names::key_secret(uid))).cloned();
        let mut assignment = assign(&self.gateways.read(), &self.addresses.read(), key_of);
        let v4 = |range: &IpNet| if let IpNet::V4(range) = range { Some(*range) } else { None };
        assignment.intent.forbidden =
            self.cluster_ranges.iter().chain(&self.exceptions).filter_map(v4).collect();
        assignment
    }
}

/// This node's entry in a list. `identify` gives an entry's node name and primary address.
fn find_own<'a, T>(entries: &'a [T], node: &Node, identify: fn(&T) -> [&String; 2]) -> Option<&'a T> {
    let own = node.status.iter().flat_map(|status| status.addresses.iter().flatten());
    let by_name = |entry: &&T| identify(entry)[0].eq_ignore_ascii_case(&node.name_any());
    let by_address = |entry: &&T| own.clone().any(|own| own.address == *identify(entry)[1]);
    entries.iter().find(by_name).or_else(|| entries.iter().find(by_address))
}

fn read_gateway(gateway: StaticGatewayConfiguration, node: &Node) -> Option<Gateway> {
    let status = gateway.status?;
    let own = find_own(&status.nodes, node, |entry| [&entry.machine.name, &entry.machine.primary_ip]);
    gateway.metadata.deletion_timestamp.is_none().then_some(Gateway {
        uid: gateway.metadata.uid?,
        endpoint: status.gateway_server_profile.endpoint()?,
        public_key: status.gateway_server_profile.public_key.parse().ok(),
        draining: own.is_some_and(|own| own.drain.is_some()),
        drained: own.is_some_and(|own| own.reason == DRAINED),
    })
}

fn read_addresses(vms: GatewayVMConfiguration, node: &Node) -> Option<Addresses> {
    let profiles = vms.status?.gateway_vm_profiles;
    let profile = find_own(&profiles, node, |profile| [&profile.node_name, &profile.primary_ip])?;
    Some(Addresses {
        primary: profile.primary_ip.parse().ok()?,
        secondary: profile.secondary_ip.parse().ok()?,
    })
}

fn read_key(secret: Secret) -> Option<PrivateKey> {
    str::from_utf8(&secret.data?.get(names::PRIVATE_KEY_ENTRY)?.0).ok()?.parse().ok()
}

fn assign(
    gateways: &Objects<Gateway>,
    addresses: &Objects<Addresses>,
    key_of: impl Fn(&str) -> Option<PrivateKey>,
) -> Assignment {
    let mut assignment = Assignment::default();
    for gateway in gateways.valid.values() {
        if gateway.drained {
            assignment.drains.finished.insert(gateway.uid.clone());
        } else if gateway.draining {
            assignment.drains.running.insert(gateway.uid.clone());
        }
    }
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
        // A new key waits for the status, so that the pods change at the same moment.
        if gateway.public_key.is_some_and(|told| told != key.public_key()) {
            assignment.unknown.insert(name.clone(), "its status does not show its key yet".to_owned());
            continue;
        }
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

#[cfg(test)]
mod tests;
