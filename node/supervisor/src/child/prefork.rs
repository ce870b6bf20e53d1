//! The prefork pool, for when jobs start in a burst. A fork costs more than all the rest of a short job's start.
//!
//! `vfork` is cheap, but stops its caller until the child execs, and a child may hang. So a *worker* calls it: a fork of
//! the supervisor that does nothing else. The worker's child, a *spare*, has the supervisor for its parent. It sends its
//! pid, waits to be sent a job, and then does just what a forked child would.
//!
//! A spare runs in its worker's memory. So a worker goes on only if its spare was in `execve` when it let go of that
//! memory, and not, say, killed inside `malloc`.

use std::{
    ffi::OsString,
    fs::{self, File},
    io::{IoSlice, IoSliceMut, Read},
    os::fd::{AsRawFd, BorrowedFd, FromRawFd, RawFd},
    path::Path,
    sync::atomic::Ordering,
    time::Duration,
};

use nix::{
    sched::{CloneFlags, clone},
    sys::socket::{
        AddressFamily, ControlMessage, ControlMessageOwned, MsgFlags, SockFlag, SockType, recvmsg, sendmsg, socketpair,
    },
    sys::wait::WaitStatus,
};
use peerq_gossip::codec;

use super::{account::Account, job::Job, program::IS_IN_EXECVE};
use crate::{
    fence::CgroupTarget,
    process::{self, ChildDefaults},
    protocol::{Launch, Micros},
    sys::{self, Pid},
    table::{Entry, Table},
};

/// Starts this close together are a burst. The workers go once it has been over for `IDLE_LIMIT`.
const BURST_GAP: Duration = Duration::from_millis(50);
const IDLE_LIMIT: Duration = Duration::from_secs(1);
const MAX_WORKERS: usize = 16;
/// What a spare allocates is never freed, and counts towards the next one's peak memory.
const SPARES_PER_WORKER: usize = 100;
const MAX_MESSAGE_BYTES: usize = 32 << 10;
const STACK_BYTES: usize = 1 << 20;
/// The report pipe, and the attach file of each cgroup hierarchy.
const MAX_FDS: usize = 16;
/// In a worker. A job takes this number for its report pipe.
const SOCKET_FD: RawFd = 3;

/// With its slot in the run table, the cgroup's name, the scratch folder and the script.
type JobMessage = (Launch, Account, usize, String, Option<OsString>, Option<OsString>);

#[derive(Default)]
pub struct PreforkPool {
    /// A worker and its spare go when their socket is closed.
    workers: Vec<File>,
    last_start: Micros,
}

impl PreforkPool {
    /// Returns `None` if the job must have a fork after all.
    pub fn start(&mut self, job: &Job, report: &File) -> Option<Pid> {
        let is_plain = !job.launch.attached && !job.launch.is_placeholder && job.launch.login_path.is_none();
        // Without cgroups, a spare would be taken for some job's stray process.
        let ((account, cgroup_target), slot) = job.account.zip(job.cgroup).zip(job.slot).filter(|_| is_plain)?;
        let now = sys::now();
        let is_burst = now < sys::after(std::mem::replace(&mut self.last_start, now), BURST_GAP);
        if !is_burst && self.workers.is_empty() {
            return None;
        }
        let [scratch, script] = [job.scratch, job.script].map(|path| path.map(Path::as_os_str));
        let encoded = codec::encode(&(job.launch, account, slot.index, cgroup_target.name, scratch, script));
        let fds: Vec<RawFd> = [report].into_iter().chain(cgroup_target.attach_files).map(AsRawFd::as_raw_fd).collect();
        if encoded.len() > MAX_MESSAGE_BYTES || fds.len() > MAX_FDS {
            return None;
        }
        let Some((pid, socket)) = self.take_spare() else {
            if is_burst && self.workers.len() < MAX_WORKERS {
                self.workers.extend(spawn_worker(job.defaults, slot.table));
            }
            return None;
        };
        let flags = MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_NOSIGNAL;
        let sent = sendmsg::<()>(socket, &[IoSlice::new(&encoded)], &[ControlMessage::ScmRights(&fds)], flags, None);
        sent.ok().map(|_| pid)
    }

    pub fn next_wake(&self) -> Option<Micros> {
        (!self.workers.is_empty()).then(|| sys::after(self.last_start, IDLE_LIMIT))
    }

