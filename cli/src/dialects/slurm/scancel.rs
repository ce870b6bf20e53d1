//! `scancel`

use std::{ffi::OsString, process::ExitCode};

use anyhow::{Error, Result, bail};
use nix::{libc::SIGKILL, unistd::geteuid};
use peerq_api::JobResult;
use peerq_placement::model::Reach;

use super::selecting::{Filter, parse_ids};
use crate::{
    dialects::{
        Command,
        rows::Row,
        steering::{Deed, Steering},
        syntax::{Style, Syntax},
    },
    job_options::parse_signal,
    survey::is_own,
};

pub const COMMAND: Command = Command { name: "scancel", operands: "[ID[_INDEX]]...", syntax: &SYNTAX, main };

const SYNTAX: Syntax = Syntax {
    style: Style::Getopt,
    works: &["-A --account=, -b --batch, -f --full, --me, -n --jobname --name=, -w --nodelist=, -p --partition=, \
              -q --qos=, -Q --quiet, -s --signal=, -t --state --states=, -u --user="],
    idle: "-M --cluster --clusters=, --ctld, -H --hurry, -v --verbose",
    refused: &[
        ("-i --interactive", "list the jobs first, with the same filters"),
        ("-R --reservation=, --sibling=, --wckey=", "no job has one; choose by name or id"),
    ],
};

fn main(words: Vec<OsString>) -> Result<ExitCode> {
    let given = SYNTAX.read(words)?;
    let (mut ids, filter) = (parse_ids(&given.operands)?, Filter::of(&given)?);
    let reach = match (given.has("--full"), given.has("--batch")) {
        (true, _) => Reach::All,
        (false, true) => Reach::First,
        (false, false) => Reach::AllButFirst,
    };
    let deed = match given.value("--signal").map(parse_signal).transpose().map_err(Error::msg)? {
        None | Some(SIGKILL) => Deed::CANCEL,
        Some(signal) => Deed::Signal(signal, reach),
    };
    // An empty word is a variable that was not set, and must not leave a filter to choose every job.
    if ids.is_empty() && (filter.is_empty() || !given.operands.is_empty()) {
        bail!("No job identification provided\ntry: an id, or a filter such as --me or --name");
    }
    let mut steering = Steering::new()?;
    if !filter.is_empty() {
        let mut rows = Vec::new();
        if ids.is_empty() {
            let is_meant = |job: &_| is_own(job) || given.has("--user") || geteuid().is_root();
            rows = steering.home.rows(steering.home.jobs(false)?.into_iter().filter(is_meant))?;
        }
        for &id in &ids {
            rows.extend(steering.home.rows_of(id)?);
        }
        rows.retain(|row| filter.admits(row) && !row.state.is_final() && (row.is_live() || deed.is_cancel()));
        if given.has("--partition") {
            steering.keep_partitioned(&mut rows)?;
        }
        ids = rows.iter().map(Row::selection).collect();
    }
    for (&id, result) in ids.iter().zip(steering.apply(&ids, deed)?) {
        if !(given.has("--quiet") && matches!(result, JobResult::Unknown(_) | JobResult::Ended(_))) {
            steering.report(id, &result, deed.is_cancel());
        }
    }
    Ok(steering.status(1))
}
