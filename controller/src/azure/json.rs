//! Reading ARM documents, where any field may be missing and names ignore case.

use std::net::Ipv4Addr;

use serde_json::{Value, json};

use super::ResourceId;

/// Empty if missing.
pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

/// Empty if missing.
pub fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

pub fn says(value: &Value, word: &str) -> bool {
    text(value).eq_ignore_ascii_case(word)
}

pub fn named<'a>(list: &'a [Value], name: &str) -> Option<&'a Value> {
    list.iter().find(|item| says(&item["name"], name))
}

/// The id of a resource, or the one that a reference points to.
pub fn id_of(value: &Value) -> Option<ResourceId> {
    text(&value["id"]).parse().ok()
}

pub fn refers_to(value: &Value, id: &ResourceId) -> bool {
    says(&value["id"], id.as_str())
}

pub fn reference(id: &ResourceId) -> Value {
    json!({"id": id.as_str()})
}

pub fn address(value: &Value) -> Option<Ipv4Addr> {
    text(value).parse().ok()
}

/// Sets a nested field. Unlike indexing, it cannot panic on a document of the wrong shape.
pub fn set(value: &mut Value, path: &[&str], new: Value) {
    let Some((key, rest)) = path.split_first() else {
        *value = new;
        return;
    };
    if !value.is_object() {
        *value = json!({});
    }
    set(&mut value[*key], rest, new);
}

/// A resource's provisioning state.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    Succeeded,
    Failed,
    Deleting,
    /// Any other state: an operation is under way, and a write now would cancel it or be refused.
    Changing,
}

impl State {
    /// Whether a write must wait.
    pub fn is_unsettled(self) -> bool {
        matches!(self, Self::Changing | Self::Deleting)
    }
}

pub fn state(resource: &Value) -> State {
    match text(&resource["properties"]["provisioningState"]).to_ascii_lowercase().as_str() {
        "succeeded" | "" => State::Succeeded,
        "failed" | "canceled" => State::Failed,
        "deleting" => State::Deleting,
        _ => State::Changing,
    }
}
