//! Connection tracking over ctnetlink. Everything here blocks, and acts on the thread's namespace.

mod connection;
mod events;
mod reservations;

use std::collections::BTreeSet;
use std::io;
use std::net::{Ipv4Addr, SocketAddr};

use anyhow::Context;
use netlink_packet_netfilter::conntrack::{
    ConntrackAttribute, ConntrackMessage, IPTuple, ProtoInfo, ProtoInfoTCP, ProtoTuple, Protocol, Status,
    TCPFlags, Tuple,
};
use netlink_packet_netfilter::{NetfilterHeader, NetfilterMessage, NetfilterProtoFamily};
use rtnetlink::packet_core::{DefaultNla, NLM_F_ACK, NLM_F_CREATE, NLM_F_DUMP, NLM_F_EXCL};
use rtnetlink::sys::Socket;
use rtnetlink::sys::protocols::NETLINK_NETFILTER;

use crate::netfilter;
use crate::nft::wire::{Attributes, Message};
pub use connection::{Connection, TCP, TCP_TIME_WAIT, UDP};
pub use events::DefaultEvents;
pub use reservations::Reservations;

const IPV4: NetfilterProtoFamily = NetfilterProtoFamily::IPv4;
const CTA_MARK_MASK: u16 = 21;
const TCP_ESTABLISHED: u8 = 3;
/// Checks no window, whose scale was agreed before tracking began.
const TCP_BE_LIBERAL: u8 = 8;
/// The kernel's defaults for flows that have been answered.
const TCP_TIMEOUT_SECONDS: u32 = 432_000;
const UDP_TIMEOUT_SECONDS: u32 = 120;
/// The longest TIME_WAIT of common servers.
pub const TIME_WAIT_SECONDS: u32 = 120;
const IPCTNL_MSG_CT_GET_STATS_CPU: u8 = 4;
const CTA_STATS_INSERT_FAILED: u16 = 9;

pub struct Table(Socket);

impl Table {
    pub fn open() -> io::Result<Self> {
        Socket::new(NETLINK_NETFILTER).map(Self)
    }

    pub fn each(&self, mut visit: impl FnMut(Connection)) -> anyhow::Result<()> {
        let listed = ask(&self.0, IPV4, ConntrackMessage::Get(Vec::new()), NLM_F_DUMP, |reply| {
            Connection::read(reply).into_iter().for_each(&mut visit);
        });
        listed.context("cannot list connections")
    }

    pub fn list(&self, wanted: impl Fn(&Connection) -> bool) -> anyhow::Result<Vec<Connection>> {
        let mut found = Vec::new();
        self.each(|connection| found.extend(wanted(&connection).then_some(connection)))?;
        Ok(found)
    }

    /// The TCP or UDP connection whose replies go between these two.
    pub fn find_by_reply(
        &self,
        is_tcp: bool,
        from: SocketAddr,
        to: SocketAddr,
    ) -> anyhow::Result<Connection> {
        let tuple = write_tuple(if is_tcp { Protocol::Tcp } else { Protocol::Udp }, from, to);
        let (request, mut found) =
            (ConntrackMessage::Get(vec![ConntrackAttribute::CtaTupleReply(tuple)]), None);
        ask(&self.0, IPV4, request, NLM_F_ACK, |reply| found = Connection::read(reply))?;
        found.context("the connection is not tracked")
    }

    pub fn delete(&self, connection: &Connection) -> anyhow::Result<()> {
        self.change(IPV4, ConntrackMessage::Delete(connection.identity()))
            .context("cannot delete a connection")
    }

    pub fn set_mark(&self, connection: &Connection, mark: u32) -> anyhow::Result<()> {
        let attributes = [connection.identity(), vec![ConntrackAttribute::CtaMark(mark)]].concat();
        self.change(IPV4, ConntrackMessage::New(attributes)).context("cannot mark a connection")
    }

