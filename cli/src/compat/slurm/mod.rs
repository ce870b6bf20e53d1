//! Slurm's commands.

mod accounting_table;
mod allocation;
mod associations;
mod filter;
mod format;
pub mod import;
mod job_fields;
mod node_fields;
mod options;
mod refused_options;
pub mod sacct;
pub mod sacctmgr;
pub mod salloc;
pub mod sbatch;
pub mod scancel;
pub mod scontrol;
mod scontrol_show;
pub mod sinfo;
pub mod squeue;
pub mod srun;
pub mod sshare;
mod usage_error;
pub(super) mod values;

pub use self::usage_error::UsageError;
