//! What the identity may do, as Azure itself says. Asking changes nothing.

use egress_common::api::Reason;
use http::Method;
use serde_json::Value;

use super::json::{items, says, text};
use super::{Arm, Error, ResourceId};

/// Stops a `nextLink` that leads in a circle.
const MAX_PAGES: usize = 20;
const EVERYONE: &str = "00000000-0000-0000-0000-000000000000";

/// One entry for each role that the identity has on a scope.
pub struct Permissions(Vec<Value>);

/// The deny assignments around a scope, which outrank every role.
pub struct DenyAssignments {
    listed: Vec<Value>,
    object_id: Option<String>,
}

/// A deny assignment that covers an action of the identity's.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Denial {
    pub name: String,
    pub scope: String,
    /// False if that depends on a group's members, or on an object id that the token does not show.
    pub is_certain: bool,
}

impl Permissions {
    pub async fn read(arm: &Arm, scope: &ResourceId) -> Result<Self, Error> {
        list(arm, scope, "permissions").await.map(Self)
    }

    pub fn allow(&self, action: &str) -> bool {
        covers(&self.0, action)
    }
}

impl DenyAssignments {
    pub async fn read(arm: &Arm, scope: &ResourceId) -> Result<Self, Error> {
        Ok(Self { listed: list(arm, scope, "denyAssignments").await?, object_id: arm.object_id().await })
    }

    pub fn denials(&self, resource: &ResourceId, action: &str) -> impl Iterator<Item = Denial> {
        self.listed.iter().map(|found| &found["properties"]).filter_map(move |deny| {
            let scope = text(&deny["scope"]);
            let (resource, parent) = (resource.as_str().to_ascii_lowercase(), scope.to_ascii_lowercase());
            // A management group is listed only if it is above.
            let is_above =
                resource.starts_with(&format!("{parent}/")) || !parent.starts_with("/subscriptions/");
            let in_scope = resource == parent || (is_above && deny["doNotApplyToChildScopes"] != true);
            let (named, excluded) =
                (self.includes(&deny["principals"]), self.includes(&deny["excludePrincipals"]));
            let applies = in_scope
                && covers(items(&deny["permissions"]), action)
                && named != Some(false)
                && excluded != Some(true);
            applies.then(|| Denial {
                name: text(&deny["denyAssignmentName"]).to_owned(),
                scope: scope.to_owned(),
                is_certain: named.is_some() && excluded.is_some(),
            })
        })
    }

    /// Whether the identity is among these principals. `None` if that cannot be told.
    fn includes(&self, principals: &Value) -> Option<bool> {
        let principals = items(principals);
        let is_us = |principal: &Value| {
            says(&principal["id"], EVERYONE)
                || self.object_id.as_ref().is_some_and(|id| says(&principal["id"], id))
        };
        let may_be_us = |principal: &Value| self.object_id.is_none() || says(&principal["type"], "Group");
        if principals.iter().any(is_us) {
            Some(true)
        } else {
            (!principals.iter().any(may_be_us)).then_some(false)
        }
    }
}

/// Every page of one of Microsoft.Authorization's collections.
async fn list(arm: &Arm, scope: &ResourceId, collection: &str) -> Result<Vec<Value>, Error> {
    let invalid = || Error::new(Reason::InvalidReply, format!("cannot follow the {collection} on {scope}"));
    let mut url = arm.config.endpoint.clone();
    url.set_path(&format!("{scope}/providers/Microsoft.Authorization/{collection}"));
    url.set_query(Some("api-version=2022-04-01"));
    let mut all = Vec::new();
    for _ in 0..MAX_PAGES {
        let page = arm.send(Method::GET, &url, None).await?.body;
        all.extend_from_slice(page["value"].as_array().ok_or_else(invalid)?);
        match text(&page["nextLink"]) {
            "" => return Ok(all),
            next => url = next.parse().map_err(|_| invalid())?,
        }
    }
    Err(invalid())
}

/// An entry's `notActions` take nothing away from another entry.
fn covers(entries: &[Value], action: &str) -> bool {
    let action = action.to_ascii_lowercase();
    let lists = |patterns: &Value| {
        items(patterns).iter().any(|pattern| matches(&text(pattern).to_ascii_lowercase(), &action))
    };
    entries.iter().any(|entry| lists(&entry["actions"]) && !lists(&entry["notActions"]))
}

/// `*` stands for any text, slashes included.
fn matches(pattern: &str, action: &str) -> bool {
    let mut parts = pattern.split('*');
    let Some(rest) = parts.next().and_then(|start| action.strip_prefix(start)) else { return false };
    let Some(end) = parts.next_back() else { return rest.is_empty() };
    parts.try_fold(rest, |rest, part| Some(rest.split_once(part)?.1)).is_some_and(|rest| rest.ends_with(end))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_deny_assignment_counts_only_for_its_scope_actions_and_principals() {
        let group = ResourceId::group_named("s", "Nodes");
        let resource = group.resource("Microsoft.Network/loadBalancers", "ours");
        let principal = |id: &str, kind: &str| json!([{"id": id, "type": kind}]);
        for (key, value, expected) in [
            ("denyAssignmentName", json!("lockdown"), Some(true)),
            ("scope", json!("/subscriptions/s"), Some(true)),
            ("scope", json!("/subscriptions/s/resourceGroups/node"), None),
            ("doNotApplyToChildScopes", json!(true), None),
            ("permissions", json!([{"actions": ["*/delete"]}]), None),
            ("principals", principal("other", "User"), None),
            ("excludePrincipals", principal("us", "ServicePrincipal"), None),
            ("excludePrincipals", principal("other", "ServicePrincipal"), Some(true)),
            ("excludePrincipals", principal("team", "Group"), Some(false)),
        ] {
            let mut deny = json!({
                "scope": group.as_str().to_uppercase(), "permissions": [{"actions": ["*"], "notActions": ["*/read"]}],
                "principals": principal(EVERYONE, "SystemDefined"),
            });
            deny[key] = value;
            let all = DenyAssignments {
                listed: vec![json!({"properties": deny})],
                object_id: Some("us".to_owned()),
            };
            let found = all.denials(&resource, "Microsoft.Network/loadBalancers/write").next();
            assert_eq!(found.map(|denial| denial.is_certain), expected, "{deny}");
        }
    }

    #[test]
    fn wildcards_case_and_exceptions_count_as_in_azure() {
        let roles = Permissions(vec![
            json!({"actions": ["Microsoft.Network/*"], "notActions": ["microsoft.network/*/Delete"]}),
            json!({"actions": ["*/read", "Microsoft.Network/loadBalancers/delete", "Microsoft.Compute/disks"]}),
        ]);
        for (action, allowed) in [
            ("Microsoft.Network/virtualNetworks/subnets/join/action", true),
            ("Microsoft.Network/publicIPPrefixes/delete", false),
            ("Microsoft.Network/loadBalancers/delete", true),
            ("Microsoft.Compute/virtualMachines/read", true),
            ("Microsoft.Compute/disks/write", false),
        ] {
            assert_eq!(roles.allow(action), allowed, "{action}");
        }
    }
}
