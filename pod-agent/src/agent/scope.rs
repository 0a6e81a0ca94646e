//! Keeps the file from which the plugin tells which pods need the agent.

use std::path::Path;
use std::time::Duration;

use egress_common::cache::Cache;
use egress_common::coverage::Stage;
use egress_common::tasks::TASKS;
use egress_model::Lookup;
use egress_model::backoff::Backoff;
use tokio::time::sleep;

use super::files;
use super::local_pods::LocalPod;
use super::selection::Selection;
use crate::scope::{PATH, Scope};

pub struct Keeper {
    pub selection: Selection,
    pub local_pods: Cache<LocalPod>,
    pub own_namespace: String,
    /// Whether pods that a selector matches are marked when they are created.
    pub is_guarded: bool,
}

impl Keeper {
    /// Returns after the first attempt.
    pub fn start(mut self) {
        let mut written = self.write();
        TASKS.spawn("plugin scope", async move {
            let mut backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(30));
            loop {
                if let Err(error) = written {
                    tracing::error!("cannot tell the CNI plugin which pods may have a gateway: {error:#}");
                    sleep(backoff.next_pause()).await;
                } else {
                    backoff.reset();
                    tokio::select! {
                        () = self.selection.changed() => {}
                        () = self.local_pods.changed() => {}
                    }
                }
                written = self.write();
            }
        });
    }

    fn write(&self) -> anyhow::Result<()> {
        let old = Scope::read(Path::new(PATH)).unwrap_or_default();
        let is_chosen = |pod: &&LocalPod| match self.selection.choose(&pod.info) {
            Lookup::Unknown => old.pods.contains(pod.uid.as_str()),
            Lookup::Absent => false,
            Lookup::Found(_) => true,
        };
        let local_pods = self.local_pods.read();
        let unmarked = local_pods.valid.values().filter(|pod| !pod.is_marked && pod.stage != Stage::Ended);
        let mut new = Scope {
            own_namespace: self.own_namespace.clone(),
            namespaces: self.selection.namespaces_with_a_default(),
            selecting: self.selection.selecting_namespaces(),
            pods: unmarked.filter(is_chosen).map(|pod| pod.uid.to_string()).collect(),
        };
        if !self.is_guarded {
            new.namespaces.append(&mut new.selecting);
        }
        if old == new { Ok(()) } else { files::replace(Path::new(PATH), &serde_json::to_vec(&new)?, 0o644) }
    }
}
