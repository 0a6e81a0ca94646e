//! Connection tracking over ctnetlink. Everything here blocks, and acts on the thread's namespace.

use std::collections::BTreeSet;
use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddrV4};

use anyhow::Context;
use netlink_packet_netfilter::conntrack::{
    ConntrackAttribute, ConntrackMessage, IPTuple, ProtoInfo, ProtoInfoTCP, ProtoTuple, Protocol, Tuple,
};
use netlink_packet_netfilter::{
    NetfilterHeader, NetfilterMessage, NetfilterMessageInner, NetfilterProtoFamily,
};
use rtnetlink::packet_core::{
    NLM_F_ACK, NLM_F_DUMP, NLM_F_REQUEST, NetlinkMessage, NetlinkPayload, Nla, parse_u32_be,
};
use rtnetlink::sys::Socket;
use rtnetlink::sys::protocols::NETLINK_NETFILTER;

const IPCTNL_MSG_CT_GET_STATS_CPU: u8 = 4;
const CTA_STATS_INSERT_FAILED: u16 = 9;

/// Conntrack's TIME_WAIT and CLOSE.
const ENDED_TCP_STATES: [u8; 2] = [7, 8];

/// The ports are 0 for a protocol that has none.
pub struct Connection {
    pub source: SocketAddrV4,
    pub destination: SocketAddrV4,
    /// The source after NAT.
    pub translated: Ipv4Addr,
    pub mark: u32,
    pub is_tcp: bool,
    /// Whether anything could still be lost with it. A ping is over when it is answered.
    pub is_open: bool,
    identity: ConntrackAttribute,
}

pub struct Table(Socket);

impl Table {
    pub fn open() -> io::Result<Self> {
        Socket::new(NETLINK_NETFILTER).map(Self)
    }

    pub fn each(&self, mut visit: impl FnMut(Connection)) -> anyhow::Result<()> {
        let listed = ask(&self.0, ConntrackMessage::Get(Vec::new()), NLM_F_DUMP, |reply| {
            if let ConntrackMessage::New(attributes) = reply
                && let Some(connection) = read_connection(attributes)
            {
                visit(connection);
            }
        });
        listed.context("cannot list connections")
    }

    pub fn list(&self, wanted: impl Fn(&Connection) -> bool) -> anyhow::Result<Vec<Connection>> {
        let mut found = Vec::new();
        self.each(|connection| found.extend(wanted(&connection).then_some(connection)))?;
        Ok(found)
    }

    pub fn delete(&self, connection: &Connection) -> anyhow::Result<()> {
        self.change(ConntrackMessage::Delete(vec![connection.identity.clone()]))
            .context("cannot delete a connection")
    }

    pub fn set_mark(&self, connection: &Connection, mark: u32) -> anyhow::Result<()> {
        let attributes = vec![connection.identity.clone(), ConntrackAttribute::CtaMark(mark)];
        self.change(ConntrackMessage::New(attributes)).context("cannot mark a connection")
    }

    fn change(&self, request: ConntrackMessage) -> io::Result<()> {
        match ask(&self.0, request, NLM_F_ACK, drop) {
            // It ended by itself.
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            other => other,
        }
    }
}

/// Deletes every connection that came from one of these addresses, or was translated to one.
pub fn forget(addresses: &BTreeSet<Ipv4Addr>) -> anyhow::Result<()> {
    let table = Table::open()?;
    let doomed =
        table.list(|found| addresses.contains(found.source.ip()) || addresses.contains(&found.translated))?;
    doomed.iter().try_for_each(|connection| table.delete(connection))
}

/// New connections that were dropped because NAT found no free port for them. Not read from
/// `/proc/net/stat`, which kernels can be built without.
pub fn failed_inserts() -> anyhow::Result<u64> {
    let request =
        ConntrackMessage::Other { message_type: IPCTNL_MSG_CT_GET_STATS_CPU, attributes: Vec::new() };
    let mut total = 0;
    ask(&Socket::new(NETLINK_NETFILTER)?, request, NLM_F_DUMP, |one_cpu| {
        let ConntrackMessage::Other { attributes, .. } = one_cpu else { return };
        for attribute in attributes.iter().filter(|attribute| attribute.kind() == CTA_STATS_INSERT_FAILED) {
            let mut value = vec![0; attribute.value_len()];
            attribute.emit_value(&mut value);
            total += parse_u32_be(&value).map_or(0, u64::from);
        }
    })
    .context("cannot read conntrack's statistics")?;
    Ok(total)
}

