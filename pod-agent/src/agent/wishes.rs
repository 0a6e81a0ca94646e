//! What the cluster wants for each of this node's pods: its gateway, and what it may send through it.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, bail};
use egress_common::api::StaticGatewayConfiguration;
use egress_common::cache::{Cache, Key};
use egress_common::policy::{self, Policy, Restriction};
use egress_common::selection::{Candidate, Choice, Offer, Tenant};
use egress_datapath::pod::Permit;
use k8s_openapi::api::core::v1::{Namespace, Pod};
use k8s_openapi::api::networking::v1::NetworkPolicy;
use kube::api::ListParams;
use kube::core::DeserializeGuard;
use kube::runtime::watcher::Config;
use kube::{Api, Client};
use tokio::sync::watch;
use tokio::time::{Instant, sleep};

use super::residents::Resident;
use super::routing::Routing;
use super::{files, with_api_deadline};
use crate::scope::{self, Scope};

/// How long a starting pod waits for the watches to catch up, and how often it looks.
const LAG: (Duration, Duration) = (Duration::from_secs(3), Duration::from_millis(250));
const RETRY_INTERVAL: Duration = Duration::from_secs(2);

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Wish {
    pub choice: Option<Choice>,
    /// Whether or not it is enforced. `None` too for a pod with no gateway.
    pub restriction: Option<Restriction>,
}

impl Wish {
    pub fn gateway(&self) -> Option<&Key> {
        self.choice.as_ref().map(|choice| &choice.gateway)
    }

    pub fn permits(&self) -> Option<Vec<Permit>> {
        let convert = |policy::Permit { destinations, ports }| Permit {
            destinations,
            ports: ports.map(|ports: policy::Ports| (ports.protocol, ports.numbers)),
        };
        Some(self.restriction.clone()?.permits.into_iter().map(convert).collect())
    }
}

/// By the pod's UID. A pod that is absent keeps what it has.
pub type Wishes = watch::Receiver<BTreeMap<String, Wish>>;

#[derive(Clone)]
pub struct Sources {
    client: Client,
    routing: Routing,
    policies: Cache<Policy>,
    pub own_namespace: String,
    pub enforces_policy: bool,
}

impl Sources {
    pub async fn watch(
        client: &Client,
        routing: Routing,
        own_namespace: String,
        enforces_policy: bool,
    ) -> Self {
        let policies =
            Cache::start(Api::all(client.clone()), Config::default(), |policy| Policy::of(&policy)).await;
        Self { client: client.clone(), routing, policies, own_namespace, enforces_policy }
    }

    /// `None` if it cannot be told.
    fn wish(&self, pod: &Candidate) -> Option<Wish> {
        let choice = self.routing.choose(pod)?;
        let restriction = choice.as_ref().and_then(|_| Restriction::of(pod, &self.policies.read().valid));
        Some(Wish { choice, restriction })
    }

    /// For a pod that is starting. A watch can be half a minute behind after an outage, so whatever
    /// could let the pod's first packet out wrongly is read afresh.
    pub async fn confirmed_wish(&self, pod: &Candidate) -> anyhow::Result<Wish> {
        let deadline = Instant::now() + LAG.0;
        loop {
            let Some(gateway) = with_api_deadline(self.read_gateway(pod)).await? else {
                return Ok(Wish::default());
            };
            if let Some(wish) = self.wish(pod).filter(|wish| wish.gateway() == Some(&gateway))
                && (!self.enforces_policy
                    || wish.restriction == with_api_deadline(self.read_restriction(pod)).await?)
            {
                return Ok(wish);
            }
            if Instant::now() > deadline {
                bail!(
                    "the pod agent has yet to catch up with the gateways and policies of {}",
                    pod.namespace
                );
            }
            sleep(LAG.1).await;
        }
    }

