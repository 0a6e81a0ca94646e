//! Moves one pod between its gateway's endpoints, for as long as it lives.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddrV4;
use std::time::{Duration, Instant};

use super::choice::{GatewayEndpoints, Position};
use super::stalls::{Pinger, Renewal, Stalls};
use super::traffic::Traffic;
use super::{NetworkSpec, Peer, PodNetns, TunnelId, locate};
use crate::PublicKey;
use crate::probe::Health;

const HANDSHAKE_PATIENCE: Duration = Duration::from_millis(1500);
const FIRST_HANDSHAKE_PATIENCE: Duration = Duration::from_secs(2);
const EJECTION: Duration = Duration::from_secs(20);
/// Behind the load balancer a new port means another node, so a blip must not bring one on.
const REBIND_AFTER: Duration = Duration::from_secs(10);
/// Counting connections walks the node's whole table, so tunnels that last are counted less often.
const SCAN_INTERVALS: (Duration, Duration) = (Duration::from_secs(3), Duration::from_secs(60));
const LONGEST_HANDSHAKE_INTERVAL: Duration = Duration::from_secs(5);
/// Keeps the making of a standby tunnel out of the way of pods that are starting or failing over.
const STANDBY_DELAY: Duration = Duration::from_secs(3);
const BUSY_TICK: Duration = Duration::from_secs(1);
const CALM_TICK: Duration = Duration::from_secs(15);

/// Stores a spec. It is called before the kernel is changed, so that a restart finds every tunnel.
pub type Save<'a> = &'a (dyn Fn(&NetworkSpec) + Sync);

