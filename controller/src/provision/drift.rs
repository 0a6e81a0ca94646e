//! Tells a repair from the work that a new spec or a new machine brings. Only metrics depend on it.

use std::collections::{BTreeMap, BTreeSet};

use super::ledger::Ledger;
use super::plan::{Change, Planner};
use super::{Node, Stage};
use crate::azure::ResourceId;

#[derive(Default)]
pub struct Drift {
    pool: (BTreeSet<ResourceId>, Vec<Node>),
    /// By UID, the generation at which each gateway needed nothing of the pool as it is now.
    settled: BTreeMap<String, Option<i64>>,
}

impl Drift {
    pub fn observe(&mut self, planner: &Planner, changes: &[Change], ledger: &Ledger) {
        let members = planner.world.pool.members.iter().map(|member| member.carrier.id.clone());
        let pool = (members.collect(), planner.nodes.to_vec());
        let mut before = std::mem::take(&mut self.settled);
        if pool != self.pool {
            self.pool = pool;
            before.clear();
        }
        for tenant in planner.tenants.iter().filter(|tenant| tenant.service().is_some()) {
            let gateway = &tenant.gateway;
            let needs_nothing = || {
                changes.iter().all(|change| !change.gateways.contains(&gateway.uid))
                    && ledger
                        .record(gateway)
                        .is_some_and(|record| Stage::ALL.iter().all(|stage| record.holds(*stage)))
            };
            if before.get(&gateway.uid) == Some(&gateway.generation) || needs_nothing() {
                self.settled.insert(gateway.uid.clone(), gateway.generation);
            }
        }
    }

    /// A write that a new gateway needs too may only seem to be for the others.
    pub fn is_repair(&self, change: &Change) -> bool {
        !change.gateways.is_empty() && change.gateways.iter().all(|uid| self.settled.contains_key(uid))
    }
}
