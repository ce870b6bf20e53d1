//! Suspending and resuming attempts. The runner repeats its order after any restart, so each step may be done twice.

mod checkpoint;
mod control;
mod cuda_checkpoint;
mod service;

pub use control::Answer;
pub use cuda_checkpoint::CudaCheckpoint;
pub use service::Suspensions;
