//! The replicated state, in the form in which people and scripts read it. No view changes anything.
//!
//! A reason is a clause that starts in lower case, so that it can follow "because" or a colon.

mod attempts;
mod cluster;
mod jobs;
mod limits;
mod nodes;
mod problems;
mod reasons;
mod turns;
mod why;

pub use self::{
    attempts::attempt,
    cluster::{settings, shares, status},
    jobs::{JobViewer, ReasonCache, as_task, job, job_state, jobs, task, tasks},
    nodes::{gpus, nodes},
    problems::disk_problems,
    reasons::Audience,
    turns::turns,
    why::{forecast, why},
};
