//! A watched copy of Kubernetes objects, which one malformed object cannot stop.

mod events;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Debug;
use std::time::Duration;

use events::Events;
use kube::core::DeserializeGuard;
use kube::runtime::watcher::{self, Event};
use kube::{Api, Resource};
use serde::de::DeserializeOwned;
use tokio::sync::broadcast::error::TryRecvError;
use tokio::sync::{broadcast, watch};
use tokio::time::{Instant, timeout_at};

use crate::key::Key;
use crate::listing::SMALL_PAGE;
use crate::quota::Quota;
use crate::tasks::TASKS;

const JOURNAL_LENGTH: usize = 64;
/// Objects that a quota refused are read again this long after room was made, so that deletions share a listing.
const RELISTING_DELAY: Duration = Duration::from_secs(10);

/// All the objects at one moment.
#[derive(Debug, PartialEq)]
pub struct Objects<T> {
    pub valid: BTreeMap<Key, T>,
    /// Objects that exist but cannot be read, or are past their namespace's quota, with the reason.
    /// They are unknown, not absent: whatever was made for them must be left alone.
    pub malformed: BTreeMap<Key, String>,
}

impl<T> Default for Objects<T> {
    fn default() -> Self {
        Self { valid: BTreeMap::new(), malformed: BTreeMap::new() }
    }
}

impl<T> Objects<T> {
    /// The valid ones of a namespace.
    pub fn within<'a>(&'a self, namespace: &'a str) -> impl Iterator<Item = (&'a Key, &'a T)> {
        self.valid.range(Key::new(namespace, "")..).take_while(move |(key, _)| key.namespace == namespace)
    }

    /// One of a namespace's malformed objects.
    pub fn first_malformed(&self, namespace: &str) -> Option<(&Key, &String)> {
        self.malformed.range(Key::new(namespace, "")..).next().filter(|(key, _)| key.namespace == namespace)
    }
}

impl<T: PartialEq> Objects<T> {
    /// Says whether that changed anything.
    fn insert(&mut self, key: Key, object: Result<Option<T>, String>) -> bool {
        match object {
            Ok(None) => self.remove(&key),
            Ok(Some(new)) => {
                let changed = self.valid.get(&key) != Some(&new);
                self.malformed.remove(&key);
                self.valid.insert(key, new);
                changed
            }
            Err(error) => {
                self.valid.remove(&key);
                self.malformed.insert(key, error.clone()) != Some(error)
            }
        }
    }

    fn remove(&mut self, key: &Key) -> bool {
        self.valid.remove(key).is_some() | self.malformed.remove(key).is_some()
    }
}

/// Which objects of a cache have changed, for a reader that has too many to look at them all.
pub struct Journal(broadcast::Receiver<Option<Key>>);

impl Journal {
    /// Since the last call. `None` if any may have.
    pub fn take(&mut self) -> Option<BTreeSet<Key>> {
        let mut keys = BTreeSet::new();
        loop {
            match self.0.try_recv() {
                Ok(Some(key)) => drop(keys.insert(key)),
                Err(TryRecvError::Empty) => return Some(keys),
                _ => {
                    self.0 = self.0.resubscribe();
                    return None;
                }
            }
        }
    }
}

/// Only ever shows complete listings. Each clone notices changes on its own.
pub struct Cache<T>(watch::Receiver<Objects<T>>);

impl<T> Clone for Cache<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T: PartialEq + Send + Sync + 'static> Cache<T> {
    /// Starts watching, and returns after the first complete listing. The watch ends with the last clone.
    ///
    /// Only what `project` returns is kept, and only a change in that counts as a change.
    pub async fn start<K>(
        api: Api<DeserializeGuard<K>>,
        config: watcher::Config,
        project: impl Fn(K) -> Option<T> + Send + 'static,
    ) -> Self
    where
        K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug + Send + 'static,
    {
        Self::start_with_journal(api, config, project).await.0
    }

    /// For a kind that tenants write.
    pub async fn start_within<K>(
        quota: Quota<K>,
        api: Api<DeserializeGuard<K>>,
        project: impl Fn(K) -> Option<T> + Send + 'static,
    ) -> Self
    where
        K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug + Send + 'static,
    {
        let read = move |object, within_quota: Result<(), String>| within_quota.map(|()| project(object));
        Self::start_with_excess(quota, api, read).await
    }

    /// The same, but `read` is also given the objects that are past the quota, with the reason. It must keep
    /// little of those.
    pub async fn start_with_excess<K>(
        quota: Quota<K>,
        api: Api<DeserializeGuard<K>>,
        read: impl Fn(K, Result<(), String>) -> Result<Option<T>, String> + Send + 'static,
    ) -> Self
    where
        K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug + Send + 'static,
    {
        Self::follow(Events::new(api, watcher::Config::default().page_size(SMALL_PAGE)), Some(quota), read)
            .await
            .0
    }

    pub async fn start_with_journal<K>(
        api: Api<DeserializeGuard<K>>,
        config: watcher::Config,
        project: impl Fn(K) -> Option<T> + Send + 'static,
    ) -> (Self, Journal)
    where
        K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug + Send + 'static,
    {
        Self::follow(Events::new(api, config), None, move |object, _| Ok(project(object))).await
    }

    async fn follow<K>(
        events: Events<DeserializeGuard<K>>,
        quota: Option<Quota<K>>,
        project: impl Fn(K, Result<(), String>) -> Result<Option<T>, String> + Send + 'static,
    ) -> (Self, Journal)
    where
        K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug + Send + 'static,
    {
        let (sender, mut receiver) = watch::channel(Objects::default());
        let (journal, entries) = broadcast::channel(JOURNAL_LENGTH);
        let readers = sender.clone();
        TASKS.spawn_finite("watch", async move {
            tokio::select! {
                () = follow(events, quota, project, sender, journal) => {}
                () = readers.closed() => {}
            }
        });
        wait_for_change(&mut receiver).await;
        (Self(receiver), Journal(entries))
    }

    /// Holds up the watch while it lives, so drop it before any `.await`.
    pub fn read(&self) -> watch::Ref<'_, Objects<T>> {
        self.0.borrow()
    }

    /// Waits until the objects differ from when this last returned.
    pub async fn changed(&mut self) {
        wait_for_change(&mut self.0).await;
    }
}

