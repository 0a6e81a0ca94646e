//! Each steered pod has a task that keeps it right, and on a gateway node that answers.

use std::sync::Arc;
use std::time::Duration;

use egress_common::api::Reason;
use egress_common::backoff::Backoff;
use egress_common::cache::Key;
use egress_common::conditions::Condition;
use egress_common::selection::write_reference;
use egress_common::tasks::TASKS;
use egress_datapath::pod::{self, Failover, GatewayEndpoints, NetworkSpec};
use egress_datapath::{Memory, Monitor, Netns};
use egress_model::Lookup;
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep, sleep_until, timeout, timeout_at};
use tracing::Instrument;

use super::Pods;
use crate::agent::attachment::Attachment;
use crate::agent::desired_egress::{Allowance, DesiredEgressWatch};
use crate::agent::pod_endpoints::Status;
use crate::agent::routing::Routing;
use crate::agent::{metrics, with_api_deadline};

const REPAIR_PAUSE: Duration = Duration::from_millis(50);
const RETRY_INTERVAL: Duration = Duration::from_secs(1);
const LONGEST_RETRY_INTERVAL: Duration = Duration::from_secs(8);
/// Finds a sandbox that went without a DEL.
const IDLE_TICK: Duration = Duration::from_secs(15);
/// Finds what raises no event and stops no traffic.
const AUDIT_INTERVAL: Duration = Duration::from_secs(1800);
/// How long new connections keep their old path while a pod's next gateway gets to know it.
const APPROACH: Duration = Duration::from_secs(1);

/// How long the API server has to confirm a change of gateway. The pod cannot fail over meanwhile.
const CONFIRMATION: Duration = Duration::from_secs(2);

/// What watches one pod's kernel state and tunnels. It keeps the pod's netns alive.
struct Observers {
    monitor: Monitor,
    failover: Failover,
}

/// One pod's task.
struct PodReconciler {
    pods: Arc<Pods>,
    sandbox_id: String,
    routing: Routing,
    desired_egress: DesiredEgressWatch,
    memory: Memory,
    observers: Option<Observers>,
    has_let_start: bool,
}

impl Pods {
    /// Starts the pod's task, which runs until the pod is forgotten.
    pub(super) fn start_reconciler(self: &Arc<Self>, sandbox_id: String, memory: Memory) {
        let (held, released) = oneshot::channel();
        self.reconcilers().insert(sandbox_id.clone(), held);
        let (routing, desired_egress) = (self.setup.routing.clone(), self.setup.desired_egress.clone());
        let pod = self.setup.store.get(&sandbox_id).map(|attachment| attachment.pod.to_string());
        let span = tracing::warn_span!("pod", pod, sandbox_id);
        let reconciler = PodReconciler {
            pods: Arc::clone(self),
            sandbox_id,
            routing,
            desired_egress,
            memory,
            observers: None,
            has_let_start: false,
        };
        TASKS.spawn_finite("pod", reconciler.run(released).instrument(span));
    }
}

impl PodReconciler {
    async fn run(mut self, mut released: oneshot::Receiver<()>) {
        let mut complaint = None;
        let mut backoff = Backoff::new(RETRY_INTERVAL / 2, LONGEST_RETRY_INTERVAL);
        loop {
            let outcome = self.reconcile().await;
            let error = outcome.as_ref().err().map(|error| format!("{error:#}"));
            if let Some(error) = error.as_ref().filter(|_| error != complaint) {
                tracing::warn!("cannot bring a pod up to date: {error}");
            }
            // One failure may be only a race with someone else's change.
            match &error {
                Some(error) if complaint.is_some() => self.note_failure(error),
                Some(_) => {}
                None => backoff.reset(),
            }
            complaint = error;
            let wait = async {
                match &outcome {
                    Ok(Some(attachment)) => self.await_work(attachment).await,
                    _ => sleep(backoff.next_pause()).await,
                }
            };
            tokio::select! {
                biased;
                _ = &mut released => return,
                () = wait => {}
            }
        }
    }