    /// For a pod that is running. Its own watch and those of gateways and namespaces lag apart, and
    /// together could show a choice that never held.
    pub async fn confirms(&self, pod: &Key, uid: &str, gateway: Option<&Key>) -> anyhow::Result<bool> {
        let pod = Api::<Pod>::namespaced(self.client.clone(), &pod.namespace).get(&pod.name).await?;
        let chosen = self.read_gateway(&Candidate::of(&pod, &self.own_namespace)).await?;
        Ok(pod.metadata.uid.as_deref() == Some(uid) && chosen.as_ref() == gateway)
    }

    async fn read_gateway(&self, pod: &Candidate) -> anyhow::Result<Option<Key>> {
        if pod.named_gateway.is_some() || pod.is_exempt {
            return Ok(pod.choose(None, []).map(|choice| choice.gateway));
        }
        let gateways = Api::<DeserializeGuard<StaticGatewayConfiguration>>::namespaced(
            self.client.clone(),
            &pod.namespace,
        );
        let (namespaces, all) = (Api::<Namespace>::all(self.client.clone()), ListParams::default());
        let (gateways, namespace) = tokio::try_join!(gateways.list(&all), namespaces.get(&pod.namespace))
            .context("cannot read the pod's namespace and its gateways")?;
        let mut offers = BTreeMap::new();
        for gateway in gateways {
            match gateway.0 {
                Ok(gateway) => offers.insert(Key::of(&gateway.metadata), Offer::of(&gateway)),
                Err(invalid) => {
                    bail!("the gateway {} may select the pod, but is malformed", Key::of(&invalid.metadata))
                }
            };
        }
        Ok(pod.choose(Some(&Tenant::of(&namespace)), &offers).map(|choice| choice.gateway))
    }

    async fn read_restriction(&self, pod: &Candidate) -> anyhow::Result<Option<Restriction>> {
        let api = Api::<NetworkPolicy>::namespaced(self.client.clone(), &pod.namespace);
        let listed =
            api.list(&ListParams::default()).await.context("cannot read the pod's network policies")?;
        let read = |policy: &NetworkPolicy| Some((Key::of(&policy.metadata), Policy::of(policy)?));
        Ok(Restriction::of(pod, &listed.iter().filter_map(read).collect::<BTreeMap<_, _>>()))
    }

    /// A pod that is ending is left out: its selector's gateway may go first, with their namespace.
    pub fn follow(mut self, mut residents: Cache<Resident>) -> Wishes {
        let all = |sources: &Self, residents: &Cache<Resident>| -> BTreeMap<String, Wish> {
            let residents = residents.read();
            let staying = residents.valid.values().filter(|pod| !pod.is_ending);
            staying.filter_map(|pod| Some((pod.uid.clone(), sources.wish(&pod.candidate)?))).collect()
        };
        let (sender, wishes) = watch::channel(all(&self, &residents));
        tokio::spawn(async move {
            loop {
                tokio::select! {
                    () = residents.changed() => {}
                    () = self.routing.objects_changed() => {}
                    () = self.policies.changed() => {}
                }
                let new = all(&self, &residents);
                sender.send_if_modified(|old| std::mem::replace(old, new) != *old);
            }
        });
        wishes
    }

    /// Returns after the first write.
    pub fn keep_scope(&self) -> anyhow::Result<()> {
        let (mut routing, own_namespace) = (self.routing.clone(), self.own_namespace.clone());
        let write = move |routing: &Routing| {
            let path = Path::new(scope::PATH);
            let old = Scope::read(path).unwrap_or_default();
            let new =
                Scope { own_namespace: own_namespace.clone(), namespaces: routing.scope(&old.namespaces) };
            if old == new {
                return Ok(());
            }
            files::replace(path, &serde_json::to_vec(&new)?, 0o644)
        };
        write(&routing)?;
        tokio::spawn(async move {
            loop {
                routing.objects_changed().await;
                while let Err(error) = write(&routing) {
                    tracing::error!("cannot tell the CNI plugin which namespaces select pods: {error:#}");
                    sleep(RETRY_INTERVAL).await;
                }
            }
        });
        Ok(())
    }
}
