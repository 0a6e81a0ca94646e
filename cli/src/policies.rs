//! A namespace's egress NetworkPolicies, as a pod agent reads them.

use std::collections::BTreeMap;

use egress_common::key::Key;
use egress_common::listing::for_each;
use egress_common::policy::{Policy, Restriction};
use egress_common::quota::Quota;
use egress_common::selection::PodInfo;
use k8s_openapi::api::networking::v1::NetworkPolicy;
use kube::api::ListParams;

use crate::cluster::Cluster;

#[derive(Default)]
pub struct Policies {
    read: BTreeMap<Key, Policy>,
    /// Why some were left out.
    refusal: Option<String>,
}

impl Policies {
    pub async fn read(cluster: &Cluster, namespace: &str) -> anyhow::Result<Self> {
        let (mut all, mut quota) = (Self::default(), Quota::of_policies());
        let keep = |policy: NetworkPolicy| {
            match quota.admit(&policy) {
                Ok(()) => all.read.extend(Policy::of(&policy).map(|read| (Key::of(&policy.metadata), read))),
                Err(refusal) => all.refusal = Some(refusal),
            }
            Ok(())
        };
        for_each(&cluster.within(Some(namespace)), ListParams::default(), keep).await.map(|()| all)
    }

    /// `None` if the pod may send anywhere. The error is the limit that keeps it from sending at all.
    pub fn restriction(&self, pod: &PodInfo) -> Result<Option<Restriction<'_>>, String> {
        let restriction = Restriction::of(pod, &self.read);
        self.refusal.clone().or_else(|| restriction.as_ref()?.excess(pod)).map_or(Ok(restriction), Err)
    }
}
