//! The sandboxes that the container runtime has set up, with or without our plugin.
//!
//! containerd and CRI-O both keep the CNI library's record of each ADD until its DEL. It ties a pod's
//! UID to a namespace, which the pod's address, being reused, could not.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use egress_common::cache::Key;
use serde::Deserialize;
use serde_json::Value;

use crate::plugin::pod_address;
use crate::protocol::{Sandbox, is_sandbox_id};

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Record {
    container_id: String,
    if_name: String,
    network_name: String,
    /// Only in recent versions.
    netns: Option<String>,
    cni_args: Vec<(String, String)>,
    result: Value,
}

/// Some may have gone with a restart of the node.
pub fn sandboxes(folder: &Path) -> Vec<Sandbox> {
    let files =
        fs::read_dir(folder).into_iter().flatten().filter_map(|entry| fs::read(entry.ok()?.path()).ok());
    files.filter_map(|bytes| read(&bytes)).collect()
}

fn read(bytes: &[u8]) -> Option<Sandbox> {
    let record: Record = serde_json::from_slice(bytes).ok()?;
    let arguments = BTreeMap::from_iter(record.cni_args);
    let mut links = record.result["interfaces"].as_array().into_iter().flatten();
    let netns = record
        .netns
        .as_deref()
        .or_else(|| links.find_map(|link| link["sandbox"].as_str().filter(|path| !path.is_empty())))?;
    (record.if_name != "lo" && is_sandbox_id(&record.container_id)).then_some(Sandbox {
        netns: netns.into(),
        pod: Key::new(arguments.get("K8S_POD_NAMESPACE")?, arguments.get("K8S_POD_NAME")?),
        pod_uid: arguments.get("K8S_POD_UID").cloned(),
        address: pod_address(&record.result),
        sandbox_id: record.container_id,
        network: record.network_name,
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;
    use crate::testing;

    proptest! {
        #![proptest_config(testing::seeded())]

        #[test]
        fn only_a_whole_record_of_a_pods_own_link_is_read(link in "lo|eth0", id in "abc|[.][.]/x", is_recent: bool, noise in testing::json()) {
            let record = json!({
                "containerId": id, "ifName": link, "networkName": "azure", "netns": is_recent.then_some("/n"), "other": noise,
                "cniArgs": [["K8S_POD_NAMESPACE", "team"], ["K8S_POD_NAME", "web"], ["K8S_POD_UID", "u"]],
                "result": {"interfaces": [{"sandbox": ""}, {"sandbox": (!is_recent).then_some("/n")}], "ips": [{"address": "10.0.0.5/24"}]},
            });
            let found = read(record.to_string().as_bytes()).map(|found| (found.netns, found.pod_uid, found.address));
            let expected = ("/n".into(), Some("u".to_owned()), "10.0.0.5".parse().ok());
            prop_assert_eq!(found, (link == "eth0" && id == "abc").then_some(expected));
            prop_assert_eq!(read(noise.to_string().as_bytes()), None);
        }
    }
}
