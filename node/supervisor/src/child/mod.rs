//! What the supervisor forks for: everything that may hang, or must be done as a user.

pub mod account;
pub mod chore;
mod inlets;
pub mod job;
mod lines;
mod luggage;
pub mod nursery;
mod output;
mod program;
mod ranks;
pub mod reader;
mod routes;
pub mod scratch;
mod step_runner;

use std::{fs::File, io, io::Write};

use nix::{
    sys::signal::SigSet,
    unistd::{alarm, setsid},
};

use crate::{
    process::{Inheritance, OOM_SCORE},
    protocol::HANG_LIMIT,
    sys,
};

/// Gives up the supervisor's session, descriptors, blocked signals and shelter from the OOM killer. `streams` become
/// descriptors 0, 1, 2 and so on. A missing one is `/dev/null`.
///
/// It comes before anything that can hang, so that a stuck child holds nobody else's pipe open.
fn part_ways(inheritance: Inheritance, streams: &[Option<&File>]) -> io::Result<()> {
    setsid()?;
    sys::copy_fd(io::stdout(), 2)?;
    for (fd, stream) in (0..).zip(streams) {
        stream.map_or(Ok(()), |stream| sys::copy_fd(stream, fd))?;
    }
    // SAFETY: this is a forked child, which never returns to the values that own them.
    unsafe { sys::close_from(streams.len().max(3) as i32) };
    if inheritance.oom_exempt {
        File::options().write(true).open(OOM_SCORE)?.write_all(b"0")?;
    }
    Ok(SigSet::empty().thread_set_mask()?)
}

/// Dies of ALRM if `work` hangs. Only a fatal signal ends a wait on a dead file server.
fn or_die<T>(work: impl FnOnce() -> T) -> T {
    alarm::set(HANG_LIMIT.as_secs() as u32);
    let result = work();
    alarm::cancel();
    result
}

/// An error in the system's words, without its number.
fn words(error: impl Into<io::Error>) -> String {
    let error = error.into();
    error.raw_os_error().map_or_else(|| error.to_string(), |code| nix::errno::Errno::from_raw(code).desc().into())
}
