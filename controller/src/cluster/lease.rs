//! Leader election, by client-go's rules and on kube-egress-gateway's Lease, so that its
//! controller and ours never write at once.

use std::time::Duration;

use anyhow::anyhow;
use k8s_openapi::api::coordination::v1::{self, LeaseSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use k8s_openapi::jiff::Timestamp;
use kube::api::PostParams;
use kube::{Api, Client};
use tokio::time::{Instant, sleep, timeout, timeout_at};

const NAME: &str = "0a299682.microsoft.com";
const DURATION_SECONDS: u16 = 15;
/// Shorter than the duration, so that we stop before anyone else can start.
const RENEW_DEADLINE: Duration = Duration::from_secs(10);
const INTERVAL: Duration = Duration::from_secs(2);

pub struct Lease {
    api: Api<v1::Lease>,
    identity: String,
}

impl Lease {
    pub fn new(client: &Client, namespace: &str) -> Self {
        let host = std::env::var("HOSTNAME").unwrap_or_default();
        Self {
            api: Api::namespaced(client.clone(), namespace),
            identity: format!("{host}_{}", uuid::Uuid::new_v4()),
        }
    }

    pub async fn acquire(&self) {
        // By our own clock, from when we first saw each version: the holder's clock may be wrong.
        let mut seen = (None, Instant::now());
        loop {
            let attempt = async {
                let lease = self.api.get_opt(NAME).await?.unwrap_or_default();
                let spec = lease.spec.clone().unwrap_or_default();
                if seen.0.as_ref() != Some(&spec) {
                    seen = (Some(spec.clone()), Instant::now());
                }
                let seconds = spec.lease_duration_seconds.and_then(|seconds| seconds.try_into().ok());
                let expired =
                    seen.1.elapsed() > Duration::from_secs(seconds.unwrap_or(DURATION_SECONDS.into()));
                let free =
                    spec.holder_identity.is_none_or(|holder| holder.is_empty() || holder == self.identity);
                if free || expired { self.write(lease).await.map(|()| true) } else { Ok(false) }
            };
            match timeout(INTERVAL * 2, attempt).await {
                Ok(Ok(true)) => return,
                Ok(Err(kube::Error::Api(status))) if status.code == 409 => {}
                Ok(Err(error)) => tracing::warn!(%error, "cannot take the leader's Lease"),
                _ => {}
            }
            sleep(INTERVAL).await;
        }
    }

    /// Renews the Lease, and returns only when it has been lost.
    pub async fn hold(&self) -> anyhow::Error {
        let mut deadline = Instant::now() + RENEW_DEADLINE;
        loop {
            let started = Instant::now();
            let renew = async {
                sleep(INTERVAL).await;
                let lease = self.api.get_opt(NAME).await?.filter(|lease| self.holds(lease));
                let Some(lease) = lease else { return Ok(false) };
                self.write(lease).await.map(|()| true)
            };
            match timeout_at(deadline, renew).await {
                Ok(Ok(true)) => deadline = started + INTERVAL + RENEW_DEADLINE,
                Ok(Ok(false)) => return anyhow!("another controller has taken the leader's Lease"),
                Ok(Err(error)) => tracing::warn!(%error, "cannot renew the leader's Lease"),
                Err(_) => return anyhow!("the leader's Lease could not be renewed in time"),
            }
        }
    }

    /// Spares the next leader the wait. If it fails, the Lease just runs out.
    pub async fn release(&self) {
        let release = async {
            if let Some(mut lease) = self.api.get_opt(NAME).await?.filter(|lease| self.holds(lease)) {
                lease.spec.get_or_insert_default().holder_identity = Some(String::new());
                self.api.replace(NAME, &PostParams::default(), &lease).await?;
            }
            Ok::<_, kube::Error>(())
        };
        let _ = timeout(INTERVAL, release).await;
    }

    fn holds(&self, lease: &v1::Lease) -> bool {
        lease.spec.as_ref().is_some_and(|spec| spec.holder_identity.as_ref() == Some(&self.identity))
    }

    /// The resourceVersion in `lease` lets only one candidate succeed.
    async fn write(&self, mut lease: v1::Lease) -> kube::Result<()> {
        let now = Some(MicroTime(Timestamp::now()));
        let is_new_term = !self.holds(&lease);
        let spec: &mut LeaseSpec = lease.spec.get_or_insert_default();
        if is_new_term {
            spec.acquire_time = now.clone();
            spec.lease_transitions = Some(spec.lease_transitions.map_or(0, |count| count.saturating_add(1)));
        }
        spec.holder_identity = Some(self.identity.clone());
        spec.lease_duration_seconds = Some(DURATION_SECONDS.into());
        spec.renew_time = now;
        lease.metadata.name = Some(NAME.to_owned());
        match lease.metadata.resource_version {
            Some(_) => self.api.replace(NAME, &PostParams::default(), &lease).await.map(drop),
            None => self.api.create(&PostParams::default(), &lease).await.map(drop),
        }
    }
}
