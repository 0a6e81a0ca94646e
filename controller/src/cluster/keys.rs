//! Each gateway's WireGuard key, in a Secret in our own namespace.

use std::collections::BTreeMap;

use egress_common::ids::GatewayUid;
use egress_common::key::Key;
use egress_common::names;
use egress_model::wireguard::PrivateKey;
use k8s_openapi::api::core::v1::Secret;
use kube::ResourceExt;
use kube::core::ObjectMeta;
use serde_json::{Value, json};

const MAX_LABEL_LENGTH: usize = 63;

/// A key Secret.
#[derive(Clone, Debug, PartialEq)]
pub struct Stored {
    /// `None` if the private key is missing or damaged.
    pub public_key: Option<String>,
    pub private_key: Option<PrivateKey>,
    /// Whether its labels name its gateway.
    pub labelled: bool,
    /// The request for a new key that this one answers.
    pub rotation: Option<String>,
    pub resource_version: String,
}

pub fn read(secret: Secret) -> Option<Stored> {
    let private_key = || {
        let text = &secret.data.as_ref()?.get(names::PRIVATE_KEY_ENTRY)?.0;
        str::from_utf8(text).ok()?.parse::<PrivateKey>().ok()
    };
    secret.name_any().starts_with(&names::key_secret("")).then(|| Stored {
        public_key: private_key().map(|key| key.public_key().to_string()),
        private_key: private_key(),
        labelled: secret.labels().contains_key(names::OWNER_NAMESPACE_LABEL),
        rotation: secret.annotations().get(names::ROTATE_KEY_ANNOTATION).cloned(),
        resource_version: secret.resource_version().unwrap_or_default(),
    })
}

/// It has no owner, because an owner must be in the same namespace.
pub fn generate(gateway: &Key, uid: &GatewayUid, rotation: Option<String>) -> Secret {
    Secret {
        metadata: ObjectMeta {
            name: Some(names::key_secret(uid.as_str())),
            labels: Some(labels(gateway)),
            annotations: rotation.map(|value| [(names::ROTATE_KEY_ANNOTATION.to_owned(), value)].into()),
            ..ObjectMeta::default()
        },
        string_data: Some(new_entries()),
        ..Secret::default()
    }
}

/// A merge patch. The key and the request that it answers land together, so none is obeyed twice.
pub fn rotate(rotation: &str, resource_version: &str) -> Value {
    json!({
        "metadata": {"resourceVersion": resource_version, "annotations": {names::ROTATE_KEY_ANNOTATION: rotation}},
        "stringData": new_entries(),
    })
}

fn new_entries() -> BTreeMap<String, String> {
    let private = PrivateKey::generate();
    BTreeMap::from([
        (names::PRIVATE_KEY_ENTRY.to_owned(), private.clone().into()),
        (names::PUBLIC_KEY_ENTRY.to_owned(), private.public_key().into()),
    ])
}

pub fn labels(gateway: &Key) -> BTreeMap<String, String> {
    let name: String = gateway.name.chars().take(MAX_LABEL_LENGTH).collect();
    BTreeMap::from([
        (names::OWNER_NAMESPACE_LABEL.to_owned(), gateway.namespace.clone()),
        (names::OWNER_NAME_LABEL.to_owned(), name.trim_end_matches(['-', '.']).to_owned()),
    ])
}
