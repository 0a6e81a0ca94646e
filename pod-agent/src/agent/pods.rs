//! The life of each steered pod: attaching it, keeping it right, and letting it go.

mod adoption;
mod reconciler;
mod reports;

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use egress_common::cache::{Cache, Key};
use egress_common::selection::{Choice, HOW_TO_LET_GO, Source};
use egress_common::turns::Turns;
use egress_datapath::pod::{self, NetworkSpec};
use egress_datapath::{Memory, Netns, WireGuard};
pub use reports::Reporter;
use tokio::sync::oneshot;
use tokio::time::{Instant, timeout, timeout_at};

use super::attachment::Attachment;
use super::confirmation::Confirmer;
use super::desired_egress::DesiredEgressWatch;
use super::local_pods::LocalPod;
use super::pod_endpoints::PodEndpoints;
use super::routing::Routing;
use super::store::Store;
use super::with_api_deadline;
use crate::protocol::{ADD_DEADLINE, ASK_DEADLINE, Reply, Sandbox};

/// Short, because only a failed ADD shows the user an event that says what the pod is waiting for.
const GATEWAY_WAIT: Duration = Duration::from_secs(5);

/// After a DEL, the runtime's record of the sandbox and the pod's status are out of date for a moment.
const AFTERMATH: Duration = Duration::from_secs(10);
const BLIND_REPAIR_INTERVAL: Duration = Duration::from_secs(3);

pub struct Setup {
    pub store: Store,
    pub pod_endpoints: PodEndpoints,
    pub routing: Routing,
    pub confirmer: Confirmer,
    pub local_pods: Cache<LocalPod>,
    pub desired_egress: DesiredEgressWatch,
    pub host: Netns,
    pub wireguard: WireGuard,
    pub mtu: u32,
    pub probing: bool,
}

pub struct Pods {
    setup: Setup,
    /// By sandbox id.
    turns: Turns,
    /// Dropping one ends the task that reconciles that sandbox.
    reconcilers: Mutex<BTreeMap<String, oneshot::Sender<()>>>,
    /// When the sandboxes of pods were deleted, by UID.
    ended: Mutex<BTreeMap<String, Instant>>,
}

impl Pods {
    pub fn new(setup: Setup) -> Self {
        Self { setup, turns: Turns::new(1), reconcilers: Mutex::default(), ended: Mutex::default() }
    }

    /// Returns once the gateway has answered, so that the pod's first connection works.
    #[tracing::instrument(name = "pod", level = "warn", skip_all, fields(pod = %sandbox.pod))]
    pub async fn add(self: &Arc<Self>, sandbox: &Sandbox) -> anyhow::Result<Reply> {
        let deadline = Instant::now() + ADD_DEADLINE;
        let turn = timeout_at(deadline, self.turns.take(&sandbox.sandbox_id)).await;
        let _turn = turn.context("earlier work on the sandbox has not ended")?;
        if let Some(attachment) = self.setup.store.get(&sandbox.sandbox_id) {
            // A repeated ADD is never undone: the pod may be running.
            let network = self.open(&attachment).await?.context("the pod's network namespace is gone")?;
            network.converge(&attachment.spec).await?;
            if let Some(gateway) = &attachment.gateway {
                ensure!(
                    network.is_connected(attachment.spec.tunnel).await?,
                    self.setup.routing.why_not_ready(gateway)
                );
            }
            return Ok(Reply::Steered);
        }
        let found = timeout_at(deadline, self.setup.confirmer.desired_for(sandbox)).await;
        let (pod_uid, desired) = found.context("the API server answers too slowly")??;
        let Some(choice @ Choice { gateway, .. }) = &desired.choice else {
            return Ok(Reply::NotSteered);
        };
        let spec = NetworkSpec { permits: desired.permits(None), ..self.first_spec(sandbox, choice).await? };
        let attachment = Attachment::new(sandbox, pod_uid, Some(gateway.clone()), spec);
        let memory = Memory::default();
        if let Err(error) = self.attach(&attachment, gateway, &memory, deadline).await {
            if let Err(error) = self.undo(&attachment).await {
                tracing::warn!(pod = %attachment.pod, "cannot undo a failed ADD: {error:#}");
                // So that it is collected once its namespace has gone.
                self.start_reconciler(attachment.sandbox_id, memory);
            }
            return Err(error);
        }
        tracing::debug!(pod = %attachment.pod, %gateway, "steering");
        self.start_reconciler(attachment.sandbox_id, memory);
        Ok(Reply::Steered)
    }

    /// Whether the pod should have a gateway, as far as that can be told at once.
    pub async fn wants(&self, sandbox: &Sandbox) -> bool {
        if let Ok(Ok(found)) = timeout(ASK_DEADLINE, self.setup.confirmer.find_for(sandbox)).await {
            return found.gateway.is_some();
        }
        let local_pods = self.setup.local_pods.read();
        let pod = local_pods.valid.get(&sandbox.pod);
        pod.is_some_and(|pod| self.setup.routing.selection.choose(&pod.info).found().is_some())
    }

    pub async fn check(&self, sandbox: &Sandbox) -> anyhow::Result<Reply> {
        let _turn = self.turns.take(&sandbox.sandbox_id).await;
        let Some(attachment) = self.setup.store.get(&sandbox.sandbox_id) else {
            ensure!(
                self.setup.confirmer.find_for(sandbox).await?.gateway.is_none(),
                "{} has a gateway but no tunnel",
                sandbox.pod
            );
            return Ok(Reply::NotSteered);
        };
        let network = self.open(&attachment).await?.context("the pod's network namespace is gone")?;
        ensure!(
            network.is_converged(&attachment.spec).await?,
            "the tunnel, routes or rules of {} have been changed",
            sandbox.pod
        );
        Ok(Reply::Steered)
    }

