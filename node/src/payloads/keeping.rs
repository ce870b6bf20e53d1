//! Keeps the payloads of the jobs in this node's ledgers, fetches those that it lacks, and lets go of each at its end.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::RangeInclusive,
    rc::Rc,
    sync::Arc,
    time::Duration,
};

use futures::{StreamExt, stream::FuturesUnordered};
use peerq_gossip::NodeId;
use peerq_model::{JobKey, JobState, Keepers, LedgerId, PayloadRef, Summary, limits};
use peerq_placement::{COPIES, Peer};
use tokio::time::{Instant, MissedTickBehavior, interval, sleep};

use super::{BlobKey, BlobKind, Payloads, index::Pin, store::PROMISE, submit::TRUSTED_PROMISE, sweep::Reason};
use crate::core::clock;

const FOLLOW_INTERVAL: Duration = Duration::from_secs(1);
const SWEEP_INTERVAL: Duration = Duration::from_secs(2);
/// Cached pieces expire without an event, so all are looked at once in so many sweeps.
const SWEEPS_PER_ROUND: u32 = 300;
/// One blob is checked this often, unless it has been within the second of these.
const SCRUB_INTERVAL: Duration = Duration::from_secs(1);
const SCRUB_AGE: Duration = Duration::from_secs(86_400);
/// Payloads that are being fetched at once, of which at most half have files.
const FETCHES: usize = 8;
const RETRY_INTERVAL: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct KeptJobs {
    pub(super) unfinished: BTreeMap<JobKey, Kept>,
    /// Those of them that are not known to be whole here, and when to try next. `None` while one is being fetched.
    pub(super) lacking: BTreeMap<JobKey, Option<Instant>>,
    /// The commands of ended jobs, until the ledger's records below this number are archived.
    unarchived: BTreeMap<JobKey, (u64, Pin)>,
    applied: BTreeMap<LedgerId, u64>,
    /// Of the submits that no ledger has applied yet.
    pending: Vec<Pin>,
}

pub(super) struct Kept {
    pub uid: u32,
    pub payload: Arc<PayloadRef>,
    /// `None` on a part-time node, once the full-time ones have it.
    pub pin: Option<Pin>,
}

/// The keepers that should have a ledger's payloads: the full-time ones, if three of them are up.
pub fn holders(peer: &Peer, keepers: &Keepers) -> Vec<NodeId> {
    let gossip = peer.gossip();
    let is_full_time = |node: &NodeId| gossip.members().get(*node).is_some_and(|member| !member.profile.part_time);
    let full_time = Vec::from_iter(keepers.all().filter(is_full_time));
    let working = full_time.iter().filter(|&&node| gossip.is_up(node) && !gossip.has_failed(node));
    if working.count() >= COPIES { full_time } else { keepers.all().collect() }
}

/// A node that has been taken off a ledger still has its old copy, so gossip knows better.
pub(super) fn holders_of(peer: &Peer, ledger: LedgerId) -> Vec<NodeId> {
    peer.gossip().state().ledger(ledger).map(|fact| holders(peer, &fact.keepers)).unwrap_or_default()
}

pub(super) fn jobs_of(ledger: LedgerId) -> RangeInclusive<JobKey> {
    JobKey { ledger, index: 0 }..=JobKey { ledger, index: u16::MAX }
}

impl Payloads {
    /// A quick job may have come and gone before the next round.
    pub fn on_job_changed(&self, key: JobKey) {
        self.core.read(|peer| self.follow_job(peer, key));
    }

    /// Before a stop, since the node may stay off for longer than an environment may be kept.
    pub async fn erase_unused(&self) {
        self.follow_ledgers();
        self.store.sweep(Instant::now() + PROMISE, self.rerun_window()).await;
    }

    pub(super) async fn keep_up(self: Rc<Self>) {
        let sweeping = async {
            for round in (0..SWEEPS_PER_ROUND).cycle() {
                if round == 0 {
                    self.store.sweep_all_pieces();
                }
                self.follow_ledgers();
                self.store.sweep(Instant::now(), self.rerun_window()).await;
                self.promised.borrow_mut().retain(|_, at| at.elapsed() < TRUSTED_PROMISE);
                sleep(SWEEP_INTERVAL).await;
            }
        };
        let scrubbing = async {
            let mut last = None;
            loop {
                sleep(SCRUB_INTERVAL).await;
                last = self.store.scrub(last, SCRUB_AGE).await;
            }
        };
        tokio::join!(sweeping, scrubbing, self.keep_fetching(), self.keep_shedding());
    }

    pub(super) fn follow_ledgers(&self) {
        self.core.read(|peer| {
            let (ledgers, queue) = (peer.ledgers(), &peer.gossip().state().queue);
            let applied = BTreeMap::from_iter(ledgers.kept().filter_map(|(id, _)| Some((id, ledgers.applied(id)?))));
            let before = std::mem::replace(&mut self.kept.borrow_mut().applied, applied.clone());
            let changed = before.keys().chain(applied.keys()).filter(|id| before.get(id) != applied.get(id));
            for &ledger in BTreeSet::from_iter(changed) {
                let mut keys =
                    BTreeSet::from_iter(self.kept.borrow().unfinished.range(jobs_of(ledger)).map(|it| *it.0));
                keys.extend(ledgers.payloads(ledger).map(|(key, ..)| key));
                keys.extend(queue.all_in(ledger).map(|job| job.key));
                keys.into_iter().for_each(|key| self.follow_job(peer, key));
            }
            let pin = |(uid, payload): (u32, Arc<PayloadRef>)| self.store.pin(BlobKey::named_by(uid, &payload));
            let kept = &mut *self.kept.borrow_mut();
            kept.pending = peer.pending_payloads().map(pin).collect();
            kept.unarchived.retain(|key, (records, _)| ledgers.archived(key.ledger).is_some_and(|it| it < *records));
            for uid in self.store.take_damaged() {
                for (key, _) in kept.unfinished.iter().filter(|(_, job)| job.uid == uid) {
                    kept.lacking.entry(*key).or_insert(Some(Instant::now()));
                }
            }
        });
    }

