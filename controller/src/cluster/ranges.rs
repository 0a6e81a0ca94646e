//! Publishes the cluster's own address ranges, so that no pod agent has to watch every node.
//!
//! | Addresses | Source |
//! |---|---|
//! | Services | ServiceCIDRs |
//! | Nodes, and pods with kubenet | Nodes |
//! | Pods with an overlay or a pod subnet | NodeNetworkConfigs |
//! | Pods with a node subnet | The nodes' NICs in Azure |
//! | Services' external ports | Services |
//! | The API server | The `kubernetes` Service's EndpointSlice |

mod node_subnet;
mod plan;
mod services;
mod sources;

use std::net::IpAddr;
use std::time::Duration;

use egress_common::cache::Cache;
use egress_common::listing::SMALL_PAGE;
use egress_common::services::ExternalPort;
use egress_common::{cidr, cluster_ranges, names};
use ipnet::IpNet;
use k8s_openapi::api::core::v1::ConfigMap;
use k8s_openapi::api::networking::v1::ServiceCIDR;
use kube::Api;
use kube::api::{Patch, PatchParams};
use kube::runtime::watcher::Config;
use plan::{Published, Reading};
use serde_json::json;
use tokio::sync::watch;
use tokio::time::sleep;

use super::api::{ApiServer, MANAGER, with_deadline};
use super::nodes::NodeFacts;
use super::status::Warner;
use crate::azure::Arm;

/// Each write reaches every gateway pod, so nodes that join together share one.
const PAUSE: Duration = Duration::from_secs(1);

/// The latest reading of one source, or `None` until it has been tried.
type Source = watch::Receiver<Option<Reading>>;

/// What is known of the pods' network without reading anything.
pub struct PodNetwork {
    /// The controller's own address, which stands for those of all pods.
    pub sample: Option<IpAddr>,
    /// The ranges that the user has given to the agents.
    pub exceptions: Vec<IpNet>,
}

/// The loop that publishes them.
#[derive(Clone)]
pub struct Publisher {
    pub api: ApiServer,
    pub nodes: Cache<NodeFacts>,
    pub warner: Warner,
}

impl Publisher {
    pub async fn run(self, arm: Arm, network: PodNetwork) {
        let [(configs_sender, configs), (nics_sender, nics), (api_sender, api_server)] =
            std::array::from_fn(|_| watch::channel(None));
        tokio::join!(
            sources::follow_network_configs(&self.api.client, configs_sender),
            sources::follow_api_server(&self.api.client, api_sender),
            node_subnet::follow(&arm, self.nodes.clone(), configs.clone(), &network.exceptions, nics_sender),
            self.clone().publish([configs, nics, api_server], &network),
        );
    }

    async fn publish(mut self, [mut configs, mut nics, mut api_server]: [Source; 3], network: &PodNetwork) {
        let read_service = |service: ServiceCIDR| cidr::parse_list(service.spec?.cidrs?).ok();
        let mut services =
            Cache::start(Api::all(self.api.client.clone()), Config::default(), read_service).await;
        let few = Config::default().page_size(SMALL_PAGE);
        let mut exposed = Cache::start(Api::all(self.api.client.clone()), few, services::read).await;
        let ours = Config::default().fields(&format!("metadata.name={}", names::CLUSTER_CONFIG_MAP));
        let mut published =
            Cache::start(Api::namespaced(self.api.client.clone(), &self.api.namespace), ours, read_published)
                .await;
        loop {
            let [from_configs, from_nics, from_api_server] =
                [latest(&mut configs).await, latest(&mut nics).await, latest(&mut api_server).await];
            let from_services = Reading::of(&services.read(), "ServiceCIDR", |ranges| ranges);
            let from_nodes = Reading::of(&self.nodes.read(), "Node", |node| &node.ranges);
            let (old, old_ports) = published.read().valid.values().next().cloned().unzip();
            let ports = services::plan(&exposed.read());
            let (new, mut warning) = plan::plan(
                old.as_ref(),
                &[from_services, from_nodes, from_configs, from_nics],
                &from_api_server,
                network,
            );
            let is_current = old.as_ref() == Some(&new) && old_ports.as_ref() == Some(&ports);
            let written =
                if is_current { Ok(()) } else { with_deadline(self.write_ranges(&new, &ports)).await };
            if let Err(error) = &written {
                tracing::warn!("cannot publish the cluster's address ranges: {error:#}");
                warning.get_or_insert_with(|| plan::unreadable(&format!("Cannot publish them: {error}")));
            }
            self.warner.warn(|warnings| warnings.ranges = warning);
            sleep(PAUSE).await;
            if written.is_err() {
                continue;
            }
            tokio::select! {
                () = services.changed() => {}
                () = exposed.changed() => {}
                () = self.nodes.changed() => {}
                () = published.changed() => {}
                Ok(()) = configs.changed() => {}
                Ok(()) = nics.changed() => {}
                Ok(()) = api_server.changed() => {}
            }
        }
    }

    async fn write_ranges(&self, new: &Published, ports: &[ExternalPort]) -> anyhow::Result<()> {
        let lines = |ranges: &[IpNet]| ranges.iter().map(|range| format!("{range}\n")).collect::<String>();
        let data = json!({
            names::CLUSTER_RANGES_ENTRY: lines(&new.ranges), names::API_SERVER_ENTRY: lines(&new.api_server),
            names::SERVICES_ENTRY: String::from_iter(ports.iter().map(|port| format!("{port}\n"))),
        });
        let map = json!({"apiVersion": "v1", "kind": "ConfigMap", "data": data});
        let api = Api::<ConfigMap>::namespaced(self.api.client.clone(), &self.api.namespace);
        api.patch(names::CLUSTER_CONFIG_MAP, &PatchParams::apply(MANAGER).force(), &Patch::Apply(map))
            .await?;
        Ok(())
    }
}

/// Waits for the source's first attempt, which has a deadline.
async fn latest(source: &mut Source) -> Reading {
    let reading = source.wait_for(Option::is_some).await.ok().and_then(|reading| reading.clone());
    reading.unwrap_or_else(|| Reading::failed("The controller is stopping.".to_owned()))
}

fn send_if_new(sender: &watch::Sender<Option<Reading>>, reading: Reading) {
    if sender.borrow().as_ref() != Some(&reading) {
        if let Some(error) = &reading.error {
            tracing::warn!("the cluster's address ranges are incomplete: {error}");
        }
        sender.send_replace(Some(reading));
    }
}

fn read_published(map: ConfigMap) -> Option<(Published, Vec<ExternalPort>)> {
    let entry = |name| cluster_ranges::entry(&map, name).ok();
    let lists = Published {
        ranges: entry(names::CLUSTER_RANGES_ENTRY)??,
        api_server: entry(names::API_SERVER_ENTRY)?.unwrap_or_default(),
    };
    Some((lists, cluster_ranges::services(&map)))
}
