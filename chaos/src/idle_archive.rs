//! Stands in for the archives where only scheduling is measured. It takes every record at once, and keeps none.

use peerq_gossip::NodeId;
use peerq_model::Positions;
use peerq_placement::{ArchiveEvent, ArchiveTask, Input};

pub fn loaded() -> Input {
    Input::Archive(ArchiveEvent::Loaded(Positions::default()))
}

/// What each node hears of a task that `me` has given its archive.
pub fn perform(me: NodeId, task: ArchiveTask) -> impl Iterator<Item = (NodeId, Input)> {
    use ArchiveEvent::{Offered, Pulled, Stored};
    let events = match task {
        ArchiveTask::Offer(to, positions) => vec![(to, Stored(positions.clone())), (me, Offered(to, Ok(positions)))],
        ArchiveTask::Pull(from, positions) => vec![(me, Stored(positions)), (me, Pulled(from, Some(true)))],
        ArchiveTask::Drop(_) => Vec::new(),
    };
    events.into_iter().map(|(node, event)| (node, Input::Archive(event)))
}
