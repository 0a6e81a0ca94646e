//! Identifiers, each with a type of its own so that none can be passed for another.

use std::fmt;

use egress_model::pod::GatewayRef;
use kube::core::ObjectMeta;
use serde::{Deserialize, Serialize};

use crate::key::Key;

macro_rules! identifier {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        pub struct $name(String);

        impl $name {
            pub fn new(text: impl Into<String>) -> Self {
                Self(text.into())
            }

            pub fn as_str(&self) -> &str {
                &self.0
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(&self.0)
            }
        }
    };
}

identifier! {
    /// The UID of a Pod in the API server.
    PodUid
}

identifier! {
    /// The UID by which the container runtime knows a pod. For a static pod it is not its mirror's [`PodUid`].
    RuntimePodUid
}

identifier! {
    /// The UID of a StaticGatewayConfiguration.
    GatewayUid
}

identifier! {
    /// The id of one source of a gateway's addresses in one pool.
    PlacementId
}

impl PodUid {
    pub fn of(pod: &ObjectMeta) -> Option<Self> {
        pod.uid.clone().map(Self)
    }
}

impl GatewayUid {
    pub fn of(gateway: &ObjectMeta) -> Option<Self> {
        gateway.uid.clone().map(Self)
    }
}

impl From<&Key> for GatewayRef {
    fn from(key: &Key) -> Self {
        Self::new(&key.namespace, &key.name)
    }
}

impl From<&GatewayRef> for Key {
    fn from(gateway: &GatewayRef) -> Self {
        let (namespace, name) = gateway.namespace_and_name();
        Self::new(namespace, name)
    }
}
