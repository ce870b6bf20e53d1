//! What takes several calls to the node: submitting a job, attaching to it, holding an allocation, and running steps.

mod allocation;
mod attached;
mod bundle;
mod download;
mod outcome;
mod prepare;
pub mod steps;
mod submit;

pub use self::{
    allocation::Allocation,
    attached::{reattach, run_attached, terminal_size},
    download::Download,
    outcome::report_change,
    prepare::{check_submission, dry_run, print_warnings, read_stdin_script},
    submit::{SubmittedJob, send_request, submit},
};
