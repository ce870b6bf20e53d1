//! The samples of one attempt.

use std::time::Duration;

use peerq_gossip::codec;
use peerq_model::{GpuUse, Used};
use peerq_placement::Observation;
use peerq_sizing::{GpuSample, Sample, Trace};
use peerq_supervisor::UsageSample;
use serde::{Deserialize, Serialize};

/// Enough to tell a start from the steady work, and whether memory still grows.
const RECORDED_SAMPLES: usize = 12;

/// An attempt's samples, with the counters from which the next one starts.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Series {
    pub trace: Trace,
    /// How long the attempt had run at the last reading.
    pub age: Duration,
    pub cpu_time: Duration,
    pub read_bytes: u64,
    pub written_bytes: u64,
    /// It has been paused since. A checkpoint copies on the job's own threads, and that is none of the job's work.
    #[serde(skip)]
    pub was_paused: bool,
}

impl Series {
    pub fn add(&mut self, age: Duration, reading: UsageSample, gpus: Vec<GpuSample>) {
        let span = age.saturating_sub(self.age);
        let moved = reading.read_bytes.saturating_sub(self.read_bytes) as f32
            + reading.written_bytes.saturating_sub(self.written_bytes) as f32;
        if std::mem::take(&mut self.was_paused) {
            self.trace.prolong(span.as_millis() as u64);
        } else if !span.is_zero() {
            self.trace.push(Sample {
                span_ms: span.as_millis() as u64,
                cpus: reading.cpu_time.saturating_sub(self.cpu_time).div_duration_f32(span),
                runnable: reading.runnable as f32,
                blocked: reading.blocked as f32,
                io_mib_per_s: moved / (1 << 20) as f32 / span.as_secs_f32(),
                mem_mib: reading.held_bytes.div_ceil(1 << 20),
                gpus,
            });
        }
        (self.age, self.cpu_time) = (age, reading.cpu_time);
        (self.read_bytes, self.written_bytes) = (reading.read_bytes, reading.written_bytes);
    }

    pub fn recorded_samples(&self) -> Vec<u8> {
        codec::encode(&self.trace.coarsened(RECORDED_SAMPLES))
    }

    /// What the samples come to so far, for the attempt's record.
    pub fn observation(&self) -> Observation {
        let whole = self.trace.whole();
        let used = Used {
            cpu_ms: Some(self.cpu_time.as_millis() as u64),
            peak_mem_mib: Some(whole.mem_mib),
            read_bytes: Some(self.read_bytes),
            written_bytes: Some(self.written_bytes),
        };
        let gpu_use = |gpu: &GpuSample| GpuUse {
            mean_use_percent: gpu.use_percent,
            peak_use_percent: gpu.peak_percent,
            peak_mem_mib: gpu.mem_mib,
            ..GpuUse::default()
        };
        Observation::Samples(used, whole.gpus.iter().map(gpu_use).collect(), self.recorded_samples())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cpu_time_spent_during_a_pause_is_in_no_sample() {
        let mut series = Series::default();
        for (age_s, cpu_s, was_paused) in [(1, 1, false), (2, 16, true), (3, 17, false)] {
            series.was_paused = was_paused;
            let reading = UsageSample { cpu_time: Duration::from_secs(cpu_s), ..UsageSample::default() };
            series.add(Duration::from_secs(age_s), reading, Vec::new());
        }
        assert_eq!((series.trace.seconds(), series.trace.whole().cpus), (3.0, 1.0));
    }
}
