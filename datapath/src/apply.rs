//! Observing a namespace, and carrying steps out in it.

use anyhow::Context;

use crate::netlink::Netlink;
use crate::state::{Observed, Step, Sysctl, TunnelName};
use crate::wireguard::Control;
use crate::{Netns, WireGuard, nft};

/// A namespace that is open for work.
pub struct Site {
    netns: Netns,
    netlink: Netlink,
}

impl Site {
    pub async fn open(netns: &Netns) -> anyhow::Result<Self> {
        Ok(Self { netns: netns.clone(), netlink: Netlink::open(netns).await? })
    }

    /// `tunnel_of` says which links are our tunnels.
    pub async fn observe(&self, tunnel_of: impl Fn(&str) -> Option<TunnelName>) -> anyhow::Result<Observed> {
        let mut observed = self.netlink.observe().await?;
        let read_files = self.netns.run(|| {
            let read =
                |sysctl: Sysctl| Ok((sysctl, std::fs::read_to_string(sysctl.path())?.trim().to_owned()));
            Ok((nft::list()?, Sysctl::ALL.into_iter().map(read).collect::<anyhow::Result<_>>()?))
        });
        (observed.table, observed.sysctls) = read_files.await?;
        for (name, link) in &observed.links {
            if let (Some(tunnel), Some(backend)) = (tunnel_of(name), link.backend) {
                let device = Control::new(&self.netns, &tunnel, backend)?.observe().await?;
                observed.devices.insert(name.clone(), device);
            }
        }
        Ok(observed)
    }

    pub async fn backend(&self, link: &str) -> anyhow::Result<crate::Backend> {
        let found = self.netlink.link(link).await?;
        found.and_then(|(_, link)| link.backend).with_context(|| format!("no WireGuard link {link}"))
    }

    /// Looks the link up first, because wireguard-control would create a missing one in here.
    pub async fn control(&self, tunnel: &TunnelName) -> anyhow::Result<Control> {
        Control::new(&self.netns, tunnel, self.backend(&tunnel.link).await?)
    }

    pub async fn apply(&self, step: &Step, host: &Site, wireguard: &WireGuard) -> anyhow::Result<()> {
        tracing::debug!(?step, "applying");
        self.carry_out(step, host, wireguard).await.with_context(|| describe(step))
    }

    async fn carry_out(&self, step: &Step, host: &Site, wireguard: &WireGuard) -> anyhow::Result<()> {
        match step {
            Step::CreateTunnel(TunnelName { on_host, link }) => {
                // A crash may have left one that was never moved.
                host.netlink.delete_link(on_host).await?;
                wireguard.create(&host.netlink, on_host).await?;
                let moved = host.netlink.move_link(on_host, &self.netns, link).await;
                if moved.is_err() {
                    host.netlink.delete_link(on_host).await?;
                }
                moved
            }
            Step::DeleteTunnel(TunnelName { on_host, link }) => {
                self.netlink.delete_link(link).await?;
                wireguard.release(on_host).await;
                Ok(())
            }
            Step::SetIdentity { tunnel, key, port } => {
                let set = self.control(tunnel).await?.set_identity(key, *port).await;
                if set.is_err() {
                    // The userspace engine would report a port that it failed to bind as its own.
                    self.netlink.delete_link(&tunnel.link).await?;
                }
                set
            }
            Step::AddPeers(tunnel, peers) => self.control(tunnel).await?.add_peers(peers).await,
            Step::RemovePeers(tunnel, keys) => self.control(tunnel).await?.remove_peers(keys).await,
            Step::CreateVeth { link, on_host } => {
                host.netlink.create_veth(on_host, link).await?;
                host.netlink.move_link(link, &self.netns, link).await
            }
            Step::DeleteLink(link) => self.netlink.delete_link(link).await,
            Step::BringUp { link, mtu } => self.netlink.bring_up(link, *mtu).await,
            Step::AddAddress(address) => self.netlink.add_address(address).await,
            Step::RemoveAddress(address) => self.netlink.remove_address(address).await,
            Step::SetRoute(route) => self.netlink.set_route(route).await,
            Step::RemoveRoute(route) => self.netlink.remove_route(route).await,
            Step::AddRule(rule) => self.netlink.add_rule(*rule).await,
            Step::RemoveRule(rule) => self.netlink.remove_rule(*rule).await,
            &Step::SetSysctl(sysctl, value) => {
                self.netns.run(move || Ok(std::fs::write(sysctl.path(), value)?)).await
            }
            Step::SetTable(table) => {
                let table = table.clone();
                self.netns.run(move || table.apply()).await
            }
            Step::DeleteTable => self.netns.run(nft::delete).await,
        }
    }
}

/// For error messages, which end up in events and conditions and so must stay short.
fn describe(step: &Step) -> String {
    match step {
        Step::CreateTunnel(tunnel) => format!("cannot create {}", tunnel.link),
        Step::SetIdentity { tunnel, port, .. } => {
            format!("cannot set the key of {} (port {port})", tunnel.link)
        }
        Step::AddPeers(tunnel, _) | Step::RemovePeers(tunnel, _) => {
            format!("cannot change the peers of {}", tunnel.link)
        }
        Step::SetTable(_) => "cannot write the nftables table".to_owned(),
        other => format!("failed at {other:?}"),
    }
}
