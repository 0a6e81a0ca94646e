//! Writing files that other processes read at any moment.

use std::fs::{self, File, OpenOptions, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::Path;

use anyhow::Context;

const UNFINISHED: &str = "static-egress-unfinished";

/// Readers see the old content or the new, never a part.
pub fn replace(path: &Path, content: &[u8], mode: u32) -> anyhow::Result<()> {
    write_and_rename(path, content, mode, File::sync_all)
}

/// For a file that means nothing after a restart of the node, and so need not wait for the disk.
pub fn replace_until_restart(path: &Path, content: &[u8], mode: u32) -> anyhow::Result<()> {
    write_and_rename(path, content, mode, |_| Ok(()))
}

fn write_and_rename(
    path: &Path,
    content: &[u8],
    mode: u32,
    flush: fn(&File) -> io::Result<()>,
) -> anyhow::Result<()> {
    // In the same folder, because containerd does not notice a file moved in from another.
    let unfinished = path.with_added_extension(UNFINISHED);
    let write = || {
        let mut file =
            OpenOptions::new().write(true).create(true).truncate(true).mode(0o600).open(&unfinished)?;
        file.write_all(content)?;
        file.set_permissions(Permissions::from_mode(mode))?;
        flush(&file)?;
        // A program that is open for writing cannot be run.
        drop(file);
        fs::rename(&unfinished, path)
    };
    let written = write().inspect_err(|_| drop(fs::remove_file(&unfinished)));
    written.with_context(|| format!("cannot write {}", path.display()))
}

pub fn remove(path: &Path) -> anyhow::Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        removed => removed.with_context(|| format!("cannot remove {}", path.display())),
    }
}

/// What a crash in the middle of [`replace`] left.
pub fn remove_unfinished(folder: &Path) -> anyhow::Result<()> {
    let entries = fs::read_dir(folder).with_context(|| format!("cannot list {}", folder.display()))?;
    let paths = entries.filter_map(|entry| Some(entry.ok()?.path()));
    paths
        .filter(|path| path.extension().is_some_and(|found| found == UNFINISHED))
        .try_for_each(|path| remove(&path))
}
