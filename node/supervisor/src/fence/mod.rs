//! What holds a run's processes together: a cgroup where there are any, and otherwise the process tree.

mod cgroup;
mod devices;
pub mod files;
mod hierarchy;
mod login;
pub mod process_tree;
mod usage;

use std::{
    collections::VecDeque,
    fs::{self, File},
    io,
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
    thread,
    time::Duration,
};

use cgroup::CgroupLimits;
pub use cgroup::{Cgroup, CgroupTarget};
use hierarchy::{Hierarchies, MissingController};
pub use login::LoginFence;
use nix::unistd::geteuid;
use peerq_gossip::codec;
use serde::{Deserialize, Serialize};
pub use usage::{UsageSample, UsageSampler, activity};

use crate::{
    error::context,
    process::MemorySample,
    protocol::{CgroupPaths, Handle, Leader, Limitation, Limits, MAX_CONTROL_FRAME_BYTES, Micros, RunId, Tracking},
    state_dir::StateDir,
    sys::{self, Pid},
};

/// Empty cgroups kept for later runs. Making one costs more than the rest of a start.
const MAX_POOLED: usize = 32;
/// How long killed processes get to die, before they count as unkillable. A large one takes a while to free its memory.
pub const KILL_TIMEOUT: Duration = Duration::from_secs(3);
/// Pids cannot wrap around within this time.
const BRIEF_RUN: Duration = Duration::from_millis(250);

pub enum Fence {
    Cgroup(Box<Cgroup>),
    Session { leader: Leader, born: Micros, step_runners: Vec<Leader> },
}

impl Fence {
    pub fn cgroup_target(&self) -> Option<CgroupTarget<'_>> {
        if let Fence::Cgroup(cgroup) = self { Some(cgroup.cgroup_target()) } else { None }
    }

    pub fn tracking(&self) -> Tracking {
        match self {
            Fence::Cgroup(cgroup) => Tracking::Cgroup(cgroup.paths.clone()),
            Fence::Session { leader, step_runners, .. } => Tracking::Session([&step_runners[..], &[*leader]].concat()),
        }
    }

    pub fn members(&self) -> Vec<Pid> {
        match self {
            Fence::Cgroup(cgroup) => cgroup.members(),
            Fence::Session { leader, step_runners, .. } => {
                process_tree::members(&[&[*leader], &step_runners[..]].concat())
            }
        }
    }

    pub fn signal(&self, signal: i32) {
        self.members().into_iter().for_each(|pid| sys::kill_marked_for_all(pid, signal));
    }

    pub fn set_frozen(&mut self, frozen: bool) -> io::Result<()> {
        match self {
            Fence::Cgroup(cgroup) => return cgroup.set_frozen(frozen),
            Fence::Session { .. } if frozen => drop(process_tree::stop(|| self.members())),
            Fence::Session { .. } => self.signal(libc::SIGCONT),
        }
        Ok(())
    }

    /// Sends KILL to every process, and returns those that were there. `known` tells the supervisor's own children.
    pub fn kill(&mut self, known: impl Fn(Pid) -> bool) -> Vec<Pid> {
        match self {
            Fence::Cgroup(cgroup) => cgroup.kill(),
            Fence::Session { .. } => process_tree::kill(|| self.left(&known)),
        }
    }

    /// As [`Self::members`], and with those that have outlived the first process.
    pub fn left(&self, known: impl Fn(Pid) -> bool) -> Vec<Pid> {
        let Fence::Session { leader, born, step_runners } = self else { return self.members() };
        let mut left = leader.members_and_orphans(sys::now() < sys::after(*born, BRIEF_RUN), known);
        if !step_runners.is_empty() {
            left.extend(process_tree::members(step_runners));
        }
        left
    }

    pub fn sample_memory(&self, first: Pid) -> Option<MemorySample> {
        match self {
            Fence::Cgroup(cgroup) => {
                cgroup.paths.sample_memory().or_else(|| process_tree::memory_of(Leader::of(first).members()))
            }
            Fence::Session { .. } => process_tree::memory_of(self.members()),
        }
    }
}

/// What a successor needs in order to kill this supervisor's jobs.
#[derive(Serialize, Deserialize)]
struct Record {
    /// The supervisor's name and the machine's boot. A record that was copied here, or outlived a reboot, is void.
    owner: String,
    cgroups: Vec<PathBuf>,
    leaders: Vec<Leader>,
}

