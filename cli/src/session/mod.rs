//! What takes several calls to the node: submitting a job, attaching to it, holding an allocation, and running steps.

mod allocation;
mod attached;
mod prepare;
pub mod steps;
mod submit;
mod transfer;

pub use self::{
    allocation::Allocation,
    attached::{reattach, run_attached, terminal_size},
    prepare::{prepare, print_warnings, read_stdin_script},
    submit::{SubmittedJob, send_request, submit},
    transfer::Download,
};