    fn note_failure(&self, error: &str) {
        let (setup, id) = (&self.pods.setup, &self.sandbox_id);
        let message =
            format!("The pod's network cannot be brought up to date, and it cannot fail over: {error}.");
        let status = Status {
            ready: Condition::no(Reason::RepairFailed, message),
            backend: None,
            node: String::new(),
        };
        setup.pod_endpoints.note_status(id, setup.store.get(id).map(|_| status));
    }

    /// `None` if the pod has gone, or needs us no more.
    async fn reconcile(&mut self) -> anyhow::Result<Option<Attachment>> {
        let _step = TASKS.step("pod");
        let pods = Arc::clone(&self.pods);
        let (setup, id) = (&pods.setup, &self.sandbox_id.clone());
        let _turn = pods.turns.take(id).await;
        let stored = setup.store.get(id).map(Arc::unwrap_or_clone);
        let netns = stored.as_ref().map(|stored| Netns::open(&stored.netns)).transpose()?.flatten();
        let (Some(mut attachment), Some(netns)) = (stored, netns) else {
            return pods.forget(id).await.map(|()| None);
        };
        let network =
            pod::PodNetns::open(&setup.host, &netns, id, &setup.wireguard).await?.remembering(&self.memory);
        // Before looking, so that no change falls between the two.
        let (monitor, failover) = match self.observers.take() {
            Some(observers) => (observers.monitor, Some(observers.failover)),
            None => (Monitor::open(&netns).await?, None),
        };
        if attachment.is_upstreams {
            self.take_over(&network, &mut attachment).await?;
        }
        let has_moved = self.change_gateway(&network, &mut attachment).await?;
        let failover = match failover.filter(|_| !has_moved) {
            Some(failover) => failover,
            None => Failover::new(&network, &attachment.spec, setup.probing).await?,
        };
        let (mut spec, endpoints) = (self.intended(&attachment), self.endpoints(&attachment));
        let is_behind = self.is_behind(&attachment);
        let failover = &mut self.observers.insert(Observers { monitor, failover }).failover;
        failover.collect(&network, &mut spec).await?;
        let is_idle = attachment.gateway.is_none() && spec.other_gateway_tunnels.is_empty();
        if is_idle && !is_behind {
            // Converging first resets what is left on a tunnel that was cut off.
            network.converge(&spec).await?;
            network.remove().await?;
            return pods.forget(id).await.map(|()| None);
        }
        let save = |spec: &NetworkSpec| setup.store.save_spec(&attachment, spec);
        if let Some(endpoints) = &endpoints {
            failover.steer(&network, &mut spec, endpoints, &save).await?;
            metrics::FAILOVERS.add([], failover.take_failovers());
        } else {
            save(&spec);
            network.converge(&spec).await?;
            if attachment.spec.gateway.is_some() && spec.gateway.is_none() {
                network.reset_connections(spec.tunnel).await?;
            }
        }
        attachment.spec = spec;
        let status = self.status(&network, &attachment, endpoints).await?;
        if status.ready.holds && !is_behind && !self.has_let_start {
            network.let_start().await?;
            self.has_let_start = true;
        }
        setup.pod_endpoints.note_status(id, Some(status));
        Ok(Some(attachment))
    }

    async fn take_over(&self, network: &pod::PodNetns, attachment: &mut Attachment) -> anyhow::Result<()> {
        network.take_over(&attachment.spec).await?;
        with_api_deadline(self.pods.setup.pod_endpoints.publish(attachment)).await?;
        attachment.is_upstreams = false;
        tracing::info!(pod = %attachment.pod, "took a pod over from kube-egress-gateway");
        self.pods.setup.store.save(attachment);
        Ok(())
    }

    /// The gateway that the pod should have.
    fn desired_gateway(&self, attachment: &Attachment) -> Lookup<Key> {
        let all = self.desired_egress.borrow();
        all.get(&attachment.pod_uid).map_or(Lookup::Unknown, |desired| desired.gateway().cloned().into())
    }

