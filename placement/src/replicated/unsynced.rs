//! A lone voter commits an entry before it is on any disk. If the sync then fails, the entry may yet be lost, so its
//! summaries are taken out of view until a sync succeeds.

use std::{collections::BTreeMap, mem, sync::Arc};

use peerq_gossip::Gossip;

use crate::{
    Shared,
    model::{JobKey, Summary},
    replicated::shared::Fact,
};

#[derive(Default)]
pub struct Unsynced {
    /// What the queue had before this step.
    earlier: BTreeMap<JobKey, Option<Arc<Summary>>>,
    withheld: Vec<Arc<Summary>>,
}

impl Unsynced {
    pub fn note(&mut self, job: JobKey, earlier: Option<Arc<Summary>>) {
        self.earlier.entry(job).or_insert(earlier);
    }

    pub fn withhold(&mut self, gossip: &mut Gossip<Shared>) {
        for (job, earlier) in mem::take(&mut self.earlier) {
            self.withheld.extend(gossip.state_mut().queue.take(job));
            earlier.into_iter().for_each(|earlier| _ = gossip.state_mut().queue.merge(earlier));
        }
    }

    pub fn release(&mut self, gossip: &mut Gossip<Shared>) {
        self.earlier.clear();
        self.withheld.drain(..).for_each(|summary| _ = gossip.write(Fact::Job(summary)));
    }
}
