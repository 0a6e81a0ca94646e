//! A pod's end of the tunnel.
//!
//! The routes that the cluster's CNI made are left alone. A table of our own, consulted before
//! them, sends traffic into `wg0`; an nftables table drops that same traffic on any other link.
//! Either one alone prevents a leak.

mod plan;
mod rules;

use std::net::{Ipv4Addr, SocketAddrV4};
use std::time::Duration;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep};

use crate::apply::Site;
use crate::state::{Observed, Step, TunnelName};
use crate::{Backend, Netns, PrivateKey, PublicKey, WireGuard};

/// The tunnel's name inside the pod.
pub const LINK: &str = "wg0";

/// Set on connections that came in by the pod's own network. A single bit, because service meshes
/// use the low ones.
const INBOUND_MARK: u32 = 0x0020_0000;

/// How a pod's traffic should be steered.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Steering {
    pub address: Ipv4Addr,
    pub key: PrivateKey,
    pub mtu: u32,
    /// Destinations that leave by the gateway or not at all. IPv6 among them is rejected.
    pub tunnelled: Vec<IpNet>,
    /// Destinations that stay on the pod's own network, even if they are in `tunnelled`.
    pub direct: Vec<IpNet>,
    /// While this is `None`, tunnelled traffic is dropped.
    pub gateway: Option<Gateway>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Gateway {
    pub public_key: PublicKey,
    pub endpoint: SocketAddrV4,
}

/// One pod's network namespace, open for work.
pub struct Sandbox {
    host: Site,
    pod: Site,
    tunnel: TunnelName,
    wireguard: WireGuard,
}

impl Sandbox {
    pub async fn open(
        host: &Netns,
        pod: &Netns,
        sandbox_id: &str,
        wireguard: &WireGuard,
    ) -> anyhow::Result<Self> {
        // As much of the id as fits in a link's name.
        let on_host = format!("wg{}", sandbox_id.chars().take(13).collect::<String>());
        Ok(Self {
            host: Site::open(host).await?,
            pod: Site::open(pod).await?,
            tunnel: TunnelName { on_host, link: LINK.to_owned() },
            wireguard: wireguard.clone(),
        })
    }

    /// Returns how many steps it took.
    pub async fn converge(&self, steering: &Steering) -> anyhow::Result<usize> {
        self.apply(plan::steer(steering, &self.tunnel, &self.observe().await?)).await
    }

    pub async fn is_converged(&self, steering: &Steering) -> anyhow::Result<bool> {
        Ok(plan::steer(steering, &self.tunnel, &self.observe().await?).is_empty())
    }

    /// Returns the pod to its own network.
    pub async fn remove(&self) -> anyhow::Result<()> {
        // The device is not read, so that a broken WireGuard engine cannot block this.
        let observed = self.pod.observe(|_| None).await?;
        self.apply(plan::remove(&self.tunnel, &observed)).await.map(drop)
    }

    pub async fn backend(&self) -> anyhow::Result<Backend> {
        self.pod.backend(LINK).await
    }

    pub async fn has_shaken_hands(&self) -> anyhow::Result<bool> {
        self.pod.control(&self.tunnel).await?.has_shaken_hands().await
    }

    /// Waits until the gateway has answered. The caller sets the deadline.
    ///
    /// WireGuard repeats a lost handshake only after 5 s, and the first one often reaches the
    /// gateway before our key does. A new peer starts one at once, so the peer is made anew.
    pub async fn shake_hands(&self, gateway: &Gateway) -> anyhow::Result<()> {
        let control = self.pod.control(&self.tunnel).await?;
        let mut patience = Duration::from_millis(300);
        loop {
            let retry_at = Instant::now() + patience;
            loop {
                if control.has_shaken_hands().await? {
                    return Ok(());
                }
                if Instant::now() >= retry_at {
                    break;
                }
                sleep(patience / 30).await;
            }
            control.remove_peers(&[gateway.public_key]).await?;
            control.add_peers(&plan::peers(Some(gateway))).await?;
            patience = Duration::from_secs(2).min(patience * 3 / 2);
        }
    }

    async fn observe(&self) -> anyhow::Result<Observed> {
        self.pod.observe(|link| (link == LINK).then(|| self.tunnel.clone())).await
    }

    async fn apply(&self, steps: Vec<Step>) -> anyhow::Result<usize> {
        for step in &steps {
            self.pod.apply(step, &self.host, &self.wireguard).await?;
        }
        Ok(steps.len())
    }
}
