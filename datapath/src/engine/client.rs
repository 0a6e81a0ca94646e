//! The agents' side of the engine's sockets.

use std::fs;
use std::path::Path;

use anyhow::{Context, ensure};
use tokio::io::AsyncWriteExt;
use tokio::net::UnixStream;

use super::{device_socket, read_line};

/// Lets a device that other software made be configured under a name of ours.
pub fn alias(existing: &str, name: &str) -> anyhow::Result<()> {
    let _ = fs::remove_file(device_socket(name));
    std::os::unix::fs::symlink(device_socket(existing), device_socket(name))
        .with_context(|| format!("cannot name the WireGuard device {existing}"))
}

pub async fn create(socket: &Path, name: &str) -> anyhow::Result<()> {
    ask(socket, &format!("create {name}")).await
}

pub async fn remove(socket: &Path, name: &str) -> anyhow::Result<()> {
    ask(socket, &format!("remove {name}")).await
}

async fn ask(socket: &Path, request: &str) -> anyhow::Result<()> {
    let mut stream = UnixStream::connect(socket).await.with_context(|| {
        format!("the userspace WireGuard engine is not listening at {}", socket.display())
    })?;
    stream.write_all(format!("{request}\n").as_bytes()).await?;
    let reply = read_line(&mut stream).await?;
    ensure!(reply == "ok", "the userspace WireGuard engine refused `{request}`: {reply}");
    Ok(())
}
