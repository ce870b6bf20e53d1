//! Reads what a live run is using, from outside the supervisor. A read of `/proc` can hang, so it needs a thread to
//! itself.

use std::{fs, slice, time::Duration};

use procfs::process::{Io, Stat};

use super::{
    files::{self, Counter},
    process_tree::{self, parse_file},
};
use crate::{
    protocol::{Handle, Tracking},
    sys::{self, Pid},
};

/// A run with more threads has only every Nth one read, and each of those counts N times.
const MAX_THREADS: usize = 512;

/// Counters only rise, and count from the run's start.
#[derive(Clone, Copy, Debug, Default)]
pub struct UsageSample {
    pub cpu_time: Duration,
    pub read_bytes: u64,
    pub written_bytes: u64,
    /// Without page cache.
    pub held_bytes: u64,
    /// Threads that run or wait for a core, at this instant.
    pub runnable: u32,
    /// Threads in uninterruptible sleep, which is nearly always for storage.
    pub blocked: u32,
}

#[derive(Default)]
pub struct UsageSampler {
    total: UsageSample,
    /// The sums over its processes at the last reading. They fall when one ends that no member waits for.
    last: UsageSample,
    last_cgroup_time: Option<Duration>,
}

impl UsageSampler {
    /// `None` once the run has no process.
    pub fn read(&mut self, handle: &Handle) -> Option<UsageSample> {
        let (cgroup, pids) = match &handle.tracking {
            Tracking::Cgroup(paths) => (Some(paths), files::members(slice::from_ref(&paths.freezer))),
            Tracking::Session(leaders) => (None, process_tree::members_fast(leaders)),
        };
        let now = (!pids.is_empty()).then(|| sum_over(&pids))?;
        // A cgroup's counter misses nothing, but it may have served an earlier run. So only its increases are used.
        let cgroup_time =
            cgroup.and_then(|it| it.cpu_time(&Counter::open(it.cpuacct.as_deref(), it.v2, files::CPU_TIME)));
        let (time, earlier) = cgroup_time.zip(self.last_cgroup_time).unwrap_or((now.cpu_time, self.last.cpu_time));
        let memory = cgroup.and_then(|it| it.sample_memory());
        let grown = |count: fn(&UsageSample) -> u64| {
            count(&self.total).saturating_add(count(&now).saturating_sub(count(&self.last)))
        };
        self.total = UsageSample {
            cpu_time: self.total.cpu_time + time.saturating_sub(earlier),
            read_bytes: grown(|it| it.read_bytes),
            written_bytes: grown(|it| it.written_bytes),
            held_bytes: memory.or_else(|| process_tree::memory_of(pids)).map_or(0, |sample| sample.held_bytes),
            ..now
        };
        (self.last, self.last_cgroup_time) = (now, cgroup_time);
        Some(self.total)
    }
}

/// Each process counts the children that it has waited for.
fn sum_over(pids: &[Pid]) -> UsageSample {
    let (mut sum, mut ticks, mut threads) = (UsageSample::default(), 0, Vec::new());
    // States come first, and the newest processes first, as a short command is soon gone.
    for pid in pids.iter().rev() {
        threads.extend(sys::numbered_entries(&format!("/proc/{pid}/task")).into_iter().map(|thread| (pid, thread)));
    }
    let stride = threads.len().div_ceil(MAX_THREADS).max(1);
    for (pid, thread) in threads.into_iter().step_by(stride) {
        let dir = format!("/proc/{pid}/task/{thread}");
        match state(&dir) {
            Some('R') => sum.runnable += stride as u32,
            Some('D') if waits_for_storage(&dir) => sum.blocked += stride as u32,
            _ => {}
        }
    }
    for &pid in pids {
        ticks += process_tree::stat(pid).map_or(0, |it| it.utime + it.stime + (it.cutime + it.cstime).max(0) as u64);
        if let Some(io) = parse_file::<Io>(&format!("/proc/{pid}/io")) {
            sum.read_bytes += io.read_bytes;
            sum.written_bytes += io.write_bytes;
        }
    }
    UsageSample { cpu_time: Duration::from_secs(ticks) / procfs::ticks_per_second().max(1) as u32, ..sum }
}

fn state(thread_dir: &str) -> Option<char> {
    parse_file::<Stat>(&format!("{thread_dir}/stat")).map(|thread| thread.state)
}

/// A shell sleeps uninterruptibly too, each time that it starts a command with `vfork`.
fn waits_for_storage(thread_dir: &str) -> bool {
    match fs::read_to_string(format!("{thread_dir}/wchan")).unwrap_or_default().trim() {
        // Either it has woken since, or the kernel does not say.
        "" | "0" => state(thread_dir) == Some('D'),
        function => !function.contains("fork") && !function.contains("clone"),
    }
}

/// Whether a process is running or waiting for a core, and the CPU time that it has used, in ticks.
pub fn activity(pid: u32) -> (bool, u64) {
    process_tree::stat(pid as Pid).map_or((false, 0), |process| (process.state == 'R', process.utime + process.stime))
}
