//! The scripts of the arrays that were submitted here, kept so that their failed tasks can be rerun.

use std::{sync::Arc, time::Duration};

use peerq_gossip::WallTime;
use peerq_placement::model::{JobNumber, JobState, Payload};

use crate::node::Node;

const PREFIX: &str = "script-";
const RETENTION: Duration = Duration::from_secs(30 * 86_400);

pub fn keep(node: &Node, number: JobNumber, payload: &Arc<Payload>) {
    node.store
        .borrow()
        .set_note(&format!("{PREFIX}{number}"), payload)
        .unwrap_or_else(|error| tracing::warn!("{error}"));
}

pub fn recall(node: &Node, number: JobNumber) -> Option<Arc<Payload>> {
    node.store.borrow().note(&format!("{PREFIX}{number}")).ok()?
}

/// They may hold secrets, so each goes once it is of no more use.
pub fn prune(node: &Node, now: WallTime) -> rusqlite::Result<()> {
    let peer = node.peer.borrow();
    let is_spent = |number| {
        let mut jobs = peer.gossip().state().queue.numbered(JobNumber(number)).filter(|job| job.info.origin == node.id);
        jobs.all(|job| {
            job.state() == JobState::Completed || job.ended.is_some_and(|ended| now.since(ended) > RETENTION)
        })
    };
    node.store
        .borrow()
        .remove_notes(|name| name.strip_prefix(PREFIX).and_then(|it| it.parse().ok()).is_some_and(is_spent))
}
