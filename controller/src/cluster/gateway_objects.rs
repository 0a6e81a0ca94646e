//! A gateway and its two children, which share its name.

use std::sync::Arc;

use egress_common::api::{
    AzureNames, GatewayLBConfiguration, GatewayVMConfiguration, ReclaimPolicy, StaticGatewayConfiguration,
};
use egress_common::ids::GatewayUid;
use egress_common::key::Key;
use egress_common::names::{ACCEPT_ADDRESSES_ANNOTATION, HAND_BACK_ANNOTATION, INHERIT_ANNOTATION};
use egress_common::selection::parse_reference;
use k8s_openapi::jiff::Timestamp;
use kube::core::ObjectMeta;
use kube::{Resource, ResourceExt};

use crate::provision::{self, NAME_START};

pub const GATEWAY_FINALIZER: &str = "static-gateway-configuration-controller.microsoft.com";
pub const BALANCER_FINALIZER: &str = "gateway-lb-configuration-controller.microsoft.com";
pub const MACHINES_FINALIZER: &str = "gateway-vm-configuration-controller.microsoft.com";
/// On a GatewayVMConfiguration, whose owner is not the gateway itself.
pub const GATEWAY_UID_ANNOTATION: &str = "egressgateway.kubernetes.azure.com/gateway-uid";

/// The objects are shared with the watches, because several loops look at all gateways after each change to one.
#[derive(Clone, Debug)]
pub struct GatewayObjects {
    pub key: Key,
    pub gateway: Option<Arc<StaticGatewayConfiguration>>,
    /// Why the gateway, which exists, cannot be read.
    pub malformed: Option<String>,
    pub balancer: Option<Arc<GatewayLBConfiguration>>,
    pub machines: Option<Arc<GatewayVMConfiguration>>,
}

pub fn is_deleted(metadata: &ObjectMeta) -> bool {
    metadata.deletion_timestamp.is_some()
}

/// The gateway whose retained private addresses this one asks for.
pub fn inherit_from(gateway: &StaticGatewayConfiguration) -> Option<Key> {
    let reference = gateway.annotations().get(INHERIT_ANNOTATION).map(|text| text.trim());
    let reference = reference.filter(|text| !text.is_empty() && gateway.spec.egress.is_private())?;
    Some(parse_reference(&gateway.namespace()?, reference))
}

impl GatewayObjects {
    pub fn children(&self) -> impl Iterator<Item = &ObjectMeta> {
        self.balancer.iter().map(|child| child.meta()).chain(self.machines.iter().map(|child| child.meta()))
    }

    pub fn created(&self) -> Option<Timestamp> {
        self.gateway.as_ref()?.creation_timestamp().map(|time| time.0)
    }

    /// The UID of the gateway that the children were made for.
    pub fn parent_uid(&self) -> Option<&String> {
        let owners = self.balancer.iter().flat_map(|child| child.owner_references());
        let owner = owners
            .into_iter()
            .find(|owner| owner.kind == StaticGatewayConfiguration::kind(&()))
            .map(|owner| &owner.uid);
        owner.or_else(|| self.machines.as_ref()?.annotations().get(GATEWAY_UID_ANNOTATION))
    }

    /// The gateway, unless the children belong to an earlier one of the same name.
    pub fn parent(&self) -> Option<&StaticGatewayConfiguration> {
        self.gateway
            .as_deref()
            .filter(|gateway| self.parent_uid().is_none_or(|uid| gateway.metadata.uid.as_ref() == Some(uid)))
    }

    fn uid(&self) -> Option<&String> {
        let uid = self.parent().and_then(|gateway| gateway.metadata.uid.as_ref()).or(self.parent_uid());
        uid.or_else(|| self.children().find_map(|child| child.uid.as_ref()))
    }

    /// The names that kube-egress-gateway derives from the three objects' UIDs.
    pub fn upstream_names(&self) -> Option<AzureNames> {
        // With one child left, the other's name matches nothing in Azure.
        let uids: Vec<_> = self.children().filter_map(|child| child.uid.clone()).collect();
        Some(AzureNames {
            load_balancer_rule: uids.first()?.clone(),
            ip_configuration: format!("{NAME_START}{}", uids.last()?),
            probe: self.uid()?.clone(),
        })
    }

    pub fn is_complete(&self) -> bool {
        let is_held = |child: Option<&ObjectMeta>, finalizer: &str| {
            child.is_some_and(|child| child.finalizers.iter().flatten().any(|found| found == finalizer))
        };
        is_held(self.balancer.as_deref().map(Resource::meta), BALANCER_FINALIZER)
            && is_held(self.machines.as_deref().map(Resource::meta), MACHINES_FINALIZER)
    }

    /// `None` while there is nowhere to record what would be done.
    ///
    /// Only the deletion of the gateway itself releases anything. A child that is deleted by mistake
    /// stays in place, held by its finalizer, and children that are left alone may be a backup's.
    pub fn to_provision(&self) -> Option<provision::Gateway> {
        let copy = self
            .machines
            .as_ref()
            .map(|child| &child.spec.egress)
            .or(self.balancer.as_ref().map(|child| &child.spec.egress))?;
        let parent = self.parent();
        let deleting = match parent {
            Some(gateway) => is_deleted(gateway.meta()),
            None if self.malformed.is_some() => false,
            None => self.children().any(is_deleted).then_some(true)?,
        };
        let mut spec = parent.map_or(copy, |gateway| &gateway.spec.egress).clone();
        if parent.is_none() {
            spec.public_ip_prefix_reclaim_policy = ReclaimPolicy::Retain;
        }
        let annotation = |name: &str| parent.and_then(|gateway| gateway.annotations().get(name));
        (deleting || self.is_complete()).then_some(provision::Gateway {
            key: self.key.clone(),
            uid: GatewayUid::new(self.uid()?),
            generation: parent.and_then(|gateway| gateway.metadata.generation),
            upstream_names: self.upstream_names()?,
            spec,
            malformed: self.malformed.clone(),
            deleting,
            orphaned: deleting && parent.is_none(),
            accepted_addresses: annotation(ACCEPT_ADDRESSES_ANNOTATION).cloned().unwrap_or_default(),
            hand_back: annotation(HAND_BACK_ANNOTATION)
                .is_some_and(|value| value.trim().eq_ignore_ascii_case("true")),
            inherit_from: parent.and_then(inherit_from),
            reports: Default::default(),
        })
    }
}
