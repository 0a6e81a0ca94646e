//! The changes that the controller would make in Azure.

use egress_common::review::Outcome;
use serde_json::json;

use crate::cluster::Cluster;
use crate::controller;
use crate::installation::Installation;
use crate::output::{Exit, Report, clean, paint};

pub async fn run(cluster: &Cluster) -> anyhow::Result<Report> {
    let plan = controller::review(cluster, Installation::find(cluster).await?.as_ref()).await?.plan;
    let exit = match (plan.unplanned.is_empty(), plan.changes.is_empty()) {
        (false, _) => Exit::Unknown,
        (true, false) => Exit::Broken,
        (true, true) => Exit::Fine,
    };
    let colour = |line: &str| match line.trim_start_matches("later ").split(' ').next() {
        Some("create") => paint(Outcome::Ok, line),
        Some("update") => paint(Outcome::Warning, line),
        Some("delete" | "not") => paint(Outcome::Failed, line),
        _ => clean(line),
    };
    Ok(Report {
        text: plan.to_string().lines().map(|line| colour(line) + "\n").collect(),
        json: json!(plan),
        exit,
    })
}