    fn follow_job(&self, peer: &Peer, key: JobKey) {
        let (queue, kept) = (&peer.gossip().state().queue, &mut *self.kept.borrow_mut());
        let (summary, stored) = (queue.get(key), peer.ledgers().payload(key));
        let ended = summary.filter(|job| job.state().is_final());
        if ended.is_some() || queue.is_pruned(key.ledger) {
            let (former, _) = (kept.unfinished.remove(&key), kept.lacking.remove(&key));
            if let Some((job, payload)) = ended.zip(former.as_ref().map(|it| &it.payload).or(stored)) {
                let is_archived = peer.ledgers().archived(key.ledger).is_none_or(|below| below >= job.records);
                let commands = self.on_ended(job, payload, holders_of(peer, key.ledger).contains(&self.core.id()));
                kept.unarchived
                    .extend((!is_archived && !commands.keys().is_empty()).then_some((key, (job.records, commands))));
            }
        } else if let Some(payload) = stored.filter(|_| !kept.unfinished.contains_key(&key)) {
            let from_ledger = || peer.ledgers().payloads(key.ledger).find(|it| it.0 == key).map(|it| it.1.user.uid);
            let Some(uid) = summary.map(|job| job.info.user.uid).or_else(from_ledger) else { return };
            let pin = self.store.pin(BlobKey::named_by(uid, payload));
            if payload.bundle.is_some() || !pin.keys().iter().all(|&key| self.store.has(key)) {
                kept.lacking.insert(key, Some(Instant::now()));
            }
            kept.unfinished.insert(key, Kept { uid, payload: payload.clone(), pin: Some(pin) });
        }
    }

    /// Returns a pin on its commands. The rest of a job that did not complete stays for `rerun`.
    fn on_ended(&self, job: &Summary, payload: &PayloadRef, is_holder: bool) -> Pin {
        let (commands, rest): (Vec<_>, Vec<_>) =
            BlobKey::named_by(job.info.user.uid, payload).partition(|key| key.kind == BlobKind::Command);
        if job.state() != JobState::Completed && is_holder {
            let until = job.ended.unwrap_or_else(clock::wall) + self.rerun_window();
            rest.into_iter().for_each(|key| self.store.keep_until(key, until));
        }
        self.store.pin(commands)
    }

    fn rerun_window(&self) -> Duration {
        limits::RERUN_WINDOW.min(self.core.read(|peer| peer.gossip().state().settings.retention()))
    }

    async fn keep_fetching(&self) {
        let (mut fetches, mut rounds, mut with_files) = (FuturesUnordered::new(), interval(FOLLOW_INTERVAL), 0);
        rounds.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            while let Some((key, uid, payload)) =
                (fetches.len() < FETCHES).then(|| self.next_to_fetch(with_files < FETCHES / 2)).flatten()
            {
                with_files += usize::from(payload.bundle.is_some());
                fetches.push(async move { (key, self.fetch(key, uid, &payload).await, payload.bundle.is_some()) });
            }
            tokio::select! {
                _ = rounds.tick() => self.follow_ledgers(),
                Some((key, is_whole, has_files)) = fetches.next() => {
                    with_files -= usize::from(has_files);
                    let lacking = &mut self.kept.borrow_mut().lacking;
                    if lacking.remove(&key).is_some() && !is_whole {
                        lacking.insert(key, Some(Instant::now() + RETRY_INTERVAL));
                    }
                }
            }
        }
    }

    fn next_to_fetch(&self, takes_files: bool) -> Option<(JobKey, u32, Arc<PayloadRef>)> {
        let (KeptJobs { unfinished, lacking, applied, .. }, now) = (&mut *self.kept.borrow_mut(), Instant::now());
        let is_holder = |ledger| self.core.read(|peer| holders_of(peer, ledger).contains(&self.core.id()));
        for &ledger in applied.keys().filter(|_| !self.core.is_stopping()) {
            let is_due = |(key, due): &(&JobKey, &mut Option<Instant>)| {
                due.is_some_and(|due| due <= now)
                    && (takes_files || unfinished.get(key).is_some_and(|job| job.payload.bundle.is_none()))
            };
            if let Some((&key, due)) = lacking.range_mut(jobs_of(ledger)).find(is_due).filter(|_| is_holder(ledger)) {
                let job = unfinished.get_mut(&key)?;
                job.pin.get_or_insert_with(|| self.store.pin(BlobKey::named_by(job.uid, &job.payload)));
                *due = None;
                return Some((key, job.uid, job.payload.clone()));
            }
        }
        None
    }

    /// Returns whether it is whole here.
    async fn fetch(&self, key: JobKey, uid: u32, payload: &PayloadRef) -> bool {
        let ended = async {
            while self.kept.borrow().unfinished.contains_key(&key) {
                sleep(FOLLOW_INTERVAL).await;
            }
        };
        let sources = || self.sources_of_files(key);
        tokio::select! {
            held = self.fetcher.hold(uid, payload, &sources, Reason::Holding) => {
                held.inspect_err(|error| tracing::debug!("cannot fetch a job's payload: {}", error.cause)).is_ok()
            }
            () = ended => false,
        }
    }
}
