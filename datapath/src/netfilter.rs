//! Requests over netfilter's netlink socket. They block.

use std::io;

use rtnetlink::packet_core::{
    NLM_F_DUMP_INTR, NLM_F_REQUEST, NetlinkDeserializable, NetlinkHeader, NetlinkMessage, NetlinkPayload,
    NetlinkSerializable,
};
use rtnetlink::sys::Socket;

pub fn encode(request: impl NetlinkSerializable, flags: u16) -> Vec<u8> {
    let mut message = NetlinkMessage::new(NetlinkHeader::default(), NetlinkPayload::InnerMessage(request));
    message.header.flags = NLM_F_REQUEST | flags;
    message.finalize();
    let mut bytes = vec![0; message.buffer_len()];
    message.serialize(&mut bytes);
    bytes
}

/// Reads replies up to an acknowledgement or the end of a dump. A dump during which its subject changed
/// may lack something, and ends in [`io::ErrorKind::Interrupted`].
pub fn receive<M: NetlinkDeserializable>(socket: &Socket, mut each_reply: impl FnMut(M)) -> io::Result<()> {
    let mut is_interrupted = false;
    loop {
        let (datagram, _) = socket.recv_from_full()?;
        let mut rest = datagram.as_slice();
        while !rest.is_empty() {
            let reply = NetlinkMessage::<M>::deserialize(rest).map_err(io::Error::other)?;
            rest = rest.get((reply.header.length as usize).next_multiple_of(4)..).unwrap_or_default();
            is_interrupted |= reply.header.flags & NLM_F_DUMP_INTR != 0;
            match reply.payload {
                NetlinkPayload::Error(error) if error.code.is_some() => return Err(error.to_io()),
                NetlinkPayload::Done(done) if done.code < 0 => {
                    return Err(io::Error::from_raw_os_error(done.code.saturating_neg()));
                }
                NetlinkPayload::Done(_) if is_interrupted => return Err(io::ErrorKind::Interrupted.into()),
                NetlinkPayload::Error(_) | NetlinkPayload::Done(_) => return Ok(()),
                NetlinkPayload::InnerMessage(message) => each_reply(message),
                _ => {}
            }
        }
    }
}
