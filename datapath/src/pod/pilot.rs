//! Moves one pod between the ways to its gateway, for as long as it lives.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddrV4;
use std::time::{Duration, Instant};

use super::choice::{Position, Ways};
use super::stalls::{Pinger, Renewal, Stalls};
use super::traffic::Traffic;
use super::{Gateway, Lane, Sandbox, Steering, locate};
use crate::PublicKey;
use crate::probe::Health;

const HANDSHAKE_PATIENCE: Duration = Duration::from_millis(1500);
const BOARDING_PATIENCE: Duration = Duration::from_secs(2);
const SHUN: Duration = Duration::from_secs(20);
/// Behind the load balancer a new port means another node, so a blip must not bring one on.
const REBIND_AFTER: Duration = Duration::from_secs(10);
/// Counting connections walks the node's whole table, so lanes that last are counted less often.
const CENSUS_INTERVALS: (Duration, Duration) = (Duration::from_secs(3), Duration::from_secs(60));
const LONGEST_GREETING_INTERVAL: Duration = Duration::from_secs(5);
/// Keeps the making of a spare lane out of the way of pods that are starting or failing over.
const SPARE_DELAY: Duration = Duration::from_secs(3);
const BUSY_TICK: Duration = Duration::from_secs(1);
const CALM_TICK: Duration = Duration::from_secs(15);

/// Stores a steering. It is called before the kernel is changed, so that a restart finds every lane.
pub type Save<'a> = &'a (dyn Fn(&Steering) + Sync);

