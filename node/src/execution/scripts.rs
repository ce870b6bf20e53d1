//! The scripts of the arrays that were submitted here, kept so that their failed tasks can be rerun.

use std::{rc::Rc, sync::Arc, time::Duration};

use peerq_gossip::WallTime;
use peerq_model::{JobNumber, JobState, Payload};
use peerq_placement::Peer;

use crate::store::Store;

const PREFIX: &str = "script-";
const RETENTION: Duration = Duration::from_secs(30 * 86_400);

pub struct ArrayScripts {
    store: Rc<Store>,
}

impl ArrayScripts {
    pub fn new(store: Rc<Store>) -> Self {
        Self { store }
    }

    pub fn keep(&self, number: JobNumber, payload: &Arc<Payload>) {
        self.store.set_note(&format!("{PREFIX}{number}"), payload).unwrap_or_else(|error| tracing::warn!("{error}"));
    }

    pub fn recall(&self, number: JobNumber) -> Option<Arc<Payload>> {
        self.store.note(&format!("{PREFIX}{number}")).ok()?
    }

    /// They may hold secrets, so each goes once it is of no more use.
    pub fn prune(&self, peer: &Peer, now: WallTime) -> rusqlite::Result<()> {
        let (queue, me) = (&peer.gossip().state().queue, peer.gossip().me().id());
        let is_spent = |number| {
            queue.numbered(JobNumber(number)).filter(|job| job.info.origin == me).all(|job| {
                job.state() == JobState::Completed || job.ended.is_some_and(|ended| now.since(ended) > RETENTION)
            })
        };
        self.store.remove_notes(|name| name.strip_prefix(PREFIX).and_then(|it| it.parse().ok()).is_some_and(is_spent))
    }
}
