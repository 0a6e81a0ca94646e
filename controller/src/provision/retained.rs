//! The loop for public sources that are in no pool: it keeps their tags and their records true, and deletes
//! the prefixes that are released. No other code deletes a prefix.

use std::collections::BTreeSet;
use std::sync::Arc;

use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};

use super::attempts::{Attempts, RETRIES};
use super::lookups::survey;
use super::owner::{Owner, users_of};
use super::placement::{Placement, Role};
use super::placements::Placements;
use super::plan::{Action, Change, Phase};
use super::rediscovery::rediscover;
use super::snapshot::read_prefixes;
use super::store::Edit;
use super::worker::{Order, WATCH_INTERVAL, apply};
use super::{Intent, Settings, Shared, Stage};
use crate::azure::view::{PublicIpPrefix, Resource};
use crate::azure::{Collection, Error, Write};

pub async fn run(
    shared: Arc<Shared>,
    intent: watch::Receiver<Intent>,
    mut orders: watch::Receiver<Vec<Order>>,
) {
    let (mut attempts, mut writes) = (Attempts::default(), JoinSet::new());
    let (mut has_surveyed, mut failures) = (false, 0);
    loop {
        orders.mark_unchanged();
        let started = Instant::now();
        has_surveyed = has_surveyed || survey_at_start(&shared).await.is_ok();
        let pause = match round(&shared, &intent, &attempts).await {
            Ok(changes) => {
                failures = 0;
                for change in attempts.start(&changes, Instant::now()) {
                    writes.spawn(apply(Arc::clone(&shared), change));
                }
                let is_waiting =
                    changes.iter().any(|change| change.blocked && !attempts.is_writing(&change.target));
                if is_waiting { WATCH_INTERVAL } else { shared.settings.sync_interval }
            }
            Err(error) => {
                tracing::warn!("cannot look after the retained prefixes: {error:#}");
                failures += 1;
                let advised = error.downcast_ref::<Error>().and_then(|error| error.retry_after);
                tokio::time::sleep(
                    RETRIES
                        .pause_after(failures)
                        .min(shared.settings.sync_interval)
                        .max(advised.unwrap_or_default()),
                )
                .await;
                continue;
            }
        };
        let next = started + pause.min(shared.settings.sync_interval);
        tokio::select! {
            biased;
            changed = orders.changed() => if changed.is_err() { return },
            Some(Ok((target, result))) = writes.join_next() => drop(attempts.finish(&target, result, Instant::now())),
            () = sleep_until(attempts.next_retry(started).map_or(next, |retry| retry.min(next))) => {}
        }
    }
}

/// So that a rebuilt cluster lists what its predecessor left. A cluster that has its records spends one call on it.
async fn survey_at_start(shared: &Shared) -> anyhow::Result<()> {
    let (arm, settings) = (&shared.arm, &shared.settings);
    let has_records = !shared.store.lock().await.placements.0.is_empty();
    let prefixes = match has_records {
        true => arm.list(Collection::Prefixes(settings.prefix_group(&arm.config))).await?,
        false => survey(arm, settings).await?,
    };
    rediscover(shared, &prefixes).await
}

