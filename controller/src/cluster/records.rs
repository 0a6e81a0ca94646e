//! Shows each gateway's record in the status of its two children.

use std::collections::BTreeMap;
use std::fmt::Debug;

use anyhow::Context;
use async_trait::async_trait;
use egress_common::api::{AzureNames, GatewayLBConfigurationStatus, GatewayVMConfigurationStatus};
use egress_common::cache::Key;
use egress_common::conditions::Condition;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition as StoredCondition;
use k8s_openapi::jiff::Timestamp;
use kube::api::{DeleteParams, Patch, PatchParams, Preconditions};
use kube::{Api, Resource, ResourceExt};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::gateway_objects::{BALANCER_FINALIZER, GatewayObjects, MACHINES_FINALIZER};
use super::{Cluster, with_deadline};
use crate::provision::{Gateway, Placement, Record, Records, Stage};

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

/// The GatewayVMConfiguration holds all of it, unless kube-egress-gateway or format 1 wrote the children.
pub fn read(objects: &GatewayObjects) -> Record {
    let balancer = objects.balancer.as_ref().and_then(|child| child.status.clone()).unwrap_or_default();
    let machines = objects.machines.as_ref().and_then(|child| child.status.clone()).unwrap_or_default();
    // The other child's condition alone would pass for a record that has nothing.
    let stored = if machines.conditions.is_empty() {
        Vec::new()
    } else {
        [machines.conditions, balancer.conditions].concat()
    };
    let condition = |stage: Stage| Some((stage, Condition::find(&stored, stage.condition_type())?));
    let (frontend, port) = match machines.tunnels.first() {
        Some(tunnel) => (&tunnel.frontend_ip, tunnel.port),
        None => (&balancer.frontend_ip, u16::try_from(balancer.server_port).ok().filter(|port| *port != 0)),
    };
    Record {
        pool: machines.pool,
        names: machines
            .tunnels
            .first()
            .map_or_else(|| last_names(objects), |tunnel| tunnel.azure_names.clone()),
        claimed_prefixes: machines.claimed_prefix_ids.iter().filter_map(|id| id.parse().ok()).collect(),
        managed_prefix: machines.managed_prefix_id.parse().ok(),
        frontend: frontend.parse().ok(),
        port,
        addresses: machines.egress_ip_prefix,
        profiles: machines.gateway_vm_profiles,
        machines: machines.machines,
        tunnels: machines.tunnels,
        generation: machines.gateway_generation,
        conditions: Stage::ALL.into_iter().chain([Stage::HandedBack]).filter_map(condition).collect(),
    }
}

/// The gateway's own status keeps them, in case a child has had to be made again.
fn last_names(objects: &GatewayObjects) -> AzureNames {
    let derived = objects.upstream_names().unwrap_or_default();
    match objects
        .parent()
        .and_then(|gateway| gateway.status.as_ref())
        .map(|status| status.azure_names.clone())
    {
        Some(kept) if kept.ip_configuration.is_empty() => derived,
        Some(kept) if kept.probe.is_empty() => AzureNames { probe: derived.probe, ..kept },
        kept => kept.unwrap_or(derived),
    }
}

/// With what the gateway's own status shows, where its children have lost theirs.
fn read_all(objects: &GatewayObjects) -> Record {
    let mut record = read(objects);
    if let Some(status) = objects.parent().and_then(|gateway| gateway.status.as_ref()) {
        let endpoint = status.gateway_server_profile.endpoint().filter(|_| record.tunnels.is_empty());
        if record.conditions.is_empty() && record.addresses.is_empty() {
            record.addresses.clone_from(&status.egress_ip_prefix);
            record.claimed_prefixes.extend(status.public_ip_prefix_id.parse().ok());
        }
        if let Some(endpoint) = endpoint.filter(|_| record.port.is_none() && !record.addresses.is_empty()) {
            (record.frontend, record.port) = (Some(*endpoint.ip()), Some(endpoint.port()));
        }
    }
    record
}

fn to_stored(
    conditions: &BTreeMap<Stage, Condition>,
    for_balancer: bool,
    previous: &[StoredCondition],
) -> Vec<StoredCondition> {
    let here = conditions.iter().filter(|(stage, _)| !for_balancer || **stage == Stage::LoadBalancer);
    here.map(|(stage, condition)| {
        condition.to_stored(stage.condition_type(), None, previous, Timestamp::now())
    })
    .collect()
}

