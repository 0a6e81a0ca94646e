//! Sends the pings by which the state machine tests a tunnel. Their answers show in the link's counters.

use std::net::{Ipv4Addr, SocketAddrV4};
use std::os::fd::{AsRawFd, OwnedFd};

use anyhow::ensure;
use nix::errno::Errno;
use nix::sys::socket::{
    AddressFamily, MsgFlags, SockFlag, SockProtocol, SockType, SockaddrIn, sendto, setsockopt, socket,
    sockopt,
};

use crate::{packets, probe};

/// A socket in the pod that only sends. It keeps the namespace alive.
pub struct Pinger {
    socket: OwnedFd,
    pod: Ipv4Addr,
}

impl Pinger {
    /// Acts on the thread's namespace.
    pub fn open(pod: Ipv4Addr) -> anyhow::Result<Self> {
        let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
        Ok(Self { socket: socket(AddressFamily::Inet, SockType::Raw, flags, SockProtocol::Raw)?, pod })
    }

    /// Fails only if the pod's own firewall forbids it. Any other failure is a ping that is lost.
    pub fn ping(&self, link: &str) -> anyhow::Result<()> {
        let packet = packets::echo_request(self.pod, probe::ANSWERER);
        let to = SockaddrIn::from(SocketAddrV4::new(probe::ANSWERER, 0));
        let sent = setsockopt(&self.socket, sockopt::BindToDevice, &link.into())
            .and_then(|()| sendto(self.socket.as_raw_fd(), &packet, &to, MsgFlags::empty()));
        ensure!(sent != Err(Errno::EPERM), "the pod's firewall forbids pings");
        Ok(())
    }
}
