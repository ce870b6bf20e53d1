//! The variables and host files that a job of Slurm, PBS or LSF expects.

mod context;
mod lsf;
mod pbs;
mod slurm;

use peerq_model::Dialect;
use peerq_placement::Launch;

use super::devices::DeviceGrant;
use crate::core::Core;
use context::{Context, Variables};

pub use context::stated;

pub fn of(dialect: Dialect, core: &Core, launch: &Launch, hosts: &[String], devices: &DeviceGrant) -> Variables {
    let context = Context { launch, request: &launch.info.request, core, hosts, devices };
    match dialect {
        Dialect::Native => Variables::default(),
        Dialect::Slurm => slurm::variables(&context),
        Dialect::Pbs => pbs::variables(&context),
        Dialect::Lsf => lsf::variables(&context),
    }
}
