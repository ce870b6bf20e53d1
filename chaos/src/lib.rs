//! The evidence for Peerq's promises. None of it ships in the binary.

pub mod bench;
pub mod breaks;
pub mod check;
pub mod fairness;
mod idle_archive;
pub mod model;
pub mod real;
pub mod replay;
pub mod scale;
pub mod sim;
pub mod slurm;
