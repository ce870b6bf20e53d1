//! The supervisor's own process: how it detaches, which of its settings jobs must not inherit, and how it reaps.

use std::{fs, fs::File, io, io::Write, mem, time::Duration};

use nix::{
    sys::{
        prctl,
        resource::{RLIM_INFINITY, Resource, getrlimit, setrlimit},
        signal::{SigSet, Signal},
        signalfd::{SfdFlags, SignalFd},
        stat::{Mode, umask},
        wait::{Id, WaitPidFlag, WaitStatus, waitid},
    },
    unistd::{ForkResult, alarm, fork, geteuid, getpid, getsid, setsid},
};

use crate::{
    protocol::{HANG_LIMIT, Limitation, Status},
    sys::{self, Pid},
};

const OOM_SCORE: &str = "/proc/self/oom_score_adj";

/// What children must undo of the supervisor's own settings.
#[derive(Clone, Copy)]
pub struct ChildDefaults {
    pub oom_exempt: bool,
    /// The soft limit before the supervisor raised its own.
    pub open_files: u64,
}

/// Leaves the starter's session, descriptors and signal settings. Returns false in a parent that had to fork for that.
pub fn detach() -> io::Result<bool> {
    // SAFETY: `main` requires a process with no other use, so nothing owns these.
    unsafe { sys::close_from(3) };
    // Blocking instead of ignoring leaves a child only its mask to reset.
    SigSet::all().thread_block()?;
    for signal in 1..=libc::SIGRTMAX() {
        // The C library's own call refuses two signals that its `posix_spawn` leaves ignored.
        let (default, no_old, set_bytes) = ([0u64; 8], std::ptr::null_mut::<u8>(), 8usize);
        // SAFETY: zeroes are the default action, and these outnumber the kernel's fields. KILL and STOP just fail.
        unsafe { libc::syscall(libc::SYS_rt_sigaction, signal, default.as_ptr(), no_old, set_bytes) };
    }
    // The leader of a process group cannot start a session.
    if getsid(None)? != getpid() && setsid().is_err() {
        // SAFETY: there is one thread.
        if let ForkResult::Parent { .. } = unsafe { fork() }? {
            return Ok(false);
        }
        setsid()?;
    }
    let null = File::options().read(true).write(true).open("/dev/null")?;
    sys::copy_fd(&null, 0)?;
    sys::copy_fd(&null, 1)?;
    umask(Mode::from_bits_truncate(0o077));
    prctl::set_child_subreaper(true)?;
    Ok(true)
}

