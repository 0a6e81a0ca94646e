//! Each steered pod has a task that keeps it right, and on a gateway node that answers.

use std::sync::Arc;
use std::time::Duration;

use egress_common::conditions::Verdict;
use egress_datapath::pod::{self, Pilot, Steering};
use egress_datapath::{Monitor, Netns};
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep, sleep_until};

use super::Pods;
use crate::agent::attachment::Attachment;
use crate::agent::endpoints::Status;
use crate::agent::routing::Routing;

const REPAIR_PAUSE: Duration = Duration::from_millis(50);
const RETRY_INTERVAL: Duration = Duration::from_secs(1);
/// Finds a sandbox that went without a DEL.
const IDLE_TICK: Duration = Duration::from_secs(15);
/// Finds what raises no event and stops no traffic.
const AUDIT_INTERVAL: Duration = Duration::from_secs(1800);

/// Keeps the pod's namespace alive.
struct Post {
    monitor: Monitor,
    pilot: Pilot,
}

impl Pods {
    /// Until the pod is forgotten.
    pub(super) fn tend(self: &Arc<Self>, sandbox_id: String) {
        let (held, released) = oneshot::channel();
        self.tended().insert(sandbox_id.clone(), held);
        tokio::spawn(Arc::clone(self).keep_right(sandbox_id, released));
    }

    async fn keep_right(self: Arc<Self>, sandbox_id: String, mut released: oneshot::Receiver<()>) {
        let (mut routing, mut post, mut complaint) = (self.setup.routing.clone(), None, None);
        loop {
            let outcome = self.take_turn(&sandbox_id, &mut post).await;
            let error = outcome.as_ref().err().map(|error| format!("{error:#}"));
            if let Some(error) = error.as_ref().filter(|_| error != complaint) {
                tracing::warn!(sandbox_id, "cannot bring a pod up to date: {error}");
            }
            complaint = error;
            let wait = async {
                match (&outcome, &mut post) {
                    (Ok(Some(attachment)), Some(post)) => post.await_work(attachment, &mut routing).await,
                    _ => sleep(RETRY_INTERVAL).await,
                }
            };
            tokio::select! {
                () = wait => {}
                _ = &mut released => return,
            }
        }
    }

    /// `None` if the pod has gone.
    async fn take_turn(
        &self,
        sandbox_id: &str,
        post: &mut Option<Post>,
    ) -> anyhow::Result<Option<Attachment>> {
        let _turn = self.lock(sandbox_id).lock_owned().await;
        let stored = self.setup.store.load(sandbox_id)?;
        let netns = stored.as_ref().map(|stored| Netns::open(&stored.netns)).transpose()?.flatten();
        let (Some(stored), Some(netns)) = (stored, netns) else {
            return self.forget(sandbox_id).await.map(|()| None);
        };
        let network = pod::Sandbox::open(&self.setup.host, &netns, sandbox_id, &self.setup.wireguard).await?;
        let post = match post {
            Some(post) => post,
            // Before looking, so that no change falls between the two.
            None => post.insert(Post {
                monitor: Monitor::open(&netns).await?,
                pilot: Pilot::new(&network, &stored.steering, self.setup.probing).await?,
            }),
        };

        let routing = &self.setup.routing;
        let mut steering = routing.updated(&stored.gateway, &stored.steering);
        let save = |steering: &Steering| self.setup.store.save_steering(&stored, steering);
        let ways = routing.ways(&stored.gateway);
        if let Some(ways) = &ways {
            post.pilot.steer(&network, &mut steering, ways, &save).await?;
            crate::agent::metrics::FAILOVERS.add([], post.pilot.take_failovers());
        } else {
            save(&steering)?;
            network.converge(&steering).await?;
        }

        let way = steering.gateway.map(|gateway| gateway.endpoint);
        let is_silent = ways.zip(way).is_some_and(|(ways, way)| ways.health(way).is_silent());
        let ready = if way.is_none() {
            Verdict::no(
                "GatewayUnavailable",
                "The gateway is gone or has no frontend. Traffic for it is dropped.",
            )
        } else if is_silent {
            Verdict::no(
                "NoNodeAnswers",
                "No node of the gateway answers this worker. Traffic for it is dropped.",
            )
        } else if network.is_connected(steering.lane).await? {
            Verdict::yes("Connected", "")
        } else {
            Verdict::no("NoHandshake", "The gateway has not answered yet. Check its Ready condition.")
        };
        let node = way.and_then(|way| routing.node_name(&stored.gateway, way)).unwrap_or_default();
        let backend = network.backend(steering.lane).await?;
        self.setup.endpoints.note_status(sandbox_id, Some(Status { ready, backend, node }));
        Ok(Some(Attachment { steering, ..stored }))
    }
}

impl Post {
    async fn await_work(&mut self, attachment: &Attachment, routing: &mut Routing) {
        let (gateway, steering) = (&attachment.gateway, &attachment.steering);
        let (rested, audit) = (Instant::now() + REPAIR_PAUSE, Instant::now() + AUDIT_INTERVAL);
        loop {
            let tick = routing.ways(gateway).map_or(IDLE_TICK, |ways| self.pilot.tick(steering, &ways));
            let kernel_changed = async {
                sleep_until(rested).await;
                self.monitor.changed().await;
            };
            let is_outdated = tokio::select! {
                () = kernel_changed => true,
                () = routing.changed() => routing.updated(gateway, steering) != *steering,
                () = sleep(tick) => Instant::now() > audit || !attachment.netns.exists(),
            };
            if is_outdated || routing.ways(gateway).is_some_and(|ways| self.pilot.has_work(steering, &ways)) {
                return;
            }
        }
    }
}
