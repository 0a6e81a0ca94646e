//! Binds gateways to placements, and keeps a worker running for each pool that has any.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use egress_common::api::PoolReference;
use egress_common::ids::GatewayUid;
use egress_common::tasks::TASKS;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until, timeout};

use super::binding::{Binder, Step};
use super::lookups::{Lookups, Question};
use super::placement::Placement;
use super::rediscovery::rediscover;
use super::store::{Edit, Outcome, State};
use super::unrecorded_pools::PoolListing;
use super::worker::{self, Assignment, Order};
use super::{Intent, Shared, retained};

/// Gateways that are applied together should share their writes, so changes get time to settle.
const QUIET_PERIOD: Duration = Duration::from_millis(750);
/// Applying a hundred can take this long, and one more write of the load balancer takes far longer.
const LONGEST_SETTLING: Duration = Duration::from_secs(30);
const RETRY_INTERVAL: Duration = Duration::from_secs(2);
/// Far more steps or passes than any gateway needs. A fault in the rules must not spin for ever.
const MAX_STEPS: usize = 64;

/// What the workers are to do.
#[derive(Default)]
pub struct Work {
    pub pools: BTreeMap<PoolReference, Assignment>,
    /// The prefixes that are in no pool.
    pub unplaced: Vec<Order>,
    /// How soon the dispatcher has to look again.
    pause: Duration,
}

pub async fn run(shared: Arc<Shared>, mut intent: watch::Receiver<Intent>) {
    let (mut lookups, mut listing) = (Lookups::default(), PoolListing::default());
    let mut workers: BTreeMap<PoolReference, watch::Sender<Assignment>> = BTreeMap::new();
    let mut tasks = JoinSet::new();
    let unplaced = watch::Sender::default();
    loop {
        let current = intent.borrow_and_update().clone();
        let mut work = dispatch(&shared, &current, &mut lookups).await;
        let unrecorded = shared.store.lock().await.unrecorded_pools.clone();
        for pool in listing.find(&shared.arm, &unrecorded).await {
            if work.pools.keys().all(|other| other.id != pool.id) {
                work.pools.insert(pool, Assignment { orders: Vec::new(), nodes: current.nodes.clone() });
            }
        }
        while let Some(ended) = tasks.try_join_next() {
            if let Err(error) = ended {
                tracing::error!(%error, "a worker has crashed");
            }
        }
        workers.retain(|pool, sender| work.pools.contains_key(pool) && !sender.is_closed());
        for (pool, assignment) in work.pools {
            if let Some(sender) = workers.get(&pool) {
                replace(sender, assignment);
            } else {
                let (sender, receiver) = watch::channel(assignment);
                tasks.spawn(worker::run(Arc::clone(&shared), pool.clone(), receiver));
                workers.insert(pool, sender);
            }
        }
        replace(&unplaced, work.unplaced);
        if unplaced.is_closed() {
            tasks.spawn(retained::run(Arc::clone(&shared), intent.clone(), unplaced.subscribe()));
        }

        let next = Instant::now() + work.pause;
        tokio::select! {
            biased;
            changed = intent.changed() => {
                if changed.is_err() {
                    return;
                }
                let quiet = async { while let Ok(Ok(())) = timeout(QUIET_PERIOD, intent.changed()).await {} };
                let _ = timeout(LONGEST_SETTLING, quiet).await;
            }
            () = shared.store.changed.notified() => {}
            () = sleep_until(lookups.next_retry().map_or(next, |retry| retry.min(next))) => {}
        }
    }
}

fn replace<T: PartialEq>(sender: &watch::Sender<T>, new: T) {
    sender.send_if_modified(|old| std::mem::replace(old, new) != *old);
}

pub async fn dispatch(shared: &Shared, intent: &Intent, lookups: &mut Lookups) -> Work {
    let _step = TASKS.step("dispatcher");
    lookups.expire();
    let mut state = shared.store.lock().await;
    state.track(intent);
    let repaired = state.repair(intent).await;
    drop(state);

    let mut pass = Pass { shared, intent, questions: BTreeSet::new(), has_edited: false, has_failed: false };
    pass.check(repaired);
    for _ in 0..MAX_STEPS {
        pass.has_edited = false;
        pass.run(lookups).await;
        let questions = std::mem::take(&mut pass.questions);
        if questions.is_empty() && (!pass.has_edited || pass.has_failed) {
            break;
        }
        let surveyed = lookups.ask(&shared.arm, &shared.settings, questions).await;
        if !pass.check(rediscover(shared, &surveyed).await) {
            // A prefix that it found but did not store would be replaced.
            lookups.survey = None;
            break;
        }
    }

    let state = shared.store.lock().await;
    let binder = pass.binder(&state, lookups);
    let until_deadline = binder.next_deadline().map(|time| time.duration_since(binder.now).unsigned_abs());
    let usual = if pass.has_failed { RETRY_INTERVAL } else { shared.settings.sync_interval };
    Work { pause: until_deadline.map_or(usual, |wait| wait.min(usual)), ..assign(shared, &state, intent) }
}

