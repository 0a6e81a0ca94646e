//! Which gateway the pod has, and whether it may use it.

use anyhow::Context;
use egress_common::api::Reason;
use egress_common::conditions::Verdict;
use egress_common::misspelling;
use egress_common::review::Finding;
use egress_common::selection::{
    Choice, MIRROR_ANNOTATION, Offer, Source, Tenant, is_well_formed, read_records,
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
        return failed(Verdict::no(Reason::PodEnded, "The pod has ended."));
    }
    let mut gateways = cluster.gateways(Some(home), None).await?;
    let mut offers: Vec<_> = gateways
        .iter()
        .filter_map(|(key, found)| Some((key.clone(), Offer::of(found.as_ref().ok()?))))
        .collect();
    if let Ok(Some(installation)) = case.installation() {
        offers.extend(
            read_records(&cluster.client, &installation.namespace, Some(home)).await.unwrap_or_default(),
        );
    }
    // A tenant may not be allowed to read its namespace, which often does not matter.
    let namespace = get::<Namespace>(cluster.all(), home).await;
    let tenant = namespace.iter().flatten().next().map(Tenant::of);
    let choice = case.candidate.choose(tenant.as_ref(), offers.iter().map(|(key, offer)| (key, offer)));
    let Some(Choice { gateway: key, source, overruled }) = choice else {
        let namespace = if case.candidate.is_exempt { None } else { namespace? };
        let endpoint = tunnel::own_endpoint(case).await.ok().flatten().map(|found| found.spec);
        if let Some(old) = endpoint.filter(|spec| !spec.static_gateway_configuration.is_empty()) {
            let gateway = old.static_gateway_configuration;
            let message =
                format!("Nothing gives the pod a gateway, but it still has its tunnel to {gateway}.");
            return failed(Verdict::no(Reason::TunnelLeftOver, message));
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
            return failed(Verdict::no(Reason::GatewayDeleted, message));
        }
        None => {
            let message = format!("{named} does not exist. The pod's traffic for it is dropped.");
            return failed(Verdict::no(Reason::GatewayNotFound, message));
        }
        Some(Err(error)) => {
            return failed(Verdict::no(Reason::InvalidSpec, format!("{named} cannot be read: {error}")));
        }
        Some(Ok(gateway)) => gateway,
    };
    if gateway.metadata.deletion_timestamp.is_some() {
        let message = format!("{named} is being deleted. The pod's traffic for it is dropped.");
        return failed(Verdict::no(Reason::GatewayNotFound, message));
    }
    if !Offer::of(&gateway).consents(&key, home, tenant.as_ref()) {
        namespace.context("the gateway's consent depends on the namespace's labels")?;
        let message =
            format!("{named} does not allow the namespace {home}. The pod's traffic for it is dropped.");
        let remedy = format!("Have the gateway's owner set allowedNamespaces to match the labels of {home}.");
        return Ok(Finding {
            remedy,
            ..Finding::failed(STEP, Verdict::no(Reason::GatewayNotAllowed, message))
        });
    }

    let mut message = format!("The pod uses the gateway {key}, chosen by {source}.");
    if !overruled.is_empty() {
        message += &format!(" That overrules the podSelector of {}.", some_of(&overruled));
    }
    *chosen = Some(Chosen { key, status: gateway.status.clone().unwrap_or_default(), gateway });
    Ok(Finding::ok(STEP, message))
}

fn why_none(case: &Case, namespace: Option<&Namespace>) -> Verdict {
    let misspelt = misspelling::find(&case.pod).map(|slip| ("pod", slip));
    let misspelt = misspelt.or_else(|| Some(("namespace", misspelling::find(namespace?)?)));
    if case.pod.spec.as_ref().is_some_and(|spec| spec.host_network == Some(true)) {
        Verdict::no(
            Reason::GatewayIgnoredOnHostNetwork,
            "A hostNetwork pod cannot use a gateway. It leaves by its node.",
        )
    } else if case.pod.annotations().contains_key(MIRROR_ANNOTATION) {
        Verdict::no(Reason::NoGateway, "Selectors and defaults pass over static pods. It leaves by its node.")
    } else if case.candidate.is_exempt {
        Verdict::no(Reason::NoGateway, "The pod is part of static-egress, and always leaves by its node.")
    } else if let Some((owner, slip)) = misspelt {
        Verdict::no(Reason::GatewayAnnotationMisspelt, format!("The {owner} names no gateway: {slip}."))
    } else {
        Verdict::no(
            Reason::NoGateway,
            "No annotation and no podSelector gives the pod a gateway. It leaves by its node.",
        )
    }
}
