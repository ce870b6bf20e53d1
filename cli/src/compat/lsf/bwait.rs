//! `bwait`, which takes the conditions of `bsub -w`.

use std::{process::ExitCode, sync::mpsc, thread, time::Duration};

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
    let (daemon, after, (sender, verdict)) = (Daemon::find()?, spec.request.after, mpsc::channel());
    thread::Builder::new().spawn(move || {
        let mut verdicts = after.iter().map(|one| is_met(&daemon, one));
        drop(sender.send(verdicts.find(|is_met| !matches!(is_met, Ok(true))).unwrap_or(Ok(true))));
    })?;
    match verdict.recv_timeout(Duration::from_mins(minutes.into())).ok().transpose()? {
        Some(true) => return Ok(ExitCode::SUCCESS),
        Some(false) => remark("Wait condition is never satisfied"),
        None => remark("Wait condition is not satisfied, and the time is up"),
    }
    Ok(FAILURE.into())
}

/// Returns once that is settled.
fn is_met(daemon: &Daemon, Dependency { after, number, .. }: &Dependency) -> Result<bool> {
    if *after == After::Start {
        while daemon.job(*number).map(|job| job.attempt == 0 && !job.state.is_final())? {
            thread::sleep(START_POLL);
        }
        return Ok(true);
    }
    let has_completed = daemon.wait(JobRef(*number, None))?.state == JobState::Completed;
    Ok(*after == After::Any || has_completed != (*after == After::NotOk))
}
