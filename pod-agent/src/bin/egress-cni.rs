use std::io::{Write, stdin, stdout};
use std::process::ExitCode;

fn main() -> ExitCode {
    let environment = std::env::vars_os()
        .filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)))
        .collect();
    let (output, code) = match egress_pod_agent::plugin::run(&environment, stdin()) {
        Ok(output) => (output, ExitCode::SUCCESS),
        Err(error) => (Some(error), ExitCode::FAILURE),
    };
    match output.map(|output| writeln!(stdout(), "{output}")) {
        Some(Err(_)) => ExitCode::FAILURE,
        _ => code,
    }
}
