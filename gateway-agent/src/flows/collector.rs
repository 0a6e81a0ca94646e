//! Takes the kernel's events, names their pods, and hands them on. Everything here blocks.

use std::sync::Arc;
use std::time::{Duration, Instant};

use egress_datapath::Netns;
use egress_datapath::gateway::{Event, Flow, Totals, Tracker, Wakeup, now};
use egress_model::sharing::Refusal;
use hashbrown::HashMap;

use super::entry::{Entry, Kind};
use super::history::Checkpoint;
use super::notices::{Notice, Throttle};
use super::{Shared, lock};
use crate::metrics::{Loss, RECORDS};

/// Events that come faster share a reading. A flood takes no more than this many milliseconds' ports too many.
const PAUSE: Duration = Duration::from_millis(20);
const CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// A listing of the table would make an overload worse.
const RECOUNT_PAUSE: Duration = Duration::from_secs(10);
/// Listings that look for the ends of `silent` connections rest this many times as long as they take.
const LISTING_REST: u32 = 100;
const BATCH: usize = 256;

pub struct Collector {
    pub namespace: Netns,
    tracker: Tracker,
    outbox: Outbox,
    /// As they were at the last check.
    totals: Totals,
    checked: (Instant, i64),
    /// When the table was last listed, and how long that took.
    counted: Option<(Instant, Duration)>,
    /// Since when events have been missed that a listing has not made up for.
    blind_since: Option<i64>,
    last_error: Option<String>,
}

/// Entries on their way out.
#[derive(Default)]
struct Outbox {
    entries: Vec<Entry>,
    /// How many of the pods' connections the table has.
    tracked: u64,
    /// A connection that is found is noted if it began at this time or later.
    missed_since: Option<i64>,
    /// The connections that began before any agent listened, by their key. The kernel may not tell their ends.
    silent: HashMap<u64, Entry>,
    throttle: Throttle,
}

/// Returns once the collector of these sockets has been closed.
pub fn run(shared: &Shared, wakeup: &Arc<Wakeup>) {
    loop {
        let mut collector = lock(&shared.collector);
        let Some(own) = collector.as_mut().filter(|found| Arc::ptr_eq(&found.tracker.wakeup(), wakeup))
        else {
            return;
        };
        let error = own.step(shared).err().map(|error| format!("{error:#}"));
        if let Some(error) = error.as_ref().filter(|_| error != own.last_error) {
            tracing::warn!("cannot follow the connections: {error}");
        }
        own.last_error = error;
        drop(collector);
        std::thread::sleep(PAUSE);
        wakeup.wait(CHECK_INTERVAL);
    }
}

impl Collector {
    pub fn new(namespace: Netns, tracker: Tracker) -> Self {
        Self {
            namespace,
            tracker,
            outbox: Outbox::default(),
            totals: Totals::default(),
            checked: (Instant::now(), now()),
            counted: None,
            blind_since: None,
            last_error: None,
        }
    }

    /// Takes all the events that wait.
    pub fn read(&mut self, shared: &Shared) {
        // The next step meets the same error, and logs it.
        let _ = self.tracker.read(|event| self.outbox.take(event, shared));
        self.outbox.send(shared);
    }

    /// For a namespace that is going, with its connections and without their events.
    pub fn close(mut self, shared: &Shared) {
        let ended = |event| match event {
            Event::Found(flow) => Event::Ended(Flow { end: flow.end.or(Some(now())), ..flow }),
            other => other,
        };
        let _ = self.tracker.recount(|event| self.outbox.take(ended(event), shared));
        self.outbox.send(shared);
        let checkpoint = Checkpoint { time: now(), ..Checkpoint::default() };
        shared.writer.iter().for_each(|writer| writer.note(checkpoint));
    }

    fn step(&mut self, shared: &Shared) -> anyhow::Result<()> {
        if self.counted.is_none() {
            self.resume(shared)?;
        }
        self.tracker.read(|event| self.outbox.take(event, shared))?;
        let enforced = self.tracker.enforce();
        self.outbox.send(shared);
        if self.checked.0.elapsed() >= CHECK_INTERVAL {
            self.check(shared)?;
        }
        enforced
    }

    /// Notes the connections that began while no agent ran, and counts those that ended.
    fn resume(&mut self, shared: &Shared) -> anyhow::Result<()> {
        let last = shared.writer.as_ref().and_then(|writer| writer.last_checkpoint());
        self.totals = self.tracker.totals()?;
        self.recount(last.map(|last| last.time), shared)?;
        if let Some(last) = last {
            let since = |old: u64, new: u64| new.checked_sub(old).unwrap_or(new);
            let ended =
                (last.tracked + since(last.begun, self.totals.begun)).saturating_sub(self.outbox.tracked);
            shared.lose(Loss::AgentDown, last.time, ended + since(last.refused, self.totals.refused));
        }
        self.note_checkpoint(shared);
        Ok(())
    }

