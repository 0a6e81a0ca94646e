//! The plugin's two files on the node.

mod chain;

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use serde_json::Value;

use super::{Options, files};
use crate::plugin::{ANNOTATIONS_CAPABILITY, NAME};

/// Sorts before digits and letters. Our file gets it when another would come first.
const FIRST: char = '+';

/// kube-egress-gateway's plugin, and the one that it calls.
const UPSTREAM: &str = "kube-egress-cni";
const UPSTREAM_IPAM: &str = "kube-egress-cni-ipam";

pub struct Installer {
    binary_source: PathBuf,
    binary_folder: PathBuf,
    /// The binary as it was when we wrote it.
    binary_stamp: Option<Stamp>,
    folder: PathBuf,
    file_name: String,
    socket: PathBuf,
}

/// Inode, size and time of change.
type Stamp = (u64, u64, i64, i64);

impl Installer {
    pub fn new(options: &Options) -> anyhow::Result<Self> {
        let file_name = options.cni_conf_file.clone();
        ensure!(
            file_name.ends_with(".conflist") && !file_name.contains('/'),
            "--cni-conf-file must be a file name that ends in .conflist, not {file_name:?}"
        );
        let installer = Self {
            binary_source: std::env::current_exe()?.with_file_name(NAME),
            binary_folder: options.cni_bin_dir.clone(),
            binary_stamp: None,
            folder: options.cni_conf_dir.clone(),
            file_name,
            socket: options.socket.clone(),
        };
        installer.folders().into_iter().try_for_each(files::remove_unfinished)?;
        Ok(installer)
    }

    pub fn folders(&self) -> [&Path; 2] {
        [&self.folder, &self.binary_folder]
    }

    /// Says whether our configuration had to be put back. After a failure the last good one stays.
    pub fn install(&mut self) -> anyhow::Result<bool> {
        // First, because a configuration that names a missing plugin stops every pod.
        self.install_binary()?;
        let mut others = self.others()?;
        others.retain(|(_, content)| !chain::is_multus(content));
        // One that names us is a copy of ours, and the two would feed each other.
        let (source, _) =
            others.iter().find(|(_, content)| !chain::has_our_plugin(content)).with_context(|| {
                format!("the cluster's own CNI has written nothing to {} yet", self.folder.display())
            })?;
        let [usual, first] = self.own_names();
        // A copy that adds a plugin to ours has an installer that keeps it up to date.
        let is_outranked = others
            .first()
            .is_some_and(|(name, content)| *name < usual && chain::after_ours(content).is_empty());
        let (name, standby) = if is_outranked { (first, usual) } else { (usual, first) };
        let later = others.iter().filter(|(other, _)| *other > name).map(|(_, content)| content);
        let copies = Vec::from_iter(later.filter(|content| chain::has_our_plugin(content)).cloned());

        let current = self.read(&name).ok();
        let earlier = current.clone().or_else(|| self.read(&standby).ok()).unwrap_or_default();
        let sources = chain::Sources { cluster: &self.read(source)?, current: &earlier, copies: &copies };
        let wanted = chain::extend(&sources, &self.socket, |name| self.binary_folder.join(name).exists())
            .with_context(|| format!("cannot extend {source}"))?;
        if current.as_ref() != Some(&wanted) {
            self.write(&name, &wanted)?;
            tracing::info!(source, name, "chained the CNI plugin");
        }
        files::remove(&self.folder.join(standby))?;
        self.retire_upstream()?;
        Ok(!chain::has_our_plugin(&earlier))
    }

    /// Fails unless the runtime would call the plugin for a pod that starts now.
    pub fn check(&self) -> anyhow::Result<()> {
        ensure!(self.binary_folder.join(NAME).exists(), "{NAME} is not in {}", self.binary_folder.display());
        let names = self.configurations()?;
        let name = names.first().context("there is no network configuration")?;
        let used = self.read(name)?;
        if chain::is_multus(&used) {
            let text = used.to_string();
            let delegates = text.contains(NAME) || text.contains(&self.file_name);
            ensure!(
                text.contains(ANNOTATIONS_CAPABILITY),
                "{name} lacks the capability {ANNOTATIONS_CAPABILITY}: restart Multus on this node"
            );
            ensure!(delegates, "Multus does not hand pods to {}: restart it on this node", self.file_name);
        } else {
            ensure!(chain::has_our_plugin(&used), "the runtime uses {name}, which lacks {NAME}");
        }
        Ok(())
    }

