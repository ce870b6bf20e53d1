//! Views as people read them.

mod cluster;
mod gpus;
pub mod history;
mod jobs;
mod report;

pub use self::{
    cluster::{checks, nodes, overview, settings, shares, status},
    gpus::gpus,
    jobs::{add_jobs, dry_run, job, jobs, why},
    report::report,
};
