//! Ending the connections that have a mark, such as those of a tunnel whose node has been given up.

use std::net::SocketAddrV4;
use std::os::fd::AsRawFd;

use nix::sys::socket::{
    AddressFamily, MsgFlags, SockFlag, SockProtocol, SockType, SockaddrIn, sendto, socket,
};

use crate::{conntrack, packets};

/// Blocks, and acts on the thread's namespace.
///
/// A TCP connection gets `abandoned` in place of `mark`, and the caller's table must answer whatever such a one
/// sends with a reset. An idle one is made to send: TCP answers a stray SYN with an ACK. Other flows
/// are forgotten.
pub fn connections(mark: u32, mask: u32, abandoned: u32) -> anyhow::Result<()> {
    let raw = socket(AddressFamily::Inet, SockType::Raw, SockFlag::SOCK_CLOEXEC, SockProtocol::Raw)?;
    let table = conntrack::Table::open()?;
    for connection in table.list(|connection| connection.mark & mask == mark)? {
        if connection.is_tcp && connection.is_open {
            table.set_mark(&connection, connection.mark & !mask | abandoned)?;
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