/// Brings a new pod up on the best way that answers it. The caller sets the deadline.
pub async fn board(
    sandbox: &Sandbox,
    steering: &mut Steering,
    ways: impl Fn() -> Option<Ways>,
    save: Save<'_>,
) -> anyhow::Result<()> {
    let (pod, mut shunned) = (steering.key.public_key(), BTreeSet::new());
    loop {
        let choose = |ways: Ways| {
            let endpoint = ways.choose(&Position { pod, current: None, shunned: &shunned, idle: true })?;
            Some(Gateway { public_key: ways.public_key, endpoint })
        };
        let Some(gateway) = ways().and_then(choose) else {
            shunned.clear();
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        steering.gateway = Some(gateway);
        save(steering);
        sandbox.converge(steering).await?;
        match tokio::time::timeout(BOARDING_PATIENCE, sandbox.shake_hands(&gateway)).await {
            Ok(shaken) => return shaken,
            Err(_) => shunned.insert(gateway.endpoint),
        };
    }
}

pub struct Pilot {
    pod: PublicKey,
    /// `None` leaves a stuck pod to WireGuard's own timers.
    traffic: Option<Traffic>,
    /// `None` along with `traffic`.
    stalls: Option<Stalls>,
    /// The lanes that were stalled at the last turn.
    stalled: BTreeSet<(Lane, SocketAddrV4)>,
    /// Since when the current lane has needed a handshake.
    stuck_since: Option<Instant>,
    next_greeting: Instant,
    next_spare: Instant,
    shunned: BTreeMap<SocketAddrV4, Instant>,
    /// The returns of each node that this pod's lanes have caught up with.
    returns: BTreeMap<SocketAddrV4, u32>,
    /// The current lane's connections have been reset, with nowhere else to go.
    has_given_up: bool,
    /// Whether the current lane's node was silent at the last turn.
    was_silent: bool,
    failovers: u64,
    census: Census,
    /// For the lanes to other gateways.
    sweep: Census,
}

/// When connections are next counted.
struct Census {
    since: Instant,
    next: Instant,
}

impl Census {
    fn start() -> Self {
        let since = Instant::now();
        Self { since, next: since + CENSUS_INTERVALS.0 }
    }

    async fn busy_lanes(&mut self, sandbox: &Sandbox) -> anyhow::Result<BTreeSet<Lane>> {
        self.next = Instant::now() + (self.since.elapsed() / 4).clamp(CENSUS_INTERVALS.0, CENSUS_INTERVALS.1);
        sandbox.busy_lanes().await
    }
}

impl Pilot {
    pub async fn new(sandbox: &Sandbox, steering: &Steering, watch_traffic: bool) -> anyhow::Result<Self> {
        let (mut traffic, mut stalls) = (None, None);
        if watch_traffic {
            let (counters, pod) = (sandbox.link_counters().await?, steering.address);
            let pinger = sandbox.pod.netns.run(move || Pinger::open(pod)).await?;
            stalls = Some(Stalls::new(pinger, counters.try_clone()?));
            traffic = Some(Traffic::new(counters));
        }
        let now = Instant::now();
        Ok(Self {
            pod: steering.key.public_key(),
            traffic,
            stalls,
            stalled: BTreeSet::new(),
            stuck_since: None,
            next_greeting: now,
            next_spare: now + SPARE_DELAY,
            shunned: BTreeMap::new(),
            returns: BTreeMap::new(),
            has_given_up: false,
            was_silent: false,
            census: Census::start(),
            sweep: Census::start(),
            failovers: 0,
        })
    }

    /// The moves away from a way that had failed, since this was last asked.
    pub fn take_failovers(&mut self) -> u64 {
        std::mem::take(&mut self.failovers)
    }

    /// Whether the lane's pings were going unanswered at the last turn.
    pub fn is_stalled(&self, lane: Lane) -> bool {
        self.stalled.iter().any(|(stalled, _)| *stalled == lane)
    }

    /// How soon to ask [`Self::has_work`] again, if the ways do not change.
    pub fn tick(&self, steering: &Steering, ways: &Ways) -> Duration {
        let is_vouched_for =
            current(steering).is_some_and(|way| way != ways.balancer && ways.health(way).answers());
        let is_calm = (is_vouched_for || self.traffic.is_none())
            && steering.old_lanes.is_empty()
            && missing_spare(steering, ways).is_none()
            && self.stuck_since.is_none()
            && !self.traffic.as_ref().is_some_and(Traffic::is_in_doubt);
        let next_ping = self.stalls.as_ref().and_then(Stalls::next_look);
        let until_ping = next_ping.map_or(CALM_TICK, |due| due.saturating_duration_since(Instant::now()));
        if is_calm { until_ping.clamp(BUSY_TICK, CALM_TICK) } else { BUSY_TICK }
    }

    /// When to call [`Self::sweep`], if at all.
    pub fn next_sweep(&self, steering: &Steering) -> Option<Instant> {
        (!steering.other_lanes.is_empty()).then_some(self.sweep.next)
    }

    /// Drops the lanes to other gateways that have emptied.
    pub async fn sweep(&mut self, sandbox: &Sandbox, steering: &mut Steering) -> anyhow::Result<()> {
        if self.next_sweep(steering).is_some_and(|due| due <= Instant::now()) {
            let busy = self.sweep.busy_lanes(sandbox).await?;
            steering.other_lanes.retain(|lane, _| busy.contains(lane));
        }
        Ok(())
    }

    /// Cheap, unlike [`Self::steer`].
    pub fn has_work(&mut self, steering: &Steering, ways: &Ways) -> bool {
        let now = Instant::now();
        let Some(way) = current(steering) else {
            return self.choose(steering, ways, false).is_some();
        };
        // Where the probes already know, a handshake would tell nothing new.
        if self.traffic.as_mut().is_some_and(|traffic| traffic.is_stuck(steering.lane.link(), now))
            && !ways.health(way).is_silent()
        {
            self.stuck_since.get_or_insert(now);
        }
        self.look_for_stalls(steering, ways, now);
        (self.stuck_since.is_some() && now >= self.next_greeting)
            || self
                .stalls
                .as_ref()
                .is_some_and(|stalls| stalls.is_renewal_due(now) || stalls.stalled() != self.stalled)
            || self.choose(steering, ways, false).is_some()
            || (ways.is_over(way), ways.health(way).is_silent()) != (self.has_given_up, self.was_silent)
            || steering.old_lanes.values().any(|old| ways.is_over(*old))
            || steering.lanes().any(|(_, way)| self.has_returned(way, ways))
            || self.is_census_due(steering, ways, now)
            || (now >= self.next_spare && missing_spare(steering, ways).is_some())
    }

    /// Also repairs whatever else is wrong in the pod.
    pub async fn steer(
        &mut self,
        sandbox: &Sandbox,
        steering: &mut Steering,
        ways: &Ways,
        save: Save<'_>,
    ) -> anyhow::Result<()> {
        let apply = async |steering: &Steering| {
            save(steering);
            sandbox.converge(steering).await.map(drop)
        };
        if let Some(gateway) = &mut steering.gateway {
            gateway.public_key = ways.public_key;
        }
        steering.old_lanes.retain(|_, way| !ways.is_over(*way));
        let idle = self.take_census(sandbox, steering, ways).await?;

        if idle.is_some()
            && let Some(gateway) = self.short_cut(sandbox, steering, ways).await?
        {
            steering.gateway = Some(gateway);
            apply(steering).await?;
            sandbox.greet(steering.lane, &gateway, true).await?;
        }

        match self.choose(steering, ways, idle == Some(true)) {
            None => {
                // First, so that a lane that has just been dropped is closed, and comes back with a new port.
                apply(steering).await?;
                if let Some(lane) =
                    missing_spare(steering, ways).filter(|_| Instant::now() >= self.next_spare)
                {
                    steering.spare_lane = Some(lane);
                    apply(steering).await?;
                }
            }
            Some(way) => {
                let from = current(steering);
                // Another port is another tunnel, with sessions of its own.
                let is_crossing =
                    from.is_none_or(|from| from.port() == way.port() && [from, way].contains(&ways.balancer));
                let is_urgent = from.is_some_and(|from| ways.health(from).is_silent() || ways.is_over(from));
                let lane = if is_crossing { steering.lane } else { lane_for(steering, way) };
                steering.spare_lane.take_if(|spare| *spare == lane);
                self.next_spare = Instant::now() + SPARE_DELAY;
                if steering.other_lanes.remove(&lane).is_some() {
                    sandbox.reset_connections(lane).await?;
                }
                if is_crossing {
                    steering.old_lanes.clear();
                    sandbox.reset_connections(lane).await?;
                } else if !is_urgent {
                    // The old way still works, so nothing is sent by the new one until that does too.
                    steering.old_lanes.insert(lane, way);
                    apply(steering).await?;
                }
                if is_crossing || is_urgent || self.is_working(sandbox, lane).await? {
                    steering
                        .old_lanes
                        .extend(from.filter(|from| !ways.is_over(*from)).map(|from| (steering.lane, from)));
                    steering.old_lanes.remove(&lane);
                    (steering.lane, steering.gateway) =
                        (lane, Some(Gateway { public_key: ways.public_key, endpoint: way }));
                    apply(steering).await?;
                    if is_crossing {
                        // The node that it has left would call the old port, and take the pod back.
                        sandbox
                            .greet(lane, &Gateway { public_key: ways.public_key, endpoint: way }, true)
                            .await?;
                    }
                    tracing::info!(pod = %steering.address, ?from, to = %way, "moved new connections");
                    self.failovers += u64::from(is_urgent);
                    self.stuck_since = None;
                }
                self.census = Census::start();
                if steering.lane != lane {
                    self.shunned.insert(way, Instant::now() + SHUN);
                }
            }
        }
        self.revive(sandbox, steering, ways).await?;
        self.renew_stalled_peers(sandbox, steering, ways).await
    }

    async fn is_working(&mut self, sandbox: &Sandbox, lane: Lane) -> anyhow::Result<bool> {
        let has_shaken_hands = sandbox.await_handshake(lane, HANDSHAKE_PATIENCE).await?;
        Ok(match &mut self.stalls {
            Some(stalls) if has_shaken_hands => stalls.carries_data(lane, HANDSHAKE_PATIENCE).await,
            _ => has_shaken_hands,
        })
    }

    fn look_for_stalls(&mut self, steering: &Steering, ways: &Ways, now: Instant) {
        let Some(stalls) = &mut self.stalls else { return };
        // The answer also keeps a pod that only sends from looking stuck.
        if self.traffic.as_ref().is_some_and(Traffic::is_in_doubt) {
            stalls.suspect(steering.lane, now);
        }
        let lanes = steering.wanted_lanes().into_iter().filter_map(|(lane, gateway)| Some((lane, gateway?)));
        stalls.look(lanes.filter(|(_, gateway)| !ways.health(gateway.endpoint).is_silent()).collect(), now);
    }

    /// It keeps the lane's port, and so its connections. If that does not help, new ones avoid the node.
    async fn renew_stalled_peers(
        &mut self,
        sandbox: &Sandbox,
        steering: &Steering,
        ways: &Ways,
    ) -> anyhow::Result<()> {
        let now = Instant::now();
        self.look_for_stalls(steering, ways, now);
        let Some(stalls) = &mut self.stalls else { return Ok(()) };
        let before = std::mem::replace(&mut self.stalled, stalls.stalled());
        for (_, way) in before.difference(&self.stalled).filter(|(_, way)| current(steering) == Some(*way)) {
            self.shunned.remove(way);
        }
        for Renewal { lane, gateway, is_repeated } in stalls.take_renewals(now) {
            // One that lacks even a handshake is being seen to.
            if lane == steering.lane && self.stuck_since.is_some() {
                continue;
            }
            if !is_repeated {
                tracing::info!(pod = %steering.address, way = %gateway.endpoint, "making a stalled peer anew");
            } else if gateway.endpoint != ways.balancer {
                self.shunned.insert(gateway.endpoint, now + SHUN);
            }
            sandbox.greet(lane, &gateway, false).await?;
        }
        Ok(())
    }

    /// The direct way to the node that the load balancer leads to. Taking it breaks no connection.
    async fn short_cut(
        &self,
        sandbox: &Sandbox,
        steering: &Steering,
        ways: &Ways,
    ) -> anyhow::Result<Option<Gateway>> {
        if !may_cut_short(steering, ways) {
            return Ok(None);
        }
        let (link, nodes) =
            (steering.lane.link(), Vec::from_iter(ways.nodes.iter().map(|node| *node.endpoint.ip())));
        let node =
            sandbox.pod.netns.run(move || Ok(locate::node_behind(&link, &nodes).ok().flatten())).await?;
        let way = node.map(|node| SocketAddrV4::new(node, ways.balancer.port()));
        let way = way.filter(|way| ways.health(*way) >= Health::Steady && !self.shunned.contains_key(way));
        Ok(way.map(|endpoint| Gateway { public_key: ways.public_key, endpoint }))
    }

    /// Gives a handshake to each lane that may need one, and resets what can no longer be saved.
    async fn revive(&mut self, sandbox: &Sandbox, steering: &Steering, ways: &Ways) -> anyhow::Result<()> {
        let gateway = |endpoint| Gateway { public_key: ways.public_key, endpoint };
        for (lane, way) in steering.lanes() {
            if self.has_returned(way, ways) {
                sandbox.greet(lane, &gateway(way), false).await?;
            }
        }
        self.returns = steering.lanes().map(|(_, way)| (way, returns(way, ways))).collect();
        let Some(way) = current(steering) else { return Ok(()) };
        if ways.is_over(way) && !self.has_given_up {
            sandbox.reset_connections(steering.lane).await?;
        }
        self.has_given_up = ways.is_over(way);
        self.was_silent = ways.health(way).is_silent();
        if self.was_silent || self.traffic.is_none() {
            self.stuck_since = None;
            return Ok(());
        }
        // A first handshake is lost if it reaches a node before a new key does.
        if self.stuck_since.is_none() && !sandbox.is_connected(steering.lane).await? {
            self.stuck_since = Some(Instant::now());
        }
        match self.stuck_since {
            Some(since) => {
                self.unstick(sandbox, steering.lane, &gateway(way), way == ways.balancer, since).await
            }
            None => Ok(()),
        }
    }

    async fn unstick(
        &mut self,
        sandbox: &Sandbox,
        lane: Lane,
        gateway: &Gateway,
        is_balancer: bool,
        since: Instant,
    ) -> anyhow::Result<()> {
        let is_hopeless = since.elapsed() > if is_balancer { REBIND_AFTER } else { HANDSHAKE_PATIENCE };
        let rebind = is_balancer && is_hopeless;
        if rebind && !self.shunned.contains_key(&gateway.endpoint) {
            sandbox.reset_connections(lane).await?;
        }
        sandbox.greet(lane, gateway, rebind).await?;
        if sandbox.await_handshake(lane, BUSY_TICK / 2).await? {
            self.stuck_since = None;
            self.shunned.remove(&gateway.endpoint);
        } else if is_hopeless {
            self.shunned.insert(gateway.endpoint, Instant::now() + SHUN);
        }
        // A gateway that is away for long must not keep the agent busy with all its pods.
        self.next_greeting = Instant::now() + LONGEST_GREETING_INTERVAL.min(since.elapsed() / 10);
        Ok(())
    }

    /// Drops the old lanes that have emptied. If it looked, it says whether the pod has no connection
    /// through its gateway.
    async fn take_census(
        &mut self,
        sandbox: &Sandbox,
        steering: &mut Steering,
        ways: &Ways,
    ) -> anyhow::Result<Option<bool>> {
        if !self.is_census_due(steering, ways, Instant::now()) {
            return Ok(None);
        }
        let busy = self.census.busy_lanes(sandbox).await?;
        steering.old_lanes.retain(|lane, _| busy.contains(lane));
        Ok(Some(steering.lanes().all(|(lane, _)| !busy.contains(&lane))))
    }

    fn is_census_due(&mut self, steering: &Steering, ways: &Ways, now: Instant) -> bool {
        // A failover must not wait for it.
        now >= self.census.next
            && self.choose(steering, ways, false).is_none()
            && (!steering.old_lanes.is_empty()
                || may_cut_short(steering, ways)
                || self.choose(steering, ways, true).is_some())
    }

    fn choose(&mut self, steering: &Steering, ways: &Ways, idle: bool) -> Option<SocketAddrV4> {
        self.shunned.retain(|_, until| *until > Instant::now());
        let shunned = &self.shunned.keys().copied().collect();
        ways.choose(&Position { pod: self.pod, current: current(steering), shunned, idle })
    }

    fn has_returned(&self, way: SocketAddrV4, ways: &Ways) -> bool {
        self.returns.get(&way).is_some_and(|seen| *seen != returns(way, ways))
    }
}

fn current(steering: &Steering) -> Option<SocketAddrV4> {
    steering.gateway.map(|gateway| gateway.endpoint)
}

fn may_cut_short(steering: &Steering, ways: &Ways) -> bool {
    ways.direct
        && current(steering) == Some(ways.balancer)
        && ways.nodes.iter().any(|node| ways.health(node.endpoint) >= Health::Steady)
}

fn returns(way: SocketAddrV4, ways: &Ways) -> u32 {
    ways.reports.get(&way).map_or(0, |report| report.returns)
}

/// Only a move from node to node takes another lane.
fn missing_spare(steering: &Steering, ways: &Ways) -> Option<Lane> {
    let may_move = ways.nodes.len() > 1 && current(steering).is_some_and(|way| way != ways.balancer);
    (may_move && steering.spare_lane.is_none()).then(|| steering.free_lane()).flatten()
}

/// The lane that already leads there, or the spare, or a free one, or failing that one with old connections.
fn lane_for(steering: &Steering, way: SocketAddrV4) -> Lane {
    let rank = |lane: &Lane| match steering.old_lanes.get(lane) {
        Some(old) if *old == way => 0,
        None if steering.spare_lane == Some(*lane) => 1,
        None if !steering.other_lanes.contains_key(lane) => 2,
        _ => 3,
    };
    Lane::ALL.into_iter().filter(|lane| *lane != steering.lane).min_by_key(rank).unwrap_or_default()
}
