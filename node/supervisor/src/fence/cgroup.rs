//! One run's cgroup. Its limits are never loosened, so it is used again only by a run with the same ones.

use std::{
    fs::File,
    io::{self, Write},
    os::unix::prelude::*,
    path::{Path, PathBuf},
    time::Duration,
};

use cgroups_rs::fs::{
    MaxValue, cpu::CpuController, cpuset::CpuSetController, memory::MemController, pid::PidController,
};

use super::{
    devices::{self, Device},
    files::{self, Counter, io_error},
    hierarchy::{Hierarchies, make},
};
use crate::{
    protocol::{Binding, CgroupPaths, Limits},
    sys::Pid,
};

/// The kernel's default, which a new cgroup has.
const CPU_PERIOD_MICROS: i64 = 100_000;
/// The kernel refuses a higher limit on processes.
const MAX_PROCESSES: u32 = 4 << 20;
/// A cgroup with more than this still charged to it (page cache, files in `/dev/shm`) is not used again.
const MAX_LEFTOVER_BYTES: u64 = 8 << 20;

/// A run's limits, in the form that is written.
#[derive(PartialEq, Eq)]
pub struct CgroupLimits {
    quota_cores: Option<u32>,
    binding: Option<Binding>,
    memory_bytes: Option<u64>,
    processes: Option<u32>,
    denied: Vec<Device>,
}

impl CgroupLimits {
    /// `usable_cores` is what the supervisor itself may use. A quota that high would limit nothing.
    pub fn of(limits: &Limits, usable_cores: u32) -> io::Result<Self> {
        let denied = devices::at(&limits.denied_devices)?;
        let binding = limits.binding.clone().filter(|binding| !binding.cores.is_empty());
        Ok(Self {
            quota_cores: limits.cores.filter(|cores| binding.is_none() && (1..usable_cores).contains(cores)),
            binding,
            memory_bytes: limits.memory_bytes,
            processes: limits.processes.map(|count| count.min(MAX_PROCESSES)),
            denied,
        })
    }

    /// Each v1 hierarchy that a process joins slows its start, so these two are joined only to set a limit.
    fn needs(&self, controller: &str) -> bool {
        match controller {
            "cpu" => self.quota_cores.is_some(),
            "cpuset" => self.binding.is_some(),
            _ => true,
        }
    }
}

pub struct Cgroup {
    pub settings: CgroupLimits,
    /// The name of its folder.
    pub serial: u64,
    pub paths: CgroupPaths,
    /// One for each hierarchy. The freezer's is first.
    dirs: Vec<PathBuf>,
    devices_dir: Option<PathBuf>,
    /// Kept open for a child to write itself into. cgroups-rs would open them at every start, after the fork.
    attach_files: Vec<File>,
    /// On v2 the processes live in a leaf, which leaves a container runtime free to make siblings for it.
    leaf: Option<File>,
    /// The folder that `PEERQ_CGROUP` names, whose link count shows whether anyone has made a cgroup in it.
    named: File,
    tasks: Counter,
    cpu: Counter,
    charged: Counter,
    oom_kills: Counter,
    /// The CPU counter at the end of the run before.
    cpu_before: Duration,
    /// Something happened to it that the next run must not inherit.
    pub is_dirty: bool,
}

/// What a child needs in order to join its cgroup.
#[derive(Clone, Copy)]
pub struct CgroupTarget<'a> {
    pub name: &'a str,
    pub attach_files: &'a [File],
    /// The v2 folder for `CLONE_INTO_CGROUP`.
    pub clone_into: Option<BorrowedFd<'a>>,
}

impl CgroupTarget<'_> {
    /// Moves the calling process in.
    pub fn enter(self) -> io::Result<()> {
        self.attach_files.iter().try_for_each(|mut file| file.write_all(b"0"))
    }
}

impl Cgroup {
    pub fn create(hierarchies: &Hierarchies, serial: u64, settings: CgroupLimits) -> io::Result<Self> {
        Self::build(hierarchies, serial, settings)
            .inspect_err(|_| hierarchies.roots.iter().for_each(|r| files::remove(&r.dir.join(serial.to_string()))))
    }

    fn build(hierarchies: &Hierarchies, serial: u64, settings: CgroupLimits) -> io::Result<Self> {
        let label = &serial.to_string();
        let roots = hierarchies.roots.iter().filter(|root| root.controllers.iter().any(|name| settings.needs(name)));
        let dirs: Vec<PathBuf> = roots.map(|root| root.dir.join(label)).collect();
        dirs.iter().try_for_each(|dir| make(dir))?;
        let dir = |controller| hierarchies.root(controller).map(|root| root.dir.join(label));
        write_limits(&settings, hierarchies.v2, dir)?;

        let open = |path: PathBuf| File::options().write(true).open(path);
        let (leaf, attach_files) = if hierarchies.v2 {
            let leaf = dirs[0].join("job");
            make(&leaf)?;
            (Some(File::open(&leaf)?), vec![open(leaf.join("cgroup.procs"))?])
        } else {
            // `cgroup.procs` takes a machine-wide lock, and can stall for milliseconds. `tasks` does not.
            (None, dirs.iter().map(|dir| open(dir.join("tasks"))).collect::<io::Result<_>>()?)
        };
        let counter = |controller, location| Counter::open(dir(controller).as_deref(), hierarchies.v2, location);
        Ok(Self {
            settings,
            serial,
            paths: hierarchies.paths().child(serial),
            dirs,
            devices_dir: dir("devices"),
            attach_files,
            leaf,
            named: File::open(hierarchies.named().dir.join(label))?,
            tasks: counter("pids", files::TASKS),
            cpu: counter("cpuacct", files::CPU_TIME),
            charged: counter("memory", files::CHARGED_BYTES),
            oom_kills: counter("memory", files::OOM_KILLS),
            cpu_before: Duration::ZERO,
            is_dirty: false,
        })
    }

