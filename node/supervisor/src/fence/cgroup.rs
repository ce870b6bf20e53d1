//! One run's cgroup. Its limits are never loosened, so it is used again only by a run with the same ones.

use std::{
    fs::{self, File},
    io::{self, Write},
    os::{
        fd::{AsFd, BorrowedFd},
        unix::fs::MetadataExt,
    },
    path::{Path, PathBuf},
    time::Duration,
};

use super::{
    MemorySample,
    devices::{self, Device},
    files::{self, Counter, write},
    tree::{Tree, make},
};
use crate::{
    protocol::{Binding, Limits, Tracking},
    sys::{Pid, context},
};

const CPU_PERIOD_MICROS: u64 = 100_000;
/// The kernel refuses a higher limit on processes.
const MAX_PROCESSES: u32 = 4 << 20;
/// A cgroup with more than this still charged to it (page cache, files in `/dev/shm`) is not used again.
const MAX_LEFTOVER_BYTES: u64 = 8 << 20;
const MAX_DENIED_DEVICES: usize = 1024;

/// The file and key of each of these numbers, on v1 and on v2.
pub const OOM_KILLS: [(&str, &str); 2] = [("memory.oom_control", "oom_kill"), ("memory.events", "oom_kill")];
pub const MEMORY_PEAK: [(&str, &str); 2] = [("memory.max_usage_in_bytes", ""), ("memory.peak", "")];
pub const MEMORY_LIMIT: [(&str, &str); 2] = [("memory.limit_in_bytes", ""), ("memory.max", "")];

/// A run's limits, in the form that is written.
#[derive(PartialEq, Eq)]
pub struct Shape {
    quota_cores: Option<u32>,
    binding: Option<Binding>,
    memory_bytes: Option<u64>,
    processes: Option<u32>,
    denied: Vec<Device>,
}

impl Shape {
    /// `usable_cores` is what the supervisor itself may use. A quota that high would limit nothing.
    pub fn of(limits: &Limits, usable_cores: u32) -> io::Result<Self> {
        let denied = devices_at(&limits.denied_devices)?;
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
    pub shape: Shape,
    /// The name of its folder.
    pub serial: u64,
    /// Its path for `PEERQ_CGROUP`. Where v1 hierarchies differ, it is the one that fences devices.
    pub name: String,
    v2: bool,
    dirs: Vec<PathBuf>,
    freezer: PathBuf,
    memory_dir: Option<PathBuf>,
    devices_dir: Option<PathBuf>,
    /// Open for a child to write itself into.
    entrances: Vec<File>,
    /// On v2 the processes live in a leaf, which leaves a container runtime free to make siblings for it.
    leaf: Option<File>,
    /// The folder that `name` names, whose link count shows whether anyone has made a cgroup in it.
    named: File,
    tasks: Counter,
    cpu: Counter,
    charged: Counter,
    oom_kills: Counter,
    /// The CPU counter at the end of the run before.
    cpu_before: u64,
    /// Something happened to it that the next run must not inherit.
    pub spoiled: bool,
}

/// What a child needs of its cgroup.
#[derive(Clone, Copy)]
pub struct Doorway<'a> {
    pub name: &'a str,
    pub entrances: &'a [File],
    pub birthplace: Option<BorrowedFd<'a>>,
}

impl Doorway<'_> {
    /// Moves the calling process in.
    pub fn enter(self) -> io::Result<()> {
        self.entrances.iter().try_for_each(|mut entrance| entrance.write_all(b"0"))
    }
}

impl Cgroup {
    pub fn create(tree: &Tree, serial: u64, shape: Shape) -> io::Result<Self> {
        Self::build(tree, serial, shape)
            .inspect_err(|_| tree.roots.iter().for_each(|r| files::remove(&r.dir.join(serial.to_string()))))
    }

