//! Reaching a run's processes from the daemon, by what the run table says of them.

use std::{fs, io, sync::atomic::Ordering::SeqCst};

use procfs::process::Stat;

use crate::{
    fence::files::{self, Counter},
    fence::process_tree::{self, is_dead},
    process,
    protocol::{CgroupPaths, Handle, Leader, Status, Tracking},
    sys::{self, Pid},
    table::Slot,
};

/// The processes of one run of a stalled supervisor.
pub struct Processes<'a> {
    pub supervisor: Pid,
    pub cgroups: Option<&'a CgroupPaths>,
    pub slot: &'a Slot,
    /// Without cgroups, those that were seen earlier. One that has left its session is found no other way once its
    /// parent has gone.
    pub seen: &'a mut Vec<Leader>,
}

impl Processes<'_> {
    pub fn handle(&self) -> Handle {
        let session = || Tracking::Session(self.slot.step_runners().chain([self.first()]).map(Leader::of).collect());
        Handle { pid: self.first() as u32, tracking: self.cgroup().map_or_else(session, Tracking::Cgroup) }
    }

    pub fn cgroup(&self) -> Option<CgroupPaths> {
        Some(self.cgroups?.child(self.slot.cgroup.load(SeqCst)))
    }

    pub fn first(&self) -> Pid {
        self.slot.pid.load(SeqCst)
    }

    /// Nobody reaps a stalled supervisor's children, so their process ids are not used again.
    pub fn is_first_alive(&self) -> bool {
        self.unreaped_first().is_some_and(|process| !is_dead(&process))
    }

    /// How the first process ended. `None` if the kernel does not tell this user.
    pub fn status(&self) -> Option<Status> {
        self.slot.status().or_else(|| {
            let zombie = self.unreaped_first().filter(is_dead)?;
            // Without the right to trace it the exit code reads 0, and this link is refused instead of missing.
            let cwd = fs::read_link(format!("/proc/{}/cwd", zombie.pid));
            cwd.err().filter(|error| error.kind() == io::ErrorKind::NotFound)?;
            zombie.exit_code.map(process::status_of)
        })
    }

    pub fn ran_out_of_memory(&self) -> bool {
        self.cgroup().is_some_and(|it| Counter::open(it.memory.as_deref(), it.v2, files::OOM_KILLS).read() > Some(0))
    }

    pub fn members(&mut self) -> Vec<Pid> {
        let pids = self.list();
        if self.cgroups.is_none() {
            *self.seen = pids.iter().copied().map(Leader::of).collect();
        }
        pids
    }

    pub fn set_frozen(&mut self, frozen: bool) -> io::Result<()> {
        match self.cgroup() {
            Some(cgroup) => return cgroup.set_frozen(frozen),
            None if frozen => drop(process_tree::stop(|| self.list())),
            None => self.list().into_iter().for_each(|pid| sys::kill(pid, libc::SIGCONT)),
        }
        Ok(())
    }

    /// Sends KILL to every process, and returns whether there was any.
    pub fn kill(&mut self) -> bool {
        // It may not have entered the cgroup yet.
        let is_first_alive = self.is_first_alive();
        let killed = match (self.cgroups, self.slot.cgroup.load(SeqCst)) {
            (Some(_), 0) => Vec::new(),
            (Some(roots), serial) => files::kill(&[roots.child(serial).freezer]),
            (None, _) => {
                self.members();
                process_tree::kill(|| self.list())
            }
        };
        if is_first_alive {
            sys::kill(self.first(), libc::SIGKILL);
        }
        is_first_alive || !killed.is_empty()
    }

    fn list(&self) -> Vec<Pid> {
        if let Some(cgroup) = self.cgroup() {
            return files::members(&[cgroup.freezer]);
        }
        let leaders: Vec<Pid> = self.slot.step_runners().chain([self.first()]).filter(|&pid| pid != 0).collect();
        process_tree::descendants(sys::numbered_entries("/proc"), |process| {
            let is_of_a_leader = leaders.contains(&process.pid) || leaders.contains(&process.session);
            (process.ppid == self.supervisor && is_of_a_leader) || self.seen.iter().any(|seen| seen.is(process))
        })
    }

    fn unreaped_first(&self) -> Option<Stat> {
        process_tree::stat(self.first())
            .filter(|process| process.ppid == self.supervisor && self.slot.status().is_none())
    }
}
