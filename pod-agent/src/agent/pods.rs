//! The life of each steered pod: attaching it, keeping it right, and letting it go.

mod tending;

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use egress_common::cache::Key;
use egress_common::names::GATEWAY_ANNOTATION;
use egress_datapath::pod::{self, Steering};
use egress_datapath::{Netns, PrivateKey, WireGuard};
use k8s_openapi::api::core::v1::Pod;
use kube::{Api, Client, ResourceExt};
use tokio::sync::oneshot;
use tokio::time::{Instant, timeout_at};

use super::attachment::{Attachment, Store};
use super::endpoints::Endpoints;
use super::routing::Routing;
use super::with_api_deadline;
use crate::protocol::{ADD_DEADLINE, Reply, Sandbox};

/// Short, because only a failed ADD shows the user an event that says what the pod is waiting for.
const GATEWAY_WAIT: Duration = Duration::from_secs(5);

/// Parts of the usual names of runtime classes that write straight to the pod's link.
const OWN_NETWORK_STACKS: [&str; 3] = ["kata", "gvisor", "runsc"];
const BLIND_REPAIR_INTERVAL: Duration = Duration::from_secs(3);

pub struct Setup {
    pub client: Client,
    pub store: Store,
    pub endpoints: Endpoints,
    pub routing: Routing,
    pub host: Netns,
    pub wireguard: WireGuard,
    pub mtu: u32,
    pub probing: bool,
}

pub struct Pods {
    setup: Setup,
    locks: Mutex<BTreeMap<String, Weak<tokio::sync::Mutex<()>>>>,
    /// Dropping one ends the task that tends that sandbox.
    tended: Mutex<BTreeMap<String, oneshot::Sender<()>>>,
}

impl Pods {
    pub fn new(setup: Setup) -> Self {
        Self { setup, locks: Mutex::default(), tended: Mutex::default() }
    }

    /// Returns once the gateway has answered, so that the pod's first connection works.
    pub async fn add(self: &Arc<Self>, sandbox: &Sandbox) -> anyhow::Result<Reply> {
        let deadline = Instant::now() + ADD_DEADLINE;
        let turn = timeout_at(deadline, self.lock(&sandbox.sandbox_id).lock_owned()).await;
        let _turn = turn.context("earlier work on the sandbox has not ended")?;
        if let Some(attachment) = self.setup.store.load(&sandbox.sandbox_id)? {
            // A repeated ADD is never undone: the pod may be running.
            let network = self.open(&attachment).await?.context("the pod's network namespace is gone")?;
            network.converge(&attachment.steering).await?;
            ensure!(
                network.is_connected(attachment.steering.lane).await?,
                self.setup.routing.why_not_ready(&attachment.gateway)
            );
            return Ok(Reply::Steered);
        }
        let Some((gateway, pod_uid)) = self.chosen_gateway(sandbox).await? else {
            return Ok(Reply::NotSteered);
        };
        let attachment = Attachment {
            steering: self.first_steering(sandbox, &gateway).await?,
            sandbox_id: sandbox.sandbox_id.clone(),
            netns: sandbox.netns.clone(),
            pod: sandbox.pod.clone(),
            network: sandbox.network.clone(),
            pod_uid,
            gateway,
        };
        if let Err(error) = self.attach(&attachment, deadline).await {
            if let Err(error) = self.undo(&attachment).await {
                tracing::warn!(pod = %attachment.pod, "cannot undo a failed ADD: {error:#}");
                // So that it is collected once its namespace has gone.
                self.tend(attachment.sandbox_id);
            }
            return Err(error);
        }
        tracing::debug!(pod = %attachment.pod, gateway = %attachment.gateway, "steering");
        self.tend(attachment.sandbox_id);
        Ok(Reply::Steered)
    }

