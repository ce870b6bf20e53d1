//! Feeds the peer its inputs and syncs its journal.
//!
//! A commit never yields, so every other task sees only state that is on disk, and whatever arrives during a sync
//! shares the next one.

use std::rc::Rc;

use peerq_gossip::NodeId;
use peerq_model::{Error, JobKey, Result, Submitted, Token};
use peerq_placement::{Batch, Effect, HighWater, Input, Peer};
use tokio::time::{Instant, timeout};

use super::{clock, handle::Core};

/// Where commits are stored. It is called while the peer is being changed, so it must not hold a [`Core`].
pub trait Journal {
    /// All or nothing, and on disk when it returns.
    fn commit(&self, batch: &Batch) -> Result<()>;
    fn raise_high_water(&self, high_water: HighWater);
}

/// The only way to change the peer. One task owns it, so no reader can reach it.
pub struct Driver {
    core: Core,
    journal: Rc<dyn Journal>,
}

impl Driver {
    pub fn new(id: NodeId, name: String, peer: Peer, journal: Rc<dyn Journal>) -> Self {
        Self { core: Core::new(id, name, peer), journal }
    }

    pub fn core(&self) -> &Core {
        &self.core
    }

    /// Commits the queued inputs and then `received`. With `saves_all`, changes that could wait are synced too.
    pub fn commit(&mut self, received: Vec<Input>, saves_all: bool) -> Vec<Effect> {
        let (inputs, writers) = (self.core.0.inputs.take(), self.core.0.writers.take());
        let (mut peer, now) = (self.core.0.peer.borrow_mut(), clock::now());
        // A write that repeats what gossip has just brought changes nothing, and must reach the disk all the same.
        if saves_all || !writers.is_empty() {
            peer.save_soon();
        }
        inputs.into_iter().chain(received).for_each(|input| peer.handle(now, input));
        let was_failing = peer.disk_failure().is_some();
        let mut has_written = false;
        let effects = peer.commit(now, |batch| {
            has_written = true;
            self.journal.commit(&batch)
        });
        if has_written && peer.disk_failure().is_none() {
            self.journal.raise_high_water(peer.high_water());
        }
        match peer.disk_failure() {
            Some(cause) if !was_failing => {
                tracing::error!("cannot write the store ({cause}); taking no jobs until it can")
            }
            None if was_failing => tracing::info!("the store can be written again"),
            _ => {}
        }
        let synced = peer.disk_failure().map_or(Ok(()), |cause| Err(Error::failed(cause)));
        writers.into_iter().for_each(|writer| drop(writer.send(synced.clone())));
        effects
    }

    /// Returns once an input is queued or the peer's next deadline is due.
    pub async fn wait_for_work(&self) {
        let idle = self.core.read(|peer| peer.next_deadline().since(clock::now().time));
        drop(timeout(idle, self.core.0.wake_driver.notified()).await);
    }

    pub fn notify_job(&self, key: JobKey) {
        self.core.0.job_watchers.borrow_mut().remove(&key).inspect(|changed| changed.notify_waiters());
    }

    pub fn answer_submit(&self, token: Token, result: &Submitted) {
        let submitters = self.core.0.submitters.borrow_mut().remove(&token);
        submitters.into_iter().flatten().for_each(|submitter| drop(submitter.send(result.clone())));
    }

    pub fn may_stop(&self) -> bool {
        let is_ready = || self.core.read(Peer::is_ready_to_stop) && !self.core.is_leaving();
        self.core.0.stop_deadline.get().is_some_and(|deadline| is_ready() || Instant::now() >= deadline)
    }
}
