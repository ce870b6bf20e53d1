//! Reaching a run's processes from the daemon, by what the run table says of them.

use std::{
    fs, io,
    path::{Path, PathBuf},
    sync::atomic::Ordering::SeqCst,
};

use serde::{Deserialize, Serialize};

use super::{
    cgroup::{MEMORY_LIMIT, MEMORY_PEAK, OOM_KILLS, freezer_file},
    files::{self, Counter},
    gauge::stat_fields,
    session::{self, Leader, Process},
    tree::Tree,
};
use crate::{
    process,
    protocol::{Handle, Status, Tracking},
    sys::{self, Pid},
    table::Slot,
};

/// What turns the label of a run's cgroup into its paths.
#[derive(Serialize, Deserialize)]
pub struct CgroupRoots {
    v2: bool,
    name: PathBuf,
    freezer: PathBuf,
    memory: Option<PathBuf>,
}

impl CgroupRoots {
    pub(super) fn of(tree: &Tree) -> Self {
        let memory = tree.root("memory").map(|root| root.dir.clone());
        Self { v2: tree.v2, name: tree.named().name.clone(), freezer: tree.roots[0].dir.clone(), memory }
    }
}

/// The processes of one run of a stalled supervisor.
pub struct Processes<'a> {
    pub supervisor: Pid,
    pub cgroups: Option<&'a CgroupRoots>,
    pub slot: &'a Slot,
    /// Without cgroups, those that were seen earlier. One that has left its session is found no other way once its
    /// parent has gone.
    pub seen: &'a mut Vec<Leader>,
}

impl Processes<'_> {
    pub fn handle(&self) -> Handle {
        let pid = self.first();
        let tracking = match self.cgroups {
            Some(roots) => Tracking::Cgroup {
                name: self.beneath(&roots.name).to_string_lossy().into(),
                freezer: self.freezer(roots),
            },
            None => Tracking::Session {
                start_ticks: Leader::of(pid).start_ticks,
                step_runners: self.slot.step_runners().map(|pid| (pid as u32, Leader::of(pid).start_ticks)).collect(),
            },
        };
        Handle { pid: pid as u32, tracking }
    }

    pub fn first(&self) -> Pid {
        self.slot.pid.load(SeqCst)
    }

    /// Nobody reaps a stalled supervisor's children, so their process ids are not used again.
    pub fn is_first_alive(&self) -> bool {
        self.unreaped_first().is_some_and(|process| !process.dead)
    }

    /// How the first process ended. `None` if the kernel does not tell this user.
    pub fn status(&self) -> Option<Status> {
        const EXIT_CODE_FIELD: usize = 49;
        self.slot.status().or_else(|| {
            let dir = format!("/proc/{}", self.unreaped_first().filter(|process| process.dead)?.pid);
            // Without the right to trace it the field reads 0, and this link is refused instead of missing.
            fs::read_link(format!("{dir}/cwd")).err().filter(|error| error.kind() == io::ErrorKind::NotFound)?;
            let raw = stat_fields(&format!("{dir}/stat"), |mut fields| fields.nth(EXIT_CODE_FIELD)?.parse().ok())?;
            Some(process::status_of(raw))
        })
    }

    pub fn ran_out_of_memory(&self) -> bool {
        self.read_memory(OOM_KILLS).is_some_and(|kills| kills > 0)
    }

    pub fn memory_limit_and_peak(&self) -> (Option<u64>, Option<u64>) {
        (self.read_memory(MEMORY_LIMIT), self.read_memory(MEMORY_PEAK))
    }

    fn read_memory(&self, places: [(&str, &'static str); 2]) -> Option<u64> {
        let roots = self.cgroups?;
        Counter::open(Some(&self.beneath(roots.memory.as_ref()?)), places[usize::from(roots.v2)]).read()
    }

    pub fn members(&mut self) -> Vec<Pid> {
        let pids = self.list();
        if self.cgroups.is_none() {
            *self.seen = pids.iter().copied().map(Leader::of).collect();
        }
        pids
    }

    pub fn set_frozen(&mut self, frozen: bool) -> io::Result<()> {
        match self.cgroups {
            Some(roots) => return files::set_frozen(&self.freezer(roots), frozen),
            None if frozen => drop(session::stop(|| self.list())),
            None => self.list().into_iter().for_each(|pid| sys::kill(pid, libc::SIGCONT)),
        }
        Ok(())
    }

    /// Sends KILL to every process, and returns whether there was any.
    pub fn kill(&mut self) -> bool {
        // It may not have entered the cgroup yet.
        let is_first_alive = self.is_first_alive();
        let killed = match self.cgroups {
            Some(_) if self.slot.cgroup.load(SeqCst) == 0 => Vec::new(),
            Some(roots) => files::kill(&[self.beneath(&roots.freezer)]),
            None => {
                self.members();
                session::kill(|| self.list())
            }
        };
        if is_first_alive {
            sys::kill(self.first(), libc::SIGKILL);
        }
        is_first_alive || !killed.is_empty()
    }

    fn list(&self) -> Vec<Pid> {
        if let Some(roots) = self.cgroups {
            return files::members(&[self.beneath(&roots.freezer)]);
        }
        let leaders: Vec<Pid> = self.slot.step_runners().chain([self.first()]).filter(|&pid| pid != 0).collect();
        session::descendants(sys::numbered_entries("/proc"), |process| {
            let is_of_a_leader = leaders.contains(&process.pid) || leaders.contains(&process.session);
            (process.parent == self.supervisor && is_of_a_leader) || self.seen.iter().any(|seen| seen.is(process))
        })
    }

    fn unreaped_first(&self) -> Option<Process> {
        Process::read(self.first()).filter(|process| process.parent == self.supervisor && self.slot.status().is_none())
    }

    fn freezer(&self, roots: &CgroupRoots) -> PathBuf {
        self.beneath(&roots.freezer).join(freezer_file(roots.v2))
    }

    fn beneath(&self, root: &Path) -> PathBuf {
        root.join(self.slot.cgroup.load(SeqCst).to_string())
    }
}

/// Whether a process is running or waiting for a core, and the CPU time that it has used, in ticks.
pub fn activity(pid: u32) -> (bool, u64) {
    stat_fields(&format!("/proc/{pid}/stat"), |mut fields| {
        let is_runnable = fields.next() == Some("R");
        (is_runnable, fields.skip(10).take(2).filter_map(|field| field.parse::<u64>().ok()).sum())
    })
}
