//! Lets an agent show what it knows, at `/state/UID` on its health port.
//!
//! That port is open to the node's network. So a caller must know the UID of the agent's pod, which takes the
//! right to read pods in the chart's namespace.

use std::time::Duration;

use axum::extract::Path;
use axum::http::StatusCode;
use axum::routing::get;
use axum::{Json, Router};
use serde_json::Value;
use tokio::sync::{mpsc, oneshot};
use tokio::time::timeout;

const MOST_WAITING: usize = 4;
const DEADLINE: Duration = Duration::from_secs(5);

/// The callers that wait for a dump. Each takes one JSON document, which must hold no private key.
pub type Requests = mpsc::Receiver<oneshot::Sender<Value>>;

/// The route, and the requests that come by it. Without a UID there are none.
pub fn route(pod_uid: Option<String>) -> (Router, Requests) {
    let (sender, requests) = mpsc::channel(MOST_WAITING);
    let answer = async move |Path(given): Path<String>| {
        if pod_uid != Some(given) {
            return Err((StatusCode::FORBIDDEN, "that is not the UID of the agent's pod"));
        }
        let (reply, dump) = oneshot::channel();
        let _ = sender.try_send(reply);
        // Not a 503, which clients retry without showing it.
        let busy = (StatusCode::INTERNAL_SERVER_ERROR, "the agent is starting, or busy");
        timeout(DEADLINE, dump).await.ok().and_then(Result::ok).map(Json).ok_or(busy)
    };
    (Router::new().route("/state/{uid}", get(answer)), requests)
}
