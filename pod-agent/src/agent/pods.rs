//! The life of each steered pod: attaching it, keeping it right, and letting it go.

mod intake;
mod tending;

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use egress_common::cache::Key;
use egress_common::selection::Candidate;
use egress_datapath::pod::{self, Steering};
use egress_datapath::{Memory, Netns, WireGuard};
use k8s_openapi::api::core::v1::Pod;
use kube::{Api, Client, ResourceExt};
use tokio::sync::oneshot;
use tokio::time::{Instant, timeout_at};

use super::attachment::{Attachment, Store};
use super::endpoints::Endpoints;
use super::routing::Routing;
use super::wishes::{Sources, Wish, Wishes};
use super::{residents, with_api_deadline};
use crate::protocol::{ADD_DEADLINE, Reply, Sandbox};

/// Short, because only a failed ADD shows the user an event that says what the pod is waiting for.
const GATEWAY_WAIT: Duration = Duration::from_secs(5);

/// After a DEL, the runtime's record of the sandbox and the pod's status are out of date for a moment.
const AFTERMATH: Duration = Duration::from_secs(10);
const BLIND_REPAIR_INTERVAL: Duration = Duration::from_secs(3);

pub struct Setup {
    pub client: Client,
    pub store: Store,
    pub endpoints: Endpoints,
    pub routing: Routing,
    pub sources: Sources,
    pub wishes: Wishes,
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
    /// When the sandboxes of pods were deleted, by UID.
    ended: Mutex<BTreeMap<String, Instant>>,
}

impl Pods {
    pub fn new(setup: Setup) -> Self {
        Self { setup, locks: Mutex::default(), tended: Mutex::default(), ended: Mutex::default() }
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
            if let Some(gateway) = &attachment.gateway {
                ensure!(
                    network.is_connected(attachment.steering.lane).await?,
                    self.setup.routing.why_not_ready(gateway)
                );
            }
            return Ok(Reply::Steered);
        }
        let (wish, pod_uid) = self.read_wish(sandbox).await?;
        let Some(gateway) = wish.gateway() else {
            return Ok(Reply::NotSteered);
        };
        let permits = wish.permits().filter(|_| self.setup.sources.enforces_policy);
        let steering = Steering { permits, ..self.first_steering(sandbox, gateway).await? };
        let attachment = Attachment::new(sandbox, pod_uid, Some(gateway.clone()), steering);
        let memory = Memory::default();
        if let Err(error) = self.attach(&attachment, gateway, &memory, deadline).await {
            if let Err(error) = self.undo(&attachment).await {
                tracing::warn!(pod = %attachment.pod, "cannot undo a failed ADD: {error:#}");
                // So that it is collected once its namespace has gone.
                self.tend(attachment.sandbox_id, memory);
            }
            return Err(error);
        }
        tracing::debug!(pod = %attachment.pod, %gateway, "steering");
        self.tend(attachment.sandbox_id, memory);
        Ok(Reply::Steered)
    }

    pub async fn check(&self, sandbox: &Sandbox) -> anyhow::Result<Reply> {
        let _turn = self.lock(&sandbox.sandbox_id).lock_owned().await;
        let Some(attachment) = self.setup.store.load(&sandbox.sandbox_id)? else {
            ensure!(
                self.read_wish(sandbox).await?.0.gateway().is_none(),
                "{} has a gateway but no tunnel",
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
            self.ended().insert(attachment.pod_uid.clone(), Instant::now());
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
        for attachment in self.setup.store.all() {
            if attachment.network == network && !keep.contains(&attachment.sandbox_id) {
                outcome = outcome.and(self.delete(&attachment.sandbox_id).await);
            }
        }
        outcome
    }

    /// Takes up the pods that an earlier agent steered.
    pub fn adopt(self: &Arc<Self>) -> anyhow::Result<()> {
        self.setup
            .store
            .sandbox_ids()?
            .into_iter()
            .for_each(|sandbox_id| self.tend(sandbox_id, Memory::default()));
        Ok(())
    }

    /// What is wanted for a pod that starts now, and its UID.
    async fn read_wish(&self, sandbox: &Sandbox) -> anyhow::Result<(Wish, String)> {
        let api = Api::<Pod>::namespaced(self.setup.client.clone(), &sandbox.pod.namespace);
        let pod =
            with_api_deadline(async { api.get(&sandbox.pod.name).await.context("cannot read the pod") })
                .await?;
        let uid = pod.uid().unwrap_or_default();
        ensure!(
            sandbox.pod_uid.as_ref().is_none_or(|given| *given == uid),
            "the pod has been replaced by another of its name"
        );
        let sources = &self.setup.sources;
        let wish = sources.confirmed_wish(&Candidate::of(&pod, &sources.own_namespace)).await?;
        match wish.gateway().and_then(|_| residents::obstacle(&pod)) {
            Some(obstacle) => bail!(obstacle),
            None => Ok((wish, uid)),
        }
    }

    async fn first_steering(&self, sandbox: &Sandbox, gateway: &Key) -> anyhow::Result<Steering> {
        let address = sandbox.address.context("the pod has no IPv4 address")?;
        let (mut routing, namespace) = (self.setup.routing.clone(), &sandbox.pod.namespace);
        let deadline = Instant::now() + GATEWAY_WAIT;
        loop {
            let why_not = match (routing.refusal(gateway, namespace), routing.ranges(gateway)) {
                (Some(refusal), _) => refusal.message,
                (_, Ok((tunnelled, direct))) if routing.ways(gateway, namespace).is_some() => {
                    return Ok(Steering { tunnelled, direct, ..Steering::new(address, self.setup.mtu) });
                }
                (_, Ok(_)) => routing.why_not_ready(gateway),
                (_, Err(why_not)) => why_not,
            };
            if timeout_at(deadline, routing.changed()).await.is_err() {
                bail!(why_not);
            }
        }
    }

    /// Saved first, so that a crash at any later point leaves something to clean up by.
    async fn attach(
        &self,
        attachment: &Attachment,
        gateway: &Key,
        memory: &Memory,
        deadline: Instant,
    ) -> anyhow::Result<()> {
        self.setup.store.save(attachment)?;
        let network = self.open(attachment).await?;
        let network = network
            .with_context(|| format!("there is no network namespace at {}", attachment.netns.display()))?
            .remembering(memory);
        // The link is made while the API server works. It has no peer yet. Neither is cut short by
        // the other's failure, so that nothing outlasts the undoing.
        let (published, prepared) = tokio::join!(
            with_api_deadline(self.setup.endpoints.publish(attachment)),
            timeout_at(deadline, network.converge(&attachment.steering)),
        );
        super::metrics::ENDPOINT_FAILURES.count_error(["create"], published)?;
        prepared.context("the pod's link was not made in time")??;
        let (routing, mut steering) = (&self.setup.routing, attachment.steering.clone());
        let save = |steering: &Steering| self.setup.store.save_steering(attachment, steering);
        timeout_at(
            deadline,
            pod::board(&network, &mut steering, || routing.ways(gateway, &attachment.pod.namespace), &save),
        )
        .await
        .map_err(|_| anyhow!(routing.why_not_ready(gateway)))?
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

    fn ended(&self) -> MutexGuard<'_, BTreeMap<String, Instant>> {
        let mut ended = self.ended.lock().unwrap_or_else(PoisonError::into_inner);
        ended.retain(|_, time| time.elapsed() < AFTERMATH);
        ended
    }

    fn has_just_ended(&self, pod_uid: &str) -> bool {
        self.ended().contains_key(pod_uid)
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
        for attachment in store.all().iter().filter(|attachment| !attachment.is_upstreams) {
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
