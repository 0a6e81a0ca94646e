//! A placement as a ConfigMap of our own namespace, which outlives gateways, CRDs and the Helm release.

use egress_common::addresses::{LABEL, RELEASE_ANNOTATION, SUMMARY_ENTRY};
use egress_common::ids::PlacementId;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::ResourceExt;
use serde_json::{Value, json};

use crate::provision::Placement;

const NAME_START: &str = "static-egress-addresses-";
const PLACEMENT_ENTRY: &str = "placement";
const CLUSTER_ENTRY: &str = "clusterUid";

#[derive(Clone, Debug, PartialEq)]
pub struct Stored {
    pub placement: Placement,
    pub release_request: Option<String>,
    pub cluster_uid: Option<String>,
}

/// One that cannot be read is passed over. Its gateway's children, or Azure, bring the placement back.
pub fn read(map: ConfigMap) -> Option<Stored> {
    let text = map.data.as_ref()?.get(PLACEMENT_ENTRY)?;
    let parsed = serde_json::from_str::<Placement>(text);
    let name = map.name_any();
    let placement = parsed
        .inspect_err(|error| tracing::warn!(name, %error, "ignoring a damaged record of addresses"))
        .ok()?;
    let cluster_uid = map.data.as_ref()?.get(CLUSTER_ENTRY).cloned();
    let release_request = map.annotations().get(RELEASE_ANNOTATION).cloned();
    (name.strip_prefix(NAME_START) == Some(placement.id.as_str())).then_some(Stored {
        placement,
        release_request,
        cluster_uid,
    })
}

pub fn name(id: &PlacementId) -> String {
    format!("{NAME_START}{id}")
}

/// The placement's ConfigMap, which also serves as a merge patch.
pub fn write(placement: &Placement, cluster_uid: &str) -> serde_json::Result<Value> {
    let data = json!({
        CLUSTER_ENTRY: cluster_uid,
        PLACEMENT_ENTRY: serde_json::to_string(placement)?,
        SUMMARY_ENTRY: serde_json::to_string(&placement.summary())?,
    });
    Ok(json!({"metadata": {"name": name(&placement.id), "labels": {LABEL: "true"}}, "data": data}))
}
