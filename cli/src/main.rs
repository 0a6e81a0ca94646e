//! `kubectl egress`.

use std::io::{ErrorKind, Write};
use std::process::ExitCode;

use anyhow::Context;
use clap::{Parser, Subcommand};
use egress_common::api::StaticGatewayConfiguration;
use kube::config::KubeConfigOptions;
use kube::{Api, Client, Config, ResourceExt};

/// Shows static-egress gateways.
#[derive(Parser)]
#[command(name = "kubectl-egress", bin_name = "kubectl egress", version)]
struct Options {
    /// The namespace to look in [default: the context's].
    #[arg(short, long, global = true)]
    namespace: Option<String>,

    /// Look in every namespace.
    #[arg(short = 'A', long, global = true)]
    all_namespaces: bool,

    /// The kubeconfig context to use.
    #[arg(long, global = true)]
    context: Option<String>,

    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Print the addresses to hand to a partner, one prefix or address on each line.
    Ips {
        /// Only this gateway.
        gateway: Option<String>,
    },
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    egress_common::process::install_crypto();
    match run(Options::parse()).await {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

async fn run(options: Options) -> anyhow::Result<()> {
    let config = match options.context {
        None => Config::infer().await?,
        context => Config::from_kubeconfig(&KubeConfigOptions { context, ..Default::default() }).await?,
    };
    let namespace = options.namespace.unwrap_or_else(|| config.default_namespace.clone());
    let client = Client::try_from(config)?;
    let api: Api<StaticGatewayConfiguration> = match options.all_namespaces {
        true => Api::all(client),
        false => Api::namespaced(client, &namespace),
    };
    let Command::Ips { gateway: name } = options.command;
    let mut gateways = api.list(&Default::default()).await.context("cannot list gateways")?.items;
    gateways.retain(|gateway| name.as_ref().is_none_or(|name| gateway.name_any() == *name));
    anyhow::ensure!(!gateways.is_empty(), "no gateway found");

    let mut lines = String::new();
    for gateway in &gateways {
        // All or nothing: a partner must never be handed a list with a gap.
        let addresses = gateway
            .status
            .as_ref()
            .map(|status| &status.egress_ip_prefix)
            .filter(|addresses| !addresses.is_empty());
        let addresses =
            addresses.with_context(|| format!("the gateway {} has no addresses yet", gateway.name_any()))?;
        lines.extend(addresses.split(',').map(|address| format!("{address}\n")));
    }
    match std::io::stdout().write_all(lines.as_bytes()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        written => Ok(written?),
    }
}
