//! Following a run without cgroups, through the process tree.
//!
//! The run's first process is a subreaper, so while it lives even a detached child descends from it. When it exits they
//! fall to the supervisor, where they are the children that it did not start.

use std::{collections::HashSet, fs, iter, path::Path, sync::LazyLock};

use nix::{
    errno::Errno,
    sys::wait::{Id, WaitPidFlag, waitid},
};
use serde::{Deserialize, Serialize};

use super::MemorySample;
use crate::sys::{self, Pid};

/// A chain of parents is followed no further, in case it changes into a loop while it is read.
const MAX_LINEAGE: usize = 4096;
/// A job may fork while it is being stopped, so its processes are listed again up to this many times.
const MAX_STOP_ROUNDS: usize = 16;
/// Past this many pids, listing the processes is cheaper than asking after each.
const MAX_PROBES: Pid = 1024;

pub struct Process {
    pub pid: Pid,
    pub parent: Pid,
    pub session: Pid,
    start_ticks: u64,
    pub dead: bool,
}

impl Process {
    pub fn read(pid: Pid) -> Option<Self> {
        Self::parse(pid, &fs::read(format!("/proc/{pid}/stat")).ok()?)
    }

    fn parse(pid: Pid, stat: &[u8]) -> Option<Self> {
        // The name, in brackets, may hold any bytes.
        let after_name = stat.rsplit(|&byte| byte == b')').next()?;
        let fields: Vec<&str> = str::from_utf8(after_name).ok()?.split_whitespace().take(20).collect();
        let &[state, parent, _, session, .., threads, _, start] = fields.as_slice() else { return None };
        // A process whose main thread has left shows as a zombie while its other threads run.
        let dead = matches!(state, "Z" | "X") && matches!(threads, "0" | "1");
        Some(Self {
            pid,
            parent: parent.parse().ok()?,
            session: session.parse().ok()?,
            start_ticks: start.parse().ok()?,
            dead,
        })
    }

    /// A process and its forebears.
    pub fn lineage(pid: Pid) -> impl Iterator<Item = Self> {
        iter::successors(Self::read(pid), |process| Self::read(process.parent)).take(MAX_LINEAGE)
    }
}

/// A run's first process.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Leader {
    pub pid: Pid,
    pub start_ticks: u64,
}

impl Leader {
    pub fn of(pid: Pid) -> Self {
        Self { pid, start_ticks: Process::read(pid).map_or(0, |process| process.start_ticks) }
    }

    pub fn is(self, process: &Process) -> bool {
        (self.pid, self.start_ticks) == (process.pid, process.start_ticks)
    }

    /// The first process and all that descends from it, parents first. It is nothing if the pid has been reused.
    pub fn members(self) -> Vec<Pid> {
        members(&[self])
    }

    /// The members and the orphans that the supervisor has taken over, which are its children that are not `known`.
    /// A `brief` run's orphans have pids handed out since its own, so asking after those few mostly spares a search.
    pub fn remains(self, brief: bool, known: impl Fn(Pid) -> bool) -> Vec<Pid> {
        let newest = || fs::read_to_string("/proc/loadavg").ok()?.split_whitespace().last()?.parse::<Pid>().ok();
        let is_left = |pid| (pid == self.pid || !known(pid)) && is_child(pid);
        let is_clean =
            |newest: Pid| (0..MAX_PROBES).contains(&(newest - self.pid)) && !(self.pid..=newest).any(is_left);
        if brief && newest().is_some_and(is_clean) {
            return Vec::new();
        }
        let mut pids = sys::numbered_entries("/proc");
        pids.retain(|&pid| pid == self.pid || !known(pid));
        let me = std::process::id() as Pid;
        descendants(pids, |process| process.parent == me && process.start_ticks >= self.start_ticks)
    }

    /// What a dead supervisor left of this run. Once the first process is gone its pid proves nothing, so a process of
    /// that session must also have `mark` in its environment.
    pub fn leftovers(self, mark: &str) -> Vec<Pid> {
        let marked = |pid| {
            let environment = fs::read(format!("/proc/{pid}/environ")).unwrap_or_default();
            environment.split(|&byte| byte == 0).any(|entry| entry == mark.as_bytes())
        };
        descendants(sys::numbered_entries("/proc"), |p| self.is(p) || p.session == self.pid && marked(p.pid))
    }
}

/// The members of all of `leaders`, parents first.
pub fn members(leaders: &[Leader]) -> Vec<Pid> {
    descendants(sys::numbered_entries("/proc"), |process| leaders.iter().any(|leader| leader.is(process)))
}

