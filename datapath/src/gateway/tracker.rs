//! Follows the gateway namespace's connections by the kernel's events, and holds back the pods that have more than their
//! share. The kernel never waits for it: an event that finds no room is dropped, and counted.

mod flow;
mod sockets;

use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Context;
use egress_model::sharing::spare::Destination;
use egress_model::sharing::{PortRange, Refusal, Refused, Usage};
use nix::libc::{NFNL_SUBSYS_CTNETLINK, NFNL_SUBSYS_ULOG, NFULNL_MSG_PACKET};

use super::controls::{self, FLOODS, IN_BAND, SHORT_OF_ENTRIES, SHORT_OF_PORTS};
use super::{rules, tracking};
use crate::conntrack::{self, Connection, DefaultEvents, Reservations, TCP_TIME_WAIT};
use crate::nft::expiring::{self, Key};
use crate::nft::wire::{Message, Ruleset};
use crate::{Netns, nft};
pub use flow::{Flow, now};
pub use sockets::Wakeup;

/// The types of the kernel's messages.
const NEW_CONNECTION: i32 = NFNL_SUBSYS_CTNETLINK << 8;
const DELETED_CONNECTION: i32 = NFNL_SUBSYS_CTNETLINK << 8 | 2;
const LOGGED_PACKET: i32 = NFNL_SUBSYS_ULOG << 8 | NFULNL_MSG_PACKET;

/// What has happened to a connection.
pub enum Event {
    Began(Flow),
    /// It was there when the table was listed, and may have been told before.
    Found(Flow),
    /// The table has forgotten it.
    Ended(Flow),
    Refused {
        flow: Flow,
        reason: Refusal,
        tunnel: u16,
    },
}

/// Counts that only grow, unless our table is deleted.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Totals {
    /// The connections that pods have begun.
    pub begun: u64,
    pub refused: u64,
    /// The refusals that were too many to be told.
    pub untold_refusals: u64,
    /// The events that found no room in this tracker's sockets.
    pub dropped_events: u64,
}

/// It keeps its namespace alive. Its calls block, and work from any thread.
pub struct Tracker {
    wakeup: Arc<Wakeup>,
    table: conntrack::Table,
    reservations: Reservations,
    ruleset: Ruleset,
    /// `None` if the node need not be fair.
    usage: Option<Usage>,
    table_size: u32,
    /// What the kernel's sets have, and since when.
    refused: (Refused, Instant),
}

impl Tracker {
    /// It has the kernel keep each later connection's times and counts.
    pub async fn open(namespace: &Netns, is_fair: bool) -> anyhow::Result<Self> {
        let open = move || {
            // By default a connection has no events if nobody listened when it began.
            DefaultEvents::open()
                .and_then(|events| events.set(true))
                .context("cannot set nf_conntrack_events")?;
            for name in ["acct", "timestamp"] {
                if let Err(error) = tracking::set(name, 1) {
                    tracing::warn!("flow records will lack something: {error:#}");
                }
            }
            Ok(Self {
                wakeup: Arc::new(Wakeup::open()?),
                table: conntrack::Table::open()?,
                reservations: Reservations::open()?,
                ruleset: Ruleset::open()?,
                usage: is_fair.then(Usage::default),
                table_size: tracking::table_size()?,
                refused: (Refused::default(), Instant::now()),
            })
        };
        namespace.run(open).await
    }

    /// What tells when [`Self::read`] has work.
    pub fn wakeup(&self) -> Arc<Wakeup> {
        Arc::clone(&self.wakeup)
    }

    /// Gives all the events that came before the call.
    pub fn read(&mut self, mut take: impl FnMut(Event)) -> anyhow::Result<()> {
        self.wakeup.drain(|Message { message_type, attributes, .. }| match message_type.into() {
            NEW_CONNECTION => {
                let Some(connection) = Connection::read(attributes) else { return };
                count(&mut self.usage, &connection, Usage::add);
                let time = now();
                let flow = Flow::of(&connection, time);
                flow.into_iter()
                    .for_each(|flow| take(Event::Began(Flow { start: Some(time), end: None, ..flow })));
            }
            DELETED_CONNECTION => {
                let Some(mut connection) = Connection::read(attributes) else { return };
                count(&mut self.usage, &connection, Usage::remove);
                connection.is_open = false;
                if self.usage.as_ref().is_some_and(|usage| needs_reservation(&connection, usage))
                    && let Err(error) = self.reservations.add(&connection, Some(connection.holder()))
                {
                    tracing::debug!("{error:#}");
                }
                Flow::of(&connection, now()).into_iter().for_each(|flow| take(Event::Ended(flow)));
            }
            LOGGED_PACKET => {
                flow::read_refusal(&attributes).into_iter().for_each(&mut take);
            }
            _ => {}
        })
    }

