//! All that is printed: results, messages, errors and progress. Nothing here talks to a node.

pub mod colour;
mod console;
pub mod csv;
mod gaps;
mod progress;
pub mod render;
mod table;

pub use self::{
    console::{
        CLOSED_PIPE, Format, exit_code, is_closed_pipe, print_bytes, print_error, remark, report_change, report_end,
        say, set_program_name, success_if,
    },
    gaps::Gaps,
    progress::{ArrayBar, TransferBar, shows_progress},
};
