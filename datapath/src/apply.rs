//! Observing a namespace, and carrying steps out in it.

use anyhow::Context;

use crate::netlink::Netlink;
use crate::nft::Memory;
use crate::state::{Link, Observed, Step, Sysctl, TunnelName};
use crate::wireguard::Control;
use crate::{Netns, WireGuard, conntrack, firewall, nft, reset};

/// How often a pass is tried. Someone may be changing the namespace between our look and our steps.
const ATTEMPTS: usize = 3;
const IPV6_OFF_ON_NEW_LINKS: &str = "/proc/sys/net/ipv6/conf/default/disable_ipv6";

pub async fn with_retries<T, F>(pass: impl Fn() -> F) -> anyhow::Result<T>
where
    F: Future<Output = anyhow::Result<T>>,
{
    for _ in 1..ATTEMPTS {
        match pass().await {
            Err(error) => tracing::debug!("looking again: {error:#}"),
            done => return done,
        }
    }
    pass().await
}

/// A namespace that is open for work.
pub struct Site {
    pub netns: Netns,
    netlink: Netlink,
    pub memory: Memory,
}

impl Site {
    pub async fn open(netns: &Netns) -> anyhow::Result<Self> {
        Ok(Self { netns: netns.clone(), netlink: Netlink::open(netns).await?, memory: Memory::default() })
    }

    /// All but WireGuard devices and other software's chains.
    pub async fn observe(&self) -> anyhow::Result<Observed> {
        let mut observed = self.netlink.observe().await?;
        let memory = self.memory.clone();
        let read_files = self.netns.run(move || {
            let read =
                |sysctl: Sysctl| Ok((sysctl, std::fs::read_to_string(sysctl.path())?.trim().to_owned()));
            let takes_ipv6 =
                std::fs::read_to_string(IPV6_OFF_ON_NEW_LINKS).is_ok_and(|off| off.trim() == "0");
            Ok((
                memory.list()?,
                Sysctl::ALL.into_iter().map(read).collect::<anyhow::Result<_>>()?,
                takes_ipv6,
            ))
        });
        let takes_ipv6;
        (observed.table, observed.sysctls, takes_ipv6) = read_files.await?;
        observed.has_ipv6 &= takes_ipv6;
        Ok(observed)
    }

    /// `tunnel_of` says which links are our tunnels.
    pub async fn observe_with_devices(
        &self,
        tunnel_of: impl Fn(&str, &Link) -> Option<TunnelName>,
    ) -> anyhow::Result<Observed> {
        let mut observed = self.observe().await?;
        for (name, link) in &observed.links {
            if let (Some(tunnel), Some(backend)) = (tunnel_of(name, link), link.backend) {
                let device = Control::new(&self.netns, &tunnel, backend)?.observe().await?;
                observed.devices.insert(name.clone(), device);
            }
        }
        Ok(observed)
    }

    pub async fn observe_with_chains(&self, which: firewall::Which) -> anyhow::Result<Observed> {
        let forward_chains = firewall::list(&self.netns, which).await?;
        Ok(Observed { forward_chains, ..self.observe().await? })
    }

    pub async fn backend(&self, link: &str) -> anyhow::Result<crate::Backend> {
        let found = self.netlink.link(link).await?;
        found.and_then(|(_, link)| link.backend).with_context(|| format!("no WireGuard link {link}"))
    }

    pub async fn set_alias(&self, link: &str, alias: &str) -> anyhow::Result<()> {
        self.netlink.set_alias(link, alias).await
    }

    /// Looks the link up first, because wireguard-control would create a missing one in here.
    pub async fn control(&self, tunnel: &TunnelName) -> anyhow::Result<Control> {
        Control::new(&self.netns, tunnel, self.backend(&tunnel.link).await?)
    }