fn read_connection(attributes: Vec<ConntrackAttribute>) -> Option<Connection> {
    let (mut original, mut translated, mut mark, mut has_ended) = (None, None, 0, false);
    for attribute in attributes {
        match &attribute {
            ConntrackAttribute::CtaTupleOrig(parts) => original = Some((read_tuple(parts), attribute)),
            ConntrackAttribute::CtaTupleReply(parts) => translated = Some(*read_tuple(parts).1.ip()),
            ConntrackAttribute::CtaMark(value) => mark = *value,
            ConntrackAttribute::CtaProtoInfo(infos) => {
                let is_end =
                    |part: &_| matches!(part, ProtoInfoTCP::State(state) if ENDED_TCP_STATES.contains(state));
                has_ended = infos
                    .iter()
                    .any(|info| matches!(info, ProtoInfo::TCP(parts) if parts.iter().any(is_end)));
            }
            _ => {}
        }
    }
    let ((source, destination, protocol), identity) = original?;
    let (is_tcp, is_open) = (protocol == Some(Protocol::Tcp), !has_ended && protocol != Some(Protocol::Icmp));
    Some(Connection { source, destination, translated: translated?, mark, is_tcp, is_open, identity })
}

/// Source, destination and protocol.
fn read_tuple(parts: &[Tuple]) -> (SocketAddrV4, SocketAddrV4, Option<Protocol>) {
    let nowhere = SocketAddrV4::new(Ipv4Addr::UNSPECIFIED, 0);
    let (mut source, mut destination, mut protocol) = (nowhere, nowhere, None);
    for part in parts {
        match part {
            Tuple::Ip(ends) => ends.iter().for_each(|end| match end {
                IPTuple::SourceAddress(IpAddr::V4(address)) => source.set_ip(*address),
                IPTuple::DestinationAddress(IpAddr::V4(address)) => destination.set_ip(*address),
                _ => {}
            }),
            Tuple::Proto(fields) => fields.iter().for_each(|field| match field {
                ProtoTuple::SourcePort(port) => source.set_port(*port),
                ProtoTuple::DestinationPort(port) => destination.set_port(*port),
                ProtoTuple::Protocol(found) => protocol = Some(*found),
                _ => {}
            }),
            _ => {}
        }
    }
    (source, destination, protocol)
}

fn ask(
    socket: &Socket,
    request: ConntrackMessage,
    flags: u16,
    mut each_reply: impl FnMut(ConntrackMessage),
) -> io::Result<()> {
    let header = NetfilterHeader::new(NetfilterProtoFamily::IPv4, 0, 0);
    let mut message = NetlinkMessage::from(NetfilterMessage::new(header, request));
    message.header.flags = NLM_F_REQUEST | flags;
    message.finalize();
    let mut bytes = vec![0; message.buffer_len()];
    message.serialize(&mut bytes);
    socket.send(&bytes, 0)?;
    loop {
        let (datagram, _) = socket.recv_from_full()?;
        let mut rest = datagram.as_slice();
        while !rest.is_empty() {
            let reply = NetlinkMessage::<NetfilterMessage>::deserialize(rest).map_err(io::Error::other)?;
            rest = rest.get((reply.header.length as usize).next_multiple_of(4)..).unwrap_or_default();
            match reply.payload {
                NetlinkPayload::Error(error) if error.code.is_some() => return Err(error.to_io()),
                NetlinkPayload::Done(done) if done.code < 0 => {
                    return Err(io::Error::from_raw_os_error(done.code.saturating_neg()));
                }
                NetlinkPayload::Error(_) | NetlinkPayload::Done(_) => return Ok(()),
                NetlinkPayload::InnerMessage(message) => {
                    if let NetfilterMessageInner::Conntrack(inner) = message.inner {
                        each_reply(inner);
                    }
                }
                _ => {}
            }
        }
    }
}
