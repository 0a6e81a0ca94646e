//! Writing files that other processes read at any moment.

use std::fs::{self, Permissions};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::Context;

/// Readers see the old content or the new, never a part.
pub fn replace(path: &Path, content: &[u8], mode: u32) -> anyhow::Result<()> {
    let write = || {
        // In the same folder, because containerd does not notice a file moved in from another.
        let mut file = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(Path::new(".")))?;
        file.write_all(content)?;
        fs::set_permissions(file.path(), Permissions::from_mode(mode))?;
        file.as_file().sync_all()?;
        file.persist(path)?;
        Ok::<_, std::io::Error>(())
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}
