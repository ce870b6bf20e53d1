//! Each deliberate break is caught, by the check that it should offend.
#![cfg(debug_assertions)]

use std::fs;

use peerq_chaos::{
    breaks::{self, Break},
    sim::{self, Check, Detail, SimReport, Twist},
};

/// A break, the check that it offends, and a scenario that trips that.
const CATCHES: [(Break, Check, &str); 24] = [
    (Break::AcknowledgeBeforeSync, Check::Durable, "blackout_loses_no_job"),
    (Break::SkipFreeze, Check::NoOverlap, "cut_off_runner_freezes_before_the_retry"),
    (Break::RenewWithoutQuorum, Check::NoOverlap, "deposed_steward_renews_nothing"),
    (Break::ReuseReservation, Check::Exclusive, "two_origins_want_the_same_gpus"),
    (Break::ReviveRetiredLedger, Check::StaysRetired, "retired_ledger_stays_retired"),
    (Break::ExpirePinned, Check::NoOverlap, "pinned_attempt_is_never_retried"),
    (Break::IgnoreClockDrift, Check::NoOverlap, "slow_clock_freezes_in_time"),
    (Break::StartGangEarly, Check::AllNodes, "gang_loses_a_node"),
    (Break::ResumeOverBorrower, Check::Exclusive, "urgent_job_borrows_a_gpu"),
    (Break::IgnoreDependencies, Check::InOrder, "array_follows_another_origin"),
    (Break::UnpinUnasked, Check::NoOverlap, "pinned_attempt_is_never_retried"),
    (Break::OverlookIdleLearner, Check::Progress, "restart_keeps_failover"),
    (Break::KeepPins, Check::Progress, "pin_is_taken_back"),
    (Break::CutPlanShort, Check::Progress, "backlog_stops_no_later_job"),
    (Break::RestartLeaseCount, Check::Progress, "lease_outlasts_elections"),
    (Break::NeverRelay, Check::Progress, "gang_goes_around_a_dropped_link"),
    (Break::ArchiveOnOneNode, Check::RecordCopies, "record_waits_for_a_slow_holder"),
    (Break::DropUnconfirmedRecords, Check::RecordCopies, "stand_in_keeps_records_until_the_holder_is_back"),
    (Break::RetireUnarchived, Check::RecordCopies, "record_waits_for_a_slow_holder"),
    (Break::NeverRepair, Check::Remembered, "damaged_record_is_fetched_again"),
    (Break::LeaveWithRecords, Check::RecordCopies, "leaver_hands_its_records_over"),
    (Break::RetryForEver, Check::Retries, "failed_task_runs_again"),
    (Break::IgnoreAdminHold, Check::Access, "only_an_admin_lifts_an_admins_hold"),
    (Break::IgnoreOtherTallies, Check::Rules, "cap_holds_across_origins"),
];

fn trips(report: &SimReport, check: Check) -> bool {
    report.violation.as_ref().is_some_and(|violation| violation.check == check)
}

fn first_catch(chosen: Break, check: Check) -> Option<SimReport> {
    (0..2000).map(|seed| sim::run(seed, Twist::Broken(chosen), Detail::Nothing)).find(|report| trips(report, check))
}

#[test]
fn a_scenario_catches_each_break() {
    for (chosen, check, name) in CATCHES {
        let text = fs::read_to_string(format!("{}/scenarios/{name}.txt", env!("CARGO_MANIFEST_DIR"))).unwrap();
        // Expectations become waits, so that only the referee can object.
        let unexpecting = |line: &str| match line.strip_prefix("expect ") {
            Some(rest) => rest.split_once("within=").map_or(String::new(), |(_, span)| format!("wait {span}")),
            None => line.into(),
        };
        let text = text.lines().map(unexpecting).collect::<Vec<_>>().join("\n");
        let broken = format!("break {}\n{text}", breaks::name(chosen));
        let seed = (0..20).find(|&seed| trips(&sim::replay(&broken, seed, Detail::Nothing), check));
        let seed = seed.unwrap_or_else(|| panic!("{name} missed {chosen:?}"));
        assert_eq!(sim::replay(&text, seed, Detail::Nothing).violation, None, "{name} fails without the break");
    }
}

#[test]
fn seeded_runs_catch_all_but_the_drift() {
    for (chosen, check, _) in CATCHES.into_iter().filter(|(chosen, ..)| *chosen != Break::IgnoreClockDrift) {
        assert!(first_catch(chosen, check).is_some(), "no seed caught {chosen:?}");
    }
}

#[test]
fn fuzzing_panics_a_peer_that_trusts_raft_messages() {
    assert!(first_catch(Break::TrustRaftMessages, Check::NoPanic).is_some());
}

#[test]
fn a_failure_shrinks_to_a_short_scenario_that_fails_alike() {
    let report = first_catch(Break::ReuseReservation, Check::Exclusive).unwrap();
    let short = sim::shrink(report.scenario.clone(), Check::Exclusive);
    assert!(short.len() < report.scenario.len(), "{short:#?}");
    assert!(trips(&sim::replay(&short.join("\n"), 0, Detail::Nothing), Check::Exclusive));
}
