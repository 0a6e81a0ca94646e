//! What the identity may do, as Azure itself says. Asking changes nothing.

use http::Method;
use serde_json::Value;

use super::json::{items, text};
use super::{Arm, Error, ResourceId};

/// Stops a `nextLink` that leads in a circle.
const MAX_PAGES: usize = 20;

/// One entry for each role that the identity has on a scope.
pub struct Permissions(Vec<Value>);

impl Permissions {
    pub async fn read(arm: &Arm, scope: &ResourceId) -> Result<Self, Error> {
        let invalid = || Error::new("InvalidReply", format!("cannot follow the permissions on {scope}"));
        let mut url = arm.config.endpoint.clone();
        url.set_path(&format!("{scope}/providers/Microsoft.Authorization/permissions"));
        url.set_query(Some("api-version=2022-04-01"));
        let mut roles = Vec::new();
        for _ in 0..MAX_PAGES {
            let page = arm.send(Method::GET, &url, None).await?.body;
            roles.extend_from_slice(page["value"].as_array().ok_or_else(invalid)?);
            match text(&page["nextLink"]) {
                "" => return Ok(Self(roles)),
                next => url = next.parse().map_err(|_| invalid())?,
            }
        }
        Err(invalid())
    }

    /// A role's `notActions` take nothing away from another role.
    pub fn allow(&self, action: &str) -> bool {
        let action = action.to_ascii_lowercase();
        let lists = |patterns: &Value| {
            items(patterns).iter().any(|pattern| matches(&text(pattern).to_ascii_lowercase(), &action))
        };
        self.0.iter().any(|role| lists(&role["actions"]) && !lists(&role["notActions"]))
    }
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
