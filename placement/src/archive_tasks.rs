//! What the peer and its node's archive say to each other.

use peerq_gossip::NodeId;

use crate::model::Positions;

/// The most ranges of positions in one task.
pub const MAX_RANGES: usize = 1024;

/// The node in an offer or a pull may be this one.
#[derive(Debug)]
pub enum ArchiveTask {
    /// Has that node pull one batch of whatever it lacks of these. It is answered with [`ArchiveEvent::Offered`].
    Offer(NodeId, Positions),
    /// Reads one batch of these from that node, and stores it. It is answered with [`ArchiveEvent::Pulled`].
    Pull(NodeId, Positions),
    /// The holders have these records, so this node deletes them.
    Drop(Positions),
}

#[derive(Debug)]
pub enum ArchiveEvent {
    /// What the archive covers at the start.
    Loaded(Positions),
    /// The archive has synced these.
    Stored(Positions),
    /// The archive has found these damaged.
    Removed(Positions),
    /// With the part of the offer that the node now covers.
    Offered(NodeId, Result<Positions, OfferError>),
    /// That node has made this one an offer, and may be about to leave in reliance on it.
    OfferedBy(NodeId),
    /// Whether the node had any of the positions. `None` if it did not answer, or the batch could not be stored.
    Pulled(NodeId, Option<bool>),
    /// A reader is waiting for these.
    Needed(Positions),
    /// Whether this node is about to leave the cluster, and must hand its records over.
    Leaving(bool),
    DiskFull(bool),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OfferError {
    /// The node cannot store records, or is leaving.
    Refused,
    Unanswered,
}
