//! Notices that a tunnel carries no data, which a handshake does not show: a fault in some kernels stops one
//! peer's data for good, at either end, while its handshakes go on.
//!
//! Each tunnel gets a ping, which the gateway's kernel answers. The answer is seen in the link's counters,
//! which no firewall in the pod can change.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{Ipv4Addr, SocketAddrV4};
use std::os::fd::{AsRawFd, OwnedFd};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::sys::socket::{
    AddressFamily, MsgFlags, SockFlag, SockProtocol, SockType, SockaddrIn, sendto, setsockopt, socket,
    sockopt,
};

use super::counters::{Counters, LinkCounts};
use super::{Peer, TunnelId};
use crate::{packets, probe};

const PING_INTERVAL: Duration = Duration::from_secs(15);
const PING_PATIENCE: Duration = Duration::from_secs(1);
/// This many unanswered pings in a row make a stall.
const MISSES: u32 = 3;
/// The handshakes that follow are what shows the gateway's agent a stall at its end.
const RENEWAL_INTERVAL: Duration = Duration::from_secs(2);
/// After so many renewals, the rest come less often.
const QUICK_RENEWALS: u32 = 15;
const SLOW_RENEWAL_INTERVAL: Duration = Duration::from_secs(10);
/// How often [`Stalls::carries_data`] looks for an answer, and after how many looks it pings again.
const POLLING: (Duration, u32) = (Duration::from_millis(10), 25);

pub struct Stalls {
    pinger: Pinger,
    counters: Counters,
    tunnels: BTreeMap<TunnelId, Watch>,
}

/// One tunnel's pings. It does no I/O and reads no clock.
struct Watch {
    gateway: Peer,
    next_ping: Instant,
    /// The counts from just before the last ping, until that is answered.
    awaiting: Option<LinkCounts>,
    misses: u32,
    renewals: u32,
    next_renewal: Instant,
}

/// A stalled tunnel whose peer should be made anew.
pub struct Renewal {
    pub tunnel: TunnelId,
    pub gateway: Peer,
    /// An earlier one has not helped.
    pub is_repeated: bool,
}

impl Stalls {
    pub fn new(pinger: Pinger, counters: Counters) -> Self {
        Self { pinger, counters, tunnels: BTreeMap::new() }
    }

    /// Watches just these tunnels from now on, and sends the pings that are due.
    pub fn look(&mut self, tunnels: BTreeMap<TunnelId, Peer>, now: Instant) {
        self.tunnels.retain(|tunnel, watch| tunnels.get(tunnel) == Some(&watch.gateway));
        for (tunnel, gateway) in tunnels {
            let watch = self.tunnels.entry(tunnel).or_insert_with(|| Watch::new(gateway, now));
            if watch.awaiting.is_none() && now < watch.next_ping {
                continue;
            }
            let is_testable = match self.counters.read(&tunnel.link()) {
                Some(counts) => !watch.wants_ping(counts, now) || self.pinger.ping(tunnel),
                None => false,
            };
            if !is_testable {
                watch.rest(now);
            }
        }
    }

    /// Brings the tunnel's next ping forward.
    pub fn suspect(&mut self, tunnel: TunnelId, now: Instant) {
        if let Some(watch) = self.tunnels.get_mut(&tunnel).filter(|watch| watch.awaiting.is_none()) {
            watch.next_ping = now;
        }
    }

    pub fn next_look(&self) -> Option<Instant> {
        self.tunnels.values().map(|watch| watch.next_ping).min()
    }

    /// The stalled tunnels, each with where it leads.
    pub fn stalled(&self) -> BTreeSet<(TunnelId, SocketAddrV4)> {
        let stalled = self.tunnels.iter().filter(|(_, watch)| watch.is_stalled());
        stalled.map(|(tunnel, watch)| (*tunnel, watch.gateway.endpoint)).collect()
    }

    pub fn is_renewal_due(&self, now: Instant) -> bool {
        self.tunnels.values().any(|watch| watch.is_renewal_due(now))
    }

    pub fn take_renewals(&mut self, now: Instant) -> Vec<Renewal> {
        let due = self.tunnels.iter_mut().filter(|(_, watch)| watch.is_renewal_due(now));
        let renew = |(tunnel, watch): (&TunnelId, &mut Watch)| {
            watch.renewals = watch.renewals.saturating_add(1);
            watch.next_renewal =
                now + if watch.renewals < QUICK_RENEWALS { RENEWAL_INTERVAL } else { SLOW_RENEWAL_INTERVAL };
            Renewal { tunnel: *tunnel, gateway: watch.gateway, is_repeated: watch.renewals > 1 }
        };
        due.map(renew).collect()
    }

