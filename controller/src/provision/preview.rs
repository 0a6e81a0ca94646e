//! What the controller would do, and what would stop it. The real dispatcher, admission and planner
//! run on one reading of Azure, with records that are never stored and a client that cannot write.

mod changes;
mod difference;
mod interruptions;
mod lasting;
mod lockdown;
mod pools;
mod roles;

use std::collections::BTreeMap;
use std::sync::Arc;

use async_trait::async_trait;
use changes::Changes;
use egress_common::api::{PoolReference, Reason};
use egress_common::conditions::Condition;
use egress_common::ids::PlacementId;
use egress_common::review::{Finding, Plan, Review, Unplanned};
use roles::Needs;
use tokio::sync::watch;

use super::attempts::Attempts;
use super::goal::Goal;
use super::lookups::{Lookups, survey};
use super::placement::{Placement, Role};
use super::plan::Planner;
use super::record::problem;
use super::reporter::Reporter;
use super::snapshot::Snapshot;
use super::store::{PlacementStore, State};
use super::worker::Worker;
use super::{
    Gateway, Intent, Record, Records, Settings, Shared, Stage, balancer, dispatch, rediscovery, retained,
};
use crate::azure::{Arm, Error};

const GATEWAY: &str = "gateway";

struct Unsaved(Arc<dyn Records>);

#[async_trait]
impl Records for Unsaved {
    fn placements(&self) -> Vec<Placement> {
        self.0.placements()
    }

    async fn save_placement(&self, _: &Placement) -> anyhow::Result<()> {
        Ok(())
    }

    async fn delete_placement(&self, _: &PlacementId) -> anyhow::Result<()> {
        Ok(())
    }

    fn load(&self, gateway: &Gateway) -> Record {
        self.0.load(gateway)
    }

    async fn save(&self, _: &Gateway, _: &Record, _: bool) -> anyhow::Result<()> {
        Ok(())
    }

    async fn finish(&self, _: &Gateway) -> anyhow::Result<()> {
        Ok(())
    }
}

struct Reading {
    snapshot: Result<Snapshot, Error>,
    goals: Vec<Goal>,
    ports: Arc<BTreeMap<String, u16>>,
}

pub async fn preview(arm: &Arm, settings: Settings, intent: &Intent, records: Arc<dyn Records>) -> Review {
    let arm = arm.read_only();
    let (writer, _) = balancer::Writer::new(arm.clone());
    let store = PlacementStore::new(Arc::new(Unsaved(Arc::clone(&records))));
    let shared = Arc::new(Shared { arm: arm.clone(), settings, writer, store });
    // What cannot be read here shows in the checks of the identity and its roles. Nothing is stored, so nothing else fails.
    let _ = rediscovery::rediscover(&shared, &survey(&arm, &shared.settings).await.unwrap_or_default()).await;
    let readings = read_pools(&shared, intent).await;

    let (mut pool_checks, mut changes, mut needs) = (Vec::new(), Changes::default(), Needs::default());
    let mut interruptions = Vec::new();
    for (pool, Reading { snapshot, goals, ports }) in &readings {
        let Ok(snapshot) = snapshot else { continue };
        let planner = Planner {
            config: &arm.config,
            settings: &shared.settings,
            pool_id: &pool.id,
            snapshot,
            nodes: &intent.nodes,
            goals,
            ports: Arc::clone(ports),
            refusals: BTreeMap::new(),
        };
        let planned = planner.plan();
        let reporter = Reporter { planner: &planner, changes: &planned, attempts: &Attempts::default() };
        for goal in goals {
            let (report, now) = (reporter.report(goal), shared.settings.clock.now());
            interruptions.extend(interruptions::check(snapshot, goal, &report.observed, &planned));
            let _ = shared.store.update(goal.id(), |placement| report.apply(goal, placement, now)).await;
        }
        changes.add(&planner, &planned);
        needs.add(&arm.config, &shared.settings, snapshot, goals);
        pool_checks.extend(pools::check(pool, snapshot, &intent.nodes, goals));
    }
    let snapshots: Vec<_> = readings.values().filter_map(|reading| reading.snapshot.as_ref().ok()).collect();
    pool_checks
        .extend(pools::check_unused(&arm, &shared.settings, &intent.nodes, &snapshots, &mut needs).await);
    let unplaced = retained::round(&shared, &watch::channel(intent.clone()).1, &Attempts::default()).await;

    let mut checks = roles::check(&arm, needs).await;
    checks.extend(pool_checks);
    checks.extend(interruptions);
    let state = shared.store.lock().await;
    changes.add_unplaced(&unplaced.unwrap_or_default(), &state.placements);
    checks.extend(lasting::check(&arm.config, &shared.settings, &state.placements));
    let mut unplanned = Vec::new();
    for gateway in &intent.gateways {
        let Some(record) = state.record(&gateway.uid) else { continue };
        checks.push(check_gateway(gateway, &records.load(gateway), &record, &state).about(&gateway.key));
        if let Some((Stage::AzureSynced | Stage::Accepted, Condition { reason, message, .. })) =
            problem(&record.conditions)
        {
            unplanned.push(Unplanned {
                gateway: gateway.key.to_string(),
                reason: reason.clone(),
                message: message.clone(),
            });
        }
    }
    Review { checks, plan: Plan { changes: changes.finish(&arm.config), unplanned } }
}

