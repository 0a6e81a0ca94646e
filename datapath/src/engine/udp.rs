//! A UDP socket that answers from the address it was reached at, as kernel WireGuard does.
//! gotatun's own would answer from the node's address, and pods would bypass the load balancer.

use std::cell::RefCell;
use std::collections::{HashMap, VecDeque};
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
/// The kernel's limits for datagrams that are sent as one.
const MOST_IN_TRAIN: usize = 64;
const LARGEST_TRAIN: usize = 65_507;

thread_local! {
    /// Not in each socket, of which a worker has hundreds.
    static SCRATCH: RefCell<Vec<u8>> = RefCell::new(vec![0; u16::MAX.into()]);
}

#[derive(Default)]
pub struct Factory {
    last: Weak<Shared>,
}

impl UdpTransportFactory for Factory {
    type Send = Sender;
    type Recv = Receiver;

    async fn bind(&mut self, params: &UdpTransportFactoryParams) -> io::Result<(Sender, Receiver)> {
        // A new key makes gotatun bind again, perhaps before its old tasks have let go of the port.
        let same_port =
            |shared: &Arc<Shared>| shared.socket.local_addr().is_ok_and(|local| local.port() == params.port);
        let shared = match self.last.upgrade().filter(same_port) {
            Some(shared) => shared,
            None => {
                let socket = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, params.port)).await?;
                setsockopt(&socket, sockopt::Ipv4PacketInfo, &true)?;
                setsockopt(&socket, sockopt::UdpGroSegment, &true)?;
                setsockopt(&socket, sockopt::RcvBufForce, &RECEIVE_BUFFER_BYTES)?;
                Arc::new(Shared { socket, reached_at: Mutex::default() })
            }
        };
        self.last = Arc::downgrade(&shared);
        Ok((Sender(Arc::clone(&shared)), Receiver { shared, waiting: VecDeque::new() }))
    }
}

#[derive(Clone)]
pub struct Sender(Arc<Shared>);

struct Shared {
    socket: UdpSocket,
    reached_at: Mutex<ReachedAt>,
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

pub struct Receiver {
    shared: Arc<Shared>,
    /// The kernel joins a peer's datagrams, and gotatun takes one at a time.
    waiting: VecDeque<(Packet, SocketAddr)>,
}

impl Shared {
    fn reached_at(&self) -> MutexGuard<'_, ReachedAt> {
        self.reached_at.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn receive(&self, buffer: &mut [u8], datagrams: &mut VecDeque<(Packet, SocketAddr)>) -> io::Result<()> {
        let (mut control, mut buffers) = (nix::cmsg_space!(in_pktinfo, i32), [IoSliceMut::new(buffer)]);
        let message = recvmsg::<SockaddrIn>(
            self.socket.as_raw_fd(),
            &mut buffers,
            Some(&mut control),
            MsgFlags::empty(),
        )?;
        let peer = SocketAddrV4::from(message.address.ok_or(io::ErrorKind::InvalidData)?);
        let (length, mut size) = (message.bytes, message.bytes);
        for control in message.cmsgs()? {
            match control {
                ControlMessageOwned::Ipv4PacketInfo(info) => self.reached_at().record(peer, info.ipi_addr),
                ControlMessageOwned::UdpGroSegments(each) => size = each.try_into().unwrap_or(length),
                _ => {}
            }
        }
        datagrams.extend(
            buffer[..length].chunks(size.max(1)).map(|bytes| (Packet::copy_from(bytes), peer.into())),
        );
        Ok(())
    }

