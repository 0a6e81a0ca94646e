//! The Azure fake as the lab runs it, and the commands that `e2e/lab` sends it.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;

use anyhow::{Context, bail, ensure};
use axum::extract::State;
use axum::routing::post;
use axum::{Json, Router};
use clap::{Parser, Subcommand};
use egress_e2e::aks::{Aks, Layout};
use egress_e2e::cloud::{Machine, SharedCloud};
use egress_e2e::fabric::Fabric;
use egress_e2e::server;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

/// Inside the fake's container, where only `docker exec` can reach it.
const CONTROL: SocketAddr = SocketAddr::new(std::net::IpAddr::V4(Ipv4Addr::LOCALHOST), 8080);

#[derive(Parser)]
enum Options {
    /// Print what a lab with this layout will be like.
    Describe(Layout),
    /// Be Azure, AKS and the network for these machines, whose cluster KUBECONFIG names.
    Serve {
        #[command(flatten)]
        layout: Layout,
        #[arg(long)]
        address: Ipv4Addr,
        /// A JSON list.
        #[arg(long)]
        machines: String,
    },
    #[command(flatten)]
    Control(Control),
}

#[derive(Subcommand, Serialize, Deserialize)]
enum Control {
    /// Print the certificate to trust.
    Ca,
    /// Make an ARM call as an outside actor. The paths /fake/switches, /fake/faults, /fake/aks and
    /// /fake/directory read and set the fake's own behaviour, and /fake/resources lists everything.
    Arm {
        method: String,
        path: String,
        #[arg(skip)]
        body: Value,
    },
    /// Print the controller's calls.
    ArmLog,
    /// Print the sources seen heading for outside hosts.
    Sources,
    /// Print the gateways by which each pod has reached an outside host's web port.
    Visits,
    /// Drop all of a node's traffic.
    Cut { node: String },
    /// Stop doing so.
    Restore { node: String },
}

/// What to print, and whether the command failed.
#[derive(Serialize, Deserialize)]
struct Answer {
    output: String,
    error: Option<String>,
}

struct Lab {
    cloud: SharedCloud,
    fabric: Arc<Fabric>,
    aks: Aks,
    ca: String,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    egress_common::process::install_crypto();
    match Options::parse() {
        Options::Describe(layout) => Ok(writeln!(std::io::stdout(), "{}", layout.describe()?)?),
        Options::Serve { layout, address, machines } => {
            serve(&layout, address, serde_json::from_str(&machines)?).await
        }
        Options::Control(command) => send(command).await,
    }
}

async fn serve(layout: &Layout, address: Ipv4Addr, machines: Vec<Machine>) -> anyhow::Result<()> {
    let cloud = SharedCloud::default();
    layout.create(&mut cloud.lock(), &machines)?;
    let fabric = Fabric::start(cloud.clone(), address, machines, layout.network).await?;
    let aks = Aks::start(cloud.clone(), kube::Client::try_default().await?, address).await?;
    let ca = server::serve((address, 443).into(), aks.routes()).await?.ca;
    let lab = Arc::new(Lab { cloud, fabric: Arc::clone(&fabric), aks, ca });
    let answer = async |State(lab): State<Arc<Lab>>, Json(command)| {
        Json(
            lab.obey(command)
                .await
                .unwrap_or_else(|error| Answer { output: String::new(), error: Some(format!("{error:#}")) }),
        )
    };
    let control = Router::new().route("/", post(answer)).with_state(lab);
    tokio::spawn(axum::serve(tokio::net::TcpListener::bind(CONTROL).await?, control).into_future());
    fabric.follow_cloud().await
}

impl Lab {
    async fn obey(&self, command: Control) -> anyhow::Result<Answer> {
        fn lines(all: &[impl Serialize]) -> String {
            all.iter().map(|line| format!("{}\n", json!(line))).collect()
        }
        let output = match command {
            Control::Ca => self.ca.clone(),
            Control::ArmLog => lines(&self.cloud.lock().log),
            Control::Sources => lines(&self.fabric.sources().await?),
            Control::Visits => lines(&self.fabric.visits()),
            Control::Cut { node } => self.fabric.set_cut(&node, true).await.map(|()| String::new())?,
            Control::Restore { node } => self.fabric.set_cut(&node, false).await.map(|()| String::new())?,
            Control::Arm { path, body, .. } if path.starts_with("/fake/") => {
                lines(&[configure(self, &path, body)?])
            }
            Control::Arm { method, path, body } => {
                let reply = self.cloud.lock().outsider(method.to_uppercase().parse()?, &path, body);
                let output = if reply.body.is_null() { String::new() } else { lines(&[reply.body]) };
                return Ok(Answer {
                    output,
                    error: (reply.status >= 400).then(|| format!("Azure answered {}", reply.status)),
                });
            }
        };
        Ok(Answer { output, error: None })
    }
}

/// Replaces the setting unless `body` is null, and returns it.
fn configure(lab: &Lab, path: &str, body: Value) -> anyhow::Result<Value> {
    fn exchange<T: Serialize + serde::de::DeserializeOwned>(
        setting: &mut T,
        body: Value,
    ) -> anyhow::Result<Value> {
        if !body.is_null() {
            *setting = serde_json::from_value(body)?;
        }
        Ok(json!(setting))
    }
    let mut cloud = lab.cloud.lock();
    match path {
        "/fake/aks" => exchange(&mut *lab.aks.settings(), body),
        "/fake/switches" => exchange(&mut cloud.switches, body),
        "/fake/faults" => exchange(&mut cloud.faults, body),
        "/fake/directory" => exchange(&mut cloud.directory, body),
        "/fake/resources" => Ok(cloud.snapshot().into_values().collect()),
        _ => bail!("the fake has no setting {path}"),
    }
}

async fn send(mut command: Control) -> anyhow::Result<()> {
    if let Control::Arm { method, body, .. } = &mut command
        && ["PUT", "PATCH", "POST"].contains(&method.to_uppercase().as_str())
    {
        let mut input = String::new();
        std::io::stdin().read_to_string(&mut input)?;
        if !input.trim().is_empty() {
            *body = serde_json::from_str(&input).context("the body on standard input is not JSON")?;
        }
    }
    let client = reqwest::Client::builder().no_proxy().tls_certs_only([]).build()?;
    let request = client
        .post(format!("http://{CONTROL}/"))
        .header("content-type", "application/json")
        .body(json!(command).to_string());
    let answer: Answer = serde_json::from_slice(&request.send().await?.bytes().await?)?;
    // The reader may have seen enough, as with `| head`.
    let _ = std::io::stdout().write_all(answer.output.as_bytes());
    ensure!(answer.error.is_none(), "{}", answer.error.unwrap_or_default());
    Ok(())
}
