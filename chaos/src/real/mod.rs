//! Faults against real processes: real `peerq` nodes run real jobs in a [`lab`], and [`crate::check`] judges them.

mod accounts;
mod clients;
mod command;
mod inject;
pub mod lab;
mod plan;
pub mod recovery;
mod report;
mod round;
pub mod sending;
mod survey;

use std::{
    collections::BTreeMap,
    path::Path,
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;
use clients::{Clients, Told};
pub use command::{Args, main};
use inject::Injector;
use lab::{CORES, Client, GPUS, Lab, now};
pub use report::{Trial, TrialReport};

use crate::check::{self, Answer, Fault, FaultKind, History, Rule, Violation};

/// After the last fault, a cluster in which no job ends for this long is stuck.
const STALL_LIMIT: Duration = Duration::from_secs(60);
const SETTLE_POLL: Duration = Duration::from_secs(1);

/// Builds a lab on the calling thread, with the consequences that [`Lab::build`] gives.
pub fn run(binary: &Path, trial: Trial, mut announce: impl FnMut(&Fault)) -> Result<TrialReport> {
    let mut lab = Lab::build(binary, trial.machines)?;
    let rounds = plan::plan(trial.seed, trial.faults, trial.machines);
    for jump in rounds.iter().flat_map(|round| &round.overlapping).filter(|it| it.kind == FaultKind::ClockJump) {
        lab[jump.victims[0]].has_false_clock = true;
    }
    lab.found()?;
    // A record bears the time of a clock that may be 400 days slow, and must not expire for that.
    lab[0].client.ask(&["set", "retention", "3650d"])?;
    let (nodes, clients, announce) = (lab.clients(), &Clients::default(), &mut announce);
    let machines = nodes.iter().map(|node| node.name.clone()).collect();
    let history = History { machines, cores: CORES, gpus: GPUS, ..History::default() };
    let mut injector = Injector { lab: &mut lab, clients, announce, history, crashes: Vec::new() };
    let played = (1..).zip(&rounds).try_for_each(|(number, it)| round::play(&mut injector, it, number, trial.seed));
    let last_answers = played.and_then(|()| settle(&mut injector, &nodes));
    let Injector { mut history, mut crashes, .. } = injector;
    let remembered = last_answers.and_then(|answers| {
        history.answers = answers;
        accounts::gather(&mut lab).map(|accounts| history.accounts = accounts)
    });
    let Told { submits, answers, .. } = std::mem::take(&mut *clients.told());
    let answers = [answers, history.answers].concat();
    let history = History { submits, answers, runs: lab.witness.all_runs()?, ..history };
    let logs = BTreeMap::from_iter(lab.machines.iter().map(|it| (it.client.name.clone(), last_words(it))));
    for line in logs.values().flat_map(|log| log.lines()).filter(|line| line.contains("panicked")) {
        crashes.push(Violation { rule: Rule::NoCrash, at: now(), what: line.into() });
    }
    // A run that broke off has no verdict, but its logs say why.
    let breakdown = remembered.err();
    let violations = [crashes, if breakdown.is_none() { check::check(&history) } else { Vec::new() }].concat();
    Ok(TrialReport { trial, history, violations, breakdown, logs })
}

/// Waits until every node lists the same jobs, all ended, or until nothing moves. Returns the endings that they list.
fn settle(injector: &mut Injector, users: &[Client]) -> Result<Vec<Answer>> {
    let (mut lists, mut changed) = (Vec::new(), Instant::now());
    loop {
        injector.revive()?;
        // A node that cannot do it shows in the verdict, as jobs that never end.
        drop(users[0].release_held_jobs());
        let latest = Vec::from_iter(users.iter().map(|user| user.states().ok()));
        if latest != lists {
            (lists, changed) = (latest, Instant::now());
        }
        let have_ended = |states: &BTreeMap<String, String>| states.values().all(|state| Client::is_final(state));
        let is_settled = lists.iter().all(|list| list.as_ref().is_some_and(have_ended) && *list == lists[0]);
        // Twice in a row, since a steward that was just elected may have more to tell.
        if changed.elapsed() > if is_settled { SETTLE_POLL } else { STALL_LIMIT } {
            break;
        }
        thread::sleep(SETTLE_POLL);
    }
    let heard = now();
    let answers = users.iter().zip(lists).flat_map(|(user, list)| {
        let endings = list.into_iter().flatten().filter(|(_, state)| Client::is_final(state));
        endings.map(|(label, state)| Answer { label, machine: user.name.clone(), heard, state })
    });
    Ok(answers.collect())
}

fn last_words(machine: &lab::Machine) -> String {
    let ask = |arguments: &[&str]| machine.client.ask(arguments).unwrap_or_else(|error| format!("{error:#}\n"));
    [machine.log(), ask(&["status", "--json"]), ask(&["jobs", "--json"])].concat()
}
