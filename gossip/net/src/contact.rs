//! Where to dial a node.

use std::{fmt, net::SocketAddr};

use peerq_gossip::{Host, NodeKey};
use serde::{Deserialize, Serialize};

/// The most addresses that a node announces.
pub const MAX_ADDRESSES: usize = 32;
/// There is room for what gossip says of a node, and for what a ticket says.
pub(crate) const MAX_DIALS: usize = 2 * (MAX_ADDRESSES + 1);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Contact {
    pub key: NodeKey,
    pub addresses: Vec<SocketAddr>,
    pub hosts: Vec<Host>,
}

impl Contact {
    pub fn at(key: NodeKey, addresses: Vec<SocketAddr>) -> Self {
        Self { key, addresses, hosts: Vec::new() }
    }

    /// Adds what another source says of the same node. Dialling a stale address does no harm.
    pub fn extend(&mut self, other: &Self) {
        extend_within(&mut self.addresses, &other.addresses, 2 * MAX_ADDRESSES);
        extend_within(&mut self.hosts, &other.hosts, 2);
    }

    pub fn texts(&self) -> impl Iterator<Item = String> {
        self.addresses.iter().map(ToString::to_string).chain(self.hosts.iter().map(ToString::to_string))
    }
}

impl fmt::Display for Contact {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.texts().collect::<Vec<_>>().join(", "))
    }
}

fn extend_within<T: Clone + PartialEq>(held: &mut Vec<T>, more: &[T], limit: usize) {
    let new: Vec<T> = more.iter().filter(|item| !held.contains(item)).cloned().collect();
    held.extend(new);
    held.truncate(limit);
}
