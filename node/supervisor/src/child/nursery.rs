//! Ready-made children, for when jobs start in a burst. A fork costs more than all the rest of a short job's start.
//!
//! `vfork` is cheap, but stops its caller until the child execs, and a child may hang. So a *nurse* calls it: a fork of
//! the supervisor that does nothing else. The nurse's child, a *blank*, has the supervisor for its parent. It says its
//! pid, waits to be sent a job, and then does just what a forked child would.
//!
//! A blank runs in its nurse's memory. So a nurse goes on only if its blank was in `execve` when it let go of that memory,
//! and not, say, killed inside `malloc`.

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
};
use peerq_gossip::codec;

use super::{account::Account, job::Job, part_ways, program::IS_IN_EXECVE};
use crate::{
    fence::Doorway,
    process::{self, Inheritance},
    protocol::{Launch, Micros},
    sys::{self, Pid},
    table::{Entry, Table},
};

/// Starts this close together are a burst. The nurses go once it has been over for `IDLE_LIMIT`.
const BURST_GAP: Duration = Duration::from_millis(50);
const IDLE_LIMIT: Duration = Duration::from_secs(1);
const MAX_NURSES: usize = 16;
/// What a blank allocates is never freed, and counts towards the next one's peak memory.
const BLANKS_PER_NURSE: usize = 100;
const MAX_ORDER_BYTES: usize = 32 << 10;
const STACK_BYTES: usize = 1 << 20;
/// The report pipe, and an entrance to each hierarchy of cgroups.
const MAX_FDS: usize = 16;
/// In a nurse. A job takes this number for its report pipe.
const SOCKET_FD: RawFd = 3;

/// With its slot in the run table, the cgroup's name, the scratch folder and the script.
type Order = (Launch, Account, usize, String, Option<OsString>, Option<OsString>);

#[derive(Default)]
pub struct Nursery {
    /// A nurse and its blank go when their socket is closed.
    nurses: Vec<File>,
    last_start: Micros,
}

impl Nursery {
    /// Returns `None` if the job must have a fork after all.
    pub fn start(&mut self, job: &Job, report: &File) -> Option<Pid> {
        let is_plain = job.launch.bundle.is_empty() && !job.launch.attached && !job.launch.is_placeholder;
        // Without cgroups, a blank would be taken for some job's stray process.
        let ((account, doorway), slot) = job.account.zip(job.cgroup).zip(job.slot).filter(|_| is_plain)?;
        let now = sys::now();
        let is_burst = now < sys::after(std::mem::replace(&mut self.last_start, now), BURST_GAP);
        if !is_burst && self.nurses.is_empty() {
            return None;
        }
        let [scratch, script] = [job.scratch, job.script].map(|path| path.map(Path::as_os_str));
        let order = codec::encode(&(job.launch, account, slot.index, doorway.name, scratch, script));
        let fds: Vec<RawFd> = [report].into_iter().chain(doorway.entrances).map(AsRawFd::as_raw_fd).collect();
        if order.len() > MAX_ORDER_BYTES || fds.len() > MAX_FDS {
            return None;
        }
        let Some((pid, socket)) = self.take_blank() else {
            if is_burst && self.nurses.len() < MAX_NURSES {
                self.nurses.extend(hire(job.inheritance, slot.table));
            }
            return None;
        };
        let flags = MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_NOSIGNAL;
        let sent = sendmsg::<()>(socket, &[IoSlice::new(&order)], &[ControlMessage::ScmRights(&fds)], flags, None);
        sent.ok().map(|_| pid)
    }

    pub fn next_wake(&self) -> Option<Micros> {
        (!self.nurses.is_empty()).then(|| sys::after(self.last_start, IDLE_LIMIT))
    }

    pub fn dismiss(&mut self) {
        self.nurses.clear();
    }

    fn take_blank(&mut self) -> Option<(Pid, RawFd)> {
        let mut found = None;
        self.nurses.retain(|mut socket| {
            let mut said = [0; size_of::<Pid>()];
            match found.is_none().then(|| socket.read(&mut said)) {
                None => true,
                Some(Err(error)) => sys::would_block(&error),
                Some(Ok(count)) if count < said.len() || !process::is_living_child(Pid::from_ne_bytes(said)) => false,
                Some(Ok(_)) => found.replace((Pid::from_ne_bytes(said), socket.as_raw_fd())).is_none(),
            }
        });
        found
    }
}

fn hire(inheritance: Inheritance, table: &'static Table) -> Option<File> {
    // Under this setting a user could trace their blank as it takes their id, and so write to root's nurse.
    if fs::read("/proc/sys/fs/suid_dumpable").is_ok_and(|setting| setting.starts_with(b"1")) {
        return None;
    }
    let (ours, theirs) = socketpair(AddressFamily::Unix, SockType::SeqPacket, None, SockFlag::SOCK_CLOEXEC).ok()?;
    let (ours, theirs) = (File::from(ours), File::from(theirs));
    sys::set_blocking(&ours, false).ok()?;
    sys::fork(None, |_| nurse(inheritance, table, &theirs).map_or(1, |()| 0)).ok().map(|_| ours)
}

fn nurse(inheritance: Inheritance, table: &'static Table, socket: &File) -> Option<()> {
    part_ways(inheritance, &[None, None, None, Some(socket)]).ok()?;
    let inheritance = Inheritance { oom_exempt: false, ..inheritance };
    let (mut stack, mut room) = (vec![0; STACK_BYTES], vec![0; MAX_ORDER_BYTES]);
    let flags = CloneFlags::CLONE_VM | CloneFlags::CLONE_VFORK | CloneFlags::CLONE_PARENT;
    for _ in 0..BLANKS_PER_NURSE {
        let body = || sys::exit_after(|| blank(inheritance, table, &mut room).unwrap_or(1));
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
fn blank(inheritance: Inheritance, table: &'static Table, room: &mut [u8]) -> Option<i32> {
    // SAFETY: the nurse opened it, and it stays open until the job takes its number.
    let socket = unsafe { BorrowedFd::borrow_raw(SOCKET_FD) };
    nix::unistd::write(socket, &nix::unistd::getpid().as_raw().to_ne_bytes()).ok()?;
    let (mut control, mut parts) = (nix::cmsg_space!([RawFd; MAX_FDS]), [IoSliceMut::new(room)]);
    let message = recvmsg::<()>(SOCKET_FD, &mut parts, Some(&mut control), MsgFlags::empty()).ok()?;
    let ControlMessageOwned::ScmRights(fds) = message.cmsgs().ok()?.next()? else { return None };
    // SAFETY: the kernel has just made them. They are leaked, since the job closes them by their numbers.
    let files = fds.into_iter().map(|fd| unsafe { File::from_raw_fd(fd) }).collect::<Vec<_>>().leak();
    let ((report, entrances), length) = (files.split_first()?, message.bytes);
    let (launch, account, index, name, scratch, script): Order = codec::decode(&room[..length]).ok()?;
    let job = Job {
        launch: &launch,
        slot: Some(Entry { table, index }),
        inheritance,
        account: Some(&account),
        cgroup: Some(Doorway { name: &name, entrances, birthplace: None }),
        mark: "",
        scratch: scratch.as_ref().map(Path::new),
        script: script.as_ref().map(Path::new),
        streams: Default::default(),
    };
    Some(job.begin(report, false))
}
