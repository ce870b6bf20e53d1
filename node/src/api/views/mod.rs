//! The replicated state, in the form in which people and scripts read it. No view changes anything.
//!
//! A reason is a clause that starts in lower case, so that it can follow "because" or a colon.

mod jobs;
mod nodes;
mod problems;
mod reasons;
mod settings;
mod status;
mod tasks;
mod why;

pub use self::{
    jobs::{JobViewer, ReasonCache, job, job_state, jobs, task},
    nodes::{gpus, nodes},
    reasons::Audience,
    settings::{settings, shares},
    status::{LocalStatus, status},
    tasks::tasks,
    why::why,
};
