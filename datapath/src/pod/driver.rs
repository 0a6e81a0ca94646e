//! The loop around one pod's state machine: it gives the machine the news, and carries its effects out.

use std::time::{Duration, Instant};

use anyhow::Context;
use egress_model::names::NameRules;
use egress_model::pod::{
    Effect, Egress, Event, GatewayRef, Inputs, Mode, Next, PodMachine, TunnelId, TunnelStatus,
};
use futures::FutureExt;
use futures::future::OptionFuture;
use tokio::time::sleep_until;

use super::counters::Counters;
use super::netns::Pass;
use super::pinger::Pinger;
use super::traffic_watch::TrafficWatch;
use super::{NetworkSpec, PodNetns, layout, locate};
use crate::probe::Doubts;
use crate::{Backend, Monitor};

/// So that news, and a DEL, get a turn even if something is always due.
const MOST_EFFECTS_PER_PASS: usize = 16;
/// Our own changes wake the monitor too. They share one look.
const REPAIR_PAUSE: Duration = Duration::from_millis(50);
/// The netlink sockets stay open over a shorter wait.
const SHORT_WAIT: Duration = Duration::from_millis(200);

/// What a [`Driver`] needs from the program that it runs in: the pod agent, or a test.
pub trait Environment {
    /// What the cluster and the probes now say, for a pod that has `egress`.
    fn inputs(&mut self, egress: &Egress) -> Inputs;

    /// Resolves when [`Self::inputs`] may have changed. It must be safe to cancel.
    fn changed(&mut self) -> impl Future<Output = ()>;

    /// Stores the spec. It is called before the netns is changed, so that a restart finds every tunnel.
    fn save(&mut self, spec: &NetworkSpec) -> impl Future<Output = ()>;

    /// Gives the DNS proxy the pod's names. With none, the proxy lets the pod go.
    fn set_names(&mut self, rules: &NameRules) -> impl Future<Output = anyhow::Result<()>>;
}

/// Drives one pod. Call [`Self::reconcile`] and [`Self::wait`] in turn.
pub struct Driver {
    netns: PodNetns,
    /// As it was last saved.
    spec: NetworkSpec,
    machine: PodMachine,
    next: Next,
    has_new_inputs: bool,
    has_netns_changed: bool,
    /// The monitor has reported a change since the netns was last brought up to date.
    is_disturbed: bool,
    unanswered: Vec<TunnelId>,
    last_converged: Instant,
    /// `None` for a pod that is starting.
    sensors: Option<Sensors>,
    doubts: Option<Doubts>,
    backend: Option<Backend>,
    /// Why an essential effect last failed.
    error: String,
}

/// What stays open in a running pod's netns.
struct Sensors {
    monitor: Monitor,
    counters: Counters,
    pinger: Pinger,
    traffic: Option<TrafficWatch>,
}

impl Driver {
    /// `doubts` leads to the worker's probes, if it has any.
    pub async fn new(
        netns: PodNetns,
        spec: NetworkSpec,
        mode: Mode,
        doubts: Option<Doubts>,
    ) -> anyhow::Result<Self> {
        let (mut sensors, address) = (None, spec.address);
        if mode != Mode::Starting {
            let doubts = doubts.clone();
            let open =
                move || Ok((Counters::open()?, Pinger::open(address)?, doubts.map(TrafficWatch::open)));
            let (counters, pinger, traffic) = netns.pod.run(open).await?;
            sensors = Some(Sensors { monitor: Monitor::open(&netns.pod).await?, counters, pinger, traffic });
        }
        let now = Instant::now();
        Ok(Self {
            machine: PodMachine::new(spec.key.public_key(), spec.egress.clone(), mode, now),
            netns,
            spec,
            next: Next::WaitUntil(now),
            has_new_inputs: true,
            has_netns_changed: false,
            is_disturbed: false,
            unanswered: Vec::new(),
            last_converged: now,
            sensors,
            doubts,
            backend: None,
            error: String::new(),
        })
    }

