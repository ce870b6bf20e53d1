//! A job as it was asked for, in any dialect. Nothing here talks to a node, or prints.

mod diagnostics;
mod export;
mod ids;
mod job;
mod program;
mod shape;
mod values;

pub use self::{
    diagnostics::Diagnostics,
    export::Export,
    ids::{JobRef, Selection, matches_pattern, parse_id, parse_job_ref, parse_selection},
    job::{JobSpec, current_umask},
    program::Program,
    shape::{Per, Shape},
    values::{Constraint, parse_constraint, parse_gpus, parse_moment, parse_signal, parse_warning},
};
