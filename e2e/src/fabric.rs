//! The network between the lab's nodes. Every node sends everything here, and what happens to it
//! follows from the fake's ARM state and from nothing else.

mod outside;
mod probes;
mod routes;
mod ruleset;
mod topology;

use std::collections::BTreeSet;
use std::net::Ipv4Addr;
use std::process::Stdio;
use std::sync::{Arc, PoisonError};
use std::time::Duration;

use anyhow::{Context, ensure};
pub use outside::{ECHO_HOSTS, ECHO_NAMES, FIREWALL, PRIVATE_ECHO_HOST, Visit};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::io::AsyncWriteExt;
use tokio::process::Command;
use tokio::sync::Mutex;

use crate::aks::Network;
use crate::cloud::{Machine, SharedCloud, items, text};
use probes::Probes;
use topology::Topology;

const TICK: Duration = Duration::from_millis(100);

/// What has headed for an outside host, before translation.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Source {
    pub source: Ipv4Addr,
    pub destination: Ipv4Addr,
    pub packets: u64,
    pub dropped: bool,
}

pub struct Fabric {
    cloud: SharedCloud,
    address: Ipv4Addr,
    machines: Vec<Machine>,
    network: Network,
    state: Mutex<State>,
    visits: outside::Visits,
}

#[derive(Default)]
struct State {
    cut: BTreeSet<String>,
    probes: Probes,
    programmed: String,
}

impl Fabric {
    /// Takes over the network namespace that it runs in.
    pub async fn start(
        cloud: SharedCloud,
        address: Ipv4Addr,
        machines: Vec<Machine>,
        network: Network,
    ) -> anyhow::Result<Arc<Self>> {
        for (setting, value) in [
            ("ip_forward", "1"),
            ("conf/all/rp_filter", "0"),
            ("conf/eth0/rp_filter", "0"),
            ("conf/all/send_redirects", "0"),
            ("conf/eth0/send_redirects", "0"),
        ] {
            std::fs::write(format!("/proc/sys/net/ipv4/{setting}"), value).context(setting)?;
        }
        let hosts = ECHO_HOSTS.iter().chain([&PRIVATE_ECHO_HOST]);
        let mut commands: String = hosts.map(|host| format!("address add {host}/32 dev lo\n")).collect();
        // A packet's mark says which machine gets it.
        for (index, machine) in machines.iter().enumerate() {
            let mark = ruleset::mark(index);
            commands += &format!(
                "route add default via {} table {mark}\nrule add fwmark {mark} table {mark}\n",
                machine.address
            );
        }
        run("ip", &["-batch", "-"], &commands).await?;
        run("nft", &["-f", "-"], ruleset::SKELETON).await?;
        let visits = outside::Visits::default();
        outside::serve(address, cloud.clone(), visits.clone()).await?;
        let fabric = Arc::new(Self { cloud, address, machines, network, state: Mutex::default(), visits });
        fabric.program().await?;
        Ok(fabric)
    }

    pub async fn follow_cloud(&self) -> anyhow::Result<()> {
        loop {
            tokio::time::sleep(TICK).await;
            self.program().await?;
        }
    }

    /// Returns once it is in effect.
    pub async fn set_cut(&self, node: &str, cut: bool) -> anyhow::Result<()> {
        ensure!(self.machines.iter().any(|machine| machine.name == node), "the lab has no node {node}");
        let mut state = self.state.lock().await;
        state.cut.retain(|other| other != node);
        state.cut.extend(cut.then(|| node.to_owned()));
        drop(state);
        self.program().await
    }

    async fn program(&self) -> anyhow::Result<()> {
        let mut state = self.state.lock().await;
        let topology = Topology::of(&self.cloud.lock(), &self.machines, self.network);
        let healthy = state.probes.update(&topology);
        let rules = ruleset::render(&topology, &healthy, &state.cut, self.address);
        if rules != state.programmed {
            run("nft", &["-f", "-"], &rules).await?;
            state.programmed = rules;
        }
        Ok(())
    }

    pub fn visits(&self) -> Vec<Visit> {
        self.visits.lock().unwrap_or_else(PoisonError::into_inner).iter().cloned().collect()
    }

    pub async fn sources(&self) -> anyhow::Result<Vec<Source>> {
        let mut sources = Vec::new();
        for (set, dropped) in [("passed", false), ("dropped", true)] {
            let listing: Value =
                serde_json::from_str(&run("nft", &["-j", "list", "set", "ip", "azure", set], "").await?)?;
            for element in items(&listing["nftables"]).iter().flat_map(|object| items(&object["set"]["elem"]))
            {
                let pair = &element["elem"]["val"]["concat"];
                let packets =
                    element["elem"]["counter"]["packets"].as_u64().context("a source has no counter")?;
                sources.push(Source {
                    source: text(&pair[0]).parse()?,
                    destination: text(&pair[1]).parse()?,
                    packets,
                    dropped,
                });
            }
        }
        Ok(sources)
    }
}

async fn run(program: &str, arguments: &[&str], input: &str) -> anyhow::Result<String> {
    let mut child =
        Command::new(program).args(arguments).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
    child.stdin.take().context("no standard input")?.write_all(input.as_bytes()).await?;
    let output = child.wait_with_output().await?;
    ensure!(output.status.success(), "{program} refused:\n{input}");
    Ok(String::from_utf8(output.stdout)?)
}