    /// Runs a new pod until each of its gateways has answered and its names are routed, and gives `netns` back. The caller sets the deadline.
    pub async fn connect(
        netns: PodNetns,
        spec: NetworkSpec,
        doubts: Option<Doubts>,
        environment: &mut impl Environment,
    ) -> anyhow::Result<PodNetns> {
        let mut driver = Self::new(netns, spec, Mode::Starting, doubts).await?;
        loop {
            driver.reconcile(environment).await;
            if let Some((error, _)) = driver.failure() {
                anyhow::bail!("{error}");
            }
            let is_connected = |gateway| driver.status(gateway) == TunnelStatus::Connected;
            if driver.has_its_names() && driver.egress().plan.gateways().all(is_connected) {
                return Ok(driver.netns);
            }
            driver.wait(environment).await;
        }
    }

    /// Does what is due. The machine itself repeats what fails.
    pub async fn reconcile(&mut self, environment: &mut impl Environment) {
        if std::mem::take(&mut self.has_new_inputs) {
            self.step(Event::Inputs(environment.inputs(self.machine.egress())));
        }
        for tunnel in std::mem::take(&mut self.unanswered) {
            self.step(Event::Unanswered(tunnel));
        }
        let event =
            if std::mem::take(&mut self.has_netns_changed) { Event::NetnsChanged } else { Event::Timer };
        self.step(event);
        for _ in 0..MOST_EFFECTS_PER_PASS {
            let Next::Do(effect) = self.next.clone() else { return };
            let event = match self.perform(&effect, environment).await {
                Ok(event) => event.unwrap_or(Event::Done(effect)),
                Err(error) => {
                    self.note_failure(&effect, format!("{error:#}"));
                    Event::Failed(effect)
                }
            };
            self.step(event);
        }
    }

    /// Resolves when there may be something to do. Safe to cancel.
    pub async fn wait(&mut self, environment: &mut impl Environment) {
        let deadline = match self.next {
            Next::Do(_) => Instant::now(),
            Next::WaitUntil(deadline) => deadline,
        };
        if deadline > Instant::now() + SHORT_WAIT {
            self.netns.close_sockets();
        }
        let rested = self.last_converged + REPAIR_PAUSE;
        let (monitor, traffic) = (self.sensors.as_mut())
            .map(|Sensors { monitor, counters, traffic, .. }| (monitor, traffic.as_mut().zip(Some(counters))))
            .unzip();
        let netns_changed = monitor.map(|monitor| async move {
            sleep_until(rested.into()).await;
            monitor.changed().await;
        });
        let unanswered =
            traffic.flatten().map(|(traffic, counters)| traffic.run(counters, &self.spec.egress));
        tokio::select! {
            () = environment.changed() => self.has_new_inputs = true,
            Some(()) = OptionFuture::from(netns_changed) => (self.has_netns_changed, self.is_disturbed) = (true, true),
            Some(tunnels) = OptionFuture::from(unanswered) => self.unanswered = tunnels,
            () = sleep_until(deadline.into()) => {}
        }
    }

    pub fn egress(&self) -> &Egress {
        self.machine.egress()
    }

    pub fn is_converged(&self) -> bool {
        self.machine.is_converged()
    }

    /// Whether the DNS proxy has just the names that the pod should have.
    pub fn has_its_names(&self) -> bool {
        self.machine.has_its_names()
    }

    /// Has the next pass give the DNS proxy the pod's names again.
    pub fn repeat_names(&mut self) {
        self.step(Event::NamesLost);
    }

    pub fn status(&self, gateway: &GatewayRef) -> TunnelStatus {
        self.machine.status(gateway)
    }

    /// What drives the pod's links. `None` while it has none.
    pub fn backend(&self) -> Option<Backend> {
        self.backend
    }

    /// Why the netns cannot be brought up to date, and how many attempts in a row have failed.
    pub fn failure(&self) -> Option<(&str, u32)> {
        (self.machine.failures() > 0).then_some((&self.error, self.machine.failures()))
    }

    /// The moves away from an endpoint that had failed, since this was last asked.
    pub fn take_failovers(&mut self) -> u64 {
        self.machine.take_failovers()
    }

    fn step(&mut self, event: Event) {
        self.next = self.machine.step(event, Instant::now());
    }

