//! The rules by which the API server refuses an invalid gateway.

use kube::core::{Message, Rule};
use schemars::Schema;
use serde_json::{Value, json};

const MAX_EXCLUDE_CIDRS: usize = 8192;

pub(super) fn gateway_spec(schema: &mut Schema) {
    let set = |path: &str| format!("(has(self.{path}) && self.{path}.trim() != '')");
    let in_profile = |test: String| format!("(has(self.gatewayVmssProfile) && {test})");
    let pool = set("gatewayNodepoolName");
    let group = in_profile(set("gatewayVmssProfile.vmssResourceGroup"));
    let name = in_profile(set("gatewayVmssProfile.vmssName"));
    let size = "self.?gatewayVmssProfile.?publicIpPrefixSize.orValue(0) != 0";
    let profile = format!("({group} || {name} || {size})");
    let prefix = set("publicIpPrefixId");
    let prefix_id = "(?i)^/subscriptions/[^/]+/resourceGroups/[^/]+/providers/Microsoft[.]Network/publicIPPrefixes/[^/]+/?$";

    let rules = [
        (
            format!("{pool} || {profile}"),
            ".gatewayNodepoolName",
            "set either gatewayNodepoolName or gatewayVmssProfile",
        ),
        (
            format!("!({pool} && {profile})"),
            ".gatewayVmssProfile",
            "set only one of gatewayNodepoolName and gatewayVmssProfile",
        ),
        (
            format!("{pool} || !{profile} || {group}"),
            ".gatewayVmssProfile.vmssResourceGroup",
            "gatewayVmssProfile needs vmssResourceGroup",
        ),
        (
            format!("{pool} || !{profile} || {name}"),
            ".gatewayVmssProfile.vmssName",
            "gatewayVmssProfile needs vmssName",
        ),
        (
            format!("{pool} || !{profile} || {size} || {prefix} || !self.provisionPublicIps"),
            ".gatewayVmssProfile.publicIpPrefixSize",
            "gatewayVmssProfile needs publicIpPrefixSize (usually 28 to 31) for a prefix to be created",
        ),
        (
            format!("self.provisionPublicIps || !({prefix})"),
            ".publicIpPrefixId",
            "publicIpPrefixId cannot be set while provisionPublicIps is false",
        ),
        (
            format!("!({prefix}) || self.publicIpPrefixId.trim().matches('{prefix_id}')"),
            ".publicIpPrefixId",
            "publicIpPrefixId must have the form /subscriptions/ID/resourceGroups/GROUP/providers/Microsoft.Network/publicIPPrefixes/NAME",
        ),
    ];
    let rules = rules.map(|(rule, field, message)| Rule::new(rule).message(message).field_path(field));
    schema.insert("x-kubernetes-validations".to_owned(), json!(rules));

    if let Some(Value::Object(properties)) = schema.get_mut("properties") {
        properties.insert("excludeCIDRs".to_owned(), misplaced("array", "this field is spelt excludeCidrs"));
        properties.insert(
            "publicIpPrefixSize".to_owned(),
            misplaced("integer", "this field belongs in gatewayVmssProfile.publicIpPrefixSize"),
        );
    }
}

/// A field that kube-egress-gateway's docs get wrong. Helm would drop an unknown field silently,
/// so it is declared, and always refused.
fn misplaced(kind: &str, message: &str) -> Value {
    let mut schema = json!({
        "type": kind,
        "description": format!("Always refused: {message}."),
        "x-kubernetes-validations": [Rule::new("false").message(message)],
    });
    if kind == "array" {
        schema["items"] = json!({"type": "string"});
    }
    schema
}

/// Accepts what [`crate::cidr::parse_list`] reads.
pub(super) fn cidr_list(schema: &mut Schema) {
    let rule = Rule::new("self.trim() == '' || isCIDR(self.trim()) || isIP(self.trim())")
        .message(Message::Expression("'\"' + self + '\" is neither a CIDR nor an IP address'".to_owned()));
    schema.insert("maxItems".to_owned(), json!(MAX_EXCLUDE_CIDRS));
    schema.insert(
        "items".to_owned(),
        json!({"type": "string", "maxLength": 64, "x-kubernetes-validations": [rule]}),
    );
}
