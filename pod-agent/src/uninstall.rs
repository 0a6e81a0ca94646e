//! `egress-uninstall`, the chart's pre-delete hook.
//!
//! An agent that is told to stop cannot tell an upgrade from a removal, so it is told beforehand.

use std::time::Duration;

use anyhow::Context;
use egress_common::cache::Cache;
use egress_common::listing;
use egress_common::names::{PLUGIN_CONFIG_MAP, PLUGIN_REMOVED, PLUGIN_STATE_ENTRY};
use k8s_openapi::api::core::v1::{ConfigMap, Node};
use kube::api::{ListParams, Patch, PatchParams};
use kube::runtime::watcher::Config;
use kube::{Api, Client, ResourceExt};
use serde_json::json;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};

use crate::node::{InstallState, Marks};

/// Helm marks what it installs. Without the mark, this Job was applied with the rest of a rendered chart.
const HELM_RELEASE_ANNOTATION: &str = "meta.helm.sh/release-name";
/// Short, because a gateway's pod can start without a tunnel until the plugin is installed.
const FIRST_LOOK_DEADLINE: Duration = Duration::from_secs(1);
const AGENT_DEADLINE: Duration = Duration::from_secs(60);
const POLL_INTERVAL: Duration = Duration::from_secs(1);
const PAGE_SIZE: u32 = 200;

/// Has every pod agent remove the CNI plugin, and takes our label and taint off every node.
#[derive(clap::Parser)]
#[command(name = "egress-uninstall", version)]
pub struct Options {
    /// The namespace that static-egress is installed in.
    #[arg(long, env = "MY_POD_NAMESPACE")]
    namespace: String,
}

pub async fn run(options: Options) -> anyhow::Result<()> {
    let client = Client::try_default().await?;
    let maps = Api::<ConfigMap>::namespaced(client.clone(), &options.namespace);
    let map = maps.get_opt(PLUGIN_CONFIG_MAP).await.context("cannot read the plugin's ConfigMap")?;
    if map.is_some_and(|map| !map.annotations().contains_key(HELM_RELEASE_ANNOTATION)) {
        tracing::info!("this installation is no Helm release, so nothing is being uninstalled");
        return Ok(());
    }
    match maps
        .patch(
            PLUGIN_CONFIG_MAP,
            &PatchParams::default(),
            &Patch::Merge(json!({"data": {PLUGIN_STATE_ENTRY: PLUGIN_REMOVED}})),
        )
        .await
    {
        // An installation that failed half-way must still be removable.
        Err(kube::Error::Api(status)) if status.is_not_found() => {}
        patched => drop(patched.context("cannot tell the pod agents")?),
    }

    let api = Api::<Node>::all(client);
    let deadline = Instant::now() + AGENT_DEADLINE;
    let nodes = loop {
        sleep(POLL_INTERVAL).await;
        let nodes = list_marks(&api).await?;
        if Instant::now() > deadline || nodes.iter().all(|(_, marks)| !marks.labelled) {
            break nodes;
        }
    };
    for (name, marks) in nodes {
        if marks.labelled {
            tracing::warn!(node = name, "no pod agent answered, so the plugin stays on this node");
        }
        marks.update(&api, &name, InstallState::Uninstalled).await.with_context(|| format!("at {name}"))?;
    }
    Ok(())
}

async fn list_marks(api: &Api<Node>) -> anyhow::Result<Vec<(String, Marks)>> {
    let mut all = Vec::new();
    let keep = |node: Node| {
        all.push((node.name_any(), Marks::of(&node)));
        Ok(())
    };
    listing::for_each(api, ListParams::default().limit(PAGE_SIZE), keep).await?;
    Ok(all)
}

/// Whether an agent that is starting should install the plugin. In doubt it should.
pub(crate) async fn is_wanted_at_start(client: Client, namespace: &str) -> bool {
    let map = timeout(FIRST_LOOK_DEADLINE, Api::namespaced(client, namespace).get(PLUGIN_CONFIG_MAP)).await;
    map.ok().and_then(Result::ok).and_then(says_wanted).unwrap_or(true)
}

fn says_wanted(map: ConfigMap) -> Option<bool> {
    Some(map.data?.get(PLUGIN_STATE_ENTRY)? != PLUGIN_REMOVED)
}

/// The agent's side: follows whether the plugin is wanted. Helm deletes the ConfigMap while agents
/// still run, so its absence changes nothing.
pub(crate) async fn follow(client: Client, namespace: String, wanted: watch::Sender<bool>) {
    let only_ours = Config::default().fields(&format!("metadata.name={PLUGIN_CONFIG_MAP}"));
    let mut maps = Cache::start(Api::namespaced(client, &namespace), only_ours, says_wanted).await;
    loop {
        if let Some(is_wanted) = maps.read().valid.values().next() {
            wanted.send_replace(*is_wanted);
        }
        maps.changed().await;
    }
}
