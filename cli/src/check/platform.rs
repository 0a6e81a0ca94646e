//! The API server, and what is installed on it.

use std::collections::BTreeSet;

use anyhow::Context;
use egress_common::api;
use egress_common::api::Reason;
use egress_common::conditions::Condition;
use egress_common::review::Finding;
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1::Namespace;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::ResourceExt;
use kube::api::ListParams;

use super::Findings;
use crate::cluster::{Cluster, brief, get, list};
use crate::installation::{Installation, argument};
use crate::output::some_of;

pub const VERSION: &str = "Kubernetes";
pub const DEFINITIONS: &str = "CRDs";
pub const ADMISSION: &str = "pod security";
pub const TAKEOVER: &str = "takeover";

const OLDEST_MINOR: u32 = 33;

pub async fn version(cluster: &Cluster) -> Findings {
    let version = cluster.client.apiserver_version().await.map_err(brief)?.git_version;
    let minor = version.split('.').nth(1).and_then(|minor| minor.parse::<u32>().ok());
    let message = format!("The API server is {version}, and 1.{OLDEST_MINOR} or later is needed.");
    Ok(vec![match minor.with_context(|| format!("cannot read the version {version}"))? {
        ..OLDEST_MINOR => Finding::failed(VERSION, Condition::no(Reason::KubernetesTooOld, message)),
        _ => Finding::ok(VERSION, message),
    }])
}

/// The API server drops a field that its definition lacks, and Helm upgrades no definition.
pub async fn definitions(cluster: &Cluster, installation: Option<&Installation>) -> Findings {
    let (mut absent, mut outdated) = (Vec::new(), Vec::new());
    for wanted in api::definitions() {
        match get::<CustomResourceDefinition>(cluster.all(), &wanted.name_any()).await? {
            None => absent.push(wanted.spec.names.plural),
            Some(found) if !fields(&wanted).is_subset(&fields(&found)) => {
                outdated.push(wanted.spec.names.plural)
            }
            Some(_) => {}
        }
    }
    let why = Condition::no(
        Reason::DefinitionsOutdated,
        format!("These are missing, or lack fields: {}.", [absent.as_slice(), &outdated].concat().join(", ")),
    );
    Ok(vec![match installation {
        _ if absent.is_empty() && outdated.is_empty() => Finding::ok(DEFINITIONS, "All are current."),
        None if outdated.is_empty() => Finding::ok(DEFINITIONS, "The chart will install them."),
        Some(found) if !found.is_dry_run() => Finding::failed(DEFINITIONS, why),
        _ => Finding::warning(DEFINITIONS, why),
    }])
}

/// The fields of the spec and the status.
fn fields(definition: &CustomResourceDefinition) -> BTreeSet<(&String, &String)> {
    let schemas = definition
        .spec
        .versions
        .iter()
        .filter_map(|version| version.schema.as_ref()?.open_api_v3_schema.as_ref());
    let parts = schemas.flat_map(|schema| schema.properties.iter().flatten());
    parts
        .flat_map(|(part, schema)| schema.properties.iter().flatten().map(move |(field, _)| (part, field)))
        .collect()
}

pub async fn admission(cluster: &Cluster, installation: Option<&Installation>) -> Findings {
    let name = installation.map(|found| &found.namespace).or(cluster.install_namespace.as_ref());
    let Some(name) = name else { return Ok(Vec::new()) };
    let namespace = get::<Namespace>(cluster.all(), name).await?.unwrap_or_default();
    Ok(vec![match namespace
        .labels()
        .get("pod-security.kubernetes.io/enforce")
        .filter(|level| *level != "privileged")
    {
        None => Finding::ok(ADMISSION, format!("No label on the namespace {name} forbids privileged pods.")),
        Some(level) => {
            let message =
                format!("The namespace {name} enforces the level {level}, which refuses the agents.");
            Finding::failed(ADMISSION, Condition::no(Reason::PrivilegedPodsRefused, message))
        }
    }])
}

/// Only a Lease in a shared namespace keeps the two controllers from writing at once.
pub async fn takeover(cluster: &Cluster, installation: Option<&Installation>) -> Findings {
    let which = ListParams::default().fields("metadata.name=kube-egress-gateway-controller-manager");
    let assess = |theirs: &Deployment| {
        let (home, spec) = (theirs.namespace().unwrap_or_default(), theirs.spec.as_ref()?);
        let elects =
            spec.template.spec.as_ref().and_then(|pod| argument(pod, "--leader-elect")) == Some("true");
        let found = format!("kube-egress-gateway's controller is in the namespace {home}");
        let gaps = [
            (!elects).then(|| "it takes no Lease".to_owned()),
            installation.filter(|ours| ours.skips_the_lease()).map(|_| "ours takes no Lease".to_owned()),
            installation
                .filter(|ours| ours.namespace != home)
                .map(|ours| format!("ours is in {}", ours.namespace)),
        ];
        let gaps = some_of(gaps.into_iter().flatten());
        let why =
            Condition::no(Reason::TwoControllers, format!("{found}, and both could write at once: {gaps}."));
        Some(match installation {
            _ if spec.replicas == Some(0) => Finding::ok(TAKEOVER, format!("{found}, scaled to zero.")),
            _ if gaps.is_empty() => Finding::ok(TAKEOVER, format!("{found}, and takes the Lease there.")),
            Some(ours) if !ours.is_dry_run() => Finding::failed(TAKEOVER, why),
            _ => Finding::warning(TAKEOVER, why),
        })
    };
    Ok(list::<Deployment>(cluster.all(), which).await?.iter().filter_map(assess).collect())
}
