//! Limits how much work goes on at once under one name. Different names go in parallel.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

pub struct Turns {
    at_once: usize,
    names: Mutex<BTreeMap<String, Weak<Semaphore>>>,
}

/// Ends when it is dropped.
pub struct Turn {
    _permit: Option<OwnedSemaphorePermit>,
}

impl Turns {
    pub fn new(at_once: usize) -> Self {
        Self { at_once, names: Mutex::default() }
    }

    pub async fn take(&self, name: &str) -> Turn {
        // It fails only if the semaphore is closed, which nothing does.
        Turn { _permit: self.semaphore(name).acquire_owned().await.ok() }
    }

    fn semaphore(&self, name: &str) -> Arc<Semaphore> {
        let mut names = self.names.lock().unwrap_or_else(PoisonError::into_inner);
        names.retain(|_, semaphore| semaphore.strong_count() > 0);
        let known = names.get(name).and_then(Weak::upgrade);
        let semaphore = known.unwrap_or_else(|| Arc::new(Semaphore::new(self.at_once)));
        names.insert(name.to_owned(), Arc::downgrade(&semaphore));
        semaphore
    }
}