    /// Takes our plugin out of every configuration, and says whether that changed any.
    ///
    /// Our file stays, without it, for an installer that has added its own plugin or keeps a copy in effect.
    /// Istio's would wait for the file for ever, and new pods would miss the mesh.
    pub fn remove_configuration(&self) -> anyhow::Result<bool> {
        if let Some(name) = self.other_that_mentions(&self.file_name)? {
            anyhow::bail!("{name} still names {}", self.file_name);
        }
        let mut copies = self.others()?;
        copies.retain(|(_, content)| chain::has_our_plugin(content));
        let mut has_changed = !copies.is_empty();
        for name in self.own_names().iter().filter(|name| self.folder.join(name).exists()) {
            let current = self.read(name).unwrap_or_default();
            let is_copied = self
                .others()?
                .iter()
                .any(|(other, content)| other < name && chain::adds_to(content, &current));
            let rest = chain::handed_over(&current);
            if !is_copied && !chain::has_added_plugins(&current) {
                files::remove(&self.folder.join(name))?;
                has_changed = true;
            } else if rest != current {
                self.write(name, &rest)?;
                tracing::warn!(
                    name,
                    "leaving the network configuration, without our plugin, to its other users"
                );
                has_changed = true;
            }
        }
        for (name, copy) in copies {
            self.write(&name, &chain::without_our_plugin(&copy))?;
        }
        Ok(has_changed)
    }

    pub fn remove_binary(&self) -> anyhow::Result<()> {
        if let Some(name) = self.other_that_mentions(NAME)? {
            anyhow::bail!("{name} still names {NAME}");
        }
        files::remove(&self.binary_folder.join(NAME))
    }

    /// Multus copies or names our file in one of its own, and then every pod needs what it names.
    fn other_that_mentions(&self, word: &str) -> anyhow::Result<Option<String>> {
        let found = self.others()?.into_iter().find(|(_, content)| content.to_string().contains(word));
        Ok(found.map(|(name, _)| name))
    }

    /// The configurations that are not ours, in order. One that cannot be read is `null`.
    fn others(&self) -> anyhow::Result<Vec<(String, Value)>> {
        let names = self.configurations()?.into_iter().filter(|name| !self.own_names().contains(name));
        Ok(names.map(|name| (name.clone(), self.read(&name).unwrap_or_default())).collect())
    }

    fn install_binary(&mut self) -> anyhow::Result<()> {
        let path = self.binary_folder.join(NAME);
        let stamp = || {
            fs::metadata(&path).ok().map(|file| (file.ino(), file.size(), file.ctime(), file.ctime_nsec()))
        };
        if self.binary_stamp.is_some() && self.binary_stamp == stamp() {
            return Ok(());
        }
        let content = fs::read(&self.binary_source)
            .with_context(|| format!("cannot read {}", self.binary_source.display()))?;
        files::replace(&path, &content, 0o755)?;
        self.binary_stamp = stamp();
        Ok(())
    }

    /// Its DEL needs its own agent. Runtimes that remember a sandbox's configuration still call it by
    /// name, so ours takes its place.
    fn retire_upstream(&self) -> anyhow::Result<()> {
        let ipam = self.binary_folder.join(UPSTREAM_IPAM);
        if ipam.exists() && self.other_that_mentions(UPSTREAM)?.is_none() {
            files::replace(&self.binary_folder.join(UPSTREAM), &fs::read(&self.binary_source)?, 0o755)?;
            files::remove(&ipam)?;
        }
        Ok(())
    }

    fn own_names(&self) -> [String; 2] {
        [self.file_name.clone(), format!("{FIRST}{}", self.file_name)]
    }

    /// In the order in which the runtime prefers them.
    fn configurations(&self) -> anyhow::Result<Vec<String>> {
        let entries =
            fs::read_dir(&self.folder).with_context(|| format!("cannot list {}", self.folder.display()))?;
        let mut names: Vec<_> = entries
            .filter_map(|entry| {
                entry.ok().filter(|entry| !entry.path().is_dir())?.file_name().into_string().ok()
            })
            .filter(|name| [".conflist", ".conf", ".json"].iter().any(|suffix| name.ends_with(suffix)))
            .collect();
        names.sort();
        Ok(names)
    }

    fn write(&self, name: &str, content: &Value) -> anyhow::Result<()> {
        files::replace(&self.folder.join(name), &serde_json::to_vec_pretty(content)?, 0o644)
    }

    fn read(&self, name: &str) -> anyhow::Result<Value> {
        let read = || anyhow::Ok(serde_json::from_slice(&fs::read(self.folder.join(name))?)?);
        read().with_context(|| format!("cannot read {name}"))
    }
}

#[cfg(test)]
mod tests;
