//! What is added to a gateway's pod.

use egress_common::names::{GUARD_CONTAINER, SELECTED_ANNOTATION};
use serde_json::{Value, json};

/// Names the container that `kubectl exec` and `kubectl logs` take. Without it they say which they chose.
pub const DEFAULT_CONTAINER_ANNOTATION: &str = "kubectl.kubernetes.io/default-container";

/// What the patch depends on.
pub struct Shape<'a> {
    pub init_containers: Vec<&'a str>,
    pub has_annotations: bool,
    /// It has one container, and does not yet name that as kubectl's default.
    pub needs_default_container: bool,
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
    // Every pod has annotations by now: it names its gateway, or has been marked.
    if pod.needs_default_container {
        let path = annotation_path(DEFAULT_CONTAINER_ANNOTATION);
        patch.push(json!({"op": "copy", "from": "/spec/containers/0/name", "path": path}));
    }
    patch
}

pub fn mark_as_selected(has_annotations: bool) -> Vec<Value> {
    let room = (!has_annotations).then(|| add("/metadata/annotations", json!({})));
    room.into_iter().chain([add(&annotation_path(SELECTED_ANNOTATION), json!("true"))]).collect()
}

fn annotation_path(key: &str) -> String {
    format!("/metadata/annotations/{}", key.replace('/', "~1"))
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
