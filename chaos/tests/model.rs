//! The model, at bounds small enough for every run of the tests.

use peerq_chaos::{
    breaks::Break,
    model::{self, Bounds},
};

const LEASES: Bounds = Bounds { claims: 2, renewals: 2, elections: 1, turns: 0, ticks: 1, broken: None };
const ELECTIONS: Bounds = Bounds { renewals: 1, elections: 2, ..LEASES };
const PINS: Bounds = Bounds { renewals: 1, elections: 0, turns: 2, ..LEASES };

#[test]
fn the_rules_hold_in_every_state() {
    for bounds in [LEASES, ELECTIONS, PINS] {
        let findings = model::check(bounds);
        assert!(findings.violations.is_empty(), "{findings}");
        assert_eq!(findings.unreached, [""; 0]);
    }
}

#[test]
#[cfg(debug_assertions)]
fn each_break_of_a_lease_rule_runs_a_task_twice() {
    let of_leases = [Break::SkipFreeze, Break::RenewWithoutQuorum, Break::ExpirePinned, Break::IgnoreClockDrift];
    let others = [(Break::RenewUnlogged, ELECTIONS), (Break::UnpinUnasked, PINS), (Break::ObeyLatePin, PINS)];
    for (chosen, bounds) in of_leases.map(|it| (it, LEASES)).into_iter().chain(others) {
        let findings = model::check(Bounds { broken: Some(chosen), ..bounds });
        let overlaps = findings.violations.iter().any(|(rule, _)| *rule == "one attempt runs at a time");
        assert!(overlaps, "{chosen:?}: {findings}");
    }
}
