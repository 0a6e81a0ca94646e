//! Requests over netfilter's netlink socket. They block.

use std::io;

use netlink_packet_netfilter::{
    NetfilterHeader, NetfilterMessage, NetfilterMessageInner, NetfilterProtoFamily,
};
use rtnetlink::packet_core::{NLM_F_REQUEST, NetlinkMessage, NetlinkPayload};
use rtnetlink::sys::Socket;

/// `flags` must ask for a dump or an acknowledgement, which ends the replies.
pub fn ask(
    socket: &Socket,
    family: NetfilterProtoFamily,
    request: NetfilterMessageInner,
    flags: u16,
    mut each_reply: impl FnMut(NetfilterMessageInner),
) -> io::Result<()> {
    let mut message =
        NetlinkMessage::from(NetfilterMessage::new(NetfilterHeader::new(family, 0, 0), request));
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
                NetlinkPayload::InnerMessage(message) => each_reply(message.inner),
                _ => {}
            }
        }
    }
}
