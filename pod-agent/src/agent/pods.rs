//! The life of each steered pod: attaching it, keeping it right, and letting it go.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use egress_common::cache::Key;
use egress_common::conditions::Verdict;
use egress_common::names::GATEWAY_ANNOTATION;
use egress_datapath::pod::{self, Steering};
use egress_datapath::{Monitor, Netns, PrivateKey, WireGuard};
use futures::StreamExt;
use k8s_openapi::api::core::v1::Pod;
use kube::{Api, Client, ResourceExt};
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::attachment::{Attachment, Store};
use super::endpoints::Endpoints;
use super::routing::{Routing, Unroutable};
use super::with_api_deadline;
use crate::protocol::{ADD_DEADLINE, Reply, Sandbox};

/// Short, because only a failed ADD shows the user an event that says what the pod is waiting for.
const GATEWAY_WAIT: Duration = Duration::from_secs(5);
const REPAIR_PAUSE: Duration = Duration::from_millis(50);
const REPAIR_RETRY: Duration = Duration::from_secs(1);
const PARALLEL_PODS: usize = 8;

#[derive(Clone, Copy, PartialEq)]
pub enum Depth {
    /// Only pods whose steering has changed.
    Changes,
    /// Every pod, against the kernel and the API server.
    Audit,
}

pub struct Setup {
    pub client: Client,
    pub store: Store,
    pub endpoints: Endpoints,
    pub routing: Routing,
    pub host: Netns,
    pub wireguard: WireGuard,
    pub mtu: u32,
}

pub struct Pods {
    setup: Setup,
    locks: Mutex<BTreeMap<String, Weak<tokio::sync::Mutex<()>>>>,
    /// Dropping one ends the task that watches that sandbox's namespace.
    guards: Mutex<BTreeMap<String, oneshot::Sender<()>>>,
}

impl Pods {
    pub fn new(setup: Setup) -> Self {
        Self { setup, locks: Mutex::default(), guards: Mutex::default() }
    }

    /// Returns once the gateway has answered, so that the pod's first connection works.
    pub async fn add(self: &Arc<Self>, sandbox: &Sandbox) -> anyhow::Result<Reply> {
        let deadline = Instant::now() + ADD_DEADLINE;
        let turn = timeout_at(deadline, self.lock(&sandbox.sandbox_id).lock_owned()).await;
        let _turn = turn.context("earlier work on the sandbox has not ended")?;
        if let Some(attachment) = self.setup.store.load(&sandbox.sandbox_id)? {
            // A repeated ADD is never undone: the pod may be running.
            return self.attach(&attachment, deadline).await.map(|()| Reply::Steered);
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
            }
            return Err(error);
        }
        tracing::debug!(pod = %attachment.pod, gateway = %attachment.gateway, "steering");
        // Catches a change that came meanwhile and writes the status, without making the pod wait.
        let pods = Arc::clone(self);
        tokio::spawn(async move { pods.refresh_one(&attachment.sandbox_id, Depth::Audit).await });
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

    pub async fn refresh(self: &Arc<Self>, depth: Depth) {
        match self.setup.store.sandbox_ids() {
            Ok(ids) => {
                let each = futures::stream::iter(&ids);
                each.for_each_concurrent(PARALLEL_PODS, |id| self.refresh_one(id, depth)).await;
            }
            Err(error) => tracing::error!("cannot list the steered pods: {error:#}"),
        }
    }

    async fn refresh_one(self: &Arc<Self>, sandbox_id: &str, depth: Depth) {
        // An ADD can take many seconds, and refreshes its pod when it ends.
        let Ok(turn) = timeout(Duration::from_secs(1), self.lock(sandbox_id).lock_owned()).await else {
            return;
        };
        let refresh = async {
            let Some((attachment, network)) = self.keep_right(sandbox_id, depth).await? else {
                return Ok(());
            };
            let (ready, backend) = (readiness(&attachment, &network).await?, network.backend().await?);
            // A repair must not wait for the API server.
            drop((turn, network));
            with_api_deadline(self.setup.endpoints.report(&attachment, &ready, backend)).await
        };
        if let Err(error) = refresh.await {
            tracing::warn!(sandbox_id, "cannot bring a pod up to date: {error:#}");
        }
    }

    /// `None` if the pod has gone, or needed no look.
    async fn keep_right(
        self: &Arc<Self>,
        sandbox_id: &str,
        depth: Depth,
    ) -> anyhow::Result<Option<(Attachment, pod::Sandbox)>> {
        let Some(mut attachment) = self.setup.store.load(sandbox_id)? else {
            return Ok(None);
        };
        let old = attachment.steering.clone();
        attachment.steering =
            match self.setup.routing.steering(&attachment.gateway, old.address, old.key.clone(), old.mtu) {
                Ok(steering) => steering,
                // What was meant for the gateway is dropped until it returns.
                Err(Unroutable::NotFound(_)) => Steering { gateway: None, ..old.clone() },
                Err(Unroutable::Unknown(_)) => old.clone(),
            };
        if attachment.steering != old {
            self.setup.store.save(&attachment)?;
        } else if depth == Depth::Changes {
            return Ok(None);
        }
        let Some(netns) = Netns::open(&attachment.netns)? else {
            return self.forget(sandbox_id).await.map(|()| None);
        };
        // Before looking, so that no change falls between the two.
        if !self.guards().contains_key(sandbox_id) {
            self.guard(sandbox_id, Monitor::open(&netns).await?);
        }
        let network = pod::Sandbox::open(&self.setup.host, &netns, sandbox_id, &self.setup.wireguard).await?;
        network.converge(&attachment.steering).await?;
        Ok(Some((attachment, network)))
    }

