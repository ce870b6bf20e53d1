//! Following a run without cgroups, through the process tree.
//!
//! The run's first process is a subreaper, so while it lives even a detached child descends from it. When it exits they
//! fall to the supervisor, where they are the children that it did not start.

use std::{
    collections::HashSet,
    ffi::OsStr,
    fs::{self, File},
    io::Read,
    iter,
    path::Path,
    sync::LazyLock,
};

use nix::errno::Errno;
use procfs::{
    FromRead, LoadAverage,
    process::{Process, Stat},
};

use crate::{
    process::{self, MemorySample},
    protocol::{Leader, Reach},
    sys::{self, Pid},
};

/// A chain of parents is followed no further, in case it changes into a loop while it is read.
const MAX_ANCESTORS: usize = 4096;
/// A job may fork while it is being stopped, so its processes are listed again up to this many times.
const MAX_STOP_ROUNDS: usize = 16;
/// Past this many pids, listing the processes is cheaper than asking after each.
const MAX_PROBES: Pid = 1024;

/// Parses a file of `/proc`, which takes fewer system calls than going through a [`Process`].
pub fn parse_file<T: FromRead>(path: &str) -> Option<T> {
    // `take` spares the calls with which a plain `File` first asks for its size.
    T::from_read(File::open(path).ok()?.take(u64::MAX)).ok()
}

pub fn stat(pid: Pid) -> Option<Stat> {
    parse_file(&format!("/proc/{pid}/stat"))
}

/// A process whose main thread has exited shows as a zombie while its other threads run.
pub fn is_dead(process: &Stat) -> bool {
    matches!(process.state, 'Z' | 'X') && process.num_threads <= 1
}

/// A process and its ancestors.
pub fn ancestry(pid: Pid) -> impl Iterator<Item = Stat> {
    iter::successors(stat(pid), |process| stat(process.ppid)).take(MAX_ANCESTORS)
}

impl Leader {
    pub fn of(pid: Pid) -> Self {
        Self { pid, start_ticks: stat(pid).map_or(0, |process| process.starttime) }
    }

    pub fn is(self, process: &Stat) -> bool {
        (self.pid, self.start_ticks) == (process.pid, process.starttime)
    }

    /// The first process and all that descends from it, parents first. It is nothing if the pid has been reused.
    pub fn members(self) -> Vec<Pid> {
        members(&[self])
    }

    /// The members and the orphans that the supervisor has taken over, which are its children that are not `known`.
    /// A `brief` run's orphans have pids handed out since its own, so asking after those few mostly spares a search.
    pub fn members_and_orphans(self, brief: bool, known: impl Fn(Pid) -> bool) -> Vec<Pid> {
        let newest = || parse_file::<LoadAverage>("/proc/loadavg").map(|load| load.latest_pid as Pid);
        let is_left = |pid| (pid == self.pid || !known(pid)) && process::peek_at(pid) != Err(Errno::ECHILD);
        let is_clean =
            |newest: Pid| (0..MAX_PROBES).contains(&(newest - self.pid)) && !(self.pid..=newest).any(is_left);
        if brief && newest().is_some_and(is_clean) {
            return Vec::new();
        }
        let mut pids = sys::numbered_entries("/proc");
        pids.retain(|&pid| pid == self.pid || !known(pid));
        let me = std::process::id() as Pid;
        descendants(pids, |process| process.ppid == me && process.starttime >= self.start_ticks)
    }

    /// What a dead supervisor left of this run. Once the first process is gone its pid proves nothing, so a process of
    /// that session must also have `env_marker` in its environment.
    pub fn left_by_crash(self, env_marker: &str) -> Vec<Pid> {
        let (name, value) = env_marker.split_once('=').unwrap_or_default();
        let marked = |pid| {
            let environment = Process::new(pid).and_then(|process| process.environ());
            environment.is_ok_and(|it| it.get(OsStr::new(name)).is_some_and(|found| found == value))
        };
        descendants(sys::numbered_entries("/proc"), |p| self.is(p) || p.session == self.pid && marked(p.pid))
    }
}

/// The members of all of `leaders`, parents first.
pub fn members(leaders: &[Leader]) -> Vec<Pid> {
    descendants(sys::numbered_entries("/proc"), |process| leaders.iter().any(|leader| leader.is(process)))
}