/// Takes what privileges there are, and adds to `not_enforced` what could not be had.
pub fn raise_limits(not_enforced: &mut Vec<Limitation>) -> io::Result<ChildDefaults> {
    let limitation = |what: String, setting: &str| Limitation {
        what,
        cause: "the node lacks CAP_SYS_RESOURCE".into(),
        remedy: if geteuid().is_root() {
            "give the node that capability; in a container, with --cap-add SYS_RESOURCE".into()
        } else {
            format!("run `peerq up` as root, or in a unit with {setting}")
        },
        in_cgroups: false,
    };
    if fs::write(OOM_SCORE, "-1000").is_err() {
        not_enforced.push(limitation("The OOM killer may pick the supervisor.".into(), "OOMScoreAdjust=-1000"));
    }
    if setrlimit(Resource::RLIMIT_MEMLOCK, RLIM_INFINITY, RLIM_INFINITY).is_err() {
        let (_, most) = getrlimit(Resource::RLIMIT_MEMLOCK)?;
        setrlimit(Resource::RLIMIT_MEMLOCK, most, most)?;
        let what = format!("Jobs can lock only {} KiB of memory, which may break RDMA.", most >> 10);
        not_enforced.push(limitation(what, "LimitMEMLOCK=infinity"));
    }
    if !geteuid().is_root() {
        let what = format!("Only jobs of uid {} run here.", geteuid());
        let (cause, remedy) = ("the node runs without root".into(), "run `peerq up` as root".into());
        not_enforced.push(Limitation { what, cause, remedy, in_cgroups: false });
    }
    let (open_files, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
    // The hard limit may be above what the kernel now allows, and then the soft one has to do.
    let _ = setrlimit(Resource::RLIMIT_NOFILE, most, most);
    let oom_exempt = fs::read_to_string(OOM_SCORE).is_ok_and(|score| score.starts_with('-'));
    Ok(ChildDefaults { oom_exempt, open_files })
}

/// What every forked child does first. It gives up the supervisor's session, descriptors, blocked signals and exemption
/// from the OOM killer. `streams` become descriptors 0, 1, 2 and so on. A missing one is `/dev/null`.
///
/// It comes before anything that can hang, so that a stuck child holds nobody else's pipe open.
pub fn detach_child(defaults: ChildDefaults, streams: &[Option<&File>]) -> io::Result<()> {
    setsid()?;
    sys::copy_fd(io::stdout(), 2)?;
    for (fd, stream) in (0..).zip(streams) {
        stream.map_or(Ok(()), |stream| sys::copy_fd(stream, fd))?;
    }
    // SAFETY: this is a forked child, which never returns to the values that own them.
    unsafe { sys::close_from(streams.len().max(3) as i32) };
    if defaults.oom_exempt {
        File::options().write(true).open(OOM_SCORE)?.write_all(b"0")?;
    }
    Ok(SigSet::empty().thread_set_mask()?)
}

/// Dies of ALRM if `work` hangs. Only a fatal signal ends a wait on a dead file server.
pub fn with_timeout<T>(work: impl FnOnce() -> T) -> T {
    alarm::set(HANG_LIMIT.as_secs() as u32);
    let result = work();
    alarm::cancel();
    result
}

/// What a process used, with the children that it waited for.
#[derive(Clone, Copy, Default)]
pub struct Rusage {
    pub cpu_time: Duration,
    pub largest_process_bytes: u64,
    pub read_bytes: u64,
    pub written_bytes: u64,
}

impl Rusage {
    pub fn add(&mut self, other: Rusage) {
        self.cpu_time += other.cpu_time;
        self.largest_process_bytes = self.largest_process_bytes.max(other.largest_process_bytes);
        self.read_bytes += other.read_bytes;
        self.written_bytes += other.written_bytes;
    }
}

#[derive(Clone, Copy, Default)]
pub struct MemorySample {
    /// Anonymous and shared memory.
    pub held_bytes: u64,
    /// Mapped files, which a process's own peak counts although they are page cache.
    pub mapped_bytes: u64,
}

impl MemorySample {
    pub fn raise_to(&mut self, other: Self) {
        self.held_bytes = self.held_bytes.max(other.held_bytes);
        self.mapped_bytes = self.mapped_bytes.max(other.mapped_bytes);
    }

    /// The larger of the samples' peak and the peak of the largest process, without page cache.
    pub fn peak_with(self, rusage: Rusage) -> Option<u64> {
        let largest = rusage.largest_process_bytes.saturating_sub(self.mapped_bytes);
        Some(largest.max(self.held_bytes)).filter(|&bytes| bytes > 0)
    }
}

/// Receives CHLD and TERM, which the caller has blocked.
pub fn signal_fd() -> nix::Result<SignalFd> {
    SignalFd::with_flags(&(Signal::SIGCHLD | Signal::SIGTERM), SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK)
}

/// A child that has exited. It is left unreaped, so that its session can still be asked for.
pub fn next_exited() -> Option<Pid> {
    // SAFETY: zeroes are a valid `siginfo_t`, and its pid stays zero unless `waitid` finds a child.
    let pid = unsafe {
        let mut info: libc::siginfo_t = mem::zeroed();
        libc::waitid(libc::P_ALL, 0, &mut info, libc::WEXITED | libc::WNOHANG | libc::WNOWAIT);
        info.si_pid()
    };
    (pid != 0).then_some(pid)
}

/// The state of a child, which is not reaped. `ECHILD` means that there is no such child.
pub fn peek(id: Id) -> nix::Result<WaitStatus> {
    waitid(id, WaitPidFlag::WEXITED | WaitPidFlag::WNOHANG | WaitPidFlag::WNOWAIT)
}

pub fn peek_at(pid: Pid) -> nix::Result<WaitStatus> {
    peek(Id::Pid(nix::unistd::Pid::from_raw(pid)))
}

/// Signals these processes of a run, or else its `first`. A placeholder's first process is never signalled.
pub fn signal_run(first: Pid, is_placeholder: bool, signal: i32, reached: Option<Vec<Pid>>) {
    if let Some(pids) = reached {
        let pids = pids.into_iter().filter(|&pid| pid != first || !is_placeholder);
        pids.for_each(|pid| sys::kill_marked_for_all(pid, signal));
    } else if !is_placeholder {
        sys::kill(first, signal);
    }
}

pub fn reap(pid: Pid) -> (Status, Rusage) {
    const BLOCK_BYTES: u64 = 512;
    let mut status = 0;
    // SAFETY: zeroes are a valid `rusage`, and both pointers outlive the call.
    let usage = unsafe {
        let mut usage: libc::rusage = mem::zeroed();
        libc::wait4(pid, &mut status, libc::WNOHANG, &mut usage);
        usage
    };
    let time = |time: libc::timeval| Duration::new(time.tv_sec as u64, time.tv_usec as u32 * 1000);
    let rusage = Rusage {
        cpu_time: time(usage.ru_utime) + time(usage.ru_stime),
        largest_process_bytes: usage.ru_maxrss as u64 * 1024,
        read_bytes: usage.ru_inblock as u64 * BLOCK_BYTES,
        written_bytes: usage.ru_oublock as u64 * BLOCK_BYTES,
    };
    (status_of(status), rusage)
}

/// Reads a status as `wait` gives it.
pub fn status_of(raw: i32) -> Status {
    if libc::WIFEXITED(raw) { Status::Code(libc::WEXITSTATUS(raw)) } else { Status::Signal(libc::WTERMSIG(raw)) }
}
