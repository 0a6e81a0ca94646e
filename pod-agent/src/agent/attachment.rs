//! What the agent knows about each pod that it steers, kept on the node so that it survives a restart.

use std::collections::BTreeMap;
use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Context;
use egress_common::cache::Key;
use egress_common::selection::parse_reference;
use egress_datapath::pod::{OtherLane, Steering};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use super::files;
use crate::protocol::Sandbox;

/// Later releases must read what this one wrote, so a new field needs a default.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Attachment {
    pub sandbox_id: String,
    pub netns: PathBuf,
    pub pod: Key,
    pub pod_uid: String,
    /// `None` while the pod only waits for its last tunnelled connections to end, or is about to get one.
    pub gateway: Option<Key>,
    pub steering: Steering,
    /// The name of the CNI network.
    #[serde(default)]
    pub network: String,
    /// The pod still has some of kube-egress-gateway's routes and rules.
    #[serde(default)]
    pub is_upstreams: bool,
}

impl Attachment {
    pub fn new(sandbox: &Sandbox, pod_uid: String, gateway: Option<Key>, steering: Steering) -> Self {
        let Sandbox { sandbox_id, netns, pod, network, .. } = sandbox.clone();
        Self { sandbox_id, netns, pod, pod_uid, gateway, steering, network, is_upstreams: false }
    }

    /// The gateway of each of its other lanes, with the lane.
    pub fn other_gateways(&self) -> impl Iterator<Item = (Key, &OtherLane)> {
        self.steering
            .other_lanes
            .values()
            .map(|other| (parse_reference(&self.pod.namespace, &other.name), other))
    }
}

pub type Attachments = BTreeMap<String, Arc<Attachment>>;

/// A root-only folder under `/var/run`: the files hold private keys, and go when the node restarts.
#[derive(Clone)]
pub struct Store {
    folder: PathBuf,
    /// What the files hold, by sandbox id.
    all: watch::Sender<Attachments>,
}

impl Store {
    pub fn open(folder: PathBuf) -> anyhow::Result<Self> {
        let created = fs::DirBuilder::new().recursive(true).mode(0o700).create(&folder);
        created.with_context(|| format!("cannot create {}", folder.display()))?;
        files::remove_unfinished(&folder)?;
        let store = Self { folder, all: watch::Sender::default() };
        let read = |id: String| Some((id.clone(), Arc::new(store.load(&id).ok()??)));
        store.all.send_replace(store.sandbox_ids()?.into_iter().filter_map(read).collect());
        Ok(store)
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
    pub fn all(&self) -> Vec<Arc<Attachment>> {
        self.all.borrow().values().cloned().collect()
    }

    pub fn save(&self, attachment: &Attachment) -> anyhow::Result<()> {
        let id = &attachment.sandbox_id;
        if self.all.borrow().get(id).is_none_or(|old| **old != *attachment) {
            files::replace_until_restart(&self.path(id), &serde_json::to_vec(attachment)?, 0o600)?;
            self.all.send_modify(|all| drop(all.insert(id.clone(), Arc::new(attachment.clone()))));
        }
        Ok(())
    }

    pub fn save_steering(&self, attachment: &Attachment, steering: &Steering) -> anyhow::Result<()> {
        self.save(&Attachment { steering: steering.clone(), ..attachment.clone() })
    }

    pub fn changes(&self) -> watch::Receiver<Attachments> {
        self.all.subscribe()
    }

    pub fn remove(&self, sandbox_id: &str) -> anyhow::Result<()> {
        files::remove(&self.path(sandbox_id))?;
        self.all.send_modify(|all| drop(all.remove(sandbox_id)));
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
        assert_eq!(attachment.gateway, Some(Key::new("team", "gw")));
        store.remove("abc").unwrap();
        store.save(&attachment).unwrap();
        assert_eq!(store.load("abc").unwrap(), Some(attachment));
        assert_eq!(store.sandbox_ids().unwrap(), ["abc"]);
    }
}
