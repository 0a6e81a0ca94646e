//! A node's history of connections: a folder of segments, of which the oldest goes when they take too much room.
//!
//! A segment is two files, named after the time at which it was begun. `.flows` has entries of one size, in the order in
//! which they were made. `.labels` has a line of JSON for each pod, exit and name that they refer to. A process never
//! adds to another's segment, so whatever a crash has cut short is at a file's end. Everything here blocks.

mod encoding;

use std::collections::VecDeque;
use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, FileExt};
use std::path::{Path, PathBuf};

use egress_datapath::gateway::now;
pub use encoding::Item;
use encoding::{ENTRY_BYTES, Label};
use hashbrown::HashMap;
use serde::{Deserialize, Serialize};

use super::entry::Entry;

/// A later format gets a folder of its own.
const FORMAT: &str = "1";
const SEGMENTS: u64 = 16;
/// An entry numbers them in 16 bits, and a batch must still fit.
const MOST_LABELS: usize = 32_768;
/// What two files take at least.
const SMALLEST_SEGMENT: u64 = 8192;
const ENTRIES_PER_READ: usize = 4096;

/// How far the history was whole, from which the next agent works out what it has missed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Checkpoint {
    pub time: i64,
    /// The kernel's count of new connections, and how many of them were in its table.
    pub begun: u64,
    pub tracked: u64,
    /// Its count of refusals.
    pub refused: u64,
}

/// A time in which entries were lost, in microseconds since 1970.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Gap {
    pub start: i64,
    pub end: i64,
    pub lost: u64,
}

impl Gap {
    pub fn joined(self, other: Self) -> Self {
        Self {
            start: self.start.min(other.start),
            end: self.end.max(other.end),
            lost: self.lost.saturating_add(other.lost),
        }
    }
}

/// The files of one node. Only one process may write them.
pub struct History {
    folder: PathBuf,
    most_bytes: u64,
    /// Each segment's start and size, oldest first. It is read when a segment is begun.
    segments: VecDeque<(i64, u64)>,
    open: Option<Segment>,
}

struct Segment {
    flows: File,
    labels: File,
    /// Each label's line, from 1.
    numbers: HashMap<Label, u16>,
    bytes: u64,
}

impl History {
    pub fn new(folder: &Path, most_bytes: u64) -> Self {
        Self { folder: folder.join(FORMAT), most_bytes, segments: VecDeque::new(), open: None }
    }

    /// When the oldest segment was begun, once something has been appended.
    pub fn start(&self) -> Option<i64> {
        self.segments.front().map(|(start, _)| *start)
    }

    /// At most a few thousand entries at once.
    pub fn append(&mut self, entries: &[Entry], gap: Option<Gap>) -> io::Result<()> {
        let has_room =
            |open: &Segment| open.bytes < self.most_bytes / SEGMENTS && open.numbers.len() < MOST_LABELS;
        // After an error the segment may end in a part of an entry, so it is not put back.
        let mut segment = match self.open.take().filter(has_room) {
            Some(segment) => segment,
            None => self.begin_segment()?,
        };
        let mut labels = Vec::new();
        let mut number_of = |label: Label| {
            let next = segment.numbers.len() as u16 + 1;
            *segment.numbers.entry(label).or_insert_with_key(|label| {
                labels.extend(serde_json::to_vec(label).unwrap_or_default().into_iter().chain(*b"\n"));
                next
            })
        };
        let of_entries = entries.iter().map(|entry| encoding::write_entry(entry, &mut number_of));
        let flows = Vec::from_iter(of_entries.chain(gap.map(encoding::write_gap)));
        let flows = flows.as_flattened().as_flattened();
        segment.labels.write_all(&labels)?;
        segment.flows.write_all(flows)?;
        segment.bytes += (labels.len() + flows.len()) as u64;
        self.open = Some(segment);
        Ok(())
    }

