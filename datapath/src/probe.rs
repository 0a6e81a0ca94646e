//! Asks gateway nodes whether their tunnels work, when the [`Schedule`] says.
//!
//! A probe is a ping inside a WireGuard session that this process holds itself, with no link. The
//! gateway's kernel answers it, so it needs no agent there, and fails if the tunnel has been lost.
//! One session serves all the pods of a worker.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use egress_model::liveness::Schedule;
pub use egress_model::liveness::{Target, Targets};
use egress_model::pod::Reports;
use egress_model::wireguard::{Endpoint, PrivateKey};
use gotatun::noise::index_table::IndexTable;
use gotatun::noise::rate_limiter::RateLimiter;
use gotatun::noise::{Tunn, TunnResult};
use gotatun::packet::{Packet, WgKind};
use gotatun::x25519;
use ipnet::Ipv4Net;
use tokio::net::UdpSocket;
use tokio::sync::{mpsc, watch};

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
const MOST_WAITING_DOUBTS: usize = 1024;
/// Probes that are due within this time share a wake-up.
const ALMOST_DUE: Duration = Duration::from_millis(2);

/// Where one worker's probes of one gateway come from. Two workers share it only if their addresses
/// are a multiple of a /14 apart.
pub fn address(worker: Ipv4Addr, port: u16) -> Ipv4Addr {
    let host = worker.to_bits() & ((1 << WORKER_BITS) - 1);
    Ipv4Addr::from_bits(RANGE.addr().to_bits() | (u32::from(port) % PORTS) << WORKER_BITS | host)
}

/// The ends of a prober that its pods hold.
#[derive(Clone)]
pub struct Probes {
    pub reports: watch::Receiver<Reports>,
    pub doubts: Doubts,
}

/// Takes the endpoints from which a pod has had no answer.
#[derive(Clone)]
pub struct Doubts(mpsc::Sender<Endpoint>);

impl Doubts {
    pub fn raise(&self, endpoint: Endpoint) {
        // A pod that goes on waiting raises it again.
        let _ = self.0.try_send(endpoint);
    }
}

/// Probes until the sender of `targets` is dropped, on a thread that no other work can hold up.
pub async fn start(
    host: &Netns,
    identity: (PrivateKey, Ipv4Addr),
    targets: watch::Receiver<Targets>,
) -> anyhow::Result<Probes> {
    let socket = host.run(|| Ok(std::net::UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0))?)).await?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let (probes, probing) = {
        let _inside = runtime.enter();
        prepare(socket, identity, targets)?
    };
    std::thread::Builder::new().name("probe".to_owned()).spawn(move || runtime.block_on(probing))?;
    Ok(probes)
}

/// A prober on that socket, which works while its future is polled.
pub fn prepare(
    socket: std::net::UdpSocket,
    (key, worker): (PrivateKey, Ipv4Addr),
    targets: watch::Receiver<Targets>,
) -> anyhow::Result<(Probes, impl Future<Output = ()> + use<>)> {
    socket.set_nonblocking(true)?;
    let (publish, reports) = watch::channel(Reports::new());
    let (raise, doubts) = mpsc::channel(MOST_WAITING_DOUBTS);
    let prober = Prober {
        socket: UdpSocket::from_std(socket)?,
        key,
        worker,
        schedule: Schedule::new(worker.to_bits()),
        sessions: BTreeMap::new(),
        reports: publish,
    };
    Ok((Probes { reports, doubts: Doubts(raise) }, prober.run(targets, doubts)))
}

struct Prober {
    socket: UdpSocket,
    key: PrivateKey,
    worker: Ipv4Addr,
    schedule: Schedule,
    sessions: BTreeMap<Endpoint, Session>,
    reports: watch::Sender<Reports>,
}

struct Session {
    target: Target,
    tunnel: Tunn,
}