fn balancer_status(record: &Record, previous: &GatewayLBConfigurationStatus) -> GatewayLBConfigurationStatus {
    GatewayLBConfigurationStatus {
        frontend_ip: record.frontend.map(|address| address.to_string()).unwrap_or_default(),
        server_port: record.port.unwrap_or_default().into(),
        egress_ip_prefix: record.addresses.clone(),
        conditions: to_stored(&record.conditions, true, &previous.conditions),
    }
}

fn machines_status(record: &Record, previous: &GatewayVMConfigurationStatus) -> GatewayVMConfigurationStatus {
    GatewayVMConfigurationStatus {
        egress_ip_prefix: record.addresses.clone(),
        gateway_vm_profiles: record.profiles.clone(),
        machines: record.machines.clone(),
        tunnels: record.tunnels.clone(),
        pool: record.pool.clone(),
        claimed_prefix_ids: record.claimed_prefixes.iter().map(ToString::to_string).collect(),
        managed_prefix_id: record.managed_prefix.as_ref().map(ToString::to_string).unwrap_or_default(),
        gateway_generation: record.generation,
        conditions: to_stored(&record.conditions, false, &previous.conditions),
    }
}

impl Cluster {
    /// The children that this gateway's record is in, and never a successor's.
    fn objects_of(&self, gateway: &Gateway) -> anyhow::Result<GatewayObjects> {
        let is_same = |objects: &GatewayObjects| {
            objects.to_provision().is_some_and(|current| current.uid == gateway.uid)
        };
        self.objects(&gateway.key)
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
        let api: Api<K> = self.api(&Key::of(child.meta()));
        api.patch_status(&child.name_any(), &PatchParams::default(), &patch).await?;
        Ok(())
    }

    pub(super) async fn delete<K: Object>(&self, object: &K) -> kube::Result<()> {
        let same = Preconditions { uid: object.uid(), resource_version: None };
        let api: Api<K> = self.api(&Key::of(object.meta()));
        match api.delete(&object.name_any(), &DeleteParams::default().preconditions(same)).await {
            Err(kube::Error::Api(status)) if status.is_not_found() => Ok(()),
            deleted => deleted.map(drop),
        }
    }

    /// Reads the object afresh, so that no other finalizer is lost or brought back.
    pub(super) async fn remove_finalizer<K: Object>(&self, object: &K, finalizer: &str) -> kube::Result<()> {
        let api: Api<K> = self.api(&Key::of(object.meta()));
        let current = api.get_metadata_opt(&object.name_any()).await?;
        let Some(current) = current.filter(|current| current.uid() == object.uid()) else {
            return Ok(());
        };
        let others: Vec<_> = current.finalizers().iter().filter(|other| *other != finalizer).collect();
        let patch =
            json!({"metadata": {"resourceVersion": current.resource_version(), "finalizers": others}});
        api.patch_metadata(&object.name_any(), &PatchParams::default(), &Patch::Merge(patch)).await.map(drop)
    }
}

#[async_trait]
impl Records for Cluster {
    fn placements(&self) -> Vec<Placement> {
        self.own_placements().into_iter().map(|stored| stored.placement).collect()
    }

    async fn save_placement(&self, placement: &Placement) -> anyhow::Result<()> {
        self.write_placement(placement).await
    }

    async fn delete_placement(&self, id: &str) -> anyhow::Result<()> {
        self.remove_placement(id).await
    }

    fn load(&self, gateway: &Gateway) -> Record {
        self.objects(&gateway.key).as_ref().map(read_all).unwrap_or_default()
    }

    async fn save(&self, gateway: &Gateway, record: &Record, changed: bool) -> anyhow::Result<()> {
        let objects = self.objects_of(gateway)?;
        with_deadline(async {
            // First, because the agents and the gateway's status go by it.
            if let Some(child) = &objects.machines {
                let old = child.status.clone().unwrap_or_default();
                let new = machines_status(record, &old);
                if changed || new != old {
                    self.replace_status(child, json!(new)).await?;
                }
            }
            if let Some(child) = &objects.balancer {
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
            if let Some(child) = &objects.balancer {
                self.replace_status(child, json!({})).await?;
            }
            if let Some(child) = &objects.machines {
                self.delete(child).await?;
                self.remove_finalizer(child, MACHINES_FINALIZER).await?;
            }
            if objects.parent().is_none() {
                self.delete_key(&gateway.uid).await?;
            }
            if let Some(child) = &objects.balancer {
                self.delete(child).await?;
                self.remove_finalizer(child, BALANCER_FINALIZER).await?;
            }
            Ok(())
        })
        .await
    }
}