impl Record {
    /// Kills all that is recorded, removes its cgroups, and returns what did not die.
    fn clear(&self, env_marker: &str) -> Vec<Pid> {
        let give_up = sys::from_now(KILL_TIMEOUT);
        let mut left: Vec<Leader> = Vec::new();
        loop {
            let mut killed = files::kill(&self.cgroups);
            killed
                .extend(self.leaders.iter().flat_map(|leader| process_tree::kill(|| leader.left_by_crash(env_marker))));
            // A dying process may have lost its place in the tree, so each is followed by itself.
            killed.extend(left.iter().flat_map(|process| process.members()));
            killed.sort_unstable();
            killed.dedup();
            if killed.is_empty() || sys::now() > give_up {
                self.cgroups.iter().for_each(|dir| files::remove(dir));
                return killed;
            }
            left = killed.into_iter().map(Leader::of).collect();
            thread::sleep(Duration::from_millis(5));
        }
    }
}

/// Hands out fences, and takes them back.
pub struct Fences {
    hierarchies: Option<Hierarchies>,
    pool: VecDeque<Box<Cgroup>>,
    /// The last cgroup's label. Starting from the clock keeps clear of any that a predecessor could not remove.
    serial: u64,
    usable_cores: u32,
    record: Record,
    record_file: File,
    survivors: Vec<Leader>,
    /// The entry in a job's environment that marks it as ours, where no cgroup does.
    pub env_marker: String,
}

impl Fences {
    /// Kills what a predecessor left, and then finds out what can be enforced.
    pub fn open(state_dir: &StateDir) -> io::Result<Self> {
        let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
        let (owner, env_marker) =
            (format!("{} {boot}", state_dir.name), format!("PEERQ_SUPERVISOR={}", state_dir.name));
        let mut record_file =
            File::options().read(true).write(true).create(true).truncate(false).open(state_dir.path("fences"))?;
        let earlier = codec::read_frame::<Record>(&mut record_file, MAX_CONTROL_FRAME_BYTES).ok();
        let survivors = earlier.filter(|record| record.owner == owner).map(|record| record.clear(&env_marker));
        let hierarchies = Hierarchies::create(&state_dir.name);
        let cgroups = hierarchies.iter().flat_map(|it| &it.roots).map(|root| root.dir.clone()).collect();
        let fences = Self {
            record: Record { owner, cgroups, leaders: Vec::new() },
            hierarchies,
            pool: VecDeque::new(),
            serial: sys::now(),
            usable_cores: thread::available_parallelism().map_or(1, |cores| cores.get() as u32),
            record_file,
            survivors: survivors.into_iter().flatten().map(Leader::of).collect(),
            env_marker,
        };
        fences.write_record().inspect_err(|_| fences.close())?;
        Ok(fences)
    }

    /// Overwrites in place, which is far cheaper than a file per run. The frame's length hides an older, longer tail.
    fn write_record(&self) -> io::Result<()> {
        let written = self.record_file.write_all_at(&codec::frame(&self.record), 0);
        written.map_err(|error| context("cannot write to the supervisor's folder", error))
    }

    pub fn survivors(&self) -> Vec<u32> {
        self.survivors.iter().filter(|process| !process.members().is_empty()).map(|p| p.pid as u32).collect()
    }

    pub fn cgroup_roots(&self) -> Option<CgroupPaths> {
        self.hierarchies.as_ref().map(Hierarchies::paths)
    }

    pub fn has(&self, controller: &str) -> bool {
        self.hierarchies.as_ref().is_some_and(|hierarchies| hierarchies.root(controller).is_some())
    }

    pub fn not_enforced(&self) -> Vec<Limitation> {
        let is_root = geteuid().is_root();
        let no_cgroup = MissingController {
            cause: "no cgroup is writable",
            remedy: if is_root {
                "mount /sys/fs/cgroup writable; a container needs a cgroup of its own for that"
            } else {
                "run `peerq up` as root, or in a unit with Delegate=yes (which enforces every limit except access to GPUs)"
            },
        };
        let no_filter = MissingController {
            cause: "the kernel refuses the device filter",
            remedy: if is_root {
                "use a kernel with CONFIG_CGROUP_BPF, and allow the node bpf() and CAP_SYS_ADMIN"
            } else {
                "run `peerq up` as root"
            },
        };
        let limitations = [
            ("devices", "A job can open GPUs that it was not given."),
            ("memory", "Memory limits are not enforced."),
            ("pids", "The number of processes is not limited."),
            ("cpu", "A job that is not bound to cores can use more than its share."),
            ("cpuset", "A job can leave the cores that it is bound to, and its memory is not bound."),
            ("freezer", "Jobs are followed through the process tree and frozen with STOP, which a job can undo."),
        ];
        let describe = |(controller, what): (&str, &str)| {
            let MissingController { cause, remedy } = match &self.hierarchies {
                None => no_cgroup,
                Some(hierarchies) if hierarchies.v2 && controller == "devices" => no_filter,
                Some(hierarchies) => hierarchies.why_missing,
            };
            Limitation { what: what.into(), cause: cause.into(), remedy: remedy.into(), in_cgroups: true }
        };
        limitations.into_iter().filter(|(controller, _)| !self.has(controller)).map(describe).collect()
    }

