use std::process::ExitCode;

use clap::Parser;
use egress_common::process;
use egress_pod_agent::uninstall::{self, Options};

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    process::run(uninstall::run(Options::parse())).await
}
