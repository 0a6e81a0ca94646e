//! Calls to the API server.

use std::fmt::Debug;
use std::time::Duration;

use anyhow::Context;
use egress_common::ids::GatewayUid;
use egress_common::key::Key;
use egress_common::names;
use k8s_openapi::NamespaceResourceScope;
use k8s_openapi::api::core::v1::Secret;
use kube::api::{DeleteParams, Patch, PatchParams, Preconditions};
use kube::{Api, Client, Resource, ResourceExt};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::json;

/// The name under which the controller writes.
pub const MANAGER: &str = "egress-controller";
const API_DEADLINE: Duration = Duration::from_secs(15);

/// A namespaced resource that can be read and written.
pub trait Object:
    Resource<Scope = k8s_openapi::NamespaceResourceScope, DynamicType = ()>
    + Clone
    + Debug
    + Serialize
    + DeserializeOwned
{
}

impl<
    K: Resource<Scope = k8s_openapi::NamespaceResourceScope, DynamicType = ()>
        + Clone
        + Debug
        + Serialize
        + DeserializeOwned,
> Object for K
{
}

/// A client, and the namespaces in which the controller keeps its own objects.
#[derive(Clone)]
pub struct ApiServer {
    pub client: Client,
    pub namespace: String,
    pub secret_namespace: String,
}

impl ApiServer {
    /// For the objects beside the one that `key` names.
    pub fn beside<K: Resource<Scope = NamespaceResourceScope, DynamicType = ()>>(&self, key: &Key) -> Api<K> {
        Api::namespaced(self.client.clone(), &key.namespace)
    }

    pub async fn delete<K: Object>(&self, object: &K) -> kube::Result<()> {
        let same = Preconditions { uid: object.uid(), resource_version: None };
        let api: Api<K> = self.beside(&Key::of(object.meta()));
        match api.delete(&object.name_any(), &DeleteParams::default().preconditions(same)).await {
            Err(kube::Error::Api(status)) if status.is_not_found() => Ok(()),
            deleted => deleted.map(drop),
        }
    }

    /// Reads the object afresh, so that no other finalizer is lost or brought back.
    pub async fn remove_finalizer<K: Object>(&self, object: &K, finalizer: &str) -> kube::Result<()> {
        let api: Api<K> = self.beside(&Key::of(object.meta()));
        let current = api.get_metadata_opt(&object.name_any()).await?;
        let Some(current) = current.filter(|current| current.uid() == object.uid()) else {
            return Ok(());
        };
        let others: Vec<_> = current.finalizers().iter().filter(|other| *other != finalizer).collect();
        let patch =
            json!({"metadata": {"resourceVersion": current.resource_version(), "finalizers": others}});
        api.patch_metadata(&object.name_any(), &PatchParams::default(), &Patch::Merge(patch)).await.map(drop)
    }

    pub async fn delete_key(&self, gateway: &GatewayUid) -> kube::Result<()> {
        match self.secrets().delete(&names::key_secret(gateway.as_str()), &DeleteParams::default()).await {
            Err(kube::Error::Api(status)) if status.is_not_found() => Ok(()),
            deleted => deleted.map(drop),
        }
    }

    pub fn secrets(&self) -> Api<Secret> {
        Api::namespaced(self.client.clone(), &self.secret_namespace)
    }
}

/// Whether the call was planned from a copy that the watch had yet to bring up to date.
pub fn is_stale(error: &anyhow::Error) -> bool {
    matches!(error.downcast_ref(), Some(kube::Error::Api(status)) if matches!(status.code, 404 | 409))
}

pub async fn with_deadline<T>(call: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    tokio::time::timeout(API_DEADLINE, call).await.context("the API server does not answer")?
}
