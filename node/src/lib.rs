//! The daemon. It drives the pure [`peerq_placement::Peer`] with real clocks, disks, sockets and processes, and
//! decides nothing about jobs itself.
//!
//! Everything runs on one thread. The driver hands the peer its inputs and commits them without yielding, so every
//! other task sees only state that is on disk, and whatever arrives during a sync shares the next one.

mod addresses;
mod admission;
mod boot;
mod calls;
mod clock;
mod config;
mod crowd;
mod data_loss;
mod devices;
mod dialects;
mod driver;
mod folder;
#[cfg(test)]
mod fuzzing;
mod guests;
mod history;
mod identity;
mod joining;
mod launch;
mod mail;
mod node;
mod ports;
#[cfg(test)]
mod released;
mod scripts;
mod serve;
mod step_context;
mod step_slots;
mod store;
mod supervision;
mod suspension;
mod systemd;
mod users;
mod views;
mod visiting;
mod web;

use std::{net::SocketAddr, path::PathBuf};

use peerq_model::RELEASE;

pub use self::{
    addresses::Advertise,
    boot::Enrolment,
    devices::{check_driver, check_fault},
    identity::check_name,
    store::STORE_NAME,
    supervision::SUPERVISE_VERB,
    systemd::UNIT_VARIABLE,
};

pub use peerq_net::MAX_TICKET_BYTES;

pub const DEFAULT_PORT: u16 = 7477;

/// How to run a node. What is left out is remembered from its last start, or else found.
#[derive(Default)]
pub struct Options {
    pub dir: PathBuf,
    pub name: Option<String>,
    pub listen: Option<SocketAddr>,
    /// `Some(None)` goes back to announcing the machine's own addresses.
    pub advertise: Option<Option<Advertise>>,
    pub zone: Option<String>,
    pub part_time: Option<bool>,
    pub join: Option<String>,
    /// The admin's word that this folder is the node's only copy, though it is not where it was.
    pub moved: bool,
    pub cpus: Option<u32>,
    pub mem_mib: Option<u64>,
    pub config: Option<PathBuf>,
    /// Where to serve the page, and the names for that address beside the node's own.
    pub http: Option<SocketAddr>,
    pub http_hosts: Vec<String>,
    /// Serves only its own user, even as root.
    pub private: bool,
}

/// Runs a node until it is told to stop.
pub fn run(options: Options) -> anyhow::Result<()> {
    block_on(boot::start(options))
}

/// Checks the options and founds or joins a cluster, so that [`run`] has only to resume.
pub fn enrol(options: Options) -> anyhow::Result<Enrolment> {
    block_on(boot::enrol(options))
}

fn block_on<T>(work: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().max_blocking_threads(16).build()?;
    let result = tokio::task::LocalSet::new().block_on(&runtime, work);
    // A user lookup that hangs must not hold up the exit.
    runtime.shutdown_background();
    result
}