impl Prober {
    async fn run(mut self, mut targets: watch::Receiver<Targets>, mut doubts: mpsc::Receiver<Endpoint>) {
        loop {
            self.follow(&targets.borrow_and_update());
            let now = Instant::now();
            let due = self.schedule.next_probes(now).map(|(_, due)| due).min();
            let mut doubted = Vec::new();
            tokio::select! {
                _ = self.socket.readable() => {}
                1.. = doubts.recv_many(&mut doubted, MOST_WAITING_DOUBTS) => {}
                changed = targets.changed() => if changed.is_err() { return },
                () = tokio::time::sleep_until(due.unwrap_or(now).into()), if due.is_some() => {}
            }
            self.receive_all();
            doubted.into_iter().for_each(|endpoint| self.schedule.doubt(endpoint, Instant::now()));
            self.send_due();
            let reports = self.schedule.reports(Instant::now());
            if *self.reports.borrow() != reports {
                log_silences(&self.reports.borrow(), &reports);
                self.reports.send_replace(reports);
            }
        }
    }

    fn follow(&mut self, targets: &Targets) {
        self.schedule.aim(targets, Instant::now());
        if self.schedule.targets().eq(self.sessions.iter().map(|(endpoint, old)| (*endpoint, old.target))) {
            return;
        }
        let mut old = std::mem::take(&mut self.sessions);
        for (endpoint, target) in self.schedule.targets() {
            let kept = old.remove(&endpoint).filter(|session| session.target == target);
            let session = kept.unwrap_or_else(|| Session { target, tunnel: self.tunnel(target) });
            self.sessions.insert(endpoint, session);
        }
    }

    fn tunnel(&self, target: Target) -> Tunn {
        let secret = x25519::StaticSecret::from(self.key.to_bytes());
        let limiter = RateLimiter::new(&x25519::PublicKey::from(&secret), HANDSHAKES_PER_SECOND);
        Tunn::new(secret, target.gateway.0.into(), None, None, IndexTable::from_os_rng(), Arc::new(limiter))
    }

    fn send_due(&mut self) {
        let now = Instant::now();
        let due = Vec::from_iter(self.schedule.next_probes(now).filter(|(_, due)| *due <= now + ALMOST_DUE));
        for (endpoint, _) in due {
            let Some(session) = self.sessions.get_mut(&endpoint) else { continue };
            let renewal = session.tunnel.update_timers().ok().flatten();
            let ping = session.ping(address(self.worker, endpoint.port()));
            let shakes_hands = self.schedule.sent(endpoint, ping.is_some(), now);
            let handshake = shakes_hands.then(|| session.tunnel.format_handshake_initiation(true)).flatten();
            send(&self.socket, endpoint, ping.into_iter().chain(handshake.map(Into::into).or(renewal)));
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
                // A node that hears nothing for 15 s after it has sent data starts handshakes. A keepalive is no data.
                let now_rests = self.schedule.answered(from, Instant::now());
                send(&self.socket, from, now_rests.then(|| session.seal(&[])).flatten().into_iter());
            }
            _ => {}
        }
    }
}

impl Session {
    fn ping(&mut self, from: Ipv4Addr) -> Option<WgKind> {
        self.seal(&packets::echo_request(from, ANSWERER))
    }

    /// `None` without keys.
    fn seal(&mut self, packet: &[u8]) -> Option<WgKind> {
        self.tunnel.encapsulate_with_session(Packet::<[u8]>::copy_from(packet)).ok().map(Into::into)
    }
}

fn log_silences(old: &Reports, new: &Reports) {
    for (endpoint, report) in new {
        match (old.get(endpoint).is_some_and(|old| old.health.is_silent()), report.health.is_silent()) {
            (false, true) => tracing::info!(%endpoint, "a gateway's tunnel does not answer probes"),
            (true, false) => tracing::info!(%endpoint, "a gateway's tunnel answers probes again"),
            _ => {}
        }
    }
}

/// A probe that cannot be sent is a probe that is lost.
fn send(socket: &UdpSocket, to: Endpoint, messages: impl Iterator<Item = WgKind>) {
    for message in messages {
        let _ = socket.try_send_to(&Packet::from(message), to.0);
    }
}
