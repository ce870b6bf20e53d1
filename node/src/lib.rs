//! The daemon. It drives the pure [`peerq_placement::Peer`] with real clocks, disks, sockets and processes, and
//! decides nothing about jobs itself.
//!
//! Each layer imports only those that are listed before it:
//!
//! | Layer | What it has |
//! |---|---|
//! | `core` | The driver, the handle through which services reach it, and the clocks |
//! | `config`, `system`, `store` | Options and the config file; this machine's users, folders and signals; SQLite |
//! | `cluster` | This node's identity and addresses, joining, guests, and calls between nodes |
//! | `payloads` | The scripts, environments and files on this node, and their copying |
//! | `execution` | The link to the supervisor, launches, devices, suspension and steps |
//! | `history`, `mail` | The archive of records, and the sampling of running jobs; mail about jobs |
//! | `migration`, `backup` | The conversion of a state folder from format 1; backups and their restoring |
//! | `api` | The local socket and the web page |
//! | `daemon` | Builds the services, connects them, and carries out the peer's effects |
//!
//! Everything runs on one thread. A service keeps its mutable state in a private `RefCell`, and borrows it only within
//! its own synchronous methods. Nothing inside such a cell can reach a service, so a borrow cannot be re-entered.

mod api;
mod backup;
mod cluster;
mod config;
mod core;
mod daemon;
mod execution;
#[cfg(test)]
mod fuzzing;
mod history;
mod mail;
mod migration;
mod payloads;
#[cfg(test)]
mod released;
mod store;
mod system;

pub use peerq_api::STORE_NAME;
pub use peerq_net::MAX_TICKET_BYTES;

pub use self::{
    backup::{BackupContents, Restored, copy_backup, is_backup, restore},
    cluster::check_name,
    config::{Advertise, DEFAULT_PORT, Options},
    daemon::{Enrolment, enrol, run},
    execution::{SUPERVISE_VERB, check_driver, check_fault},
    history::ArchiveFile,
    system::systemd::UNIT_VARIABLE,
};
