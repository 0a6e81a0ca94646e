//! Publishes the cluster's own address ranges, so that no pod agent has to watch every node.

use std::time::Duration;

use egress_common::cache::Cache;
use egress_common::{cidr, names};
use ipnet::IpNet;
use k8s_openapi::api::core::v1::ConfigMap;
use k8s_openapi::api::networking::v1::ServiceCIDR;
use kube::Api;
use kube::api::{Patch, PatchParams};
use kube::runtime::watcher::Config;
use serde_json::json;
use tokio::time::sleep;

use super::{Cluster, MANAGER, with_deadline};

/// Each write reaches every gateway pod, so nodes that join together share one.
const PAUSE: Duration = Duration::from_secs(1);

impl Cluster {
    pub async fn publish_ranges(mut self) {
        let read_service = |service: ServiceCIDR| cidr::parse_list(service.spec?.cidrs?).ok();
        let mut services = Cache::start(Api::all(self.client.clone()), Config::default(), read_service).await;
        let ours = Config::default().fields(&format!("metadata.name={}", names::CLUSTER_CONFIG_MAP));
        let read_published = |map: ConfigMap| map.data?.remove(names::CLUSTER_RANGES_ENTRY);
        let mut published =
            Cache::start(Api::namespaced(self.client.clone(), &self.namespace), ours, read_published).await;
        loop {
            let mut ranges: Vec<IpNet> = services.read().valid.values().flatten().copied().collect();
            ranges.extend(self.nodes.read().valid.values().flat_map(|node| &node.ranges));
            let text: String = IpNet::aggregate(&ranges).iter().map(|range| format!("{range}\n")).collect();
            let is_current = published.read().valid.values().any(|old| *old == text);
            let written = if is_current { Ok(()) } else { with_deadline(self.write_ranges(text)).await };
            sleep(PAUSE).await;
            if let Err(error) = written {
                tracing::warn!("cannot publish the cluster's address ranges: {error:#}");
                continue;
            }
            tokio::select! {
                () = services.changed() => {}
                () = self.nodes.changed() => {}
                () = published.changed() => {}
            }
        }
    }

    async fn write_ranges(&self, text: String) -> anyhow::Result<()> {
        let map =
            json!({"apiVersion": "v1", "kind": "ConfigMap", "data": {names::CLUSTER_RANGES_ENTRY: text}});
        let api = Api::<ConfigMap>::namespaced(self.client.clone(), &self.namespace);
        api.patch(names::CLUSTER_CONFIG_MAP, &PatchParams::apply(MANAGER).force(), &Patch::Apply(map))
            .await?;
        Ok(())
    }
}
