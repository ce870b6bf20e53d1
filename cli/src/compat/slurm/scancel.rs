//! `scancel`

use std::process::ExitCode;

use anyhow::Result;
use nix::{libc::SIGKILL, unistd::geteuid};
use peerq_api::JobResult;
use peerq_model::Reach;

use super::filter::Filter;
use crate::{
    client::is_own,
    compat::common::{
        Action, Args, JobControl, JobRow, Stdout, Style, Syntax, expand_arrays, is_unknown_job, parse_ids, reject,
        rows_of_all,
    },
    spec::parse_signal,
};

pub const SYNTAX: Syntax = Syntax {
    style: Style::Getopt,
    supported: &["-A --account=, -b --batch, -f --full, --me, -n --jobname --name=, -w --nodelist=, -p --partition=, \
        -q --qos=, -Q --quiet, -s --signal=, -t --state --states=, -u --user="],
    ignored: "-M --cluster --clusters=, --ctld, -H --hurry, -v --verbose",
    refused: &[
        ("-i --interactive", "list the jobs first, with the same filters"),
        ("-R --reservation=, --sibling=, --wckey=", "Peerq's jobs have no such attribute; select them by name or id"),
    ],
};

pub fn main(args: &Args, _: &mut Stdout) -> Result<ExitCode> {
    let (mut ids, filter) = (parse_ids(&args.operands)?, Filter::of(args)?);
    let reach = match (args.has("--full"), args.has("--batch")) {
        (true, _) => Reach::All,
        (false, true) => Reach::First,
        (false, false) => Reach::Steps,
    };
    let action = match args.value("--signal").map(parse_signal).transpose()? {
        None | Some(SIGKILL) => Action::CANCEL,
        Some(signal) => Action::Signal(signal, reach),
    };
    // An empty word is a variable that was not set, and must not leave a filter to choose every job.
    if ids.is_empty() && (filter.is_empty() || !args.operands.is_empty()) {
        reject!("No job identification provided", remedy = "an id, or a filter such as --me or --name");
    }
    let mut control = JobControl::new()?;
    if !filter.is_empty() {
        let (mut rows, _) = rows_of_all(&control.daemon, &ids)?;
        if ids.is_empty() {
            let is_meant = |job: &_| is_own(job) || args.has("--user") || geteuid().is_root();
            rows = expand_arrays(&control.daemon, control.daemon.unfinished_jobs()?.into_iter().filter(is_meant))?;
        }

        rows.retain(|row| filter.admits(row) && !row.state.is_final() && (row.is_live() || action.is_cancel()));
        if args.has("--partition") {
            control.keep_partitioned(&mut rows)?;
        }
        ids = rows.iter().map(JobRow::selection).collect();
    }
    for (&id, result) in ids.iter().zip(control.apply(&ids, action)?) {
        if !(args.has("--quiet") && (is_unknown_job(&result) || matches!(result, JobResult::Ended(_)))) {
            control.report(id, &result, action.is_cancel());
        }
    }
    Ok(control.status(1))
}
