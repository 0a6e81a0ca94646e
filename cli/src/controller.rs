//! Asks the controller for its review, through the API server's pod proxy.

use anyhow::Context;
use egress_common::review::{PATH, POD_UID_HEADER, Review};
use kube::ResourceExt;

use crate::cluster::{self, Cluster};
use crate::installation::{CONTROLLER, Installation, argument};

pub async fn review(cluster: &Cluster, installation: Option<&Installation>) -> anyhow::Result<Review> {
    let installation =
        installation.context("static-egress is not installed: install its chart with dryRun=true")?;
    let namespace = &installation.namespace;
    let pods = installation.pods(cluster, CONTROLLER, None).await?;
    let pod = pods.iter().filter(|pod| cluster::is_ready(pod)).max_by_key(|pod| pod.creation_timestamp());
    let pod = pod.with_context(|| format!("no controller is ready in the namespace {namespace}"))?;
    let name = pod.name_any();
    let port = pod.spec.as_ref().and_then(|spec| argument(spec, "--review-bind-port")?.parse::<u16>().ok());
    let port =
        port.with_context(|| format!("the controller {name} has no --review-bind-port: upgrade the chart"))?;

    let request =
        http::Request::get(format!("/api/v1/namespaces/{namespace}/pods/{name}:{port}/proxy{PATH}"))
            .header(POD_UID_HEADER, pod.uid().unwrap_or_default())
            .body(Vec::new())?;
    let answer = cluster.client.request(request).await.map_err(cluster::brief);
    answer.with_context(|| format!("cannot ask the controller {name}"))
}