    /// wireguard-control makes a link anew if it is deleted under its hands. One that is born in
    /// here has its socket in here, and would look right but never work.
    async fn configure<F>(&self, tunnel: &TunnelName, change: impl FnOnce(Control) -> F) -> anyhow::Result<()>
    where
        F: Future<Output = anyhow::Result<()>>,
    {
        let index = async || anyhow::Ok(self.netlink.link(&tunnel.link).await?.map(|(index, _)| index));
        let before = index().await?;
        let changed = change(self.control(tunnel).await?).await;
        if index().await? != before {
            self.netlink.delete_link(&tunnel.link).await?;
            anyhow::bail!("{} was deleted meanwhile", tunnel.link);
        }
        changed
    }

    pub async fn apply(&self, step: &Step, host: &Netns, wireguard: &WireGuard) -> anyhow::Result<()> {
        tracing::debug!(?step, "applying");
        self.carry_out(step, host, wireguard).await.with_context(|| describe(step))
    }

    async fn carry_out(&self, step: &Step, host: &Netns, wireguard: &WireGuard) -> anyhow::Result<()> {
        match step {
            Step::CreateTunnel(TunnelName { on_host, link }) => {
                let host = Netlink::open(host).await?;
                // A crash may have left one that was never moved.
                host.delete_link(on_host).await?;
                wireguard.create(&host, on_host).await?;
                let moved = host.move_link(on_host, &self.netns, link).await;
                if moved.is_err() {
                    host.delete_link(on_host).await?;
                }
                moved
            }
            Step::DeleteTunnel(TunnelName { on_host, link }) => {
                self.netlink.delete_link(link).await?;
                wireguard.release(on_host).await;
                Ok(())
            }
            Step::SetIdentity { tunnel, key, port } => {
                let set = self
                    .configure(tunnel, |device| async move { device.set_identity(key, *port).await })
                    .await;
                if set.is_err() {
                    // The userspace engine would report a port that it failed to bind as its own.
                    self.netlink.delete_link(&tunnel.link).await?;
                }
                set
            }
            Step::Rebind(tunnel) => {
                self.configure(tunnel, |device| async move { device.rebind().await }).await
            }
            Step::AddPeers(tunnel, peers) => {
                self.configure(tunnel, |device| async move { device.add_peers(peers).await }).await
            }
            Step::RemovePeers(tunnel, keys) => {
                self.configure(tunnel, |device| async move { device.remove_peers(keys).await }).await
            }
            Step::CreateVeth { link, on_host } => {
                let host = Netlink::open(host).await?;
                host.create_veth(on_host, link).await?;
                host.move_link(link, &self.netns, link).await
            }
            Step::Claim(link) => self.netlink.claim(link).await,
            Step::DeleteLink(link) => self.netlink.delete_link(link).await,
            Step::BringUp { link, mtu } => self.netlink.bring_up(link, *mtu).await,
            Step::SetGroup { link, group } => self.netlink.set_group(link, *group).await,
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
                let (transaction, listing, memory) =
                    (table.compile().await?, table.listing(), self.memory.clone());
                let socket = self.netns.run(move || memory.apply(&transaction, listing)).await?;
                tokio::task::spawn_blocking(|| drop(socket));
                Ok(())
            }
            Step::DeleteTable => self.netns.run(nft::delete).await,
            Step::FlushConntrack(addresses, spared) => {
                let (addresses, spared) = (addresses.clone(), spared.clone());
                self.netns.run(move || conntrack::flush(&addresses, &spared)).await
            }
            &Step::Reset { mark, mask, abandoned } => {
                self.netns.run(move || reset::connections(mark, mask, abandoned)).await
            }
            Step::AddPass(place, direction) => firewall::append(&self.netns, place.clone(), *direction).await,
            Step::RemovePass(place, pass) => firewall::delete(&self.netns, place.clone(), *pass).await,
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
        Step::FlushConntrack(..) => "cannot forget old connections".to_owned(),
        Step::AddPass(place, _) | Step::RemovePass(place, _) => {
            format!("cannot change the host's forward chain in {place:?}")
        }
        other => format!("failed at {other:?}"),
    }
}
