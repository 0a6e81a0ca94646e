//! Links, addresses, routes and rules over rtnetlink.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use anyhow::{Context, bail, ensure};
use futures::TryStreamExt;
use ipnet::{IpNet, Ipv4Net};
use netlink_packet_route::AddressFamily;
use netlink_packet_route::address::{AddressAttribute, AddressMessage, AddressScope};
use netlink_packet_route::link::{InfoKind, LinkAttribute, LinkFlags, LinkInfo, LinkMessage};
use netlink_packet_route::route::{
    RouteAddress, RouteAttribute, RouteMessage, RouteProtocol, RouteScope, RouteType,
};
use netlink_packet_route::rule::{RuleAction, RuleAttribute, RuleFlags, RuleMessage};
use nix::errno::Errno;
use rtnetlink::{
    AddressMessageBuilder, Handle, IpVersion, LinkUnspec, LinkVeth, LinkWireguard, RouteMessageBuilder,
};
use tokio::sync::Mutex;
use tokio::task::JoinHandle;

use crate::state::{Address, Link, MAIN_TABLE, Observed, Route, Rule};
use crate::{Backend, Netns};

const ALIAS: &str = "static-egress";
/// A pod with `NET_ADMIN` can add any number of them.
const MOST_ROUTES: usize = 1 << 17;

pub struct Netlink {
    netns: Netns,
    handle: Handle,
    connection: JoinHandle<()>,
    /// The links of the routes changed since the last observation: a plan may have thousands on one.
    route_links: Mutex<BTreeMap<String, u32>>,
}

impl Drop for Netlink {
    fn drop(&mut self) {
        // An open socket would keep a deleted pod's namespace alive.
        self.connection.abort();
    }
}

impl Netlink {
    pub async fn open(netns: &Netns) -> anyhow::Result<Self> {
        let (connection, handle, _) = netns.run(|| Ok(rtnetlink::new_connection()?)).await?;
        let connection = tokio::spawn(connection);
        Ok(Self { netns: netns.clone(), handle, connection, route_links: Mutex::default() })
    }

    /// Makes a request on a thread of its own. The kernel carries one out within the call that sends it, and takes tens
    /// of milliseconds to move or delete a link. On an agent's one thread, that would hold up every other pod.
    async fn request_apart(
        &self,
        request: impl AsyncFnOnce(Handle) -> anyhow::Result<()> + Send + 'static,
    ) -> anyhow::Result<()> {
        let ask = move || {
            let (connection, handle, _) = rtnetlink::new_connection()?;
            tokio::runtime::Handle::current().block_on(async {
                tokio::select! {
                    biased;
                    outcome = request(handle) => outcome,
                    () = connection => bail!("the kernel closed a netlink socket"),
                }
            })
        };
        self.netns.run(ask).await
    }

    /// Fills in links, addresses, routes and rules.
    pub async fn observe(&self) -> anyhow::Result<Observed> {
        self.route_links.lock().await.clear();
        let mut observed = Observed::default();
        let mut names = BTreeMap::new();
        let mut links = self.handle.link().get().execute();
        while let Some(message) = links.try_next().await.context("cannot list links")? {
            if let Some((name, link)) = read_link(&message) {
                names.insert(message.header.index, name.clone());
                observed.links.insert(name, link);
            }
        }
        let mut addresses = self.handle.address().get().execute();
        while let Some(message) = addresses.try_next().await.context("cannot list addresses")? {
            observed.addresses.extend(read_address(&message, &names));
            observed.has_ipv6 |= message.header.family == AddressFamily::Inet6
                && message.header.scope == AddressScope::Universe;
        }
        let ipv4 = (IpVersion::V4, RouteMessageBuilder::<Ipv4Addr>::new().build());
        let ipv6 = observed.has_ipv6.then(|| (IpVersion::V6, RouteMessageBuilder::<Ipv6Addr>::new().build()));
        for (version, all_routes) in [ipv4].into_iter().chain(ipv6) {
            let mut routes = self.handle.route().get(all_routes).execute();
            while let Some(message) = routes.try_next().await.context("cannot list routes")? {
                let Some(route) = read_route(&message, &names) else { continue };
                match route.destination {
                    IpNet::V6(range) if route.table == MAIN_TABLE => {
                        observed
                            .main_ipv6_routes
                            .extend((!range.addr().is_unicast_link_local()).then_some(route));
                    }
                    _ => drop(observed.routes.insert(route)),
                }
                let count = observed.routes.len() + observed.main_ipv6_routes.len();
                ensure!(count <= MOST_ROUTES, "there are more than {MOST_ROUTES} routes");
            }
            let mut rules = self.handle.rule().get(version).execute();
            while let Some(message) = rules.try_next().await.context("cannot list rules")? {
                observed.rules.extend(read_rule(&message));
            }
        }
        Ok(observed)
    }

    pub async fn link(&self, name: &str) -> anyhow::Result<Option<(u32, Link)>> {
        match self.handle.link().get().match_name(name).execute().try_next().await {
            Err(error) if has_errno(&error, Errno::ENODEV) => Ok(None),
            reply => Ok(reply?.and_then(|link| Some((link.header.index, read_link(&link)?.1)))),
        }
    }

