//! Which gateway the pod has, and whether it may use it.

use anyhow::Context;
use egress_common::api::Reason;
use egress_common::conditions::Condition;
use egress_common::misspelling;
use egress_common::review::Finding;
use egress_common::selection::{
    Choice, GatewaySelectors, MIRROR_ANNOTATION, NamespaceInfo, Source, is_well_formed, read_records,
};
use k8s_openapi::api::core::v1::Namespace;
use kube::ResourceExt;

use super::{Case, Chosen, tunnel};
use crate::cluster::get;
use crate::output::some_of;

pub const STEP: &str = "selection";

pub async fn check(case: &Case<'_>, chosen: &mut Option<Chosen>) -> anyhow::Result<Finding> {
    let (cluster, home) = (case.cluster, case.key.namespace.as_str());
    let failed = |why| Ok(Finding::failed(STEP, why));
    if matches!(case.phase(), "Succeeded" | "Failed") {
        return failed(Condition::no(Reason::PodEnded, "The pod has ended."));
    }
    let mut gateways = cluster.gateways(Some(home), None).await?;
    let mut all_selectors: Vec<_> = gateways
        .iter()
        .filter_map(|(key, found)| Some((key.clone(), GatewaySelectors::of(found.as_ref().ok()?))))
        .collect();
    if let Ok(Some(installation)) = case.installation() {
        all_selectors.extend(
            read_records(&cluster.client, &installation.namespace, Some(home)).await.unwrap_or_default(),
        );
    }
    // A tenant may not be allowed to read its namespace, which often does not matter.
    let namespace = get::<Namespace>(cluster.all(), home).await;
    let namespace_info = namespace.iter().flatten().next().map(NamespaceInfo::of);
    let choice = case
        .info
        .choose(namespace_info.as_ref(), all_selectors.iter().map(|(key, selectors)| (key, selectors)));
    let Some(Choice { gateway: key, source, overruled }) = choice else {
        let namespace = if case.info.is_exempt { None } else { namespace? };
        let endpoint = tunnel::own_endpoint(case).await.ok().flatten().map(|found| found.spec);
        if let Some(old) = endpoint.filter(|spec| !spec.static_gateway_configuration.is_empty()) {
            let gateway = old.static_gateway_configuration;
            let message =
                format!("Nothing gives the pod a gateway, but it still has its tunnel to {gateway}.");
            return failed(Condition::no(Reason::TunnelLeftOver, message));
        }
        return failed(why_none(case, namespace.as_ref()));
    };

    if key.namespace != home && is_well_formed(&key) {
        gateways = cluster.gateways(Some(&key.namespace), Some(&key.name)).await?;
    }
    let named = format!("The gateway {key}, chosen by {source},");
    let gateway = match gateways.remove(&key) {
        None if source == Source::DeletedGateway => {
            let message = format!("{named} has been deleted. The pod's traffic for it is dropped.");
            return failed(Condition::no(Reason::GatewayDeleted, message));
        }
        None => {
            let message = format!("{named} does not exist. The pod's traffic for it is dropped.");
            return failed(Condition::no(Reason::GatewayNotFound, message));
        }
        Some(Err(error)) => {
            return failed(Condition::no(Reason::InvalidSpec, format!("{named} cannot be read: {error}")));
        }
        Some(Ok(gateway)) => gateway,
    };
    if gateway.metadata.deletion_timestamp.is_some() {
        let message = format!("{named} is being deleted. The pod's traffic for it is dropped.");
        return failed(Condition::no(Reason::GatewayNotFound, message));
    }
    if !GatewaySelectors::of(&gateway).consents(&key, home, namespace_info.as_ref()) {
        namespace.context("the gateway's consent depends on the namespace's labels")?;
        let message =
            format!("{named} does not allow the namespace {home}. The pod's traffic for it is dropped.");
        let remedy = format!("Have the gateway's owner set allowedNamespaces to match the labels of {home}.");
        return Ok(Finding {
            remedy,
            ..Finding::failed(STEP, Condition::no(Reason::GatewayNotAllowed, message))
        });
    }

    let mut message = format!("The pod uses the gateway {key}, chosen by {source}.");
    if !overruled.is_empty() {
        message += &format!(" That overrules the podSelector of {}.", some_of(&overruled));
    }
    *chosen = Some(Chosen { key, status: gateway.status.clone().unwrap_or_default(), gateway });
    Ok(Finding::ok(STEP, message))
}

fn why_none(case: &Case, namespace: Option<&Namespace>) -> Condition {
    let misspelt = misspelling::find(&case.pod).map(|misspelling| ("pod", misspelling));
    let misspelt = misspelt.or_else(|| Some(("namespace", misspelling::find(namespace?)?)));
    if case.pod.spec.as_ref().is_some_and(|spec| spec.host_network == Some(true)) {
        Condition::no(
            Reason::GatewayIgnoredOnHostNetwork,
            "A hostNetwork pod cannot use a gateway. It leaves by its node.",
        )
    } else if case.pod.annotations().contains_key(MIRROR_ANNOTATION) {
        Condition::no(
            Reason::NoGateway,
            "Selectors and defaults pass over static pods. It leaves by its node.",
        )
    } else if case.info.is_exempt {
        Condition::no(Reason::NoGateway, "The pod is part of static-egress, and always leaves by its node.")
    } else if let Some((owner, misspelling)) = misspelt {
        Condition::no(
            Reason::GatewayAnnotationMisspelt,
            format!("The {owner} names no gateway: {misspelling}."),
        )
    } else {
        Condition::no(
            Reason::NoGateway,
            "No annotation and no podSelector gives the pod a gateway. It leaves by its node.",
        )
    }
}
