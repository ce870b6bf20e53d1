//! The commands of Torque and PBS.

pub mod control;
mod job_id;
pub(super) mod options;
mod output_files;
pub mod pbsnodes;
pub mod qstat;
pub mod qsub;
mod resources;

pub use self::options::Qsub;
