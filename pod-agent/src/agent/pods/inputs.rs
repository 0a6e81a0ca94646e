//! What the cluster says to one pod's state machine.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use egress_common::key::Key;
use egress_common::tasks::TASKS;
use egress_datapath::pod::{Environment, NetworkSpec};
use egress_model::Lookup;
use egress_model::pod::{Egress, EgressPlan, Inputs};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::context::Context;
use crate::agent::attachment::{Attachment, gateway_of};
use crate::agent::desired_egress::{Allowance, DesiredEgress, DesiredEgressWatch};
use crate::agent::routing::Routing;

/// How long the API server has to confirm a change of gateway, and the pause before it is asked again.
const CONFIRMATION_DEADLINE: Duration = Duration::from_secs(2);
const CONFIRMATION_PAUSE: Duration = Duration::from_secs(1);
/// The pod cannot fail over while its PodEndpoint is being written.
const PUBLISHING_DEADLINE: Duration = Duration::from_secs(1);

/// For a pod that is starting. It keeps the plan that it was given.
pub struct NewPod<'a> {
    pub context: &'a Context,
    pub attachment: &'a Attachment,
    pub routing: Routing,
}

impl Environment for NewPod<'_> {
    fn inputs(&mut self, egress: &Egress) -> Inputs {
        with_endpoints(egress.plan.clone(), egress, &self.routing, &self.attachment.pod)
    }

    async fn changed(&mut self) {
        self.routing.changed().await;
    }

    async fn save(&mut self, spec: &NetworkSpec) {
        self.context.store.save(&Attachment { spec: spec.clone(), ..self.attachment.clone() });
    }
}

/// For a pod that runs. Its plan follows the cluster.
pub struct RunningPod {
    context: Arc<Context>,
    /// As it was last saved.
    pub attachment: Attachment,
    routing: Routing,
    desired_egress: DesiredEgressWatch,
    change: Option<GatewayChange>,
}

/// A change of gateway that the watches show. They can lag, so the API server must confirm it.
struct GatewayChange {
    to: Option<Key>,
    is_confirmed: watch::Receiver<bool>,
}

impl RunningPod {
    pub fn new(context: Arc<Context>, attachment: Attachment) -> Self {
        let (routing, desired_egress) = (context.routing.clone(), context.desired_egress.clone());
        Self { context, attachment, routing, desired_egress, change: None }
    }

    /// `None` if it is not known.
    pub fn desired(&self) -> Option<DesiredEgress> {
        self.desired_egress.borrow().get(&self.attachment.pod_uid).cloned()
    }

    /// Whether the pod is known to need another gateway than it has, or none.
    pub fn is_behind(&self) -> bool {
        self.desired().is_some_and(|desired| desired.gateway() != self.attachment.gateway().as_ref())
    }

    /// The gateway that the pod is to have now.
    fn confirmed_gateway(&mut self, current: Option<Key>, desired: Option<&DesiredEgress>) -> Option<Key> {
        let Some(wanted) =
            desired.map(|desired| desired.gateway().cloned()).filter(|wanted| *wanted != current)
        else {
            self.change = None;
            return current;
        };
        let change = self.change.take().filter(|change| change.to == wanted);
        let change = change.unwrap_or_else(|| self.ask_api_server(wanted.clone()));
        let is_confirmed = *self.change.insert(change).is_confirmed.borrow_and_update();
        if is_confirmed { wanted } else { current }
    }

    /// In a task of its own, so that a slow API server holds up no failover.
    fn ask_api_server(&self, to: Option<Key>) -> GatewayChange {
        let (confirm, is_confirmed) = watch::channel(false);
        let (context, gateway) = (Arc::clone(&self.context), to.clone());
        let (pod, uid) = (self.attachment.pod.clone(), self.attachment.pod_uid.clone());
        TASKS.spawn_finite("confirmation", async move {
            while !confirm.is_closed() {
                let asked = context.confirmer.confirms(&pod, &uid, gateway.as_ref());
                if let Ok(Ok(true)) = timeout(CONFIRMATION_DEADLINE, asked).await {
                    confirm.send_replace(true);
                    return;
                }
                sleep(CONFIRMATION_PAUSE).await;
            }
        });
        GatewayChange { to, is_confirmed }
    }

