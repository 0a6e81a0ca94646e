//! A UDP socket that answers from the address it was reached at, as kernel WireGuard does.
//! gotatun's own would answer from the node's address, and pods would bypass the load balancer.

use std::collections::HashMap;
use std::io::{self, IoSlice, IoSliceMut};
use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4};
use std::os::fd::AsRawFd;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use gotatun::packet::{Packet, PacketBufPool};
use gotatun::udp::{UdpRecv, UdpSend, UdpTransportFactory, UdpTransportFactoryParams};
use nix::libc::{in_addr, in_pktinfo};
use nix::sys::socket::{
    ControlMessage, ControlMessageOwned, MsgFlags, SockaddrIn, recvmsg, sendmsg, setsockopt, sockopt,
};
use tokio::io::Interest;
use tokio::net::UdpSocket;

const RECEIVE_BUFFER_BYTES: usize = 4 << 20;
const PEERS_PER_GENERATION: usize = 32_768;

#[derive(Default)]
pub struct Factory {
    last: Weak<Shared>,
}

impl UdpTransportFactory for Factory {
    type Send = Socket;
    type Recv = Socket;

    async fn bind(&mut self, params: &UdpTransportFactoryParams) -> io::Result<(Socket, Socket)> {
        // A new key makes gotatun bind again, perhaps before its old tasks have let go of the port.
        let same_port =
            |shared: &Arc<Shared>| shared.socket.local_addr().is_ok_and(|local| local.port() == params.port);
        let shared = match self.last.upgrade().filter(same_port) {
            Some(shared) => shared,
            None => {
                let socket = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, params.port)).await?;
                setsockopt(&socket, sockopt::Ipv4PacketInfo, &true)?;
                setsockopt(&socket, sockopt::RcvBufForce, &RECEIVE_BUFFER_BYTES)?;
                Arc::new(Shared { socket, reached_at: Mutex::default() })
            }
        };
        self.last = Arc::downgrade(&shared);
        Ok((Socket(Arc::clone(&shared)), Socket(shared)))
    }
}

#[derive(Clone)]
pub struct Socket(Arc<Shared>);

struct Shared {
    socket: UdpSocket,
    reached_at: Mutex<ReachedAt>,
}

impl Shared {
    fn reached_at(&self) -> MutexGuard<'_, ReachedAt> {
        self.reached_at.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The local address that each peer last wrote to. Two generations bound its size.
#[derive(Default)]
struct ReachedAt {
    recent: HashMap<SocketAddrV4, in_addr>,
    older: HashMap<SocketAddrV4, in_addr>,
}

impl ReachedAt {
    fn record(&mut self, peer: SocketAddrV4, local: in_addr) {
        if self.recent.len() >= PEERS_PER_GENERATION {
            self.older = std::mem::take(&mut self.recent);
        }
        self.recent.insert(peer, local);
    }

    fn get(&self, peer: SocketAddrV4) -> Option<in_addr> {
        self.recent.get(&peer).or_else(|| self.older.get(&peer)).copied()
    }
}

impl UdpRecv for Socket {
    type RecvManyBuf = ();

    async fn recv_from(&mut self, pool: &mut PacketBufPool) -> io::Result<(Packet, SocketAddr)> {
        let socket = &self.0.socket;
        let mut packet = pool.get();
        let receive = || {
            let mut control = nix::cmsg_space!(in_pktinfo);
            let mut buffers = [IoSliceMut::new(&mut packet)];
            let message = recvmsg::<SockaddrIn>(
                socket.as_raw_fd(),
                &mut buffers,
                Some(&mut control),
                MsgFlags::empty(),
            )?;
            let peer = SocketAddrV4::from(message.address.ok_or(io::ErrorKind::InvalidData)?);
            for control in message.cmsgs()? {
                if let ControlMessageOwned::Ipv4PacketInfo(info) = control {
                    self.0.reached_at().record(peer, info.ipi_addr);
                }
            }
            Ok((message.bytes, peer))
        };
        let (length, peer) = socket.async_io(Interest::READABLE, receive).await?;
        packet.truncate(length);
        Ok((packet, peer.into()))
    }
}

impl UdpSend for Socket {
    type SendManyBuf = ();

    async fn send_to(&self, packet: Packet, destination: SocketAddr) -> io::Result<()> {
        let SocketAddr::V4(peer) = destination else {
            return Err(io::ErrorKind::Unsupported.into());
        };
        let any = in_addr { s_addr: 0 };
        let source = self.0.reached_at().get(peer).unwrap_or(any);
        let info = in_pktinfo { ipi_ifindex: 0, ipi_spec_dst: source, ipi_addr: any };
        let socket = &self.0.socket;
        let send = || {
            let control = [ControlMessage::Ipv4PacketInfo(&info)];
            let address = SockaddrIn::from(peer);
            Ok(sendmsg(
                socket.as_raw_fd(),
                &[IoSlice::new(&packet)],
                &control,
                MsgFlags::empty(),
                Some(&address),
            )?)
        };
        // One peer's refused packet is only loss, and must not cost the rest of gotatun's batch.
        if let Err(error) = socket.async_io(Interest::WRITABLE, send).await {
            tracing::debug!(%peer, %error, "cannot send");
        }
        Ok(())
    }

    fn local_addr(&self) -> io::Result<Option<SocketAddr>> {
        self.0.socket.local_addr().map(Some)
    }
}
