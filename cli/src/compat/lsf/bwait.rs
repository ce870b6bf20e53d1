//! `bwait`, which takes the conditions of `bsub -w`.

use std::{
    process::ExitCode,
    sync::mpsc,
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;
use peerq_model::{After, Dependency, JobState};

use super::{bjobs::FAILURE, bsub::depend};
use crate::{
    client::Daemon,
    compat::common::{Args, Command, Stdout, Style, Syntax, count_within, reject},
    output::remark,
    session::find_named_jobs,
    spec::{JobRef, JobSpec},
};

pub const BWAIT: Command = Command::new("bwait", "", &SYNTAX, main);

const SYNTAX: Syntax = Syntax { style: Style::SingleDash, supported: &["-t=, -w="], ignored: "", refused: &[] };

/// As in LSF, a year.
const MAX_MINUTES: u32 = 525_600;
/// A node announces only a job's end, so its start is asked for.
const START_POLL: Duration = Duration::from_millis(500);

fn main(args: &Args, _: &mut Stdout) -> Result<ExitCode> {
    let Some(condition) = args.value("-w") else { reject!("no condition was given", remedy = "-w 'ended(ID)'") };
    let minutes = args.value("-t").map_or(Ok(MAX_MINUTES), |text| count_within(text, 1, MAX_MINUTES))?;
    let mut spec = JobSpec::default();
    depend(&mut spec, condition)?;
    spec.diagnostics.require_no_refusal()?;
    find_named_jobs(&mut spec)?;
    let (needs_one, after, (sender, verdicts)) =
        (spec.request.needs_one_dependency, spec.request.after, mpsc::channel());
    // One that is met ends the wait for any, and one that fails ends the wait for all.
    let groups = if needs_one { after.into_iter().map(|one| vec![one]).collect() } else { vec![after] };
    let (count, deadline) = (groups.len(), Instant::now() + Duration::from_mins(minutes.into()));
    for group in groups {
        let (daemon, sender) = (Daemon::find()?, sender.clone());
        thread::Builder::new().spawn(move || {
            let mut verdicts = group.iter().map(|one| is_met(&daemon, one));
            drop(sender.send(verdicts.find(|is_met| !matches!(is_met, Ok(true))).unwrap_or(Ok(true))));
        })?;
    }
    let mut verdicts =
        (0..count).map(|_| verdicts.recv_timeout(deadline.saturating_duration_since(Instant::now())).ok());
    match verdicts.find(|it| !matches!(it, Some(Ok(false)))).unwrap_or(Some(Ok(false))).transpose()? {
        Some(true) => return Ok(ExitCode::SUCCESS),
        Some(false) => remark("Wait condition is never satisfied"),
        None => remark("Wait condition is not satisfied, and the time is up"),
    }
    Ok(FAILURE.into())
}

/// Returns once that is settled.
fn is_met(daemon: &Daemon, Dependency { after, number, task, .. }: &Dependency) -> Result<bool> {
    let job = JobRef(*number, *task);
    if *after == After::Start {
        while daemon.show(job).map(|job| job.attempt == 0 && job.state == JobState::Pending)? {
            thread::sleep(START_POLL);
        }
        return Ok(true);
    }
    let has_completed = daemon.wait(job)?.state == JobState::Completed;
    Ok(*after == After::Any || has_completed != (*after == After::NotOk))
}
