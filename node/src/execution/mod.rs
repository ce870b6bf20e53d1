//! Running jobs on this machine: the link to the supervisor, launches, devices, suspension and steps.

mod cuda_checkpoint;
mod devices;
pub mod health_check;
pub mod idle_gpus;
mod launch;
mod mpirun;
mod node_gpus;
pub mod ports;
mod staging;
mod step_slots;
mod supervision;
mod supervisor;
mod suspension;
mod unpack;
mod variables;

pub use cuda_checkpoint::CudaCheckpoint;
pub use devices::{Capacity, Devices, KnownGpus, check_driver, check_fault};
pub use launch::Launcher;
pub use staging::Stager;
pub use step_slots::StepSlots;
pub use supervision::{SUPERVISE_VERB, Supervision};
pub use supervisor::Supervisor;
pub use suspension::Suspensions;
