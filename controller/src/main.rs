use std::process::ExitCode;

use clap::Parser;

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    egress_common::process::run(egress_controller::run(egress_controller::Options::parse())).await
}
