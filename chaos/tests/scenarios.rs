//! Plays every file in `chaos/scenarios`.

use std::fs;

use peerq_chaos::sim::{self, Check, Detail, Rare};

/// A story must hold whatever the keys and timings are.
const SEEDS: u64 = 20;

#[test]
fn every_scenario_holds() {
    let files = Vec::from_iter(fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/scenarios")).unwrap());
    assert!(!files.is_empty());
    let failure = |path: std::path::PathBuf| {
        let text = fs::read_to_string(&path).unwrap();
        let seeds = if text.contains("\nseed ") { 1 } else { SEEDS };
        let (seed, violation) =
            (0..seeds).find_map(|it| Some((it, sim::replay(&text, it, Detail::Nothing).violation?)))?;
        Some(format!(
            "{violation}\n  replay: {} --scenario {}",
            sim::replay_command(seed, sim::Twist::None),
            path.display()
        ))
    };
    let failures: Vec<String> = files.into_iter().filter_map(|file| failure(file.unwrap().path())).collect();
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

#[test]
fn scenarios_reach_the_states_that_seeds_seldom_do() {
    let report = sim::replay(include_str!("../scenarios/unconfirmed_job_outlasts_its_ledger.txt"), 0, Detail::Nothing);
    assert!(report.tally.times(Rare::LedgerFull) > 0);
    let report = sim::replay(include_str!("../scenarios/dependency_is_pruned_in_a_partition.txt"), 0, Detail::Nothing);
    assert!(report.tally.times(Rare::DependencyPruned) > 0);
}

#[test]
fn a_false_expectation_or_a_wrong_word_fails_and_names_its_line() {
    for (line, check, what) in [
        ("expect j running-on=b within=2s", Check::Expected, "line 3: j has running-on=a, not b"),
        ("crash c", Check::WellFormed, "line 3: there is no node \"c\""),
        ("crash a fro=1s", Check::WellFormed, "line 3: \"fro=1s\" means nothing here"),
        ("wait soon", Check::WellFormed, "line 3: \"soon\" is not a time such as 250ms or 1.5s"),
    ] {
        let report = sim::replay(&format!("cluster a,b\nsubmit j at=a on=a runs=9s\n{line}"), 0, Detail::Nothing);
        assert_eq!(report.violation, Some(sim::Violation { check, what: what.into() }));
    }
}
