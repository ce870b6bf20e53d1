//! Measures a step's part on this node, from inside its step runner.
//!
//! The step runner keeps the record up to date in a file in memory, which the supervisor reads once it has gone. So a
//! step that is killed with its job leaves a record too.

use std::{
    fs::File,
    os::unix::fs::FileExt,
    time::{Duration, Instant, SystemTime},
};

use peerq_gossip::{WallTime, codec};
use peerq_model::{StepRecord, Used, limits::STEP_NAME_BYTES};

use crate::{
    fence::process_tree,
    process::{MemorySample, Rusage},
    protocol::{Leader, Status},
    step::Ranks,
    sys::Pid,
};

/// The ranks are sampled after half their age, within these bounds. A step that is killed loses the CPU time that it
/// used since its last sample.
const FASTEST_SAMPLE: Duration = Duration::from_millis(100);
const SLOWEST_SAMPLE: Duration = Duration::from_secs(2);
/// Less than a page, so that a kill cannot cut a write short.
const MAX_RECORD_BYTES: usize = 512;

pub struct StepMeter {
    file: File,
    record: StepRecord,
    began: Instant,
    next_sample: Instant,
    /// Of the processes that have been reaped.
    rusage: Rusage,
    /// The largest of each reading.
    memory: MemorySample,
    sampled_cpu_time: Duration,
    exited_ranks: u32,
    highest_code: i32,
}

impl StepMeter {
    pub fn start(file: File, ranks: &Ranks) -> Self {
        let record = StepRecord {
            number: ranks.step.number,
            name: ranks.step.name[..ranks.step.name.floor_char_boundary(STEP_NAME_BYTES)].into(),
            started: wall_time(),
            ranks: ranks.each.len() as u32,
            cpus: ranks.step.cpus,
            gpus: ranks.step.gpus,
            ..StepRecord::default()
        };
        let (began, (rusage, memory, sampled_cpu_time)) = (Instant::now(), Default::default());
        let next_sample = began + FASTEST_SAMPLE;
        let meter = Self {
            file,
            record,
            began,
            next_sample,
            rusage,
            memory,
            sampled_cpu_time,
            exited_ranks: 0,
            highest_code: 0,
        };
        meter.save();
        meter
    }

    pub fn time_to_sample(&self) -> Duration {
        self.next_sample.saturating_duration_since(Instant::now())
    }

    pub fn sample_if_due(&mut self) {
        if !self.time_to_sample().is_zero() {
            return;
        }
        let this = std::process::id() as Pid;
        let mut pids = process_tree::members_fast(&[Leader::of(this)]);
        pids.retain(|&pid| pid != this);
        let stats = pids.iter().filter_map(|&pid| process_tree::stat(pid));
        let ticks: u64 = stats.map(|it| it.utime + it.stime + (it.cutime + it.cstime).max(0) as u64).sum();
        let living = Duration::from_millis(ticks * 1000 / procfs::ticks_per_second());
        self.sampled_cpu_time = self.sampled_cpu_time.max(self.rusage.cpu_time + living);
        if let Some(sample) = process_tree::memory_of(pids) {
            self.memory.raise_to(sample);
        }
        self.next_sample = Instant::now() + (self.began.elapsed() / 2).clamp(FASTEST_SAMPLE, SLOWEST_SAMPLE);
        self.save();
    }

    /// `status` is given for a rank's first process.
    pub fn on_reaped(&mut self, status: Option<Status>, rusage: Rusage) {
        self.rusage.add(rusage);
        if let Some(status) = status {
            if status.shell_code() > self.highest_code {
                self.record.signal = if let Status::Signal(signal) = status { Some(signal) } else { None };
            }
            (self.exited_ranks, self.highest_code) =
                (self.exited_ranks + 1, self.highest_code.max(status.shell_code()));
            if self.exited_ranks == self.record.ranks {
                (self.record.exit_code, self.record.ended) = (Some(self.highest_code), wall_time());
            }
        }
        self.save();
    }

    fn save(&self) {
        let used = Used {
            cpu_ms: Some(self.rusage.cpu_time.max(self.sampled_cpu_time).as_millis() as u64),
            peak_mem_mib: self.memory.peak_with(self.rusage).map(|bytes| bytes.div_ceil(1 << 20)),
            ..Used::default()
        };
        // A record that cannot be written is no reason to disturb the step.
        drop(self.file.write_all_at(&codec::frame(&StepRecord { used, ..self.record.clone() }), 0));
    }
}

/// What a step runner left in its file. There is nothing if it never started a rank.
pub fn read_record(file: &File) -> Option<StepRecord> {
    let mut bytes = [0; MAX_RECORD_BYTES];
    let count = file.read_at(&mut bytes, 0).ok()?;
    let mut record: StepRecord = codec::read_frame(&mut &bytes[..count], MAX_RECORD_BYTES).ok()?;
    if record.exit_code.is_none() {
        record.ended = wall_time();
    }
    record.ended = record.ended.max(record.started);
    Some(record)
}

fn wall_time() -> WallTime {
    WallTime(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64)
}
