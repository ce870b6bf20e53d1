//! How a node was asked to start.

use std::{net::SocketAddr, path::PathBuf};

use super::advertise::Advertise;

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
