//! Asking, through a tunnel, which node is at its other end. The load balancer does not say.

use std::net::{IpAddr, SocketAddrV4, UdpSocket};
use std::time::{Duration, Instant};

use nix::sys::socket::{AddressFamily, SockFlag, SockProtocol, SockType, setsockopt, socket, sockopt};

use crate::{packets, probe};

const PATIENCE: Duration = Duration::from_millis(500);

/// Blocks, and acts on the thread's namespace. A node answers a pod's probe from its own address.
/// The pod may be pinging others too, so only one of `nodes` counts.
pub fn node_behind(link: &str, nodes: &[IpAddr]) -> anyhow::Result<Option<IpAddr>> {
    let raw = socket(AddressFamily::Inet, SockType::Raw, SockFlag::SOCK_CLOEXEC, SockProtocol::Icmp)?;
    setsockopt(&raw, sockopt::BindToDevice, &link.into())?;
    // Only for its timeout and its addresses.
    let raw = UdpSocket::from(raw);
    raw.set_read_timeout(Some(PATIENCE))?;
    raw.send_to(&packets::echo(), SocketAddrV4::new(probe::ANSWERER, 0))?;
    let (deadline, mut packet) = (Instant::now() + PATIENCE, [0; 64]);
    while let Ok((_, from)) = raw.recv_from(&mut packet) {
        let node = nodes.iter().find(|node| from.ip() == **node && packets::is_echo_reply(&packet));
        if node.is_some() || Instant::now() > deadline {
            return Ok(node.copied());
        }
    }
    Ok(None)
}
