//! The supervisor: the process, apart from the daemon, that parents jobs, fences them and enforces their deadlines.
//!
//! The daemon starts a process that calls [`main`], and reaches it through [`connect`] and [`protocol`]. It may do so
//! whenever it cannot connect, since a second supervisor for the same folder just exits. What stays true:
//!
//! - **It outlives the daemon.** It leaves only when it holds nothing and has had no daemon for [`IDLE_LIMIT`], or was
//!   told to (by `Shutdown` or TERM). If its folder is deleted, it kills its jobs, removes its cgroups and leaves.
//! - **Its loop never waits on a job.** Whatever touches a user's files or the user database runs in a child, as
//!   that user, under a time limit.
//! - **A run that `Hello` does not list is dead.** A new supervisor first kills what its predecessor left.
//! - **A result is kept until `Forget`**, and is in the folder whenever no daemon is connected. It is not synced: a
//!   power cut loses the jobs too.
//! - **Resources are reported free only when no process of the run is left.**
//! - **If it stalls, the daemon can do without it** (see [`Fallback`]), and a launch that the daemon has withdrawn never
//!   starts.
//!
//! Each run has a cgroup (v1 or v2) beneath the one that the supervisor started in. On v2 a cgroup that hands out
//! controllers may hold no process, so the supervisor moves itself and the daemon into a child named `peerq-daemon`,
//! if nothing else is there. Under the unit of `peerq install`, the daemon starts it in a scope of its
//! own. Without cgroups, runs are followed through the process tree and frozen with STOP. `Hello`
//! says what is not enforced.

pub mod bundle;
mod catcher;
mod child;
mod client;
mod fallback;
mod fence;
mod home;
mod link;
mod poller;
mod process;
pub mod protocol;
mod relay;
mod server;
mod spool;
pub mod step;
mod sys;
mod table;
pub mod terminal;

use std::{io, os::unix::net::UnixStream, path::Path, process::ExitCode, time::Duration};

pub use client::{Pumped, Session};
pub use fallback::{Fallback, Launched};
pub use fence::{Gauge, LoginFence, Reading, activity};
use protocol::{Handle, RunId};
pub use sys::now;

/// Long enough for a daemon to restart. A longer wait only leaves an unused process about.
pub const IDLE_LIMIT: Duration = Duration::from_secs(5);

/// Becomes the supervisor of `dir`, which is created if its parent exists.
///
/// Call it in a process that has no other thread and no other use: it closes inherited descriptors, blocks signals and
/// forks. An error at the start goes to stderr, and later ones to `log` in `dir`.
pub fn main(dir: &Path) -> ExitCode {
    match server::serve(dir) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            sys::log(format_args!("the supervisor of {} cannot run: {error}", dir.display()));
            ExitCode::FAILURE
        }
    }
}

/// Connects to the supervisor of `dir`, however long that path is. `NotFound` and `ConnectionRefused` mean that none is
/// listening. A supervisor that is just leaving closes the connection before `Hello`. It never waits: `WouldBlock` means
/// that the supervisor has left too many connections unaccepted.
pub fn connect(dir: &Path) -> io::Result<UnixStream> {
    home::connect(dir)
}

/// The process id of the supervisor of `dir`, if there is one. It need not answer.
pub fn pid(dir: &Path) -> Option<u32> {
    home::lock_holder(dir)
}

/// Freezes a run without the supervisor, for when that is stalled.
///
/// Call it only once the last deadline sent for the run has passed, and before sending `Forget`. The next `Extend`
/// with a deadline ahead then thaws it.
pub fn freeze(handle: &Handle) -> io::Result<()> {
    fence::freeze_from_outside(handle)
}

/// Tells which of `runs` the process `pid` belongs to. A container started under `PEERQ_CGROUP` counts.
pub fn run_of<'a>(pid: u32, runs: impl IntoIterator<Item = (RunId, &'a Handle)>) -> Option<RunId> {
    fence::run_of(pid, runs)
}
