//! Keys that were probably meant to be the gateway annotation.

use kube::ResourceExt;

use crate::names::GATEWAY_ANNOTATION;

const MAX_TYPOS: usize = 3;

/// What is wrong, for a pod or namespace that lacks the annotation but has something like it.
pub fn find(object: &impl ResourceExt) -> Option<String> {
    if object.annotations().contains_key(GATEWAY_ANNOTATION) {
        return None;
    }
    let annotations = object.annotations().keys().map(|key| ("annotation", key));
    let mut keys = annotations.chain(object.labels().keys().map(|key| ("label", key)));
    let (kind, key) = keys.find(|(_, key)| resembles_the_annotation(key))?;
    Some(format!("it has the {kind} {key}, but needs the annotation {GATEWAY_ANNOTATION}"))
}

/// Whatever its prefix, case and punctuation.
fn resembles_the_annotation(key: &str) -> bool {
    let name = key.rsplit('/').next().unwrap_or(key).to_lowercase().replace(['-', '_', '.'], "");
    name == "staticgateway"
        || name == "staticgatewayconfig"
        || strsim::levenshtein(&name, "staticgatewayconfiguration") <= MAX_TYPOS
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn other_products_keys_are_not_taken_for_ours() {
        for key in
            ["gateway.istio.io/managed", "gateway.networking.k8s.io/gateway-name", "static", "configuration"]
        {
            assert!(!resembles_the_annotation(key), "{key}");
        }
        for key in [
            "kubernetes.azure.com/StaticGatewayConfiguration",
            "static-gateway-config",
            "azure.com/static_gateway",
        ] {
            assert!(resembles_the_annotation(key), "{key}");
        }
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn any_one_misspelling_is_noticed(place in 0..GATEWAY_ANNOTATION.len(), typed in "[a-z]{0,2}") {
            prop_assume!(GATEWAY_ANNOTATION.as_bytes()[place] != b'/');
            let mut key = GATEWAY_ANNOTATION.to_owned();
            key.replace_range(place..=place, &typed);
            prop_assert!(resembles_the_annotation(&key));
        }
    }
}
