//! The real ledger and the real clock rules, in a form that stateright can compare.

use std::{
    hash::{Hash, Hasher},
    sync::Arc,
    time::Duration,
};

use peerq_gossip::{NodeId, Time, WallTime, codec};
use peerq_model::{
    Cause, ClaimId, JobInfo, JobNumber, JobState, Keepers, LedgerId, LiveAttempt, OnLost, Outcome, Request, User,
};
use peerq_placement::{
    inspect::{self, AttemptKey, Change, Entry, LedgerState, OwedReply, Pins, Renewal},
    wire::Grant,
};

use super::state::{Age, End, Proposal, Slot};

/// Long, so that the expiry margin cannot hide a wrong allowance for drift.
const LEASE: Duration = Duration::from_secs(200);
/// The true time in which both ends, with the clocks below, see the lease run out.
const TRUE_LEASE: Duration = Duration::from_secs(198);
/// The worst case within the promise: the steward's clock runs 9.9% faster than the runner's.
const RUNNER_RATE: f64 = 0.953;
const STEWARD_RATE: f64 = 1.047;

/// Its log index and wall time stand still, so that two ways to one state give the same bytes.
#[derive(Clone, Debug)]
pub struct Ledger(Arc<(LedgerState, Vec<u8>)>);

impl Ledger {
    pub fn with_one_task() -> Self {
        let (origin, at) = (NodeId(1), WallTime(0));
        let info = JobInfo {
            number: JobNumber(11),
            origin,
            user: User { name: "ada".into(), uid: 1000 },
            submitted: at,
            lease: LEASE,
            on_lost: OnLost::Retry,
            request: Request::default(),
            unknown: Default::default(),
        };
        let mut state = LedgerState::genesis(LedgerId(1), origin, Keepers::default(), at);
        state.apply(Entry { at, change: Change::submit(info.into(), Arc::default()) });
        Self::of(state)
    }

    /// Returns the grant that the steward then owes, if any.
    pub fn apply(&mut self, proposal: Proposal) -> Option<Grant> {
        // Without details no attempt is recorded, and so the order of endings makes no new states.
        let report = |slot, endings, claims, pinned| Change::Update {
            runner: key(slot).0,
            endings,
            claims,
            pinned,
            details: Default::default(),
        };
        let change = match proposal {
            Proposal::Claim { slot, pinned } => report(slot, Vec::new(), vec![(key(slot).1, Arc::default())], pinned),
            Proposal::Ending(slot, end) => report(slot, vec![(key(slot).1, outcome(end))], Vec::new(), false),
            Proposal::Expire(slot) => Change::Expire(vec![key(slot)]),
            Proposal::Pin(slot) => Change::Pin(vec![key(slot)]),
            Proposal::Unpin(slot) => Change::Unpin(vec![key(slot)]),
            Proposal::Renewing(slot) => Change::Renewing(vec![key(slot)]),
        };
        let mut state = self.0.0.clone();
        let owed = state.apply(Entry { at: WallTime(0), change });
        *self = Self::of(state);
        let Some(OwedReply::Answer(_, answer)) = owed else { return None };
        answer.granted.first()?.grants.first().cloned()
    }

    pub fn attempt(&self, slot: Slot) -> Option<&LiveAttempt> {
        self.0.0.attempt(key(slot)).map(|(_, attempt)| attempt)
    }

    pub fn renewal(&self, slot: Slot, is_expiring: bool, pins: Pins) -> Renewal {
        self.0.0.renewal(key(slot), is_expiring, pins)
    }

    pub fn is_overdue(&self, slot: Slot, silence: Age, ticks: u8) -> bool {
        let counted = true_span(silence, ticks).mul_f64(STEWARD_RATE);
        self.0.0.attempt(key(slot)).is_some_and(|(job, attempt)| job.is_overdue(attempt, counted))
    }

    pub fn outcome(&self) -> Option<JobState> {
        self.0.0.job(0).filter(|job| job.is_final())?;
        Some(self.0.0.summary(0)?.state())
    }

    fn of(state: LedgerState) -> Self {
        let bytes = codec::encode(&state);
        Self(Arc::new((state, bytes)))
    }
}

/// Whether a runner may still run on a request that it sent this long ago.
pub fn is_in_lease(age: Age, ticks: u8) -> bool {
    Time(0) + true_span(age, ticks).mul_f64(RUNNER_RATE) < inspect::deadline(Time(0), LEASE)
}

fn true_span(age: Age, ticks: u8) -> Duration {
    TRUE_LEASE * u32::from(age) / u32::from(ticks)
}

fn key(slot: Slot) -> AttemptKey {
    (NodeId(1 + u64::from(slot % 2)), ClaimId(slot.into()))
}

fn outcome(end: End) -> Outcome {
    match end {
        End::Exited => Outcome { exit_code: Some(0), ..Cause::Exited.into() },
        End::Lost => Cause::Lost.into(),
        End::Unstarted => Cause::Unstarted.into(),
    }
}

impl PartialEq for Ledger {
    fn eq(&self, other: &Self) -> bool {
        self.0.1 == other.0.1
    }
}

impl Hash for Ledger {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        self.0.1.hash(hasher);
    }
}
