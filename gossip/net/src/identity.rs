//! Who a node is and where to dial it: its keys, their peer ids in libp2p, and its addresses.

use std::{fmt, net::SocketAddr};

use libp2p::{
    PeerId,
    identity::{Keypair, PublicKey, ed25519},
};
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

/// A node's secret key.
#[derive(Clone, Serialize, Deserialize)]
pub struct Secret([u8; 32]);

impl Secret {
    pub fn generate() -> Self {
        let mut bytes = [0; 32];
        bytes.copy_from_slice(ed25519::SecretKey::generate().as_ref());
        Self(bytes)
    }

    pub fn key(&self) -> NodeKey {
        NodeKey(self.ed25519().public().to_bytes())
    }

    pub(crate) fn keypair(&self) -> Keypair {
        self.ed25519().into()
    }

    fn ed25519(&self) -> ed25519::Keypair {
        ed25519::SecretKey::try_from_bytes(self.0).expect("any 32 bytes are a secret key").into()
    }
}

pub fn peer_id(key: &NodeKey) -> Option<PeerId> {
    Some(PublicKey::from(ed25519::PublicKey::try_from_bytes(&key.0).ok()?).to_peer_id())
}

/// An Ed25519 peer id holds its whole key.
pub fn node_key(peer: &PeerId) -> Option<NodeKey> {
    let key = PublicKey::try_decode_protobuf(peer.as_ref().digest()).ok()?;
    Some(NodeKey(key.try_into_ed25519().ok()?.to_bytes()))
}
