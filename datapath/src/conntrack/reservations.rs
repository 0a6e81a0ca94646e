//! Keeps NAT from giving a deleted connection's port to another, while its destination may still know it.

use std::io::{self, ErrorKind};
use std::net::Ipv4Addr;

use anyhow::Context;
use netlink_packet_netfilter::conntrack::{ConntrackAttribute, ConntrackMessage, Status};
use rtnetlink::packet_core::{NLM_F_ACK, NLM_F_CREATE, NLM_F_EXCL};

use super::{Connection, DefaultEvents, IPV4, TIME_WAIT_SECONDS, Table, ask, write_tuple};

/// Of the namespace in which it was opened.
pub struct Reservations {
    table: Table,
    /// `None` if the kernel has no events.
    events: Option<DefaultEvents>,
}

impl Reservations {
    pub fn open() -> io::Result<Self> {
        Ok(Self { table: Table::open()?, events: DefaultEvents::open().ok() })
    }

    /// The entry begins at the translated address, so no reply is led anywhere. Its mark is the pod that it counts for.
    pub fn add(&self, deleted: &Connection, pod: Option<Ipv4Addr>) -> anyhow::Result<()> {
        let (local, remote) = (deleted.translated_socket().into(), deleted.destination.into());
        let seconds = deleted.seconds_left.filter(|_| !deleted.is_open).unwrap_or(TIME_WAIT_SECONDS);
        let mut entry = vec![
            ConntrackAttribute::CtaTupleOrig(write_tuple(deleted.protocol.into(), local, remote)),
            ConntrackAttribute::CtaTupleReply(write_tuple(deleted.protocol.into(), remote, local)),
            ConntrackAttribute::CtaStatus(Status::Confirmed | Status::SeenReply | Status::FixedTimeout),
            ConntrackAttribute::CtaTimeout(seconds + 1),
        ];
        entry.extend(pod.map(|pod| ConntrackAttribute::CtaMark(pod.to_bits())));
        let flags = NLM_F_ACK | NLM_F_CREATE | NLM_F_EXCL;
        let create = || ask(&self.table.0, IPV4, ConntrackMessage::New(entry), flags, drop);
        let created = match &self.events {
            Some(events) => events.while_on(create),
            None => create(),
        };
        match created {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
            other => other.context("cannot reserve a source port"),
        }
    }
}

impl Connection {
    /// Whose it is. A reserved port of no pod is held by the translated address.
    pub fn holder(&self) -> Ipv4Addr {
        if self.is_reservation && self.mark != 0 { Ipv4Addr::from_bits(self.mark) } else { *self.source.ip() }
    }
}
