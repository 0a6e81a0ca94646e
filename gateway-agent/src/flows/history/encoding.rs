//! An entry as ten little-endian words of 64 bits.
//!
//! | Word | From its lowest bit |
//! |---|---|
//! | 0 | The kind, protocol and reason in 8 bits each, 8 spare, and the kernel's id |
//! | 1 | The pod's address, and the destination's |
//! | 2 | The translated address, and the pod's and the destination's port |
//! | 3 | The translated port, and the lines of the pod, the exit and the name, or 0, in 16 bits each |
//! | 4, 5 | The start and the end, or 0 |
//! | 6 to 9 | Packets and bytes sent, and received. A gap has its count in the first |

use std::net::{Ipv4Addr, SocketAddrV4};
use std::sync::Arc;

use egress_datapath::gateway::{Count, Flow};
use egress_model::sharing::Refusal;
use serde::{Deserialize, Serialize};

use super::Gap;
use crate::flows::entry::{Entry, Exit, Kind, Pod};

const WORDS: usize = 10;
pub const ENTRY_BYTES: usize = WORDS * 8;

/// An entry's bytes, word by word.
pub type Encoded = [[u8; 8]; WORDS];

/// None is 0, which is what a file may hold after a power cut.
const BEGAN: u8 = 1;
const FOUND: u8 = 2;
const ENDED: u8 = 3;
const REFUSED: u8 = 4;
const GAP: u8 = 5;

/// What a history holds.
#[derive(Debug, PartialEq)]
pub enum Item {
    Entry(Entry),
    Gap(Gap),
}

/// What many entries share.
#[derive(PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Label {
    Pod(Arc<Pod>),
    Exit(Arc<Exit>),
    Name(Arc<str>),
}

pub fn write_entry(entry: &Entry, mut number_of: impl FnMut(Label) -> u16) -> Encoded {
    let Flow { id, protocol, pod, destination, translated, start, end, sent, received } = entry.flow;
    let (kind, reason) = match entry.kind {
        Kind::Began => (BEGAN, 0),
        Kind::Found => (FOUND, 0),
        Kind::Ended => (ENDED, 0),
        Kind::Refused(reason) => (REFUSED, reason as u8),
    };
    let labels = [
        entry.pod.clone().map(Label::Pod),
        entry.exit.clone().map(Label::Exit),
        entry.name.clone().map(Label::Name),
    ];
    let [pod_line, exit_line, name_line] = labels.map(|label| label.map_or(0, &mut number_of));
    let pair = |low: u16, high: u16| u32::from(low) | u32::from(high) << 16;
    let word = |low: u32, high: u32| u64::from(low) | u64::from(high) << 32;
    let words: [u64; WORDS] = [
        word(u32::from_le_bytes([kind, protocol, reason, 0]), id),
        word(pod.ip().to_bits(), destination.ip().to_bits()),
        word(translated.ip().to_bits(), pair(pod.port(), destination.port())),
        word(pair(translated.port(), pod_line), pair(exit_line, name_line)),
        start.unwrap_or_default() as u64,
        end.unwrap_or_default() as u64,
        sent.packets,
        sent.bytes,
        received.packets,
        received.bytes,
    ];
    words.map(u64::to_le_bytes)
}

pub fn write_gap(Gap { start, end, lost }: Gap) -> Encoded {
    let words: [u64; WORDS] = [GAP.into(), 0, 0, 0, start as u64, end as u64, lost, 0, 0, 0];
    words.map(u64::to_le_bytes)
}

/// `labels` has `None` for a line that cannot be read.
pub fn read(bytes: &[u8; ENTRY_BYTES], labels: &[Option<Label>]) -> Option<Item> {
    let words: [u64; WORDS] = std::array::from_fn(|index| u64::from_le_bytes(bytes.as_chunks().0[index]));
    let [kind, protocol, reason, ..] = words[0].to_le_bytes();
    let kind = match kind {
        BEGAN => Kind::Began,
        FOUND => Kind::Found,
        ENDED => Kind::Ended,
        REFUSED => Kind::Refused(Refusal::numbered(reason)?),
        GAP => return Some(Item::Gap(Gap { start: words[4] as i64, end: words[5] as i64, lost: words[6] })),
        _ => return None,
    };
    let socket =
        |address: u64, port: u64| SocketAddrV4::new(Ipv4Addr::from_bits(address as u32), port as u16);
    let time = |word: u64| (word != 0).then_some(word as i64);
    let flow = Flow {
        id: (words[0] >> 32) as u32,
        protocol,
        pod: socket(words[1], words[2] >> 32),
        destination: socket(words[1] >> 32, words[2] >> 48),
        translated: socket(words[2], words[3]),
        start: time(words[4]),
        end: time(words[5]),
        sent: Count { packets: words[6], bytes: words[7] },
        received: Count { packets: words[8], bytes: words[9] },
    };
    let mut entry = Entry { kind, flow, pod: None, exit: None, name: None };
    let line = |shift: u32| labels.get(usize::from((words[3] >> shift) as u16).checked_sub(1)?)?.as_ref();
    for label in [16, 32, 48].into_iter().filter_map(line) {
        match label {
            Label::Pod(pod) => entry.pod = Some(Arc::clone(pod)),
            Label::Exit(exit) => entry.exit = Some(Arc::clone(exit)),
            Label::Name(name) => entry.name = Some(Arc::clone(name)),
        }
    }
    Some(Item::Entry(entry))
}
