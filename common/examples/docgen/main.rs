//! Writes the references for the API and the chart's values, and the troubleshooting page. `make docs` runs it.

mod api;
mod markdown;
mod troubleshooting;
mod values;

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, bail};

fn main() -> anyhow::Result<()> {
    let arguments: Vec<_> = std::env::args_os().skip(1).map(PathBuf::from).collect();
    let [chart, folder] = &arguments[..] else { bail!("usage: docgen CHART FOLDER") };
    let read = |name| fs::read_to_string(chart.join(name)).with_context(|| format!("cannot read {name}"));
    let schema =
        serde_json::from_str(&read("values.schema.json")?).context("values.schema.json is not JSON")?;
    let pages = [
        ("api.md", api::page()?),
        ("troubleshooting.md", troubleshooting::page()),
        ("values.md", values::page(&read("values.yaml")?, &schema)?),
    ];
    for (name, page) in pages {
        fs::write(folder.join(name), page).with_context(|| format!("cannot write {name}"))?;
    }
    Ok(())
}
