//! When to probe one node, and what its answers add up to. It does no I/O and reads no clock.

use std::time::{Duration, Instant};

const INTERVAL: Duration = Duration::from_millis(150);
/// After a miss. Many quick probes tell loss from silence, without delaying the result.
const URGENT_INTERVAL: Duration = Duration::from_millis(40);
const SILENT_INTERVAL: Duration = Duration::from_millis(250);
/// Probes that were sent, and not only time that passed, so that our own stall blames no node.
const MISSES: u32 = 8;
const SILENCE: Duration = Duration::from_millis(350);
/// A node needs a moment to learn our key.
const FIRST_SILENCE: Duration = Duration::from_secs(3);
const FIRST_INTERVAL: Duration = Duration::from_millis(100);
const LONGEST_HANDSHAKE_INTERVAL: Duration = Duration::from_secs(2);
const GIVE_UP: Duration = Duration::from_secs(10);
const STEADY: Duration = Duration::from_secs(2);
/// Doubles each time that the node falls silent again.
const HOLD_DOWN: Duration = Duration::from_secs(15);
const MOST_DOUBLINGS: u32 = 5;
const FORGIVENESS: Duration = Duration::from_secs(900);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Health {
    /// Silent for so long that its connections are lost.
    GivenUp,
    Silent,
    #[default]
    Unknown,
    Answering,
    /// Has answered for a few seconds.
    Steady,
    /// Has answered for long enough to be given load that another node could carry.
    Settled,
}

impl Health {
    pub fn answers(self) -> bool {
        self >= Self::Answering
    }

    pub fn is_silent(self) -> bool {
        self <= Self::Silent
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Report {
    pub health: Health,
    /// How often it has come back. It may have lost its WireGuard sessions each time.
    pub returns: u32,
}

#[derive(Debug, Default)]
pub struct Liveness {
    last_sent: Option<Instant>,
    last_handshake: Option<Instant>,
    /// Since the first miss, leaving out any time in which we could not probe.
    silence: Duration,
    misses: u32,
    answering_since: Option<Instant>,
    returns: u32,
    relapses: u32,
}

impl Liveness {
    pub fn next_probe(&self, now: Instant) -> Instant {
        let interval = match (self.health(now), self.answering_since) {
            (health, _) if health.is_silent() => SILENT_INTERVAL,
            (_, None) => FIRST_INTERVAL,
            _ if self.misses > 0 => URGENT_INTERVAL,
            _ => INTERVAL,
        };
        self.last_sent.map_or(now, |sent| sent + interval)
    }

    pub fn sent(&mut self, now: Instant) {
        if let Some(last) = self.last_sent.replace(now).filter(|_| self.misses > 0) {
            self.silence += SILENT_INTERVAL.min(now - last);
        }
        self.misses = self.misses.saturating_add(1);
    }

    /// Whether to start a handshake with this probe. Each cancels the one before, so they thin out
    /// until even a node that is swamped with them can answer in time.
    pub fn take_handshake(&mut self, now: Instant) -> bool {
        let interval = LONGEST_HANDSHAKE_INTERVAL.min(self.silence / 5);
        let is_due = self.last_handshake.is_none_or(|last| now - last >= interval);
        if is_due {
            self.last_handshake = Some(now);
        }
        is_due
    }

    pub fn answered(&mut self, now: Instant) {
        match self.answering_since {
            Some(since) if self.health(now).is_silent() => {
                let is_forgiven = now - since > FORGIVENESS || self.returns == 0;
                self.relapses = if is_forgiven { 0 } else { MOST_DOUBLINGS.min(self.relapses + 1) };
                self.returns += 1;
                self.answering_since = Some(now);
            }
            Some(_) => {}
            None => self.answering_since = Some(now),
        }
        (self.silence, self.misses) = (Duration::ZERO, 0);
    }

    pub fn has_ever_answered(&self) -> bool {
        self.answering_since.is_some()
    }

    pub fn report(&self, now: Instant) -> Report {
        Report { health: self.health(now), returns: self.returns }
    }

    fn health(&self, now: Instant) -> Health {
        let allowed = if self.has_ever_answered() { SILENCE } else { FIRST_SILENCE };
        if self.misses > MISSES && self.silence >= allowed {
            return if self.silence >= GIVE_UP { Health::GivenUp } else { Health::Silent };
        }
        match self.answering_since.map(|since| now - since) {
            None => Health::Unknown,
            Some(time) if time >= HOLD_DOWN * (1 << self.relapses) => Health::Settled,
            Some(time) if time >= STEADY => Health::Steady,
            Some(_) => Health::Answering,
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    struct Watch(Liveness, Instant);

    impl Watch {
        fn settled() -> Self {
            let mut watch = Self(Liveness::default(), Instant::now());
            watch.until(Health::Settled, true);
            watch
        }

        fn probe(&mut self, is_answered: bool) -> Health {
            self.1 = self.0.next_probe(self.1).max(self.1);
            self.0.sent(self.1);
            if is_answered {
                self.0.answered(self.1);
            }
            self.0.health(self.1)
        }

        fn until(&mut self, health: Health, is_answered: bool) -> Duration {
            let start = self.1;
            while self.probe(is_answered) != health {}
            self.1 - start
        }
    }

    #[test]
    fn silence_is_noticed_in_half_a_second_and_given_up_after_ten() {
        let mut watch = Watch::settled();
        assert_eq!(watch.until(Health::Silent, false).as_millis(), 510);
        assert_eq!(watch.until(Health::GivenUp, false).as_millis(), 9750);
    }

    #[test]
    fn our_own_stall_blames_no_node() {
        let mut watch = Watch::settled();
        watch.probe(false);
        watch.1 += Duration::from_secs(60);
        assert_eq!([watch.probe(false), watch.probe(true)], [Health::Settled; 2]);
        watch.until(Health::Silent, false);
        watch.1 += Duration::from_secs(60);
        assert_eq!(watch.probe(false), Health::Silent);
    }

    #[test]
    fn handshakes_thin_out_from_each_probe_to_one_in_two_seconds() {
        let mut watch = Watch::settled();
        watch.until(Health::Silent, false);
        let mut handshakes = |probes: usize| {
            let shakes_hands = |_: &usize| {
                watch.probe(false);
                watch.0.take_handshake(watch.1)
            };
            (0..probes).filter(shakes_hands).count()
        };
        assert_eq!(handshakes(3), 3);
        handshakes(40);
        assert_eq!(handshakes(80), 10);
    }

    #[test]
    fn a_node_that_keeps_failing_waits_longer_each_time() {
        let mut watch = Watch::settled();
        let waits = [(); 7].map(|()| {
            watch.until(Health::Silent, false);
            watch.until(Health::Settled, true).as_secs()
        });
        assert_eq!((waits, watch.0.returns), ([15, 30, 60, 120, 240, 480, 480], 7));
    }

    proptest! {
        #![proptest_config(crate::testing::config())]

        /// 5% each way, for about ten hours in all.
        #[test]
        fn loss_is_not_silence(answers in prop::collection::vec(prop::bool::weighted(0.9), 1000)) {
            let mut watch = Watch::settled();
            prop_assert!(answers.into_iter().all(|answer| watch.probe(answer) == Health::Settled));
        }
    }
}
