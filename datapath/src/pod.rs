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

use crate::apply::{Site, with_retries};
use crate::netlink::Netlink;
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

/// Frees what a sandbox may hold outside its namespace, which need not exist any more: a link that
/// a crash left before it was moved, and the userspace engine's device.
pub async fn discard(host: &Netns, sandbox_id: &str, wireguard: &WireGuard) -> anyhow::Result<()> {
    let name = name_on_host(sandbox_id);
    Netlink::open(host).await?.delete_link(&name).await?;
    wireguard.release(&name).await;
    Ok(())
}

/// As much of the id's FNV-1a hash as fits in a link's name. Devices outlive the agent, so this
/// must never change.
fn name_on_host(sandbox_id: &str) -> String {
    let mix = |hash: u64, byte: u8| (hash ^ u64::from(byte)).wrapping_mul(0x0100_0000_01b3);
    let hash = sandbox_id.bytes().fold(0xcbf2_9ce4_8422_2325, mix);
    format!("wg{:013x}", (hash ^ (hash >> 52)) & ((1 << 52) - 1))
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
        Ok(Self {
            host: Site::open(host).await?,
            pod: Site::open(pod).await?,
            tunnel: TunnelName { on_host: name_on_host(sandbox_id), link: LINK.to_owned() },
            wireguard: wireguard.clone(),
        })
    }

    /// Returns how many steps it took.
    pub async fn converge(&self, steering: &Steering) -> anyhow::Result<usize> {
        with_retries(|| async {
            self.apply(plan::steer(steering, &self.tunnel, &self.observe().await?)?).await
        })
        .await
    }

    pub async fn is_converged(&self, steering: &Steering) -> anyhow::Result<bool> {
        Ok(plan::steer(steering, &self.tunnel, &self.observe().await?)?.is_empty())
    }

    /// Returns the pod to its own network.
    pub async fn remove(&self) -> anyhow::Result<()> {
        self.take_down(plan::remove).await
    }

    /// Removes the tunnel from a pod that is ending, but keeps the block: orphaned sockets go on
    /// retransmitting until the cluster's CNI has removed the pod's own link.
    pub async fn close(&self) -> anyhow::Result<()> {
        self.take_down(plan::close).await
    }

    async fn take_down(&self, plan: fn(&TunnelName, &Observed) -> Vec<Step>) -> anyhow::Result<()> {
        // The device is not read, so that a broken WireGuard engine cannot block this.
        with_retries(|| async { self.apply(plan(&self.tunnel, &self.pod.observe().await?)).await })
            .await
            .map(drop)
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
    /// From the second retry on the port is new too, which the load balancer may hash to another node.
    pub async fn shake_hands(&self, gateway: &Gateway) -> anyhow::Result<()> {
        let control = self.pod.control(&self.tunnel).await?;
        let mut patience = Duration::from_millis(300);
        let mut retried = false;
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
            let mut steps = vec![Step::RemovePeers(self.tunnel.clone(), vec![gateway.public_key])];
            steps.extend(retried.then(|| Step::Rebind(self.tunnel.clone())));
            steps.push(Step::AddPeers(self.tunnel.clone(), plan::peers(Some(gateway))));
            self.apply(steps).await?;
            retried = true;
            patience = Duration::from_secs(2).min(patience * 3 / 2);
        }
    }

    async fn observe(&self) -> anyhow::Result<Observed> {
        self.pod
            .observe_with_devices(|name, link| (name == LINK && link.ours).then(|| self.tunnel.clone()))
            .await
    }

    async fn apply(&self, steps: Vec<Step>) -> anyhow::Result<usize> {
        for step in &steps {
            self.pod.apply(step, &self.host, &self.wireguard).await?;
        }
        Ok(steps.len())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_name_on_the_host_is_fixed_and_depends_on_the_whole_id() {
        // FNV-1a of "a" is af63dc4c8601ec8c.
        assert_eq!(name_on_host("a"), "wg3dc4c8601e67a");
        let long = "0".repeat(63);
        assert_ne!(name_on_host(&format!("{long}1")), name_on_host(&format!("{long}2")));
    }
}
