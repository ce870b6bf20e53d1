//! The system calls that `std` lacks, and that more than one module needs.

use std::{
    collections::VecDeque,
    ffi::{CStr, OsStr},
    fmt, fs,
    fs::File,
    io::{self, Write},
    os::unix::prelude::*,
    panic::{AssertUnwindSafe, catch_unwind},
    path::Path,
    time::Duration,
};

use nix::{
    errno::Errno,
    fcntl::{FcntlArg, OFlag, fcntl},
    time::{ClockId, clock_gettime},
};

use crate::protocol::Micros;

pub type Pid = libc::pid_t;

/// The time on the clock of deadlines, which counts suspend.
pub fn now() -> Micros {
    let time = clock_gettime(ClockId::CLOCK_BOOTTIME).expect("Linux has CLOCK_BOOTTIME");
    after(0, time.into())
}

pub fn after(time: Micros, wait: Duration) -> Micros {
    time.saturating_add(Micros::try_from(wait.as_micros()).unwrap_or(Micros::MAX))
}

pub fn from_now(wait: Duration) -> Micros {
    after(now(), wait)
}

/// Unlike `eprintln!`, this does not panic on a full disk.
pub fn log(message: fmt::Arguments) {
    let _ = writeln!(io::stderr(), "peerq: {message}");
}

pub fn path(bytes: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(bytes))
}

pub fn absolute(path: &Path) -> io::Result<&Path> {
    if path.is_absolute() { Ok(path) } else { Err(io::Error::other("the path is not absolute")) }
}

/// A file in memory. It uses the raw call, which old C libraries do not wrap.
pub fn memfd(name: &CStr) -> io::Result<File> {
    // SAFETY: the name is a C string.
    let fd = Errno::result(unsafe { libc::syscall(libc::SYS_memfd_create, name.as_ptr(), libc::MFD_CLOEXEC) })?;
    // SAFETY: the descriptor is new.
    Ok(unsafe { File::from_raw_fd(fd as RawFd) })
}

/// Signals a process, or with a negative `pid` its group. It never signals 0, 1 or -1, which would reach far more.
pub fn kill(pid: Pid, signal: i32) {
    if pid.unsigned_abs() > 1 {
        // SAFETY: this takes no pointer. It fails only for a process that is gone or a signal that does not exist.
        unsafe { libc::kill(pid, signal) };
    }
}

/// As [`kill`], with a value that tells the process that all of its run are getting this signal.
pub fn kill_marked_for_all(pid: Pid, signal: i32) {
    let value = libc::sigval { sival_ptr: std::ptr::without_provenance_mut(crate::step::SENT_TO_ALL) };
    // SAFETY: the value is only a number.
    if pid > 1 && unsafe { libc::sigqueue(pid, signal, value) } != 0 {
        // Its user may have used up the queue of real-time signals.
        kill(pid, signal);
    }
}

/// The reading and the writing end.
pub fn pipe() -> io::Result<(File, File)> {
    let (reader, writer) = nix::unistd::pipe2(OFlag::O_CLOEXEC)?;
    Ok((reader.into(), writer.into()))
}

pub fn set_blocking(fd: impl AsFd, blocking: bool) -> io::Result<()> {
    fcntl(fd, FcntlArg::F_SETFL(if blocking { OFlag::empty() } else { OFlag::O_NONBLOCK }))?;
    Ok(())
}

/// Appends up to `most` bytes from one read. The room is not zeroed first, since after each fork every page that the
/// supervisor touches costs a fault.
pub fn read_into(fd: impl AsFd, buffer: &mut Vec<u8>, most: usize) -> io::Result<usize> {
    buffer.reserve(most);
    // SAFETY: the spare capacity holds at least `most` bytes.
    let count = unsafe { libc::read(fd.as_fd().as_raw_fd(), buffer.spare_capacity_mut().as_mut_ptr().cast(), most) };
    let count = usize::try_from(count).map_err(|_| io::Error::last_os_error())?;
    // SAFETY: the kernel has just written that many bytes.
    unsafe { buffer.set_len(buffer.len() + count) };
    Ok(count)
}

/// Moves bytes from `queue` until it is empty, or `fd` has no room.
pub fn write_from(fd: impl AsFd, queue: &mut VecDeque<u8>) -> io::Result<()> {
    while !queue.is_empty() {
        match nix::unistd::write(&fd, queue.as_slices().0) {
            Ok(count) => drop(queue.drain(..count)),
            Err(Errno::EINTR) => {}
            Err(Errno::EAGAIN) => break,
            Err(error) => return Err(error.into()),
        }
    }
    Ok(())
}

pub fn would_block(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted)
}

/// Makes descriptor `to` a copy of `from` that survives exec.
pub fn copy_fd(from: impl AsFd, to: RawFd) -> io::Result<()> {
    // SAFETY: callers pass a `to` that no live Rust value will use or close.
    if unsafe { libc::dup2(from.as_fd().as_raw_fd(), to) } < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

/// Closes `first` and every descriptor above it.
///
/// # Safety
/// No value that owns one of them may be used or dropped afterwards.
pub unsafe fn close_from(first: RawFd) {
    // SAFETY: the caller gives these descriptors up.
    if unsafe { libc::syscall(libc::SYS_close_range, first, u32::MAX, 0) } == 0 {
        return;
    }
    // Kernels before 5.9 lack that call.
    for fd in numbered_entries("/proc/self/fd").into_iter().filter(|&fd| fd >= first) {
        // SAFETY: as above.
        unsafe { libc::close(fd) };
    }
}

/// The entries of a folder whose names are numbers. The lists of procfs would also open each one.
pub fn numbered_entries(dir: &str) -> Vec<i32> {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
}

/// Runs `body` in a child, which exits with what it returns and drops nothing of ours. With `cgroup` (a v2 folder) the
/// child is born there if the kernel can do that, and `body` is told whether it was.
pub fn fork(cgroup: Option<BorrowedFd>, body: impl FnOnce(bool) -> i32) -> io::Result<Pid> {
    const CLONE_INTO_CGROUP: u64 = 1 << 33;
    let mut pid = -1;
    if let Some(cgroup) = cgroup {
        // The fields of `clone_args`: flags are first, the exit signal fifth and the cgroup last.
        let args = [CLONE_INTO_CGROUP, 0, 0, 0, libc::SIGCHLD as u64, 0, 0, 0, 0, 0, cgroup.as_raw_fd() as u64];
        // SAFETY: with no stack and no shared memory this is a fork, and the supervisor has one thread.
        pid = unsafe { libc::syscall(libc::SYS_clone3, args.as_ptr(), size_of_val(&args)) } as Pid;
    }
    let is_in_cgroup = pid >= 0;
    if !is_in_cgroup {
        // SAFETY: the supervisor has one thread, so the child may do anything.
        pid = unsafe { libc::fork() };
    }
    match pid {
        ..0 => Err(io::Error::last_os_error()),
        0 => exit_after(|| body(is_in_cgroup)),
        _ => Ok(pid),
    }
}

/// Runs `body` in a forked child, and then ends that child.
pub fn exit_after(body: impl FnOnce() -> i32) -> ! {
    let code = catch_unwind(AssertUnwindSafe(body)).unwrap_or(101);
    // SAFETY: this ends the child without running the parent's destructors or exit handlers.
    unsafe { libc::_exit(code) }
}
