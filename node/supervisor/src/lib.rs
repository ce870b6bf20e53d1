//! The supervisor: the process, apart from the daemon, that parents jobs, fences them and enforces their deadlines.
//!
//! The daemon starts a process that calls [`main`], and reaches it through [`connect`] and [`protocol`]. It may do so
//! whenever it cannot connect, since a second supervisor for the same folder just exits. What stays true:
//!
//! - **It outlives the daemon.** It exits only when it holds nothing and has had no daemon for [`IDLE_LIMIT`], or was
//!   told to (by `Shutdown` or TERM). If its folder is deleted, it kills its jobs, removes its cgroups and exits.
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
mod child;
mod client;
mod error;
mod fallback;
mod fence;
mod link;
pub mod pieces;
mod poller;
mod process;
pub mod protocol;
mod relay;
mod server;
mod signal_pipe;
mod spool;
mod state_dir;
pub mod step;
mod sys;
mod table;
pub mod terminal;

pub use child::{STANDARD_PATH, limits::resource, output::open_with_folder};
pub use client::{PumpResult, Session};
pub use fallback::{Fallback, LaunchedRun};
pub use fence::{LoginFence, UsageSample, UsageSampler, activity, freeze, run_of};
pub use server::{IDLE_LIMIT, main};
pub use state_dir::{connect, pid};
pub use sys::now;
