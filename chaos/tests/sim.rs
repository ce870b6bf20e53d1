//! The fixed slice of seeds that every change must pass, and the fuzzing of the same runs.

use std::{ops::Range, thread};

use peerq_chaos::sim::{self, Detail, Rare, Tally, Twist};

fn sweep(seeds: Range<u64>, twist: Twist) -> Tally {
    let half = |parity: u64| {
        let mut tally = Tally::default();
        for seed in seeds.clone().filter(|seed| seed % 2 == parity) {
            let report = sim::run(seed, twist, Detail::Nothing);
            if let Some(violation) = report.violation {
                panic!("{violation}\n  replay: {}", sim::replay_command(seed, twist));
            }
            tally.add(&report.tally);
        }
        tally
    };
    thread::scope(|scope| {
        let (odd, mut tally) = (scope.spawn(|| half(1)), half(0));
        tally.add(&odd.join().expect("the odd seeds pass"));
        tally
    })
}

#[test]
fn a_slice_of_seeds_keeps_the_promises_and_reaches_every_rare_state() {
    let tally = sweep(0..1200, Twist::None);
    // About one seed in a thousand reaches the first two, so `scenarios.rs` requires that a scenario does. No seed
    // lasts for the hour of the third.
    let elsewhere = [Rare::LedgerFull, Rare::DependencyPruned, Rare::HeldForDeclines, Rare::Garbled];
    let missed = Vec::from_iter(tally.unreached().into_iter().filter(|it| !elsewhere.contains(it)));
    assert_eq!(missed, [], "{tally}");
}

#[test]
fn no_altered_message_panics_a_peer_or_spoils_its_store() {
    let tally = sweep(0..200, Twist::Garbled);
    assert!(tally.times(Rare::Garbled) > 10_000, "{tally}");
}

#[test]
fn a_seed_replays_exactly_and_so_does_its_scenario() {
    for seed in 0..8 {
        let first = sim::run(seed, Twist::None, Detail::Messages);
        assert!(first.story == sim::run(seed, Twist::None, Detail::Messages).story, "seed {seed} told two stories");
        assert_eq!(first.tally, sim::run(seed, Twist::None, Detail::Nothing).tally, "the telling changed seed {seed}");
        let replayed = sim::replay(&first.scenario.join("\n"), seed + 1, Detail::Messages);
        assert!(first.story == replayed.story, "the scenario of seed {seed} told another story");
    }
}
