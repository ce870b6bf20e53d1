//! Reads what a live run is using, from outside the supervisor. A read of `/proc` can hang, so it needs a thread to
//! itself.

use std::{
    fs,
    path::{Path, PathBuf},
    sync::LazyLock,
    time::Duration,
};

use cgroups_rs::fs::{
    cgroup::get_cgroups_relative_paths_by_pid,
    hierarchies::{Mountinfo, mountinfo_self},
};
use nix::unistd::{SysconfVar, sysconf};

use super::{
    cgroup::sample_memory_in,
    files::{self, Counter},
    leaders_of, session,
};
use crate::{
    protocol::{Handle, Tracking},
    sys::{self, Pid},
};

/// Of a run with more threads, every so many is looked at, and stands for those between.
const MAX_THREADS: usize = 512;

/// Counters only rise, and count from the run's start.
#[derive(Clone, Copy, Debug, Default)]
pub struct Reading {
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
pub struct Gauge {
    cgroup: Option<Places>,
    total: Reading,
    /// The sums over its processes at the last reading. They fall when one ends that no member waits for.
    last: Reading,
    last_cgroup_time: Option<Duration>,
}

struct Places {
    is_v2: bool,
    members: PathBuf,
    cpu: Option<PathBuf>,
    memory: Option<PathBuf>,
}

impl Gauge {
    /// `None` once the run has no process.
    pub fn read(&mut self, handle: &Handle) -> Option<Reading> {
        let pids = match &handle.tracking {
            Tracking::Cgroup { freezer, .. } => {
                let places = self.cgroup.get_or_insert_with(|| Places::of(freezer, handle.pid));
                files::members(std::slice::from_ref(&places.members))
            }
            Tracking::Session { .. } => session::glimpse(&leaders_of(handle)),
        };
        let now = (!pids.is_empty()).then(|| sum_over(&pids))?;
        // A cgroup's counter misses nothing, but it may have served an earlier run. So only its steps are used.
        let cgroup_time = self.cgroup.as_ref().and_then(Places::cpu_time);
        let (time, earlier) = cgroup_time.zip(self.last_cgroup_time).unwrap_or((now.cpu_time, self.last.cpu_time));
        let memory = self.cgroup.as_ref().and_then(|it| sample_memory_in(it.memory.as_ref()?, it.is_v2));
        self.total = Reading {
            cpu_time: self.total.cpu_time + time.saturating_sub(earlier),
            read_bytes: self.total.read_bytes.saturating_add(now.read_bytes.saturating_sub(self.last.read_bytes)),
            written_bytes: self
                .total
                .written_bytes
                .saturating_add(now.written_bytes.saturating_sub(self.last.written_bytes)),
            held_bytes: memory.or_else(|| session::memory_of(pids)).map_or(0, |sample| sample.held_bytes),
            ..now
        };
        (self.last, self.last_cgroup_time) = (now, cgroup_time);
        Some(self.total)
    }
}

impl Places {
    fn of(freezer: &Path, first: u32) -> Self {
        static MOUNTS: LazyLock<Vec<Mountinfo>> = LazyLock::new(mountinfo_self);
        let (dir, is_v2) = (freezer.parent().unwrap_or(freezer), freezer.ends_with("cgroup.freeze"));
        let paths = get_cgroups_relative_paths_by_pid(first).unwrap_or_default();
        let find = |controller: &str| {
            if is_v2 {
                return Some(dir.to_owned());
            }
            // Where the node has no cgroup of this kind, the process is in one that holds more than the run.
            let path = Path::new(paths.get(controller)?);
            let path = Some(path).filter(|path| path.file_name() == dir.file_name())?;
            let mount = MOUNTS.iter().find(|mount| mount.super_opts.iter().any(|option| option == controller))?;
            Some(mount.mount_point.join(path.strip_prefix(&mount.mount_root).ok()?))
        };
        Self { is_v2, members: dir.into(), cpu: find("cpuacct"), memory: find("memory") }
    }

    fn cpu_time(&self) -> Option<Duration> {
        if self.is_v2 {
            Counter::open(self.cpu.as_deref(), ("cpu.stat", "usage_usec")).read().map(Duration::from_micros)
        } else {
            Counter::open(self.cpu.as_deref(), ("cpuacct.usage", "")).read().map(Duration::from_nanos)
        }
    }
}

/// Each process counts the children that it has waited for.
fn sum_over(pids: &[Pid]) -> Reading {
    let (mut sum, mut ticks, mut threads) = (Reading::default(), 0, Vec::new());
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
    for pid in pids {
        ticks += stat_fields(&format!("/proc/{pid}/stat"), |fields| {
            fields.skip(11).take(4).filter_map(|field| field.parse::<u64>().ok()).sum::<u64>()
        });
        let io = fs::read_to_string(format!("/proc/{pid}/io")).unwrap_or_default();
        sum.read_bytes += files::number(&io, "read_bytes:").unwrap_or(0);
        sum.written_bytes += files::number(&io, "write_bytes:").unwrap_or(0);
    }
    let ticks_per_s = sysconf(SysconfVar::CLK_TCK).ok().flatten().unwrap_or(100).max(1) as u32;
    Reading { cpu_time: Duration::from_secs(ticks) / ticks_per_s, ..sum }
}

fn state(thread_dir: &str) -> Option<char> {
    stat_fields(&format!("{thread_dir}/stat"), |mut fields| fields.next()?.chars().next())
}

/// A shell sleeps uninterruptibly too, each time that it starts a command with `vfork`.
fn waits_for_storage(thread_dir: &str) -> bool {
    match fs::read_to_string(format!("{thread_dir}/wchan")).unwrap_or_default().trim() {
        // Either it has woken since, or the kernel does not say.
        "" | "0" => state(thread_dir) == Some('D'),
        function => !function.contains("fork") && !function.contains("clone"),
    }
}

/// The fields that follow the name, which may hold any bytes. A process that has gone has none.
pub(super) fn stat_fields<T>(path: &str, take: impl FnOnce(std::str::SplitWhitespace) -> T) -> T {
    let stat = fs::read(path).unwrap_or_default();
    let after_name = stat.rsplit(|&byte| byte == b')').next().unwrap_or_default();
    take(str::from_utf8(after_name).unwrap_or_default().split_whitespace())
}