/// Like [`members`], but fresh enough to hold a short command, as it spares a search of every process. The kernel's lists
/// of children can skip one while a sibling exits, so it will not do for signals.
pub fn glimpse(leaders: &[Leader]) -> Vec<Pid> {
    static LISTS_CHILDREN: LazyLock<bool> = LazyLock::new(|| Path::new("/proc/thread-self/children").exists());
    if !*LISTS_CHILDREN {
        return members(leaders);
    }
    let is_there = |leader: &&Leader| Process::read(leader.pid).is_some_and(|it| leader.is(&it) && !it.dead);
    let mut found: Vec<Pid> = leaders.iter().filter(is_there).map(|leader| leader.pid).collect();
    let (mut seen, mut searched): (HashSet<Pid>, _) = (found.iter().copied().collect(), 0);
    while let Some(&parent) = found.get(searched) {
        searched += 1;
        for thread in sys::numbered_entries(&format!("/proc/{parent}/task")) {
            let children = fs::read_to_string(format!("/proc/{parent}/task/{thread}/children")).unwrap_or_default();
            found
                .extend(children.split_whitespace().filter_map(|pid| pid.parse().ok()).filter(|&pid| seen.insert(pid)));
        }
    }
    found
}

pub fn sample_memory(leaders: &[Leader]) -> Option<MemorySample> {
    memory_of(members(leaders))
}

pub fn memory_of(pids: Vec<Pid>) -> Option<MemorySample> {
    let samples = pids.into_iter().filter_map(|pid| {
        let status = String::from_utf8_lossy(&fs::read(format!("/proc/{pid}/status")).ok()?).into_owned();
        let bytes = |key| {
            let kibibytes = status.lines().find_map(|line| line.strip_prefix(key))?.split_whitespace().next()?;
            Some(kibibytes.parse::<u64>().ok()? << 10)
        };
        Some((bytes("RssAnon:")? + bytes("RssShmem:")?, bytes("RssFile:")?))
    });
    let (held_bytes, mapped_bytes) = samples.reduce(|a, b| (a.0 + b.0, a.1 + b.1))?;
    Some(MemorySample { held_bytes, mapped_bytes })
}

fn is_child(pid: Pid) -> bool {
    let flags = WaitPidFlag::WEXITED | WaitPidFlag::WNOHANG | WaitPidFlag::WNOWAIT;
    waitid(Id::Pid(nix::unistd::Pid::from_raw(pid)), flags) != Err(Errno::ECHILD)
}

/// The living among `pids` that are roots or descend from one, parents first.
pub fn descendants(pids: Vec<Pid>, is_root: impl Fn(&Process) -> bool) -> Vec<Pid> {
    let (mut found, mut rest): (Vec<_>, Vec<_>) = pids.into_iter().filter_map(Process::read).partition(is_root);
    let mut searched = 0;
    while searched < found.len() {
        let parents: HashSet<Pid> = found[searched..].iter().map(|process| process.pid).collect();
        searched = found.len();
        found.extend(rest.extract_if(.., |process| parents.contains(&process.parent)));
    }
    found.iter().filter(|process| !process.dead).map(|process| process.pid).collect()
}

/// Stops all that `list` gives, until it gives nothing new, and returns them in the order found.
pub fn stop(list: impl Fn() -> Vec<Pid>) -> Vec<Pid> {
    let (mut stopped, mut seen) = (Vec::new(), HashSet::new());
    for _ in 0..MAX_STOP_ROUNDS {
        let fresh: Vec<Pid> = list().into_iter().filter(|&pid| seen.insert(pid)).collect();
        if fresh.is_empty() {
            break;
        }
        fresh.iter().for_each(|&pid| sys::kill(pid, libc::SIGSTOP));
        stopped.extend(fresh);
    }
    stopped
}

/// Kills children before parents, because the kernel resumes a stopped group that loses its parent.
pub fn kill(list: impl Fn() -> Vec<Pid>) -> Vec<Pid> {
    let pids = stop(list);
    pids.iter().rev().for_each(|&pid| sys::kill(pid, libc::SIGKILL));
    pids
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_process_name_cannot_forge_its_parent() {
        let stat = b"7 (\xff) Z 1 1 1) S 5 7 6 0 -1 4194304 1 0 0 0 0 0 0 0 20 0 1 0 4242 1000 10";
        let process = Process::parse(7, stat).unwrap();
        assert_eq!((process.parent, process.session, process.start_ticks, process.dead), (5, 6, 4242, false));
    }

    #[test]
    fn a_glimpse_finds_grandchildren_as_a_search_does() {
        use std::{
            io::Read,
            process::{Command, Stdio},
        };

        let mut shell = Command::new("sh");
        shell.args(["-c", "(sh -c 'echo; read line'; true); true"]).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut shell = shell.spawn().unwrap();
        shell.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
        let leaders = [Leader::of(shell.id() as Pid)];
        let (seen, all): (HashSet<_>, HashSet<_>) =
            (glimpse(&leaders).into_iter().collect(), members(&leaders).into_iter().collect());
        shell.wait().unwrap();
        assert_eq!((seen.len(), &seen), (3, &all));
    }

    #[test]
    fn a_reused_pid_has_no_members() {
        let me = Leader::of(std::process::id() as Pid);
        assert!(me.members().contains(&me.pid));
        let earlier = Leader { start_ticks: me.start_ticks - 1, ..me };
        assert_eq!(earlier.members(), []);
        assert_eq!(glimpse(&[earlier]), []);
        assert_eq!(earlier.leftovers("PEERQ_SUPERVISOR=none"), []);
    }
}