    fn build(tree: &Tree, serial: u64, shape: Shape) -> io::Result<Self> {
        let label = &serial.to_string();
        let roots = tree.roots.iter().filter(|root| root.controllers.iter().any(|name| shape.needs(name)));
        let dirs: Vec<PathBuf> = roots.map(|root| root.dir.join(label)).collect();
        dirs.iter().try_for_each(|dir| make(dir))?;
        let dir = |controller| tree.root(controller).map(|root| root.dir.join(label));
        write_limits(&shape, tree.v2, dir)?;

        let open = |path: PathBuf| File::options().write(true).open(path);
        let (leaf, entrances) = if tree.v2 {
            let leaf = dirs[0].join("job");
            make(&leaf)?;
            (Some(File::open(&leaf)?), vec![open(leaf.join("cgroup.procs"))?])
        } else {
            // `cgroup.procs` takes a machine-wide lock, and can stall for milliseconds. `tasks` does not.
            (None, dirs.iter().map(|dir| open(dir.join("tasks"))).collect::<io::Result<_>>()?)
        };
        let named = tree.named();
        let counter = |controller, v1, v2| Counter::open(dir(controller).as_deref(), if tree.v2 { v2 } else { v1 });
        Ok(Self {
            shape,
            serial,
            name: named.name.join(label).to_string_lossy().into_owned(),
            v2: tree.v2,
            freezer: dirs[0].join(freezer_file(tree.v2)),
            dirs,
            memory_dir: dir("memory"),
            devices_dir: dir("devices"),
            entrances,
            leaf,
            named: File::open(named.dir.join(label))?,
            tasks: counter("pids", ("pids.current", ""), ("pids.current", "")),
            cpu: counter("cpuacct", ("cpuacct.usage", ""), ("cpu.stat", "usage_usec")),
            charged: counter("memory", ("memory.usage_in_bytes", ""), ("memory.current", "")),
            oom_kills: counter("memory", OOM_KILLS[0], OOM_KILLS[1]),
            cpu_before: 0,
            spoiled: false,
        })
    }

    pub fn doorway(&self) -> Doorway<'_> {
        Doorway { name: &self.name, entrances: &self.entrances, birthplace: self.leaf.as_ref().map(AsFd::as_fd) }
    }

    pub fn tracking(&self) -> Tracking {
        Tracking::Cgroup { name: self.name.clone(), freezer: self.freezer.clone() }
    }

    pub fn members(&self) -> Vec<Pid> {
        files::members(&self.dirs)
    }

    /// On v2 each call that denies something new adds a filter, of which the kernel allows a cgroup 64.
    pub fn deny_more(&mut self, paths: &[PathBuf]) -> io::Result<()> {
        let mut more = devices_at(paths)?;
        more.retain(|device| !self.shape.denied.contains(device));
        let Some(dir) = self.devices_dir.as_ref().filter(|_| !more.is_empty()) else { return Ok(()) };
        self.spoiled = true;
        deny(dir, self.v2, &more).map(|()| self.shape.denied.extend(more))
    }

    pub fn set_frozen(&mut self, frozen: bool) -> io::Result<()> {
        self.spoiled = true;
        files::set_frozen(&self.freezer, frozen)
    }

    /// Sends KILL to every process, and returns those that were there.
    pub fn kill(&mut self) -> Vec<Pid> {
        let plain = self.named.metadata().is_ok_and(|dir| dir.nlink() == 2 + u64::from(self.v2));
        if plain && self.tasks.read().map_or_else(|| self.members().is_empty(), |count| count == 0) {
            return Vec::new();
        }
        self.spoiled = true;
        files::kill(&self.dirs)
    }

    /// The CPU time since this was last called.
    pub fn take_cpu_time(&mut self) -> Option<Duration> {
        let total = self.cpu.read()?;
        let used = total.saturating_sub(std::mem::replace(&mut self.cpu_before, total));
        Some(if self.v2 { Duration::from_micros(used) } else { Duration::from_nanos(used) })
    }

    pub fn sample_memory(&self) -> Option<MemorySample> {
        sample_memory_in(self.memory_dir.as_ref()?, self.v2)
    }

    pub fn ran_out_of_memory(&mut self) -> bool {
        let killed = self.oom_kills.read().is_some_and(|kills| kills > 0);
        self.spoiled |= killed;
        killed
    }

    /// The kernel's peak, which counts page cache and earlier runs. Neither matters once the limit has been hit.
    pub fn charged_peak_bytes(&self) -> Option<u64> {
        Counter::open(self.memory_dir.as_deref(), MEMORY_PEAK[usize::from(self.v2)]).read()
    }

    pub fn is_reusable(&self) -> bool {
        let most = self.shape.memory_bytes.map_or(MAX_LEFTOVER_BYTES, |limit| MAX_LEFTOVER_BYTES.min(limit / 16));
        !self.spoiled && self.charged.read().is_none_or(|bytes| bytes <= most)
    }

    pub fn remove(self) {
        self.dirs.iter().for_each(|dir| files::remove(dir));
    }
}

