//! One run's use over time, in a bounded number of samples however long it runs.

use serde::{Deserialize, Serialize};

pub const MAX_SAMPLES: usize = 120;
const MIN_WIDTH_MS: u64 = 250;

/// Means over a span of time, except where a field says otherwise.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Sample {
    pub span_ms: u64,
    /// Cores at work.
    pub cpus: f32,
    /// Threads that ran or waited for a core. Unlike `cpus`, it does not fall when the machine is crowded.
    pub runnable: f32,
    /// Threads that waited for storage.
    pub blocked: f32,
    pub io_mib_per_s: f32,
    /// The most, without page cache.
    pub mem_mib: u64,
    pub gpus: Vec<GpuSample>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct GpuSample {
    pub use_percent: Option<f32>,
    /// The highest reading, which a mean over a wide span would hide.
    pub peak_percent: Option<u8>,
    /// The most.
    pub mem_mib: Option<u64>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Trace {
    pub samples: Vec<Sample>,
    /// How many readings went into them.
    pub readings: u64,
    /// A sample takes in readings until it is this wide.
    width_ms: u64,
}

impl Sample {
    pub fn seconds(&self) -> f64 {
        self.span_ms as f64 / 1e3
    }

    /// The cores that it had work for.
    pub fn demand(&self) -> f64 {
        self.cpus.max(self.runnable).into()
    }

    /// The part of the CPU time due to it that it got, if other work on the machine took much of that.
    pub(crate) fn crowded_share(&self, given_cpus: u32) -> Option<f64> {
        let due = self.demand().min(given_cpus.into());
        Some(f64::from(self.cpus) / due).filter(|share| due >= 0.8 && *share < 0.7)
    }

    /// Of its busiest GPU.
    pub(crate) fn gpu_percent(&self) -> f64 {
        self.gpus.iter().filter_map(|gpu| gpu.use_percent).fold(0.0, f32::max).into()
    }

    fn merge(&mut self, later: &Self) {
        self.span_ms = self.span_ms.saturating_add(later.span_ms);
        let weight = later.span_ms as f32 / self.span_ms.max(1) as f32;
        let blend = |own: f32, other: f32| own + (other - own) * weight;
        (self.cpus, self.runnable) = (blend(self.cpus, later.cpus), blend(self.runnable, later.runnable));
        self.blocked = blend(self.blocked, later.blocked);
        self.io_mib_per_s = blend(self.io_mib_per_s, later.io_mib_per_s);
        self.mem_mib = self.mem_mib.max(later.mem_mib);
        for (own, other) in self.gpus.iter_mut().zip(&later.gpus) {
            let both = own.use_percent.zip(other.use_percent).map(|(own, other)| blend(own, other));
            own.use_percent = both.or(own.use_percent).or(other.use_percent);
            (own.peak_percent, own.mem_mib) =
                (own.peak_percent.max(other.peak_percent), own.mem_mib.max(other.mem_mib));
        }
    }
}

impl Trace {
    pub fn push(&mut self, reading: Sample) {
        self.readings = self.readings.saturating_add(1);
        self.width_ms = self.width_ms.max(MIN_WIDTH_MS);
        match self.samples.last_mut() {
            Some(last) if last.span_ms < self.width_ms => last.merge(&reading),
            _ => self.samples.push(reading),
        }
        if self.samples.len() > MAX_SAMPLES {
            self.samples = self.samples.chunks(2).map(merged).collect();
            let whole = self.samples.iter().fold(0, |sum: u64, sample| sum.saturating_add(sample.span_ms));
            self.width_ms = whole / self.samples.len() as u64;
        }
    }

    /// Lets the last sample stand for a span that could not be read.
    pub fn prolong(&mut self, span_ms: u64) {
        if let Some(last) = self.samples.last_mut() {
            last.span_ms = last.span_ms.saturating_add(span_ms);
        }
    }

    pub(crate) fn peak_cpus(&self) -> Option<f32> {
        self.samples.iter().map(|sample| sample.cpus).reduce(f32::max)
    }

    pub fn seconds(&self) -> f64 {
        seconds(&self.samples)
    }

    /// The same readings in at most `count` samples.
    #[must_use]
    pub fn coarsened(&self, count: usize) -> Self {
        Self { samples: blocks(&self.samples, count), ..*self }
    }

    /// One sample for all of it.
    pub fn whole(&self) -> Sample {
        merged(&self.samples)
    }
}

pub(crate) fn seconds(samples: &[Sample]) -> f64 {
    samples.iter().fold(0, |sum: u64, sample| sum.saturating_add(sample.span_ms)) as f64 / 1e3
}

pub(crate) fn merged(samples: &[Sample]) -> Sample {
    let Some((first, rest)) = samples.split_first() else { return Sample::default() };
    let mut all = first.clone();
    rest.iter().for_each(|sample| all.merge(sample));
    all
}

/// At most `count` wider samples, in which the noise of single readings has evened out.
pub(crate) fn blocks(samples: &[Sample], count: usize) -> Vec<Sample> {
    let count = count.min(samples.len());
    (0..count)
        .map(|block| merged(&samples[block * samples.len() / count..(block + 1) * samples.len() / count]))
        .collect()
}

/// The least value under which the samples stay for this part of their time.
pub(crate) fn quantile(samples: &[Sample], part: f64, value: impl Fn(&Sample) -> f64) -> f64 {
    let mut values: Vec<(f64, f64)> = samples.iter().map(|sample| (value(sample), sample.seconds())).collect();
    values.sort_by(|one, other| one.0.total_cmp(&other.0));
    let mut left = seconds(samples) * part;
    let reached = values.iter().find(|(_, span)| {
        left -= span;
        left <= 0.0
    });
    reached.or(values.last()).map_or(0.0, |(value, _)| *value)
}

/// The standard deviation, as a part of the mean.
pub(crate) fn spread(values: impl Iterator<Item = f64> + Clone) -> f64 {
    let count = values.clone().count().max(1) as f64;
    let mean = values.clone().sum::<f64>() / count;
    let variance = values.map(|value| (value - mean).powi(2)).sum::<f64>() / count;
    if mean > 0.0 { variance.sqrt() / mean } else { 0.0 }
}
