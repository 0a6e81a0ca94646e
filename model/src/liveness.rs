//! When to probe one endpoint, and what its answers add up to. It does no I/O and reads no clock.

mod schedule;

use std::time::{Duration, Instant};

pub use schedule::{Schedule, Target, Targets};

/// Until the endpoint is settled. After that it is probed only on request.
const SETTLING_INTERVAL: Duration = Duration::from_secs(1);
/// After a miss. Many quick probes tell loss from silence, without delaying the result.
const URGENT_INTERVAL: Duration = Duration::from_millis(40);
/// The same while a pod's traffic is waiting.
const HURRIED_INTERVAL: Duration = Duration::from_millis(10);
const SILENT_INTERVAL: Duration = Duration::from_millis(250);
const GIVEN_UP_INTERVAL: Duration = Duration::from_secs(1);
/// Probes that were sent, and not only time that passed, so that our own stall blames no node.
const MISSES: u32 = 8;
const SILENCE: Duration = Duration::from_millis(350);
/// Enough in a hurry, if another node answers meanwhile. A session that has expired needs time for several handshakes.
const SHORT_SILENCE: Duration = Duration::from_millis(80);
const SHORT_SILENCE_WITHOUT_KEYS: Duration = Duration::from_millis(140);
/// After that other node's answer. When a gap at our own end closes, the nodes answer in any order.
const MISSES_ALONE: u32 = 2;
/// An answer that takes this long shows a busy node or network. One that takes longer ends an outage.
const SLOW_ANSWER: std::ops::Range<Duration> = Duration::from_millis(40)..Duration::from_secs(1);
/// How long a slow answer rules a hurry out. So does the first, until others have shown how quick the node is.
const WARINESS: Duration = Duration::from_secs(10);
/// A node needs a moment to learn our key.
const FIRST_SILENCE: Duration = Duration::from_secs(3);
const FIRST_INTERVAL: Duration = Duration::from_millis(100);
/// The kernel ignores a handshake that comes within 20 ms of the last.
const SHORTEST_HANDSHAKE_INTERVAL: Duration = Duration::from_millis(25);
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
struct Liveness {
    last_sent: Option<Instant>,
    last_handshake: Option<Instant>,
    wary_since: Option<Instant>,
    silence: Silence,
    answering_since: Option<Instant>,
    /// It was settled at its last answer.
    may_rest: bool,
    returns: u32,
    /// `None` if it has never been silent.
    relapses: Option<u32>,
}

/// The probes since the last answer.
#[derive(Debug, Default)]
struct Silence {
    misses: u32,
    /// Since the first, leaving out any time in which we could not probe.
    time: Duration,
    lacked_keys: bool,
    is_hurried: bool,
    /// How many misses there had been when another node of the gateway answered.
    alone_since: Option<u32>,
}

impl Liveness {
    /// `None` while it rests.
    fn next_probe(&self, now: Instant) -> Option<Instant> {
        let interval = match self.health(now) {
            Health::GivenUp => GIVEN_UP_INTERVAL,
            Health::Silent if self.is_long_silent() => SILENT_INTERVAL,
            Health::Silent => URGENT_INTERVAL,
            Health::Unknown => FIRST_INTERVAL,
            _ if self.silence.misses > 0 && self.silence.is_hurried => HURRIED_INTERVAL,
            _ if self.silence.misses > 0 => URGENT_INTERVAL,
            _ if self.may_rest => return None,
            _ => SETTLING_INTERVAL,
        };
        Some(self.last_sent.map_or(now, |sent| sent + interval))
    }

    /// Notes a probe, and says whether to start a handshake with it. Each cancels the one before, so they
    /// thin out until even a node that is swamped with them can answer in time.
    fn sent(&mut self, has_keys: bool, now: Instant) -> bool {
        let needs_keys = !has_keys || !self.has_ever_answered() || self.is_long_silent();
        let interval = (self.silence.time / 5).clamp(SHORTEST_HANDSHAKE_INTERVAL, LONGEST_HANDSHAKE_INTERVAL);
        let shakes_hands = needs_keys && self.last_handshake.is_none_or(|last| now - last >= interval);
        if shakes_hands {
            self.last_handshake = Some(now);
        }
        if let Some(last) = self.last_sent.replace(now).filter(|_| self.silence.misses > 0) {
            self.silence.time += SILENT_INTERVAL.min(now - last);
        }
        self.silence.misses = self.silence.misses.saturating_add(1);
        self.silence.lacked_keys |= !has_keys;
        shakes_hands
    }

