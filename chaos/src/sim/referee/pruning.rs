//! That pruning takes only jobs that have ended, and in the end all of them.

use std::ops::RangeInclusive;

use peerq_model::{After, Cause, JobKey, LedgerId};
use peerq_placement::inspect;

use crate::sim::{
    Check, Rare, Violation,
    clients::Job,
    world::{HostId, SECOND, World, tell},
};

impl World {
    /// A disk now says that these ledgers are pruned.
    pub fn check_pruned(&mut self, host: HostId, ledgers: RangeInclusive<LedgerId>) {
        let news = self.referee.ledgers.range_mut(ledgers).filter(|(_, ledger)| !ledger.is_pruned);
        let news: Vec<LedgerId> = news.map(|(id, ledger)| (*id, ledger.is_pruned = true).0).collect();
        for id in news {
            tell!(self, host, "prunes {id:?}");
            self.note(Rare::Pruned);
            let is_cut_short = |&job: &usize| {
                let Job { key, ending, .. } = &self.jobs[job];
                key.is_some_and(|key| key.ledger == id) && ending.is_none() && !self.is_salvaged(job)
            };
            if let Some(job) = (0..self.jobs.len()).find(is_cut_short) {
                self.fail(Check::Pruned, format!("{} was pruned, and had not ended", self.jobs[job].work.name));
            }
        }
    }

    /// The host has word of a job that it does not list.
    pub(super) fn check_dropped(&mut self, host: HostId, key: JobKey) {
        if self.peer(host).is_some_and(|peer| peer.gossip().state().queue.is_pruned(key.ledger)) {
            self.note(Rare::PrunedUnseen);
        }
    }

    /// Whether the job ended for want of an outcome, and says so, and that outcome really was pruned.
    pub(super) fn has_lost_dependency(&self, job: &Job) -> bool {
        let Some(ending) = &job.ending else { return false };
        let is_pruned = |key: JobKey| self.referee.ledgers.get(&key.ledger).is_some_and(|ledger| ledger.is_pruned);
        let cause = ending.outcome.as_ref().map(|outcome| &outcome.cause);
        matches!(cause, Some(Cause::Unmet(reason)) if reason.contains("no longer kept"))
            && ending.info.request.after.iter().any(|it| it.after != After::Any && it.job.is_some_and(is_pruned))
    }

    /// Under a short retention, every job and ledger must leave every member's memory and disk.
    pub fn check_pruning(&mut self) -> Result<(), Violation> {
        // The setting may have been lost with the node that wrote it.
        if self.peers().any(|(_, peer)| peer.gossip().state().settings.retention().as_secs() > 60) {
            return Ok(());
        }
        self.check_retirement()?;
        let left = |world: &Self| {
            world.peers().find_map(|(host, peer)| {
                let shared = peer.gossip().state();
                let mut stored = world.hosts[host].disk.iter().filter_map(|(key, value)| inspect::gossiped(key, value));
                let listed =
                    shared.queue.all().map(|job| job.key.ledger).chain(shared.retired_ledgers().map(|it| it.id));
                // A cancel can outlive a ledger that was destroyed before anyone else had heard of it.
                Some((host, { listed }.next().or_else(|| stored.find(|&id| shared.is_retired(id)))?))
            })
        };
        for _ in 0..60 {
            if left(self).is_none() && self.disagreement().is_none() {
                return self.referee.verdict();
            }
            self.pass(SECOND)?;
        }
        let trouble = left(self).map(|(host, ledger)| format!("{} still has word of {ledger:?}", self.name(host)));
        self.fail(Check::Pruned, trouble.or(self.disagreement()).unwrap_or_default());
        self.referee.verdict()
    }
}
