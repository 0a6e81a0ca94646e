//! Stores each gateway's record in the status of its two children.

use std::collections::BTreeMap;
use std::fmt::Debug;

use anyhow::Context;
use async_trait::async_trait;
use egress_common::api::{GatewayLBConfigurationStatus, GatewayVMConfigurationStatus};
use egress_common::cache::Key;
use egress_common::conditions::Verdict;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use k8s_openapi::jiff::Timestamp;
use kube::api::{DeleteParams, Patch, PatchParams, Preconditions};
use kube::{Api, Resource, ResourceExt};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::family::{BALANCER_FINALIZER, Family, MACHINES_FINALIZER};
use super::{Cluster, with_deadline};
use crate::provision::{Gateway, Record, Records, Stage};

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

pub fn read(family: &Family) -> Record {
    let balancer = family.balancer.as_ref().and_then(|child| child.status.clone()).unwrap_or_default();
    let machines = family.machines.as_ref().and_then(|child| child.status.clone()).unwrap_or_default();
    let conditions = [balancer.conditions, machines.conditions].concat();
    let verdict = |stage: Stage| Some((stage, Verdict::find(&conditions, stage.condition_type())?));
    Record {
        pool: machines.pool,
        claimed_prefixes: machines.claimed_prefix_ids.iter().filter_map(|id| id.parse().ok()).collect(),
        managed_prefix: machines.managed_prefix_id.parse().ok(),
        frontend: balancer.frontend_ip.parse().ok(),
        port: u16::try_from(balancer.server_port).ok().filter(|port| *port != 0),
        addresses: machines.egress_ip_prefix,
        profiles: machines.gateway_vm_profiles,
        machines: machines.machines,
        generation: machines.gateway_generation,
        verdicts: Stage::ALL.into_iter().filter_map(verdict).collect(),
    }
}

fn conditions(
    verdicts: &BTreeMap<Stage, Verdict>,
    for_balancer: bool,
    previous: &[Condition],
) -> Vec<Condition> {
    let here = verdicts.iter().filter(|(stage, _)| (**stage == Stage::LoadBalancer) == for_balancer);
    here.map(|(stage, verdict)| {
        verdict.to_condition(stage.condition_type(), None, previous, Timestamp::now())
    })
    .collect()
}

fn balancer_status(record: &Record, previous: &GatewayLBConfigurationStatus) -> GatewayLBConfigurationStatus {
    GatewayLBConfigurationStatus {
        frontend_ip: record.frontend.map(|address| address.to_string()).unwrap_or_default(),
        server_port: record.port.unwrap_or_default().into(),
        egress_ip_prefix: record.addresses.clone(),
        conditions: conditions(&record.verdicts, true, &previous.conditions),
    }
}

fn machines_status(record: &Record, previous: &GatewayVMConfigurationStatus) -> GatewayVMConfigurationStatus {
    GatewayVMConfigurationStatus {
        egress_ip_prefix: record.addresses.clone(),
        gateway_vm_profiles: record.profiles.clone(),
        machines: record.machines.clone(),
        pool: record.pool.clone(),
        claimed_prefix_ids: record.claimed_prefixes.iter().map(ToString::to_string).collect(),
        managed_prefix_id: record.managed_prefix.as_ref().map(ToString::to_string).unwrap_or_default(),
        gateway_generation: record.generation,
        conditions: conditions(&record.verdicts, false, &previous.conditions),
    }
}

impl Cluster {
    /// The children that this gateway's record is in, and never a successor's.
    fn family_of(&self, gateway: &Gateway) -> anyhow::Result<Family> {
        let is_same =
            |family: &Family| family.to_provision().is_some_and(|current| current.uid == gateway.uid);
        self.family(&gateway.key)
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
    fn load(&self, gateway: &Gateway) -> Record {
        self.family(&gateway.key).as_ref().map(read).unwrap_or_default()
    }

    async fn save(&self, gateway: &Gateway, record: &Record, changed: bool) -> anyhow::Result<()> {
        let family = self.family_of(gateway)?;
        with_deadline(async {
            // First, because it holds the claims.
            if let Some(child) = &family.machines {
                let old = child.status.clone().unwrap_or_default();
                let new = machines_status(record, &old);
                if changed || new != old {
                    self.replace_status(child, json!(new)).await?;
                }
            }
            if let Some(child) = &family.balancer {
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
        let family = self.family_of(gateway)?;
        with_deadline(async {
            // Otherwise a restart between the two children would take what is left for unfinished work.
            if let Some(child) = &family.balancer {
                self.replace_status(child, json!({})).await?;
            }
            if let Some(child) = &family.machines {
                self.delete(child).await?;
                self.remove_finalizer(child, MACHINES_FINALIZER).await?;
            }
            if family.parent().is_none() {
                self.delete_key(&gateway.uid).await?;
            }
            if let Some(child) = &family.balancer {
                self.delete(child).await?;
                self.remove_finalizer(child, BALANCER_FINALIZER).await?;
            }
            Ok(())
        })
        .await
    }
}
