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
