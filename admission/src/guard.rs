//! What is added to a gateway's pod.

use egress_common::names::{GUARD_CONTAINER, SELECTED_ANNOTATION};
use serde_json::{Value, json};

/// What the patch depends on.
pub struct Shape<'a> {
    pub init_containers: Vec<&'a str>,
    pub has_annotations: bool,
    /// The plugin cannot see labels, so such a pod is given an annotation that says so.
    pub is_selected: bool,
}

/// A JSON patch. The guard is moved if another webhook has put a container before it.
pub fn patch(pod: &Shape, image: &str) -> Vec<Value> {
    let mut patch = Vec::new();
    match pod.init_containers.iter().position(|name| *name == GUARD_CONTAINER) {
        Some(0) => {}
        Some(place) => {
            patch.push(json!({"op": "move", "from": format!("/spec/initContainers/{place}"), "path": "/spec/initContainers/0"}));
        }
        None => {
            patch.extend(pod.init_containers.is_empty().then(|| add("/spec/initContainers", json!([]))));
            patch.push(add("/spec/initContainers/0", container(image)));
        }
    }
    // So the pod's requests, limits and QoS class stay as they were, also once a later webhook has changed them.
    patch.push(json!({"op": "copy", "from": "/spec/containers/0/resources", "path": "/spec/initContainers/0/resources"}));
    if pod.is_selected {
        patch.extend(mark_as_selected(pod.has_annotations));
    }
    patch
}

pub fn mark_as_selected(has_annotations: bool) -> Vec<Value> {
    let path = format!("/metadata/annotations/{}", SELECTED_ANNOTATION.replace('/', "~1"));
    let room = (!has_annotations).then(|| add("/metadata/annotations", json!({})));
    room.into_iter().chain([add(&path, json!("true"))]).collect()
}

fn add(path: &str, value: Value) -> Value {
    json!({"op": "add", "path": path, "value": value})
}

/// It passes Pod Security's level `restricted`. The pod agent has pulled the image already.
fn container(image: &str) -> Value {
    json!({
        "name": GUARD_CONTAINER, "image": image, "imagePullPolicy": "IfNotPresent", "command": ["egress-guard"],
        "securityContext": {
            "runAsNonRoot": true, "runAsUser": 65532, "allowPrivilegeEscalation": false, "readOnlyRootFilesystem": true,
            "capabilities": {"drop": ["ALL"]}, "seccompProfile": {"type": "RuntimeDefault"},
        },
    })
}
