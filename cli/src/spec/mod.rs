//! A job as it was asked for, in any dialect. Nothing here talks to a node, or prints.

mod diagnostics;
mod export;
mod job;
mod limits;
mod program;
mod shape;
mod site_resource;
mod states;
mod values;

pub use self::{
    diagnostics::Diagnostics,
    export::Export,
    job::{JobSpec, current_umask, new_token},
    limits::Propagation,
    program::Program,
    shape::{Per, Shape},
    states::{STATES, WantedState, parse_state, states_of_jobs},
    values::{
        Constraint, JobRef, Selection, matches_pattern, parse_constraint, parse_gpus, parse_grace, parse_id,
        parse_job_ref, parse_moment, parse_selection, parse_signal, parse_warning,
    },
};
