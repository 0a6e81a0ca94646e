//! The label and the taint by which a node tells the scheduler whether the plugin is in effect.

use anyhow::Context;
use egress_common::names::{CNI_NOT_READY_TAINT, CNI_READY_LABEL};
use k8s_openapi::api::core::v1::Node;
use kube::api::{Patch, PatchParams};
use kube::{Api, ResourceExt};
use serde_json::json;

/// Part of the name of the Gatekeeper constraint by which AKS refuses labels and taints.
const SAFEGUARDS_CONSTRAINT: &str = "restrictednodeedits";

/// Where the plugin stands on a node.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum InstallState {
    InEffect,
    /// Wanted, but the runtime would start a pod without it.
    Missing,
    Uninstalled,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Marks {
    pub labelled: bool,
    /// The places of our taint in the node's list. It may be there once for each effect.
    taints: Vec<usize>,
}

impl Marks {
    pub fn of(node: &Node) -> Self {
        let taints = node.spec.iter().flat_map(|spec| spec.taints.iter().flatten()).enumerate();
        Self {
            labelled: node.labels().get(CNI_READY_LABEL).is_some_and(|value| value == "true"),
            taints: taints
                .filter(|(_, taint)| taint.key == CNI_NOT_READY_TAINT)
                .map(|(index, _)| index)
                .collect(),
        }
    }

    pub async fn update(
        &self,
        api: &Api<Node>,
        name: &str,
        install_state: InstallState,
    ) -> anyhow::Result<()> {
        let params = PatchParams::default();
        let in_effect = install_state == InstallState::InEffect;
        if self.labelled != in_effect {
            let patch = json!({"metadata": {"labels": {CNI_READY_LABEL: in_effect.then_some("true")}}});
            api.patch_metadata(name, &params, &Patch::Merge(patch))
                .await
                .map_err(with_remedy)
                .context("cannot label the node")?;
        }
        if install_state != InstallState::Missing && !self.taints.is_empty() {
            // Each is tested first, because the list may have changed since it was read.
            let remove = |index: &usize| {
                let path = format!("/spec/taints/{index}");
                let test = json!({"op": "test", "path": format!("{path}/key"), "value": CNI_NOT_READY_TAINT});
                [test, json!({"op": "remove", "path": path})]
            };
            let patch = serde_json::from_value(self.taints.iter().rev().flat_map(remove).collect())?;
            let patched = api.patch_metadata(name, &params, &Patch::<()>::Json(patch)).await;
            patched.map_err(with_remedy).context("cannot remove the node's taint")?;
        }
        Ok(())
    }
}

fn with_remedy(error: kube::Error) -> anyhow::Error {
    if !error.to_string().contains(SAFEGUARDS_CONSTRAINT) {
        return error.into();
    }
    anyhow::Error::from(error).context(
        "AKS's deployment safeguards forbid changing nodes: set them to Warn with `az aks safeguards update --level Warn`",
    )
}

#[cfg(test)]
mod tests {
    use kube::core::Status;

    use super::*;

    #[test]
    fn only_a_denial_by_deployment_safeguards_gets_their_remedy() {
        let advises = |message: &str| {
            let denial = kube::Error::Api(Status::failure(message, "Forbidden").boxed());
            format!("{:#}", with_remedy(denial)).contains("az aks safeguards update")
        };
        assert!(advises("denied the request: [azurepolicy-k8sazurev1restrictednodeedits-0a1b]"));
        assert!(!advises("nodes is forbidden"));
    }
}
