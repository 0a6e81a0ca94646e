//! Which of a pool's changes are running, which must wait, and which may start now.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use egress_common::ids::PlacementId;
use egress_model::backoff::Backoff;
use tokio::time::Instant;

use super::plan::{Change, Phase};
use crate::azure::{Error, ResourceId};

/// How long other changes wait for one that they could share a write with, or collide with.
const PATIENCE: Duration = Duration::from_secs(90);
/// By the number of failures in a row, so that the first is followed by one second.
pub const RETRIES: Backoff = Backoff::new(Duration::from_millis(500), Duration::from_secs(120));
/// A change of source takes two good writes. More in a row means that something undoes them.
const FREE_WRITES: u32 = 4;
/// By then the backoff is at its longest.
const LASTING_FAILURES: u32 = 8;

#[derive(Default)]
pub struct Attempts(BTreeMap<ResourceId, Attempt>);

#[derive(Default)]
struct Attempt {
    running: Option<Running>,
    /// Since the target last needed nothing.
    count: u32,
    failures: u32,
    not_before: Option<Instant>,
    error: Option<Error>,
}

struct Running {
    phase: Phase,
    since: Instant,
    placements: BTreeSet<PlacementId>,
}

impl Attempts {
    /// Picks the changes to start, and counts them as running.
    pub fn start(&mut self, changes: &[Change], now: Instant) -> Vec<Change> {
        self.0.retain(|target, attempt| {
            attempt.running.is_some() || changes.iter().any(|change| change.target == *target)
        });
        let is_due = |change: &&Change| {
            let attempt = self.0.get(&change.target);
            !change.blocked
                && attempt.is_none_or(|attempt| {
                    attempt.running.is_none() && attempt.not_before.is_none_or(|time| time <= now)
                })
        };
        let due: Vec<_> = changes.iter().filter(is_due).collect();
        // One that has failed before or is taking too long holds nothing else up.
        let is_promising = |attempt: &Attempt| attempt.error.is_none();
        let awaited = |phase: Phase| {
            self.0
                .values()
                .filter(|attempt| is_promising(attempt))
                .filter_map(|attempt| attempt.running.as_ref())
                .any(|running| running.phase == phase && now < running.since + PATIENCE)
        };
        let first_try = |phase: Phase| {
            due.iter()
                .any(|change| change.phase == phase && self.0.get(&change.target).is_none_or(is_promising))
        };

        let preparing = awaited(Phase::Prepare) || first_try(Phase::Prepare);
        let model_starts = !preparing
            && !self.is_running(Phase::Machine)
            && due.iter().any(|change| change.phase == Phase::Model);
        let model_runs =
            self.running().any(|running| running.phase == Phase::Model && now < running.since + 4 * PATIENCE);
        let started: Vec<Change> = due
            .iter()
            .filter(|change| match change.phase {
                Phase::Prepare | Phase::Discard => true,
                Phase::Model => model_starts,
                Phase::Machine => !(preparing || model_starts || model_runs),
            })
            .map(|change| (*change).clone())
            .collect();
        for change in &started {
            let attempt = self.0.entry(change.target.clone()).or_default();
            attempt.running =
                Some(Running { phase: change.phase, since: now, placements: change.placements.clone() });
            attempt.count += 1;
        }
        started
    }

    /// Returns the phase that the change was in.
    pub fn finish(&mut self, target: &ResourceId, result: Result<(), Error>, now: Instant) -> Option<Phase> {
        let attempt = self.0.get_mut(target)?;
        let delay = match result {
            Ok(()) => {
                (attempt.error, attempt.failures) = (None, 0);
                attempt
                    .count
                    .checked_sub(FREE_WRITES)
                    .map_or(Duration::ZERO, |extra| RETRIES.pause_after(extra))
            }
            Err(error) => {
                attempt.failures += 1;
                let delay = RETRIES.pause_after(attempt.failures).max(error.retry_after.unwrap_or_default());
                if !error.is_lost_race() || attempt.failures > FREE_WRITES {
                    attempt.error = Some(error);
                }
                delay
            }
        };
        attempt.not_before = Some(now + delay);
        attempt.running.take().map(|running| running.phase)
    }

    fn running(&self) -> impl Iterator<Item = &Running> {
        self.0.values().filter_map(|attempt| attempt.running.as_ref())
    }

    pub fn is_running(&self, phase: Phase) -> bool {
        self.running().any(|running| running.phase == phase)
    }

    pub fn is_running_for(&self, placement: &PlacementId) -> bool {
        self.running().any(|running| running.placements.contains(placement))
    }

    pub fn is_writing(&self, target: &ResourceId) -> bool {
        self.0.get(target).is_some_and(|attempt| attempt.running.is_some())
    }

    pub fn keeps_failing(&self, target: &ResourceId) -> bool {
        self.0.get(target).is_some_and(|attempt| attempt.failures >= LASTING_FAILURES)
    }

    pub fn error(&self, target: &ResourceId) -> Option<&Error> {
        self.0.get(target)?.error.as_ref()
    }

    /// The targets whose last write was refused for what it said, with how often each has been tried.
    pub fn refusals(&self) -> BTreeMap<ResourceId, usize> {
        let refused =
            self.0.iter().filter(|(_, attempt)| attempt.error.as_ref().is_some_and(Error::is_refusal));
        refused.map(|(target, attempt)| (target.clone(), attempt.failures as usize)).collect()
    }

    /// When the first change that is backing off may start.
    pub fn next_retry(&self, after: Instant) -> Option<Instant> {
        let waiting = self.0.values().filter(|attempt| attempt.running.is_none());
        waiting.filter_map(|attempt| attempt.not_before).filter(|time| *time > after).min()
    }
}
