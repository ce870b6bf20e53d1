//! Sees that other keepers have this node's payloads, before it stops, leaves, or as a part-time node drops them.

use std::{
    collections::{BTreeMap, BTreeSet},
    rc::Rc,
    time::Duration,
};

use futures::future::join_all;
use peerq_model::{JobKey, LedgerId};
use peerq_placement::COPIES;
use tokio::{
    task::spawn_local,
    time::{Instant, sleep},
};

use super::{
    Payloads,
    keeping::{holders_of, jobs_of},
};
use crate::cluster::calls::payloads::FindLacking;

const ASK_INTERVAL: Duration = Duration::from_millis(200);
const SHED_INTERVAL: Duration = Duration::from_secs(10);

/// How many other holders of a ledger are up, how many of them answered, and how many have each job's payload.
struct Survey {
    up: usize,
    answered: usize,
    copies: BTreeMap<JobKey, usize>,
}

impl Payloads {
    /// Whether the nodes that have taken over this one's votes have its payloads too. The first call begins to find out.
    pub fn may_stop(self: &Rc<Self>) -> bool {
        if self.is_handed_over.get().is_none() {
            self.is_handed_over.set(Some(self.kept.borrow().unfinished.is_empty()));
            let this = self.clone();
            spawn_local(async move {
                this.await_copies(|survey| survey.answered.min(2)).await;
                this.is_handed_over.set(Some(true));
                this.core.wake_driver();
            });
        }
        self.is_handed_over.get() == Some(true)
    }

    /// For a node that goes for good. It waits for as long as the copying takes.
    pub async fn hand_over(&self) {
        self.await_copies(|survey| survey.up.clamp(1, COPIES)).await;
        self.is_handed_over.set(Some(true));
    }

    /// Those of a ledger's unfinished jobs whose whole payload this node does not hold.
    pub(super) fn lacking(&self, ledger: LedgerId, jobs: &[u16]) -> Vec<u16> {
        self.follow_ledgers();
        let kept = self.kept.borrow();
        let is_lacking = |&index: &u16| {
            let key = JobKey { ledger, index };
            kept.lacking.contains_key(&key) || !kept.unfinished.contains_key(&key)
        };
        jobs.iter().copied().filter(is_lacking).collect()
    }

    /// A node that should not hold a payload may have it from a submit or an outage.
    pub(super) async fn keep_shedding(&self) {
        loop {
            sleep(SHED_INTERVAL).await;
            let is_holder = |ledger| self.core.read(|peer| holders_of(peer, ledger).contains(&self.core.id()));
            for ledger in self.pinned_ledgers().into_iter().filter(|&ledger| !is_holder(ledger)) {
                let survey = self.survey(ledger, false).await;
                let kept = &mut *self.kept.borrow_mut();
                for (key, _) in survey.copies.into_iter().filter(|(_, copies)| *copies >= COPIES) {
                    if let Some(job) = kept.unfinished.get_mut(&key).filter(|_| kept.lacking.get(&key) != Some(&None)) {
                        job.pin = None;
                        kept.lacking.insert(key, Some(Instant::now()));
                    }
                }
            }
        }
    }

    async fn await_copies(&self, required: fn(&Survey) -> usize) {
        self.follow_ledgers();
        for ledger in self.pinned_ledgers() {
            loop {
                let survey = self.survey(ledger, true).await;
                if survey.copies.values().all(|&copies| copies >= required(&survey)) {
                    break;
                }
                sleep(ASK_INTERVAL).await;
            }
        }
    }

    fn pinned_ledgers(&self) -> BTreeSet<LedgerId> {
        self.kept.borrow().unfinished.iter().filter(|(_, job)| job.pin.is_some()).map(|(key, _)| key.ledger).collect()
    }

    /// With `is_whole_only`, it leaves out the jobs for which this node could not be the source.
    async fn survey(&self, ledger: LedgerId, is_whole_only: bool) -> Survey {
        let jobs: Vec<u16> = {
            let kept = self.kept.borrow();
            let pinned = kept.unfinished.range(jobs_of(ledger)).filter(|(_, job)| job.pin.is_some());
            pinned
                .filter(|(key, _)| !is_whole_only || !kept.lacking.contains_key(key))
                .map(|(key, _)| key.index)
                .collect()
        };
        let mut others = self.core.read(|peer| holders_of(peer, ledger));
        others.retain(|&node| node != self.core.id() && self.core.read(|peer| peer.gossip().is_up(node)));
        let ask = |&node| self.rpc.call_unless_down(node, FindLacking { ledger, jobs: jobs.clone() });
        let answers =
            Vec::from_iter(join_all(others.iter().map(ask)).await.into_iter().flatten().map(BTreeSet::from_iter));
        let count =
            |index| (JobKey { ledger, index }, answers.iter().filter(|lacking| !lacking.contains(&index)).count());
        Survey { up: others.len(), answered: answers.len(), copies: jobs.iter().copied().map(count).collect() }
    }
}
