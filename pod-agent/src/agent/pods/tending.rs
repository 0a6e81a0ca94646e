//! Each steered pod has a task that keeps it right, and on a gateway node that answers.

use std::sync::Arc;
use std::time::Duration;

use egress_common::api::Reason;
use egress_common::backoff::Backoff;
use egress_common::cache::Key;
use egress_common::conditions::Verdict;
use egress_common::selection::write_reference;
use egress_common::tasks::TASKS;
use egress_datapath::pod::{self, Pilot, Steering, Ways};
use egress_datapath::{Memory, Monitor, Netns};
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep, sleep_until, timeout, timeout_at};
use tracing::Instrument;

use super::Pods;
use crate::agent::attachment::Attachment;
use crate::agent::endpoints::Status;
use crate::agent::routing::Routing;
use crate::agent::wishes::{Allowance, Wishes};
use crate::agent::{metrics, with_api_deadline};

const REPAIR_PAUSE: Duration = Duration::from_millis(50);
const RETRY_INTERVAL: Duration = Duration::from_secs(1);
const LONGEST_RETRY_INTERVAL: Duration = Duration::from_secs(8);
/// Finds a sandbox that went without a DEL.
const IDLE_TICK: Duration = Duration::from_secs(15);
/// Finds what raises no event and stops no traffic.
const AUDIT_INTERVAL: Duration = Duration::from_secs(1800);
/// How long new connections keep their old way while a pod's next gateway gets to know it.
const APPROACH: Duration = Duration::from_secs(1);

/// The pod cannot fail over meanwhile.
const CONFIRMATION: Duration = Duration::from_secs(2);

/// Keeps the pod's namespace alive.
struct Post {
    monitor: Monitor,
    pilot: Pilot,
}

/// One pod's task.
struct Tender {
    pods: Arc<Pods>,
    sandbox_id: String,
    routing: Routing,
    wishes: Wishes,
    memory: Memory,
    post: Option<Post>,
    has_let_start: bool,
}

impl Pods {
    /// Until the pod is forgotten.
    pub(super) fn tend(self: &Arc<Self>, sandbox_id: String, memory: Memory) {
        let (held, released) = oneshot::channel();
        self.tended().insert(sandbox_id.clone(), held);
        let (routing, wishes) = (self.setup.routing.clone(), self.setup.wishes.clone());
        let pod = self.setup.store.get(&sandbox_id).map(|attachment| attachment.pod.to_string());
        let span = tracing::warn_span!("pod", pod, sandbox_id);
        let tender = Tender {
            pods: Arc::clone(self),
            sandbox_id,
            routing,
            wishes,
            memory,
            post: None,
            has_let_start: false,
        };
        TASKS.spawn_finite("pod", tender.keep_right(released).instrument(span));
    }
}

