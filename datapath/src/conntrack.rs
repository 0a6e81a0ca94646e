//! Connection tracking over ctnetlink. Everything here blocks, and acts on the thread's namespace.

use std::collections::BTreeSet;
use std::io;
use std::net::{IpAddr, Ipv4Addr};

use anyhow::Context;
use netlink_packet_netfilter::conntrack::{ConntrackAttribute, ConntrackMessage, IPTuple, Tuple};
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

/// Deletes every connection that came from one of these addresses, or was translated to one.
pub fn forget(addresses: &BTreeSet<Ipv4Addr>) -> anyhow::Result<()> {
    let socket = Socket::new(NETLINK_NETFILTER)?;
    let mut doomed = Vec::new();
    ask(&socket, ConntrackMessage::Get(Vec::new()), NLM_F_DUMP, |reply| {
        if let ConntrackMessage::New(attributes) = reply
            && attributes.iter().filter_map(near_end).any(|address| addresses.contains(&address))
        {
            let is_original = |found: &_| matches!(found, ConntrackAttribute::CtaTupleOrig(_));
            doomed.extend(attributes.into_iter().find(is_original));
        }
    })
    .context("cannot list connections")?;
    for tuple in doomed {
        match ask(&socket, ConntrackMessage::Delete(vec![tuple]), NLM_F_ACK, drop) {
            // It ended by itself.
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            other => other.context("cannot delete a connection")?,
        }
    }
    Ok(())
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

/// The address of whoever opened the connection: before NAT in one tuple, and after it in the other.
fn near_end(attribute: &ConntrackAttribute) -> Option<Ipv4Addr> {
    let (parts, original) = match attribute {
        ConntrackAttribute::CtaTupleOrig(parts) => (parts, true),
        ConntrackAttribute::CtaTupleReply(parts) => (parts, false),
        _ => return None,
    };
    let ends = parts.iter().find_map(|part| if let Tuple::Ip(ends) = part { Some(ends) } else { None })?;
    ends.iter().find_map(|end| match (end, original) {
        (IPTuple::SourceAddress(IpAddr::V4(address)), true)
        | (IPTuple::DestinationAddress(IpAddr::V4(address)), false) => Some(*address),
        _ => None,
    })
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
