//! The load balancer's health probes: real requests, with Azure's timing. They come from the
//! fabric's own address, so that no packet in the lab is ever addressed to Azure's.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::task::JoinHandle;
use tokio::time::{interval, timeout};

use super::topology::{Probe, Topology};

/// A probe of the machine with this index.
pub type Target = (usize, Probe);

#[derive(Default)]
pub struct Probes(BTreeMap<Target, Running>);

struct Running {
    healthy: Arc<AtomicBool>,
    task: JoinHandle<()>,
}

impl Drop for Running {
    fn drop(&mut self) {
        self.task.abort();
    }
}

impl Probes {
    /// Runs exactly the probes that the topology has, and returns those that pass.
    pub fn update(&mut self, topology: &Topology) -> BTreeSet<Target> {
        let rules = topology.rules.iter().filter_map(|rule| Some((rule, rule.probe.as_ref()?)));
        let wanted: BTreeSet<_> = rules
            .flat_map(|(rule, probe)| rule.backends.iter().map(|index| (*index, probe.clone())))
            .collect();
        self.0.retain(|target, _| wanted.contains(target));
        for target in wanted {
            let Some(host) = topology.hosts.get(&target.0) else { continue };
            self.0.entry(target).or_insert_with_key(|(_, probe)| {
                let healthy = Arc::<AtomicBool>::default();
                Running {
                    task: tokio::spawn(watch(host.machine.address, probe.clone(), Arc::clone(&healthy))),
                    healthy,
                }
            });
        }
        self.0
            .iter()
            .filter(|(_, running)| running.healthy.load(Ordering::Relaxed))
            .map(|(target, _)| target.clone())
            .collect()
    }
}

/// A refusal counts at once. Silence, and success, must reach the threshold.
async fn watch(address: Ipv4Addr, probe: Probe, healthy: Arc<AtomicBool>) {
    let (mut successes, mut silences) = (0, 0);
    let mut ticks = interval(probe.interval);
    loop {
        ticks.tick().await;
        (successes, silences) = match timeout(probe.interval, ask(address, &probe)).await {
            Ok(Ok(true)) => (successes + 1, 0),
            Ok(_) => (0, probe.threshold),
            Err(_) => (0, silences + 1),
        };
        if successes.max(silences) >= probe.threshold {
            healthy.store(successes > 0, Ordering::Relaxed);
        }
    }
}

async fn ask(address: Ipv4Addr, probe: &Probe) -> std::io::Result<bool> {
    let mut stream = TcpStream::connect(format!("{address}:{}", probe.port)).await?;
    let Some(path) = &probe.path else { return Ok(true) };
    stream
        .write_all(format!("GET {path} HTTP/1.1\r\nHost: {address}\r\nConnection: close\r\n\r\n").as_bytes())
        .await?;
    let mut start = [0; b"HTTP/1.1 200".len()];
    stream.read_exact(&mut start).await?;
    Ok(start.ends_with(b" 200"))
}
