//! Asks every node how things stand, until the checker can say whether the sixth promise was kept.

use std::{thread::sleep, time::Duration};

use anyhow::Result;

use super::{inject::Injector, lab::now};
use crate::check::{self, Fault, FaultKind, Micros, SECOND, Survey};

const POLL: Duration = Duration::from_millis(500);
/// Sooner than this, a healthy status may only mean that the last fault has not been noticed.
const MIN_CALM: Micros = 2 * SECOND;

/// `fault` is the one that is on, if any is. No job may be submitted meanwhile, since that could wake a ledger up.
pub fn survey(injector: &mut Injector, since: Micros, fault: Option<Fault>) -> Result<()> {
    let off = fault.iter().filter(|fault| fault.kind == FaultKind::KillMachine).flat_map(|fault| &fault.machines);
    let (off, mut clients) = (Vec::from_iter(off), injector.lab.clients());
    clients.retain(|client| !off.contains(&&client.name));
    injector.history.submits = injector.clients.told().submits.clone();
    loop {
        sleep(POLL);
        injector.revive()?;
        let asked = now();
        let statuses = clients.iter().map(|client| client.status()).collect();
        let survey = Survey { since, fault: fault.clone(), asked, heard: now(), statuses };
        injector.history.runs = injector.lab.witness.all_runs()?;
        if (fault.is_some() || survey.waited() >= MIN_CALM) && check::is_conclusive(&injector.history, &survey) {
            injector.history.surveys.push(survey);
            return Ok(());
        }
    }
}
