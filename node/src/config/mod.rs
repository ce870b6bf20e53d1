//! What a node is told at its start: its options, and its config file.

mod advertise;
mod file;
mod options;
mod table;

pub use advertise::{Advertise, is_host_name};
pub use file::Config;
pub use options::{DEFAULT_PORT, Options};
