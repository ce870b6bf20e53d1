//! What the three dialects share. Nothing here imports a dialect.

pub mod advice;
mod command;
mod error;
mod header;
mod job_control;
mod job_row;
mod launch;
mod syntax;
mod table;
mod values;

pub use self::advice::OptionsOf;
pub(super) use self::error::{invalid, reject};
pub use self::{
    command::{Command, SLURM_RELEASE, Stdout},
    header::{Header, OptionReader, PREFIXES},
    job_control::{Action, JobControl, is_unknown_job},
    job_row::{
        JobRow, Turn, expand_arrays, last_attempts, latest_jobs, parse_ids, rows_of, rows_of_all, split_by_attempt,
        unfinished_rows, with_attempts,
    },
    launch::{Task, enclosing_job, find_node, own_command, run_tasks},
    syntax::{Args, CommandLine, NO_DISPLAY, Setter, Style, Syntax},
    table::*,
    values::*,
};
