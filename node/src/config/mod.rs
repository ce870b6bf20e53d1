//! What a node is told at its start: its options, and its config file.

mod file;
mod options;
mod table;

pub use file::{Config, is_executable};
pub use options::{Advertise, DEFAULT_PORT, Options, is_host_name};
