//! Where a run's start-up ends and its steady work begins.
//!
//! Taking work for start-up would make a scaled run time out, and the opposite only makes its limit generous. So
//! start-up is only a first stretch that looks clearly unlike the rest.

use crate::{
    Run, Sample,
    trace::{merged, quantile, seconds},
};

/// Steady work is the level that a run keeps for at least 15% of its time.
const STEADY_QUANTILE: f64 = 0.85;
/// It has begun once this part of that level is reached.
const ONSET: f64 = 0.6;
/// Fewer threads than this at work, on average, is a job that mostly sleeps.
pub(crate) const IDLE_THREADS: f64 = 0.2;

pub(crate) struct Phases<'a> {
    pub startup: &'a [Sample],
    pub steady: &'a [Sample],
    /// Less than the length of `startup` where the same lull comes again later, as part of the work.
    pub startup_s: f64,
}

impl<'a> Phases<'a> {
    pub fn of(run: &'a Run) -> Self {
        let samples = &run.trace.samples[..];
        let (count, startup_s) = if run.mean_gpu_percent().is_some() {
            onset(samples, |sample| sample.gpu_percent() / 100.0)
        } else {
            onset_on_cores(samples)
        };
        let (startup, steady) = samples.split_at(count);
        Self { startup, steady, startup_s }
    }

    /// One sample for all of a run's steady work.
    pub fn steady_mean(run: &Run) -> Sample {
        merged(Phases::of(run).steady)
    }
}

fn onset_on_cores(samples: &[Sample]) -> (usize, f64) {
    let late = merged(&samples[samples.len() * 3 / 4..]);
    // Waiting for storage is start-up only in a job that goes on to compute.
    let io_weight = if late.blocked > late.cpus / 4.0 { 1.0 } else { 0.0 };
    let threads = |sample: &Sample| sample.demand() + io_weight * f64::from(sample.blocked);
    let (busy, wide) = (onset(samples, |sample| threads(sample).min(1.0)), onset(samples, threads));
    // One thread before many is start-up if it is the shorter part. Otherwise the many may only be its last phase.
    if wide.1 > busy.1 && wide.1 < seconds(samples) / 2.0 && io_weight == 0.0 { wide } else { busy }
}

/// The samples before `signal` first reaches its steady level, and the seconds of them that do not come again.
fn onset(samples: &[Sample], signal: impl Fn(&Sample) -> f64) -> (usize, f64) {
    let level = quantile(samples, STEADY_QUANTILE, &signal);
    if level < IDLE_THREADS {
        return (0, 0.0);
    }
    let is_low = |sample: &Sample| signal(sample) < ONSET * level;
    // One high sample alone is a brief spike, such as an interpreter's own start.
    let count = samples.windows(2).position(|pair| !pair.iter().any(is_low)).unwrap_or(0);
    let pauses = samples[count..].split(|sample| !is_low(sample));
    (count, (seconds(&samples[..count]) - pauses.map(seconds).fold(0.0, f64::max)).max(0.0))
}
