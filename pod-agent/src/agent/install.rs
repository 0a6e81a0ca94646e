//! Puts the plugin on the node, and chains it after the cluster's own.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use serde_json::{Value, json};
use tokio::sync::watch;

use super::{Options, files};
use crate::plugin::{ANNOTATIONS_CAPABILITY, NAME};

pub struct Installer {
    binary_source: PathBuf,
    binary: PathBuf,
    /// The inode, size and change time of the binary when it was last found right.
    binary_stamp: Option<(u64, u64, i64)>,
    folder: PathBuf,
    file_name: String,
    socket: PathBuf,
}

impl Installer {
    pub fn new(options: &Options) -> anyhow::Result<Self> {
        let file_name = options.cni_conf_file.clone();
        ensure!(
            file_name.ends_with(".conflist") && !file_name.contains('/'),
            "--cni-conf-file must be a file name that ends in .conflist, not {file_name:?}"
        );
        Ok(Self {
            binary_source: std::env::current_exe()?.with_file_name(NAME),
            binary: options.cni_bin_dir.join(NAME),
            binary_stamp: None,
            folder: options.cni_conf_dir.clone(),
            file_name,
            socket: options.socket.clone(),
        })
    }

    /// The cluster's CNI may come up after us, or rewrite its configuration at any time.
    pub async fn keep_installed(mut self, interval: Duration, installed: watch::Sender<bool>) {
        let mut last_error = None;
        loop {
            let error = self.install().err().map(|error| format!("{error:#}"));
            if let Some(error) = error.as_ref().filter(|_| error != last_error) {
                tracing::error!("the CNI plugin is not in effect: {error}");
            }
            installed.send_replace(error.is_none());
            last_error = error;
            tokio::time::sleep(interval).await;
        }
    }

    /// The binary first: a configuration that names a missing plugin stops every pod.
    fn install(&mut self) -> anyhow::Result<()> {
        self.install_binary()?;
        let source = self.cluster_configuration()?;
        let original = fs::read(self.folder.join(&source))?;
        let chained = chain(&original, &self.socket).with_context(|| format!("cannot extend {source}"))?;
        let path = self.folder.join(&self.file_name);
        if fs::read(&path).ok().as_ref() != Some(&chained) {
            files::replace(&path, &chained, 0o644)?;
            tracing::info!(source, "chained the CNI plugin");
        }
        ensure!(
            self.file_name < source,
            "the runtime uses {source}, which sorts before {}: set gatewayCNIManager.cniConfigFileName to a name that sorts first",
            self.file_name
        );
        Ok(())
    }

    fn install_binary(&mut self) -> anyhow::Result<()> {
        let stamp = |path: &Path| fs::metadata(path).ok().map(|file| (file.ino(), file.size(), file.ctime()));
        if self.binary_stamp.is_some() && self.binary_stamp == stamp(&self.binary) {
            return Ok(());
        }
        let content = fs::read(&self.binary_source)
            .with_context(|| format!("cannot read {}", self.binary_source.display()))?;
        files::replace(&self.binary, &content, 0o755)?;
        self.binary_stamp = stamp(&self.binary);
        Ok(())
    }

    /// The file that the runtime would use if ours were not there.
    fn cluster_configuration(&self) -> anyhow::Result<String> {
        let entries =
            fs::read_dir(&self.folder).with_context(|| format!("cannot list {}", self.folder.display()))?;
        entries
            .filter_map(|entry| entry.ok()?.file_name().into_string().ok())
            .filter(|name| [".conflist", ".conf", ".json"].iter().any(|suffix| name.ends_with(suffix)))
            .filter(|name| *name != self.file_name)
            .min()
            .with_context(|| {
                format!("the cluster's own CNI has written nothing to {} yet", self.folder.display())
            })
    }
}