pub fn freezer_file(v2: bool) -> &'static str {
    if v2 { "cgroup.freeze" } else { "freezer.state" }
}

pub fn sample_memory_in(dir: &Path, v2: bool) -> Option<MemorySample> {
    let text = fs::read_to_string(dir.join("memory.stat")).ok()?;
    let keys = if v2 { ["anon", "shmem", "file_mapped"] } else { ["total_rss", "total_shmem", "total_mapped_file"] };
    let [anonymous, shared, mapped] = keys.map(|key| files::number(&text, key));
    Some(MemorySample { held_bytes: anonymous? + shared.unwrap_or(0), mapped_bytes: mapped.unwrap_or(0) })
}

/// `dir` gives the cgroup's folder for a controller. A limit without one is skipped, as `Hello` has said.
fn write_limits(shape: &Shape, v2: bool, dir: impl Fn(&'static str) -> Option<PathBuf>) -> io::Result<()> {
    if let Some((bytes, dir)) = shape.memory_bytes.zip(dir("memory")) {
        limit_memory(&dir, v2, bytes)?;
    }
    if let Some((count, dir)) = shape.processes.zip(dir("pids")) {
        write(&dir.join("pids.max"), count)?;
    }
    if let Some((cores, dir)) = shape.quota_cores.zip(dir("cpu")) {
        let quota = u64::from(cores) * CPU_PERIOD_MICROS;
        if v2 {
            write(&dir.join("cpu.max"), format!("{quota} {CPU_PERIOD_MICROS}"))?;
        } else {
            write(&dir.join("cpu.cfs_quota_us"), quota)?;
        }
    }
    if let Some((binding, dir)) = shape.binding.as_ref().zip(dir("cpuset")) {
        for (name, numbers) in [("cpuset.cpus", &binding.cores), ("cpuset.mems", &binding.memory_nodes)] {
            if !numbers.is_empty() {
                write(&dir.join(name), numbers.iter().map(u32::to_string).collect::<Vec<_>>().join(","))?;
            }
        }
    }
    dir("devices").map_or(Ok(()), |dir| deny(&dir, v2, &shape.denied))
}

/// Sorted, and without those whose files do not exist.
pub fn devices_at(paths: &[PathBuf]) -> io::Result<Vec<Device>> {
    if paths.len() > MAX_DENIED_DEVICES {
        return Err(io::Error::other(format!("at most {MAX_DENIED_DEVICES} devices can be denied")));
    }
    let mut devices = Vec::new();
    for path in paths {
        devices.extend(Device::at(path).map_err(|e| context(format_args!("cannot deny {}", path.display()), e))?);
    }
    devices.sort_unstable();
    Ok(devices)
}

pub fn deny(dir: &Path, v2: bool, denied: &[Device]) -> io::Result<()> {
    if v2 && !denied.is_empty() {
        return devices::deny(&File::open(dir)?, denied).map_err(|error| context("cannot deny devices", error));
    }
    denied.iter().try_for_each(|device| write(&dir.join("devices.deny"), device.rule()))
}

fn limit_memory(dir: &Path, v2: bool, bytes: u64) -> io::Result<()> {
    // Each setting but the limit itself is missing from some kernels.
    let write_if_present = |name, value| if dir.join(name).exists() { write(&dir.join(name), value) } else { Ok(()) };
    if v2 {
        write(&dir.join("memory.max"), bytes)?;
        write_if_present("memory.swap.max", 0)?;
        write_if_present("memory.oom.group", 1)
    } else {
        write(&dir.join("memory.limit_in_bytes"), bytes)?;
        write_if_present("memory.memsw.limit_in_bytes", bytes)?;
        write_if_present("memory.swappiness", 0)
    }
}
