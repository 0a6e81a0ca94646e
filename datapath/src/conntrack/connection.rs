//! One entry of the connection table, as a listing or an event has it.
//!
//! It is read in place. A typed message takes a dozen allocations, and a gateway reads two for each connection.

use std::net::{Ipv4Addr, SocketAddrV4};

use netlink_packet_netfilter::conntrack::{ConntrackAttribute, Status};
use rtnetlink::packet_core::DefaultNla;

use crate::nft::Count;
use crate::nft::wire::{Attributes, each_attribute};

const ICMP: u8 = 1;
pub const TCP: u8 = 6;
pub const UDP: u8 = 17;

const CTA_TUPLE_ORIG: u16 = 1;
const CTA_TUPLE_REPLY: u16 = 2;
const CTA_STATUS: u16 = 3;
const CTA_PROTOINFO: u16 = 4;
const CTA_TIMEOUT: u16 = 7;
const CTA_MARK: u16 = 8;
const CTA_COUNTERS_ORIG: u16 = 9;
const CTA_COUNTERS_REPLY: u16 = 10;
const CTA_ID: u16 = 12;
const CTA_ZONE: u16 = 18;
const CTA_TIMESTAMP: u16 = 20;
/// Two of conntrack's states.
pub const TCP_TIME_WAIT: u8 = 7;
const TCP_CLOSE: u8 = 8;

/// The ports are 0 for a protocol that has none.
pub struct Connection {
    /// The kernel may give it to a later connection.
    pub id: u32,
    pub source: SocketAddrV4,
    pub destination: SocketAddrV4,
    /// The source after NAT.
    pub translated: Ipv4Addr,
    pub translated_port: u16,
    /// The destination after NAT.
    pub answerer: SocketAddrV4,
    pub mark: u32,
    pub protocol: u8,
    pub is_tcp: bool,
    pub tcp_state: Option<u8>,
    /// Whether anything could still be lost with it. A ping is over when it is answered.
    pub is_open: bool,
    /// It only keeps a port from being given out.
    pub is_reservation: bool,
    pub is_answered: bool,
    /// It has gone on after its first exchange.
    pub is_assured: bool,
    /// It ends in the namespace that it began in, perhaps by NAT.
    pub is_local: bool,
    /// Until the table forgets it.
    pub seconds_left: Option<u32>,
    /// These are kept only where the namespace is set to. The times are in microseconds since 1970.
    pub sent: Count,
    pub received: Count,
    pub started: Option<i64>,
    pub removed: Option<i64>,
    attributes: Attributes,
}

impl Connection {
    pub fn translated_socket(&self) -> SocketAddrV4 {
        SocketAddrV4::new(self.translated, self.translated_port)
    }

    pub fn read(attributes: Attributes) -> Option<Self> {
        let found: [_; CTA_TIMESTAMP as usize] = numbered(&attributes.0);
        let part = |kind: u16| found[usize::from(kind - 1)];
        let number = |kind| part(kind).try_into().ok().map(u32::from_be_bytes);
        let two_numbers =
            |kind| numbered(part(kind)).map(|bytes| bytes.try_into().ok().map(u64::from_be_bytes));
        let (source, destination, protocol) = read_tuple(part(CTA_TUPLE_ORIG))?;
        let (answerer, translated, _) = read_tuple(part(CTA_TUPLE_REPLY))?;
        let status = Status::from_bits_retain(number(CTA_STATUS).unwrap_or_default());
        let [of_tcp] = numbered(part(CTA_PROTOINFO));
        let [state] = numbered(of_tcp);
        let tcp_state = state.first().copied();
        let has_ended = matches!(tcp_state, Some(TCP_TIME_WAIT | TCP_CLOSE));
        let is_reservation = status.contains(Status::FixedTimeout);
        let count = |[packets, bytes]: [Option<u64>; 2]| Count {
            packets: packets.unwrap_or_default(),
            bytes: bytes.unwrap_or_default(),
        };
        let [started, removed] =
            two_numbers(CTA_TIMESTAMP).map(|nanoseconds| i64::try_from(nanoseconds? / 1000).ok());
        Some(Self {
            id: number(CTA_ID).unwrap_or_default(),
            source,
            destination,
            translated: *translated.ip(),
            translated_port: translated.port(),
            answerer,
            mark: number(CTA_MARK).unwrap_or_default(),
            protocol,
            is_tcp: protocol == TCP,
            tcp_state,
            is_open: !has_ended && !is_reservation && protocol != ICMP,
            is_reservation,
            is_answered: status.contains(Status::SeenReply),
            is_assured: status.contains(Status::Assured),
            is_local: answerer.ip().is_loopback() || answerer.ip() == source.ip(),
            seconds_left: number(CTA_TIMEOUT),
            sent: count(two_numbers(CTA_COUNTERS_ORIG)),
            received: count(two_numbers(CTA_COUNTERS_REPLY)),
            started,
            removed,
            attributes,
        })
    }

    /// The original tuple, and the zone. A zone for that direction alone is part of the tuple.
    pub(super) fn identity(&self) -> Vec<ConntrackAttribute> {
        let copy = |kind| Some(DefaultNla::new(kind, self.attributes.get(kind)?.to_vec()));
        [CTA_TUPLE_ORIG, CTA_ZONE].into_iter().filter_map(copy).map(ConntrackAttribute::Other).collect()
    }
}

/// The values of the attributes of kinds 1 to `N`. One that is absent is empty.
fn numbered<const N: usize>(bytes: &[u8]) -> [&[u8]; N] {
    let mut values = [&[][..]; N];
    for (kind, value) in each_attribute(bytes) {
        if let Some(place) = usize::from(kind).checked_sub(1).and_then(|index| values.get_mut(index)) {
            *place = value;
        }
    }
    values
}

/// Source, destination and protocol. `None` unless it is IPv4.
fn read_tuple(tuple: &[u8]) -> Option<(SocketAddrV4, SocketAddrV4, u8)> {
    let [addresses, transport] = numbered(tuple);
    let ([source, destination], [protocol, source_port, destination_port]) =
        (numbered(addresses), numbered(transport));
    let end = |address: &[u8], port: &[u8]| {
        let address = <[u8; 4]>::try_from(address).ok()?;
        Some(SocketAddrV4::new(address.into(), port.try_into().map_or(0, u16::from_be_bytes)))
    };
    Some((end(source, source_port)?, end(destination, destination_port)?, *protocol.first()?))
}
