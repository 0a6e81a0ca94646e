//! Where the provisioner's records are stored: placements in ConfigMaps, and the rest in each gateway's children.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use async_trait::async_trait;
use egress_common::ids::PlacementId;
use egress_common::key::Key;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::api::{DeleteParams, Patch, PatchParams, PostParams};
use kube::{Api, ResourceExt};
use serde_json::{Value, json};

use super::api::{ApiServer, Object, with_deadline};
use super::gateway_objects::{BALANCER_FINALIZER, GatewayObjects, MACHINES_FINALIZER};
use super::placements::{self, Stored};
use super::records::{balancer_status, machines_status, read_all};
use super::watches::Watches;
use crate::provision::{Gateway, Placement, Record, Records};

const RETRY_INTERVAL: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub struct RecordStore {
    pub api: ApiServer,
    pub watches: Watches,
}

impl RecordStore {
    fn config_maps(&self) -> Api<ConfigMap> {
        Api::namespaced(self.api.client.clone(), &self.api.namespace)
    }

    /// Removes the records that were restored from another cluster's backup. They name that cluster's
    /// machines, and only a prefix's tags can say whether it is this one's too.
    pub async fn discard_foreign_placements(&self) {
        let foreign =
            |stored: &Arc<Stored>| (!self.watches.is_own(stored)).then(|| stored.placement.id.clone());
        let ids = Vec::from_iter(self.watches.placements.read().valid.values().filter_map(foreign));
        for id in ids {
            while let Err(error) = self.remove_placement(&id).await {
                tracing::warn!(%id, "cannot remove another cluster's record of addresses: {error:#}");
                tokio::time::sleep(RETRY_INTERVAL).await;
            }
        }
    }

    pub async fn keep_out_foreign_placements(mut self) {
        loop {
            self.watches.placements.changed().await;
            self.discard_foreign_placements().await;
        }
    }

    async fn write_placement(&self, placement: &Placement) -> anyhow::Result<()> {
        let (name, map) = (
            placements::name(&placement.id),
            placements::write(placement, &self.watches.settings.cluster.uid)?,
        );
        with_deadline(async {
            match self.config_maps().patch_metadata(&name, &PatchParams::default(), &Patch::Merge(&map)).await
            {
                Err(kube::Error::Api(status)) if status.is_not_found() => drop(
                    self.config_maps().create(&PostParams::default(), &serde_json::from_value(map)?).await?,
                ),
                patched => drop(patched?),
            }
            Ok(())
        })
        .await
    }

    async fn remove_placement(&self, id: &PlacementId) -> anyhow::Result<()> {
        with_deadline(async {
            match self.config_maps().delete(&placements::name(id), &DeleteParams::default()).await {
                Err(kube::Error::Api(status)) if status.is_not_found() => Ok(()),
                deleted => Ok(deleted.map(drop)?),
            }
        })
        .await
    }

    /// The children that this gateway's record is in, and never a successor's.
    fn objects_of(&self, gateway: &Gateway) -> anyhow::Result<GatewayObjects> {
        let is_same = |objects: &GatewayObjects| {
            objects.to_provision().is_some_and(|current| current.uid == gateway.uid)
        };
        self.watches
            .objects(&gateway.key)
            .filter(is_same)
            .context("the gateway's child resources are missing or malformed")
    }

    /// By JSON patch, which needs no current resourceVersion, yet can insist on the UID.
    async fn replace_status<K: Object>(&self, child: &K, status: Value) -> anyhow::Result<()> {
        let patch = json!([
            {"op": "test", "path": "/metadata/uid", "value": child.uid()},
            {"op": "add", "path": "/status", "value": status},
        ]);
        let patch = Patch::<()>::Json(serde_json::from_value(patch)?);
        let api: Api<K> = self.api.beside(&Key::of(child.meta()));
        api.patch_status(&child.name_any(), &PatchParams::default(), &patch).await?;
        Ok(())
    }
}

#[async_trait]
impl Records for RecordStore {
    fn placements(&self) -> Vec<Placement> {
        self.watches.own_placements().iter().map(|stored| stored.placement.clone()).collect()
    }

    async fn save_placement(&self, placement: &Placement) -> anyhow::Result<()> {
        self.write_placement(placement).await
    }

    async fn delete_placement(&self, id: &PlacementId) -> anyhow::Result<()> {
        self.remove_placement(id).await
    }

    fn load(&self, gateway: &Gateway) -> Record {
        self.watches.objects(&gateway.key).as_ref().map(read_all).unwrap_or_default()
    }

    async fn save(&self, gateway: &Gateway, record: &Record, changed: bool) -> anyhow::Result<()> {
        let objects = self.objects_of(gateway)?;
        with_deadline(async {
            // First, because the agents and the gateway's status go by it.
            if let Some(child) = objects.machines.as_deref() {
                let old = child.status.clone().unwrap_or_default();
                let new = machines_status(record, &old);
                if changed || new != old {
                    self.replace_status(child, json!(new)).await?;
                }
            }
            if let Some(child) = objects.balancer.as_deref() {
                let old = child.status.clone().unwrap_or_default();
                let new = balancer_status(record, &old);
                if changed || new != old {
                    self.replace_status(child, json!(new)).await?;
                }
            }
            Ok(())
        })
        .await
    }

    async fn finish(&self, gateway: &Gateway) -> anyhow::Result<()> {
        let objects = self.objects_of(gateway)?;
        with_deadline(async {
            // Otherwise a restart between the two children would take what is left for unfinished work.
            if let Some(child) = objects.balancer.as_deref() {
                self.replace_status(child, json!({})).await?;
            }
            if let Some(child) = objects.machines.as_deref() {
                self.api.delete(child).await?;
                self.api.remove_finalizer(child, MACHINES_FINALIZER).await?;
            }
            if objects.parent().is_none() {
                self.api.delete_key(&gateway.uid).await?;
            }
            if let Some(child) = objects.balancer.as_deref() {
                self.api.delete(child).await?;
                self.api.remove_finalizer(child, BALANCER_FINALIZER).await?;
            }
            Ok(())
        })
        .await
    }
}
