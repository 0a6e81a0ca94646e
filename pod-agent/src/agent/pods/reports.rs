//! What the agent says of its pods, to Prometheus and to `kubectl egress explain`.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use axum::extract::Path;
use axum::http::StatusCode;
use axum::routing::get;
use axum::{Json, Router};
use egress_common::coverage::{self, Gap, REPORT_PATH, Report};
use egress_common::ids::PodUid;
use egress_common::key::Key;
use egress_common::metrics::Source;
use egress_datapath::{Netns, pod};
use tokio::time::timeout;

use super::Pods;
use crate::agent::metrics::{DENIED, GAPS};

/// A pod's task that is busy for longer is stuck, and what it last said may be wrong.
const PATIENCE: Duration = Duration::from_secs(5);

/// It says nothing until it has been given the pods.
#[derive(Clone, Default)]
pub struct Reporter(Arc<OnceLock<Arc<Pods>>>);

impl Reporter {
    pub fn report_on(&self, pods: &Arc<Pods>) {
        self.0.get_or_init(|| Arc::clone(pods));
    }

    /// Only those who may read a pod know its UID. No answer is a 503, which clients retry without showing it.
    pub fn routes(self) -> Router {
        let answer = async move |Path(uid): Path<PodUid>| {
            let pods = self.0.get().ok_or((StatusCode::INTERNAL_SERVER_ERROR, "it is starting"))?;
            let report = timeout(PATIENCE, pods.report(&uid)).await;
            let report = report
                .map_err(|_| (StatusCode::INTERNAL_SERVER_ERROR, "its work on the pod does not end"))?;
            report.map(Json).ok_or((StatusCode::NOT_FOUND, "it knows of no such tunnel"))
        };
        Router::new().route(&format!("{REPORT_PATH}{{uid}}"), get(answer))
    }
}

impl Source for Reporter {
    async fn refresh(&mut self) {
        let Some(pods) = self.0.get() else { return };
        let gaps = pods.gaps();
        for gap in Gap::ALL {
            GAPS.set([gap.label()], gaps.get(&gap).copied().unwrap_or_default());
        }
        DENIED.clear();
        for attachment in pods.context.store.all().iter().filter(|found| found.plan().permits.is_some()) {
            if let Ok(Some(netns)) = Netns::open(&attachment.netns)
                && let Ok(Some(packets)) = pod::denied_packets(&netns).await
            {
                DENIED.add([&attachment.pod.to_string()], packets);
            }
        }
    }
}

impl Pods {
    async fn report(&self, pod_uid: &PodUid) -> Option<Report> {
        let id = &self.context.store.all().into_iter().find(|found| found.pod_uid == *pod_uid)?.sandbox_id;
        let _turn = self.turns.take(id.as_str()).await;
        let (attachment, status) = (self.context.store.get(id)?, self.context.pod_endpoints.status(id)?);
        let routing = &self.context.routing;
        let follows = |gateway: &Key| {
            let (tunnelled, direct) = routing.ranges(gateway).ok()?;
            let has_them = (Some(&tunnelled), &direct)
                == (attachment.plan().gateways.get(&gateway.into()), &attachment.plan().direct);
            routing.generation(gateway).filter(|_| has_them)
        };
        Some(Report {
            gateway: attachment.gateway(),
            generation: attachment.gateway().as_ref().and_then(follows),
            ready: status.ready,
            node: status.node,
        })
    }

    fn gaps(&self) -> BTreeMap<Gap, u32> {
        let (attachments, mut gaps) = (self.context.store.all(), BTreeMap::new());
        for pod in self.context.local_pods.read().valid.values() {
            let attachment = attachments.iter().find(|found| found.pod_uid == pod.uid);
            let tunnel = attachment.and_then(|found| {
                let works = self
                    .context
                    .pod_endpoints
                    .status(&found.sandbox_id)
                    .is_some_and(|status| status.ready.holds);
                Some((found.gateway()?, works))
            });
            let choice = self.context.routing.selection.choose(&pod.info).found();
            let wanted = coverage::expected_gateway(&pod.info, choice.as_ref());
            if let Some(gap) = wanted.and_then(|wanted| {
                Gap::of(pod.stage, &wanted, tunnel.as_ref().map(|(gateway, works)| (gateway, *works)))
            }) {
                *gaps.entry(gap).or_default() += 1;
            }
        }
        gaps
    }
}
