//! The commands of Torque and PBS.

pub mod control;
mod job_id;
mod output_files;
pub mod pbsnodes;
pub mod qstat;
pub mod qsub;
mod resources;