    /// Makes room for it first.
    fn begin_segment(&mut self) -> io::Result<Segment> {
        DirBuilder::new().recursive(true).mode(0o700).create(&self.folder)?;
        let size = |start: i64| {
            self.files(start).iter().filter_map(|path| Some(fs::metadata(path).ok()?.len())).sum::<u64>()
        };
        self.segments = self.list()?.into_iter().map(|start| (start, size(start))).collect();
        // The clock may have been set back.
        let start = self.segments.back().map_or(0, |(last, _)| last.saturating_add(1)).max(now());
        // A full disk leaves empty ones, which must not push the others out.
        if let Some((empty, _)) = self.segments.pop_back_if(|(_, size)| *size == 0) {
            return self.create(empty);
        }
        let mut total: u64 = self.segments.iter().map(|(_, size)| SMALLEST_SEGMENT.max(*size)).sum();
        while total > self.most_bytes - self.most_bytes / SEGMENTS
            && let Some((oldest, size)) = self.segments.pop_front()
        {
            self.files(oldest).iter().try_for_each(|path| if_present(fs::remove_file(path)).map(drop))?;
            total -= SMALLEST_SEGMENT.max(size);
        }
        self.create(start)
    }

    fn create(&mut self, start: i64) -> io::Result<Segment> {
        let [flows, labels] = self.files(start);
        let (labels, flows) = (File::create(labels)?, File::create(flows)?);
        self.segments.push_back((start, 0));
        Ok(Segment { flows, labels, numbers: HashMap::new(), bytes: 0 })
    }

    /// Gives all that it has, newest first, and returns how far back that reaches.
    pub fn read(&self, mut take: impl FnMut(Item)) -> io::Result<Option<i64>> {
        let (mut reached, mut buffer) = (None, vec![0; ENTRIES_PER_READ * ENTRY_BYTES]);
        for start in if_present(self.list())?.unwrap_or_default().into_iter().rev() {
            let [flows, labels] = self.files(start);
            let Some(flows) = if_present(File::open(flows))? else { break };
            // Before the labels, which are written first.
            let mut left = flows.metadata()?.len() as usize / ENTRY_BYTES;
            let Some(labels) = if_present(fs::read(labels))? else { break };
            let labels = Vec::from_iter(
                labels.split(|byte| *byte == b'\n').map(|line| serde_json::from_slice(line).ok()),
            );
            while left > 0 {
                let some = &mut buffer[..left.min(ENTRIES_PER_READ) * ENTRY_BYTES];
                left -= some.len() / ENTRY_BYTES;
                flows.read_exact_at(some, (left * ENTRY_BYTES) as u64)?;
                some.as_chunks()
                    .0
                    .iter()
                    .rev()
                    .filter_map(|bytes| encoding::read(bytes, &labels))
                    .for_each(&mut take);
            }
            reached = Some(start);
        }
        Ok(reached)
    }

    pub fn checkpoint(&self) -> Option<Checkpoint> {
        serde_json::from_slice(&fs::read(self.folder.join("checkpoint.json")).ok()?).ok()
    }

    pub fn set_checkpoint(&self, checkpoint: Checkpoint) -> io::Result<()> {
        let unfinished = self.folder.join("checkpoint.new");
        fs::write(&unfinished, serde_json::to_vec(&checkpoint)?)?;
        fs::rename(unfinished, self.folder.join("checkpoint.json"))
    }

    /// The segments' starts, in order.
    fn list(&self) -> io::Result<Vec<i64>> {
        let start = |entry: io::Result<fs::DirEntry>| {
            entry.ok()?.file_name().to_str()?.strip_suffix(".labels")?.parse().ok()
        };
        let mut starts = Vec::from_iter(fs::read_dir(&self.folder)?.filter_map(start));
        starts.sort_unstable();
        Ok(starts)
    }

    fn files(&self, start: i64) -> [PathBuf; 2] {
        ["flows", "labels"].map(|kind| self.folder.join(format!("{start}.{kind}")))
    }
}

fn if_present<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    result.map(Some).or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(None) } else { Err(error) })
}

#[cfg(test)]
pub mod tests;
