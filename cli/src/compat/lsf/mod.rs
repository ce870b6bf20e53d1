//! LSF's commands.

pub mod bjobs;
pub mod bsub;
pub mod cluster_status;
pub mod control;
mod resources;
