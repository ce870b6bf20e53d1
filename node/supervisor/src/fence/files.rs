//! Reading, writing and walking cgroup files.
//!
//! The controllers of cgroups-rs are given their folders directly, since its hierarchies assume where v2 is mounted.

use std::{
    error::Error as _,
    fs::{self, File},
    io::{self, Write},
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
    time::Duration,
};

use cgroups_rs::fs::{flat_keyed_to_vec, freezer::FreezerController, memory::MemController};
use walkdir::WalkDir;

use crate::{
    error::context,
    process::MemorySample,
    protocol::CgroupPaths,
    sys::{self, Pid},
};

/// A job that nests cgroups deeper than this is not followed further.
const MAX_DEPTH: usize = 32;

/// For the files that cgroups-rs has no call for.
pub fn write(path: &Path, value: impl ToString) -> io::Result<()> {
    let value = value.to_string();
    let written = File::options().write(true).open(path).and_then(|mut file| file.write_all(value.as_bytes()));
    written.map_err(|error| context(format_args!("cannot write {value:?} to {}", path.display()), error))
}

/// Recovers the system's error, which cgroups-rs prints only in its debugging form.
pub fn io_error(error: cgroups_rs::fs::error::Error) -> io::Error {
    let code = error.source().and_then(|source| source.downcast_ref::<io::Error>()?.raw_os_error());
    code.map_or_else(
        || io::Error::other(error.to_string()),
        |code| context(error.kind(), io::Error::from_raw_os_error(code)),
    )
}

/// The file and key of each of these counters, on v1 and on v2. With an empty key the file holds one number.
pub type Location = [(&'static str, &'static str); 2];
pub const OOM_KILLS: Location = [("memory.oom_control", "oom_kill"), ("memory.events", "oom_kill")];
pub const CPU_TIME: Location = [("cpuacct.usage", ""), ("cpu.stat", "usage_usec")];
pub const CHARGED_BYTES: Location = [("memory.usage_in_bytes", ""), ("memory.current", "")];
pub const TASKS: Location = [("pids.current", ""); 2];

/// One number in a short file, which can stay open because it is read after every run. cgroups-rs would open up to eleven
/// files to get it, and report zero if it could not.
pub struct Counter(Option<File>, &'static str);

impl Counter {
    pub fn open(dir: Option<&Path>, v2: bool, location: Location) -> Self {
        let (name, key) = location[usize::from(v2)];
        Self(dir.and_then(|dir| File::open(dir.join(name)).ok()), key)
    }

    pub fn read(&self) -> Option<u64> {
        let mut buffer = [0; 256];
        let count = self.0.as_ref()?.read_at(&mut buffer, 0).ok()?;
        let mut lines = str::from_utf8(&buffer[..count]).ok()?.lines();
        lines.find_map(|line| line.strip_prefix(self.1)?.trim().parse().ok())
    }
}

impl CgroupPaths {
    /// The cgroup of a run, beneath this one.
    pub fn child(&self, serial: u64) -> Self {
        let within = |dir: &Path| dir.join(serial.to_string());
        let [memory, cpuacct] = [&self.memory, &self.cpuacct].map(|dir| dir.as_deref().map(within));
        Self { v2: self.v2, name: format!("{}/{serial}", self.name), freezer: within(&self.freezer), memory, cpuacct }
    }

    pub fn set_frozen(&self, frozen: bool) -> io::Result<()> {
        set_frozen(&self.freezer, self.v2, frozen)
    }

    /// The CPU time of all the runs that it has served, from a counter at [`CPU_TIME`].
    pub fn cpu_time(&self, counter: &Counter) -> Option<Duration> {
        counter.read().map(if self.v2 { Duration::from_micros } else { Duration::from_nanos })
    }

    pub fn sample_memory(&self) -> Option<MemorySample> {
        let stat = flat_keyed_to_vec(File::open(self.memory.as_ref()?.join("memory.stat")).ok()?).ok()?;
        let keys =
            if self.v2 { ["anon", "shmem", "file_mapped"] } else { ["total_rss", "total_shmem", "total_mapped_file"] };
        let value = |key| stat.iter().find(|it| it.0 == key).map(|it| it.1.max(0) as u64);
        let [anonymous, shared, mapped] = keys.map(value);
        Some(MemorySample { held_bytes: anonymous? + shared.unwrap_or(0), mapped_bytes: mapped.unwrap_or(0) })
    }

    /// The kernel's peak counts page cache and earlier runs. Neither matters once the limit has been hit.
    pub fn memory_limit_and_peak(&self) -> (Option<u64>, Option<u64>) {
        let Some(dir) = &self.memory else { return (None, None) };
        let stat = MemController::new(dir.clone(), PathBuf::new(), self.v2).memory_stat();
        // cgroups-rs gives zero for what it cannot read.
        let known = |bytes: u64| (bytes > 0).then_some(bytes);
        (known(stat.limit_in_bytes.max(0) as u64), known(stat.max_usage_in_bytes))
    }
}

/// A cgroup and all beneath it, parents first.
fn subtree(dir: &Path) -> Vec<PathBuf> {
    let entries = WalkDir::new(dir).max_depth(MAX_DEPTH).into_iter().flatten();
    entries.filter(|entry| entry.file_type().is_dir()).map(|entry| entry.into_path()).collect()
}

/// The processes directly in a cgroup.
pub fn processes(dir: &Path) -> Vec<Pid> {
    let text = fs::read_to_string(dir.join("cgroup.procs")).unwrap_or_default();
    text.lines().filter_map(|line| line.parse().ok()).collect()
}

/// The processes in or beneath any of `dirs`. On v1 a process may have been moved out of one hierarchy only.
pub fn members(dirs: &[PathBuf]) -> Vec<Pid> {
    let mut pids: Vec<Pid> = dirs.iter().flat_map(|dir| subtree(dir)).flat_map(|dir| processes(&dir)).collect();
    pids.sort_unstable();
    pids.dedup();
    pids
}

fn set_frozen(dir: &Path, v2: bool, frozen: bool) -> io::Result<()> {
    let freezer = FreezerController::new(dir.into(), PathBuf::new(), v2);
    if frozen { freezer.freeze() } else { freezer.thaw() }.map_err(io_error)
}

/// Sends KILL to all that is in or beneath `dirs`, and returns what was there. Call it until that is nothing.
pub fn kill(dirs: &[PathBuf]) -> Vec<Pid> {
    if members(dirs).is_empty() {
        return Vec::new();
    }
    let freezer = dirs.iter().find(|dir| dir.join("freezer.state").exists());
    // Both of these outrun a job that forks as fast as it is killed.
    let _ = match freezer {
        Some(dir) => set_frozen(dir, false, true),
        None => dirs.iter().try_for_each(|dir| write(&dir.join("cgroup.kill"), 1)),
    };
    let pids = members(dirs);
    pids.iter().for_each(|&pid| sys::kill(pid, libc::SIGKILL));
    // On v1 a frozen process dies only once thawed. With KILL pending it runs nothing more.
    for dir in freezer.into_iter().flat_map(|dir| subtree(dir)) {
        let _ = set_frozen(&dir, false, false);
    }
    pids
}

/// Removes what is empty of a cgroup and all beneath it.
pub fn remove(dir: &Path) {
    if fs::remove_dir(dir).is_err() {
        subtree(dir).iter().rev().for_each(|dir| drop(fs::remove_dir(dir)));
    }
}
