//! Keeps a restored node apart from the members that it had when its backup was taken.
//!
//! It has forgotten votes, and has added to its ledgers without them, so it may go on only once they are forgotten.
//! Gossip notices an old store only if the node has published something since, which an idle node has not. So these
//! members are sent nothing but pings, and any word from one of them ends this node's key.

use std::collections::BTreeSet;

use peerq_gossip::NodeId;
use peerq_placement::{Effect, Peer, wire::Message};

use crate::store::{Store, StoreError};

pub(super) const NOTE: &str = "former peers";

/// It is empty for a node that was never restored.
pub struct Fence(BTreeSet<NodeId>);

impl Fence {
    pub fn load(store: &Store) -> Result<Self, StoreError> {
        Ok(Self(store.note(NOTE)?.unwrap_or_default()))
    }

    /// Why this node must stop, now that it has heard from `from`.
    pub fn objection(&self, peer: &Peer, from: NodeId) -> Option<String> {
        self.shuts_out(peer, from).then(|| {
            let name = peer.gossip().members().name(from);
            format!("its store is an old copy, restored from a backup, and the cluster lives on in {name}")
        })
    }

    pub fn lets_out(&self, peer: &Peer, effect: &Effect) -> bool {
        match effect {
            Effect::Send(_, Message::Gossip(peerq_gossip::Message::Ping(_))) => true,
            Effect::Send(to, _) => !self.shuts_out(peer, *to),
            Effect::Broadcast(_) => !self.0.iter().any(|&node| self.shuts_out(peer, node)),
            _ => true,
        }
    }

    fn shuts_out(&self, peer: &Peer, node: NodeId) -> bool {
        self.0.contains(&node) && peer.gossip().members().is_current(node)
    }
}
