//! What holds a run's processes together: a cgroup where there are any, and otherwise the process tree.

mod cgroup;
mod devices;
mod files;
mod gauge;
mod login;
mod outside;
mod session;
mod tree;

use std::{
    collections::VecDeque,
    fs::{self, File},
    io,
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
    thread,
    time::Duration,
};

use cgroup::Shape;
pub use cgroup::{Cgroup, Doorway};
pub use gauge::{Gauge, Reading};
pub use login::LoginFence;
use nix::unistd::geteuid;
pub use outside::{CgroupRoots, Processes, activity};
use peerq_gossip::codec;
use serde::{Deserialize, Serialize};
pub use session::Leader;
use session::Process;
use tree::{Shortfall, Tree};

use crate::{
    home::Home,
    protocol::{Gap, Handle, Limits, MAX_CONTROL_FRAME_BYTES, Micros, RunId, Tracking},
    sys::{self, Pid, context},
};

/// Empty cgroups kept for later runs. Making one costs more than the rest of a start.
const MAX_POOLED: usize = 32;
/// How long killed processes get to die, before they count as unkillable. A large one takes a while to free its memory.
pub const KILL_PATIENCE: Duration = Duration::from_secs(3);
/// Pids cannot come full circle within this time.
const BRIEF_RUN: Duration = Duration::from_millis(250);

#[derive(Clone, Copy, Default)]
pub struct MemorySample {
    /// Anonymous and shared memory.
    pub held_bytes: u64,
    /// Mapped files, which a process's own peak counts although they are page cache.
    pub mapped_bytes: u64,
}

pub enum Fence {
    Cgroup(Box<Cgroup>),
    Session { leader: Leader, born: Micros, step_runners: Vec<Leader> },
}

impl Fence {
    pub fn cgroup(&mut self) -> Option<&mut Cgroup> {
        match self {
            Fence::Cgroup(cgroup) => Some(cgroup),
            Fence::Session { .. } => None,
        }
    }

    pub fn tracking(&self) -> Tracking {
        match self {
            Fence::Cgroup(cgroup) => cgroup.tracking(),
            Fence::Session { leader, step_runners, .. } => Tracking::Session {
                start_ticks: leader.start_ticks,
                step_runners: step_runners.iter().map(|it| (it.pid as u32, it.start_ticks)).collect(),
            },
        }
    }

    /// The roots of its trees of processes, where it has no cgroup.
    fn leaders(&self) -> Vec<Leader> {
        match self {
            Fence::Cgroup(_) => Vec::new(),
            Fence::Session { leader, step_runners, .. } => [&[*leader], &step_runners[..]].concat(),
        }
    }

    pub fn signal(&self, signal: i32) {
        self.signal_all_but(None, signal);
    }

    pub fn signal_all_but(&self, spared: Option<Pid>, signal: i32) {
        let members = match self {
            Fence::Cgroup(cgroup) => cgroup.members(),
            Fence::Session { .. } => session::members(&self.leaders()),
        };
        members.into_iter().filter(|&pid| Some(pid) != spared).for_each(|pid| sys::kill_as_one_of_all(pid, signal));
    }

    pub fn set_frozen(&mut self, frozen: bool) -> io::Result<()> {
        match self {
            Fence::Cgroup(cgroup) => return cgroup.set_frozen(frozen),
            Fence::Session { .. } if frozen => drop(session::stop(|| session::members(&self.leaders()))),
            Fence::Session { .. } => self.signal(libc::SIGCONT),
        }
        Ok(())
    }

    /// Sends KILL to every process, and returns those that were there. `known` tells the supervisor's own children.
    pub fn kill(&mut self, known: impl Fn(Pid) -> bool) -> Vec<Pid> {
        match self {
            Fence::Cgroup(cgroup) => cgroup.kill(),
            Fence::Session { leader, born, step_runners } => session::kill(|| {
                let mut left = leader.remains(sys::now() < sys::after(*born, BRIEF_RUN), &known);
                if !step_runners.is_empty() {
                    left.extend(session::members(step_runners));
                }
                left
            }),
        }
    }

    pub fn sample_memory(&self, first: Pid) -> Option<MemorySample> {
        match self {
            Fence::Cgroup(cgroup) => cgroup.sample_memory().or_else(|| session::sample_memory(&[Leader::of(first)])),
            Fence::Session { .. } => session::sample_memory(&self.leaders()),
        }
    }
}

/// What a successor needs in order to kill this supervisor's jobs.
#[derive(Default, Serialize, Deserialize)]
struct Record {
    /// The supervisor's name and the machine's boot. A record that was copied here, or outlived a reboot, is void.
    owner: String,
    cgroups: Vec<PathBuf>,
    leaders: Vec<Leader>,
}