async fn wait_for_change<T>(receiver: &mut watch::Receiver<T>) {
    if receiver.changed().await.is_err() {
        // The watch ends only when the runtime does.
        std::future::pending::<()>().await;
    }
}

async fn follow<K, T: PartialEq>(
    mut events: Events<DeserializeGuard<K>>,
    mut quota: Option<Quota<K>>,
    project: impl Fn(K, Result<(), String>) -> Result<Option<T>, String>,
    sender: watch::Sender<Objects<T>>,
    journal: broadcast::Sender<Option<Key>>,
) where
    K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug + Send + 'static,
{
    let read = move |mut object: DeserializeGuard<K>, quota: &mut Option<Quota<K>>| {
        let key = Key::of(object.meta());
        object.meta_mut().managed_fields = None;
        let object = object.0.map_err(|invalid| invalid.error).and_then(|object| {
            let within_quota = quota.as_mut().map_or(Ok(()), |quota| quota.admit(&object));
            project(object, within_quota)
        });
        if let Err(error) = &object {
            tracing::warn!(kind = %K::kind(&()), %key, error, "ignoring an object");
        }
        (key, object)
    };
    let noting = |key: Option<Key>, changed: bool| {
        if changed {
            // Most caches have no reader for it.
            let _ = journal.send(key);
        }
        changed
    };
    let mut listing = Objects::default();
    let (mut listed_before, mut relist_at) = (false, None);
    loop {
        let event = match relist_at {
            Some(time) => timeout_at(time, events.next()).await.ok(),
            None => Some(events.next().await),
        };
        match event {
            None => {
                relist_at = None;
                events.list_again();
            }
            Some(Event::Init) => {
                listing = Objects::default();
                quota.iter_mut().for_each(Quota::clear);
            }
            Some(Event::InitApply(object)) => {
                let (key, object) = read(object, &mut quota);
                listing.insert(key, object);
            }
            Some(Event::InitDone) => {
                sender.send_if_modified(|objects| {
                    let changed = !listed_before || *objects != listing;
                    *objects = std::mem::take(&mut listing);
                    noting(None, changed)
                });
                listed_before = true;
            }
            Some(Event::Apply(object)) => {
                let usage =
                    |quota: &Option<Quota<K>>, key: &Key| quota.as_ref()?.usage_if_full(&key.namespace);
                let before = usage(&quota, &Key::of(object.meta()));
                let (key, object) = read(object, &mut quota);
                if before.zip(usage(&quota, &key)).is_some_and(|(before, after)| after < before) {
                    relist_at.get_or_insert(Instant::now() + RELISTING_DELAY);
                }
                sender.send_if_modified(|objects| noting(Some(key.clone()), objects.insert(key, object)));
            }
            Some(Event::Delete(object)) => {
                let key = Key::of(object.meta());
                quota.iter_mut().for_each(|quota| quota.release(&key));
                if quota.as_ref().is_some_and(|quota| quota.usage_if_full(&key.namespace).is_some()) {
                    relist_at.get_or_insert(Instant::now() + RELISTING_DELAY);
                }
                sender.send_if_modified(|objects| noting(Some(key.clone()), objects.remove(&key)));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_journal_names_no_objects_after_a_listing_or_more_changes_than_it_holds() {
        let (sender, entries) = broadcast::channel(JOURNAL_LENGTH);
        let (mut journal, key) = (Journal(entries), Key::new("team", "pod"));
        for (entries, expected) in [
            (vec![None, Some(key.clone())], None),
            (vec![Some(key.clone()); JOURNAL_LENGTH + 1], None),
            (vec![Some(key.clone()); JOURNAL_LENGTH], Some([key].into())),
        ] {
            entries.into_iter().for_each(|entry| drop(sender.send(entry)));
            assert_eq!([journal.take(), journal.take()], [expected, Some([].into())]);
        }
    }
}
