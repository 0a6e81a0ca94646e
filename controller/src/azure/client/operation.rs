//! The one poller that follows every long-running operation.

use std::time::Duration;

use egress_common::api::Reason;
use egress_model::backoff::Backoff;
use http::Method;
use reqwest::Url;
use tokio::time::{sleep, timeout};

use super::{Arm, Reply};
use crate::azure::json::{self, State};
use crate::azure::{Error, ResourceId};

const DEADLINE: Duration = Duration::from_secs(30 * 60);
const FIRST_INTERVAL: Duration = Duration::from_millis(250);
/// Compute allows 15 polls a minute.
const INTERVALS: Backoff = Backoff::new(FIRST_INTERVAL, Duration::from_secs(5));
/// A failed poll says nothing about the operation. After this many the caller reads the resource.
const MAX_FAILED_POLLS: u32 = 8;

pub async fn follow(arm: &Arm, id: &ResourceId, accepted: Reply) -> Result<(), Error> {
    let link = |name: &str| accepted.headers.get(name)?.to_str().ok()?.parse::<Url>().ok();
    let polling = match (link("azure-asyncoperation"), link("location")) {
        (Some(url), _) => poll(arm, url, &accepted, operation_outcome),
        (None, Some(url)) if accepted.status == 202 => poll(arm, url, &accepted, location_outcome),
        _ if json::state(&accepted.body) == State::Failed => {
            return Err(Error::new(
                Reason::ProvisioningFailed,
                format!("{} is in the state Failed", id.name()),
            ));
        }
        // If it is still changing, the next reading shows that.
        _ => return Ok(()),
    };
    timeout(DEADLINE, polling).await.unwrap_or_else(|_| {
        Err(Error::new(
            Reason::OperationTimedOut,
            format!("{} is still changing after {DEADLINE:?}", id.name()),
        ))
    })
}

type Outcome = Option<Result<(), Error>>;

async fn poll(arm: &Arm, url: Url, accepted: &Reply, outcome: fn(&Reply) -> Outcome) -> Result<(), Error> {
    let (mut advised, mut polls, mut failures) = (accepted.retry_after(), 0, 0);
    loop {
        sleep(advised.unwrap_or(INTERVALS.pause_after(polls)).max(FIRST_INTERVAL)).await;
        polls += 1;
        match arm.send(Method::GET, &url, None).await {
            Ok(reply) => match outcome(&reply) {
                Some(outcome) => return outcome,
                None => (advised, failures) = (reply.retry_after(), 0),
            },
            Err(error) if failures == MAX_FAILED_POLLS => return Err(error),
            Err(error) => (advised, failures) = (error.retry_after, failures + 1),
        }
    }
}

/// These polls answer 200 even when the operation has failed.
fn operation_outcome(reply: &Reply) -> Outcome {
    match json::text(&reply.body["status"]).to_ascii_lowercase().as_str() {
        "succeeded" => Some(Ok(())),
        "failed" => Some(Err(Error::from_body(&reply.body, Reason::OperationFailed))),
        "canceled" => Some(Err(Error::from_body(&reply.body, Reason::Canceled))),
        _ => None,
    }
}

fn location_outcome(reply: &Reply) -> Outcome {
    (reply.status != 202).then_some(Ok(()))
}
