//! What is counted of our requests.

use std::time::Duration;

use egress_common::metrics::{Counter, Histogram};
use http::{Method, StatusCode};

pub static REQUESTS: Counter<2> = Counter::new(
    "static_egress_azure_requests_total",
    ["method", "code"],
    "Requests to Azure Resource Manager, polls included. The code is the HTTP status, or `none` if no reply came.",
);
pub static REQUEST_TIME: Histogram<1> = Histogram::with_buckets(
    "static_egress_azure_request_duration_seconds",
    ["method"],
    &[0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0],
    "How long each of those requests took, without the operation that it began.",
);
pub static THROTTLED: Counter<0> = Counter::new(
    "static_egress_azure_throttled_total",
    [],
    "Requests refused for their rate. A 429 that only means another operation is running is not one.",
);
pub static SIGN_IN_FAILURES: Counter<0> = Counter::new(
    "static_egress_azure_sign_in_failures_total",
    [],
    "Requests that were never sent, for want of a token.",
);

pub(super) fn count_request(method: &Method, status: Option<StatusCode>, time: Duration) {
    REQUESTS.add([method.as_str(), status.as_ref().map_or("none", StatusCode::as_str)], 1);
    REQUEST_TIME.observe([method.as_str()], time);
}
