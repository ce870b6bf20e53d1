//! Holds the samples of running attempts, and stores each attempt's history in the commit that ends it.

use std::{
    cell::{RefCell, RefMut},
    collections::BTreeMap,
    rc::Rc,
    time::Duration,
};

use peerq_api::history::Entry;
use peerq_gossip::codec;
use peerq_model::{AttemptRecord, ClaimId, Error, Machine, Result};
use peerq_placement::{Attempt, Batch, HighWater, Runner};
use peerq_sizing::{GpuSample, Trace};
use peerq_supervisor::UsageSample;

use super::{entries, series::Series};
use crate::{
    core::{Journal, clock},
    store::{Additions, Store},
};

pub struct Recorder {
    store: Rc<Store>,
    series: RefCell<BTreeMap<ClaimId, Series>>,
}

impl Journal for Recorder {
    fn commit(&self, batch: &Batch) -> Result<()> {
        let trace =
            |it: &AttemptRecord| Some((it.claim, it.ended, codec::encode(self.series.borrow().get(&it.claim)?)));
        let traces = batch.attempts.iter().filter_map(trace).collect();
        self.store.commit(batch, &Additions { entries: self.ended(batch.attempts), traces }).map_err(Error::failed)
    }

    fn raise_high_water(&self, high_water: HighWater) {
        self.store.raise_high_water(high_water);
    }
}

impl Recorder {
    pub fn new(store: Rc<Store>) -> Self {
        Self { store, series: RefCell::default() }
    }

    /// Stores the samples of the running attempts, so that they outlast a restart of the daemon.
    pub fn save_traces(&self) {
        let now = clock::wall();
        let traces: Vec<_> = self.series.borrow().iter().map(|(claim, it)| (*claim, now, codec::encode(it))).collect();
        if !traces.is_empty()
            && let Err(error) = self.store.commit_history(&Additions { entries: Vec::new(), traces })
        {
            tracing::debug!("cannot store samples: {error}");
        }
    }

    pub(super) fn ended(&self, records: &[AttemptRecord]) -> Vec<Entry> {
        records.iter().filter_map(|record| entries::ended(record, self.series.borrow().get(&record.claim))).collect()
    }

    pub(super) fn running(&self, attempt: &Attempt, machine: Option<&Machine>) -> Entry {
        entries::running(attempt, machine, self.series.borrow().get(&attempt.claim))
    }

    pub(super) fn trace(&self, claim: ClaimId) -> Trace {
        let live = self.series.borrow().get(&claim).cloned();
        live.or_else(|| self.store.trace(claim)).unwrap_or_default().trace
    }

    /// How long the attempt had run at its last sample.
    pub(super) fn sampled_age(&self, claim: ClaimId) -> Option<Duration> {
        self.series.borrow().get(&claim).map(|series| series.age)
    }

    pub(super) fn add(&self, claim: ClaimId, age: Duration, reading: UsageSample, gpus: Vec<GpuSample>) {
        self.series_of(claim).add(age, reading, gpus);
    }

    pub(super) fn note_pause(&self, claim: ClaimId) {
        self.series_of(claim).was_paused = true;
    }

    /// Drops the samples of attempts whose endings are stored.
    pub(super) fn forget_ended(&self, runner: &Runner) {
        self.series.borrow_mut().retain(|&claim, _| {
            runner.attempt(claim).is_some_and(|it| it.outcome.is_none())
                || runner.unsaved().iter().any(|it| it.claim == claim)
        });
    }

    /// An earlier daemon may have begun it.
    fn series_of(&self, claim: ClaimId) -> RefMut<'_, Series> {
        RefMut::map(self.series.borrow_mut(), |all| {
            all.entry(claim).or_insert_with(|| self.store.trace(claim).unwrap_or_default())
        })
    }
}
