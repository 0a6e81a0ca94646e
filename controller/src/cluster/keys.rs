//! Each gateway's WireGuard key, in a Secret in our own namespace.

use std::collections::BTreeMap;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use egress_common::cache::Key;
use egress_common::names;
use k8s_openapi::api::core::v1::Secret;
use kube::ResourceExt;
use kube::core::ObjectMeta;
use x25519_dalek::{PublicKey, StaticSecret};

const MAX_LABEL_LENGTH: usize = 63;

/// A key Secret, without its private key.
#[derive(Clone, Debug, PartialEq)]
pub struct Stored {
    /// `None` if the private key is missing or damaged.
    pub public_key: Option<String>,
    /// Gateway agents watch by the label.
    pub labelled: bool,
}

pub fn read(secret: Secret) -> Option<Stored> {
    let private_key = || {
        let text = &secret.data.as_ref()?.get(names::PRIVATE_KEY_ENTRY)?.0;
        <[u8; 32]>::try_from(STANDARD.decode(text.trim_ascii()).ok()?).ok()
    };
    secret.name_any().starts_with(&names::key_secret("")).then(|| Stored {
        public_key: private_key().map(|bytes| STANDARD.encode(PublicKey::from(&StaticSecret::from(bytes)))),
        labelled: secret.labels().contains_key(names::OWNER_NAMESPACE_LABEL),
    })
}

/// It has no owner, because an owner must be in the same namespace.
pub fn generate(gateway: &Key, gateway_uid: &str) -> Secret {
    let private = StaticSecret::random();
    let entries = [
        (names::PRIVATE_KEY_ENTRY.to_owned(), STANDARD.encode(private.as_bytes())),
        (names::PUBLIC_KEY_ENTRY.to_owned(), STANDARD.encode(PublicKey::from(&private))),
    ];
    Secret {
        metadata: ObjectMeta {
            name: Some(names::key_secret(gateway_uid)),
            labels: Some(labels(gateway)),
            ..ObjectMeta::default()
        },
        string_data: Some(entries.into()),
        ..Secret::default()
    }
}

pub fn labels(gateway: &Key) -> BTreeMap<String, String> {
    let name: String = gateway.name.chars().take(MAX_LABEL_LENGTH).collect();
    BTreeMap::from([
        (names::OWNER_NAMESPACE_LABEL.to_owned(), gateway.namespace.clone()),
        (names::OWNER_NAME_LABEL.to_owned(), name.trim_end_matches(['-', '.']).to_owned()),
    ])
}
