use proptest::prelude::*;

use super::*;

const MILLISECOND: Duration = Duration::from_millis(1);
const MINUTE: Duration = Duration::from_secs(60);

/// Gateways on two nodes, and a network that gives each probe's round trip, or loses it.
struct Worker {
    schedule: Schedule,
    now: Instant,
    answers: Vec<(Instant, Endpoint)>,
    has_keys: bool,
    probes: usize,
}

fn at(node: u8, gateway: u8) -> Endpoint {
    Endpoint::new([10, 0, 0, node], 6000 + u16::from(gateway))
}

fn all_is_well(_: Endpoint) -> Option<Duration> {
    Some(MILLISECOND)
}

impl Worker {
    fn settled(gateways: u8) -> Self {
        Self::started(gateways, MINUTE)
    }

    fn started(gateways: u8, ago: Duration) -> Self {
        let target = |gateway| Target { gateway: PublicKey([gateway; 32]), is_balancer: false };
        let targets =
            (0..gateways).flat_map(|gateway| [0, 1].map(|node| (at(node, gateway), target(gateway))));
        let mut worker = Self {
            schedule: Schedule::new(0),
            now: Instant::now(),
            answers: Vec::new(),
            has_keys: true,
            probes: 0,
        };
        worker.schedule.aim(&targets.collect(), worker.now);
        worker.run(ago, None, all_is_well);
        worker.probes = 0;
        worker
    }

    /// Returns how long it took each endpoint that fell silent to do so. A pod doubts `doubted` every 20 ms.
    fn run(
        &mut self,
        time: Duration,
        doubted: Option<Endpoint>,
        mut network: impl FnMut(Endpoint) -> Option<Duration>,
    ) -> BTreeMap<Endpoint, u128> {
        let (start, mut next_doubt, mut silent) = (self.now, doubted.map(|_| self.now), BTreeMap::new());
        loop {
            let probes = self.schedule.next_probes(self.now).map(|(_, due)| due);
            let times = probes.chain(self.answers.iter().map(|(due, _)| *due)).chain(next_doubt);
            self.now = times.fold(start + time, Instant::min).max(self.now);
            let now = self.now;
            if now >= start + time {
                return silent;
            }
            for (_, endpoint) in Vec::from_iter(self.answers.extract_if(.., |(due, _)| *due <= now)) {
                self.schedule.answered(endpoint, now);
            }
            if let Some(endpoint) = doubted.filter(|_| next_doubt <= Some(now)) {
                self.schedule.doubt(endpoint, now);
                next_doubt = Some(now + 20 * MILLISECOND);
            }
            for (endpoint, _) in Vec::from_iter(self.schedule.next_probes(now).filter(|(_, due)| *due <= now))
            {
                if self.schedule.sent(endpoint, self.has_keys, now) || self.has_keys {
                    self.probes += 1;
                    self.answers.extend(network(endpoint).map(|delay| (now + delay, endpoint)));
                }
            }
            for (endpoint, _) in
                self.schedule.reports(now).iter().filter(|(_, found)| found.health.is_silent())
            {
                silent.entry(*endpoint).or_insert((now - start).as_millis());
            }
        }
    }
}

fn without(lost: impl Fn(Endpoint) -> bool) -> impl Fn(Endpoint) -> Option<Duration> {
    move |endpoint| (!lost(endpoint)).then_some(MILLISECOND)
}

#[test]
fn an_idle_worker_probes_ten_gateways_no_more_than_one() {
    let probes = [1, 10].map(|gateways| {
        let mut worker = Worker::settled(gateways);
        worker.run(MINUTE, None, all_is_well);
        worker.probes
    });
    assert_eq!(probes, [24, 24]);
}

#[test]
fn an_idle_worker_finds_a_dead_node_silent_for_all_its_gateways() {
    let mut worker = Worker::settled(10);
    let silent =
        worker.run(SENTINEL_INTERVAL * 9 / 8, None, without(|endpoint| endpoint.ip() == at(0, 0).ip()));
    assert_eq!(Vec::from_iter(silent.into_keys()), Vec::from_iter((0..10).map(|gateway| at(0, gateway))));
}

#[test]
fn a_tunnel_that_is_lost_alone_is_silent_soon_after_a_doubt() {
    for (has_keys, millis) in [(true, 80), (false, 140)] {
        let mut worker = Worker { has_keys, ..Worker::settled(10) };
        let silent = worker.run(MINUTE, Some(at(0, 7)), without(|endpoint| endpoint == at(0, 7)));
        assert_eq!(silent, [(at(0, 7), millis)].into());
    }
}

#[test]
fn a_worker_that_has_just_started_is_in_no_hurry() {
    let mut worker = Worker::started(1, 500 * MILLISECOND);
    let silent = worker.run(MINUTE, Some(at(0, 0)), without(|endpoint| endpoint == at(0, 0)));
    assert_eq!(silent, [(at(0, 0), 360)].into());
}

#[test]
fn a_gap_at_the_workers_own_end_blames_no_node() {
    for millis in (0..300).step_by(7) {
        let mut worker = Worker::settled(2);
        let during = worker.run(millis * MILLISECOND, Some(at(0, 1)), |_| None);
        // The other node's answer comes first.
        let delay = |endpoint| Some(if endpoint == at(0, 1) { 5 * MILLISECOND } else { MILLISECOND });
        assert_eq!([during, worker.run(MINUTE, Some(at(0, 1)), delay)], [[].into(), [].into()], "{millis}");
    }
}

#[test]
fn nodes_that_are_slow_in_turn_raise_one_false_alarm_and_lose_no_session() {
    let (mut worker, mut alarms) = (Worker::settled(1), 0);
    for slow in [0, 1].repeat(10) {
        let delay = |endpoint| Some(if endpoint == at(slow, 0) { 200 * MILLISECOND } else { MILLISECOND });
        alarms += worker.run(Duration::from_secs(1), Some(at(slow, 0)), delay).len();
    }
    let returns = worker.schedule.reports(worker.now).values().map(|report| report.returns).sum();
    assert_eq!((alarms, returns), (1, 0));
}

#[test]
fn slow_nodes_do_not_keep_each_other_awake() {
    for millis in [30, 100] {
        let mut worker = Worker::settled(3);
        worker.run(MILLISECOND, Some(at(0, 1)), |_| Some(millis * MILLISECOND));
        worker.run(MINUTE, None, |_| Some(millis * MILLISECOND));
        assert!(worker.probes < 300, "{} probes", worker.probes);
    }
}

#[test]
fn endless_doubts_of_a_node_that_answers_bring_twenty_probes_a_second() {
    let mut worker = Worker::settled(1);
    worker.run(Duration::from_secs(1), Some(at(0, 0)), all_is_well);
    assert!((19..=21).contains(&worker.probes), "{} probes", worker.probes);
}

proptest! {
    #![proptest_config(crate::testing::config())]

    /// 5% each way.
    #[test]
    fn loss_is_not_silence_in_a_hurry(answers in prop::collection::vec(prop::bool::weighted(0.9), 300)) {
        let (mut worker, mut answers) = (Worker::settled(1), answers.into_iter());
        let network = |_| answers.next().unwrap_or(true).then_some(MILLISECOND);
        prop_assert_eq!(worker.run(Duration::from_secs(10), Some(at(0, 0)), network), [].into());
    }
}
