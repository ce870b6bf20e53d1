//! `bkill`, `bstop` and `bresume`

use std::{ffi::OsString, process::ExitCode};

use anyhow::{Error, Result, bail};
use nix::libc::{SIGCONT, SIGKILL, SIGSTOP};
use peerq_api::{JobChange, JobResult};
use peerq_placement::model::Reach;

use super::{FAILURE, admits, parse_jobs};
use crate::{
    console::say,
    dialects::{
        Command,
        rows::Row,
        steering::{Deed, Steering},
        syntax::{Given, Style, Syntax},
    },
    ids::Selection,
    job_options::parse_signal,
};

pub const BKILL: Command = Command { name: "bkill", operands: "[ID... | 0]", syntax: &KILLING, main: kill };
pub const BSTOP: Command = Command { name: "bstop", operands: "[ID... | 0]", syntax: &PAUSING, main: stop };
pub const BRESUME: Command = Command { name: "bresume", operands: "[ID... | 0]", syntax: &PAUSING, main: resume };

const FILTERS: &str = "-J=, -m=, -q=, -u=";
const NO_GROUPS: (&str, &str) = ("-app=, -g=, -sla=", "no job has one; choose by name or id");
const KILLING: Syntax =
    Syntax { style: Style::Words, works: &[FILTERS, "-s="], idle: "-b, -C=, -r", refused: &[NO_GROUPS] };
const PAUSING: Syntax = Syntax { style: Style::Words, works: &[FILTERS], idle: "-C=", refused: &[NO_GROUPS] };

fn kill(words: Vec<OsString>) -> Result<ExitCode> {
    let given = KILLING.read(words)?;
    steer(&given, given.value("-s").map_or(Ok(SIGKILL), parse_signal).map_err(Error::msg)?)
}

fn stop(words: Vec<OsString>) -> Result<ExitCode> {
    steer(&PAUSING.read(words)?, SIGSTOP)
}

fn resume(words: Vec<OsString>) -> Result<ExitCode> {
    steer(&PAUSING.read(words)?, SIGCONT)
}

fn steer(given: &Given, signal: i32) -> Result<ExitCode> {
    let mut steering = Steering::new()?;
    let ids = if given.operands.iter().all(|word| word == "0") {
        matching(&steering, given, signal)?
    } else {
        parse_jobs(&given.operands)?
    };
    if ids.is_empty() {
        steering.fail("No matching job found");
    }
    let (deed, word) = match signal {
        SIGKILL => (Deed::CANCEL, "terminated"),
        // As in LSF, to stop a job that waits is to hold it.
        SIGSTOP => (Deed::Change(JobChange::Pause), "stopped"),
        SIGCONT => (Deed::Change(JobChange::Unpause), "resumed"),
        _ => (Deed::Signal(signal, Reach::All), "signaled"),
    };
    for (&id, result) in ids.iter().zip(steering.apply(&ids, deed)?) {
        let tasks =
            id.1.map(|(first, last)| if first == last { format!("[{first}]") } else { format!("[{first}-{last}]") });
        let name = format!("Job <{}{}>", id.0, tasks.unwrap_or_default());
        match result {
            JobResult::Unknown(_) => steering.fail(format_args!("{name}: No matching job found")),
            JobResult::Ended(_) => steering.fail(format_args!("{name}: Job has already finished")),
            _ if steering.report(id, &result, deed.is_cancel()) => say(format_args!("{name} is being {word}"))?,
            _ => {}
        }
    }
    Ok(steering.status(FAILURE))
}

/// With 0 or a name, every job that fits. With other filters alone, the latest.
fn matching(steering: &Steering, given: &Given, signal: i32) -> Result<Vec<Selection>> {
    let is_all = !given.operands.is_empty() || given.has("-J");
    if !is_all && !["-m", "-q", "-u"].iter().any(|option| given.has(option)) {
        bail!("no job is named\ntry: an id, or 0 for all of yours");
    }
    let jobs = steering.home.jobs(false)?;
    // A host stands for an array's tasks that run there. Only a stop or a resume cannot be had for single tasks.
    let mut rows: Vec<Row> = if given.has("-m") && ![SIGSTOP, SIGCONT].contains(&signal) {
        steering.home.rows(jobs)?
    } else {
        jobs.into_iter().map(Row::whole).collect()
    };
    rows.retain(|row| admits(given, row) && given.value("-q") != Some(""));
    if given.has("-q") {
        steering.keep_partitioned(&mut rows)?;
    }
    let latest = rows.last().map(Row::number);
    Ok(rows.iter().filter(|row| is_all || Some(row.number()) == latest).map(Row::selection).collect())
}
