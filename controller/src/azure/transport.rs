//! HTTP.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use async_trait::async_trait;
use egress_common::api::Reason;

use super::Error;

const CONNECT_DEADLINE: Duration = Duration::from_secs(10);
const REQUEST_DEADLINE: Duration = Duration::from_secs(60);

/// Carries one request to ARM. The simulation puts the fake behind it.
#[async_trait]
pub trait Transport: Send + Sync {
    async fn send(&self, request: http::Request<Vec<u8>>) -> Result<http::Response<Vec<u8>>, Error>;
}

/// Refuses whatever could change something.
pub(super) struct ReadOnly(pub Arc<dyn Transport>);

#[async_trait]
impl Transport for ReadOnly {
    async fn send(&self, request: http::Request<Vec<u8>>) -> Result<http::Response<Vec<u8>>, Error> {
        if request.method() != http::Method::GET {
            return Err(Error::new(Reason::InvalidRequest, "a dry run writes nothing"));
        }
        self.0.send(request).await
    }
}

/// One pool of connections for ARM and for tokens.
#[derive(Clone)]
pub struct Https(pub(super) reqwest::Client);

impl Https {
    /// With `ca_file`, its certificates are trusted besides the system's.
    pub fn new(ca_file: Option<&Path>) -> anyhow::Result<Self> {
        let mut builder = reqwest::Client::builder()
            .connect_timeout(CONNECT_DEADLINE)
            .timeout(REQUEST_DEADLINE)
            // A redirect would carry a client secret wherever it pointed.
            .redirect(reqwest::redirect::Policy::none());
        if let Some(path) = ca_file {
            let pem = std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
            let certificates = reqwest::Certificate::from_pem_bundle(&pem).unwrap_or_default();
            anyhow::ensure!(!certificates.is_empty(), "{} holds no PEM certificate", path.display());
            builder = builder.tls_certs_merge(certificates);
        }
        Ok(Self(builder.build()?))
    }
}

#[async_trait]
impl Transport for Https {
    async fn send(&self, request: http::Request<Vec<u8>>) -> Result<http::Response<Vec<u8>>, Error> {
        let host = request.uri().host().unwrap_or_default().to_owned();
        let exchange = async {
            let mut reply = self.0.execute(request.try_into()?).await?;
            let mut response = http::Response::new(Vec::new());
            *response.status_mut() = reply.status();
            *response.headers_mut() = std::mem::take(reply.headers_mut());
            *response.body_mut() = reply.bytes().await?.into();
            Ok(response)
        };
        // Without the URL, because those of operations are signed.
        exchange.await.map_err(|error: reqwest::Error| {
            Error::new(
                Reason::AzureUnreachable,
                format!("{host}: {:#}", anyhow::Error::from(error.without_url())),
            )
        })
    }
}