    /// Waits for data on a tunnel. One that cannot be tested passes.
    pub async fn carries_data(&mut self, tunnel: TunnelId, patience: Duration) -> bool {
        let (link, deadline) = (tunnel.link(), Instant::now() + patience);
        let Some(before) = self.counters.read(&link) else { return true };
        while Instant::now() < deadline {
            if !self.pinger.ping(tunnel) {
                return true;
            }
            for _ in 0..POLLING.1 {
                tokio::time::sleep(POLLING.0).await;
                if self.counters.read(&link).is_some_and(|counts| counts.has_received_data_since(&before)) {
                    return true;
                }
            }
        }
        false
    }
}

impl Watch {
    fn new(gateway: Peer, now: Instant) -> Self {
        Self { gateway, next_ping: now, awaiting: None, misses: 0, renewals: 0, next_renewal: now }
    }

    fn rest(&mut self, now: Instant) {
        *self = Self { next_ping: now + PING_INTERVAL, ..Self::new(self.gateway, now) };
    }

    fn wants_ping(&mut self, counts: LinkCounts, now: Instant) -> bool {
        if self.awaiting.is_some_and(|before| counts.has_received_data_since(&before)) {
            self.rest(now);
        }
        if now < self.next_ping {
            return false;
        }
        self.misses = self.misses.saturating_add(self.awaiting.replace(counts).is_some().into());
        self.next_ping = now + PING_PATIENCE;
        true
    }

    fn is_stalled(&self) -> bool {
        self.misses >= MISSES
    }

    fn is_renewal_due(&self, now: Instant) -> bool {
        self.is_stalled() && now >= self.next_renewal
    }
}

/// A socket in the pod that only sends. It keeps the namespace alive.
pub struct Pinger {
    socket: OwnedFd,
    pod: Ipv4Addr,
}

impl Pinger {
    /// Acts on the thread's namespace.
    pub fn open(pod: Ipv4Addr) -> anyhow::Result<Self> {
        let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
        Ok(Self { socket: socket(AddressFamily::Inet, SockType::Raw, flags, SockProtocol::Raw)?, pod })
    }

    /// Returns `false` if the pod's own firewall forbids it. Any other failure is a ping that is lost.
    fn ping(&self, tunnel: TunnelId) -> bool {
        let packet = packets::echo_request(self.pod, probe::ANSWERER);
        let to = SockaddrIn::from(SocketAddrV4::new(probe::ANSWERER, 0));
        let sent = setsockopt(&self.socket, sockopt::BindToDevice, &tunnel.link().into())
            .and_then(|()| sendto(self.socket.as_raw_fd(), &packet, &to, MsgFlags::empty()));
        sent != Err(Errno::EPERM)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::PublicKey;

    /// The seconds at which a tunnel is stalled, given the size of what answers a ping sent at each.
    fn stalled_seconds(answer: impl Fn(u64) -> Option<u64>) -> Vec<u64> {
        let gateway =
            Peer { public_key: PublicKey([0; 32]), endpoint: SocketAddrV4::new(Ipv4Addr::LOCALHOST, 1) };
        let (start, mut counts) = (Instant::now(), LinkCounts::default());
        let mut watch = Watch::new(gateway, start);
        let is_stalled = |second: &u64| {
            if watch.wants_ping(counts, start + Duration::from_secs(*second))
                && let Some(bytes) = answer(*second)
            {
                (counts.received, counts.received_bytes) =
                    (counts.received + 1, counts.received_bytes + bytes);
            }
            watch.is_stalled()
        };
        (0..60).filter(is_stalled).collect()
    }

    #[test]
    fn three_lost_pings_make_a_stall_which_data_ends_and_handshakes_do_not() {
        assert_eq!(stalled_seconds(|_| Some(64)), [0; 0]);
        assert_eq!(stalled_seconds(|second| (second % 3 == 0).then_some(64)), [0; 0]);
        assert_eq!(
            stalled_seconds(|second| Some(if (1..22).contains(&second) { 92 } else { 64 })),
            [19, 20, 21, 22]
        );
    }
}
