//! Notices that a tunnel carries no data, which a handshake does not show: a fault in some kernels stops one
//! peer's data for good, at either end, while its handshakes go on.
//!
//! Each tunnel gets a ping, which the gateway's kernel answers. The answer is seen in the link's counters,
//! which no firewall in the pod can change.

use std::time::{Duration, Instant};

use super::LinkCounts;

const INTERVAL: Duration = Duration::from_secs(15);
const PATIENCE: Duration = Duration::from_secs(1);
/// This many unanswered pings in a row make a stall.
const MISSES: u32 = 3;
/// The same for a tunnel that a planned move is waiting for.
const TRIAL_PATIENCE: Duration = Duration::from_millis(250);
const TRIAL_MISSES: u32 = 6;
/// The handshakes that follow are what shows the gateway's agent a stall at its end.
const RENEWAL_INTERVAL: Duration = Duration::from_secs(2);
/// After so many renewals, the rest come less often.
const QUICK_RENEWALS: u32 = 15;
const SLOW_RENEWAL_INTERVAL: Duration = Duration::from_secs(10);

/// One tunnel's pings.
#[derive(Clone, Debug)]
pub struct Pings {
    is_trial: bool,
    next_ping: Instant,
    /// The counts from just before the last ping, until that is answered.
    awaiting: Option<LinkCounts>,
    must_send: bool,
    misses: u32,
    /// How often the peer has been made anew in this stall, and when it next should be.
    renewals: u32,
    next_renewal: Instant,
}

impl Pings {
    pub fn new(now: Instant) -> Self {
        Self {
            is_trial: false,
            next_ping: now,
            awaiting: None,
            must_send: false,
            misses: 0,
            renewals: 0,
            next_renewal: now,
        }
    }

    /// Quick pings, until the first answer.
    pub fn for_trial(now: Instant) -> Self {
        Self { is_trial: true, ..Self::new(now) }
    }

    pub fn is_trial_open(&self) -> bool {
        self.is_trial && !self.is_stalled()
    }

    pub fn has_passed_trial(&self) -> bool {
        !self.is_trial
    }

    /// When [`Self::read`] should next be given the counters.
    pub fn next_ping(&self) -> Instant {
        self.next_ping
    }

    pub fn bring_forward(&mut self, now: Instant) {
        if self.awaiting.is_none() {
            self.next_ping = now;
        }
    }

    /// Looks for the last ping's answer, and decides whether to send another.
    pub fn read(&mut self, counts: LinkCounts, now: Instant) {
        if self.awaiting.is_some_and(|before| counts.has_received_data_since(&before)) {
            self.rest(now);
        }
        if now >= self.next_ping {
            if self.awaiting.replace(counts).is_some() {
                self.misses = self.misses.saturating_add(1);
            }
            self.next_ping = now + if self.is_trial_open() { TRIAL_PATIENCE } else { PATIENCE };
            self.must_send = true;
        }
    }

    pub fn must_send(&self) -> bool {
        self.must_send
    }

    pub fn sent(&mut self) {
        self.must_send = false;
    }

    /// Takes the tunnel to be working.
    pub fn rest(&mut self, now: Instant) {
        *self = Self { next_ping: now + INTERVAL, ..Self::new(now) };
    }

    pub fn is_stalled(&self) -> bool {
        self.misses >= if self.is_trial { TRIAL_MISSES } else { MISSES }
    }

    /// When the peer should be made anew, if the tunnel is stalled.
    pub fn next_renewal(&self) -> Option<Instant> {
        self.is_stalled().then_some(self.next_renewal)
    }

    /// Gives a new session time to answer a ping, however long its handshake took.
    pub fn put_off_renewal(&mut self, now: Instant) {
        self.next_renewal = self.next_renewal.max(now + RENEWAL_INTERVAL);
    }

    /// Notes that the peer is being made anew, and returns how often it has been in this stall.
    pub fn renew(&mut self, now: Instant) -> u32 {
        self.renewals = self.renewals.saturating_add(1);
        self.next_renewal =
            now + if self.renewals < QUICK_RENEWALS { RENEWAL_INTERVAL } else { SLOW_RENEWAL_INTERVAL };
        self.renewals
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The seconds at which a tunnel is stalled, given the size of what answers a ping sent at each.
    fn stalled_seconds(answer: impl Fn(u64) -> Option<u64>) -> Vec<u64> {
        let (start, mut counts) = (Instant::now(), LinkCounts::default());
        let mut pings = Pings::new(start);
        let is_stalled = |second: &u64| {
            pings.read(counts, start + Duration::from_secs(*second));
            if let Some(bytes) = answer(*second).filter(|_| pings.must_send()) {
                (counts.received, counts.received_bytes) =
                    (counts.received + 1, counts.received_bytes + bytes);
            }
            pings.sent();
            pings.is_stalled()
        };
        (0..60).filter(is_stalled).collect()
    }

    #[test]
    fn two_lost_pings_in_three_make_no_stall() {
        assert_eq!(stalled_seconds(|second| (second % 3 == 0).then_some(64)), [0; 0]);
    }

    #[test]
    fn three_lost_pings_make_a_stall_which_data_ends_and_handshakes_do_not() {
        assert_eq!(
            stalled_seconds(|second| Some(if (1..22).contains(&second) { 92 } else { 64 })),
            [19, 20, 21, 22]
        );
    }
}
