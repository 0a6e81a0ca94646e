//! Asks gateway nodes, several times a second, whether their tunnels work.
//!
//! A probe is a ping inside a WireGuard session that this process holds itself, with no link. The
//! gateway's kernel answers it, so it needs no agent there, and fails if the tunnel has been lost.
//! One session serves all the pods of a worker.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use egress_model::liveness::{Health, Liveness};
use egress_model::pod::Reports;
use egress_model::wireguard::{Endpoint, PrivateKey, PublicKey};
use gotatun::noise::index_table::IndexTable;
use gotatun::noise::rate_limiter::RateLimiter;
use gotatun::noise::{Tunn, TunnResult};
use gotatun::packet::{Packet, WgKind};
use gotatun::x25519;
use ipnet::Ipv4Net;
use tokio::net::UdpSocket;
use tokio::sync::watch;

use crate::{Netns, packets};

/// Probes use these reserved addresses, which exist only inside tunnels.
pub const RANGE: Ipv4Net = Ipv4Net::new_assert(Ipv4Addr::new(240, 0, 0, 0), 4);
/// Each gateway link has this address, and answers probes at it.
pub(crate) const ANSWERER: Ipv4Addr = Ipv4Addr::new(255, 255, 255, 1);
const WORKER_BITS: u32 = 18;
const PORTS: u32 = 1000;
const HANDSHAKES_PER_SECOND: u64 = 10;
/// So that a flood cannot keep the probes from being sent.
const MOST_ANSWERS_AT_ONCE: usize = 1024;

/// Where one worker's probes of one gateway come from. Two workers share it only if their addresses
/// are a multiple of a /14 apart.
pub fn address(worker: Ipv4Addr, port: u16) -> Ipv4Addr {
    let host = worker.to_bits() & ((1 << WORKER_BITS) - 1);
    Ipv4Addr::from_bits(RANGE.addr().to_bits() | (u32::from(port) % PORTS) << WORKER_BITS | host)
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Target {
    pub gateway: PublicKey,
    /// The load balancer is probed only while no node answers: it leads to one of them, and two
    /// sessions with one key end each other.
    pub is_balancer: bool,
}

pub type Targets = BTreeMap<Endpoint, Target>;

/// Probes until the sender of `targets` is dropped, on a thread that no other work can hold up.
pub async fn start(
    host: &Netns,
    (key, worker): (PrivateKey, Ipv4Addr),
    targets: watch::Receiver<Targets>,
) -> anyhow::Result<watch::Receiver<Reports>> {
    let socket = host.run(|| Ok(std::net::UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0))?)).await?;
    socket.set_nonblocking(true)?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let socket = {
        let _inside = runtime.enter();
        UdpSocket::from_std(socket)?
    };
    let (reports, receiver) = watch::channel(Reports::new());
    let prober = Prober { socket, key, worker, sessions: BTreeMap::new(), reports };
    std::thread::Builder::new()
        .name("probe".to_owned())
        .spawn(move || runtime.block_on(prober.run(targets)))?;
    Ok(receiver)
}

struct Prober {
    socket: UdpSocket,
    key: PrivateKey,
    worker: Ipv4Addr,
    sessions: BTreeMap<Endpoint, Session>,
    reports: watch::Sender<Reports>,
}

struct Session {
    target: Target,
    tunnel: Tunn,
    liveness: Liveness,
}

impl Prober {
    async fn run(mut self, mut targets: watch::Receiver<Targets>) {
        loop {
            self.follow(&targets.borrow_and_update());
            let now = Instant::now();
            let due = self.sessions.values().map(|session| session.liveness.next_probe(now)).min();
            tokio::select! {
                _ = self.socket.readable() => {}
                changed = targets.changed() => if changed.is_err() { return },
                () = tokio::time::sleep_until(due.unwrap_or(now).into()), if due.is_some() => {}
            }
            self.receive_all();
            self.send_due();
            self.publish();
        }
    }

