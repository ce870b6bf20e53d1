//! This node's hardware: what was found, declared and remembered, put together for the runner and for each job.

mod capacity;
mod checks;
mod inventory;
mod known;
mod service;
mod usage;

pub use capacity::Capacity;
pub use checks::{check_driver, check_fault};
pub use inventory::DeviceGrant;
pub use known::KnownGpus;
pub use service::Devices;
