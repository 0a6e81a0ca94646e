//! What the agent knows about each pod that it steers, kept on the node so that it survives a restart.

use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;

use anyhow::Context;
use egress_common::cache::Key;
use egress_datapath::pod::Steering;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use super::files;

/// Later releases must read what this one wrote, so a new field needs a default.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Attachment {
    pub sandbox_id: String,
    pub netns: PathBuf,
    pub pod: Key,
    pub pod_uid: String,
    pub gateway: Key,
    pub steering: Steering,
    /// The name of the CNI network.
    #[serde(default)]
    pub network: String,
}

/// A root-only folder under `/var/run`: the files hold private keys, and go when the node restarts.
#[derive(Clone)]
pub struct Store {
    folder: PathBuf,
    changes: watch::Sender<()>,
}

impl Store {
    pub fn open(folder: PathBuf) -> anyhow::Result<Self> {
        let created = fs::DirBuilder::new().recursive(true).mode(0o700).create(&folder);
        created.with_context(|| format!("cannot create {}", folder.display()))?;
        files::remove_unfinished(&folder)?;
        Ok(Self { folder, changes: watch::Sender::new(()) })
    }

    fn path(&self, sandbox_id: &str) -> PathBuf {
        self.folder.join(format!("{sandbox_id}.json"))
    }

    pub fn sandbox_ids(&self) -> anyhow::Result<Vec<String>> {
        let names =
            fs::read_dir(&self.folder)?.filter_map(|entry| entry.ok()?.file_name().into_string().ok());
        Ok(names.filter_map(|name| name.strip_suffix(".json").map(str::to_owned)).collect())
    }

    pub fn load(&self, sandbox_id: &str) -> anyhow::Result<Option<Attachment>> {
        let path = self.path(sandbox_id);
        let bytes = match fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            other => other?,
        };
        // Only the position: serde would quote the offending value, which may be the key.
        serde_json::from_slice(&bytes)
            .map_err(|error| anyhow::anyhow!("{} is damaged at column {}", path.display(), error.column()))
    }

    /// Leaves out any that cannot be read.
    pub fn load_all(&self) -> anyhow::Result<Vec<Attachment>> {
        Ok(self.sandbox_ids()?.iter().filter_map(|id| self.load(id).ok()?).collect())
    }

    pub fn save(&self, attachment: &Attachment) -> anyhow::Result<()> {
        files::replace(&self.path(&attachment.sandbox_id), &serde_json::to_vec(attachment)?, 0o600)?;
        self.changes.send_replace(());
        Ok(())
    }

    pub fn save_steering(&self, attachment: &Attachment, steering: &Steering) -> anyhow::Result<()> {
        let new = Attachment { steering: steering.clone(), ..attachment.clone() };
        if self.load(&new.sandbox_id)?.as_ref() == Some(&new) { Ok(()) } else { self.save(&new) }
    }

    pub fn changes(&self) -> watch::Receiver<()> {
        self.changes.subscribe()
    }

    pub fn remove(&self, sandbox_id: &str) -> anyhow::Result<()> {
        files::remove(&self.path(sandbox_id))?;
        self.changes.send_replace(());
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_the_first_format() {
        let folder = tempfile::tempdir().unwrap();
        let first_format = r#"{"sandboxId": "abc", "netns": "/var/run/netns/cni-1", "podUid": "u",
            "pod": {"namespace": "team", "name": "web"}, "gateway": {"namespace": "team", "name": "gw"},
            "steering": {"address": "10.244.0.5", "key": "BwcHBwcHBwcHBwcHBwcHBwcHBwcHBwcHBwcHBwcHBwc=",
                "mtu": 1340, "tunnelled": ["0.0.0.0/0"], "direct": ["10.0.0.0/8"],
                "gateway": {"publicKey": "CQkJCQkJCQkJCQkJCQkJCQkJCQkJCQkJCQkJCQkJCQk=", "endpoint": "10.0.0.4:6000"}}}"#;
        fs::write(folder.path().join("abc.json"), first_format).unwrap();
        let store = Store::open(folder.path().to_owned()).unwrap();
        let attachment = store.load("abc").unwrap().unwrap();
        assert_eq!(attachment.steering.gateway.unwrap().endpoint.port(), 6000);
        store.save(&attachment).unwrap();
        assert_eq!(store.load("abc").unwrap(), Some(attachment));
        assert_eq!(store.sandbox_ids().unwrap(), ["abc"]);
    }
}