    /// A cgroup with these limits, or `None` where there are no cgroups.
    pub fn cgroup_for(&mut self, limits: &Limits) -> io::Result<Option<Box<Cgroup>>> {
        let Some(hierarchies) = &self.hierarchies else { return Ok(None) };
        let settings = CgroupLimits::of(limits, self.usable_cores)?;
        if let Some(index) = self.pool.iter().rposition(|cgroup| cgroup.settings == settings) {
            return Ok(self.pool.remove(index));
        }
        self.serial += 1;
        Ok(Some(Box::new(Cgroup::create(hierarchies, self.serial, settings)?)))
    }

    /// Starts to follow a child that has no cgroup.
    pub fn session_of(&mut self, pid: Pid) -> Fence {
        Fence::Session { leader: self.note_leader(pid), born: sys::now(), step_runners: Vec::new() }
    }

    /// Makes `pids` the step runners of a fence. Returns false for a cgroup, which tracks them by itself.
    pub fn follow(&mut self, fence: &mut Fence, pids: &[Pid]) -> bool {
        let Fence::Session { step_runners, .. } = fence else { return false };
        for gone in step_runners.extract_if(.., |step_runner| !pids.contains(&step_runner.pid)) {
            self.record.leaders.retain(|other| *other != gone);
        }
        for &pid in pids {
            if step_runners.iter().all(|step_runner| step_runner.pid != pid) {
                step_runners.push(self.note_leader(pid));
            }
        }
        true
    }

    fn note_leader(&mut self, pid: Pid) -> Leader {
        let leader = Leader::of(pid);
        self.record.leaders.push(leader);
        if let Err(error) = self.write_record() {
            sys::log(format_args!("process {pid} would outlive a crash of the supervisor: {error}"));
        }
        leader
    }

    /// Takes back a fence that has no process left.
    pub fn give_back(&mut self, fence: Fence) {
        match fence {
            Fence::Cgroup(cgroup) if cgroup.is_reusable() => {
                self.pool.push_back(cgroup);
                if self.pool.len() > MAX_POOLED {
                    self.pool.pop_front().into_iter().for_each(|oldest| oldest.remove());
                }
            }
            Fence::Cgroup(cgroup) => cgroup.remove(),
            // The file keeps it until the next start, which is harmless.
            Fence::Session { leader, .. } => self.record.leaders.retain(|other| *other != leader),
        }
    }

    /// Kills every job and removes every cgroup.
    pub fn close(&self) {
        self.record.clear(&self.env_marker);
    }
}

/// Freezes a run without the supervisor, for when that is stalled.
///
/// Call it only once the last deadline sent for the run has passed, and before sending `Forget`. The next `Extend`
/// with a deadline ahead then thaws it.
pub fn freeze(handle: &Handle) -> io::Result<()> {
    match &handle.tracking {
        Tracking::Session(leaders) => drop(process_tree::stop(|| process_tree::members(leaders))),
        Tracking::Cgroup(paths) => match paths.set_frozen(true) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            frozen => frozen?,
        },
    }
    Ok(())
}

/// Tells which of `runs` the process `pid` belongs to. A container started under `PEERQ_CGROUP` counts.
pub fn run_of<'a>(pid: u32, runs: impl IntoIterator<Item = (RunId, &'a Handle)>) -> Option<RunId> {
    let cgroups = cgroups_rs::fs::cgroup::get_cgroups_relative_paths_by_pid(pid).unwrap_or_default();
    let ancestry = std::cell::LazyCell::new(|| process_tree::ancestry(pid as Pid).collect::<Vec<_>>());
    let holds = |handle: &Handle| match &handle.tracking {
        Tracking::Cgroup(paths) => cgroups.values().any(|path| Path::new(path).starts_with(&paths.name)),
        Tracking::Session(leaders) => leaders.iter().any(|leader| ancestry.iter().any(|p| leader.is(p))),
    };
    runs.into_iter().find(|(_, handle)| holds(handle)).map(|(run, _)| run)
}