    fn answered(&mut self, now: Instant) {
        let awaited = self.last_sent.filter(|_| self.silence.misses > 0);
        let is_slow = awaited.is_some_and(|sent| SLOW_ANSWER.contains(&(self.silence.time + (now - sent))));
        if is_slow || !self.has_ever_answered() {
            self.wary_since = Some(now);
        }
        match self.answering_since {
            Some(since) if self.health(now).is_silent() => {
                let remembered = self.relapses.filter(|_| now - since <= FORGIVENESS);
                self.relapses = Some(remembered.map_or(0, |relapses| MOST_DOUBLINGS.min(relapses + 1)));
                // Any sooner, and it has answered in the session that it had.
                self.returns += u32::from(self.is_long_silent());
                self.answering_since = Some(now);
            }
            Some(_) => {}
            None => self.answering_since = Some(now),
        }
        self.silence = Silence::default();
        self.may_rest = self.health(now) == Health::Settled;
    }

    /// Notes that another node of the gateway has answered.
    fn other_node_answered(&mut self) {
        if self.silence.is_hurried && self.silence.misses > 0 {
            self.silence.alone_since.get_or_insert(self.silence.misses);
        }
    }

    fn may_be_slow(&self, now: Instant) -> bool {
        self.wary_since.is_some_and(|time| now - time < WARINESS)
    }

    fn has_ever_answered(&self) -> bool {
        self.answering_since.is_some()
    }

    fn report(&self, now: Instant) -> Report {
        Report { health: self.health(now), returns: self.returns }
    }

    fn is_long_silent(&self) -> bool {
        let allowed = if self.has_ever_answered() { SILENCE } else { FIRST_SILENCE };
        self.silence.misses > MISSES && self.silence.time >= allowed
    }

    fn is_silent_alone(&self) -> bool {
        let Silence { misses, time, lacked_keys, alone_since, .. } = self.silence;
        alone_since.is_some_and(|since| misses > MISSES.max(since.saturating_add(MISSES_ALONE)))
            && time >= if lacked_keys { SHORT_SILENCE_WITHOUT_KEYS } else { SHORT_SILENCE }
    }

    fn health(&self, now: Instant) -> Health {
        if self.is_long_silent() || self.is_silent_alone() {
            return if self.silence.time >= GIVE_UP { Health::GivenUp } else { Health::Silent };
        }
        match self.answering_since.map(|since| now - since) {
            None => Health::Unknown,
            Some(time) if time >= HOLD_DOWN * (1 << self.relapses.unwrap_or(0)) => Health::Settled,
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

        /// At once, if it rests. Says whether a handshake goes with it.
        fn send(&mut self) -> bool {
            self.1 = self.0.next_probe(self.1).map_or(self.1, |due| due.max(self.1));
            self.0.sent(true, self.1)
        }

        fn probe(&mut self, is_answered: bool) -> Health {
            self.send();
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
    fn silence_is_noticed_in_a_third_of_a_second_and_given_up_after_ten() {
        let mut watch = Watch::settled();
        assert_eq!(watch.until(Health::Silent, false).as_millis(), 360);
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
        let mut handshakes = |probes: usize| (0..probes).filter(|_| watch.send()).count();
        assert_eq!(handshakes(3), 3);
        handshakes(40);
        assert_eq!(handshakes(20), 10);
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

        /// 5% each way.
        #[test]
        fn loss_is_not_silence(answers in prop::collection::vec(prop::bool::weighted(0.9), 1000)) {
            let mut watch = Watch::settled();
            prop_assert!(answers.into_iter().all(|answer| watch.probe(answer) == Health::Settled));
        }
    }
}
