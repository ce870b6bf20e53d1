//! `qdel`, `qhold` and `qrls`

use std::{ffi::OsString, process::ExitCode};

use anyhow::{Error, Result, bail};
use peerq_api::{JobChange, JobResult};
use peerq_placement::model::JobNumber;

use super::{UNKNOWN_JOB, parse_job};
use crate::{
    dialects::{
        Command,
        steering::{Deed, Steering},
        syntax::{Given, Style, Syntax},
        values::array,
    },
    ids::Selection,
    survey::is_own,
};

pub const QDEL: Command = Command { name: "qdel", operands: "ID... | all", syntax: &DELETING, main: delete };
pub const QHOLD: Command = Command { name: "qhold", operands: "ID...", syntax: &HOLDING, main: hold };
pub const QRLS: Command = Command { name: "qrls", operands: "ID...", syntax: &HOLDING, main: release };

const DELETING: Syntax =
    Syntax { style: Style::Getopt, works: &["-t="], idle: "-a, -b=, -m=, -p, -W=, -x", refused: &[] };

const HOLDING: Syntax = Syntax {
    style: Style::Getopt,
    works: &[],
    idle: "-h=",
    refused: &[("-t=", "an array is held as a whole; leave it out")],
};

fn delete(words: Vec<OsString>) -> Result<ExitCode> {
    steer(&DELETING.read(words)?, Deed::CANCEL)
}

fn hold(words: Vec<OsString>) -> Result<ExitCode> {
    steer(&HOLDING.read(words)?, Deed::Change(JobChange::Hold))
}

fn release(words: Vec<OsString>) -> Result<ExitCode> {
    steer(&HOLDING.read(words)?, Deed::Change(JobChange::Release))
}

fn steer(given: &Given, deed: Deed) -> Result<ExitCode> {
    let mut steering = Steering::new()?;
    let mut ids: Vec<Selection> = match &given.operands[..] {
        [] => bail!("no job is named\ntry: an id that qsub printed"),
        [word] if word.eq_ignore_ascii_case("all") => steering
            .home
            .jobs(false)?
            .iter()
            .filter(|job| is_own(job))
            .map(|job| Selection(JobNumber(job.id), None))
            .collect(),
        words => words.iter().map(|word| parse_job(word)).collect::<Result<_, _>>().map_err(Error::msg)?,
    };
    if let Some(tasks) = given.value("-t").map(array).transpose().map_err(Error::msg)? {
        if tasks.spans.iter().any(|span| span.step > 1) {
            bail!("-t takes no step\ntry: ranges such as 1-5,9");
        }
        ids = ids
            .iter()
            .flat_map(|id| tasks.spans.iter().map(|span| Selection(id.0, Some((span.first, span.last)))))
            .collect();
    }
    let mut on_failure = 1;
    for (&id, result) in ids.iter().zip(steering.apply(&ids, deed)?) {
        steering.report(id, &result, deed.is_cancel());
        if matches!(result, JobResult::Unknown(_)) {
            on_failure = UNKNOWN_JOB;
        }
    }
    Ok(steering.status(on_failure))
}
