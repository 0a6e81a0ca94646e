//! A pod's connection, as the kernel describes it.

use std::net::{Ipv4Addr, SocketAddrV4};
use std::time::{SystemTime, UNIX_EPOCH};

use nix::libc::{NFULA_MARK, NFULA_PAYLOAD};

use super::Event;
use crate::conntrack::{Connection, TCP, UDP};
use crate::gateway::controls::Verdict;
use crate::gateway::tracking;
use crate::nft::Count;
use crate::nft::wire::Attributes;

const SCTP: u8 = 132;

/// A pod's connection. Its ports are 0 for a protocol that has none, and its times are in microseconds since 1970.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Flow {
    /// The kernel's number for it.
    pub id: u32,
    pub protocol: u8,
    pub pod: SocketAddrV4,
    pub destination: SocketAddrV4,
    /// The source after NAT. Unspecified for a refused one.
    pub translated: SocketAddrV4,
    /// `None` if it began before the kernel was set to keep times.
    pub start: Option<i64>,
    /// `None` while it is open.
    pub end: Option<i64>,
    pub sent: Count,
    pub received: Count,
}

impl Flow {
    /// `None` for a probe or a reserved port, which have no translation.
    pub(super) fn of(connection: &Connection, now: i64) -> Option<Self> {
        (connection.translated != *connection.source.ip()).then(|| Self {
            id: connection.id,
            protocol: connection.protocol,
            pod: connection.source,
            destination: connection.destination,
            translated: connection.translated_socket(),
            start: connection.started,
            end: (!connection.is_open).then(|| tracking::last_packet(connection, now)),
            sent: connection.sent,
            received: connection.received,
        })
    }

    /// No two connections have the same at one time.
    pub fn key(&self) -> u64 {
        key(self.id, self.pod.port(), self.translated.port())
    }
}

/// The kernel's id is a hash, too short to be unique in a large table.
pub(super) fn key(id: u32, port: u16, translated_port: u16) -> u64 {
    u64::from(id) << 32 | u64::from(port) << 16 | u64::from(translated_port)
}

/// In microseconds since 1970.
pub fn now() -> i64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |time| time.as_micros() as i64)
}

pub(super) fn read_refusal(attributes: &Attributes) -> Option<Event> {
    let Verdict { reason, tunnel, is_inbound } = Verdict::read(attributes.number(NFULA_MARK as u16)?)?;
    let (protocol, from, to) = read_packet(attributes.get(NFULA_PAYLOAD as u16)?)?;
    let ((pod, destination), time) = (if is_inbound { (to, from) } else { (from, to) }, Some(now()));
    let (translated, none) = (SocketAddrV4::new(Ipv4Addr::UNSPECIFIED, 0), Count::default());
    let flow = Flow {
        id: 0,
        protocol,
        pod,
        destination,
        translated,
        start: time,
        end: time,
        sent: none,
        received: none,
    };
    Some(Event::Refused { flow, reason, tunnel })
}

/// An IPv4 packet's protocol, source and destination.
fn read_packet(packet: &[u8]) -> Option<(u8, SocketAddrV4, SocketAddrV4)> {
    let header: &[u8; 20] = packet.first_chunk()?;
    let (protocol, length) = (header[9], usize::from(header[0] & 0xf) * 4);
    let ports =
        packet.get(length..).and_then(<[u8]>::first_chunk).filter(|_| [TCP, UDP, SCTP].contains(&protocol));
    let ports: [u8; 4] = ports.copied().unwrap_or_default();
    let end = |side: usize| {
        let address = Ipv4Addr::from(header.as_chunks::<4>().0[3 + side]);
        SocketAddrV4::new(address, u16::from_be_bytes(ports.as_chunks().0[side]))
    };
    (header[0] >> 4 == 4).then(|| (protocol, end(0), end(1)))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::packets;

    proptest! {
        #![proptest_config(crate::testing::config())]

        #[test]
        fn a_packet_that_is_cut_short_gives_only_what_it_has(from: SocketAddrV4, to: SocketAddrV4, length in 0usize..=40) {
            let [bare_from, bare_to] = [from, to].map(|end| SocketAddrV4::new(*end.ip(), 0));
            let expected = match length {
                ..20 => None,
                20..24 => Some((TCP, bare_from, bare_to)),
                _ => Some((TCP, from, to)),
            };
            prop_assert_eq!(read_packet(&packets::syn(from, to)[..length]), expected);
        }
    }
}
