//! Slurm's commands.

mod allocating;
mod associations;
mod format;
mod job_words;
mod listing;
mod node_words;
mod options;
mod refusals;
pub mod sacct;
pub mod sacctmgr;
pub mod salloc;
pub mod sbatch;
pub mod scancel;
pub mod scontrol;
mod scontrol_show;
mod selecting;
pub mod sinfo;
pub mod squeue;
pub mod srun;
pub mod sshare;
pub(super) mod values;

pub use self::selecting::parse_ids;

/// A bad option of a command that submits, for which Slurm has an exit status of its own.
#[derive(Debug)]
pub struct Misuse(pub String);

impl Misuse {
    pub const STATUS: u8 = 255;

    fn of(error: anyhow::Error) -> Self {
        Self(format!("{error:#}"))
    }
}

impl std::fmt::Display for Misuse {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Misuse {}
