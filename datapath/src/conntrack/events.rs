//! The setting by which a namespace's new connections have events without a rule that asks for them.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::{Mutex, PoisonError};

/// So that no thread turns the setting off while another needs it.
static CHANGING: Mutex<()> = Mutex::new(());

/// Of the namespace in which it was opened.
pub struct DefaultEvents(File);

impl DefaultEvents {
    pub fn open() -> io::Result<Self> {
        File::options().read(true).write(true).open("/proc/sys/net/netfilter/nf_conntrack_events").map(Self)
    }

    pub fn set(&self, are_on: bool) -> io::Result<()> {
        let _alone = CHANGING.lock().unwrap_or_else(PoisonError::into_inner);
        self.write(are_on)
    }

    /// The kernel's default, which has events only while somebody listens, counts as on.
    pub fn are_on(&self) -> io::Result<bool> {
        let mut digit = [0];
        self.0.read_exact_at(&mut digit, 0).map(|()| digit != *b"0")
    }

    /// For an entry that no packet makes, and that so meets no rule.
    pub(super) fn while_on(&self, work: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
        let _alone = CHANGING.lock().unwrap_or_else(PoisonError::into_inner);
        if self.are_on()? {
            return work();
        }
        self.write(true)?;
        work().and(self.write(false))
    }

    fn write(&self, are_on: bool) -> io::Result<()> {
        self.0.write_all_at(if are_on { b"1" } else { b"0" }, 0)
    }
}
