//! WireGuard in userspace, for kernels without the module.
//!
//! One process runs all of a node's devices, so that they outlive the agents. A line on the control
//! socket, `create NAME` or `remove NAME`, makes or ends a device, and is answered by `ok` or a
//! reason. Each device is then configured through the standard socket, like any other.

mod client;
mod configuration;
mod log;
mod tun;
mod udp;

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use gotatun::device::DeviceBuilder;
use gotatun::device::uapi::UapiServer;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::oneshot;
use tokio::task::JoinHandle;
use tokio::time::timeout;

pub(crate) use client::{alias, create, remove};
pub use log::LogFilter;
use tun::Tun;

pub const DEFAULT_SOCKET: &str = "/var/run/wireguard/static-egress.control";
const DEADLINE: Duration = Duration::from_secs(10);
const MAX_LINE_BYTES: u64 = 1024;
const SWEEP_INTERVAL: Duration = Duration::from_secs(2);

/// Fixed by wireguard-control, and by `wg`.
pub(crate) fn device_socket(name: &str) -> PathBuf {
    PathBuf::from(format!("/var/run/wireguard/{name}.sock"))
}

async fn read_line(stream: &mut UnixStream) -> anyhow::Result<String> {
    let mut line = String::new();
    timeout(DEADLINE, BufReader::new(stream.take(MAX_LINE_BYTES)).read_line(&mut line)).await??;
    Ok(line.trim_end().to_owned())
}

#[derive(Debug, PartialEq)]
enum Request<'a> {
    Create(&'a str),
    Remove(&'a str),
}

/// The name becomes part of a path.
fn parse_request(line: &str) -> anyhow::Result<Request<'_>> {
    let (verb, name) = line.split_once(' ').context("expected a verb and a name")?;
    let plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
    ensure!((1..=15).contains(&name.len()) && name.bytes().all(plain), "{name:?} is not a link name");
    match verb {
        "create" => Ok(Request::Create(name)),
        "remove" => Ok(Request::Remove(name)),
        _ => bail!("unknown verb {verb:?}"),
    }
}

/// Makes its devices in the namespace of the threads that run it.
pub struct Engine {
    listener: UnixListener,
    devices: BTreeMap<String, Running>,
}

struct Running {
    tun: Tun,
    writing: JoinHandle<()>,
    serving: JoinHandle<()>,
    /// Dropping it stops the device.
    held: oneshot::Sender<()>,
}

impl Engine {
    pub fn bind(socket: &Path) -> anyhow::Result<Self> {
        Ok(Self { listener: listen(socket)?, devices: BTreeMap::new() })
    }

    pub async fn run(mut self) -> anyhow::Result<()> {
        let mut sweep = tokio::time::interval(SWEEP_INTERVAL);
        loop {
            tokio::select! {
                accepted = self.listener.accept() => {
                    let (mut stream, _) = accepted?;
                    let reply = match self.handle(&mut stream).await {
                        Ok(()) => "ok\n".to_owned(),
                        Err(error) => format!("{error:#}\n"),
                    };
                    // The agent may have given up waiting.
                    let _ = stream.write_all(reply.as_bytes()).await;
                }
                _ = sweep.tick() => self.remove_deleted().await,
            }
        }
    }

    async fn handle(&mut self, stream: &mut UnixStream) -> anyhow::Result<()> {
        let line = read_line(stream).await?;
        match parse_request(&line)? {
            Request::Create(name) => self.create(name).await,
            Request::Remove(name) => {
                self.remove(name).await;
                Ok(())
            }
        }
    }

    async fn create(&mut self, name: &str) -> anyhow::Result<()> {
        self.remove(name).await;
        let (tun, writing) = Tun::create(name)?;
        let (client, server) = UapiServer::new();
        let builder = DeviceBuilder::new().with_udp(udp::Factory::default()).with_ip(tun.clone());
        let device = builder.with_uapi(server).build().await?;
        let listener = listen(&device_socket(name))?;
        let (held, released) = oneshot::channel();
        let serving = tokio::spawn(async move {
            tokio::select! {
                () = configuration::serve(listener, client, &device) => {}
                _ = released => {}
            }
            device.stop().await;
        });
        tracing::debug!(name, "created a device");
        self.devices.insert(name.to_owned(), Running { tun, writing, serving, held });
        Ok(())
    }

    async fn remove(&mut self, name: &str) {
        if let Some(running) = self.devices.remove(name) {
            drop(running.held);
            let _ = running.serving.await;
            running.writing.abort();
            // Its name must be free when this returns.
            let _ = running.writing.await;
            tracing::debug!(name, "removed a device");
        }
        // Also one that an earlier engine left.
        let _ = fs::remove_file(device_socket(name));
    }

    /// A link goes with its namespace, and nobody tells us.
    async fn remove_deleted(&mut self) {
        let deleted = self.devices.iter().filter(|(_, running)| running.tun.is_deleted());
        for name in deleted.map(|(name, _)| name.clone()).collect::<Vec<_>>() {
            self.remove(&name).await;
        }
    }
}

/// Whoever can connect can read private keys, so only root may.
fn listen(path: &Path) -> anyhow::Result<UnixListener> {
    let bind = || {
        if let Some(folder) = path.parent() {
            fs::DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
        }
        let _ = fs::remove_file(path);
        let listener = UnixListener::bind(path)?;
        fs::set_permissions(path, fs::Permissions::from_mode(0o600))?;
        Ok::<_, std::io::Error>(listener)
    };
    bind().with_context(|| format!("cannot listen at {}", path.display()))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::testing::config())]

        #[test]
        fn every_link_name_is_accepted(name in "[A-Za-z0-9._-]{1,15}") {
            let (create, remove) = (format!("create {name}"), format!("remove {name}"));
            prop_assert_eq!(parse_request(&create).unwrap(), Request::Create(&name));
            prop_assert_eq!(parse_request(&remove).unwrap(), Request::Remove(&name));
        }

        #[test]
        fn no_request_names_a_socket_outside_the_folder(line in "(create |remove |.{0,7})([a-z./ ]{0,20}|(?s).*)") {
            if let Ok(Request::Create(name) | Request::Remove(name)) = parse_request(&line) {
                let is_exact = line == format!("create {name}") || line == format!("remove {name}");
                prop_assert!(is_exact);
                prop_assert!(name.len() <= 15 && !name.contains(' '));
                let socket = device_socket(name);
                prop_assert_eq!(socket.parent(), Path::new(DEFAULT_SOCKET).parent());
            }
        }
    }
}