    /// The leak guard stays: closed sockets go on sending until the cluster's CNI has removed the pod's link.
    pub async fn delete(&self, sandbox_id: &str) -> anyhow::Result<()> {
        let _turn = self.turns.take(sandbox_id).await;
        let close = async {
            let Some(attachment) = self.setup.store.get(sandbox_id) else { return Ok(()) };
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
    pub fn resume(self: &Arc<Self>) {
        for attachment in self.setup.store.all() {
            self.start_reconciler(attachment.sandbox_id.clone(), Memory::default());
        }
    }

    async fn first_spec(&self, sandbox: &Sandbox, choice: &Choice) -> anyhow::Result<NetworkSpec> {
        let gateway = &choice.gateway;
        let address = sandbox.address.context("the pod has no IPv4 address")?;
        let (mut routing, namespace) = (self.setup.routing.clone(), &sandbox.pod.namespace);
        let deadline = Instant::now() + GATEWAY_WAIT;
        loop {
            let why_not = match (routing.selection.refusal(gateway, namespace), routing.ranges(gateway)) {
                (Some(_), _) if choice.source == Source::DeletedGateway => {
                    format!("its gateway {gateway} has been deleted. {HOW_TO_LET_GO}")
                }
                (Some(refusal), _) => refusal.message,
                (_, Ok((tunnelled, direct))) if routing.endpoints(gateway, namespace).is_some() => {
                    let services = routing.services(namespace).unwrap_or_default();
                    return Ok(NetworkSpec {
                        tunnelled,
                        direct,
                        services,
                        ..NetworkSpec::new(address, self.setup.mtu)
                    });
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
        self.setup.store.save(attachment);
        let network = self.open(attachment).await?;
        let network = network
            .with_context(|| format!("there is no network namespace at {}", attachment.netns.display()))?
            .remembering(memory);
        // The link is made while the API server works. It has no peer yet. Neither is cut short by
        // the other's failure, so that nothing outlasts the undoing.
        let (published, prepared) = tokio::join!(
            with_api_deadline(self.setup.pod_endpoints.publish(attachment)),
            timeout_at(deadline, network.converge(&attachment.spec)),
        );
        super::metrics::ENDPOINT_FAILURES.count_error(["create"], published)?;
        prepared.context("the pod's link was not made in time")??;
        let (routing, mut spec) = (&self.setup.routing, attachment.spec.clone());
        let save = |spec: &NetworkSpec| self.setup.store.save_spec(attachment, spec);
        timeout_at(
            deadline,
            pod::connect_new_pod(
                &network,
                &mut spec,
                || routing.endpoints(gateway, &attachment.pod.namespace),
                &save,
            ),
        )
        .await
        .map_err(|_| anyhow!(routing.why_not_ready(gateway)))??;
        network.let_start().await
    }

    async fn undo(&self, attachment: &Attachment) -> anyhow::Result<()> {
        if let Some(network) = self.open(attachment).await? {
            network.remove().await?;
        }
        self.forget(&attachment.sandbox_id).await
    }

    /// Removes all that a sandbox has outside its own namespace.
    async fn forget(&self, sandbox_id: &str) -> anyhow::Result<()> {
        self.reconcilers().remove(sandbox_id);
        pod::discard(&self.setup.host, sandbox_id, &self.setup.wireguard).await?;
        self.setup.store.remove(sandbox_id);
        self.setup.pod_endpoints.note_status(sandbox_id, None);
        Ok(())
    }

    fn reconcilers(&self) -> MutexGuard<'_, BTreeMap<String, oneshot::Sender<()>>> {
        self.reconcilers.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn ended(&self) -> MutexGuard<'_, BTreeMap<String, Instant>> {
        let mut ended = self.ended.lock().unwrap_or_else(PoisonError::into_inner);
        ended.retain(|_, time| time.elapsed() < AFTERMATH);
        ended
    }

    fn has_just_ended(&self, pod_uid: &str) -> bool {
        self.ended().contains_key(pod_uid)
    }

    async fn open(&self, attachment: &Attachment) -> anyhow::Result<Option<pod::PodNetns>> {
        let Some(netns) = Netns::open(&attachment.netns)? else {
            return Ok(None);
        };
        pod::PodNetns::open(&self.setup.host, &netns, &attachment.sandbox_id, &self.setup.wireguard)
            .await
            .map(Some)
    }
}

/// Keeps the pods as they were last steered, for as long as the API server cannot be read.
pub async fn repair_blindly(store: &Store, host: &Netns, wireguard: &WireGuard) -> Infallible {
    loop {
        tokio::time::sleep(BLIND_REPAIR_INTERVAL).await;
        for attachment in store.all().iter().filter(|attachment| !attachment.is_upstreams) {
            let repair = async {
                let Some(netns) = Netns::open(&attachment.netns)? else { return Ok(0) };
                let network = pod::PodNetns::open(host, &netns, &attachment.sandbox_id, wireguard).await?;
                network.converge(&attachment.spec).await
            };
            if let Err(error) = repair.await {
                tracing::warn!(pod = %attachment.pod, "cannot repair a pod: {error:#}");
            }
        }
    }
}
