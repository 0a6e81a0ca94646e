//! Our network configuration: a copy of the cluster's, with our plugin last.

use std::path::Path;

use anyhow::{bail, ensure};
use serde_json::{Value, json};

use super::UPSTREAM;
use crate::plugin::{ANNOTATIONS_CAPABILITY, NAME, VERSIONS};

/// In our entry: the plugins that came from the cluster's file. Any other was added to ours later.
const INHERITED: &str = "inherited";

/// `current` is our file as it is now. Other installers, such as Istio's, add their plugin to the
/// first file in the folder, and pods that use no gateway depend on that too.
pub fn extend(
    cluster: &Value,
    current: &Value,
    socket: &Path,
    has_binary: impl Fn(&str) -> bool,
) -> anyhow::Result<Value> {
    let mut list = as_list(cluster);
    let is_known = |version: &Value| VERSIONS.iter().any(|known| version == known);
    if let Some(Value::Array(versions)) = list.get_mut("cniVersions") {
        versions.retain(is_known);
    }
    // Our plugin would refuse every pod on the node.
    ensure!(
        is_known(&list["cniVersion"]),
        "its cniVersion {} is not one of {VERSIONS:?}",
        list["cniVersion"]
    );
    let Some(Value::Array(chained)) = list.get_mut("plugins") else {
        bail!("it has no list of plugins");
    };
    chained.retain(|plugin| !is_gateways(plugin));
    ensure!(!chained.is_empty(), "its list of plugins is empty");
    let inherited: Vec<_> = chained.iter().map(|plugin| plugin["type"].clone()).collect();
    chained.push(json!({
        "type": NAME, "socketPath": socket, "capabilities": {ANNOTATIONS_CAPABILITY: true}, INHERITED: inherited,
    }));

    if let Some(ours) = plugins(current).iter().find(|plugin| is_gateways(plugin)) {
        // kube-egress-gateway keeps no such list, but its first plugin is the cluster's too.
        let first = Vec::from_iter(plugins(current).first().map(|plugin| plugin["type"].clone()));
        let earlier = ours[INHERITED].as_array().unwrap_or(&first);
        // Its owner has since moved to our file, and left its entry in the cluster's when it went.
        let is_uninstalled = |plugin: &Value| {
            earlier.get(1..).is_some_and(|later| later.contains(&plugin["type"]))
                && plugin["type"].as_str().is_some_and(|name| !has_binary(name))
        };
        chained.retain(|plugin| !is_uninstalled(plugin));
        for (place, plugin) in plugins(current).iter().enumerate() {
            let kind = &plugin["type"];
            if !is_gateways(plugin) && !earlier.contains(kind) && !inherited.contains(kind) {
                chained.insert(place.min(chained.len()), plugin.clone());
            }
        }
    }
    Ok(list)
}

fn is_gateways(plugin: &Value) -> bool {
    plugin["type"] == NAME || plugin["type"] == UPSTREAM
}

pub fn has_our_plugin(configuration: &Value) -> bool {
    plugins(configuration).iter().any(|plugin| plugin["type"] == NAME)
}

/// Multus hands each pod to the first other file that it found, so a copy of it would call itself.
pub fn is_multus(configuration: &Value) -> bool {
    plugins(&as_list(configuration))
        .iter()
        .any(|plugin| plugin["type"] == "multus" || plugin["type"] == "multus-shim")
}

fn plugins(list: &Value) -> &[Value] {
    list["plugins"].as_array().map_or(&[], Vec::as_slice)
}

fn as_list(configuration: &Value) -> Value {
    if configuration.get("type").is_none() || configuration.get("plugins").is_some() {
        return configuration.clone();
    }
    json!({"cniVersion": configuration["cniVersion"], "name": configuration["name"], "plugins": [configuration]})
}
