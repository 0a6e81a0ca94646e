//! Which gateway a pod uses, and whether that gateway lets it.

mod current;
pub mod selector_records;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

pub use current::{Current, read_records};
use k8s_openapi::api::core::v1::{Namespace, Pod};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;
use kube::core::{Selector, SelectorExt};
use selector_records::{Record, State};

use crate::api::StaticGatewayConfiguration;
use crate::key::Key;
use crate::names::{GATEWAY_ANNOTATION, OWN_POD_ANNOTATION};

pub type Labels = BTreeMap<String, String>;

/// A pod's labels are not kept if it has more.
pub const MOST_LABELS: usize = 1024;
/// One more than a name can have.
const LONGEST_REFERENCE_PART: usize = 254;

/// Whom a gateway is for.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct GatewaySelectors {
    created: Option<Timestamp>,
    pod_selector: Option<Selector>,
    allowed_namespaces: Option<Selector>,
    /// Set if it comes from the record of a selector, which counts only once its gateway has gone.
    record: Option<State>,
}

impl GatewaySelectors {
    pub fn of(gateway: &StaticGatewayConfiguration) -> Self {
        let read = |selector: &Option<LabelSelector>| Selector::try_from(selector.clone()?).ok();
        Self {
            created: gateway.creation_timestamp().map(|time| time.0),
            pod_selector: read(&gateway.spec.pod_selector),
            allowed_namespaces: read(&gateway.spec.allowed_namespaces),
            record: None,
        }
    }

    /// `within_quota` is the answer of its namespace's quota. The selector of a gateway that is past that is not kept, so it
    /// takes every pod, ahead of the others.
    pub fn within_quota(gateway: &StaticGatewayConfiguration, within_quota: &Result<(), String>) -> Self {
        match within_quota {
            Ok(()) => Self::of(gateway),
            Err(_) => Self {
                pod_selector: gateway.spec.pod_selector.as_ref().map(|_| Selector::default()),
                ..Self::default()
            },
        }
    }

    pub(crate) fn of_record(record: &Record) -> Self {
        let pod_selector = Selector::try_from(record.selector.clone()).ok();
        Self { pod_selector, record: Some(record.state), ..Self::default() }
    }

    pub fn selects_pods(&self) -> bool {
        self.pod_selector.is_some()
    }

    /// The selector, if it is that of a deleted gateway whose addresses are retained.
    pub fn holding(&self) -> Option<&Selector> {
        self.pod_selector.as_ref().filter(|_| self.record == Some(State::Holding))
    }

    fn selects(&self, pod: &PodInfo) -> bool {
        let is_too_young =
            matches!(self.record, Some(State::Ended(end)) if pod.created.is_none_or(|time| time > end));
        !is_too_young && self.pod_selector.as_ref().is_some_and(|selector| pod.matches(selector))
    }

    /// Whether pods of `namespace` may use `gateway`, whose selectors these are. A namespace that is not
    /// known gets no consent.
    pub fn consents(&self, gateway: &Key, namespace: &str, namespace_info: Option<&NamespaceInfo>) -> bool {
        let both = self.allowed_namespaces.as_ref().zip(namespace_info);
        gateway.namespace == namespace
            || both.is_some_and(|(allowed, namespace_info)| allowed.matches(&namespace_info.labels))
    }
}

/// What matters of a namespace.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct NamespaceInfo {
    pub labels: Labels,
    pub default_gateway: Option<Key>,
}

impl NamespaceInfo {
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
pub struct PodInfo {
    pub namespace: String,
    /// `None` if it has too many. Then every selector matches it, and a policy allows it nothing.
    pub labels: Option<Labels>,
    /// `None` while it is being admitted.
    pub created: Option<Timestamp>,
    pub named_gateway: Option<Key>,
    /// It is on its node's network, is one of ours, or is a static pod that names no gateway.
    pub is_exempt: bool,
}

impl PodInfo {
    /// `own_namespace` is where static-egress is installed.
    pub fn of(pod: &Pod, own_namespace: &str) -> Self {
        let namespace = pod.namespace().unwrap_or_default();
        let is_ours = namespace == own_namespace && pod.annotations().contains_key(OWN_POD_ANNOTATION);
        let is_static = pod.annotations().contains_key(MIRROR_ANNOTATION)
            && !pod.annotations().contains_key(GATEWAY_ANNOTATION);
        Self {
            labels: (pod.labels().len() <= MOST_LABELS).then(|| pod.labels().clone()),
            created: pod.creation_timestamp().map(|time| time.0),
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

    pub fn matches(&self, selector: &Selector) -> bool {
        self.labels.as_ref().is_none_or(|labels| selector.matches(labels))
    }

    /// Whether no selector or default matters to it.
    pub fn decides_alone(&self) -> bool {
        self.named_gateway.is_some() || self.is_exempt
    }

    /// `all_selectors` may hold the gateways, and the records of selectors, of any namespace.
    pub fn choose<'a>(
        &self,
        namespace_info: Option<&NamespaceInfo>,
        all_selectors: impl IntoIterator<Item = (&'a Key, &'a GatewaySelectors)>,
    ) -> Option<Choice> {
        if self.is_exempt {
            return None;
        }
        let (live, recorded): (Vec<_>, Vec<_>) = (all_selectors.into_iter())
            .filter(|(key, _)| key.namespace == self.namespace)
            .partition(|(_, selectors)| selectors.record.is_none());
        let existing = BTreeSet::from_iter(live.iter().map(|(key, _)| *key));
        let deleted = recorded
            .into_iter()
            .filter(|(key, selectors)| !existing.contains(key) && selectors.selects(self));
        let mut selecting = Vec::from_iter(live.into_iter().filter(|(_, selectors)| selectors.selects(self)));
        selecting.sort_by_key(|(key, selectors)| (selectors.created, *key));
        let (gateway, source) = (self.named_gateway.as_ref().map(|key| (key, Source::Annotation)))
            .or(selecting.first().map(|(key, _)| (*key, Source::PodSelector)))
            .or(deleted.map(|(key, _)| (key, Source::DeletedGateway)).min_by_key(|(key, _)| *key))
            .or(namespace_info.and_then(|namespace_info| {
                Some((namespace_info.default_gateway.as_ref()?, Source::NamespaceDefault))
            }))?;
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
    DeletedGateway,
    NamespaceDefault,
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Annotation => "the pod's annotation",
            Self::PodSelector => "the gateway's podSelector",
            Self::DeletedGateway => "the podSelector that it had",
            Self::NamespaceDefault => "the namespace's annotation",
        })
    }
}

/// For the pods of a deleted gateway that had a `podSelector`.
pub const HOW_TO_LET_GO: &str = "Apply the gateway again to resume. To let its pods leave by their node, apply it \
    without its podSelector, or release its addresses with kubectl egress release and then recreate the pods";

/// Reads `name` or `namespace/name`, as written in `namespace`. Anything else names a gateway that
/// cannot exist, so that a slip drops traffic rather than sends it out by the node.
pub fn parse_reference(namespace: &str, text: &str) -> Key {
    let (namespace, name) = text.split_once('/').unwrap_or((namespace, text));
    let [namespace, name] = [namespace, name]
        .map(str::trim)
        .map(|part| &part[..part.floor_char_boundary(LONGEST_REFERENCE_PART)]);
    Key::new(namespace, name)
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