/// Takes every step that needs no more answers from Azure.
struct Pass<'a> {
    shared: &'a Shared,
    intent: &'a Intent,
    questions: BTreeSet<Question>,
    has_edited: bool,
    /// The API server refused a write.
    has_failed: bool,
}

impl Pass<'_> {
    fn binder<'s>(&'s self, state: &'s State, lookups: &'s Lookups) -> Binder<'s> {
        let (config, settings) = (&self.shared.arm.config, &self.shared.settings);
        Binder {
            config,
            settings,
            intent: self.intent,
            placements: &state.placements,
            lookups,
            now: settings.clock.now(),
        }
    }

    async fn run(&mut self, lookups: &Lookups) {
        // A gateway that comes back must find its predecessor's placement retained.
        if !self.for_each_placement(lookups, |binder, placement| binder.tidy(placement)).await {
            return;
        }
        for gateway in &self.intent.gateways {
            let mut state = self.shared.store.lock().await;
            let settled = self.settle(&mut state, lookups, &gateway.uid).await;
            self.check(settled.map_err(|error| error.context(gateway.key.to_string())));
        }
        self.for_each_placement(lookups, |binder, placement| binder.answer_release(placement)).await;
    }

    /// Says whether every edit was stored.
    async fn for_each_placement(
        &mut self,
        lookups: &Lookups,
        decide: fn(&Binder, &Placement) -> Option<Edit>,
    ) -> bool {
        let mut state = self.shared.store.lock().await;
        for id in Vec::from_iter(state.placements.0.keys().cloned()) {
            for _ in 0..MAX_STEPS {
                let placement = state.placements.0.get(&id);
                let Some(edit) =
                    placement.and_then(|placement| decide(&self.binder(&state, lookups), placement))
                else {
                    break;
                };
                self.has_edited = true;
                if !self.check(state.apply(edit).await) {
                    return false;
                }
            }
        }
        true
    }

    async fn settle(&mut self, state: &mut State, lookups: &Lookups, uid: &GatewayUid) -> anyhow::Result<()> {
        for _ in 0..MAX_STEPS {
            let Some(entry) = state.gateways.get(uid).filter(|entry| !entry.finished) else { return Ok(()) };
            let generation = entry.gateway.generation;
            let outcome = match self.binder(state, lookups).next_step(entry) {
                Step::Edit(edit) => {
                    self.has_edited = true;
                    state.apply(edit).await?;
                    continue;
                }
                Step::Imported => {
                    state.gateways.get_mut(uid).into_iter().for_each(|entry| entry.unimported = None);
                    continue;
                }
                Step::Ask(questions) => {
                    self.questions.extend(questions);
                    return Ok(());
                }
                Step::Finish => return state.finish(uid).await,
                Step::Refuse(stage, condition) => {
                    Outcome { generation, wanted: None, conditions: [(stage, condition)].into() }
                }
                Step::Rest(wanted, conditions) => Outcome { generation, wanted, conditions },
            };
            state.gateways.get_mut(uid).into_iter().for_each(|entry| entry.outcome = Some(outcome.clone()));
            return state.publish(uid).await;
        }
        anyhow::bail!("its placements do not settle")
    }

    /// Says whether it succeeded.
    fn check(&mut self, stored: anyhow::Result<()>) -> bool {
        if let Err(error) = &stored {
            tracing::warn!("cannot record a gateway's state: {error:#}");
            self.has_failed = true;
        }
        stored.is_ok()
    }
}

fn assign(shared: &Shared, state: &State, intent: &Intent) -> Work {
    let age =
        BTreeMap::from_iter(intent.gateways.iter().enumerate().map(|(index, gateway)| (&gateway.uid, index)));
    let mut placements = Vec::from_iter(state.placements.iter());
    placements.sort_by_key(|placement| placement.gateway_uid.as_ref().and_then(|uid| age.get(uid)));
    let mut work = Work::default();
    for placement in placements {
        let outcome =
            placement.gateway_uid.as_ref().and_then(|uid| state.gateways.get(uid)?.outcome.as_ref());
        let outcome = outcome.filter(|outcome| outcome.wanted.as_ref() == Some(&placement.id));
        let order = Order::of(placement, &state.placements, outcome.and_then(|outcome| outcome.generation));
        match &placement.site {
            None => work.unplaced.push(order),
            Some(site) if site.stranded(&shared.arm.config).is_some() => {}
            Some(site) => {
                let blank = || Assignment { orders: Vec::new(), nodes: intent.nodes.clone() };
                work.pools.entry(site.pool.clone()).or_insert_with(blank).orders.push(order);
            }
        }
    }
    work
}
