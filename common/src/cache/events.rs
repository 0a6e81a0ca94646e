//! A watch that is tried again for as long as it fails.

use std::fmt::Debug;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::BoxStream;
use kube::runtime::watcher::{self, Config, Error, Event, InitialListStrategy};
use kube::{Api, Resource};
use serde::de::DeserializeOwned;
use tokio::time::{Instant, sleep_until};

use egress_model::backoff::Backoff;

const FIRST_PAUSE: Duration = Duration::from_millis(250);
/// A call that does not arrive costs the API server nothing, and its return must be noticed soon.
const LONGEST_PAUSE_WHILE_AWAY: Duration = Duration::from_secs(2);
const LONGEST_PAUSE_WHILE_REFUSED: Duration = Duration::from_secs(30);
/// How an API server says that it cannot stream a listing.
const CANNOT_STREAM: [u16; 3] = [400, 422, 500];

pub struct Events<K> {
    api: Api<K>,
    config: Config,
    stream: BoxStream<'static, watcher::Result<Event<K>>>,
    away: Backoff,
    refused: Backoff,
    paused_until: Option<Instant>,
}

impl<K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug + Send + 'static> Events<K> {
    pub fn new(api: Api<K>, config: Config) -> Self {
        Self {
            stream: watcher::watcher(api.clone(), config.clone()).boxed(),
            api,
            config,
            away: Backoff::new(FIRST_PAUSE, LONGEST_PAUSE_WHILE_AWAY),
            refused: Backoff::new(FIRST_PAUSE, LONGEST_PAUSE_WHILE_REFUSED),
            paused_until: None,
        }
    }

    pub fn list_again(&mut self) {
        self.stream = watcher::watcher(self.api.clone(), self.config.clone()).boxed();
    }

    /// Safe to cancel.
    pub async fn next(&mut self) -> Event<K> {
        loop {
            if let Some(end) = self.paused_until {
                sleep_until(end).await;
                self.paused_until = None;
            }
            match self.stream.next().await {
                // These come before the listing is known to work.
                Some(Ok(event @ (Event::Init | Event::InitApply(_)))) => return event,
                Some(Ok(event)) => {
                    self.away.reset();
                    self.refused.reset();
                    return event;
                }
                Some(Err(error)) => self.note(&error),
                None => self.list_again(),
            }
        }
    }

    fn note(&mut self, error: &Error) {
        let code = match error {
            Error::WatchError(status)
            | Error::InitialListFailed(kube::Error::Api(status))
            | Error::WatchStartFailed(kube::Error::Api(status))
            | Error::WatchFailed(kube::Error::Api(status)) => Some(status.code),
            _ => None,
        };
        let streams = self.config.initial_list_strategy == InitialListStrategy::StreamingList;
        if streams && code.is_some_and(|code| CANNOT_STREAM.contains(&code)) {
            self.config.initial_list_strategy = InitialListStrategy::ListWatch;
            return self.list_again();
        }
        // Routine: the watcher lists again.
        if code != Some(410) {
            tracing::warn!(kind = %K::kind(&()), %error, "watch failed; retrying");
        }
        let (backoff, other) = match code {
            None | Some(502..=504) => (&mut self.away, &mut self.refused),
            Some(_) => (&mut self.refused, &mut self.away),
        };
        other.reset();
        self.paused_until = Some(Instant::now() + backoff.next_pause());
    }
}

#[cfg(test)]
mod tests {
    use std::sync::{Arc, Mutex};

    use k8s_openapi::api::core::v1::Namespace;
    use kube::Client;
    use serde_json::json;
    use tokio::time::timeout;

    use super::*;

    /// When each call came, until the first listing. The API server gives `code`, or no answer, for a minute.
    async fn calls_after_a_minute_of(code: Option<u16>) -> Vec<Duration> {
        let (calls, start) = (Arc::new(Mutex::new(Vec::new())), Instant::now());
        let seen = Arc::clone(&calls);
        let server = tower::service_fn(move |_: http::Request<kube::client::Body>| {
            seen.lock().unwrap().push(start.elapsed());
            let reply = match code {
                _ if start.elapsed().as_secs() >= 60 => {
                    Ok((200, json!({"metadata": {"resourceVersion": "1"}, "items": []})))
                }
                Some(code) => Ok((code, json!({"status": "Failure", "code": code}))),
                None => Err(std::io::Error::from(std::io::ErrorKind::ConnectionRefused)),
            };
            std::future::ready(reply.map(|(code, body)| {
                let body = kube::client::Body::from(body.to_string().into_bytes());
                http::Response::builder().status(code).body(body).unwrap()
            }))
        });
        let mut events = Events::<Namespace>::new(Api::all(Client::new(server, "")), Config::default());
        let listed = async { while !matches!(events.next().await, Event::InitDone) {} };
        timeout(Duration::from_secs(600), listed).await.unwrap();
        calls.lock().unwrap().clone()
    }

    #[tokio::test(start_paused = true)]
    async fn an_api_server_that_returns_is_noticed_within_seconds() {
        let calls = calls_after_a_minute_of(None).await;
        assert!(calls.last().unwrap().as_secs() < 63, "{calls:?}");
    }

    #[tokio::test(start_paused = true)]
    async fn a_listing_that_is_refused_is_tried_ever_less_often() {
        let calls = calls_after_a_minute_of(Some(403)).await;
        assert!(calls.len() < 15, "{calls:?}");
    }
}
