//! Ending the connections of a lane whose node has been given up.

use std::net::SocketAddrV4;
use std::os::fd::AsRawFd;

use nix::sys::socket::{
    AddressFamily, MsgFlags, SockFlag, SockProtocol, SockType, SockaddrIn, sendto, socket,
};

use super::lane::{ABANDONED, MARK_MASK};
use crate::{conntrack, packets};

/// Blocks, and acts on the thread's namespace.
///
/// Our table answers whatever an abandoned TCP connection sends with a reset. An idle one is made to
/// send: TCP answers a stray SYN with an ACK. Other flows are forgotten, and take the current lane.
pub fn reset(lane_mark: u32) -> anyhow::Result<()> {
    let raw = socket(AddressFamily::Inet, SockType::Raw, SockFlag::SOCK_CLOEXEC, SockProtocol::Raw)?;
    let table = conntrack::Table::open()?;
    for connection in table.list(|connection| connection.mark & MARK_MASK == lane_mark)? {
        if connection.is_tcp && connection.is_open {
            table.set_mark(&connection, connection.mark | ABANDONED)?;
            let local = SockaddrIn::from(SocketAddrV4::new(*connection.source.ip(), 0));
            let syn = packets::syn(connection.destination, connection.source);
            // It may have lost its address, and then has no socket to wake either.
            let _ = sendto(raw.as_raw_fd(), &syn, &local, MsgFlags::empty());
        } else {
            table.delete(&connection)?;
        }
    }
    Ok(())
}
