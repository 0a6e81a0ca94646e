//! Which namespaces may claim which pools and prefixes.

use std::str::FromStr;

use serde::Deserialize;

use super::intent::{Request, Selector};

/// A gateway needs one rule that allows all that it asks for. With no rules, anything goes.
#[derive(Clone, Debug, Default, Deserialize)]
pub struct ClaimPolicy(Vec<Rule>);

/// In each list, `*` matches everything.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
struct Rule {
    namespaces: Vec<String>,
    /// Pool names, or `resourceGroup/scaleSet`.
    pools: Vec<String>,
    /// The ids of the user's own prefixes. A managed prefix needs no permission.
    #[serde(default)]
    prefixes: Vec<String>,
}

impl FromStr for ClaimPolicy {
    type Err = serde_json::Error;

    fn from_str(json: &str) -> Result<Self, Self::Err> {
        serde_json::from_str(json)
    }
}

impl ClaimPolicy {
    pub(super) fn check(&self, namespace: &str, request: &Request) -> Result<(), String> {
        let pool = match &request.pool {
            Selector::Name(name) => name.clone(),
            Selector::ScaleSet(id) => format!("{}/{}", id.group_name(), id.name()),
        };
        let prefix =
            request.prefix.as_ref().filter(|prefix| !prefix.managed).map(|prefix| prefix.id.as_str());
        let lists = |list: &[String], value: &str| {
            list.iter()
                .map(|entry| entry.trim().trim_end_matches('/'))
                .any(|entry| entry == "*" || entry.eq_ignore_ascii_case(value))
        };
        let allows = |rule: &Rule| {
            lists(&rule.namespaces, namespace)
                && lists(&rule.pools, &pool)
                && prefix.is_none_or(|prefix| lists(&rule.prefixes, prefix))
        };
        if self.0.is_empty() || self.0.iter().any(allows) {
            return Ok(());
        }
        let with_prefix = prefix.map(|prefix| format!(" with the prefix {prefix}")).unwrap_or_default();
        Err(format!(
            "The chart value claimPolicy does not let the namespace {namespace} use the pool {pool}{with_prefix}."
        ))
    }
}
