//! What decides pods' gateways, read from the API server and not from a watch, which can lag.

use std::collections::BTreeMap;

use anyhow::{Context, anyhow};
use k8s_openapi::api::core::v1::{ConfigMap, Namespace};
use kube::api::ListParams;
use kube::core::DeserializeGuard;
use kube::{Api, Client, Resource, ResourceExt};

use super::{Candidate, Choice, Offer, Tenant};
use crate::api::StaticGatewayConfiguration;
use crate::cache::Key;
use crate::listing::{brief, for_each};
use crate::quota::Quota;
use crate::selector_records::{self, Record};

/// The defaults and selectors of some namespaces.
#[derive(Default)]
pub struct Current {
    tenants: BTreeMap<String, Tenant>,
    offers: BTreeMap<String, Vec<(Key, Offer)>>,
    /// By namespace: why one of its gateways, which may select any of its pods, cannot be read.
    unknown: BTreeMap<String, String>,
}

impl Current {
    /// Of one namespace, or of all. `own_namespace` is the chart's.
    pub async fn read(client: &Client, own_namespace: &str, namespace: Option<&str>) -> anyhow::Result<Self> {
        let (tenants, mut current, records) = tokio::try_join!(
            read_tenants(client, namespace),
            read_gateways(client, namespace),
            read_records(client, own_namespace, namespace),
        )?;
        for (gateway, offer) in records {
            current.offers.entry(gateway.namespace.clone()).or_default().push((gateway, offer));
        }
        Ok(Self { tenants, ..current })
    }

    /// Reads nothing for a pod that decides by itself.
    pub async fn read_choice(
        client: &Client,
        own_namespace: &str,
        pod: &Candidate,
    ) -> anyhow::Result<Option<Choice>> {
        match pod.decides_alone() {
            true => Self::default().choose(pod),
            false => Self::read(client, own_namespace, Some(&pod.namespace)).await?.choose(pod),
        }
    }

    pub fn choose(&self, pod: &Candidate) -> anyhow::Result<Option<Choice>> {
        if let Some(why) = self.unknown.get(&pod.namespace).filter(|_| !pod.decides_alone()) {
            return Err(anyhow!("{why}"));
        }
        let offers = self.offers.get(&pod.namespace).into_iter().flatten();
        Ok(pod.choose(self.tenants.get(&pod.namespace), offers.map(|(key, offer)| (key, offer))))
    }
}

async fn read_tenants(client: &Client, name: Option<&str>) -> anyhow::Result<BTreeMap<String, Tenant>> {
    let (api, mut tenants) = (Api::<Namespace>::all(client.clone()), BTreeMap::new());
    let mut add = |namespace: Namespace| {
        tenants.insert(namespace.name_any(), Tenant::of(&namespace));
        Ok(())
    };
    match name {
        Some(name) => add(api
            .get(name)
            .await
            .map_err(brief)
            .with_context(|| format!("cannot read the namespace {name}"))?)?,
        None => for_each(&api, ListParams::default().limit(500), add).await?,
    }
    Ok(tenants)
}

async fn read_gateways(client: &Client, namespace: Option<&str>) -> anyhow::Result<Current> {
    let api: Api<DeserializeGuard<StaticGatewayConfiguration>> = namespace
        .map_or_else(|| Api::all(client.clone()), |namespace| Api::namespaced(client.clone(), namespace));
    let (mut current, mut quota) = (Current::default(), Quota::of_gateways());
    for_each(&api, ListParams::default(), |gateway| {
        let key = Key::of(gateway.meta());
        let read = gateway.0.map_err(|invalid| invalid.error);
        match read.map(|gateway| Offer::within_quota(&gateway, &quota.admit(&gateway))) {
            Ok(offer) => current.offers.entry(key.namespace.clone()).or_default().push((key, offer)),
            Err(error) => {
                let why = format!("the gateway {key} may select the pod, but cannot be read: {error}");
                anyhow::ensure!(namespace.is_none(), why);
                current.unknown.insert(key.namespace, why);
            }
        }
        Ok(())
    })
    .await?;
    Ok(current)
}

pub async fn read_records(
    client: &Client,
    own_namespace: &str,
    namespace: Option<&str>,
) -> anyhow::Result<Vec<(Key, Offer)>> {
    let label = selector_records::LABEL;
    let which =
        ListParams::default().labels(&namespace.map_or(label.to_owned(), |name| format!("{label}={name}")));
    let mut offers = Vec::new();
    for_each(&Api::<ConfigMap>::namespaced(client.clone(), own_namespace), which, |map| {
        offers.extend(Record::read(&map).map(|record| record.to_offer()));
        Ok(())
    })
    .await?;
    Ok(offers)
}
