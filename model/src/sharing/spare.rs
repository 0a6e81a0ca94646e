//! Which ports the neighbours of a flood are sent to.
//!
//! NAT keeps a source port that is free, and otherwise tries a few runs of neighbouring ones. A pod that floods a
//! destination leaves long runs with no free port, in which that search fails, or takes a port that is in TIME_WAIT. So
//! other pods search only in a band that has room.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{Ipv4Addr, SocketAddrV4};
use std::ops::RangeInclusive;

use super::PortRange;

/// In order of preference. Linux's own choice of a source port lies between them.
pub const BANDS: [RangeInclusive<u16>; 2] = [1024..=32_767, 61_000..=u16::MAX];
/// What a flood may use. It goes on keeping its own ports.
pub const FLOOD_PORTS: RangeInclusive<u16> = 1024..=60_999;
/// A pod floods from when it has this many ports, until it has half. Linux's first 14,000 are even, and so make no run.
const FLOOD: u32 = 12_288;

/// A destination, with its protocol.
pub type Destination = (SocketAddrV4, u8);

/// Where new connections get their ports, if not from the whole range.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Steering {
    pub floods: BTreeSet<(PortRange, Ipv4Addr)>,
    /// The index of the band for all other pods, of any gateway.
    pub bands: BTreeMap<Destination, usize>,
}

#[derive(Default)]
pub(super) struct Spare {
    pub floods: BTreeSet<(PortRange, Ipv4Addr)>,
    /// By destination, band and translated address.
    used: BTreeMap<(Destination, usize, Ipv4Addr), usize>,
}

impl Spare {
    /// The pod now holds `held` ports of the range.
    pub fn add(&mut self, (range, pod): (PortRange, Ipv4Addr), port: u16, held: u32) {
        if held == FLOOD {
            self.floods.insert((range, pod));
        }
        key(range, port).into_iter().for_each(|key| *self.used.entry(key).or_default() += 1);
    }

    pub fn remove(&mut self, (range, pod): (PortRange, Ipv4Addr), port: u16, held: u32) {
        if held == FLOOD / 2 {
            self.floods.remove(&(range, pod));
        }
        let Some(key) = key(range, port) else { return };
        match self.used.get_mut(&key) {
            Some(used @ 2..) => *used -= 1,
            _ => drop(self.used.remove(&key)),
        }
    }

    pub fn steering(&self) -> Steering {
        let with_band = |(range, _): &(PortRange, Ipv4Addr)| {
            let destination = (range.destination, range.protocol);
            let has_room = |(band, ports): &(usize, &RangeInclusive<u16>)| {
                let all =
                    (destination, *band, Ipv4Addr::UNSPECIFIED)..=(destination, *band, Ipv4Addr::BROADCAST);
                self.used.range(all).all(|(_, used)| *used < ports.len() * 2 / 3)
            };
            Some((destination, BANDS.iter().enumerate().find(has_room)?.0))
        };
        Steering { floods: self.floods.clone(), bands: self.floods.iter().filter_map(with_band).collect() }
    }
}

fn key(range: PortRange, port: u16) -> Option<(Destination, usize, Ipv4Addr)> {
    let band = BANDS.iter().position(|band| band.contains(&port))?;
    Some(((range.destination, range.protocol), band, range.translated))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn neighbours_get_the_first_band_with_room_while_a_flood_lasts() {
        let range =
            PortRange::of("10.0.0.9:2000".parse().unwrap(), "192.0.2.1:443".parse().unwrap(), 6).unwrap();
        let (mut spare, holder) = (Spare::default(), (range, Ipv4Addr::LOCALHOST));
        let band = |spare: &Spare| spare.steering().bands.into_values().next();
        let steps = [
            (1024..13_000, None),
            (13_000..14_000, Some(0)),
            (14_000..61_000, Some(1)),
            (61_000..65_000, None),
        ];
        for (ports, expected) in steps {
            ports.for_each(|port| spare.add(holder, port, u32::from(port) - 1023));
            assert_eq!(band(&spare), expected);
        }
        for (ports, expected) in [(30_000..65_000, Some(1)), (8000..30_000, Some(0)), (1024..8000, None)] {
            ports.rev().for_each(|port| spare.remove(holder, port, u32::from(port) - 1024));
            assert_eq!(band(&spare), expected);
        }
        assert!(spare.used.is_empty() && spare.floods.is_empty());
    }
}
