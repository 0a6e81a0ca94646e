//! The PodEndpoints of this node's pods, by which gateway nodes learn their keys.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use egress_common::api::{PodEndpoint, PodEndpointSpec};
use egress_common::cache::{Cache, Key};
use egress_common::conditions::{READY, Verdict};
use egress_datapath::Backend;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use k8s_openapi::jiff::Timestamp;
use kube::api::{DeleteParams, Patch, PatchParams, PostParams, Preconditions};
use kube::runtime::watcher::Config;
use kube::{Api, Client, ResourceExt};
use serde_json::json;
use tokio::sync::Notify;
use tokio::time::sleep;

use super::attachment::{Attachment, Store};
use super::residents::Resident;
use super::with_api_deadline;

const NODE_LABEL: &str = "egressgateway.kubernetes.azure.com/node";
const MAX_LABEL_LENGTH: usize = 63;
/// Lets the watch catch up with our own writes.
const PAUSE: Duration = Duration::from_millis(100);
const RETRY_INTERVAL: Duration = Duration::from_secs(2);
const PUBLISH_ATTEMPTS: u32 = 4;

#[derive(Clone)]
pub struct Endpoints {
    client: Client,
    node: String,
    stored: Cache<PodEndpoint>,
    pod_left: Arc<Notify>,
}

impl Endpoints {
    pub async fn watch(client: &Client, node_name: &str) -> Self {
        let ours = Config::default().labels(&format!("{NODE_LABEL}={}", label_value(node_name)));
        let node = node_name.to_owned();
        let is_ours = move |endpoint: PodEndpoint| (endpoint.spec.node_name == node).then_some(endpoint);
        let stored = Cache::start(Api::all(client.clone()), ours, is_ours).await;
        Self { client: client.clone(), node: node_name.to_owned(), stored, pod_left: Arc::default() }
    }

    /// Takes the name over from any earlier pod or sandbox that had it.
    pub async fn publish(&self, attachment: &Attachment) -> anyhow::Result<()> {
        let (api, endpoint) = (self.api(&attachment.pod), self.endpoint(attachment));
        let write = async || match api.create(&PostParams::default(), &endpoint).await {
            // A merge replaces the list of owners, to which server-side apply would add.
            Err(kube::Error::Api(status)) if status.is_already_exists() => {
                api.patch(&attachment.pod.name, &PatchParams::default(), &Patch::Merge(&endpoint)).await
            }
            created => created,
        };
        let mut attempts = 1;
        loop {
            match write().await {
                // The admission policy may not have seen yet that the pod is on this node.
                Err(kube::Error::Api(_)) if attempts < PUBLISH_ATTEMPTS => sleep(PAUSE * attempts).await,
                published => return published.map(drop).context("cannot write the PodEndpoint"),
            }
            attempts += 1;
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
        match self
            .api(&attachment.pod)
            .patch_status(&attachment.pod.name, &PatchParams::default(), &patch)
            .await
        {
            Err(kube::Error::Api(status)) if status.is_not_found() => Ok(()),
            patched => patched.map(drop).context("cannot write the PodEndpoint's status"),
        }
    }

    /// Has its endpoint withdrawn in the background, so that no DEL waits for the API server.
    pub fn note_departure(&self) {
        self.pod_left.notify_one();
    }

    /// Brings back endpoints that someone deleted, and deletes those whose sandbox has gone.
    pub async fn keep_in_step(mut self, store: Store, mut residents: Cache<Resident>) {
        loop {
            if let Err(error) = self.bring_in_step(&store, &residents).await {
                tracing::warn!("{error:#}");
                sleep(RETRY_INTERVAL).await;
                continue;
            }
            tokio::select! {
                () = self.stored.changed() => {}
                () = residents.changed() => {}
                () = self.pod_left.notified() => {}
            }
            sleep(PAUSE).await;
        }
    }

    async fn bring_in_step(&self, store: &Store, residents: &Cache<Resident>) -> anyhow::Result<()> {
        // In this order: an attachment is saved before its endpoint is published.
        let stored = self.stored.read().valid.clone();
        let attachments = store.load_all()?;
        let is_running = |pod: &Key, uid: &str| {
            residents
                .read()
                .valid
                .get(pod)
                .filter(|resident| resident.uid == uid)
                .map(|resident| resident.running)
        };
        let mut outcome = Ok(());
        for attachment in &attachments {
            if !stored.contains_key(&attachment.pod)
                && is_running(&attachment.pod, &attachment.pod_uid).is_some()
            {
                outcome = outcome.and(with_api_deadline(self.restore(attachment)).await);
            }
        }
        for (pod, endpoint) in &stored {
            // A running pod's tunnel works even if its file has been lost.
            let is_needed = attachments
                .iter()
                .any(|attachment| attachment.pod == *pod && belongs_to(endpoint, attachment))
                || endpoint.owner_references().iter().any(|owner| is_running(pod, &owner.uid) == Some(true));
            if !is_needed {
                outcome = outcome.and(with_api_deadline(self.withdraw(pod, endpoint)).await);
            }
        }
        outcome
    }

    /// Never replaces a successor's.
    async fn restore(&self, attachment: &Attachment) -> anyhow::Result<()> {
        match self.api(&attachment.pod).create(&PostParams::default(), &self.endpoint(attachment)).await {
            Err(kube::Error::Api(status)) if status.is_already_exists() => Ok(()),
            created => created
                .map(drop)
                .with_context(|| format!("cannot restore the PodEndpoint {}", attachment.pod)),
        }
    }

    /// Only the version that was judged: a new pod may have taken the name since.
    async fn withdraw(&self, pod: &Key, endpoint: &PodEndpoint) -> anyhow::Result<()> {
        let unchanged = Preconditions { resource_version: endpoint.resource_version(), uid: endpoint.uid() };
        match self.api(pod).delete(&pod.name, &DeleteParams::default().preconditions(unchanged)).await {
            Err(kube::Error::Api(status)) if matches!(status.code, 404 | 409) => Ok(()),
            deleted => deleted.map(drop).with_context(|| format!("cannot delete the PodEndpoint {pod}")),
        }
    }

    fn api(&self, pod: &Key) -> Api<PodEndpoint> {
        Api::namespaced(self.client.clone(), &pod.namespace)
    }

    fn endpoint(&self, attachment: &Attachment) -> PodEndpoint {
        let spec = PodEndpointSpec {
            static_gateway_configuration: attachment.gateway.name.clone(),
            pod_ip_address: format!("{}/32", attachment.steering.address),
            pod_public_key: attachment.steering.key.public_key().to_string(),
            node_name: self.node.clone(),
        };
        let mut endpoint = PodEndpoint::new(&attachment.pod.name, spec);
        endpoint.labels_mut().insert(NODE_LABEL.to_owned(), label_value(&self.node).to_owned());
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

/// Two long names that end alike only widen each other's watch.
fn label_value(node_name: &str) -> &str {
    let tail = node_name.get(node_name.len().saturating_sub(MAX_LABEL_LENGTH)..).unwrap_or(node_name);
    tail.trim_start_matches(['-', '.'])
}

fn belongs_to(endpoint: &PodEndpoint, attachment: &Attachment) -> bool {
    endpoint.spec.pod_public_key == attachment.steering.key.public_key().to_string()
}
