use std::io::{self, ErrorKind};
use std::net::Ipv4Addr;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Context;
use clap::Parser;
use egress_common::process;
use egress_gateway_agent::probe::ProbeFiles;
use tokio::net::TcpSocket;

const BACKLOG: u32 = 1024;
const BIND_INTERVAL: Duration = Duration::from_millis(50);
const FAREWELL: Duration = Duration::from_secs(1);

/// Answers the load balancer's health probe on a static-egress gateway node.
#[derive(Parser)]
#[command(name = "egress-gateway-probe", version)]
struct Options {
    /// The port that the load balancer probes.
    #[arg(long, default_value_t = 8082)]
    gateway_lb_probe_port: u16,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    process::run(run(Options::parse().gateway_lb_probe_port)).await
}

async fn run(port: u16) -> anyhow::Result<()> {
    let socket = TcpSocket::new_v4()?;
    socket.set_reuseaddr(true)?;
    // In an upgrade the new process listens before the old one stops.
    socket.set_reuseport(true)?;
    let is_taken =
        |bound: &io::Result<()>| bound.as_ref().is_err_and(|error| error.kind() == ErrorKind::AddrInUse);
    let bind = || socket.bind((Ipv4Addr::UNSPECIFIED, port).into());
    let mut bound = bind();
    if is_taken(&bound) {
        tracing::warn!(port, "waiting for the port, which kube-egress-gateway's daemon may still hold");
    }
    while is_taken(&bound) {
        tokio::time::sleep(BIND_INTERVAL).await;
        bound = bind();
    }
    bound.with_context(|| format!("cannot listen on port {port}"))?;
    let server = axum::serve(socket.listen(BACKLOG)?, ProbeFiles::default().routes());
    let server = tokio::spawn(
        server.with_graceful_shutdown(async { drop(process::stop_requested().await) }).into_future(),
    );
    process::stop_requested().await?;
    // Long enough to finish an answer. An idle connection must not keep us.
    let _ = tokio::time::timeout(FAREWELL, server).await;
    Ok(())
}