    fn follow(&mut self, targets: &Targets) {
        let now = Instant::now();
        let is_hopeless = |node: &Session| {
            let health = node.liveness.report(now).health;
            health == Health::GivenUp || (health == Health::Silent && !node.liveness.has_ever_answered())
        };
        let is_wanted = |target: &Target| {
            !target.is_balancer
                || self.siblings(target.gateway).filter(|other| !other.target.is_balancer).all(is_hopeless)
        };
        // Nodes first, so that a new gateway's balancer finds them.
        let has_nodes = |target: &Target| self.siblings(target.gateway).next().is_some();
        let wanted: Targets = targets
            .iter()
            .filter(|(_, target)| is_wanted(target) && (!target.is_balancer || has_nodes(target)))
            .map(|(endpoint, target)| (*endpoint, *target))
            .collect();
        self.sessions.retain(|endpoint, _| wanted.contains_key(endpoint));
        for (endpoint, target) in wanted {
            if self.sessions.get(&endpoint).is_none_or(|session| session.target != target) {
                // A new key does not make it another node.
                let liveness = self.sessions.remove(&endpoint).map(|old| old.liveness).unwrap_or_default();
                self.sessions.insert(endpoint, Session { target, tunnel: self.tunnel(target), liveness });
            }
        }
    }

    fn siblings(&self, gateway: PublicKey) -> impl Iterator<Item = &Session> {
        self.sessions.values().filter(move |session| session.target.gateway == gateway)
    }

    fn tunnel(&self, target: Target) -> Tunn {
        let secret = x25519::StaticSecret::from(self.key.to_bytes());
        let limiter = RateLimiter::new(&x25519::PublicKey::from(&secret), HANDSHAKES_PER_SECOND);
        Tunn::new(secret, target.gateway.0.into(), None, None, IndexTable::from_os_rng(), Arc::new(limiter))
    }

    fn send_due(&mut self) {
        // Probes that are almost due share this wake-up.
        let now = Instant::now();
        let soon = now + Duration::from_millis(5);
        for (endpoint, session) in &mut self.sessions {
            if session.liveness.next_probe(now) <= soon {
                let renewal = session.tunnel.update_timers().ok().flatten();
                let ping = session.ping(address(self.worker, endpoint.port()));
                let is_lost = ping.is_none() || !session.liveness.report(now).health.answers();
                let shakes_hands = is_lost && session.liveness.take_handshake(now);
                let handshake =
                    shakes_hands.then(|| session.tunnel.format_handshake_initiation(true)).flatten();
                send(&self.socket, *endpoint, ping.into_iter().chain(handshake.map(Into::into).or(renewal)));
                session.liveness.sent(now);
            }
        }
    }

    /// An answer that is left waiting counts as a miss, and the next handshake makes it worthless.
    fn receive_all(&mut self) {
        let mut buffer = [0; 256];
        for _ in 0..MOST_ANSWERS_AT_ONCE {
            let Ok((length, from)) = self.socket.try_recv_from(&mut buffer) else { break };
            self.receive(Endpoint(from), &buffer[..length]);
        }
    }

    fn receive(&mut self, from: Endpoint, datagram: &[u8]) {
        let (Some(session), Ok(message)) =
            (self.sessions.get_mut(&from), Packet::<[u8]>::copy_from(datagram).try_into_wg())
        else {
            return;
        };
        // Only we start handshakes. A stranger's would cost time that the probes need.
        if matches!(message, WgKind::HandshakeInit(_)) {
            return;
        }
        match session.tunnel.handle_incoming_packet(message) {
            TunnResult::WriteToNetwork(confirmation) => {
                let ping = session.ping(address(self.worker, from.port()));
                send(&self.socket, from, [confirmation].into_iter().chain(ping));
            }
            TunnResult::WriteToTunnel(packet) if packets::is_echo_reply(&packet) => {
                session.liveness.answered(Instant::now());
            }
            _ => {}
        }
    }

    /// Silence means nothing until some node of the gateway has answered: it may not know our key.
    fn publish(&self) {
        let now = Instant::now();
        let is_trusted = |session: &Session| {
            self.siblings(session.target.gateway).any(|other| other.liveness.has_ever_answered())
        };
        let trusted = self
            .sessions
            .iter()
            .filter(|(_, session)| session.liveness.has_ever_answered() || is_trusted(session));
        let new: Reports =
            trusted.map(|(endpoint, session)| (*endpoint, session.liveness.report(now))).collect();
        if *self.reports.borrow() != new {
            self.reports.send_replace(new);
        }
    }
}

impl Session {
    fn ping(&mut self, from: Ipv4Addr) -> Option<WgKind> {
        let request = Packet::<[u8]>::copy_from(&packets::echo_request(from, ANSWERER));
        self.tunnel.encapsulate_with_session(request).ok().map(Into::into)
    }
}

/// A probe that cannot be sent is a probe that is lost.
fn send(socket: &UdpSocket, to: Endpoint, messages: impl Iterator<Item = WgKind>) {
    for message in messages {
        let _ = socket.try_send_to(&Packet::from(message), to.0);
    }
}