/// Brings a new pod up on the best endpoint that answers it. The caller sets the deadline.
pub async fn connect_new_pod(
    sandbox: &PodNetns,
    spec: &mut NetworkSpec,
    endpoints: impl Fn() -> Option<GatewayEndpoints>,
    save: Save<'_>,
) -> anyhow::Result<()> {
    let (pod, mut ejected) = (spec.key.public_key(), BTreeSet::new());
    loop {
        let choose = |endpoints: GatewayEndpoints| {
            let endpoint =
                endpoints.choose(&Position { pod, current: None, ejected: &ejected, idle: true })?;
            Some(Peer { public_key: endpoints.public_key, endpoint })
        };
        let Some(gateway) = endpoints().and_then(choose) else {
            ejected.clear();
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        spec.gateway = Some(gateway);
        save(spec);
        sandbox.converge(spec).await?;
        match tokio::time::timeout(FIRST_HANDSHAKE_PATIENCE, sandbox.shake_hands(&gateway)).await {
            Ok(shaken) => return shaken,
            Err(_) => ejected.insert(gateway.endpoint),
        };
    }
}

pub struct Failover {
    pod: PublicKey,
    /// `None` leaves a stuck pod to WireGuard's own timers.
    traffic: Option<Traffic>,
    /// `None` along with `traffic`.
    stalls: Option<Stalls>,
    /// The tunnels that were stalled at the last turn.
    stalled: BTreeSet<(TunnelId, SocketAddrV4)>,
    /// Since when the current tunnel has needed a handshake.
    stuck_since: Option<Instant>,
    next_handshake: Instant,
    next_standby: Instant,
    ejected: BTreeMap<SocketAddrV4, Instant>,
    /// The returns of each node that this pod's tunnels have caught up with.
    returns: BTreeMap<SocketAddrV4, u32>,
    /// The current tunnel's connections have been reset, with nowhere else to go.
    has_given_up: bool,
    /// Whether the current tunnel's node was silent at the last turn.
    was_silent: bool,
    failovers: u64,
    scan: ConntrackScan,
    /// For the tunnels to other gateways.
    collect: ConntrackScan,
}

/// When connections are next counted.
struct ConntrackScan {
    since: Instant,
    next: Instant,
}

impl ConntrackScan {
    fn start() -> Self {
        let since = Instant::now();
        Self { since, next: since + SCAN_INTERVALS.0 }
    }

    async fn busy_tunnels(&mut self, sandbox: &PodNetns) -> anyhow::Result<BTreeSet<TunnelId>> {
        self.next = Instant::now() + (self.since.elapsed() / 4).clamp(SCAN_INTERVALS.0, SCAN_INTERVALS.1);
        sandbox.busy_tunnels().await
    }
}

impl Failover {
    pub async fn new(sandbox: &PodNetns, spec: &NetworkSpec, watch_traffic: bool) -> anyhow::Result<Self> {
        let (mut traffic, mut stalls) = (None, None);
        if watch_traffic {
            let (counters, pod) = (sandbox.link_counters().await?, spec.address);
            let pinger = sandbox.pod.netns.run(move || Pinger::open(pod)).await?;
            stalls = Some(Stalls::new(pinger, counters.try_clone()?));
            traffic = Some(Traffic::new(counters));
        }
        let now = Instant::now();
        Ok(Self {
            pod: spec.key.public_key(),
            traffic,
            stalls,
            stalled: BTreeSet::new(),
            stuck_since: None,
            next_handshake: now,
            next_standby: now + STANDBY_DELAY,
            ejected: BTreeMap::new(),
            returns: BTreeMap::new(),
            has_given_up: false,
            was_silent: false,
            scan: ConntrackScan::start(),
            collect: ConntrackScan::start(),
            failovers: 0,
        })
    }

    /// The moves away from an endpoint that had failed, since this was last asked.
    pub fn take_failovers(&mut self) -> u64 {
        std::mem::take(&mut self.failovers)
    }

    /// Whether the tunnel's pings were going unanswered at the last turn.
    pub fn is_stalled(&self, tunnel: TunnelId) -> bool {
        self.stalled.iter().any(|(stalled, _)| *stalled == tunnel)
    }

    /// How soon to ask [`Self::has_work`] again, if the endpoints do not change.
    pub fn tick(&self, spec: &NetworkSpec, endpoints: &GatewayEndpoints) -> Duration {
        let is_vouched_for = current(spec)
            .is_some_and(|endpoint| endpoint != endpoints.balancer && endpoints.health(endpoint).answers());
        let is_calm = (is_vouched_for || self.traffic.is_none())
            && spec.draining_tunnels.is_empty()
            && missing_standby(spec, endpoints).is_none()
            && self.stuck_since.is_none()
            && !self.traffic.as_ref().is_some_and(Traffic::is_in_doubt);
        let next_ping = self.stalls.as_ref().and_then(Stalls::next_look);
        let until_ping = next_ping.map_or(CALM_TICK, |due| due.saturating_duration_since(Instant::now()));
        if is_calm { until_ping.clamp(BUSY_TICK, CALM_TICK) } else { BUSY_TICK }
    }

    /// When to call [`Self::collect`], if at all.
    pub fn next_collection(&self, spec: &NetworkSpec) -> Option<Instant> {
        (!spec.other_gateway_tunnels.is_empty()).then_some(self.collect.next)
    }

    /// Drops the tunnels to other gateways that have emptied.
    pub async fn collect(&mut self, sandbox: &PodNetns, spec: &mut NetworkSpec) -> anyhow::Result<()> {
        if self.next_collection(spec).is_some_and(|due| due <= Instant::now()) {
            let busy = self.collect.busy_tunnels(sandbox).await?;
            spec.other_gateway_tunnels.retain(|tunnel, _| busy.contains(tunnel));
        }
        Ok(())
    }

    /// Whether [`Self::steer`] has something to do. It is far cheaper than that.
    pub fn has_work(&mut self, spec: &NetworkSpec, endpoints: &GatewayEndpoints) -> bool {
        let now = Instant::now();
        let Some(endpoint) = current(spec) else {
            return self.choose(spec, endpoints, false).is_some();
        };
        // Where the probes already know, a handshake would tell nothing new.
        if self.traffic.as_mut().is_some_and(|traffic| traffic.is_stuck(spec.tunnel.link(), now))
            && !endpoints.health(endpoint).is_silent()
        {
            self.stuck_since.get_or_insert(now);
        }
        self.look_for_stalls(spec, endpoints, now);
        (self.stuck_since.is_some() && now >= self.next_handshake)
            || self
                .stalls
                .as_ref()
                .is_some_and(|stalls| stalls.is_renewal_due(now) || stalls.stalled() != self.stalled)
            || self.choose(spec, endpoints, false).is_some()
            || (endpoints.is_over(endpoint), endpoints.health(endpoint).is_silent())
                != (self.has_given_up, self.was_silent)
            || spec.draining_tunnels.values().any(|old| endpoints.is_over(*old))
            || spec.tunnels().any(|(_, endpoint)| self.has_returned(endpoint, endpoints))
            || self.is_scan_due(spec, endpoints, now)
            || (now >= self.next_standby && missing_standby(spec, endpoints).is_some())
    }

    /// Moves new connections to the best endpoint, and repairs whatever else is wrong in the pod.
    pub async fn steer(
        &mut self,
        sandbox: &PodNetns,
        spec: &mut NetworkSpec,
        endpoints: &GatewayEndpoints,
        save: Save<'_>,
    ) -> anyhow::Result<()> {
        let apply = async |spec: &NetworkSpec| {
            save(spec);
            sandbox.converge(spec).await.map(drop)
        };
        if let Some(gateway) = &mut spec.gateway {
            gateway.public_key = endpoints.public_key;
        }
        spec.draining_tunnels.retain(|_, endpoint| !endpoints.is_over(*endpoint));
        let idle = self.scan_connections(sandbox, spec, endpoints).await?;

        if idle.is_some()
            && let Some(gateway) = self.short_cut(sandbox, spec, endpoints).await?
        {
            spec.gateway = Some(gateway);
            apply(spec).await?;
            sandbox.force_handshake(spec.tunnel, &gateway, true).await?;
        }

        match self.choose(spec, endpoints, idle == Some(true)) {
            None => {
                // First, so that a tunnel that has just been dropped is closed, and comes back with a new port.
                apply(spec).await?;
                if let Some(tunnel) =
                    missing_standby(spec, endpoints).filter(|_| Instant::now() >= self.next_standby)
                {
                    spec.standby_tunnel = Some(tunnel);
                    apply(spec).await?;
                }
            }
            Some(endpoint) => {
                let from = current(spec);
                // Another port is another link on the gateway, with sessions of its own.
                let changes_path = from.is_none_or(|from| {
                    from.port() == endpoint.port() && [from, endpoint].contains(&endpoints.balancer)
                });
                let is_urgent =
                    from.is_some_and(|from| endpoints.health(from).is_silent() || endpoints.is_over(from));
                let tunnel = if changes_path { spec.tunnel } else { tunnel_for(spec, endpoint) };
                spec.standby_tunnel.take_if(|standby| *standby == tunnel);
                self.next_standby = Instant::now() + STANDBY_DELAY;
                if spec.other_gateway_tunnels.remove(&tunnel).is_some() {
                    sandbox.reset_connections(tunnel).await?;
                }
                if changes_path {
                    spec.draining_tunnels.clear();
                    sandbox.reset_connections(tunnel).await?;
                } else if !is_urgent {
                    // The old endpoint still works, so nothing is sent by the new one until that does too.
                    spec.draining_tunnels.insert(tunnel, endpoint);
                    apply(spec).await?;
                }
                if changes_path || is_urgent || self.is_working(sandbox, tunnel).await? {
                    spec.draining_tunnels.extend(
                        from.filter(|from| !endpoints.is_over(*from)).map(|from| (spec.tunnel, from)),
                    );
                    spec.draining_tunnels.remove(&tunnel);
                    (spec.tunnel, spec.gateway) =
                        (tunnel, Some(Peer { public_key: endpoints.public_key, endpoint }));
                    apply(spec).await?;
                    if changes_path {
                        // The node that it has left would call the old port, and take the pod back.
                        sandbox
                            .force_handshake(
                                tunnel,
                                &Peer { public_key: endpoints.public_key, endpoint },
                                true,
                            )
                            .await?;
                    }
                    tracing::info!(pod = %spec.address, ?from, to = %endpoint, "moved new connections");
                    self.failovers += u64::from(is_urgent);
                    self.stuck_since = None;
                }
                self.scan = ConntrackScan::start();
                if spec.tunnel != tunnel {
                    self.ejected.insert(endpoint, Instant::now() + EJECTION);
                }
            }
        }
        self.reconnect(sandbox, spec, endpoints).await?;
        self.renew_stalled_peers(sandbox, spec, endpoints).await
    }

    async fn is_working(&mut self, sandbox: &PodNetns, tunnel: TunnelId) -> anyhow::Result<bool> {
        let has_shaken_hands = sandbox.await_handshake(tunnel, HANDSHAKE_PATIENCE).await?;
        Ok(match &mut self.stalls {
            Some(stalls) if has_shaken_hands => stalls.carries_data(tunnel, HANDSHAKE_PATIENCE).await,
            _ => has_shaken_hands,
        })
    }

    fn look_for_stalls(&mut self, spec: &NetworkSpec, endpoints: &GatewayEndpoints, now: Instant) {
        let Some(stalls) = &mut self.stalls else { return };
        // The answer also keeps a pod that only sends from looking stuck.
        if self.traffic.as_ref().is_some_and(Traffic::is_in_doubt) {
            stalls.suspect(spec.tunnel, now);
        }
        let tunnels =
            spec.wanted_tunnels().into_iter().filter_map(|(tunnel, gateway)| Some((tunnel, gateway?)));
        stalls.look(
            tunnels.filter(|(_, gateway)| !endpoints.health(gateway.endpoint).is_silent()).collect(),
            now,
        );
    }

    /// It keeps the tunnel's port, and so its connections. If that does not help, new ones avoid the node.
    async fn renew_stalled_peers(
        &mut self,
        sandbox: &PodNetns,
        spec: &NetworkSpec,
        endpoints: &GatewayEndpoints,
    ) -> anyhow::Result<()> {
        let now = Instant::now();
        self.look_for_stalls(spec, endpoints, now);
        let Some(stalls) = &mut self.stalls else { return Ok(()) };
        let before = std::mem::replace(&mut self.stalled, stalls.stalled());
        for (_, endpoint) in
            before.difference(&self.stalled).filter(|(_, endpoint)| current(spec) == Some(*endpoint))
        {
            self.ejected.remove(endpoint);
        }
        for Renewal { tunnel, gateway, is_repeated } in stalls.take_renewals(now) {
            // One that lacks even a handshake is being seen to.
            if tunnel == spec.tunnel && self.stuck_since.is_some() {
                continue;
            }
            if !is_repeated {
                tracing::info!(pod = %spec.address, endpoint = %gateway.endpoint, "making a stalled peer anew");
            } else if gateway.endpoint != endpoints.balancer {
                self.ejected.insert(gateway.endpoint, now + EJECTION);
            }
            sandbox.force_handshake(tunnel, &gateway, false).await?;
        }
        Ok(())
    }

    /// The endpoint of the node that the load balancer leads to. Taking it breaks no connection.
    async fn short_cut(
        &self,
        sandbox: &PodNetns,
        spec: &NetworkSpec,
        endpoints: &GatewayEndpoints,
    ) -> anyhow::Result<Option<Peer>> {
        if !may_cut_short(spec, endpoints) {
            return Ok(None);
        }
        let (link, nodes) =
            (spec.tunnel.link(), Vec::from_iter(endpoints.nodes.iter().map(|node| *node.endpoint.ip())));
        let node =
            sandbox.pod.netns.run(move || Ok(locate::node_behind(&link, &nodes).ok().flatten())).await?;
        let endpoint = node.map(|node| SocketAddrV4::new(node, endpoints.balancer.port()));
        let endpoint = endpoint.filter(|endpoint| {
            endpoints.health(*endpoint) >= Health::Steady && !self.ejected.contains_key(endpoint)
        });
        Ok(endpoint.map(|endpoint| Peer { public_key: endpoints.public_key, endpoint }))
    }

    /// Gives a handshake to each tunnel that may need one, and resets what can no longer be saved.
    async fn reconnect(
        &mut self,
        sandbox: &PodNetns,
        spec: &NetworkSpec,
        endpoints: &GatewayEndpoints,
    ) -> anyhow::Result<()> {
        let gateway = |endpoint| Peer { public_key: endpoints.public_key, endpoint };
        for (tunnel, endpoint) in spec.tunnels() {
            if self.has_returned(endpoint, endpoints) {
                sandbox.force_handshake(tunnel, &gateway(endpoint), false).await?;
            }
        }
        self.returns = spec.tunnels().map(|(_, endpoint)| (endpoint, returns(endpoint, endpoints))).collect();
        let Some(endpoint) = current(spec) else { return Ok(()) };
        if endpoints.is_over(endpoint) && !self.has_given_up {
            sandbox.reset_connections(spec.tunnel).await?;
        }
        self.has_given_up = endpoints.is_over(endpoint);
        self.was_silent = endpoints.health(endpoint).is_silent();
        if self.was_silent || self.traffic.is_none() {
            self.stuck_since = None;
            return Ok(());
        }
        // A first handshake is lost if it reaches a node before a new key does.
        if self.stuck_since.is_none() && !sandbox.is_connected(spec.tunnel).await? {
            self.stuck_since = Some(Instant::now());
        }
        match self.stuck_since {
            Some(since) => {
                self.unstick(sandbox, spec.tunnel, &gateway(endpoint), endpoint == endpoints.balancer, since)
                    .await
            }
            None => Ok(()),
        }
    }

    async fn unstick(
        &mut self,
        sandbox: &PodNetns,
        tunnel: TunnelId,
        gateway: &Peer,
        is_balancer: bool,
        since: Instant,
    ) -> anyhow::Result<()> {
        let is_hopeless = since.elapsed() > if is_balancer { REBIND_AFTER } else { HANDSHAKE_PATIENCE };
        let rebind = is_balancer && is_hopeless;
        if rebind && !self.ejected.contains_key(&gateway.endpoint) {
            sandbox.reset_connections(tunnel).await?;
        }
        sandbox.force_handshake(tunnel, gateway, rebind).await?;
        if sandbox.await_handshake(tunnel, BUSY_TICK / 2).await? {
            self.stuck_since = None;
            self.ejected.remove(&gateway.endpoint);
        } else if is_hopeless {
            self.ejected.insert(gateway.endpoint, Instant::now() + EJECTION);
        }
        // A gateway that is away for long must not keep the agent busy with all its pods.
        self.next_handshake = Instant::now() + LONGEST_HANDSHAKE_INTERVAL.min(since.elapsed() / 10);
        Ok(())
    }

    /// Drops the draining tunnels that have emptied. If it looked, it says whether the pod has no connection
    /// through its gateway.
    async fn scan_connections(
        &mut self,
        sandbox: &PodNetns,
        spec: &mut NetworkSpec,
        endpoints: &GatewayEndpoints,
    ) -> anyhow::Result<Option<bool>> {
        if !self.is_scan_due(spec, endpoints, Instant::now()) {
            return Ok(None);
        }
        let busy = self.scan.busy_tunnels(sandbox).await?;
        spec.draining_tunnels.retain(|tunnel, _| busy.contains(tunnel));
        Ok(Some(spec.tunnels().all(|(tunnel, _)| !busy.contains(&tunnel))))
    }

    fn is_scan_due(&mut self, spec: &NetworkSpec, endpoints: &GatewayEndpoints, now: Instant) -> bool {
        // A failover must not wait for it.
        now >= self.scan.next
            && self.choose(spec, endpoints, false).is_none()
            && (!spec.draining_tunnels.is_empty()
                || may_cut_short(spec, endpoints)
                || self.choose(spec, endpoints, true).is_some())
    }

    fn choose(
        &mut self,
        spec: &NetworkSpec,
        endpoints: &GatewayEndpoints,
        idle: bool,
    ) -> Option<SocketAddrV4> {
        self.ejected.retain(|_, until| *until > Instant::now());
        let ejected = &self.ejected.keys().copied().collect();
        endpoints.choose(&Position { pod: self.pod, current: current(spec), ejected, idle })
    }

    fn has_returned(&self, endpoint: SocketAddrV4, endpoints: &GatewayEndpoints) -> bool {
        self.returns.get(&endpoint).is_some_and(|seen| *seen != returns(endpoint, endpoints))
    }
}

fn current(spec: &NetworkSpec) -> Option<SocketAddrV4> {
    spec.gateway.map(|gateway| gateway.endpoint)
}

fn may_cut_short(spec: &NetworkSpec, endpoints: &GatewayEndpoints) -> bool {
    endpoints.direct
        && current(spec) == Some(endpoints.balancer)
        && endpoints.nodes.iter().any(|node| endpoints.health(node.endpoint) >= Health::Steady)
}

fn returns(endpoint: SocketAddrV4, endpoints: &GatewayEndpoints) -> u32 {
    endpoints.reports.get(&endpoint).map_or(0, |report| report.returns)
}

/// Only a move from node to node takes another tunnel.
fn missing_standby(spec: &NetworkSpec, endpoints: &GatewayEndpoints) -> Option<TunnelId> {
    let may_move =
        endpoints.nodes.len() > 1 && current(spec).is_some_and(|endpoint| endpoint != endpoints.balancer);
    (may_move && spec.standby_tunnel.is_none()).then(|| spec.free_tunnel()).flatten()
}

/// The tunnel that already leads there, or the standby, or a free one, or failing that one with old connections.
fn tunnel_for(spec: &NetworkSpec, endpoint: SocketAddrV4) -> TunnelId {
    let rank = |tunnel: &TunnelId| match spec.draining_tunnels.get(tunnel) {
        Some(old) if *old == endpoint => 0,
        None if spec.standby_tunnel == Some(*tunnel) => 1,
        None if !spec.other_gateway_tunnels.contains_key(tunnel) => 2,
        _ => 3,
    };
    TunnelId::ALL.into_iter().filter(|tunnel| *tunnel != spec.tunnel).min_by_key(rank).unwrap_or_default()
}
