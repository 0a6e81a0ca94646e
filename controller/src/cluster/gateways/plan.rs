//! The steps that one gateway's objects need.

use egress_common::api::{
    GatewayLBConfiguration, GatewayLBConfigurationSpec, GatewayVMConfiguration, GatewayVMConfigurationSpec,
    Reason, StaticGatewayConfiguration, StaticGatewayConfigurationStatus,
};
use egress_common::names;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::core::ObjectMeta;
use kube::{Resource, ResourceExt};

use crate::cluster::gateway_objects::{
    BALANCER_FINALIZER, GATEWAY_FINALIZER, GATEWAY_UID_ANNOTATION, GatewayObjects, MACHINES_FINALIZER,
    is_deleted,
};
use crate::cluster::keys;

#[derive(Debug)]
pub enum Step {
    AddFinalizer(Box<StaticGatewayConfiguration>),
    CreateKey {
        rotation: Option<String>,
    },
    LabelKey,
    RotateKey {
        rotation: String,
        resource_version: String,
    },
    /// Creates the child if it has no resourceVersion.
    WriteBalancer(GatewayLBConfiguration),
    WriteMachines(GatewayVMConfiguration),
    WriteStatus(StaticGatewayConfigurationStatus),
    /// The gateway went without its finalizer. Deleting the children has its addresses retained.
    DeleteOrphans,
    /// Everything else has gone.
    Finish,
}

/// Each step's result shows in the watches and brings on the next.
pub fn plan(
    objects: &GatewayObjects,
    key: Option<&keys::Stored>,
    status: Option<StaticGatewayConfigurationStatus>,
) -> Vec<Step> {
    let Some(gateway) = objects.parent() else {
        let is_orphaned = objects.malformed.is_none() && !objects.children().all(is_deleted);
        return is_orphaned.then_some(Step::DeleteOrphans).into_iter().collect();
    };
    let is_held = gateway.finalizers().iter().any(|finalizer| finalizer == GATEWAY_FINALIZER);
    let mut steps = Vec::new();
    if is_deleted(gateway.meta()) {
        if objects.children().next().is_none() {
            return is_held.then_some(Step::Finish).into_iter().collect();
        }
    } else if !is_held {
        let mut held = gateway.clone();
        held.finalizers_mut().push(GATEWAY_FINALIZER.to_owned());
        return vec![Step::AddFinalizer(Box::new(held))];
    } else {
        steps.extend(plan_key(gateway, key, status.as_ref()));
        steps.extend(plan_children(objects, gateway));
    }
    steps.extend(status.filter(|status| gateway.status.as_ref() != Some(status)).map(Step::WriteStatus));
    steps
}

fn plan_key(
    gateway: &StaticGatewayConfiguration,
    key: Option<&keys::Stored>,
    status: Option<&StaticGatewayConfigurationStatus>,
) -> Option<Step> {
    let rotation = gateway.annotations().get(names::ROTATE_KEY_ANNOTATION).cloned();
    let Some(key) = key else {
        return Some(Step::CreateKey { rotation });
    };
    if !key.labelled {
        return Some(Step::LabelKey);
    }
    let rotation = rotation.filter(|wanted| key.rotation.as_ref() != Some(wanted))?;
    // A node without its agent would keep the old key, and so lose its pods.
    let all_can_follow = status?.nodes.iter().all(|node| node.reason != Reason::AgentNotRunning);
    all_can_follow.then(|| Step::RotateKey { rotation, resource_version: key.resource_version.clone() })
}

fn plan_children(objects: &GatewayObjects, gateway: &StaticGatewayConfiguration) -> Vec<Step> {
    let (name, egress) = (&objects.key.name, &gateway.spec.egress);
    let mut balancer = objects
        .balancer
        .as_deref()
        .cloned()
        .unwrap_or_else(|| GatewayLBConfiguration::new(name, Default::default()));
    balancer.spec = GatewayLBConfigurationSpec { egress: egress.clone() };
    adopt(balancer.meta_mut(), gateway.controller_owner_ref(&()), BALANCER_FINALIZER);
    if objects.balancer.as_deref() != Some(&balancer) {
        return vec![Step::WriteBalancer(balancer)];
    }

    let mut machines = objects
        .machines
        .as_deref()
        .cloned()
        .unwrap_or_else(|| GatewayVMConfiguration::new(name, Default::default()));
    machines.spec = GatewayVMConfigurationSpec { egress: egress.clone() };
    machines.annotations_mut().insert(GATEWAY_UID_ANNOTATION.to_owned(), gateway.uid().unwrap_or_default());
    adopt(machines.meta_mut(), balancer.controller_owner_ref(&()), MACHINES_FINALIZER);
    (objects.machines.as_deref() != Some(&machines))
        .then_some(Step::WriteMachines(machines))
        .into_iter()
        .collect()
}

fn adopt(child: &mut ObjectMeta, owner: Option<OwnerReference>, finalizer: &str) {
    // The API server takes no new finalizer then, and the garbage collector would fight over the owner.
    if is_deleted(child) {
        return;
    }
    let finalizers = child.finalizers.get_or_insert_default();
    if !finalizers.iter().any(|found| found == finalizer) {
        finalizers.push(finalizer.to_owned());
    }
    let owners = child.owner_references.get_or_insert_default();
    if let Some(owner) = owner.filter(|owner| !owners.iter().any(|found| found.uid == owner.uid)) {
        owners.retain(|found| found.controller != Some(true));
        owners.push(owner);
    }
}

#[cfg(test)]
mod tests;