    async fn index(&self, name: &str) -> anyhow::Result<u32> {
        let (index, _) = self.link(name).await?.with_context(|| format!("no link {name}"))?;
        Ok(index)
    }

    async fn route_link(&self, name: &str) -> anyhow::Result<u32> {
        let mut known = self.route_links.lock().await;
        if let Some(index) = known.get(name) {
            return Ok(*index);
        }
        let index = self.index(name).await?;
        known.insert(name.to_owned(), index);
        Ok(index)
    }

    /// Returns `false` if the kernel has no WireGuard.
    pub async fn create_wireguard(&self, name: &str) -> anyhow::Result<bool> {
        match self.handle.link().add(LinkWireguard::new(name).build()).execute().await {
            Err(error) if has_errno(&error, Errno::EOPNOTSUPP) => Ok(false),
            reply => Ok(reply.map(|()| true)?),
        }
    }

    pub async fn create_veth(&self, name: &str, peer: &str) -> anyhow::Result<()> {
        // udev replaces an address that the kernel chose, after the peer may have learnt it.
        let veth = LinkVeth::new(name, peer).address(vec![0x02, 0x65, 0x67, 0x72, 0x65, 0x73]);
        Ok(self.handle.link().add(veth.build()).execute().await?)
    }

    pub async fn move_link(&self, name: &str, to: &Netns, new_name: &str) -> anyhow::Result<()> {
        let link = LinkUnspec::new_with_index(self.index(name).await?)
            .name(new_name)
            .append_extra_attribute(LinkAttribute::IfAlias(ALIAS.to_owned()));
        // The thread may outlive the caller's descriptor.
        let to = to.clone();
        self.request_apart(async move |handle| {
            Ok(handle.link().set(link.setns_by_fd(to.descriptor()).build()).execute().await?)
        })
        .await
    }

    pub async fn claim(&self, name: &str) -> anyhow::Result<()> {
        self.set_alias(name, ALIAS).await
    }

    pub async fn set_alias(&self, name: &str, alias: &str) -> anyhow::Result<()> {
        let link = LinkUnspec::new_with_index(self.index(name).await?);
        let link = link.append_extra_attribute(LinkAttribute::IfAlias(alias.to_owned()));
        Ok(self.handle.link().set(link.build()).execute().await?)
    }

    pub async fn bring_up(&self, name: &str, mtu: u32) -> anyhow::Result<()> {
        let link = LinkUnspec::new_with_index(self.index(name).await?).mtu(mtu).up();
        Ok(self.handle.link().set(link.build()).execute().await?)
    }

    pub async fn set_group(&self, name: &str, group: u32) -> anyhow::Result<()> {
        let link = LinkUnspec::new_with_index(self.index(name).await?).link_group(group);
        Ok(self.handle.link().set(link.build()).execute().await?)
    }

    pub async fn delete_link(&self, name: &str) -> anyhow::Result<()> {
        let Some((index, _)) = self.link(name).await? else {
            return Ok(());
        };
        self.request_apart(async move |handle| unless_gone(handle.link().del(index).execute().await)).await
    }

    pub async fn add_address(&self, address: &Address) -> anyhow::Result<()> {
        let index = self.index(&address.link).await?;
        let (ip, length) = (address.net.addr().into(), address.net.prefix_len());
        let mut request = self.handle.address().add(index, ip, length).replace();
        let label = address.label.clone().map(AddressAttribute::Label);
        request.message_mut().attributes.extend(label);
        Ok(request.execute().await?)
    }

    pub async fn remove_address(&self, address: &Address) -> anyhow::Result<()> {
        let message = AddressMessageBuilder::<Ipv4Addr>::new()
            .index(self.index(&address.link).await?)
            .address(address.net.addr(), address.net.prefix_len());
        unless_gone(self.handle.address().del(message.build()).execute().await)
    }

    pub async fn set_route(&self, route: &Route) -> anyhow::Result<()> {
        let mut message = self.route_message(route).await?;
        if route.link.is_some() && route.via.is_none() {
            message.header.scope = RouteScope::Link;
        }
        Ok(self.handle.route().add(message).replace().execute().await?)
    }

    pub async fn remove_route(&self, route: &Route) -> anyhow::Result<()> {
        let mut message = self.route_message(route).await?;
        // Wildcards, so that it also matches a route that someone else made.
        message.header.scope = RouteScope::NoWhere;
        message.header.protocol = RouteProtocol::Unspec;
        unless_gone(self.handle.route().del(message).execute().await)
    }

    async fn route_message(&self, route: &Route) -> anyhow::Result<RouteMessage> {
        let mut builder = RouteMessageBuilder::<IpAddr>::new()
            .table_id(route.table)
            .destination_prefix(route.destination.network(), route.destination.prefix_len())?;
        builder = match &route.link {
            Some(link) => builder.output_interface(self.route_link(link).await?),
            None => builder.kind(RouteType::Throw),
        };
        if let Some(via) = route.via {
            builder = builder.gateway(via.into())?;
        }
        Ok(builder.build())
    }

