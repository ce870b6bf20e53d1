use proptest::prelude::*;

use super::*;
use crate::{
    model::{JobState, OnLost, Position, Record},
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
            self.apply(Change::Update { runner, endings: vec![], claims, pinned: false, details: [].into() })
        else {
            panic!("a report is always answered")
        };
        answer.granted.first().map(|job| (job.grants[0].place, job.grants[0].attempt))
    }

    fn end(&mut self, runner: NodeId, claim: u64, cause: Cause) {
        self.end_as(runner, claim, Outcome { exit_code: Some(0), ..cause.into() });
    }

    fn end_as(&mut self, runner: NodeId, claim: u64, outcome: Outcome) {
        let (endings, details) = (vec![(ClaimId(claim), outcome)], [(ClaimId(claim), Default::default())].into());
        self.apply(Change::Update { runner, endings, claims: vec![], pinned: false, details });
    }

    /// The state in each record that waits for an archive.
    fn records(&self) -> Vec<(&'static str, JobState)> {
        let state = |record| match record {
            Some(Record::Attempt(attempt)) => ("attempt", attempt.outcome.state()),
            Some(Record::Job(job)) => ("job", job.summary.state()),
            other => panic!("{other:?}"),
        };
        self.0.unarchived().map(|(_, record)| state(record())).collect()
    }

    fn state(&self) -> JobState {
        self.0.summary(0).unwrap().state()
    }
}

#[test]
fn each_attempt_and_then_the_job_is_recorded_once_and_kept_until_it_is_archived() {
    let mut ledger = Ledger::with(testing::job_info(11, None));
    ledger.claim(A, 1);
    ledger.apply(Change::Estimate(vec![((A, ClaimId(1)), Default::default())]));
    ledger.apply(Change::Expire(vec![(A, ClaimId(1))]));
    ledger.claim(B, 1);
    [A, B, B].into_iter().for_each(|runner| ledger.end(runner, 1, Cause::Exited));
    let all = [("attempt", JobState::Lost), ("attempt", JobState::Completed), ("job", JobState::Completed)];
    assert_eq!((ledger.records(), ledger.0.summary(0).unwrap().records), (all.into(), 3));
    ledger.apply(Change::Archived(2));
    assert_eq!(Ledger(LedgerState::decode(&codec::encode(&ledger.0)).unwrap()).records(), all[2..]);
    ledger.apply(Change::Archived(Position::END));
    assert_eq!(ledger.0.archived_below(), 3, "an open ledger may yet make records");
}

#[test]
fn a_failed_task_runs_again_as_often_as_it_may_and_a_lost_one_uses_up_no_retry() {
    let mut info = testing::job_info(11, None);
    info.request.retries = 7;
    let mut ledger = Ledger::with(info);
    for claim in 1..=9 {
        assert_eq!(ledger.claim(A, claim), Some((0, claim as u32)));
        let cause = if claim == 2 { Cause::Lost } else { Cause::Exited };
        ledger.end_as(A, claim, Outcome { exit_code: Some(1), ..cause.into() });
    }
    assert_eq!(ledger.state(), JobState::Failed);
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
