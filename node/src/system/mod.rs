//! This machine's users and groups, local clients, state folder and service manager.

pub mod clients;
pub mod groups;
pub mod programs;
mod state_dir;
pub mod systemd;
pub mod users;

pub use state_dir::{LOCK_NAME, StateDir, supervisor_dirs};
