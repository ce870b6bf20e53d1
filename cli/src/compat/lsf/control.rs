//! `bkill`, `bstop`, `bresume` and `brequeue`

use std::process::ExitCode;

use anyhow::Result;
use nix::libc::{SIGCONT, SIGKILL, SIGSTOP};
use peerq_api::{JobChange, JobResult};
use peerq_model::Reach;

use super::bjobs::{FAILURE, NO_GROUPS, admits, parse_jobs};
use crate::{
    compat::common::{
        Action, Args, Command, JobControl, JobRow, Stdout, Style, Syntax, expand_arrays, is_unknown_job, reject,
    },
    output::say,
    spec::{Selection, parse_signal},
};

pub const BKILL: Command = Command::new("bkill", "[ID... | 0]", &KILL_SYNTAX, kill);
pub const BSTOP: Command = Command::new("bstop", "[ID... | 0]", &STOP_SYNTAX, |args, _| signal(args, SIGSTOP));
pub const BRESUME: Command = Command::new("bresume", "[ID... | 0]", &STOP_SYNTAX, |args, _| signal(args, SIGCONT));
pub const BREQUEUE: Command = Command::new("brequeue", "[ID... | 0]", &REQUEUE_SYNTAX, |args, _| {
    run(args, Action::Change(JobChange::Requeue(None)), "requeued")
});

const FILTERS: &str = "-J=, -m=, -q=, -u=";
const KILL_SYNTAX: Syntax =
    Syntax { style: Style::SingleDash, supported: &[FILTERS, "-s="], ignored: "-b, -C=, -r", refused: &[NO_GROUPS] };
const STOP_SYNTAX: Syntax =
    Syntax { style: Style::SingleDash, supported: &[FILTERS], ignored: "-C=", refused: &[NO_GROUPS] };
const REQUEUE_SYNTAX: Syntax = Syntax {
    style: Style::SingleDash,
    supported: &["-J=, -r, -u="],
    ignored: "",
    refused: &[
        ("-a, -d, -e", "a job that has ended keeps its id; `peerq rerun ID` makes a new job of it"),
        ("-H", "the job may start again at once; `bstop` suspends it where it is"),
    ],
};

fn kill(args: &Args, _: &mut Stdout) -> Result<ExitCode> {
    signal(args, args.value("-s").map_or(Ok(SIGKILL), parse_signal)?)
}

fn signal(args: &Args, signal: i32) -> Result<ExitCode> {
    match signal {
        SIGKILL => run(args, Action::CANCEL, "terminated"),
        // As in LSF, to stop a job that waits is to hold it.
        SIGSTOP => run(args, Action::Change(JobChange::Pause), "stopped"),
        SIGCONT => run(args, Action::Change(JobChange::Unpause), "resumed"),
        _ => run(args, Action::Signal(signal, Reach::All), "signaled"),
    }
}

fn run(args: &Args, action: Action, word: &str) -> Result<ExitCode> {
    let mut control = JobControl::new()?;
    let ids = if args.operands.iter().all(|word| word == "0") {
        matching(&control, args, action)?
    } else {
        parse_jobs(&args.operands)?
    };
    if ids.is_empty() {
        control.fail("No matching job found");
    }
    for (&id, result) in ids.iter().zip(control.apply(&ids, action)?) {
        let tasks =
            id.1.map(|(first, last)| if first == last { format!("[{first}]") } else { format!("[{first}-{last}]") });
        let name = format!("Job <{}{}>", id.0, tasks.unwrap_or_default());
        match result {
            _ if is_unknown_job(&result) => control.fail(format_args!("{name}: No matching job found")),
            JobResult::Ended(_) => control.fail(format_args!("{name}: Job has already finished")),
            _ if control.report(id, &result, action.is_cancel()) => say(format_args!("{name} is being {word}"))?,
            _ => {}
        }
    }
    Ok(control.status(FAILURE))
}

/// With 0 or a name, every job that fits. With other filters alone, the latest.
fn matching(control: &JobControl, args: &Args, action: Action) -> Result<Vec<Selection>> {
    let is_all = !args.operands.is_empty() || args.has("-J");
    if !is_all && !["-m", "-q", "-u"].iter().any(|option| args.has(option)) {
        reject!("no job was given", remedy = "an id, or 0 for all of yours");
    }
    let jobs = control.daemon.unfinished_jobs()?;
    // A host selects the tasks of an array that run there, but a stop or a resume applies only to whole jobs.
    let mut rows: Vec<JobRow> =
        if args.has("-m") && !matches!(action, Action::Change(JobChange::Pause | JobChange::Unpause)) {
            expand_arrays(&control.daemon, jobs)?
        } else {
            jobs.into_iter().map(JobRow::whole).collect()
        };
    rows.retain(|row| admits(args, row) && args.value("-q") != Some(""));
    if args.has("-q") {
        control.keep_partitioned(&mut rows)?;
    }
    let latest = rows.last().map(JobRow::number);
    Ok(rows.iter().filter(|row| is_all || Some(row.number()) == latest).map(JobRow::selection).collect())
}