    fn recount(&mut self, missed_since: Option<i64>, shared: &Shared) -> anyhow::Result<()> {
        self.read(shared);
        (self.outbox.tracked, self.outbox.missed_since) = (0, missed_since);
        let (start, is_first) = (Instant::now(), self.counted.is_none());
        let mut gone = std::mem::take(&mut self.outbox.silent);
        self.tracker.recount(|event| {
            match event {
                Event::Found(flow @ Flow { start: None, .. }) => {
                    let new = || is_first.then(|| shared.describe(Kind::Found, flow, None));
                    let known = gone.remove(&flow.key()).or_else(new);
                    self.outbox.silent.extend(known.map(|entry| (flow.key(), Entry { flow, ..entry })));
                }
                Event::Ended(flow) => drop(gone.remove(&flow.key())),
                _ => {}
            }
            self.outbox.take(event, shared);
        })?;
        for entry in gone.into_values() {
            let flow = Flow { end: entry.flow.end.or(Some(now())), ..entry.flow };
            self.outbox.push(Entry { kind: Kind::Ended, flow, ..entry }, shared);
        }
        self.outbox.send(shared);
        (self.counted, self.blind_since) = (Some((Instant::now(), start.elapsed())), None);
        Ok(())
    }

    fn check(&mut self, shared: &Shared) -> anyhow::Result<()> {
        let (_, since) = std::mem::replace(&mut self.checked, (Instant::now(), now()));
        self.tracker.follow_table_size()?;
        let old = std::mem::replace(&mut self.totals, self.tracker.totals()?);
        let dropped = self.totals.dropped_events.saturating_sub(old.dropped_events);
        shared.lose(Loss::Overload, since, dropped);
        shared.lose(
            Loss::TooManyRefusals,
            since,
            self.totals.untold_refusals.saturating_sub(old.untold_refusals),
        );
        self.blind_since = self.blind_since.or((dropped > 0).then_some(since));
        let is_due = |(time, length): (Instant, Duration)| match self.blind_since {
            Some(_) => time.elapsed() >= RECOUNT_PAUSE,
            None => !self.outbox.silent.is_empty() && time.elapsed() >= length * LISTING_REST,
        };
        if self.counted.is_some_and(is_due) {
            self.recount(self.blind_since.or(Some(now())), shared)?;
        }
        self.read(shared);
        self.note_checkpoint(shared);
        Ok(())
    }

    fn note_checkpoint(&self, shared: &Shared) {
        let time = self.blind_since.unwrap_or(self.checked.1);
        let Totals { begun, refused, .. } = self.totals;
        let checkpoint = Checkpoint { time, begun, tracked: self.outbox.tracked, refused };
        shared.writer.iter().for_each(|writer| writer.note(checkpoint));
    }
}

impl Outbox {
    fn take(&mut self, event: Event, shared: &Shared) {
        let (kind, flow, tunnel) = match event {
            Event::Began(flow) => (Kind::Began, flow, None),
            Event::Found(flow) => (Kind::Found, flow, None),
            Event::Ended(flow) => (Kind::Ended, flow, None),
            Event::Refused { flow, reason, tunnel } => (Kind::Refused(reason), flow, Some(tunnel)),
        };
        let entry = shared.describe(kind, flow, tunnel);
        match kind {
            Kind::Began | Kind::Found => self.tracked += 1,
            Kind::Ended => {
                self.tracked = self.tracked.saturating_sub(1);
                self.silent.remove(&flow.key());
            }
            Kind::Refused(_) => {
                if let Some(notice) = Notice::of(&entry).filter(|notice| self.throttle.allows(notice)) {
                    let _ = shared.notices.try_send(notice);
                }
            }
        }
        let is_known = kind == Kind::Found && flow.start < self.missed_since;
        if !is_known && kind != Kind::Refused(Refusal::BandwidthLimit) {
            self.push(entry, shared);
        }
    }

    fn push(&mut self, entry: Entry, shared: &Shared) {
        self.entries.push(entry);
        if self.entries.len() >= BATCH {
            self.send(shared);
        }
    }

    fn send(&mut self, shared: &Shared) {
        if self.entries.is_empty() {
            return;
        }
        let batch: Arc<[Entry]> = self.entries.drain(..).collect();
        RECORDS.add([], batch.len() as u64);
        shared.writer.iter().for_each(|writer| writer.write(&batch));
        shared.log.iter().for_each(|log| log.write(&batch));
    }
}

impl Shared {
    /// A refused connection has no translation, and is known by its tunnel.
    pub(super) fn describe(&self, kind: Kind, flow: Flow, tunnel: Option<u16>) -> Entry {
        let directory = lock(&self.directory);
        let holder = directory.holder(flow.pod.ip()).map(|(holder, _)| holder);
        let exit = tunnel
            .map_or_else(|| directory.exit_with(flow.translated.ip()), |port| directory.exit_of_tunnel(port));
        let with_names = holder.filter(|_| exit.is_some_and(|exit| exit.has_names));
        let name = with_names.and_then(|holder| self.names.find(holder, *flow.destination.ip()));
        Entry { kind, flow, pod: holder.map(|holder| Arc::clone(&holder.pod)), exit: exit.cloned(), name }
    }

    fn lose(&self, loss: Loss, since: i64, count: u64) {
        if count > 0 {
            loss.count(count);
            self.writer.iter().for_each(|writer| writer.lose(since, count));
        }
    }
}