    pub async fn check(&self, sandbox: &Sandbox) -> anyhow::Result<Reply> {
        let _turn = self.lock(&sandbox.sandbox_id).lock_owned().await;
        let Some(attachment) = self.setup.store.load(&sandbox.sandbox_id)? else {
            ensure!(
                self.chosen_gateway(sandbox).await?.is_none(),
                "{} names a gateway but has no tunnel",
                sandbox.pod
            );
            return Ok(Reply::NotSteered);
        };
        let network = self.open(&attachment).await?.context("the pod's network namespace is gone")?;
        ensure!(
            network.is_converged(&attachment.steering).await?,
            "the tunnel, routes or rules of {} have been changed",
            sandbox.pod
        );
        Ok(Reply::Steered)
    }

    /// The block stays: closed sockets go on sending until the cluster's CNI has removed the pod's link.
    pub async fn delete(&self, sandbox_id: &str) -> anyhow::Result<()> {
        let _turn = self.lock(sandbox_id).lock_owned().await;
        let close = async {
            let Some(attachment) = self.setup.store.load(sandbox_id)? else { return Ok(()) };
            let Some(network) = self.open(&attachment).await? else { return Ok(()) };
            network.close().await
        };
        if let Err(error) = close.await {
            tracing::warn!(sandbox_id, "leaving a tunnel to go with its namespace: {error:#}");
        }
        self.forget(sandbox_id).await
    }

    pub async fn collect(&self, network: &str, keep: &BTreeSet<String>) -> anyhow::Result<()> {
        let mut outcome = Ok(());
        for attachment in self.setup.store.load_all()? {
            if attachment.network == network && !keep.contains(&attachment.sandbox_id) {
                outcome = outcome.and(self.delete(&attachment.sandbox_id).await);
            }
        }
        outcome
    }

    /// Takes up the pods that an earlier agent steered.
    pub fn adopt(self: &Arc<Self>) -> anyhow::Result<()> {
        self.setup.store.sandbox_ids()?.into_iter().for_each(|sandbox_id| self.tend(sandbox_id));
        Ok(())
    }

    /// The gateway that the pod names, and the pod's UID.
    async fn chosen_gateway(&self, sandbox: &Sandbox) -> anyhow::Result<Option<(Key, String)>> {
        let api = Api::<Pod>::namespaced(self.setup.client.clone(), &sandbox.pod.namespace);
        let pod =
            with_api_deadline(async { api.get(&sandbox.pod.name).await.context("cannot read the pod") })
                .await?;
        let uid = pod.uid().unwrap_or_default();
        ensure!(
            sandbox.pod_uid.as_ref().is_none_or(|given| *given == uid),
            "the pod has been replaced by another of its name"
        );
        let Some(name) = pod.annotations().get(GATEWAY_ANNOTATION).map(|name| name.trim()) else {
            return Ok(None);
        };
        let class = pod.spec.as_ref().and_then(|spec| spec.runtime_class_name.as_deref()).unwrap_or_default();
        ensure!(
            !OWN_NETWORK_STACKS.iter().any(|runtime| class.contains(runtime)),
            "the runtime class {class} has a network stack of its own, which would bypass the gateway"
        );
        ensure!(
            !name.is_empty() && !name.contains('/'),
            "the annotation {GATEWAY_ANNOTATION} must name a gateway in the pod's namespace, not {name:?}"
        );
        Ok(Some((Key::new(&sandbox.pod.namespace, name), uid)))
    }

    async fn first_steering(&self, sandbox: &Sandbox, gateway: &Key) -> anyhow::Result<Steering> {
        let address = sandbox.address.context("the pod has no IPv4 address")?;
        let mut routing = self.setup.routing.clone();
        let deadline = Instant::now() + GATEWAY_WAIT;
        loop {
            let why_not = match routing.ranges(gateway) {
                Ok((tunnelled, direct)) if routing.ways(gateway).is_some() => {
                    let (key, mtu) = (PrivateKey::generate(), self.setup.mtu);
                    let (lane, old_lanes) = Default::default();
                    return Ok(Steering {
                        address,
                        key,
                        mtu,
                        tunnelled,
                        direct,
                        gateway: None,
                        lane,
                        old_lanes,
                    });
                }
                Ok(_) => routing.why_not_ready(gateway),
                Err(why_not) => why_not,
            };
            if timeout_at(deadline, routing.changed()).await.is_err() {
                bail!(why_not);
            }
        }
    }

