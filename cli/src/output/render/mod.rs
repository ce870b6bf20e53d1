//! Views as people read them.

mod cluster;
mod gpus;
mod health;
pub mod history;
mod jobs;
mod report;

pub use self::{
    cluster::{nodes, settings, shares},
    gpus::gpus,
    health::{checks, overview, status},
    jobs::{JobList, dry_run, job, jobs, why},
    report::report,
};
