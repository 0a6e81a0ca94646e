//! The user's tags for the resources that we create.

use std::collections::{BTreeMap, BTreeSet};
use std::str::FromStr;

use serde_json::{Value, json};

use crate::azure::view::Resource;
use crate::azure::{ResourceId, Write, json};

/// The controller's own tags, which say whose a prefix is.
pub const CLUSTER_TAG: &str = "static-egress-cluster";
pub const NAMESPACE_TAG: &str = "static-egress-namespace";
pub const NAME_TAG: &str = "static-egress-name";
pub const SERIAL_TAG: &str = "static-egress-serial";
pub const OWNER_TAGS: [&str; 4] = [CLUSTER_TAG, NAMESPACE_TAG, NAME_TAG, SERIAL_TAG];

/// Azure allows a resource 50.
const MAX_TAGS: usize = 50 - OWNER_TAGS.len();
const MAX_NAME_LENGTH: usize = 512;
const MAX_VALUE_LENGTH: usize = 256;
const FORBIDDEN_IN_NAMES: &str = "<>%&\\?/";

/// Tag names and values, within Azure's limits.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Tags(BTreeMap<String, String>);

impl FromStr for Tags {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let tags: BTreeMap<String, String> = serde_json::from_str(text)
            .map_err(|error| format!("tags must be a JSON object of strings: {error}"))?;
        if tags.len() > MAX_TAGS {
            return Err(format!("Azure has room for at most {MAX_TAGS} tags beside the controller's own"));
        }
        let mut seen = BTreeSet::new();
        for (name, value) in &tags {
            let is_forbidden =
                |character: char| FORBIDDEN_IN_NAMES.contains(character) || character.is_control();
            if name.is_empty()
                || name.trim() != name
                || name.chars().count() > MAX_NAME_LENGTH
                || name.contains(is_forbidden)
            {
                return Err(format!(
                    "the tag name {name:?} must have 1 to {MAX_NAME_LENGTH} characters, none of {FORBIDDEN_IN_NAMES} and no space at either end"
                ));
            }
            if value.chars().count() > MAX_VALUE_LENGTH {
                return Err(format!("the tag {name} has more than {MAX_VALUE_LENGTH} characters"));
            }
            if OWNER_TAGS.iter().any(|own| own.eq_ignore_ascii_case(name)) {
                return Err(format!("the tag {name} is the controller's own"));
            }
            if !seen.insert(name.to_ascii_lowercase()) {
                return Err(format!("the tag {name} is given twice: Azure ignores the case of names"));
            }
        }
        Ok(Self(tags))
    }
}

impl Tags {
    pub(super) fn and<'a>(&self, more: impl Iterator<Item = (&'a str, &'a str)>) -> Self {
        Self(
            self.0
                .clone()
                .into_iter()
                .chain(more.map(|(name, value)| (name.to_owned(), value.to_owned())))
                .collect(),
        )
    }

    /// Writes a prefix or public IP again with these tags, and without the read-only references to what uses it.
    pub(super) fn rewrite(&self, id: ResourceId, found: &Value) -> Write {
        let mut body = found.clone();
        if let Some(properties) = body.get_mut("properties").and_then(Value::as_object_mut) {
            properties.retain(|key, _| !matches!(key.as_str(), "publicIPAddresses" | "ipConfiguration"));
        }
        self.put_on(&mut body);
        Write::update(id, found, body)
    }

    pub(super) fn are_on<V>(&self, resource: &Resource<V>) -> bool {
        self.0.iter().all(|(name, value)| resource.tag(name) == Some(value))
    }

    /// Keeps the resource's other tags, and its spelling of a name that it has.
    pub(super) fn put_on(&self, resource: &mut Value) {
        for (name, value) in &self.0 {
            let mut names = resource["tags"].as_object().into_iter().flat_map(|tags| tags.keys());
            let name = names.find(|other| other.eq_ignore_ascii_case(name)).unwrap_or(name).clone();
            json::set(resource, &["tags", &name], json!(value));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_azure_would_refuse_is_refused_with_the_cause() {
        let many: BTreeMap<_, _> = (0..47).map(|index| (index.to_string(), "")).collect();
        for (tags, cause) in [
            (json!({"a": 1}), "object of strings"),
            (json!({"a/b": ""}), "\"a/b\""),
            (json!({"": ""}), "1 to 512"),
            (json!({"a": "x".repeat(257)}), "256"),
            (json!({"a": "", "A": ""}), "twice"),
            (json!(many), "at most 46"),
            (json!({"Static-Egress-Name": ""}), "controller's own"),
        ] {
            let message = tags.to_string().parse::<Tags>().unwrap_err();
            assert!(message.contains(cause), "{message}");
        }
    }
}