    pub fn stop_workers(&mut self) {
        self.workers.clear();
    }

    fn take_spare(&mut self) -> Option<(Pid, RawFd)> {
        let (mut found, is_alive) = (None, |pid| process::peek_at(pid) == Ok(WaitStatus::StillAlive));
        self.workers.retain(|mut socket| {
            let mut pid_bytes = [0; size_of::<Pid>()];
            match found.is_none().then(|| socket.read(&mut pid_bytes)) {
                None => true,
                Some(Err(error)) => sys::would_block(&error),
                Some(Ok(count)) if count < pid_bytes.len() || !is_alive(Pid::from_ne_bytes(pid_bytes)) => false,
                Some(Ok(_)) => found.replace((Pid::from_ne_bytes(pid_bytes), socket.as_raw_fd())).is_none(),
            }
        });
        found
    }
}

fn spawn_worker(defaults: ChildDefaults, table: &'static Table) -> Option<File> {
    // Under this setting a user could trace their spare as it takes their id, and so write to root's worker.
    if fs::read("/proc/sys/fs/suid_dumpable").is_ok_and(|setting| setting.starts_with(b"1")) {
        return None;
    }
    let (ours, theirs) = socketpair(AddressFamily::Unix, SockType::SeqPacket, None, SockFlag::SOCK_CLOEXEC).ok()?;
    let (ours, theirs) = (File::from(ours), File::from(theirs));
    sys::set_blocking(&ours, false).ok()?;
    sys::fork(None, |_| run_worker(defaults, table, &theirs).map_or(1, |()| 0)).ok().map(|_| ours)
}

fn run_worker(defaults: ChildDefaults, table: &'static Table, socket: &File) -> Option<()> {
    process::detach_child(defaults, &[None, None, None, Some(socket)]).ok()?;
    let defaults = ChildDefaults { oom_exempt: false, ..defaults };
    let (mut stack, mut buffer) = (vec![0; STACK_BYTES], vec![0; MAX_MESSAGE_BYTES]);
    let flags = CloneFlags::CLONE_VM | CloneFlags::CLONE_VFORK | CloneFlags::CLONE_PARENT;
    for _ in 0..SPARES_PER_WORKER {
        let body = || sys::exit_after(|| run_spare(defaults, table, &mut buffer).unwrap_or(1));
        // SAFETY: this process has one thread, which is stopped until the child has exec'd or exited. The child has a
        // stack of its own, and after any other end than `execve` nothing here is used again.
        unsafe { clone(Box::new(body), &mut stack, flags, Some(libc::SIGCHLD)) }.ok()?;
        if !IS_IN_EXECVE.swap(false, Ordering::SeqCst) {
            sys::exit_after(|| 0);
        }
    }
    Some(())
}

/// Returns only if it did not become a job.
fn run_spare(defaults: ChildDefaults, table: &'static Table, buffer: &mut [u8]) -> Option<i32> {
    // SAFETY: the worker opened it, and it stays open until the job takes its number.
    let socket = unsafe { BorrowedFd::borrow_raw(SOCKET_FD) };
    nix::unistd::write(socket, &nix::unistd::getpid().as_raw().to_ne_bytes()).ok()?;
    let (mut control, mut parts) = (nix::cmsg_space!([RawFd; MAX_FDS]), [IoSliceMut::new(buffer)]);
    let message = recvmsg::<()>(SOCKET_FD, &mut parts, Some(&mut control), MsgFlags::empty()).ok()?;
    let ControlMessageOwned::ScmRights(fds) = message.cmsgs().ok()?.next()? else { return None };
    // SAFETY: the kernel has just made them. They are leaked, since the job closes them by their numbers.
    let files = fds.into_iter().map(|fd| unsafe { File::from_raw_fd(fd) }).collect::<Vec<_>>().leak();
    let ((report, attach_files), length) = (files.split_first()?, message.bytes);
    let (launch, account, index, name, scratch, script): JobMessage = codec::decode(&buffer[..length]).ok()?;
    let job = Job {
        launch: &launch,
        slot: Some(Entry { table, index }),
        defaults,
        account: Some(&account),
        cgroup: Some(CgroupTarget { name: &name, attach_files, clone_into: None }),
        env_marker: "",
        scratch: scratch.as_ref().map(Path::new),
        script: script.as_ref().map(Path::new),
        streams: Default::default(),
    };
    Some(job.begin(report, false))
}
