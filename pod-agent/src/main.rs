use std::process::ExitCode;

use clap::Parser;
use egress_common::process;
use egress_common::tasks::TASKS;
use egress_pod_agent::agent::{self, Options};

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let options = Options::parse();
    // Stopping leaves the plugin and every tunnel in place.
    process::run(async {
        TASKS.spawn("heap trimming", egress_datapath::heap::keep_trimmed());
        tokio::select! {
            result = agent::run(options) => result,
            result = process::stop_requested() => result,
        }
    })
    .await
}