    /// In one call. Only the last may be shorter than the first.
    async fn send(&self, datagrams: &[(Packet, SocketAddr)]) -> io::Result<()> {
        let Some((first, SocketAddr::V4(peer))) = datagrams.first() else {
            return Err(io::ErrorKind::Unsupported.into());
        };
        let any = in_addr { s_addr: 0 };
        let source = self.reached_at().get(*peer).unwrap_or(any);
        let info = in_pktinfo { ipi_ifindex: 0, ipi_spec_dst: source, ipi_addr: any };
        let size = u16::try_from(first.len()).map_err(io::Error::other)?;
        let slices = Vec::from_iter(datagrams.iter().map(|(datagram, _)| IoSlice::new(datagram)));
        let send = || {
            let control = [ControlMessage::Ipv4PacketInfo(&info), ControlMessage::UdpGsoSegments(&size)];
            let control = if slices.len() > 1 { &control[..] } else { &control[..1] };
            let address = SockaddrIn::from(*peer);
            Ok(sendmsg(self.socket.as_raw_fd(), &slices, control, MsgFlags::empty(), Some(&address))?)
        };
        self.socket.async_io(Interest::WRITABLE, send).await.map(drop)
    }
}

impl UdpRecv for Receiver {
    type RecvManyBuf = ();

    async fn recv_from(&mut self, _: &mut PacketBufPool) -> io::Result<(Packet, SocketAddr)> {
        loop {
            if let Some(datagram) = self.waiting.pop_front() {
                return Ok(datagram);
            }
            let receive = || SCRATCH.with_borrow_mut(|buffer| self.shared.receive(buffer, &mut self.waiting));
            self.shared.socket.async_io(Interest::READABLE, receive).await?;
        }
    }
}

impl UdpSend for Sender {
    type SendManyBuf = ();

    async fn send_to(&self, datagram: Packet, peer: SocketAddr) -> io::Result<()> {
        // One peer's refused packet is only loss, and must not cost the rest of gotatun's batch.
        if let Err(error) = self.0.send(&[(datagram, peer)]).await {
            tracing::debug!(%peer, %error, "cannot send");
        }
        Ok(())
    }

    fn max_number_of_packets_to_send(&self) -> usize {
        MOST_IN_TRAIN
    }

    async fn send_many_to(&self, (): &mut (), datagrams: &mut Vec<(Packet, SocketAddr)>) -> io::Result<()> {
        while !datagrams.is_empty() {
            let count = train_length(datagrams.iter().map(|(datagram, peer)| (datagram.len(), *peer)));
            // The kernel refuses a train whose datagrams it would have to fragment.
            let is_sent = count > 1 && self.0.send(&datagrams[..count]).await.is_ok();
            for (datagram, peer) in datagrams.drain(..count).filter(|_| !is_sent) {
                self.send_to(datagram, peer).await?;
            }
        }
        Ok(())
    }

    fn local_addr(&self) -> io::Result<Option<SocketAddr>> {
        self.0.socket.local_addr().map(Some)
    }
}

/// How many datagrams, by their sizes and peers, the kernel can take as one and cut apart again.
fn train_length(mut datagrams: impl Iterator<Item = (usize, SocketAddr)>) -> usize {
    let Some((size, peer)) = datagrams.next() else { return 0 };
    let mut previous = size;
    let fits = |(next, to): &(usize, SocketAddr)| {
        std::mem::replace(&mut previous, *next) == size && *next <= size && *to == peer
    };
    let most = MOST_IN_TRAIN.min(LARGEST_TRAIN / size.max(1));
    1 + datagrams.take_while(fits).take(most.saturating_sub(1)).count()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_train_has_one_peer_and_one_size_but_for_its_last_datagram() {
        let length = |datagrams: &[(usize, u16)]| {
            train_length(datagrams.iter().map(|&(size, port)| (size, (Ipv4Addr::LOCALHOST, port).into())))
        };
        assert_eq!(length(&[(100, 1), (100, 1), (100, 2)]), 2);
        assert_eq!(length(&[(100, 1), (100, 1), (60, 1), (60, 1)]), 3);
        assert_eq!(length(&[(60, 1), (100, 1)]), 1);
        assert_eq!(
            [length(&[(100, 1); 99]), length(&[(1400, 1); 99]), length(&[(70_000, 1); 2])],
            [64, 46, 1]
        );
    }
}
