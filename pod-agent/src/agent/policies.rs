//! The NetworkPolicies of the namespaces that have a gateway's pod on this node. No other is read.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::pin::pin;
use std::time::Duration;

use egress_common::cache::Cache;
use egress_common::policy::Policy;
use egress_common::quota::Quota;
use egress_common::tasks::TASKS;
use k8s_openapi::api::networking::v1::NetworkPolicy;
use kube::{Api, Client, ResourceExt};
use tokio::sync::watch;
use tokio::task::AbortHandle;
use tokio::time::timeout;

/// How long a pod that is given a gateway keeps its old path while its policies are listed.
const PATIENCE: Duration = Duration::from_secs(2);

#[derive(PartialEq)]
pub struct Stored {
    pub version: String,
    /// `None` for one about ingress alone.
    pub egress: Option<Policy>,
}

#[derive(Clone)]
pub enum Listing {
    Overdue,
    Complete(Cache<Stored>),
}

pub struct Policies {
    client: Client,
    tasks: BTreeMap<String, AbortHandle>,
    listings: watch::Sender<BTreeMap<String, Listing>>,
}

impl Policies {
    pub fn new(client: Client) -> Self {
        Self { client, tasks: BTreeMap::new(), listings: watch::Sender::default() }
    }

    pub fn watch_only(&mut self, namespaces: &BTreeSet<&str>) {
        for (namespace, task) in self.tasks.extract_if(.., |namespace, _| !namespaces.contains(&**namespace))
        {
            task.abort();
            self.listings.send_modify(|listings| drop(listings.remove(&namespace)));
        }
        for namespace in namespaces.iter().map(ToString::to_string) {
            let start = || {
                TASKS.spawn_finite(
                    "NetworkPolicies",
                    follow(self.client.clone(), namespace.clone(), self.listings.clone()),
                )
            };
            self.tasks.entry(namespace.clone()).or_insert_with(start);
        }
    }

    /// `None` while the first listing is under way.
    pub fn of(&self, namespace: &str) -> Option<Listing> {
        self.listings.borrow().get(namespace).cloned()
    }

    pub fn changes(&self) -> watch::Receiver<BTreeMap<String, Listing>> {
        self.listings.subscribe()
    }
}

async fn follow(client: Client, namespace: String, listings: watch::Sender<BTreeMap<String, Listing>>) {
    let publish =
        |listing| listings.send_modify(|listings| drop(listings.insert(namespace.clone(), listing)));
    let read = |policy: NetworkPolicy| {
        Some(Stored { version: policy.resource_version()?, egress: Policy::of(&policy) })
    };
    let mut starting =
        pin!(Cache::start_within(Quota::of_policies(), Api::namespaced(client, &namespace), read));
    let mut cache = match timeout(PATIENCE, &mut starting).await {
        Ok(cache) => cache,
        Err(_) => {
            publish(Listing::Overdue);
            starting.await
        }
    };
    loop {
        publish(Listing::Complete(cache.clone()));
        cache.changed().await;
    }
}

/// Stands for a set of policies, each at one version.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Versions(u64);

impl Versions {
    /// In any order.
    pub fn with(self, name: &str, version: &str) -> Self {
        let mut hasher = DefaultHasher::new();
        (name, version).hash(&mut hasher);
        Self(self.0.wrapping_add(hasher.finish()))
    }
}
