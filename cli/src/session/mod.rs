//! What takes several calls to the node: submitting a job, attaching to it, holding an allocation, and running steps.

mod allocation;
mod attached;
mod download;
mod prepare;
mod rerun;
pub mod steps;
mod submit;
mod update;
mod upload;

pub use self::{
    allocation::Allocation,
    attached::{reattach, run_attached, terminal_size},
    download::Download,
    prepare::{find_named_jobs, inherited, prepare, print_warnings, read_stdin_script},
    rerun::rerun,
    submit::{SubmittedJob, submit},
    update::update,
    upload::{choose_folder, upload},
};