    /// Whether the pod is known to need another gateway than it has, or none.
    fn is_behind(&self, attachment: &Attachment) -> bool {
        let desired = self.desired_gateway(attachment);
        desired != Lookup::Unknown && desired != attachment.gateway.clone().into()
    }

    /// Moves the pod to its next gateway, and says whether it did. The kernel follows later.
    async fn change_gateway(
        &self,
        network: &pod::PodNetns,
        attachment: &mut Attachment,
    ) -> anyhow::Result<bool> {
        if !self.is_behind(attachment) {
            return Ok(false);
        }
        let next = self.desired_gateway(attachment).found();
        let Ok(ranges) = next.as_ref().map(|next| self.routing.ranges_or_everything(next)).transpose() else {
            return Ok(false);
        };
        let confirmed =
            self.pods.setup.confirmer.confirms(&attachment.pod, &attachment.pod_uid, next.as_ref());
        if !matches!(timeout(CONFIRMATION, confirmed).await, Ok(Ok(true))) {
            return Ok(false);
        }
        let namespace = attachment.pod.namespace.clone();
        let name =
            |gateway: &Option<Key>| gateway.as_ref().map(|gateway| write_reference(&namespace, gateway));
        if let Some((next, name)) = next.as_ref().zip(name(&next))
            && let Some(endpoints) = self.routing.endpoints(next, &namespace)
            && let Err(error) = self.approach(network, attachment, &name, &endpoints).await
        {
            tracing::debug!(pod = %attachment.pod, "moving without a handshake: {error:#}");
        }
        if self.desired_gateway(attachment) != next.clone().into() {
            return Ok(false);
        }
        let spec = &mut attachment.spec;
        if spec.gateway.is_some() && next.is_some() {
            network.keep_unanswered_flows(spec).await?;
        }
        spec.change_gateway(&name(&attachment.gateway).unwrap_or_default(), name(&next).as_deref());
        (spec.tunnelled, spec.direct) = ranges.unwrap_or_default();
        tracing::info!(pod = %attachment.pod, from = name(&attachment.gateway), to = name(&next), "changed gateway");
        if attachment.gateway.is_none() {
            // Until its policies are known.
            attachment.spec.permits = Some(Vec::new());
        }
        attachment.gateway = next;
        attachment.spec = self.intended(attachment);
        self.pods.setup.store.save(attachment);
        Ok(true)
    }

    async fn approach(
        &self,
        network: &pod::PodNetns,
        attachment: &mut Attachment,
        name: &str,
        endpoints: &GatewayEndpoints,
    ) -> anyhow::Result<()> {
        let (setup, deadline) = (&self.pods.setup, Instant::now() + APPROACH);
        let Some((tunnel, gateway)) = attachment.spec.approach(name, endpoints) else { return Ok(()) };
        setup.store.save(attachment);
        timeout_at(deadline, setup.pod_endpoints.publish(attachment)).await??;
        network.converge(&attachment.spec).await?;
        timeout_at(deadline, network.shake_hands_on(tunnel, &gateway)).await?
    }

    fn intended(&self, attachment: &Attachment) -> NetworkSpec {
        let mut spec = self.routing.updated(attachment);
        let desired_egress = self.desired_egress.borrow();
        let desired = desired_egress.get(&attachment.pod_uid).filter(|desired| desired.gateway().is_some());
        if let Some(desired) = desired.filter(|_| attachment.gateway.is_some()) {
            spec.permits = desired.permits(spec.permits);
            if let Allowance::PastLimit(_) = desired.allowance {
                let old = (attachment.spec.tunnelled.clone(), attachment.spec.direct.clone());
                (spec.tunnelled, spec.direct) = self.routing.everything().unwrap_or(old);
            }
        }
        spec
    }

    fn allowance(&self, attachment: &Attachment) -> Option<Allowance> {
        Some(self.desired_egress.borrow().get(&attachment.pod_uid)?.allowance.clone())
    }

    fn endpoints(&self, attachment: &Attachment) -> Option<GatewayEndpoints> {
        self.routing.endpoints(attachment.gateway.as_ref()?, &attachment.pod.namespace)
    }

