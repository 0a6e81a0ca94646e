//! The records, shared by the dispatcher and all workers. It lets only one pool hold a gateway,
//! and only one gateway hold a prefix.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::{Context, ensure};
use egress_common::api::PoolReference;
use tokio::sync::Notify;

use super::{Gateway, Record, Records};
use crate::azure::Config;

pub struct Ledger {
    records: Arc<dyn Records>,
    /// By gateway UID.
    entries: Mutex<BTreeMap<String, Entry>>,
    /// Checking a claim and storing it must be one step.
    writing: tokio::sync::Mutex<()>,
    /// Something that the dispatcher's decisions rest on has changed.
    pub reassign: Notify,
}

#[derive(Clone, Debug, Default)]
pub struct Entry {
    pub record: Record,
    /// A pool that has agreed to take the gateway over, and the generation that it agreed to.
    pub approved_move: Option<(PoolReference, Option<i64>)>,
    pub finished: bool,
    /// A write failed, and so may or may not have been stored.
    unsure: bool,
}

impl Ledger {
    pub fn new(records: Arc<dyn Records>) -> Self {
        Self { records, entries: Mutex::default(), writing: Default::default(), reassign: Notify::new() }
    }

    fn entries(&self) -> MutexGuard<'_, BTreeMap<String, Entry>> {
        self.entries.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Loads new gateways, forgets those that have gone, and returns everything.
    pub fn track(&self, gateways: &[Gateway], config: &Config) -> BTreeMap<String, Entry> {
        let mut entries = self.entries();
        let mut known = std::mem::take(&mut *entries);
        for gateway in gateways {
            let load = || Entry {
                record: adopt(self.records.load(gateway), gateway, config),
                unsure: true,
                ..Entry::default()
            };
            entries.insert(gateway.uid.clone(), known.remove(&gateway.uid).unwrap_or_else(load));
        }
        entries.clone()
    }

    pub fn record(&self, gateway: &Gateway) -> Option<Record> {
        self.entries().get(&gateway.uid).filter(|entry| !entry.finished).map(|entry| entry.record.clone())
    }

    /// Applies `edit`, unless a pool other than `acting_for` holds the gateway.
    /// The dispatcher, and a pool that is only being considered, act for none.
    pub async fn update(
        &self,
        gateway: &Gateway,
        acting_for: Option<&PoolReference>,
        edit: impl FnOnce(&mut Record),
    ) -> anyhow::Result<Record> {
        let _turn = self.writing.lock().await;
        let entry = self.entries().get(&gateway.uid).filter(|entry| !entry.finished).cloned();
        let Entry { record: old, unsure, .. } = entry.context("the gateway has gone")?;
        ensure!(
            acting_for.is_none() || old.pool.is_none() || old.pool.as_ref() == acting_for,
            "another pool holds the gateway"
        );
        let mut new = old.clone();
        edit(&mut new);
        for prefix in new.claimed_prefixes.difference(&old.claimed_prefixes) {
            let taken = self.entries().values().any(|other| other.record.claimed_prefixes.contains(prefix));
            ensure!(!taken, "another gateway holds {prefix}");
        }
        let saved = self.records.save(gateway, &new, unsure || new != old).await;
        if let Some(entry) = self.entries().get_mut(&gateway.uid) {
            entry.unsure = saved.is_err();
            if saved.is_ok() {
                entry.record = new.clone();
            }
        }
        saved?;
        if (&old.pool, &old.claimed_prefixes) != (&new.pool, &new.claimed_prefixes) {
            self.reassign.notify_one();
        }
        Ok(new)
    }

    pub fn approve_move(&self, gateway: &Gateway, to: &PoolReference) {
        if let Some(entry) = self.entries().get_mut(&gateway.uid) {
            entry.approved_move = Some((to.clone(), gateway.generation));
        }
        self.reassign.notify_one();
    }

    /// Lets a deleted gateway go, unless a pool other than `released_by` has taken it meanwhile.
    pub async fn finish(&self, gateway: &Gateway, released_by: Option<&PoolReference>) -> anyhow::Result<()> {
        let _turn = self.writing.lock().await;
        let Some(record) = self.record(gateway) else { return Ok(()) };
        ensure!(record.pool.as_ref() == released_by, "a pool still holds the gateway");
        self.records.finish(gateway).await?;
        if let Some(entry) = self.entries().get_mut(&gateway.uid) {
            *entry = Entry { finished: true, ..Entry::default() };
        }
        self.reassign.notify_one();
        Ok(())
    }
}

/// kube-egress-gateway stored no claims, so they are inferred from what it did store.
fn adopt(mut record: Record, gateway: &Gateway, config: &Config) -> Record {
    if record.generation.is_none() && record.pool.is_none() && record.has_footprint() {
        let managed = gateway.managed_prefix(config);
        let named = gateway.named_prefix().filter(|_| !record.addresses.is_empty());
        record.claimed_prefixes.extend(named.into_iter().chain([managed.clone()]));
        record.managed_prefix = Some(managed);
    }
    record
}
