//! Views as people read them.

pub mod audit;
mod cluster;
mod gpus;
pub mod history;
mod job;
mod jobs;
mod report;
mod settings_file;

pub use self::{
    cluster::{checks, nodes, overview, settings, shares, status},
    gpus::gpus,
    job::{command_line, job},
    jobs::{add_jobs, dry_run, jobs, why},
    report::report,
    settings_file::{cluster_fields, rule_tables, settings_file},
};
