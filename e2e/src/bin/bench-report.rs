//! Judges the benchmarks' output, and records it in the docs.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, ensure};
use clap::Parser;
use egress_e2e::figures::{self, Figure};

const START: &str = "<!-- make bench writes this table. -->\n";

/// Reads samples from standard input, and fails if they miss a target. With none it only redraws.
#[derive(Parser)]
struct Options {
    /// The folder with performance.md, beside which performance.json and performance.svg go.
    docs: PathBuf,

    /// Also fail if a figure has no samples.
    #[arg(long)]
    whole: bool,
}

fn main() -> anyhow::Result<()> {
    let Options { docs, whole } = Options::parse();
    let [page, json, chart] = ["md", "json", "svg"].map(|kind| docs.join("performance").with_extension(kind));
    let read =
        |path: &PathBuf| fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()));
    let measured = figures::read(&std::io::read_to_string(std::io::stdin())?);
    if !measured.is_empty() {
        print!("{}", figures::table(&measured));
    }
    let all = figures::merge(&measured, &serde_json::from_str::<Vec<Figure>>(&read(&json)?)?);
    let text = read(&page)?;
    let (before, rest) = text.split_once(START).context("performance.md has no place for the table")?;
    let after = String::from_iter(rest.split_inclusive('\n').skip_while(|line| line.starts_with('|')));
    fs::write(page, format!("{before}{START}{}{after}", figures::table(&all)))?;
    fs::write(json, serde_json::to_string_pretty(&all)? + "\n")?;
    fs::write(chart, figures::draw(&all))?;

    let missed =
        Vec::from_iter(measured.iter().filter(|figure| figure.is_missed()).map(|figure| &figure.title));
    ensure!(missed.is_empty(), "targets were missed: {missed:?}");
    let missing = figures::missing(&measured);
    ensure!(!whole || missing.is_empty(), "these were not measured: {missing:?}");
    Ok(())
}