/// Like [`members`], but fresh enough to hold a short command, as it spares a search of every process. The kernel's lists
/// of children can skip one while a sibling exits, so it must not be used for signals.
pub fn members_fast(leaders: &[Leader]) -> Vec<Pid> {
    static LISTS_CHILDREN: LazyLock<bool> = LazyLock::new(|| Path::new("/proc/thread-self/children").exists());
    if !*LISTS_CHILDREN {
        return members(leaders);
    }
    let is_there = |leader: &&Leader| stat(leader.pid).is_some_and(|it| leader.is(&it) && !is_dead(&it));
    let mut found: Vec<Pid> = leaders.iter().filter(is_there).map(|leader| leader.pid).collect();
    let (mut seen, mut searched): (HashSet<Pid>, _) = (found.iter().copied().collect(), 0);
    while let Some(&parent) = found.get(searched) {
        searched += 1;
        for thread in sys::numbered_entries(&format!("/proc/{parent}/task")) {
            // Read directly, as procfs would first open a folder for the process and for each thread.
            let children = fs::read_to_string(format!("/proc/{parent}/task/{thread}/children")).unwrap_or_default();
            let children = children.split_whitespace().filter_map(|pid| pid.parse().ok());
            found.extend(children.filter(|&pid| seen.insert(pid)));
        }
    }
    found
}

/// The living processes that descend from this one, parents first.
pub fn own_descendants() -> Vec<Pid> {
    let this = std::process::id() as Pid;
    Leader::of(this).members().into_iter().filter(|&pid| pid != this).collect()
}

pub fn memory_of(pids: Vec<Pid>) -> Option<MemorySample> {
    let samples = pids.into_iter().filter_map(|pid| {
        // procfs would parse some fifty fields at each sample, and fail for a process whose name is not UTF-8.
        let status = String::from_utf8_lossy(&fs::read(format!("/proc/{pid}/status")).ok()?).into_owned();
        let kib = |key| {
            status.lines().find_map(|line| line.strip_prefix(key)?.strip_suffix("kB")?.trim().parse::<u64>().ok())
        };
        Some((kib("RssAnon:")? + kib("RssShmem:")?, kib("RssFile:")?))
    });
    let (held_kib, mapped_kib) = samples.reduce(|a, b| (a.0 + b.0, a.1 + b.1))?;
    Some(MemorySample { held_bytes: held_kib << 10, mapped_bytes: mapped_kib << 10 })
}

/// Those of a run's `members` that a signal is for. `None` is the first process alone.
pub fn reach_of(step_runners: &[Pid], reach: Reach, members: impl FnOnce() -> Vec<Pid>) -> Option<Vec<Pid>> {
    match reach {
        Reach::First => None,
        Reach::All => Some(members()),
        Reach::Steps => Some(descendants(members(), |process| step_runners.contains(&process.ppid))),
    }
}

/// The living among `pids` that are roots or descend from one, parents first.
pub fn descendants(pids: Vec<Pid>, is_root: impl Fn(&Stat) -> bool) -> Vec<Pid> {
    let (mut found, mut rest): (Vec<_>, Vec<_>) = pids.into_iter().filter_map(stat).partition(is_root);
    let mut searched = 0;
    while searched < found.len() {
        let parents: HashSet<Pid> = found[searched..].iter().map(|process| process.pid).collect();
        searched = found.len();
        found.extend(rest.extract_if(.., |process| parents.contains(&process.ppid)));
    }
    found.iter().filter(|process| !is_dead(process)).map(|process| process.pid).collect()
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
    fn a_process_name_cannot_forge_its_parent_or_hide_its_memory() {
        let tid = nix::unistd::gettid().as_raw();
        let started = stat(tid).unwrap().starttime;
        let (parent, session) = (nix::unistd::getppid().as_raw(), nix::unistd::getsid(None).unwrap().as_raw());
        for name in [c"\xff) Z 1 1 1", c"", c"a\nRssAnon: 0", c"(:)"] {
            nix::sys::prctl::set_name(name).unwrap();
            let found = stat(tid).unwrap();
            assert_eq!(
                (found.ppid, found.session, found.starttime, is_dead(&found)),
                (parent, session, started, false)
            );
            assert!(memory_of(vec![tid]).unwrap().held_bytes > 0, "{name:?}");
        }
    }

    #[test]
    fn the_fast_listing_finds_grandchildren_as_a_search_does() {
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
            (members_fast(&leaders).into_iter().collect(), members(&leaders).into_iter().collect());
        shell.wait().unwrap();
        assert_eq!((seen.len(), &seen), (3, &all));
    }

    #[test]
    fn a_reused_pid_has_no_members() {
        let me = Leader::of(std::process::id() as Pid);
        assert!(me.members().contains(&me.pid));
        let earlier = Leader { start_ticks: me.start_ticks - 1, ..me };
        assert_eq!(earlier.members(), []);
        assert_eq!(members_fast(&[earlier]), []);
        assert_eq!(earlier.left_by_crash("PEERQ_SUPERVISOR=none"), []);
    }
}
