//! The client's side of a step, which `peerq step`, `peerq exec` and `srun` share.
//!
//! A thread for each node passes on its ranks' output, so signals and failures travel even while stdout is blocked.

mod channel;
mod event;
mod job;
mod launcher;
mod mpi;
mod retry;

pub use self::{
    event::spawn,
    job::{RunningJob, current_job},
    launcher::{Failure, Plan, current_dir, ranks},
    mpi::Mpi,
};