    /// Adds bits to the mark of an open TCP or UDP connection, and starts to track it if need be.
    pub fn pick_up(
        &self,
        is_tcp: bool,
        local: SocketAddr,
        remote: SocketAddr,
        bits: u32,
    ) -> anyhow::Result<()> {
        let family = if local.is_ipv4() { IPV4 } else { NetfilterProtoFamily::IPv6 };
        let (protocol, timeout) =
            if is_tcp { (Protocol::Tcp, TCP_TIMEOUT_SECONDS) } else { (Protocol::Udp, UDP_TIMEOUT_SECONDS) };
        let marking = vec![
            ConntrackAttribute::CtaTupleOrig(write_tuple(protocol, local, remote)),
            ConntrackAttribute::CtaMark(bits),
            ConntrackAttribute::Other(DefaultNla::new(CTA_MARK_MASK, bits.to_be_bytes().into())),
        ];
        let mut whole = marking.clone();
        whole.extend([
            ConntrackAttribute::CtaTupleReply(write_tuple(protocol, remote, local)),
            ConntrackAttribute::CtaStatus(Status::Confirmed | Status::SeenReply | Status::Assured),
            ConntrackAttribute::CtaTimeout(timeout),
        ]);
        if is_tcp {
            let liberal = TCPFlags::parse(&[TCP_BE_LIBERAL; 2])?;
            whole.push(ConntrackAttribute::CtaProtoInfo(vec![ProtoInfo::TCP(vec![
                ProtoInfoTCP::State(TCP_ESTABLISHED),
                ProtoInfoTCP::OriginalFlags(liberal.clone()),
                ProtoInfoTCP::ReplyFlags(liberal),
            ])]));
        }
        match ask(&self.0, family, ConntrackMessage::New(whole), NLM_F_ACK | NLM_F_CREATE | NLM_F_EXCL, drop)
        {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
                self.change(family, ConntrackMessage::New(marking))
            }
            other => other,
        }
        .context("cannot track an open connection")
    }

    fn change(&self, family: NetfilterProtoFamily, request: ConntrackMessage) -> io::Result<()> {
        match ask(&self.0, family, request, NLM_F_ACK, drop) {
            // It ended by itself.
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            other => other,
        }
    }
}

/// Deletes every connection that came from one of these addresses, or was translated to one, unless
/// its source and translation are `spared`. The ports of a translation that stays are reserved for a while.
pub fn flush(addresses: &BTreeSet<Ipv4Addr>, spared: &BTreeSet<(Ipv4Addr, Ipv4Addr)>) -> anyhow::Result<()> {
    let is_doomed = |found: &Connection| {
        (addresses.contains(found.source.ip()) || addresses.contains(&found.translated))
            && !spared.contains(&(*found.source.ip(), found.translated))
    };
    let (table, mut deleted, mut reserved) = (Table::open()?, Ok(()), Ok(()));
    let reservations = Reservations::open()?;
    // They go while they are listed, since one pod may have a million.
    Table::open()?.each(|connection| {
        if deleted.is_err() || !is_doomed(&connection) {
            return;
        }
        deleted = table.delete(&connection);
        if [TCP, UDP].contains(&connection.protocol)
            && !addresses.contains(&connection.translated)
            && let Err(error) = reservations.add(&connection, None)
        {
            reserved = Err(error);
        }
    })?;
    // A full table must not keep a pod's successor out.
    reserved.unwrap_or_else(|error| tracing::warn!("{error:#}"));
    deleted
}

/// New connections that were dropped because NAT found no free port for them. Not read from
/// `/proc/net/stat`, which kernels can be built without.
pub fn failed_inserts() -> anyhow::Result<u64> {
    let request =
        ConntrackMessage::Other { message_type: IPCTNL_MSG_CT_GET_STATS_CPU, attributes: Vec::new() };
    let mut total = 0;
    ask(&Socket::new(NETLINK_NETFILTER)?, IPV4, request, NLM_F_DUMP, |one_cpu| {
        total += one_cpu.number(CTA_STATS_INSERT_FAILED).map_or(0, u64::from);
    })
    .context("cannot read conntrack's statistics")?;
    Ok(total)
}

/// `flags` must ask for a dump or an acknowledgement, which ends the replies.
fn ask(
    socket: &Socket,
    family: NetfilterProtoFamily,
    request: ConntrackMessage,
    flags: u16,
    mut each_reply: impl FnMut(Attributes),
) -> io::Result<()> {
    let request = NetfilterMessage::new(NetfilterHeader::new(family, 0, 0), request);
    socket.send(&netfilter::encode(request, flags), 0)?;
    netfilter::receive(socket, |reply: Message| each_reply(reply.attributes))
}

fn write_tuple(protocol: Protocol, source: SocketAddr, destination: SocketAddr) -> Vec<Tuple> {
    let ports = [ProtoTuple::SourcePort(source.port()), ProtoTuple::DestinationPort(destination.port())];
    vec![
        Tuple::Ip(vec![IPTuple::SourceAddress(source.ip()), IPTuple::DestinationAddress(destination.ip())]),
        Tuple::Proto([ProtoTuple::Protocol(protocol)].into_iter().chain(ports).collect()),
    ]
}