    /// Repairs the pod whenever its namespace changes, until the pod is forgotten.
    fn guard(self: &Arc<Self>, sandbox_id: &str, mut monitor: Monitor) {
        let (held, mut released) = oneshot::channel();
        self.guards().insert(sandbox_id.to_owned(), held);
        let (pods, sandbox_id) = (Arc::clone(self), sandbox_id.to_owned());
        tokio::spawn(async move {
            loop {
                tokio::select! {
                    () = monitor.changed() => {}
                    _ = &mut released => return,
                }
                let turn = pods.lock(&sandbox_id).lock_owned().await;
                let repaired = pods.keep_right(&sandbox_id, Depth::Audit).await.map(drop);
                drop(turn);
                if let Err(error) = &repaired {
                    tracing::warn!(sandbox_id, "cannot repair a pod: {error:#}");
                }
                // Our own changes are events too, so a step that keeps failing would never rest.
                sleep(if repaired.is_ok() { REPAIR_PAUSE } else { REPAIR_RETRY }).await;
            }
        });
    }

    /// The gateway that the pod names, and the pod's UID.
    async fn chosen_gateway(&self, sandbox: &Sandbox) -> anyhow::Result<Option<(Key, String)>> {
        let api = Api::<Pod>::namespaced(self.setup.client.clone(), &sandbox.pod.namespace);
        let pod = with_api_deadline(async {
            api.get_metadata(&sandbox.pod.name).await.context("cannot read the pod")
        })
        .await?;
        let Some(name) = pod.annotations().get(GATEWAY_ANNOTATION).map(|name| name.trim()) else {
            return Ok(None);
        };
        let uid = pod.uid().unwrap_or_default();
        ensure!(
            sandbox.pod_uid.as_ref().is_none_or(|given| *given == uid),
            "the pod has been replaced by another of its name"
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
            let why_not = match routing.steering(gateway, address, PrivateKey::generate(), self.setup.mtu) {
                Ok(steering) if steering.gateway.is_some() => return Ok(steering),
                Ok(_) => routing.why_not_ready(gateway),
                Err(unroutable) => unroutable.to_string(),
            };
            if timeout_at(deadline, routing.changed()).await.is_err() {
                bail!(why_not);
            }
        }
    }

    /// Saved first, so that a crash at any later point leaves something to clean up by.
    async fn attach(&self, attachment: &Attachment, deadline: Instant) -> anyhow::Result<()> {
        self.setup.store.save(attachment)?;
        let set_up = async {
            with_api_deadline(self.setup.endpoints.publish(attachment)).await?;
            let network = self.open(attachment).await?;
            let network = network.with_context(|| {
                format!("there is no network namespace at {}", attachment.netns.display())
            })?;
            network.converge(&attachment.steering).await.map(|_| network)
        };
        let network = timeout_at(deadline, set_up).await.context("setting the tunnel up took too long")??;
        let gateway = attachment.steering.gateway.context("the gateway has no frontend")?;
        timeout_at(deadline, network.shake_hands(&gateway))
            .await
            .map_err(|_| anyhow!(self.setup.routing.why_not_ready(&attachment.gateway)))?
    }

    async fn undo(&self, attachment: &Attachment) -> anyhow::Result<()> {
        if let Some(network) = self.open(attachment).await? {
            network.remove().await?;
        }
        self.forget(&attachment.sandbox_id).await
    }

    /// Removes all that a sandbox has outside its own namespace.
    async fn forget(&self, sandbox_id: &str) -> anyhow::Result<()> {
        self.guards().remove(sandbox_id);
        pod::discard(&self.setup.host, sandbox_id, &self.setup.wireguard).await?;
        self.setup.store.remove(sandbox_id)?;
        self.setup.endpoints.note_departure();
        Ok(())
    }

    fn guards(&self) -> MutexGuard<'_, BTreeMap<String, oneshot::Sender<()>>> {
        self.guards.lock().unwrap_or_else(PoisonError::into_inner)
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

async fn readiness(attachment: &Attachment, network: &pod::Sandbox) -> anyhow::Result<Verdict> {
    Ok(if attachment.steering.gateway.is_none() {
        Verdict::no(
            "GatewayUnavailable",
            "The gateway is gone or has no frontend. Traffic for it is dropped.",
        )
    } else if network.has_shaken_hands().await? {
        Verdict::yes("Connected", "")
    } else {
        Verdict::no("NoHandshake", "The gateway has not answered yet. Check its Ready condition.")
    })
}