    /// Returns the effect's own event, if it has one.
    async fn perform(
        &mut self,
        effect: &Effect,
        environment: &mut impl Environment,
    ) -> anyhow::Result<Option<Event>> {
        let netns = &self.netns;
        match *effect {
            Effect::Converge(ref egress) => self.converge(egress, environment).await.map(Some),
            Effect::ForceHandshake(tunnel, peer, port) => {
                tracing::debug!(endpoint = %peer.endpoint, ?port, "forcing a handshake");
                self.doubts.iter().for_each(|doubts| doubts.raise(peer.endpoint));
                netns.force_handshake(tunnel, peer, port).await.map(|()| None)
            }
            Effect::ResetConnections(tunnel) => netns.reset_connections(tunnel).await.map(|()| None),
            Effect::PinUnansweredFlows(ref egress) => {
                netns.pin_unanswered_flows(egress.clone()).await.map(|()| None)
            }
            Effect::SetNames(ref rules) => environment.set_names(rules).await.map(|()| None),
            Effect::CheckHandshake(tunnel) => {
                Ok(Some(Event::HandshakeChecked { tunnel, is_complete: netns.has_handshake(tunnel).await? }))
            }
            Effect::ReadCounters(tunnel) => {
                Ok(Some(Event::Counters(tunnel, self.sensors()?.counters.read(&layout::link(tunnel))?)))
            }
            Effect::Ping(tunnel) => self.sensors()?.pinger.ping(&layout::link(tunnel)).map(|()| None),
            Effect::ScanConntrack => Ok(Some(Event::Scanned(netns.scan_conntrack().await?))),
            Effect::ListConnections(ref ports) => {
                Ok(Some(Event::Listed(netns.list_connections(ports.clone()).await?)))
            }
            Effect::HoldConnections(ref ports) => netns.hold_connections(ports).await.map(|()| None),
            Effect::Locate(tunnel, ref nodes) => {
                let (link, nodes) = (layout::link(tunnel), nodes.clone());
                Ok(Some(Event::Located(
                    tunnel,
                    netns.pod.run(move || locate::node_behind(&link, &nodes)).await?,
                )))
            }
        }
    }

    async fn converge(
        &mut self,
        egress: &Egress,
        environment: &mut impl Environment,
    ) -> anyhow::Result<Event> {
        let old = std::mem::replace(&mut self.spec.egress, egress.clone());
        if self.sensors.is_some() {
            log_moves(&old, egress);
        }
        environment.save(&self.spec).await;
        let was_disturbed = std::mem::take(&mut self.is_disturbed);
        let pass = self.sensors.as_mut().map(|Sensors { monitor, traffic, .. }| Pass {
            is_urgent: traffic.as_ref().is_some_and(TrafficWatch::has_doubted_lately),
            is_undisturbed: monitor.changed().now_or_never().is_none() && !was_disturbed,
        });
        let steps = self.netns.converge_in(pass.unwrap_or_default(), &self.spec).await;
        self.last_converged = Instant::now();
        let has_changed_netns = steps? > 0;
        if self.sensors.is_some() && (has_changed_netns || self.backend.is_none()) {
            let tunnel = egress.tunnels.iter().find(|(_, tunnel)| tunnel.gateway().is_some());
            let backend = OptionFuture::from(tunnel.map(|(id, _)| self.netns.backend(*id))).await;
            self.backend = backend.and_then(Result::ok);
        }
        Ok(Event::Converged { has_changed_netns })
    }

    fn sensors(&mut self) -> anyhow::Result<&mut Sensors> {
        self.sensors.as_mut().context("the pod is still starting")
    }

    fn note_failure(&mut self, effect: &Effect, error: String) {
        if !effect.is_essential() {
            return tracing::debug!("doing without: {error}");
        }
        if self.failure().is_none_or(|(last, _)| last != error) {
            tracing::warn!("cannot bring a pod up to date: {error}");
        }
        self.error = error;
    }
}

fn log_moves(old: &Egress, new: &Egress) {
    if !old.plan.gateways().eq(new.plan.gateways()) {
        let [from, to] = [old, new]
            .map(|egress| Vec::from_iter(egress.plan.gateways().map(ToString::to_string)).join(","));
        tracing::info!(from, to, "changed gateway");
    }
    for gateway in new.plan.gateways().filter(|gateway| old.plan.has(gateway)) {
        let [from, to] = [old, new].map(|egress| Some(egress.active(gateway)?.1?.endpoint));
        if let Some(to) = to.filter(|to| Some(*to) != from) {
            tracing::info!(%gateway, from = from.map(tracing::field::display), %to, "moved new connections");
        }
    }
}