    /// A running pod keeps whatever cannot be told. `None` if it cannot be given this gateway yet.
    fn plan_for(
        &self,
        gateway: &Key,
        old: &EgressPlan,
        desired: Option<&DesiredEgress>,
    ) -> Option<EgressPlan> {
        let old_ranges = old.gateways.get(&gateway.into()).map(|ranges| (ranges.clone(), old.direct.clone()));
        let desired = desired.filter(|desired| desired.gateway().is_some());
        let is_past_limit =
            desired.is_some_and(|desired| matches!(desired.allowance, Allowance::PastLimit(_)));
        let ranges = match (is_past_limit, &old_ranges) {
            (true, _) => self.routing.everything(),
            (false, Some(_)) => self.routing.ranges(gateway),
            (false, None) => self.routing.ranges_or_everything(gateway),
        };
        let (tunnelled, direct) = ranges.ok().or(old_ranges)?;
        // A pod's first gateway carries nothing until its policies are known.
        let old_permits = if old.gateways.is_empty() { Some(Vec::new()) } else { old.permits.clone() };
        Some(EgressPlan {
            gateways: [(gateway.into(), tunnelled)].into(),
            direct,
            services: self.routing.services(&self.attachment.pod.namespace).unwrap_or(old.services.clone()),
            permits: match desired {
                Some(desired) => desired.permits(old_permits),
                None => old_permits,
            },
        })
    }
}

impl Environment for RunningPod {
    fn inputs(&mut self, egress: &Egress) -> Inputs {
        let (old, desired) = (&egress.plan, self.desired());
        let plan = match self.confirmed_gateway(gateway_of(old), desired.as_ref()) {
            Some(gateway) => self.plan_for(&gateway, old, desired.as_ref()).unwrap_or_else(|| old.clone()),
            None => EgressPlan::default(),
        };
        with_endpoints(plan, egress, &self.routing, &self.attachment.pod)
    }

    async fn changed(&mut self) {
        let confirmed = async { self.change.as_mut()?.is_confirmed.changed().await.ok() };
        tokio::select! {
            () = self.routing.changed() => {}
            Ok(()) = self.desired_egress.changed() => {}
            Some(()) = confirmed => {}
        }
    }

    async fn save(&mut self, spec: &NetworkSpec) {
        let old = std::mem::replace(&mut self.attachment.spec, spec.clone());
        self.context.store.save(&self.attachment);
        if old == *spec {
            return;
        }
        self.context.pod_endpoints.note_change();
        // A new gateway cannot answer before it has the pod's key, so this does not wait its turn in the background.
        let known = BTreeSet::from_iter(old.egress.gateways());
        if spec.egress.gateways().any(|gateway| !known.contains(gateway)) {
            let published =
                timeout(PUBLISHING_DEADLINE, self.context.pod_endpoints.publish(&self.attachment)).await;
            if !matches!(published, Ok(Ok(()))) {
                tracing::debug!("moving without a handshake: the PodEndpoint is not written yet");
            }
        }
    }
}

/// Adds what is known of the plan's gateways, and of those that the pod has tunnels to.
fn with_endpoints(plan: EgressPlan, egress: &Egress, routing: &Routing, pod: &Key) -> Inputs {
    let gateways = BTreeSet::from_iter(plan.gateways.keys().chain(egress.gateways()).cloned());
    let look_up = |gateway| -> (_, Lookup<_>) {
        let endpoints = routing.endpoints(&Key::from(&gateway), &pod.namespace);
        (gateway, endpoints)
    };
    Inputs { plan, gateways: gateways.into_iter().map(look_up).collect() }
}
