//! The commands of Torque and PBS.

pub mod control;
mod job_id;
mod output_files;
pub mod pbsdsh;
pub mod pbsnodes;
pub mod qalter;
pub mod qselect;
pub mod qstat;
pub mod qsub;
mod resources;
