//! Prometheus metrics. Each is a static that one line can update, and that describes itself for the docs.
//!
//! The values of a label must come from a fixed list, or name objects whose series go when they do.

mod server;

use std::sync::OnceLock;
use std::time::Duration;

use prometheus::core::{Collector, MetricVec, MetricVecBuilder};
use prometheus::{GaugeVec, HistogramOpts, HistogramVec, IntCounterVec, Opts};
pub use server::{Exporter, Source};

pub type Counter<const LABELS: usize> = Metric<IntCounterVec, LABELS>;
pub type Gauge<const LABELS: usize> = Metric<GaugeVec, LABELS>;
pub type Histogram<const LABELS: usize> = Metric<HistogramVec, LABELS>;

pub struct Metric<Series, const LABELS: usize> {
    name: &'static str,
    labels: [&'static str; LABELS],
    help: &'static str,
    buckets: &'static [f64],
    series: OnceLock<prometheus::Result<Series>>,
}

/// One of the library's kinds of metric.
pub trait Kind: Collector + Clone + 'static {
    const NAME: &'static str;
    fn create(options: Opts, labels: &[&str], buckets: &[f64]) -> prometheus::Result<Self>;
}

impl Kind for IntCounterVec {
    const NAME: &'static str = "counter";
    fn create(options: Opts, labels: &[&str], _: &[f64]) -> prometheus::Result<Self> {
        Self::new(options, labels)
    }
}

impl Kind for GaugeVec {
    const NAME: &'static str = "gauge";
    fn create(options: Opts, labels: &[&str], _: &[f64]) -> prometheus::Result<Self> {
        Self::new(options, labels)
    }
}

impl Kind for HistogramVec {
    const NAME: &'static str = "histogram";
    fn create(options: Opts, labels: &[&str], buckets: &[f64]) -> prometheus::Result<Self> {
        Self::new(HistogramOpts::from(options).buckets(buckets.to_vec()), labels)
    }
}

impl<Series: Kind, const LABELS: usize> Metric<Series, LABELS> {
    /// The name is exported as it is: nothing adds `_total`.
    pub const fn new(name: &'static str, labels: [&'static str; LABELS], help: &'static str) -> Self {
        Self { name, labels, help, buckets: &[], series: OnceLock::new() }
    }

    /// It fails only for an invalid name, which [`Exporter::new`] reports.
    fn series(&self) -> &prometheus::Result<Series> {
        self.series
            .get_or_init(|| Series::create(Opts::new(self.name, self.help), &self.labels, self.buckets))
    }
}

impl<Builder: MetricVecBuilder, const LABELS: usize> Metric<MetricVec<Builder>, LABELS>
where
    MetricVec<Builder>: Kind,
{
    fn with(&self, labels: [&str; LABELS], update: impl FnOnce(Builder::M)) {
        if let Ok(all) = self.series()
            && let Ok(one) = all.get_metric_with_label_values(&labels)
        {
            update(one);
        }
    }

    /// Makes a series that is still zero. Without it, `increase()` misses the first event.
    pub fn announce(&self, labels: [&str; LABELS]) {
        self.with(labels, drop);
    }

    pub fn clear(&self) {
        self.series().iter().for_each(MetricVec::reset);
    }

    /// Removes the series whose value of this label is not wanted.
    pub fn retain(&self, label: &str, is_wanted: impl Fn(&str) -> bool) {
        let Ok(all) = self.series() else { return };
        for series in all.collect().iter().flat_map(|family| family.get_metric()) {
            let value = |name: &str| {
                series.get_label().iter().find(|pair| pair.name() == name).map_or("", |pair| pair.value())
            };
            if !is_wanted(value(label)) {
                // It fails only if the series has gone already.
                let _ = all.remove_label_values(&self.labels.map(value));
            }
        }
    }
}

impl<const LABELS: usize> Counter<LABELS> {
    pub fn add(&self, labels: [&str; LABELS], amount: u64) {
        self.with(labels, |counter| counter.inc_by(amount));
    }

    /// Adds one if this is an error, and hands it on.
    pub fn count_error<T, E>(&self, labels: [&str; LABELS], result: Result<T, E>) -> Result<T, E> {
        self.add(labels, result.is_err().into());
        result
    }
}

impl<const LABELS: usize> Gauge<LABELS> {
    pub fn set(&self, labels: [&str; LABELS], value: impl Into<f64>) {
        self.with(labels, |gauge| gauge.set(value.into()));
    }
}

impl<const LABELS: usize> Histogram<LABELS> {
    /// The buckets' upper bounds are in seconds.
    pub const fn with_buckets(
        name: &'static str,
        labels: [&'static str; LABELS],
        buckets: &'static [f64],
        help: &'static str,
    ) -> Self {
        Self { name, labels, help, buckets, series: OnceLock::new() }
    }

    pub fn observe(&self, labels: [&str; LABELS], time: Duration) {
        self.with(labels, |histogram| histogram.observe(time.as_secs_f64()));
    }
}

/// Any metric, for a component's list of them.
pub trait Instrument: Sync {
    fn describe(&self) -> Description<'_>;
    fn collector(&self) -> anyhow::Result<Box<dyn Collector>>;
}

pub struct Description<'a> {
    pub name: &'a str,
    pub kind: &'a str,
    pub labels: &'a [&'a str],
    pub help: &'a str,
}

impl<Series: Kind, const LABELS: usize> Instrument for Metric<Series, LABELS> {
    fn describe(&self) -> Description<'_> {
        Description { name: self.name, kind: Series::NAME, labels: &self.labels, help: self.help }
    }

    fn collector(&self) -> anyhow::Result<Box<dyn Collector>> {
        match self.series() {
            Ok(series) => Ok(Box::new(series.clone())),
            Err(error) => anyhow::bail!("invalid metric {}: {error}", self.name),
        }
    }
}

#[cfg(test)]
mod tests;
