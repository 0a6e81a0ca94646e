//! Which of a pod's destinations go through its gateway, and where that gateway is.

use std::net::Ipv4Addr;

use egress_common::api::{DefaultRoute, StaticGatewayConfiguration};
use egress_common::cache::{Cache, Key};
use egress_common::conditions::{READY, Verdict};
use egress_common::{cidr, cluster_ranges};
use egress_datapath::PrivateKey;
use egress_datapath::pod::{Gateway, Steering};
use ipnet::IpNet;
use kube::runtime::watcher::Config;
use kube::{Api, Client};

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

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Unroutable {
    #[error("the gateway {0} does not exist")]
    NotFound(Key),
    /// The intent cannot be told, so a running pod keeps what it has.
    #[error("{0}")]
    Unknown(String),
}

#[derive(Debug, PartialEq)]
struct Known {
    default_route: DefaultRoute,
    excluded: Result<Vec<IpNet>, cidr::InvalidCidr>,
    server: Option<Gateway>,
    ready: Option<Verdict>,
}

#[derive(Clone)]
pub struct Routing {
    gateways: Cache<Known>,
    cluster: Cache<Vec<IpNet>>,
    exceptions: Vec<IpNet>,
}

impl Routing {
    pub async fn watch(client: &Client, namespace: &str, mut exceptions: Vec<IpNet>) -> Self {
        exceptions.extend(ALWAYS_DIRECT.iter().filter_map(|range| range.parse::<IpNet>().ok()));
        let (gateways, cluster) = tokio::join!(
            Cache::start(Api::all(client.clone()), Config::default(), |gateway| Some(read_gateway(gateway))),
            cluster_ranges::watch(client, namespace),
        );
        Self { gateways, cluster, exceptions }
    }

    pub async fn changed(&mut self) {
        tokio::select! {
            () = self.gateways.changed() => {}
            () = self.cluster.changed() => {}
        }
    }

    pub fn steering(
        &self,
        gateway: &Key,
        address: Ipv4Addr,
        key: PrivateKey,
        mtu: u32,
    ) -> Result<Steering, Unroutable> {
        let gateways = self.gateways.read();
        if let Some(error) = gateways.malformed.get(gateway) {
            return Err(Unroutable::Unknown(format!("the gateway {gateway} is malformed: {error}")));
        }
        let known = gateways.valid.get(gateway).ok_or_else(|| Unroutable::NotFound(gateway.clone()))?;
        let excluded = known.excluded.as_ref().map_err(|error| {
            Unroutable::Unknown(format!("the gateway {gateway} has an invalid excludeCidrs entry: {error}"))
        })?;
        let cluster = self.cluster.read();
        let cluster = cluster.valid.values().next().ok_or_else(|| {
            Unroutable::Unknown(
                "the static-egress controller has not published the cluster's address ranges".to_owned(),
            )
        })?;
        let mut direct = [cluster.as_slice(), &self.exceptions].concat();
        let tunnelled = match known.default_route {
            DefaultRoute::StaticEgressGateway => {
                direct.extend(excluded);
                vec![IpNet::V4(Default::default()), IpNet::V6(Default::default())]
            }
            DefaultRoute::AzureNetworking => excluded.clone(),
        };
        Ok(Steering { address, key, mtu, tunnelled, direct, gateway: known.server })
    }

    /// For the event of a pod that has to wait.
    pub fn why_not_ready(&self, gateway: &Key) -> String {
        match self.gateways.read().valid.get(gateway).and_then(|known| known.ready.as_ref()) {
            Some(ready) if ready.holds => {
                format!(
                    "the gateway {gateway} is ready but does not answer: check that UDP from this node reaches its frontend"
                )
            }
            Some(ready) => {
                format!("the gateway {gateway} is not ready ({}): {}", ready.reason, ready.message)
            }
            None => format!(
                "the gateway {gateway} has no status: check that the static-egress controller is running"
            ),
        }
    }
}

fn read_gateway(gateway: StaticGatewayConfiguration) -> Known {
    let status = gateway.status.unwrap_or_default();
    let profile = &status.gateway_server_profile;
    let server = profile.endpoint().zip(profile.public_key.parse().ok());
    Known {
        default_route: gateway.spec.default_route,
        excluded: cidr::parse_list(&gateway.spec.exclude_cidrs),
        server: server
            .filter(|_| gateway.metadata.deletion_timestamp.is_none())
            .map(|(endpoint, public_key)| Gateway { public_key, endpoint }),
        ready: Verdict::find(&status.conditions, READY),
    }
}
