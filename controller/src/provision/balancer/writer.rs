//! The load balancer's one writer. Pools that ask while a write is under way share the next.

use std::time::Duration;

use egress_common::api::Reason;
use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::{sleep, timeout};

use super::{PoolSpec, PortScope, plan};
use crate::azure::{Arm, Error};

type Request = (PoolSpec, oneshot::Sender<Result<(), Error>>);

/// A write takes over a minute, so it is worth waiting for pools that may be about to ask.
const LONGEST_GATHERING: Duration = Duration::from_secs(5);
/// For a pool to start planning after its last write, and to ask from the task that its planning starts.
const HANDOVER: Duration = Duration::from_millis(20);

pub struct Writer {
    requests: mpsc::UnboundedSender<Request>,
    /// Has a receiver for each pool that is planning.
    planning: watch::Sender<()>,
    ends: watch::Sender<()>,
}

impl Writer {
    /// The future does the writing. The queue is short: each pool waits for its answer.
    pub fn new(arm: Arm) -> (Self, impl Future<Output = ()>) {
        let (sender, mut receiver) = mpsc::unbounded_channel::<Request>();
        let (planning, ends) = (watch::Sender::default(), watch::Sender::default());
        let (planners, ended) = (planning.clone(), ends.clone());
        let writing = async move {
            let mut batch = Vec::new();
            while receiver.recv_many(&mut batch, usize::MAX).await > 0 {
                sleep(HANDOVER).await;
                let _ = timeout(LONGEST_GATHERING, planners.closed()).await;
                sleep(HANDOVER).await;
                batch.extend(std::iter::from_fn(|| receiver.try_recv().ok()));
                let result =
                    write(&arm, &batch.iter().map(|(pool_spec, _)| pool_spec).collect::<Vec<_>>()).await;
                // One pool's bad spec must not keep the others' out.
                let separately = batch.len() > 1
                    && result.as_ref().is_err_and(|error| {
                        error.is_refusal() || (error.status.is_none() && !error.is_lost_race())
                    });
                for (pool_spec, answer) in batch.drain(..) {
                    let _ = answer.send(if separately {
                        write(&arm, &[&pool_spec]).await
                    } else {
                        result.clone()
                    });
                }
                ended.send_replace(());
            }
        };
        (Self { requests: sender, planning, ends }, writing)
    }

    /// Holds the next write back, for a moment at most, until this is dropped.
    pub fn announce(&self) -> impl Drop + use<> {
        self.planning.subscribe()
    }

    /// Changes whenever a write ends.
    pub fn ends(&self) -> watch::Receiver<()> {
        self.ends.subscribe()
    }

    pub async fn write(&self, pool_spec: PoolSpec) -> Result<(), Error> {
        let (answer, answered) = oneshot::channel();
        let _ = self.requests.send((pool_spec, answer));
        answered.await.unwrap_or_else(|_| Err(Error::new(Reason::Canceled, "the controller is stopping")))
    }
}

async fn write(arm: &Arm, pool_specs: &[&PoolSpec]) -> Result<(), Error> {
    let existing = arm.get::<()>(&arm.config.balancer).await?;
    if existing.as_ref().is_some_and(|found| found.state.is_unsettled()) {
        return Err(Error::new(
            Reason::AnotherOperationInProgress,
            "someone else is changing the load balancer",
        ));
    }
    let plan =
        |scope| plan(&arm.config, existing.as_ref().map(|found| found.document.tree()), pool_specs, scope);
    let Some(write) = plan(PortScope::Frontend) else { return Ok(()) };
    match arm.write(&write).await {
        // Azure's specification says that ports are unique in a balancer; its docs, in a frontend.
        Err(error) if error.is_refusal() => match plan(PortScope::Balancer) {
            Some(other) if other != write => arm.write(&other).await,
            _ => Err(error),
        },
        result => result,
    }
}
