//! Views as people read them.

mod cluster;
mod gpus;
mod health;
pub mod history;
mod jobs;
mod report;
mod why;

pub use self::{
    cluster::{nodes, settings, shares},
    gpus::gpus,
    health::{checks, overview, status},
    jobs::{JobList, dry_run, job, jobs},
    report::report,
    why::why,
};
