//! A bad option of a command that submits, for which Slurm has an exit status of its own.

use std::fmt;

use peerq_model::Error;

#[derive(Debug)]
pub struct UsageError(pub Error);

impl UsageError {
    pub const STATUS: u8 = 255;
}

impl fmt::Display for UsageError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl std::error::Error for UsageError {}