    /// Counts anew from a listing of the table, as is needed at the start and after events were dropped.
    pub fn recount(&mut self, mut take: impl FnMut(Event)) -> anyhow::Result<()> {
        self.read(&mut take)?;
        self.usage = self.usage.take().map(|_| Usage::default());
        self.table.each(|connection| {
            count(&mut self.usage, &connection, Usage::add);
            Flow::of(&connection, now()).into_iter().for_each(|flow| take(Event::Found(flow)));
        })
    }

    /// Takes up a change of the table's size.
    pub fn follow_table_size(&mut self) -> anyhow::Result<()> {
        tracking::table_size().map(|size| self.table_size = size)
    }

    /// For a test, which must not fill a real table.
    pub fn assume_table_size(&mut self, size: u32) {
        self.table_size = size;
    }

    /// Has the kernel refuse those who hold too much now. That lapses unless this is called every second or two.
    pub fn enforce(&mut self) -> anyhow::Result<()> {
        const RENEWAL: Duration = Duration::from_secs(expiring::LIFETIME.as_secs() / 2);
        let (Some(usage), (old, written)) = (&mut self.usage, &self.refused) else { return Ok(()) };
        let new = usage.refuse(old, if self.table_size == 0 { u32::MAX } else { self.table_size });
        if new == *old && (new == Refused::default() || written.elapsed() < RENEWAL) {
            return Ok(());
        }
        let of_pod = |pod: &Ipv4Addr| Key::default().with(&pod.octets());
        let to = |key: Key, (host, protocol): Destination| {
            key.with(&host.ip().octets()).with(&[protocol]).with(&host.port().to_be_bytes())
        };
        let of_flow = |range: &PortRange, pod| to(of_pod(pod), (range.destination, range.protocol));
        let for_ports =
            new.by_range.iter().flat_map(|(range, pods)| pods.iter().map(|pod| of_flow(range, pod)));
        let mut sets = vec![
            (SHORT_OF_PORTS, for_ports.collect()),
            (SHORT_OF_ENTRIES, new.everywhere.iter().map(of_pod).collect()),
            (FLOODS, new.steering.floods.iter().map(|(range, pod)| of_flow(range, pod)).collect()),
        ];
        for (band, set) in IN_BAND.into_iter().enumerate() {
            let destinations = new.steering.bands.iter().filter(|(_, own)| **own == band);
            sets.push((set, destinations.map(|(destination, _)| to(Key::default(), *destination)).collect()));
        }
        self.refused = (new, Instant::now());
        expiring::replace(&self.ruleset, &sets)
    }

    pub fn totals(&self) -> anyhow::Result<Totals> {
        let count = |name| nft::counter(&self.ruleset, name).map(|count| count.packets);
        // In this order, so that a refusal in between is not taken for an untold one.
        let (refused, logged) = (count(controls::REFUSED)?, count(controls::LOGGED)?);
        Ok(Totals {
            begun: count(rules::BEGUN)?,
            refused,
            untold_refusals: refused.saturating_sub(logged),
            dropped_events: self.wakeup.dropped()?,
        })
    }
}

/// Lists the pods' connections that the table has now. It blocks, and acts on the thread's namespace.
pub fn each_flow(mut take: impl FnMut(Flow)) -> anyhow::Result<()> {
    conntrack::Table::open()?.each(|connection| Flow::of(&connection, now()).into_iter().for_each(&mut take))
}

/// Whether an entry has gone early and left its port free. The kernel drops one in TIME_WAIT when its pod uses the local
/// port again, and only a port that NAT had kept is then taken anew.
///
/// A flood gets no reservation: each would displace several of its later connections, until it had no port left.
fn needs_reservation(deleted: &Connection, usage: &Usage) -> bool {
    deleted.translated_port != deleted.source.port()
        && deleted.tcp_state == Some(TCP_TIME_WAIT)
        && deleted.seconds_left.is_some_and(|seconds| seconds > 0)
        && range_of(deleted).is_some_and(|range| !usage.is_flood(range, deleted.holder()))
}

fn range_of(connection: &Connection) -> Option<PortRange> {
    PortRange::of(connection.translated_socket(), connection.destination, connection.protocol)
}

fn count(
    usage: &mut Option<Usage>,
    connection: &Connection,
    change: fn(&mut Usage, u64, Ipv4Addr, Option<PortRange>, u16),
) {
    if let Some(usage) = usage {
        let key = flow::key(connection.id, connection.source.port(), connection.translated_port);
        change(usage, key, connection.holder(), range_of(connection), connection.translated_port);
    }
}
