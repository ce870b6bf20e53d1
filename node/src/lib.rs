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
//! | `execution` | The link to the supervisor, launches, devices, suspension and steps |
//! | `history`, `mail` | What ran here and what it used; mail about jobs |
//! | `migration` | The conversion of a state folder from format 1 |
//! | `api` | The local socket and the web page |
//! | `daemon` | Builds the services, connects them, and carries out the peer's effects |
//!
//! Everything runs on one thread. A service keeps its mutable state in a private `RefCell`, and borrows it only within
//! its own synchronous methods. Nothing inside such a cell can reach a service, so a borrow cannot be re-entered.

mod api;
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
#[cfg(test)]
mod released;
mod store;
mod system;

pub use peerq_api::STORE_NAME;
pub use peerq_net::MAX_TICKET_BYTES;

pub use self::{
    cluster::check_name,
    config::{Advertise, DEFAULT_PORT, Options},
    daemon::{Enrolment, enrol, run},
    execution::{SUPERVISE_VERB, check_driver, check_fault},
    system::systemd::UNIT_VARIABLE,
};