/// A copy of the cluster's configuration, with our plugin last.
fn chain(original: &[u8], socket: &Path) -> anyhow::Result<Vec<u8>> {
    let mut list: Value = serde_json::from_slice(original)?;
    if list.get("type").is_some() && list.get("plugins").is_none() {
        list = json!({"cniVersion": list["cniVersion"], "name": list["name"], "plugins": [list]});
    }
    let version = list["cniVersion"].as_str().unwrap_or_default();
    // Older results have no `prevResult`, so chaining would stop every pod on the node.
    ensure!(version >= "0.3.0", "its cniVersion {version:?} is too old for chained plugins");
    let Some(Value::Array(plugins)) = list.get_mut("plugins") else {
        bail!("it has no list of plugins");
    };
    plugins.retain(|plugin| plugin["type"] != NAME);
    ensure!(!plugins.is_empty(), "its list of plugins is empty");
    plugins.push(json!({"type": NAME, "socketPath": socket, "capabilities": {ANNOTATIONS_CAPABILITY: true}}));
    Ok(serde_json::to_vec_pretty(&list)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    const OURS: &str = "01-egressgateway.conflist";
    const CLUSTER: &str = r#"{"cniVersion": "0.3.1", "name": "azure", "extra": 1,
        "plugins": [{"type": "azure-vnet", "mode": "transparent"}, {"type": "portmap"}]}"#;

    fn node(files: &[(&str, &str)]) -> (tempfile::TempDir, Installer) {
        let folder = tempfile::tempdir().unwrap();
        for (name, content) in files.iter().chain(&[("packaged", "binary")]) {
            fs::write(folder.path().join(name), content).unwrap();
        }
        let installer = Installer {
            binary_source: folder.path().join("packaged"),
            binary: folder.path().join(NAME),
            binary_stamp: None,
            folder: folder.path().to_owned(),
            file_name: OURS.to_owned(),
            socket: "/run/agent.sock".into(),
        };
        (folder, installer)
    }

    fn installed(installer: &Installer) -> (Value, Vec<String>) {
        let list: Value = serde_json::from_slice(&fs::read(installer.folder.join(OURS)).unwrap()).unwrap();
        let types = list["plugins"]
            .as_array()
            .unwrap()
            .iter()
            .map(|plugin| plugin["type"].as_str().unwrap().to_owned());
        (list.clone(), types.collect())
    }

    #[test]
    fn chains_after_the_first_configuration_and_keeps_its_fields() {
        let (_folder, mut installer) =
            node(&[("10-azure.conflist", CLUSTER), ("99-other.conf", "{}"), ("00.bak", "")]);
        installer.install().unwrap();
        let (list, types) = installed(&installer);
        assert_eq!(types, ["azure-vnet", "portmap", NAME]);
        assert_eq!((&list["extra"], &list["plugins"][0]["mode"]), (&json!(1), &json!("transparent")));
    }

    #[test]
    fn follows_the_cluster_and_restores_the_binary() {
        let (folder, mut installer) = node(&[("10-azure.conflist", CLUSTER)]);
        installer.install().unwrap();
        fs::remove_file(&installer.binary).unwrap();
        let single = r#"{"cniVersion": "1.0.0", "name": "cilium", "type": "cilium-cni"}"#;
        fs::write(folder.path().join("05-cilium.conf"), single).unwrap();
        installer.install().unwrap();
        assert_eq!(installed(&installer).1, ["cilium-cni", NAME]);
        assert_eq!(fs::read(&installer.binary).unwrap(), b"binary");
    }

    #[test]
    fn a_half_written_configuration_leaves_ours_as_it_was() {
        let (folder, mut installer) = node(&[("10-azure.conflist", CLUSTER)]);
        installer.install().unwrap();
        fs::write(folder.path().join("10-azure.conflist"), &CLUSTER[..30]).unwrap();
        assert!(format!("{:#}", installer.install().unwrap_err()).contains("10-azure.conflist"));
        assert_eq!(installed(&installer).1, ["azure-vnet", "portmap", NAME]);
    }

    #[test]
    fn says_when_the_runtime_would_ignore_ours() {
        let (_folder, mut installer) = node(&[("00-multus.conflist", CLUSTER)]);
        assert!(installer.install().unwrap_err().to_string().contains("cniConfigFileName"));
    }
}