    pub async fn add_rule(&self, rule: Rule) -> anyhow::Result<()> {
        let mut request = self.handle.rule().add();
        *request.message_mut() = rule_message(rule);
        Ok(request.execute().await?)
    }

    pub async fn remove_rule(&self, rule: Rule) -> anyhow::Result<()> {
        unless_gone(self.handle.rule().del(rule_message(rule)).execute().await)
    }
}

fn has_errno(error: &rtnetlink::Error, errno: Errno) -> bool {
    matches!(error, rtnetlink::Error::NetlinkError(reply) if reply.raw_code() == -(errno as i32))
}

fn unless_gone(reply: Result<(), rtnetlink::Error>) -> anyhow::Result<()> {
    let gone = [Errno::ENODEV, Errno::ENOENT, Errno::ESRCH, Errno::EADDRNOTAVAIL];
    match reply {
        Err(error) if gone.iter().any(|errno| has_errno(&error, *errno)) => Ok(()),
        reply => Ok(reply?),
    }
}

fn rule_message(rule: Rule) -> RuleMessage {
    let mut message = RuleMessage::default();
    message.header.family = if rule.ipv6 { AddressFamily::Inet6 } else { AddressFamily::Inet };
    message.header.action = RuleAction::ToTable;
    message.header.flags.set(RuleFlags::Invert, rule.inverted);
    message.attributes = vec![
        RuleAttribute::Priority(rule.priority),
        RuleAttribute::Table(rule.table),
        RuleAttribute::FwMark(rule.mark),
        RuleAttribute::FwMask(rule.mask),
    ];
    message
}

fn read_link(message: &LinkMessage) -> Option<(String, Link)> {
    let (mut name, mut mtu, mut group, mut backend, mut ours) = (None, 0, 0, None, false);
    for attribute in &message.attributes {
        match attribute {
            LinkAttribute::IfName(value) => name = Some(value.clone()),
            LinkAttribute::IfAlias(value) => ours = value == ALIAS,
            LinkAttribute::Mtu(value) => mtu = *value,
            LinkAttribute::Group(value) => group = *value,
            LinkAttribute::LinkInfo(infos) => {
                backend = infos.iter().find_map(|info| match info {
                    LinkInfo::Kind(InfoKind::Wireguard) => Some(Backend::Kernel),
                    LinkInfo::Kind(InfoKind::Tun) => Some(Backend::Userspace),
                    _ => None,
                });
            }
            _ => {}
        }
    }
    let up = message.header.flags.contains(LinkFlags::Up);
    Some((name?, Link { up, mtu, group, backend, ours }))
}

fn read_address(message: &AddressMessage, links: &BTreeMap<u32, String>) -> Option<Address> {
    let link = links.get(&message.header.index)?.clone();
    let (mut local, mut label) = (None, None);
    for attribute in &message.attributes {
        match attribute {
            AddressAttribute::Local(IpAddr::V4(value)) => local = Some(*value),
            AddressAttribute::Label(value) if *value != link => label = Some(value.clone()),
            _ => {}
        }
    }
    let net = Ipv4Net::new(local?, message.header.prefix_len).ok()?;
    Some(Address { link, net, label })
}

fn read_route(message: &RouteMessage, links: &BTreeMap<u32, String>) -> Option<Route> {
    let mut table = u32::from(message.header.table);
    let ipv6 = message.header.address_family == AddressFamily::Inet6;
    let mut destination: IpAddr =
        if ipv6 { Ipv6Addr::UNSPECIFIED.into() } else { Ipv4Addr::UNSPECIFIED.into() };
    let (mut link, mut via) = (None, None);
    for attribute in &message.attributes {
        match attribute {
            RouteAttribute::Table(value) => table = *value,
            RouteAttribute::Destination(RouteAddress::Inet(value)) => destination = (*value).into(),
            RouteAttribute::Destination(RouteAddress::Inet6(value)) => destination = (*value).into(),
            RouteAttribute::Gateway(RouteAddress::Inet(value)) => via = Some(*value),
            RouteAttribute::Oif(index) => link = links.get(index).cloned(),
            _ => {}
        }
    }
    let link = match message.header.kind {
        RouteType::Unicast => Some(link?),
        RouteType::Throw => None,
        _ => return None,
    };
    let destination = IpNet::new(destination, message.header.destination_prefix_length).ok()?;
    Some(Route { table, destination, link, via })
}

fn read_rule(message: &RuleMessage) -> Option<Rule> {
    let (mut priority, mut table, mut mark, mut mask) = (0, None, 0, 0);
    for attribute in &message.attributes {
        match attribute {
            RuleAttribute::Priority(value) => priority = *value,
            RuleAttribute::Table(value) => table = Some(*value),
            RuleAttribute::FwMark(value) => mark = *value,
            RuleAttribute::FwMask(value) => mask = *value,
            _ => {}
        }
    }
    let inverted = message.header.flags.contains(RuleFlags::Invert);
    let ipv6 = message.header.family == AddressFamily::Inet6;
    Some(Rule { priority, table: table?, mark, mask, inverted, ipv6 })
}
