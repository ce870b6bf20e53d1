//! LSF's commands.

pub mod bjobs;
pub mod blaunch;
pub mod bmod;
pub mod bpeek;
pub mod bsub;
pub mod bwait;
pub mod cluster_status;
pub mod control;
mod format;
mod resources;
mod site;
