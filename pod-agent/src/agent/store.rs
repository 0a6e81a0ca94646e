//! The node's attachments. Memory has the truth, and files a copy for the next agent. A write that fails stops no work.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use tokio::sync::watch;

use super::attachment::Attachment;
use super::{files, metrics, state_file};
use crate::protocol::SandboxId;

const CHECK_INTERVAL: Duration = Duration::from_secs(5);

pub type Attachments = BTreeMap<SandboxId, Arc<Attachment>>;

/// Its folder is root's alone and under `/var/run`: the files hold private keys, and go when the node restarts.
#[derive(Clone)]
pub struct Store {
    folder: PathBuf,
    all: watch::Sender<Attachments>,
}

impl Store {
    /// A pod whose file is missing or damaged is read back from the kernel later.
    pub fn open(folder: PathBuf) -> Self {
        let store = Self { folder, all: watch::Sender::default() };
        let _ = files::remove_unfinished(&store.folder);
        let read = |id: SandboxId| {
            let attachment = state_file::decode(&fs::read(store.path(&id)).ok()?);
            if let Err(error) = &attachment {
                tracing::warn!(sandbox_id = %id, "ignoring a pod's state file: {error}");
                let _ = files::remove(&store.path(&id));
            }
            Some((id, Arc::new(attachment.ok()?)))
        };
        store.all.send_replace(store.ids_of_files().into_iter().filter_map(read).collect());
        store
    }

    pub fn get(&self, sandbox_id: &SandboxId) -> Option<Arc<Attachment>> {
        self.all.borrow().get(sandbox_id).cloned()
    }

    pub fn all(&self) -> Vec<Arc<Attachment>> {
        self.all.borrow().values().cloned().collect()
    }

    pub fn changes(&self) -> watch::Receiver<Attachments> {
        self.all.subscribe()
    }

    pub fn save(&self, attachment: &Attachment) {
        // Even if it is equal: its long lists are shared with other pods, and those read from a file are not.
        let is_new = self.all.send_if_modified(|all| {
            let old = all.insert(attachment.sandbox_id.clone(), Arc::new(attachment.clone()));
            old.is_none_or(|old| *old != *attachment)
        });
        if is_new {
            // `keep_files` tries again, and complains.
            let _ = self.write(attachment);
        }
    }

    pub fn remove(&self, sandbox_id: &SandboxId) {
        self.all.send_modify(|all| drop(all.remove(sandbox_id)));
        if let Err(error) = files::remove(&self.path(sandbox_id)) {
            tracing::warn!("{error:#}");
        }
    }

    /// Writes the files that have been lost, or could not be written.
    pub async fn keep_files(self) {
        let mut was_failing = false;
        loop {
            let written = self.write_missing();
            if let Some(error) = written.as_ref().err().filter(|_| !was_failing) {
                tracing::warn!(
                    "pods work on, but a restart would have to read them back from the kernel: {error:#}"
                );
            }
            was_failing = written.is_err();
            metrics::STATE_SAVED.set([], !was_failing);
            tokio::time::sleep(CHECK_INTERVAL).await;
        }
    }

    fn write_missing(&self) -> anyhow::Result<()> {
        let present = self.ids_of_files();
        self.all()
            .iter()
            .filter(|found| !present.contains(&found.sandbox_id))
            .try_for_each(|found| self.write(found))
    }

    /// After a failure there is no file, because the next agent would steer the pod by an old one.
    fn write(&self, attachment: &Attachment) -> anyhow::Result<()> {
        let path = self.path(&attachment.sandbox_id);
        let write = || {
            let created = fs::DirBuilder::new().recursive(true).mode(0o700).create(&self.folder);
            created.with_context(|| format!("cannot create {}", self.folder.display()))?;
            files::replace_until_restart(&path, &state_file::encode(attachment)?, 0o600)
        };
        write().inspect_err(|_| drop(files::remove(&path)))
    }

    fn path(&self, sandbox_id: &SandboxId) -> PathBuf {
        self.folder.join(format!("{sandbox_id}.json"))
    }

    fn ids_of_files(&self) -> BTreeSet<SandboxId> {
        let entries = fs::read_dir(&self.folder).into_iter().flatten();
        let names = entries.filter_map(|entry| entry.ok()?.file_name().into_string().ok());
        names.filter_map(|name| name.strip_suffix(".json")?.to_owned().try_into().ok()).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::agent::state_file::tests::VERSION_1;

    fn id() -> SandboxId {
        "abc".to_owned().try_into().unwrap()
    }

    #[test]
    fn the_next_agent_finds_what_this_one_found_and_saved() {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("abc.json"), VERSION_1).unwrap();
        let store = Store::open(folder.path().to_owned());
        let attachment = store.get(&id()).unwrap();
        store.remove(&id());
        store.save(&attachment);
        assert_eq!(Store::open(folder.path().to_owned()).all(), [attachment]);
    }

    #[test]
    fn nothing_is_lost_with_the_folder_and_no_old_file_outlives_a_failed_write() {
        let parent = tempfile::tempdir().unwrap();
        let folder = parent.path().join("pods");
        let (store, old) = (Store::open(folder.clone()), state_file::decode(VERSION_1.as_bytes()).unwrap());
        store.save(&old);
        fs::create_dir(folder.join("abc.json.static-egress-unfinished")).unwrap();
        let new = Arc::new(Attachment { is_upstreams: true, ..old });
        store.save(&new);
        assert!(store.write_missing().is_err() && Store::open(folder.clone()).all().is_empty());

        fs::remove_dir_all(&folder).unwrap();
        assert_eq!(store.get(&id()).as_ref(), Some(&new));
        store.write_missing().unwrap();
        assert_eq!(Store::open(folder).all(), [new]);
    }
}