    /// Saved first, so that a crash at any later point leaves something to clean up by.
    async fn attach(&self, attachment: &Attachment, deadline: Instant) -> anyhow::Result<()> {
        self.setup.store.save(attachment)?;
        let published = with_api_deadline(self.setup.endpoints.publish(attachment)).await;
        super::metrics::ENDPOINT_FAILURES.count_error(["create"], published)?;
        let network = self.open(attachment).await?;
        let network = network
            .with_context(|| format!("there is no network namespace at {}", attachment.netns.display()))?;
        let (routing, mut steering) = (&self.setup.routing, attachment.steering.clone());
        let save = |steering: &Steering| self.setup.store.save_steering(attachment, steering);
        timeout_at(deadline, pod::board(&network, &mut steering, || routing.ways(&attachment.gateway), &save))
            .await
            .map_err(|_| anyhow!(routing.why_not_ready(&attachment.gateway)))?
    }

    async fn undo(&self, attachment: &Attachment) -> anyhow::Result<()> {
        if let Some(network) = self.open(attachment).await? {
            network.remove().await?;
        }
        self.forget(&attachment.sandbox_id).await
    }

    /// Removes all that a sandbox has outside its own namespace.
    async fn forget(&self, sandbox_id: &str) -> anyhow::Result<()> {
        self.tended().remove(sandbox_id);
        pod::discard(&self.setup.host, sandbox_id, &self.setup.wireguard).await?;
        self.setup.store.remove(sandbox_id)?;
        self.setup.endpoints.note_status(sandbox_id, None);
        Ok(())
    }

    fn tended(&self) -> MutexGuard<'_, BTreeMap<String, oneshot::Sender<()>>> {
        self.tended.lock().unwrap_or_else(PoisonError::into_inner)
    }

    async fn open(&self, attachment: &Attachment) -> anyhow::Result<Option<pod::Sandbox>> {
        let Some(netns) = Netns::open(&attachment.netns)? else {
            return Ok(None);
        };
        pod::Sandbox::open(&self.setup.host, &netns, &attachment.sandbox_id, &self.setup.wireguard)
            .await
            .map(Some)
    }

    /// Work on one sandbox takes turns; different sandboxes go in parallel.
    fn lock(&self, sandbox_id: &str) -> Arc<tokio::sync::Mutex<()>> {
        let mut locks = self.locks.lock().unwrap_or_else(PoisonError::into_inner);
        locks.retain(|_, lock| lock.strong_count() > 0);
        let lock = locks.get(sandbox_id).and_then(Weak::upgrade).unwrap_or_default();
        locks.insert(sandbox_id.to_owned(), Arc::downgrade(&lock));
        lock
    }
}

/// Keeps the pods as they were last steered, for as long as the API server cannot be read.
pub async fn repair_blindly(store: &Store, host: &Netns, wireguard: &WireGuard) -> Infallible {
    loop {
        tokio::time::sleep(BLIND_REPAIR_INTERVAL).await;
        for attachment in store.load_all().unwrap_or_default() {
            let repair = async {
                let Some(netns) = Netns::open(&attachment.netns)? else { return Ok(0) };
                let network = pod::Sandbox::open(host, &netns, &attachment.sandbox_id, wireguard).await?;
                network.converge(&attachment.steering).await
            };
            if let Err(error) = repair.await {
                tracing::warn!(pod = %attachment.pod, "cannot repair a pod: {error:#}");
            }
        }
    }
}
