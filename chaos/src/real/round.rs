//! One round of a run: faults that overlap while users submit, and then a calm spell.

use std::{fs, thread, time::Duration};

use anyhow::{Result, anyhow, bail};

use super::{
    inject::Injector,
    lab::{Lab, now},
    plan::{Planned, Round},
    survey::survey,
};
use crate::check::{FaultKind, Job};

/// A larger cluster gets no more work than this, so that a small host can run it. Its other nodes are often idle.
const MAX_USERS: usize = 5;
/// Each holds a core for a whole round.
const LONG_JOBS: usize = 2;
const LONG_LEASE_S: u32 = 10;
const LARGE_SCRIPT_BYTES: usize = 3 << 20;
const MAX_LARGE_SCRIPTS: usize = 8;

pub fn play(injector: &mut Injector, round: &Round, number: u64, seed: u64) -> Result<()> {
    let (clients, mut users) = (injector.clients, injector.lab.clients());
    users.truncate(MAX_USERS);
    let prefixes = Vec::from_iter(users.iter().map(|user| format!("{}-{number}", user.name)));
    let long_jobs = Vec::from_iter(prefixes.iter().take(LONG_JOBS).map(|prefix| format!("{prefix}-long")));
    // These keep ledgers open and attempts running through the calm spell, so that there is something to recover.
    for (user, prefix) in users.iter().zip(&prefixes) {
        clients.submit(user, Job { is_held: true, beats: 1, ..Job::new(&format!("{prefix}-held")) })?;
    }
    for (user, label) in users.iter().zip(&long_jobs) {
        clients.submit(user, Job { lease_s: LONG_LEASE_S, ..Job::new(label) })?;
    }

    clients.set_open(true);
    let cured = thread::scope(|scope| {
        let seeds = (1..).map(|place: u64| seed ^ (place << 56) ^ (number << 40));
        let threads = users.iter().zip(&prefixes).zip(seeds);
        let threads = threads.map(|((user, prefix), seed)| scope.spawn(move || clients.work(user, prefix, seed)));
        let threads = Vec::from_iter(threads);
        let (played, cured) = (injector.play(&round.overlapping), now());
        clients.set_open(false);
        let worked = threads.into_iter().map(|it| it.join().unwrap_or_else(|_| Err(anyhow!("a client panicked"))));
        worked.fold(played, Result::and).map(|()| cured)
    })?;
    survey(injector, cured, None)?;
    round.alone.iter().try_for_each(|planned| strike_alone(injector, planned))?;

    // What cannot be released now is released when the run ends.
    drop(users[0].release_held_jobs());
    long_jobs.iter().try_for_each(|label| injector.lab.witness.finish(label))
}

fn strike_alone(injector: &mut Injector, planned: &Planned) -> Result<()> {
    injector.play_alone(planned, |injector, fault| match fault.kind {
        FaultKind::RestartDaemon => Ok(()),
        FaultKind::FullDisk => {
            exhaust_store(injector.lab, planned.victims[0])?;
            survey(injector, now(), Some(fault))
        }
        _ => survey(injector, fault.from, Some(fault)),
    })?;
    survey(injector, now(), None)
}

/// A full disk harms nothing until the store has used up the blocks that it already has.
fn exhaust_store(lab: &Lab, place: usize) -> Result<()> {
    fs::write(lab.witness.dir.join("large.sh"), format!("#!/bin/sh\n#{}\n", "x".repeat(LARGE_SCRIPT_BYTES)))?;
    let client = &lab[place].client;
    // After one failed write the store reuses its log, and may have room again.
    let is_taken = |tries: u64| {
        thread::sleep(Duration::from_millis(300 * tries));
        client.ask(&["submit", "--hold", "large.sh"]).is_ok()
    };
    if (0..MAX_LARGE_SCRIPTS).all(|_| (0..3).any(is_taken)) {
        bail!("{} took {MAX_LARGE_SCRIPTS} large scripts with its disk full", client.name);
    }
    Ok(())
}
