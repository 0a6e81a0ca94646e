//! The cluster's part of a review. It only reads.

use std::sync::Arc;

use egress_common::api::{GatewayLBConfiguration, GatewayVMConfiguration, Reason};
use egress_common::conditions::Condition;
use egress_common::key::Key;
use egress_common::names;
use egress_common::review::{Finding, Review, Unplanned};
use kube::core::ObjectMeta;
use kube::{Resource, ResourceExt};

use super::gateway_objects::{BALANCER_FINALIZER, GatewayObjects, MACHINES_FINALIZER, is_deleted};
use super::intent;
use super::record_store::RecordStore;
use crate::azure::Arm;
use crate::provision::{self, Intent};

const KEY: &str = "key";

pub async fn review(records: RecordStore, arm: &Arm) -> Review {
    let watches = &records.watches;
    let mut all_objects = watches.all_objects();
    all_objects.sort_by_key(GatewayObjects::created);
    let gateways = all_objects.iter().filter_map(|objects| with_children(objects).to_provision()).collect();
    let intent = Intent { gateways, ..intent::of(watches) };
    let mut review =
        provision::preview(arm, watches.settings.clone(), &intent, Arc::new(records.clone())).await;

    review.checks.extend(all_objects.iter().filter_map(|objects| check_key(&records, objects)));
    let mut malformed = watches.gateways.read().malformed.clone();
    malformed.extend(watches.balancers.read().malformed.clone());
    malformed.extend(watches.machines.read().malformed.clone());
    malformed.retain(|key, _| intent.gateways.iter().all(|gateway| gateway.key != *key));
    for (key, error) in malformed {
        let why =
            Condition::no(Reason::InvalidSpec, format!("It or one of its children cannot be read: {error}"));
        review.checks.push(Finding::failed("gateway", why.clone()).about(&key));
        review.plan.unplanned.push(Unplanned {
            gateway: key.to_string(),
            reason: why.reason,
            message: why.message,
        });
    }
    review
}

/// Running pods know the key that the status shows. `None` if it shows none yet.
fn check_key(RecordStore { api, watches }: &RecordStore, objects: &GatewayObjects) -> Option<Finding> {
    let gateway = objects.parent().filter(|gateway| !is_deleted(gateway.meta()))?;
    let profile = &gateway.status.as_ref()?.gateway_server_profile;
    let published = Some(&profile.public_key).filter(|key| !key.is_empty())?;
    let secret = Key::new(&api.secret_namespace, &names::key_secret(&gateway.uid()?));
    let changes = |message: String| Finding::failed(KEY, Condition::no(Reason::KeyWouldChange, message));
    let finding = match watches.keys.read().valid.get(&secret) {
        Some(key) if key.public_key.as_ref() == Some(published) => Finding::ok(KEY, "It keeps its key."),
        Some(_) => changes(format!("The Secret {secret} does not hold the key that its pods know.")),
        None => {
            let home = profile.private_key_secret_ref.as_ref().and_then(|found| found.namespace.as_ref());
            let hint = home.map(|home| format!(" Its status says that the key is in the namespace {home}."));
            changes(format!("There is no Secret {secret}.{}", hint.unwrap_or_default()))
        }
    };
    Some(finding.about(&objects.key))
}

/// The objects as they would be once the controller had made and adopted the children.
fn with_children(objects: &GatewayObjects) -> GatewayObjects {
    let mut objects = objects.clone();
    let Some(uid) = objects.parent().filter(|gateway| !is_deleted(gateway.meta())).and_then(ResourceExt::uid)
    else {
        return objects;
    };
    let adopt = |child: &mut ObjectMeta, finalizer: &str| {
        child.uid.get_or_insert_with(|| format!("new-{uid}"));
        child.finalizers.get_or_insert_default().push(finalizer.to_owned());
    };
    let name = objects.key.name.clone();
    let balancer =
        objects.balancer.get_or_insert_with(|| GatewayLBConfiguration::new(&name, Default::default()).into());
    adopt(Arc::make_mut(balancer).meta_mut(), BALANCER_FINALIZER);
    let machines =
        objects.machines.get_or_insert_with(|| GatewayVMConfiguration::new(&name, Default::default()).into());
    adopt(Arc::make_mut(machines).meta_mut(), MACHINES_FINALIZER);
    objects
}