/// Reads the prefixes, brings their placements up to date, and returns the writes that they need.
pub async fn round(
    shared: &Shared,
    intent: &watch::Receiver<Intent>,
    attempts: &Attempts,
) -> anyhow::Result<Vec<Change>> {
    let unplaced =
        |all: &Placements| Vec::from_iter(all.iter().filter(|placement| placement.site.is_none()).cloned());
    let before = unplaced(&shared.store.lock().await.placements);
    let ids = BTreeSet::from_iter(before.iter().filter_map(Placement::prefix_id).cloned());
    let mut read = read_prefixes(&shared.arm, ids.clone(), &ids).await?;
    // A listing can be old, and what is about to be deleted or spared must be judged as it is.
    for id in before
        .iter()
        .filter(|placement| placement.role == Role::Released && ids.len() > 1)
        .filter_map(Placement::prefix_id)
    {
        read.remove(id);
        read.extend(read_prefixes(&shared.arm, [id.clone()].into(), &ids).await?);
    }

    let mut deleted = BTreeSet::new();
    for id in before.iter().filter_map(Placement::nat_gateway_id) {
        // One that cannot be read is asked about again.
        if let Ok(None) = shared.arm.get::<()>(id).await {
            deleted.insert(id);
        }
    }

    let mut state = shared.store.lock().await;
    let mut changes = Vec::new();
    let is_as_read = |now: &Placement| before.iter().any(|then| (&then.id, then.role) == (&now.id, now.role));
    for placement in unplaced(&state.placements).into_iter().filter(is_as_read) {
        let gone = || placement.nat_gateway_id().filter(|id| deleted.contains(id));
        let Some(id) = placement.prefix_id().or_else(gone) else { continue };
        let (mut edited, mut failure) = (placement.clone(), attempts.error(id));
        match read.get(id) {
            None => {
                state.apply(Edit::Forget(placement.id.clone())).await?;
                shared.store.changed.notify_one();
                continue;
            }
            Some(Err(error)) => failure = Some(error),
            Some(Ok(found)) => {
                let is_busy = found.state.is_unsettled() || attempts.is_writing(id);
                let write = reconcile(
                    &mut edited,
                    found,
                    is_busy,
                    &state.placements,
                    &intent.borrow(),
                    &shared.settings,
                );
                changes.extend(write.map(|write| Change {
                    target: id.clone(),
                    phase: Phase::Discard,
                    action: Action::Write(write),
                    blocked: is_busy,
                    placements: [placement.id.clone()].into(),
                }));
            }
        }
        edited.observed.conditions =
            failure.map(|error| (Stage::Accepted, error.condition())).into_iter().collect();
        if edited != placement {
            state.apply(edited.into()).await?;
            shared.store.changed.notify_one();
        }
    }
    // A gateway that names a prefix may have come while the records were being stored.
    changes.retain(|change| {
        let placement = change.placements.first().and_then(|id| state.placements.0.get(id));
        placement
            .is_some_and(|placement| placement.role != Role::Released || !intent.borrow().asks_for(placement))
    });
    Ok(changes)
}

/// Brings the placement in line with its prefix, and returns the write that the prefix needs.
fn reconcile(
    placement: &mut Placement,
    found: &Resource<PublicIpPrefix>,
    is_busy: bool,
    all: &Placements,
    intent: &Intent,
    settings: &Settings,
) -> Option<Write> {
    let prefix = placement.public.clone().filter(|prefix| prefix.managed)?;
    if all.siblings(placement).next().is_some() {
        return None;
    }
    placement.observed.used_by = users_of(found);
    if let Some(range) = found.range {
        placement.addresses = range.to_string();
    }
    if placement.role == Role::Released {
        let is_wanted =
            !prefix.may_be_deleted() || intent.asks_for(placement) || !placement.observed.used_by.is_empty();
        if is_wanted && !is_busy {
            *placement = placement.with_role(Role::Retained, settings.clock.now());
            return None;
        }
        return Some(Write::delete(prefix.id, found.document.tree()));
    }

    let owner = all.wanted_tags(placement, settings)?;
    let tags = owner.tags(prefix.tagged.as_ref(), Some(found), &settings.tags);
    if !tags.are_on(found) {
        return Some(tags.rewrite(prefix.id, found.document.tree()));
    }
    // Ours, or those of a cluster that has taken the prefix on since.
    let tagged = Owner::tagged_on(found)?;
    (placement.owner, placement.serial) = (tagged.gateway.clone(), tagged.serial);
    let managed = settings.cluster.is(&tagged.cluster);
    placement.public = Some(super::placement::PublicSource { managed, tagged: Some(tagged), ..prefix });
    None
}