impl Tender {
    async fn keep_right(mut self, mut released: oneshot::Receiver<()>) {
        let mut complaint = None;
        let mut backoff = Backoff::new(RETRY_INTERVAL / 2, LONGEST_RETRY_INTERVAL);
        loop {
            let outcome = self.take_turn().await;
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
        let status =
            Status { ready: Verdict::no(Reason::RepairFailed, message), backend: None, node: String::new() };
        setup.endpoints.note_status(id, setup.store.get(id).map(|_| status));
    }

    /// `None` if the pod has gone, or needs us no more.
    async fn take_turn(&mut self) -> anyhow::Result<Option<Attachment>> {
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
            pod::Sandbox::open(&setup.host, &netns, id, &setup.wireguard).await?.remembering(&self.memory);
        // Before looking, so that no change falls between the two.
        let (monitor, pilot) = match self.post.take() {
            Some(post) => (post.monitor, Some(post.pilot)),
            None => (Monitor::open(&netns).await?, None),
        };
        if attachment.is_upstreams {
            self.take_over(&network, &mut attachment).await?;
        }
        let has_moved = self.change_gateway(&network, &mut attachment).await?;
        let pilot = match pilot.filter(|_| !has_moved) {
            Some(pilot) => pilot,
            None => Pilot::new(&network, &attachment.steering, setup.probing).await?,
        };
        let (mut steering, ways) = (self.intended(&attachment), self.ways(&attachment));
        let is_behind = self.next_gateway(&attachment).is_some();
        let pilot = &mut self.post.insert(Post { monitor, pilot }).pilot;
        pilot.sweep(&network, &mut steering).await?;
        let is_idle = attachment.gateway.is_none() && steering.other_lanes.is_empty();
        if is_idle && !is_behind {
            // Converging first resets what is left on a lane that was cut off.
            network.converge(&steering).await?;
            network.remove().await?;
            return pods.forget(id).await.map(|()| None);
        }
        let save = |steering: &Steering| setup.store.save_steering(&attachment, steering);
        if let Some(ways) = &ways {
            pilot.steer(&network, &mut steering, ways, &save).await?;
            metrics::FAILOVERS.add([], pilot.take_failovers());
        } else {
            save(&steering);
            network.converge(&steering).await?;
            if attachment.steering.gateway.is_some() && steering.gateway.is_none() {
                network.reset_connections(steering.lane).await?;
            }
        }
        attachment.steering = steering;
        let status = self.status(&network, &attachment, ways).await?;
        if status.ready.holds && !is_behind && !self.has_let_start {
            network.let_start().await?;
            self.has_let_start = true;
        }
        setup.endpoints.note_status(id, Some(status));
        Ok(Some(attachment))
    }

    async fn take_over(&self, network: &pod::Sandbox, attachment: &mut Attachment) -> anyhow::Result<()> {
        network.take_over(&attachment.steering).await?;
        with_api_deadline(self.pods.setup.endpoints.publish(attachment)).await?;
        attachment.is_upstreams = false;
        tracing::info!(pod = %attachment.pod, "took a pod over from kube-egress-gateway");
        self.pods.setup.store.save(attachment);
        Ok(())
    }

    /// The gateway that the pod should have, if that is not the one it has.
    fn next_gateway(&self, attachment: &Attachment) -> Option<Option<Key>> {
        let wished = self.wishes.borrow().get(&attachment.pod_uid)?.gateway().cloned();
        (wished != attachment.gateway).then_some(wished)
    }

    /// Says whether it did. The kernel follows later.
    async fn change_gateway(
        &self,
        network: &pod::Sandbox,
        attachment: &mut Attachment,
    ) -> anyhow::Result<bool> {
        let Some(next) = self.next_gateway(attachment) else { return Ok(false) };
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
            && let Some(ways) = self.routing.ways(next, &namespace)
            && let Err(error) = self.approach(network, attachment, &name, &ways).await
        {
            tracing::debug!(pod = %attachment.pod, "moving without a handshake: {error:#}");
        }
        if self.next_gateway(attachment).as_ref() != Some(&next) {
            return Ok(false);
        }
        let steering = &mut attachment.steering;
        if steering.gateway.is_some() && next.is_some() {
            network.keep_unanswered_flows(steering).await?;
        }
        steering.change_gateway(&name(&attachment.gateway).unwrap_or_default(), name(&next).as_deref());
        (steering.tunnelled, steering.direct) = ranges.unwrap_or_default();
        tracing::info!(pod = %attachment.pod, from = name(&attachment.gateway), to = name(&next), "changed gateway");
        if attachment.gateway.is_none() {
            // Until its policies are known.
            attachment.steering.permits = Some(Vec::new());
        }
        attachment.gateway = next;
        attachment.steering = self.intended(attachment);
        self.pods.setup.store.save(attachment);
        Ok(true)
    }

    async fn approach(
        &self,
        network: &pod::Sandbox,
        attachment: &mut Attachment,
        name: &str,
        ways: &Ways,
    ) -> anyhow::Result<()> {
        let (setup, deadline) = (&self.pods.setup, Instant::now() + APPROACH);
        let Some((lane, gateway)) = attachment.steering.approach(name, ways) else { return Ok(()) };
        setup.store.save(attachment);
        timeout_at(deadline, setup.endpoints.publish(attachment)).await??;
        network.converge(&attachment.steering).await?;
        timeout_at(deadline, network.shake_hands_on(lane, &gateway)).await?
    }

    fn intended(&self, attachment: &Attachment) -> Steering {
        let mut steering = self.routing.updated(attachment);
        let wishes = self.wishes.borrow();
        let wish = wishes.get(&attachment.pod_uid).filter(|wish| wish.gateway().is_some());
        if let Some(wish) = wish.filter(|_| attachment.gateway.is_some()) {
            steering.permits = wish.permits(steering.permits);
            if let Allowance::PastLimit(_) = wish.allowance {
                let old = (attachment.steering.tunnelled.clone(), attachment.steering.direct.clone());
                (steering.tunnelled, steering.direct) = self.routing.everything().unwrap_or(old);
            }
        }
        steering
    }

    fn allowance(&self, attachment: &Attachment) -> Option<Allowance> {
        Some(self.wishes.borrow().get(&attachment.pod_uid)?.allowance.clone())
    }

    fn ways(&self, attachment: &Attachment) -> Option<Ways> {
        self.routing.ways(attachment.gateway.as_ref()?, &attachment.pod.namespace)
    }

    async fn status(
        &self,
        network: &pod::Sandbox,
        attachment: &Attachment,
        ways: Option<Ways>,
    ) -> anyhow::Result<Status> {
        let steering = &attachment.steering;
        let backend = network.backend(steering.lane).await.ok();
        let Some(gateway) = &attachment.gateway else {
            let ready = Verdict::no(
                Reason::Leaving,
                "The pod has no gateway. Its last connections through one may finish.",
            );
            return Ok(Status { ready, backend, node: String::new() });
        };
        let way = steering.gateway.map(|gateway| gateway.endpoint);
        let ready = if let Some(refusal) = self.routing.refusal(gateway, &attachment.pod.namespace) {
            Verdict::no(refusal.reason, format!("Traffic for the gateway is dropped: {}.", refusal.message))
        } else if let Some(Allowance::PastLimit(limit)) = self.allowance(attachment) {
            Verdict::no(
                Reason::EgressLimitExceeded,
                format!("Traffic out of the cluster is dropped: {limit}."),
            )
        } else if self.allowance(attachment) == Some(Allowance::Unknown) {
            Verdict::no(
                Reason::PoliciesUnknown,
                "The pod's NetworkPolicies cannot be listed. It keeps those it had, or sends nothing.",
            )
        } else if way.is_none() {
            Verdict::no(
                Reason::GatewayUnavailable,
                "The gateway is going or has no frontend. Traffic for it is dropped.",
            )
        } else if ways.zip(way).is_some_and(|(ways, way)| ways.health(way).is_silent()) {
            Verdict::no(
                Reason::NoNodeAnswers,
                "No node of the gateway answers this worker. Traffic for it is dropped.",
            )
        } else if self.post.as_ref().is_some_and(|post| post.pilot.is_stalled(steering.lane)) {
            Verdict::no(
                Reason::TunnelStalled,
                "No data comes back through the tunnel. Its WireGuard peer is being made anew.",
            )
        } else if network.is_connected(steering.lane).await? {
            Verdict::yes(Reason::Connected, "")
        } else {
            Verdict::no(Reason::NoHandshake, "The gateway has not answered yet. Check its Ready condition.")
        };
        Ok(Status {
            ready,
            backend,
            node: way.and_then(|way| self.routing.node_name(gateway, way)).unwrap_or_default(),
        })
    }

    async fn await_work(&mut self, attachment: &Attachment) {
        let steering = &attachment.steering;
        let is_behind = self.next_gateway(attachment).is_some();
        let allowance = self.allowance(attachment);
        let next_look = Instant::now() + if is_behind { RETRY_INTERVAL } else { AUDIT_INTERVAL };
        let rested = Instant::now() + REPAIR_PAUSE;
        loop {
            let ways = self.ways(attachment);
            let Some(Post { monitor, pilot }) = &mut self.post else { return };
            let tick = ways.map_or(IDLE_TICK, |ways| pilot.tick(steering, &ways));
            let sweep = pilot.next_sweep(steering).map_or(next_look, |due| next_look.min(due.into()));
            let kernel_changed = async {
                sleep_until(rested).await;
                monitor.changed().await;
            };
            let is_news = tokio::select! {
                () = kernel_changed => return,
                () = sleep_until(sweep) => return,
                () = self.routing.changed() => true,
                Ok(()) = self.wishes.changed() => true,
                () = sleep(tick) => if attachment.netns.exists() { false } else { return },
            };
            let differs =
                || self.intended(attachment) != *steering || self.allowance(attachment) != allowance;
            if is_news && (self.next_gateway(attachment).is_some() || differs()) {
                return;
            }
            let ways = self.ways(attachment);
            if ways.zip(self.post.as_mut()).is_some_and(|(ways, post)| post.pilot.has_work(steering, &ways)) {
                return;
            }
        }
    }
}
