//! The Unix socket that the plugin calls.

use std::fs::{self, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use serde_json::json;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};
use tokio::time::{sleep, timeout};

use super::pods::Pods;
use crate::protocol::{MAX_MESSAGE_BYTES, Reply, Request};

const READ_DEADLINE: Duration = Duration::from_secs(5);
const CHECK_INTERVAL: Duration = Duration::from_secs(2);
const RETRY_INTERVAL: Duration = Duration::from_secs(10);

/// Listens from now on. The future makes the socket anew if it is removed, and ends if its folder has gone:
/// that is a mount, which only a new container gets back.
pub fn start(path: &Path, pods: Arc<Pods>) -> impl Future<Output = anyhow::Error> {
    let mut listener = listen(path);
    async move {
        loop {
            match &listener {
                Ok(listener) => accept_until_removed(listener, path, &pods).await,
                Err(error) if error.kind() == ErrorKind::NotFound => {
                    return anyhow!("cannot listen at {}: its folder has been removed", path.display());
                }
                Err(error) => {
                    tracing::error!(%error, "no pod with a gateway can start: cannot listen at {}", path.display());
                    sleep(RETRY_INTERVAL).await;
                }
            }
            listener = listen(path);
        }
    }
}

fn listen(path: &Path) -> io::Result<UnixListener> {
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    let _ = fs::remove_file(path);
    let listener = UnixListener::bind(path)?;
    fs::set_permissions(path, Permissions::from_mode(0o600)).map(|()| listener)
}

async fn accept_until_removed(listener: &UnixListener, path: &Path, pods: &Arc<Pods>) {
    while path.exists() {
        match timeout(CHECK_INTERVAL, listener.accept()).await {
            Ok(Ok((stream, _))) => drop(tokio::spawn(serve(stream, Arc::clone(pods)))),
            Ok(Err(error)) => {
                tracing::warn!(%error, "cannot accept a call from the plugin");
                sleep(Duration::from_millis(100)).await;
            }
            Err(_) => {}
        }
    }
}

async fn serve(mut stream: UnixStream, pods: Arc<Pods>) {
    let reply = handle(&mut stream, &pods).await.unwrap_or_else(|error| {
        let message = format!("{error:#}");
        tracing::warn!("{message}");
        Reply::Failed { message }
    });
    // If the plugin has gone, the runtime follows up with a DEL.
    let _ = stream.write_all(format!("{}\n", json!(reply)).as_bytes()).await;
}

async fn handle(stream: &mut UnixStream, pods: &Arc<Pods>) -> anyhow::Result<Reply> {
    ensure!(stream.peer_cred()?.uid() == 0, "only root may call the pod agent");
    let mut line = Vec::new();
    let mut reader = BufReader::new(stream.take(MAX_MESSAGE_BYTES));
    timeout(READ_DEADLINE, reader.read_until(b'\n', &mut line)).await.context("no request came")??;
    match &Request::parse(&line)? {
        Request::Add(sandbox) => super::metrics::time_setup(pods.add(sandbox))
            .await
            .with_context(|| format!("no static egress for {}", sandbox.pod)),
        Request::Check(sandbox) => pods.check(sandbox).await,
        Request::Ask(sandbox) => {
            Ok(if pods.wants(sandbox).await { Reply::Steered } else { Reply::NotSteered })
        }
        Request::Delete { sandbox_id } => pods.delete(sandbox_id).await.map(|()| Reply::NotSteered),
        Request::Collect { network, keep } => pods.collect(network, keep).await.map(|()| Reply::NotSteered),
    }
}
