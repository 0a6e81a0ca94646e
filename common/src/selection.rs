//! Which gateway a pod uses, and whether that gateway lets it.

use std::collections::BTreeMap;
use std::fmt;

use k8s_openapi::api::core::v1::{Namespace, Pod};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;
use kube::core::{Selector, SelectorExt};

use crate::api::StaticGatewayConfiguration;
use crate::cache::Key;
use crate::names::{GATEWAY_ANNOTATION, OWN_POD_ANNOTATION};

pub type Labels = BTreeMap<String, String>;

/// Whom a gateway is for.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Offer {
    created: Option<Timestamp>,
    pod_selector: Option<Selector>,
    allowed_namespaces: Option<Selector>,
}

impl Offer {
    pub fn of(gateway: &StaticGatewayConfiguration) -> Self {
        let read = |selector: &Option<LabelSelector>| Selector::try_from(selector.clone()?).ok();
        Self {
            created: gateway.creation_timestamp().map(|time| time.0),
            pod_selector: read(&gateway.spec.pod_selector),
            allowed_namespaces: read(&gateway.spec.allowed_namespaces),
        }
    }

    pub fn selects_pods(&self) -> bool {
        self.pod_selector.is_some()
    }

    /// Whether pods of `namespace` may use `gateway`, whose offer this is. A namespace that is not
    /// known gets no consent.
    pub fn consents(&self, gateway: &Key, namespace: &str, tenant: Option<&Tenant>) -> bool {
        let both = self.allowed_namespaces.as_ref().zip(tenant);
        gateway.namespace == namespace
            || both.is_some_and(|(allowed, tenant)| allowed.matches(&tenant.labels))
    }
}

/// What matters of a namespace.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Tenant {
    pub labels: Labels,
    pub default_gateway: Option<Key>,
}

impl Tenant {
    pub fn of(namespace: &Namespace) -> Self {
        let default = namespace.annotations().get(GATEWAY_ANNOTATION);
        Self {
            labels: namespace.labels().clone(),
            default_gateway: default.map(|text| parse_reference(&namespace.name_any(), text)),
        }
    }

    /// Its key in a cache of namespaces.
    pub fn key(name: &str) -> Key {
        Key::new("", name)
    }
}

/// On the API server's copy of a pod that a kubelet runs from a file.
pub const MIRROR_ANNOTATION: &str = "kubernetes.io/config.mirror";

/// What matters of a pod.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Candidate {
    pub namespace: String,
    pub labels: Labels,
    pub named_gateway: Option<Key>,
    /// It is on its node's network, is one of ours, or is a static pod that names no gateway.
    pub is_exempt: bool,
}

impl Candidate {
    /// `own_namespace` is where static-egress is installed.
    pub fn of(pod: &Pod, own_namespace: &str) -> Self {
        let namespace = pod.namespace().unwrap_or_default();
        let is_ours = namespace == own_namespace && pod.annotations().contains_key(OWN_POD_ANNOTATION);
        let is_static = pod.annotations().contains_key(MIRROR_ANNOTATION)
            && !pod.annotations().contains_key(GATEWAY_ANNOTATION);
        Self {
            labels: pod.labels().clone(),
            named_gateway: pod
                .annotations()
                .get(GATEWAY_ANNOTATION)
                .map(|text| parse_reference(&namespace, text)),
            is_exempt: is_ours
                || is_static
                || pod.spec.as_ref().is_some_and(|spec| spec.host_network == Some(true)),
            namespace,
        }
    }

    /// `offers` may hold the gateways of any namespace.
    pub fn choose<'a>(
        &self,
        tenant: Option<&Tenant>,
        offers: impl IntoIterator<Item = (&'a Key, &'a Offer)>,
    ) -> Option<Choice> {
        if self.is_exempt {
            return None;
        }
        let selects = |(key, offer): &(&Key, &Offer)| {
            key.namespace == self.namespace
                && offer.pod_selector.as_ref().is_some_and(|selector| selector.matches(&self.labels))
        };
        let mut selecting: Vec<_> = offers.into_iter().filter(selects).collect();
        selecting.sort_by_key(|(key, offer)| (offer.created, *key));
        let (gateway, source) = (self.named_gateway.as_ref().map(|key| (key, Source::Annotation)))
            .or(selecting.first().map(|(key, _)| (*key, Source::PodSelector)))
            .or(
                tenant.and_then(|tenant| Some((tenant.default_gateway.as_ref()?, Source::NamespaceDefault)))
            )?;
        let overruled = selecting.iter().map(|(key, _)| *key).filter(|key| *key != gateway);
        Some(Choice { gateway: gateway.clone(), source, overruled: overruled.cloned().collect() })
    }
}

/// The gateway need not exist, or consent. The pod's traffic is then dropped.
#[derive(Clone, Debug, PartialEq)]
pub struct Choice {
    pub gateway: Key,
    pub source: Source,
    /// Other gateways whose selectors match the pod.
    pub overruled: Vec<Key>,
}

/// In order of precedence.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    Annotation,
    PodSelector,
    NamespaceDefault,
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Annotation => "the pod's annotation",
            Self::PodSelector => "the gateway's podSelector",
            Self::NamespaceDefault => "the namespace's annotation",
        })
    }
}

/// Reads `name` or `namespace/name`, as written in `namespace`. Anything else names a gateway that
/// cannot exist, so that a slip drops traffic rather than sends it out by the node.
pub fn parse_reference(namespace: &str, text: &str) -> Key {
    let (namespace, name) = text.split_once('/').unwrap_or((namespace, text));
    Key::new(namespace.trim(), name.trim())
}

/// The shortest text that [`parse_reference`] reads back.
pub fn write_reference(namespace: &str, gateway: &Key) -> String {
    if gateway.namespace == namespace && is_well_formed(gateway) {
        gateway.name.clone()
    } else {
        gateway.to_string()
    }
}

pub fn is_well_formed(gateway: &Key) -> bool {
    !gateway.namespace.is_empty() && !gateway.name.is_empty() && !gateway.name.contains('/')
}

#[cfg(test)]
mod tests;
