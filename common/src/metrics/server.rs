//! Serves `/metrics`.

use std::collections::HashMap;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::time::Duration;

use axum::Router;
use axum::body::Bytes;
use axum::http::{StatusCode, header};
use axum::routing::get;
use prometheus::{Registry, TEXT_FORMAT, TextEncoder};
use tokio::sync::{mpsc, oneshot};
use tokio::time::Instant;

use super::Instrument;
use crate::process::serve_when_free;
use crate::tasks::TASKS;

/// Anyone on the network may ask, so scrapes that come faster than this share an answer.
const FRESHNESS: Duration = Duration::from_secs(2);
const WAITING_SCRAPES: usize = 16;

/// Updates the metrics that have to be read from somewhere, just before a scrape is answered.
pub trait Source: Send + 'static {
    fn refresh(&mut self) -> impl Future<Output = ()> + Send;
}

impl Source for () {
    async fn refresh(&mut self) {}
}

pub struct Exporter(Registry);

impl Exporter {
    /// With `node`, every series has that label, however it is scraped.
    pub fn new(instruments: &[&dyn Instrument], node: Option<&str>) -> anyhow::Result<Self> {
        let labels = node.map(|node| HashMap::from([("node".to_owned(), node.to_owned())]));
        let registry = Registry::new_custom(None, labels)?;
        for instrument in instruments {
            registry.register(instrument.collector()?)?;
        }
        Ok(Self(registry))
    }

    /// In the background, on every IPv4 address. Port 0 turns it off.
    pub fn serve(self, port: u16, source: impl Source) {
        if port != 0 {
            TASKS.spawn("metrics", self.serve_at(SocketAddrV4::new(Ipv4Addr::UNSPECIFIED, port), source));
        }
    }

    pub(super) async fn serve_at(self, address: SocketAddrV4, source: impl Source) {
        let (ask, scrapes) = mpsc::channel(WAITING_SCRAPES);
        let scrape = async move || {
            let (answer, answered) = oneshot::channel();
            let _ = ask.send(answer).await;
            let text = answered.await.map_err(|_| StatusCode::INTERNAL_SERVER_ERROR);
            text.map(|text| ([(header::CONTENT_TYPE, TEXT_FORMAT)], text))
        };
        let routes = Router::new().route("/metrics", get(scrape));
        let complaint = "no metrics until the port is free: stop its user, or change metricsBindPort";
        TASKS.spawn("metrics server", serve_when_free(address, routes, complaint));
        self.answer(scrapes, source).await;
    }

    /// Apart from the requests, so that a caller who hangs up cannot have a reading started over.
    async fn answer(self, mut scrapes: mpsc::Receiver<oneshot::Sender<Bytes>>, mut source: impl Source) {
        let (mut text, mut stale_at) = (Bytes::new(), Instant::now());
        while let Some(scrape) = scrapes.recv().await {
            if Instant::now() >= stale_at {
                source.refresh().await;
                match self.render() {
                    Ok(rendered) => (text, stale_at) = (rendered.into(), Instant::now() + FRESHNESS),
                    Err(error) => {
                        tracing::warn!(%error, "cannot encode the metrics");
                        continue;
                    }
                }
            }
            let _ = scrape.send(text.clone());
        }
    }

    pub(super) fn render(&self) -> prometheus::Result<String> {
        TextEncoder::new().encode_to_string(&self.0.gather())
    }
}
