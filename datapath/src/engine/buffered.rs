//! gotatun writes an answer a few bytes at a time, which takes seconds for thousands of peers.

use std::io::{self, BufWriter, Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::{Mutex, MutexGuard, PoisonError};

/// Sends what was written when the next request is awaited, at the latest.
pub struct Buffered(Mutex<BufWriter<UnixStream>>);

impl Buffered {
    pub fn new(stream: UnixStream) -> Self {
        Self(Mutex::new(BufWriter::new(stream)))
    }

    fn writer(&self) -> MutexGuard<'_, BufWriter<UnixStream>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Read for &Buffered {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let mut writer = self.writer();
        writer.flush()?;
        writer.get_mut().read(buffer)
    }
}

impl Write for &Buffered {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.writer().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.writer().flush()
    }
}