impl Record {
    /// Kills all that is recorded, removes its cgroups, and returns what did not die.
    fn clear(&self, mark: &str) -> Vec<Pid> {
        let give_up = sys::from_now(KILL_PATIENCE);
        let mut left: Vec<Leader> = Vec::new();
        loop {
            let mut killed = files::kill(&self.cgroups);
            killed.extend(self.leaders.iter().flat_map(|leader| session::kill(|| leader.leftovers(mark))));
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
    tree: Option<Tree>,
    pool: VecDeque<Box<Cgroup>>,
    /// The last cgroup's label. Starting from the clock keeps clear of any that a predecessor could not remove.
    serial: u64,
    usable_cores: u32,
    record: Record,
    record_file: File,
    survivors: Vec<Leader>,
    /// The entry in a job's environment that marks it as ours, where no cgroup does.
    pub mark: String,
}

impl Fences {
    /// Kills what a predecessor left, and then finds out what can be enforced.
    pub fn open(home: &Home) -> io::Result<Self> {
        let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
        let (owner, mark) = (format!("{} {boot}", home.name), format!("PEERQ_SUPERVISOR={}", home.name));
        let mut record_file =
            File::options().read(true).write(true).create(true).truncate(false).open(home.path("fences"))?;
        let earlier = codec::read_frame::<Record>(&mut record_file, MAX_CONTROL_FRAME_BYTES).ok();
        let survivors = earlier.filter(|record| record.owner == owner).map(|record| record.clear(&mark));
        let tree = Tree::plant(&home.name);
        let fences = Self {
            record: Record { owner, cgroups: tree.as_ref().map(Tree::dirs).unwrap_or_default(), leaders: Vec::new() },
            tree,
            pool: VecDeque::new(),
            serial: sys::now(),
            usable_cores: thread::available_parallelism().map_or(1, |cores| cores.get() as u32),
            record_file,
            survivors: survivors.into_iter().flatten().map(Leader::of).collect(),
            mark,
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

    pub fn cgroup_roots(&self) -> Option<CgroupRoots> {
        self.tree.as_ref().map(CgroupRoots::of)
    }

    pub fn has(&self, controller: &str) -> bool {
        self.tree.as_ref().is_some_and(|tree| tree.root(controller).is_some())
    }

    pub fn not_enforced(&self) -> Vec<Gap> {
        let is_root = geteuid().is_root();
        let no_cgroup = Shortfall {
            cause: "no cgroup is writable",
            remedy: if is_root {
                "mount /sys/fs/cgroup writable; a container needs a cgroup of its own for that"
            } else {
                "run `peerq up` as root, or in a unit with Delegate=yes (which fences all but GPUs)"
            },
        };
        let no_filter = Shortfall {
            cause: "the kernel refuses the device filter",
            remedy: if is_root {
                "use a kernel with CONFIG_CGROUP_BPF, and allow the node bpf() and CAP_SYS_ADMIN"
            } else {
                "run `peerq up` as root"
            },
        };
        let gaps = [
            ("devices", "A job can open GPUs that it was not given."),
            ("memory", "Memory limits are not enforced."),
            ("pids", "The number of processes is not limited."),
            ("cpu", "A job that is not bound to cores can use more than its share."),
            ("cpuset", "A job can leave the cores that it is bound to, and its memory is not bound."),
            ("freezer", "Jobs are followed through the process tree and frozen with STOP, which a job can undo."),
        ];
        let describe = |(controller, what): (&str, &str)| {
            let Shortfall { cause, remedy } = match &self.tree {
                None => no_cgroup,
                Some(tree) if tree.v2 && controller == "devices" => no_filter,
                Some(tree) => tree.shortfall,
            };
            Gap { what: what.into(), cause: cause.into(), remedy: remedy.into(), in_cgroups: true }
        };
        gaps.into_iter().filter(|(controller, _)| !self.has(controller)).map(describe).collect()
    }

    /// A cgroup with these limits, or `None` where there are no cgroups.
    pub fn cgroup_for(&mut self, limits: &Limits) -> io::Result<Option<Box<Cgroup>>> {
        let Some(tree) = &self.tree else { return Ok(None) };
        let shape = Shape::of(limits, self.usable_cores)?;
        if let Some(index) = self.pool.iter().rposition(|cgroup| cgroup.shape == shape) {
            return Ok(self.pool.remove(index));
        }
        self.serial += 1;
        Ok(Some(Box::new(Cgroup::create(tree, self.serial, shape)?)))
    }

    /// Starts to follow a child that has no cgroup.
    pub fn session_of(&mut self, pid: Pid) -> Fence {
        Fence::Session { leader: self.note_leader(pid), born: sys::now(), step_runners: Vec::new() }
    }

    /// Makes `pids` the step runners of a fence. Returns false for a cgroup, which needs no telling.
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
        self.record.clear(&self.mark);
    }
}

/// The living processes that descend from this one, parents first.
pub fn descendants() -> Vec<Pid> {
    let this = std::process::id() as Pid;
    Leader::of(this).members().into_iter().filter(|&pid| pid != this).collect()
}

pub fn kill_descendants() {
    session::kill(descendants);
}

fn leaders_of(handle: &Handle) -> Vec<Leader> {
    let Tracking::Session { start_ticks, step_runners } = &handle.tracking else { return Vec::new() };
    let all = step_runners.iter().copied().chain([(handle.pid, *start_ticks)]);
    all.map(|(pid, start_ticks)| Leader { pid: pid as Pid, start_ticks }).collect()
}

pub fn freeze_from_outside(handle: &Handle) -> io::Result<()> {
    match handle.tracking {
        Tracking::Cgroup { ref freezer, .. } => match files::set_frozen(freezer, true) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            other => other,
        },
        Tracking::Session { .. } => {
            session::stop(|| session::members(&leaders_of(handle)));
            Ok(())
        }
    }
}

pub fn run_of<'a>(pid: u32, runs: impl IntoIterator<Item = (RunId, &'a Handle)>) -> Option<RunId> {
    let cgroups = cgroups_rs::fs::cgroup::get_cgroups_relative_paths_by_pid(pid).unwrap_or_default();
    let lineage = std::cell::LazyCell::new(|| Process::lineage(pid as Pid).collect::<Vec<_>>());
    let holds = |handle: &Handle| match handle.tracking {
        Tracking::Cgroup { ref name, .. } => cgroups.values().any(|path| Path::new(path).starts_with(name)),
        Tracking::Session { .. } => leaders_of(handle).iter().any(|leader| lineage.iter().any(|p| leader.is(p))),
    };
    runs.into_iter().find(|(_, handle)| holds(handle)).map(|(run, _)| run)
}
