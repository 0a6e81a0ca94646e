//! The sockets on which the kernel tells of connections and of refused packets.

use std::fs::File;
use std::io::{self, ErrorKind, Seek};
use std::os::fd::AsFd;
use std::time::Duration;

use anyhow::Context;
use netlink_packet_netfilter::nflog::{ConfigCmd, ConfigMode, ConfigNla, config_request};
use netlink_packet_netfilter::{NetfilterMessage, NetfilterProtoFamily};
use nix::libc::{MSG_DONTWAIT, NFNLGRP_CONNTRACK_DESTROY, NFNLGRP_CONNTRACK_NEW};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::socket::{setsockopt, sockopt};
use nix::sys::stat::fstat;
use rtnetlink::packet_core::{NetlinkMessage, NetlinkPayload};
use rtnetlink::sys::Socket;
use rtnetlink::sys::protocols::NETLINK_NETFILTER;

use crate::gateway::controls::LOG_GROUP;
use crate::netfilter;
use crate::nft::wire::Message;

/// The kernel doubles it, which is room for about 50,000 events. It takes only what is waiting.
const BUFFER_BYTES: usize = 32 << 20;
/// More than a socket holds, so that a flood cannot keep a reading from ending.
const MOST_READS: usize = 1 << 17;
/// The longest IPv4 header, and two ports.
const LOGGED_BYTES: u32 = 64;

/// A tracker's sockets. Another thread can wait on them while the tracker is in use.
pub struct Wakeup {
    sockets: Vec<Socket>,
    /// The namespace's list of netlink sockets, which has their drops.
    statistics: File,
}

impl Wakeup {
    /// In the thread's namespace.
    pub(super) fn open() -> anyhow::Result<Self> {
        let connections = open_socket()?;
        for group in [NFNLGRP_CONNTRACK_NEW, NFNLGRP_CONNTRACK_DESTROY] {
            connections.add_membership(group.unsigned_abs()).context("cannot listen to conntrack")?;
        }
        let refusals = open_log().inspect_err(|error| tracing::warn!(%error, "refusals will not be told"));
        Ok(Self {
            sockets: [connections].into_iter().chain(refusals).collect(),
            statistics: File::open("/proc/thread-self/net/netlink")?,
        })
    }

    /// Says whether there is an event.
    pub fn wait(&self, longest: Duration) -> bool {
        let mut sockets =
            Vec::from_iter(self.sockets.iter().map(|socket| PollFd::new(socket.as_fd(), PollFlags::POLLIN)));
        poll(&mut sockets, PollTimeout::try_from(longest).unwrap_or(PollTimeout::MAX)) != Ok(0)
    }

    pub(super) fn drain(&self, mut take: impl FnMut(Message)) -> anyhow::Result<()> {
        let mut datagram = Vec::with_capacity(1 << 16);
        for socket in &self.sockets {
            for _ in 0..MOST_READS {
                datagram.clear();
                match socket.recv(&mut datagram, MSG_DONTWAIT) {
                    Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                    read => read.context("cannot read the kernel's events")?,
                };
                let mut rest = datagram.as_slice();
                // The library would format an error for the end of each datagram.
                while !rest.is_empty()
                    && let Ok(message) = NetlinkMessage::<Message>::deserialize(rest)
                {
                    rest =
                        rest.get((message.header.length as usize).next_multiple_of(4)..).unwrap_or_default();
                    if let NetlinkPayload::InnerMessage(message) = message.payload {
                        take(message);
                    }
                }
            }
        }
        Ok(())
    }

    /// How many events have found no room.
    pub(super) fn dropped(&self) -> anyhow::Result<u64> {
        let inodes = self.sockets.iter().map(|socket| Ok(fstat(socket.as_fd())?.st_ino.to_string()));
        let inodes = inodes.collect::<anyhow::Result<Vec<_>>>()?;
        (&self.statistics).rewind()?;
        let of_ours = |line: &str| {
            let mut columns = line.split_whitespace().rev();
            columns.next().filter(|inode| inodes.iter().any(|own| own == inode))?;
            columns.next()?.parse::<u64>().ok()
        };
        Ok(io::read_to_string(&self.statistics)?.lines().filter_map(of_ours).sum())
    }
}

fn open_socket() -> io::Result<Socket> {
    let mut socket = Socket::new(NETLINK_NETFILTER)?;
    socket.bind_auto()?;
    setsockopt(&socket, sockopt::RcvBufForce, &BUFFER_BYTES)?;
    // Otherwise one drop would drop all later events, until the socket has been emptied.
    socket.set_no_enobufs(true)?;
    Ok(socket)
}

fn open_log() -> io::Result<Socket> {
    // Each packet at once, since a late one could be taken for that of its address's next pod.
    let settings =
        vec![ConfigCmd::Bind.into(), ConfigMode::new_packet(LOGGED_BYTES).into(), ConfigNla::QThresh(1)];
    let (socket, request) = (open_socket()?, config_request(NetfilterProtoFamily::IPv4, LOG_GROUP, settings));
    let mut bytes = vec![0; request.buffer_len()];
    request.serialize(&mut bytes);
    socket.send(&bytes, 0)?;
    netfilter::receive(&socket, |_: NetfilterMessage| {}).map(|()| socket)
}
