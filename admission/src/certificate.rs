//! The webhook's certificate. It is its own authority, never expires, and is shared by way of a Secret.

use std::time::Duration;

use anyhow::Context;
use axum_server::tls_rustls::RustlsConfig;
use egress_common::cache::Cache;
use egress_common::tasks::TASKS;
use k8s_openapi::api::core::v1::Secret;
use kube::api::{Patch, PatchParams};
use kube::runtime::watcher::Config;
use kube::{Api, Client, ResourceExt};
use serde_json::json;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use crate::configuration::NAME;

const RETRY_INTERVAL: Duration = Duration::from_secs(2);
const WRITE_DEADLINE: Duration = Duration::from_secs(10);

/// The chart makes the Secret empty. It has no `Debug`, because of the key.
#[derive(Clone, PartialEq)]
struct Stored {
    version: String,
    /// The certificate and its key as PEM, if they are for our host.
    pair: Option<(Vec<u8>, Vec<u8>)>,
}

struct Source {
    api: Api<Secret>,
    secret: Cache<Stored>,
    host: String,
}

/// Returns the server's settings and the certificate as PEM. Both follow the Secret.
pub async fn keep(
    client: &Client,
    namespace: &str,
    host: String,
) -> anyhow::Result<(RustlsConfig, watch::Receiver<Vec<u8>>)> {
    let ours = host.clone();
    let read = move |secret: Secret| {
        let entry = |name: &str| Some(secret.data.as_ref()?.get(name)?.0.clone());
        let pair = entry("tls.crt")
            .zip(entry("tls.key"))
            .filter(|_| entry("host").as_deref() == Some(ours.as_bytes()));
        Some(Stored { version: secret.resource_version()?, pair })
    };
    let only_ours = Config::default().fields(&format!("metadata.name={NAME}"));
    let secret = Cache::start(Api::namespaced(client.clone(), namespace), only_ours, read).await;
    let mut source = Source { api: Api::namespaced(client.clone(), namespace), secret, host };

    let (tls, certificate) = source.next().await;
    let ((sender, authority), served) = (watch::channel(certificate), tls.clone());
    TASKS.spawn("certificate", async move {
        loop {
            source.secret.changed().await;
            let (new, certificate) = source.next().await;
            served.reload_from_config(new.get_inner());
            sender.send_replace(certificate);
        }
    });
    Ok((tls, authority))
}

impl Source {
    /// Waits until the Secret has a certificate that works, and makes one if need be.
    async fn next(&mut self) -> (RustlsConfig, Vec<u8>) {
        loop {
            let stored = self.secret.read().valid.values().next().cloned();
            if let Some((certificate, key)) = stored.as_ref().and_then(|stored| stored.pair.clone())
                && let Ok(tls) = RustlsConfig::from_pem(certificate.clone(), key).await
            {
                return (tls, certificate);
            }
            match self.replace(stored).await {
                Ok(()) => drop(timeout(RETRY_INTERVAL, self.secret.changed()).await),
                Err(error) => {
                    tracing::warn!("cannot store a certificate in the Secret {NAME}: {error:#}");
                    sleep(RETRY_INTERVAL).await;
                }
            }
        }
    }

    async fn replace(&self, stored: Option<Stored>) -> anyhow::Result<()> {
        let version = stored.context("it does not exist. Upgrade the release to get it back")?.version;
        let made = rcgen::generate_simple_self_signed([self.host.clone()])?;
        let entries = json!({"tls.crt": made.cert.pem(), "tls.key": made.signing_key.serialize_pem(), "host": self.host});
        let patch = Patch::Merge(json!({"metadata": {"resourceVersion": version}, "stringData": entries}));
        match timeout(WRITE_DEADLINE, self.api.patch_metadata(NAME, &PatchParams::default(), &patch)).await? {
            // Another replica was first.
            Err(kube::Error::Api(status)) if status.code == 409 => Ok(()),
            patched => Ok(patched.map(drop)?),
        }
    }
}
