//! Slurm's commands.

mod accounting_table;
mod allocation;
mod associations;
mod filter;
mod format;
pub mod import;
mod job_fields;
mod node_fields;
mod refused_options;
pub mod sacct;
pub mod sacctmgr;
pub mod salloc;
pub mod sbatch;
pub mod scancel;
pub mod scontrol;
pub mod sinfo;
pub mod squeue;
pub mod srun;
pub mod sshare;
pub(super) mod step_fields;
pub(super) mod values;
