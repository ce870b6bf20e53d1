//! The client's side of a step, which `peerq step`, `peerq exec` and `srun` share.
//!
//! A thread for each node passes on its ranks' output, so signals and failures travel even while stdout is blocked.

mod channel;
mod event;
mod input;
mod job;
mod launcher;
mod plan;
mod retry;
mod signals;

pub use self::{
    job::{RunningJob, current_job},
    launcher::Failure,
    plan::{Plan, current_dir, ranks},
    signals::spawn,
};
