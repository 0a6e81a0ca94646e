//! Azure's documented token buckets.

use std::collections::BTreeMap;

use http::Method;
use tokio::time::Instant;

use super::Kind;
use super::wire::{Call, Refusal};

#[derive(Default)]
pub struct Buckets(BTreeMap<String, (f64, Instant)>);

struct Limit {
    bucket: String,
    size: f64,
    per_second: f64,
    code: &'static str,
}

const ARM: &str = "SubscriptionRequestsThrottled";
const PROVIDER: &str = "OperationNotAllowed";

fn limits(call: &Call) -> Vec<Limit> {
    let is_read = call.method == Method::GET;
    let path = call.path.to_lowercase();
    let is_list = path.split('/').count().is_multiple_of(2);
    let limit =
        |bucket: &str, size, per_second, code| Limit { bucket: bucket.to_owned(), size, per_second, code };
    let per_minute = |bucket: &str, size, refill: f64| limit(bucket, size, refill / 60.0, PROVIDER);
    let mut limits =
        vec![if is_read { limit("reads", 250.0, 25.0, ARM) } else { limit("writes", 200.0, 10.0, ARM) }];
    match (Kind::of(&path), is_read) {
        _ if call.is_poll() => {
            limits.extend(path.contains("microsoft.compute").then(|| per_minute(&path, 45.0, 15.0)))
        }
        (Some(Kind::ScaleSet), true) if is_list => limits.push(per_minute("ListScaleSets", 1080.0, 360.0)),
        (Some(Kind::ScaleSet), true) => limits.push(per_minute(&format!("get {path}"), 36.0, 12.0)),
        (Some(Kind::Instance | Kind::Vm), true) => limits.push(per_minute("ListVms", 900.0, 300.0)),
        (Some(Kind::ScaleSet | Kind::Instance | Kind::Vm), false) => {
            limits.extend([
                per_minute(&format!("update {path}"), 12.0, 4.0),
                per_minute("Updates", 1500.0, 500.0),
            ]);
        }
        (_, true) => limits.push(per_minute("NetworkReads", 10_000.0, 2000.0)),
        (_, false) => limits.push(per_minute("NetworkWrites", 1000.0, 200.0)),
    }
    limits
}

impl Buckets {
    /// Returns the headers that say what remains.
    pub fn take(&mut self, call: &Call, enforced: bool) -> Result<Vec<(&'static str, String)>, Refusal> {
        let now = Instant::now();
        let mut headers = Vec::new();
        for limit in limits(call).into_iter().filter(|_| enforced) {
            let (level, filled) = self.0.entry(limit.bucket.clone()).or_insert((limit.size, now));
            *level = limit.size.min(*level + (now - *filled).as_secs_f64() * limit.per_second);
            *filled = now;
            if *level < 1.0 {
                let refusal = Refusal::new(
                    429,
                    limit.code,
                    "Too many requests have been received for this subscription.",
                );
                let retry_after = Some(((1.0 - *level) / limit.per_second).ceil() as u64);
                return Err(Refusal {
                    retry_after,
                    detail: (limit.code == PROVIDER).then_some("TooManyRequests"),
                    ..refusal
                });
            }
            *level -= 1.0;
            headers.push(match limit.bucket.as_str() {
                "reads" => ("x-ms-ratelimit-remaining-subscription-reads", level.floor().to_string()),
                "writes" => ("x-ms-ratelimit-remaining-subscription-writes", level.floor().to_string()),
                _ => (
                    "x-ms-ratelimit-remaining-resource",
                    format!("Microsoft.Compute/Policy;{}", level.floor()),
                ),
            });
        }
        Ok(headers)
    }
}
