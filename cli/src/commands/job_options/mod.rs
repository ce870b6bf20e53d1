//! The options of `submit` and `run`, which override a script's directives.

mod advice;
mod options;
mod scheduling;

pub use self::{
    options::{JobOptions, LostMode, cpu_count},
    scheduling::priority,
};