/// The first pass finds what the pools hold, and the second shows what follows from that.
async fn read_pools(shared: &Arc<Shared>, intent: &Intent) -> BTreeMap<PoolReference, Reading> {
    let mut lookups = Lookups::default();
    let mut readings = BTreeMap::<_, Reading>::new();
    for _ in 0..2 {
        let mut earlier = std::mem::take(&mut readings);
        for (pool, assignment) in dispatch::dispatch(shared, intent, &mut lookups).await.pools {
            let mut worker = Worker::new(Arc::clone(shared), pool.clone());
            let snapshot = match earlier.remove(&pool) {
                Some(reading) => reading.snapshot,
                None => worker.read(&assignment).await,
            };
            let (goals, ports) = match &snapshot {
                Ok(snapshot) => worker.take_in(&assignment, snapshot).await,
                Err(error) => {
                    worker.report_unreadable(&assignment, error).await;
                    Default::default()
                }
            };
            readings.insert(pool, Reading { snapshot, goals, ports: Arc::new(ports) });
        }
    }
    readings
}

fn check_gateway(gateway: &Gateway, stored: &Record, record: &Record, state: &State) -> Finding {
    let bound = state
        .placements
        .bound_to(&gateway.uid)
        .filter(|placement| matches!(placement.role, Role::Next | Role::Current));
    let wanted = bound.max_by_key(|placement| placement.role == Role::Next);
    let (old, new) = (&stored.addresses, wanted.map_or("", |placement| &placement.addresses));
    if let Some((_, why)) = problem(&record.conditions) {
        Finding::failed(GATEWAY, why.clone())
    } else if gateway.deleting {
        Finding::ok(GATEWAY, "It is being deleted.")
    } else if old.is_empty() && new.is_empty() {
        Finding::ok(GATEWAY, "It can be set up.")
    } else if old.is_empty() {
        Finding::ok(GATEWAY, format!("It can be set up, with {new}."))
    } else if !same_addresses(old, new) {
        let new = if new.is_empty() { "new ones" } else { new };
        let message = format!("Its addresses would change from {old} to {new}.");
        Finding::failed(GATEWAY, Condition::no(Reason::AddressesWouldChange, message))
    } else {
        Finding::ok(GATEWAY, format!("It keeps {old}."))
    }
}

/// kube-egress-gateway lists private addresses in an order of its own.
fn same_addresses(a: &str, b: &str) -> bool {
    let within = |a: &str, b: &str| a.split(',').all(|address| b.split(',').any(|other| other == address));
    within(a, b) && within(b, a)
}
