use proptest::prelude::*;

use super::*;
use crate::{
    model::{JobState, OnLost},
    testing,
};

const A: NodeId = NodeId(1);
const B: NodeId = NodeId(2);

struct Ledger(LedgerState);

impl Ledger {
    fn with(info: JobInfo) -> Self {
        let keepers = Keepers { voters: [A].into(), ..Keepers::default() };
        let mut ledger = Self(LedgerState::genesis(LedgerId(7), A, keepers, WallTime(0)));
        ledger.apply(Change::submit(info.into(), testing::payload()));
        ledger
    }

    fn apply(&mut self, change: Change) -> Option<OwedReply> {
        self.0.applied += 1;
        self.0.apply(Entry { at: WallTime(self.0.applied), change })
    }

    /// The place and attempt number granted.
    fn claim(&mut self, runner: NodeId, claim: u64) -> Option<(u32, u32)> {
        let claims = vec![(ClaimId(claim), Arc::default())];
        let Some(OwedReply::Answer(_, answer)) =
            self.apply(Change::Update { runner, endings: vec![], claims, pinned: false })
        else {
            panic!("a report is always answered")
        };
        answer.granted.first().map(|job| (job.grants[0].place, job.grants[0].attempt))
    }

    fn end(&mut self, runner: NodeId, claim: u64, cause: Cause) {
        let endings = vec![(ClaimId(claim), Outcome { exit_code: Some(0), ..cause.into() })];
        self.apply(Change::Update { runner, endings, claims: vec![], pinned: false });
    }

    fn state(&self) -> JobState {
        self.0.summary(0).unwrap().state()
    }
}

#[test]
fn a_job_counts_towards_the_kept_bytes_until_it_ends() {
    let (mut ledger, each) = (Ledger::with(testing::job_info(11, None)), testing::payload().size());
    ledger.apply(Change::submit(testing::job_info(21, None).into(), testing::payload()));
    ledger.claim(A, 1);
    assert_eq!(ledger.0.kept_bytes(), 2 * each);
    ledger.end(A, 1, Cause::Exited);
    assert_eq!(ledger.0.kept_bytes(), each);
    assert_eq!(LedgerState::decode(&codec::encode(&ledger.0)).unwrap().kept_bytes(), each);
}

#[test]
fn a_repeated_submit_makes_one_job() {
    let mut ledger = Ledger::with(testing::job_info(11, None));
    ledger.apply(Change::submit(testing::job_info(11, None).into(), testing::payload()));
    assert_eq!(ledger.0.job_count(), 1);
}

#[test]
fn a_repeated_claim_gets_the_same_grant_and_none_after_its_ending() {
    let mut ledger = Ledger::with(testing::job_info(11, Some(5)));
    assert_eq!([ledger.claim(A, 1), ledger.claim(A, 1)], [Some((0, 1)); 2]);
    ledger.end(A, 1, Cause::Exited);
    assert_eq!(ledger.claim(A, 1), None);
}

#[test]
fn a_decline_costs_no_attempt_and_bars_only_that_node() {
    let mut ledger = Ledger::with(testing::job_info(11, None));
    ledger.claim(A, 1);
    ledger.end(A, 1, Cause::Declined("no such folder".into()));
    assert_eq!([ledger.claim(A, 2), ledger.claim(B, 1)], [None, Some((0, 1))]);
    assert_eq!(ledger.0.summary(0).unwrap().nodes, [B]);
}

#[test]
fn retries_stop_at_the_cap() {
    let mut ledger = Ledger::with(testing::job_info(11, None));
    for attempt in 1..=limits::ATTEMPTS {
        assert_eq!(ledger.claim(A, attempt.into()), Some((0, attempt)));
        ledger.apply(Change::Expire(vec![(A, ClaimId(attempt.into()))]));
    }
    assert_eq!(ledger.state(), JobState::Lost);
}

#[test]
fn silence_does_not_end_a_pinned_attempt() {
    let mut ledger = Ledger::with(testing::job_info(11, None));
    ledger.claim(A, 1);
    ledger.apply(Change::Pin(vec![(A, ClaimId(1))]));
    ledger.apply(Change::Expire(vec![(A, ClaimId(1))]));
    assert_eq!((ledger.state(), ledger.claim(B, 1)), (JobState::Running, None));
    ledger.apply(Change::Forget(vec![(A, ClaimId(1))]));
    assert_eq!(ledger.claim(B, 2), Some((0, 2)));
}

#[test]
fn the_first_outcome_of_a_race_stands() {
    let mut ledger = Ledger::with(JobInfo { on_lost: OnLost::Race, ..testing::job_info(11, None) });
    ledger.claim(A, 1);
    ledger.apply(Change::Expire(vec![(A, ClaimId(1))]));
    assert_eq!(ledger.claim(B, 1), Some((0, 2)));
    ledger.end(A, 1, Cause::Exited);
    ledger.end(B, 1, Cause::Signal(9));
    assert_eq!((ledger.state(), ledger.0.attempts().count()), (JobState::Completed, 0));
}

proptest! {
    #[test]
    fn every_task_is_in_one_state_and_a_snapshot_loses_nothing(
        mode in prop::sample::select(vec![OnLost::Retry, OnLost::Wait, OnLost::Race]),
        max_running in prop::option::of(1..4u32),
        steps in prop::collection::vec((0..40u8, 1..3u64, any::<prop::sample::Index>()), 0..80),
    ) {
        let mut info = JobInfo { on_lost: mode, ..testing::job_info(11, Some(8)) };
        info.request.array.as_mut().unwrap().max_running = max_running;
        let mut ledger = Ledger::with(info);
        let mut keys = vec![(A, ClaimId(0))];
        for (action, runner, pick) in steps {
            let was = ledger.0.summary(0).unwrap();
            let (holder, claim) = *pick.get(&keys);
            match action {
                0..16 => {
                    keys.push((NodeId(runner), ClaimId(keys.len() as u64)));
                    ledger.claim(NodeId(runner), keys.len() as u64 - 1);
                }
                16..24 => ledger.end(holder, claim.0, Cause::Exited),
                24..28 => ledger.end(holder, claim.0, Cause::Lost),
                28..31 => ledger.end(holder, claim.0, Cause::Unstarted),
                31..38 => drop(ledger.apply(Change::Expire(vec![(holder, claim)]))),
                38 => drop(ledger.apply(Change::Pin(vec![(holder, claim)]))),
                _ => drop(ledger.apply(Change::Cancel(vec![0]))),
            }
            let now = ledger.0.summary(0).unwrap();
            prop_assert_eq!(now.waiting + now.running + now.finished.values().sum::<u32>(), 8);
            prop_assert!(now.running <= max_running.unwrap_or(8));
            prop_assert_eq!(now.state().is_final(), now.ended.is_some());
            prop_assert!(!was.state().is_final() || was == now);
            let restored = LedgerState::decode(&codec::encode(&ledger.0)).unwrap();
            prop_assert_eq!(&restored.index.live, &ledger.0.index.live);
            prop_assert_eq!(&restored.index.claimable, &ledger.0.index.claimable);
            prop_assert_eq!(restored.summary(0).unwrap(), now);
        }
    }
}
