//! The PodEndpoints of this node's pods, by which gateway nodes learn their keys.

use anyhow::Context;
use egress_common::api::{PodEndpoint, PodEndpointSpec};
use egress_common::cache::Cache;
use egress_common::conditions::{READY, Verdict};
use egress_datapath::Backend;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use k8s_openapi::jiff::Timestamp;
use kube::api::{DeleteParams, Patch, PatchParams, PostParams, Preconditions};
use kube::runtime::watcher::Config;
use kube::{Api, Client, ResourceExt};
use serde_json::json;

use super::attachment::Attachment;

const FIELD_MANAGER: &str = "egress-pod-agent";
const NODE_LABEL: &str = "egressgateway.kubernetes.azure.com/node";
const MAX_LABEL_LENGTH: usize = 63;

pub struct Endpoints {
    client: Client,
    node: String,
    stored: Cache<PodEndpoint>,
}

impl Endpoints {
    pub async fn watch(client: &Client, node_name: &str) -> Self {
        // Two long names that end alike only widen each other's watch.
        let tail = node_name.get(node_name.len().saturating_sub(MAX_LABEL_LENGTH)..).unwrap_or(node_name);
        let node = tail.trim_start_matches(['-', '.']).to_owned();
        let ours = Config::default().labels(&format!("{NODE_LABEL}={node}"));
        let stored = Cache::start(Api::all(client.clone()), ours, Some).await;
        Self { client: client.clone(), node, stored }
    }

    /// Takes the name over from any earlier pod or sandbox that had it.
    pub async fn publish(&self, attachment: &Attachment) -> anyhow::Result<()> {
        let params = PatchParams::apply(FIELD_MANAGER).force();
        let patch = Patch::Apply(self.endpoint(attachment));
        let published = self.api(attachment).patch(&attachment.pod.name, &params, &patch).await;
        published.map(drop).context("cannot write the PodEndpoint")
    }

    /// Brings back an endpoint that someone deleted, but never replaces a successor's.
    pub async fn restore(&self, attachment: &Attachment) -> anyhow::Result<()> {
        if self.stored.read().valid.contains_key(&attachment.pod) {
            return Ok(());
        }
        let params = PostParams { field_manager: Some(FIELD_MANAGER.to_owned()), ..PostParams::default() };
        match self.api(attachment).create(&params, &self.endpoint(attachment)).await {
            Err(kube::Error::Api(status)) if status.is_already_exists() => Ok(()),
            created => created.map(drop).context("cannot restore the PodEndpoint"),
        }
    }

    pub async fn report(
        &self,
        attachment: &Attachment,
        ready: &Verdict,
        backend: Backend,
    ) -> anyhow::Result<()> {
        let stored = self.stored.read().valid.get(&attachment.pod).cloned();
        let Some(stored) = stored.filter(|stored| belongs_to(stored, attachment)) else {
            return Ok(());
        };
        let previous = stored.status.map(|status| status.conditions).unwrap_or_default();
        if Verdict::find(&previous, READY).as_ref() == Some(ready) {
            return Ok(());
        }
        let condition = ready.to_condition(READY, None, &previous, Timestamp::now());
        let patch = Patch::Merge(
            json!({"status": {"conditions": [condition], "wireguardBackend": backend.to_string()}}),
        );
        let patched =
            self.api(attachment).patch_status(&attachment.pod.name, &PatchParams::default(), &patch).await;
        patched.map(drop).context("cannot write the PodEndpoint's status")
    }

    /// A DEL can arrive after a new pod has taken the name, so only our own key is withdrawn.
    pub async fn withdraw(&self, attachment: &Attachment) -> anyhow::Result<()> {
        let api = self.api(attachment);
        let stored = api.get_opt(&attachment.pod.name).await.context("cannot read the PodEndpoint")?;
        let Some(stored) = stored.filter(|stored| belongs_to(stored, attachment)) else {
            return Ok(());
        };
        let unchanged = Preconditions { resource_version: stored.resource_version(), uid: stored.uid() };
        match api.delete(&attachment.pod.name, &DeleteParams::default().preconditions(unchanged)).await {
            Err(kube::Error::Api(status)) if status.is_not_found() => Ok(()),
            deleted => deleted.map(drop).context("cannot delete the PodEndpoint"),
        }
    }

    fn api(&self, attachment: &Attachment) -> Api<PodEndpoint> {
        Api::namespaced(self.client.clone(), &attachment.pod.namespace)
    }

    fn endpoint(&self, attachment: &Attachment) -> PodEndpoint {
        let spec = PodEndpointSpec {
            static_gateway_configuration: attachment.gateway.name.clone(),
            pod_ip_address: format!("{}/32", attachment.steering.address),
            pod_public_key: attachment.steering.key.public_key().to_string(),
        };
        let mut endpoint = PodEndpoint::new(&attachment.pod.name, spec);
        endpoint.labels_mut().insert(NODE_LABEL.to_owned(), self.node.clone());
        endpoint.owner_references_mut().push(OwnerReference {
            api_version: "v1".to_owned(),
            kind: "Pod".to_owned(),
            name: attachment.pod.name.clone(),
            uid: attachment.pod_uid.clone(),
            controller: Some(true),
            block_owner_deletion: None,
        });
        endpoint
    }
}

fn belongs_to(endpoint: &PodEndpoint, attachment: &Attachment) -> bool {
    endpoint.spec.pod_public_key == attachment.steering.key.public_key().to_string()
}