    pub fn cgroup_target(&self) -> CgroupTarget<'_> {
        let clone_into = self.leaf.as_ref().map(AsFd::as_fd);
        CgroupTarget { name: &self.paths.name, attach_files: &self.attach_files, clone_into }
    }

    pub fn members(&self) -> Vec<Pid> {
        files::members(&self.dirs)
    }

    pub fn deny_more(&mut self, paths: &[PathBuf]) -> io::Result<()> {
        let (Some(dir), before) = (&self.devices_dir, self.settings.denied.len()) else { return Ok(()) };
        let result = devices::deny_more(dir, self.paths.v2, &mut self.settings.denied, paths);
        self.is_dirty |= result.is_err() || self.settings.denied.len() > before;
        result
    }

    pub fn set_frozen(&mut self, frozen: bool) -> io::Result<()> {
        self.is_dirty = true;
        self.paths.set_frozen(frozen)
    }

    /// Sends KILL to every process, and returns those that were there.
    pub fn kill(&mut self) -> Vec<Pid> {
        let plain = self.named.metadata().is_ok_and(|dir| dir.nlink() == 2 + u64::from(self.paths.v2));
        if plain && self.tasks.read().map_or_else(|| self.members().is_empty(), |count| count == 0) {
            return Vec::new();
        }
        self.is_dirty = true;
        files::kill(&self.dirs)
    }

    /// The CPU time since this was last called.
    pub fn take_cpu_time(&mut self) -> Option<Duration> {
        let total = self.paths.cpu_time(&self.cpu)?;
        Some(total.saturating_sub(std::mem::replace(&mut self.cpu_before, total)))
    }

    pub fn ran_out_of_memory(&mut self) -> bool {
        let killed = self.oom_kills.read().is_some_and(|kills| kills > 0);
        self.is_dirty |= killed;
        killed
    }

    pub fn is_reusable(&self) -> bool {
        let most = self.settings.memory_bytes.map_or(MAX_LEFTOVER_BYTES, |limit| MAX_LEFTOVER_BYTES.min(limit / 16));
        !self.is_dirty && self.charged.read().is_none_or(|bytes| bytes <= most)
    }

    pub fn remove(self) {
        self.dirs.iter().for_each(|dir| files::remove(dir));
    }
}

/// `dir` gives the cgroup's folder for a controller. A limit without one is skipped, as `Hello` has said.
fn write_limits(settings: &CgroupLimits, v2: bool, dir: impl Fn(&'static str) -> Option<PathBuf>) -> io::Result<()> {
    if let Some((bytes, dir)) = settings.memory_bytes.zip(dir("memory")) {
        limit_memory(&dir, v2, bytes)?;
    }
    if let Some((count, dir)) = settings.processes.zip(dir("pids")) {
        PidController::new(dir, PathBuf::new(), v2).set_pid_max(MaxValue::Value(count.into())).map_err(io_error)?;
    }
    if let Some((cores, dir)) = settings.quota_cores.zip(dir("cpu")) {
        let quota = i64::from(cores) * CPU_PERIOD_MICROS;
        CpuController::new(dir, PathBuf::new(), v2).set_cfs_quota(quota).map_err(io_error)?;
    }
    if let Some((binding, dir)) = settings.binding.as_ref().zip(dir("cpuset")) {
        let cpuset = CpuSetController::new(dir, PathBuf::new(), v2);
        let list = |numbers: &[u32]| numbers.iter().map(u32::to_string).collect::<Vec<_>>().join(",");
        cpuset.set_cpus(&list(&binding.cores)).map_err(io_error)?;
        if !binding.memory_nodes.is_empty() {
            cpuset.set_mems(&list(&binding.memory_nodes)).map_err(io_error)?;
        }
    }
    dir("devices").map_or(Ok(()), |dir| devices::deny(&dir, v2, &settings.denied))
}

fn limit_memory(dir: &Path, v2: bool, bytes: u64) -> io::Result<()> {
    let (memory, bytes) = (MemController::new(dir.into(), PathBuf::new(), v2), bytes.try_into().unwrap_or(i64::MAX));
    memory.set_limit(bytes).map_err(io_error)?;
    // Each setting but the limit itself is missing from some kernels.
    let has = |name| dir.join(name).exists();
    // The limit on swap counts memory too on v1, and swap alone on v2.
    if has(if v2 { "memory.swap.max" } else { "memory.memsw.limit_in_bytes" }) {
        memory.set_memswap_limit(if v2 { 0 } else { bytes }).map_err(io_error)?;
    }
    match v2 {
        true if has("memory.oom.group") => files::write(&dir.join("memory.oom.group"), 1),
        false if has("memory.swappiness") => memory.set_swappiness(0).map_err(io_error),
        _ => Ok(()),
    }
}