    async fn status(
        &self,
        network: &pod::PodNetns,
        attachment: &Attachment,
        endpoints: Option<GatewayEndpoints>,
    ) -> anyhow::Result<Status> {
        let spec = &attachment.spec;
        let backend = network.backend(spec.tunnel).await.ok();
        let Some(gateway) = &attachment.gateway else {
            let ready = Condition::no(
                Reason::Leaving,
                "The pod has no gateway. Its last connections through one may finish.",
            );
            return Ok(Status { ready, backend, node: String::new() });
        };
        let endpoint = spec.gateway.map(|gateway| gateway.endpoint);
        let ready = if let Some(refusal) = self.routing.selection.refusal(gateway, &attachment.pod.namespace)
        {
            Condition::no(refusal.reason, format!("Traffic for the gateway is dropped: {}.", refusal.message))
        } else if let Some(Allowance::PastLimit(limit)) = self.allowance(attachment) {
            Condition::no(
                Reason::EgressLimitExceeded,
                format!("Traffic out of the cluster is dropped: {limit}."),
            )
        } else if self.allowance(attachment) == Some(Allowance::Unknown) {
            Condition::no(
                Reason::PoliciesUnknown,
                "The pod's NetworkPolicies cannot be listed. It keeps those it had, or sends nothing.",
            )
        } else if endpoint.is_none() {
            Condition::no(
                Reason::GatewayUnavailable,
                "The gateway is going or has no frontend. Traffic for it is dropped.",
            )
        } else if endpoints
            .zip(endpoint)
            .is_some_and(|(endpoints, endpoint)| endpoints.health(endpoint).is_silent())
        {
            Condition::no(
                Reason::NoNodeAnswers,
                "No node of the gateway answers this worker. Traffic for it is dropped.",
            )
        } else if self.observers.as_ref().is_some_and(|observers| observers.failover.is_stalled(spec.tunnel))
        {
            Condition::no(
                Reason::TunnelStalled,
                "No data comes back through the tunnel. Its WireGuard peer is being made anew.",
            )
        } else if network.is_connected(spec.tunnel).await? {
            Condition::yes(Reason::Connected, "")
        } else {
            Condition::no(Reason::NoHandshake, "The gateway has not answered yet. Check its Ready condition.")
        };
        Ok(Status {
            ready,
            backend,
            node: endpoint.and_then(|endpoint| self.routing.node_name(gateway, endpoint)).unwrap_or_default(),
        })
    }

    async fn await_work(&mut self, attachment: &Attachment) {
        let spec = &attachment.spec;
        let is_behind = self.is_behind(attachment);
        let allowance = self.allowance(attachment);
        let next_look = Instant::now() + if is_behind { RETRY_INTERVAL } else { AUDIT_INTERVAL };
        let rested = Instant::now() + REPAIR_PAUSE;
        loop {
            let endpoints = self.endpoints(attachment);
            let Some(Observers { monitor, failover }) = &mut self.observers else { return };
            let tick = endpoints.map_or(IDLE_TICK, |endpoints| failover.tick(spec, &endpoints));
            let collect = failover.next_collection(spec).map_or(next_look, |due| next_look.min(due.into()));
            let kernel_changed = async {
                sleep_until(rested).await;
                monitor.changed().await;
            };
            let is_news = tokio::select! {
                () = kernel_changed => return,
                () = sleep_until(collect) => return,
                () = self.routing.changed() => true,
                Ok(()) = self.desired_egress.changed() => true,
                () = sleep(tick) => if attachment.netns.exists() { false } else { return },
            };
            let differs = || self.intended(attachment) != *spec || self.allowance(attachment) != allowance;
            if is_news && (self.is_behind(attachment) || differs()) {
                return;
            }
            let endpoints = self.endpoints(attachment);
            if endpoints
                .zip(self.observers.as_mut())
                .is_some_and(|(endpoints, observers)| observers.failover.has_work(spec, &endpoints))
            {
                return;
            }
        }
    }
}
