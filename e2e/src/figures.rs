//! From the benchmarks' samples to figures, each beside its baseline and its target.

mod chart;
mod rows;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

pub use chart::draw;

/// Benchmarks report in their output, because some run in a VM that can write no file.
pub fn sample(name: &str, value: f64) {
    println!("sample {name} {value}");
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
enum Target {
    /// Times the baseline.
    AtMost(f64),
    AtLeast(f64),
    Under(f64),
    /// More than the baseline.
    AddsUnder(f64),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Figure {
    pub title: String,
    /// `None` under emulation, where only the ratio means anything.
    unit: Option<String>,
    value: f64,
    samples: usize,
    baseline: Option<Baseline>,
    target: Option<Target>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Baseline {
    title: String,
    value: f64,
}

impl Figure {
    /// How much of what the target allows it takes.
    fn share(&self) -> Option<f64> {
        let baseline = self.baseline.as_ref().map(|baseline| baseline.value);
        Some(match self.target? {
            Target::AtMost(ratio) => self.value / baseline? / ratio,
            Target::AtLeast(ratio) => ratio * baseline? / self.value,
            Target::Under(limit) => self.value / limit,
            Target::AddsUnder(limit) => (self.value - baseline?) / limit,
        })
    }

    pub fn is_missed(&self) -> bool {
        let holds = match self.target {
            None => return false,
            Some(Target::AtMost(_) | Target::AtLeast(_)) => |share: f64| share <= 1.0,
            Some(Target::Under(_) | Target::AddsUnder(_)) => |share: f64| share < 1.0,
        };
        !self.share().is_some_and(holds)
    }

    fn cells(&self) -> [String; 5] {
        let amount = |value: f64| self.unit.as_ref().map(|unit| format!("{} {unit}", rounded(value)));
        let target = match self.target {
            None => String::new(),
            Some(Target::AtMost(ratio)) => format!("ratio ≤ {}", rounded(ratio)),
            Some(Target::AtLeast(ratio)) => format!("ratio ≥ {}", rounded(ratio)),
            Some(Target::Under(limit)) => format!("< {}", amount(limit).unwrap_or_default()),
            Some(Target::AddsUnder(limit)) => format!("adds < {}", amount(limit).unwrap_or_default()),
        };
        let baseline = self.baseline.as_ref().map(|Baseline { title, value }| {
            let text = amount(*value).map_or_else(|| title.clone(), |amount| format!("{title}: {amount}"));
            (text, rounded(self.value / value))
        });
        let (baseline, ratio) = baseline.unwrap_or_default();
        let target = if self.is_missed() { format!("{target}, **missed**") } else { target };
        [
            self.title.clone(),
            amount(self.value).unwrap_or_else(|| "emulated".to_owned()),
            baseline,
            ratio,
            target,
        ]
    }
}

/// To three significant digits, or to a whole number.
fn rounded(value: f64) -> String {
    let decimals = (2.0 - value.abs().log10().floor()).clamp(0.0, 3.0) as usize;
    let text = format!("{value:.decimals$}");
    if decimals == 0 { text } else { text.trim_end_matches('0').trim_end_matches('.').to_owned() }
}

/// Of the ratio of two medians, as a share of it. A median's is about 1.25 times that of a mean.
fn standard_error(one: &[f64], other: &[f64]) -> f64 {
    1.25 * error_of_mean(one).hypot(error_of_mean(other))
}

/// The standard error of their mean, as a share of it.
pub fn error_of_mean(values: &[f64]) -> f64 {
    let count = values.len() as f64;
    let mean = values.iter().sum::<f64>() / count;
    (values.iter().map(|value| (value / mean - 1.0).powi(2)).sum::<f64>() / (count - 1.0) / count).sqrt()
}

/// The figures for which the output has samples, of the baseline too.
pub fn read(output: &str) -> Vec<Figure> {
    let mut samples = BTreeMap::<&str, Vec<f64>>::new();
    // The test harness may have begun the line.
    for (name, value) in output.lines().filter_map(|line| line.split_once("sample ")?.1.split_once(' ')) {
        samples.entry(name).or_default().extend(value.trim().parse::<f64>());
    }
    samples.values_mut().for_each(|values| values.sort_by(f64::total_cmp));
    let figure = |row: rows::Row| {
        let rank = |name: &str| {
            let sorted = samples.get(name)?;
            sorted.get((sorted.len() * row.percentile).div_ceil(100).checked_sub(1)?).copied()
        };
        let baseline = match &row.baseline {
            Some((title, name)) => Some(Baseline { title: (*title).to_owned(), value: rank(name)? }),
            None => None,
        };
        if row.is_error {
            let error =
                standard_error(samples.get(row.name.as_str())?, samples.get(row.baseline?.1.as_str())?);
            let (samples, unit) = (samples.get(row.name.as_str())?.len(), Some("%".to_owned()));
            return Some(Figure {
                title: row.title,
                unit,
                value: error * 100.0,
                samples,
                baseline: None,
                target: row.target,
            });
        }
        Some(Figure {
            value: rank(&row.name)?,
            samples: samples.get(row.name.as_str())?.len(),
            title: row.title,
            unit: row.unit.map(str::to_owned),
            baseline,
            target: row.target,
        })
    };
    rows::all().into_iter().filter_map(figure).collect()
}

/// The rows that a whole run should have given. The kernel's are measured either natively or under QEMU.
pub fn missing(figures: &[Figure]) -> Vec<String> {
    let is_measured =
        |title: &str| figures.iter().any(|figure| figure.title.replace(rows::EMULATED, "") == title);
    let titles = rows::all().into_iter().map(|row| row.title);
    titles.filter(|title| !title.contains(rows::EMULATED) && !is_measured(title)).collect()
}

/// For a run of only some benchmarks.
pub fn merge(new: &[Figure], old: &[Figure]) -> Vec<Figure> {
    let latest = |row: rows::Row| new.iter().chain(old).find(|figure| figure.title == row.title).cloned();
    rows::all().into_iter().filter_map(latest).collect()
}

pub fn table(figures: &[Figure]) -> String {
    let rows = figures.iter().map(|figure| format!("| {} |\n", figure.cells().join(" | ")));
    format!(
        "| Measurement | Result | Baseline | Ratio | Target |\n|---|---|---|---|---|\n{}",
        String::from_iter(rows)
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_ratio_may_reach_its_limit_and_an_amount_may_not() {
        for (name, baseline, holds, misses) in [
            ("cold-start-10000", "cold-start-1000", 120.0, 121.0),
            ("userspace-connections-100", "userspace-connections-1", 9.6, 9.4),
            ("controller-memory-100", "other", 63.9, 64.0),
            ("idle-with-probing", "idle-without-probing", 10.9, 11.0),
        ] {
            let verdicts = |value: f64| {
                let figures = read(&format!("test x ... sample {name} {value}\nsample {baseline} 10\r\n"));
                Vec::from_iter(figures.iter().map(Figure::is_missed))
            };
            assert_eq!([verdicts(holds), verdicts(misses)], [[false], [true]], "{name}");
        }
    }

    #[test]
    fn a_ratios_error_has_the_spread_of_both_sides() {
        let error = standard_error(&[97.0, 103.0], &[9.6, 10.4]);
        assert!((error - 1.25 * 0.05).abs() < 1e-9, "{error}");
    }

    #[test]
    fn a_figure_is_a_rank_among_its_samples_and_needs_its_baseline() {
        let ours = String::from_iter((1..=20).rev().map(|value| format!("sample failover-direct {value}\n")));
        assert_eq!(read(&ours).len(), 1);
        assert!(missing(&read(&ours)).contains(&"Failover, median".to_owned()));
        let table = table(&read(&format!("{ours}sample failover-baseline 200")));
        assert!(
            table.contains("| 10 ms | kube-egress-gateway's design: 200 ms | 0.05 | ratio ≤ 0.067 |"),
            "{table}"
        );
        assert!(table.contains(
            "| 19 ms | kube-egress-gateway's design: 200 ms | 0.095 | ratio ≤ 0.067, **missed** |"
        ));
    }
}
