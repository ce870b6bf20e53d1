//! `qdel`, `qhold`, `qrls`, `qsig` and `qrerun`

use std::process::ExitCode;

use anyhow::Result;
use nix::libc::SIGTERM;
use peerq_api::JobChange::{Hold, Release, Requeue, Resume, Suspend};
use peerq_model::{JobNumber, Reach};

use super::job_id::{UNKNOWN_JOB, parse_job};
use crate::{
    client::is_own,
    compat::common::{Action, Args, Command, JobControl, Style, Syntax, array, is_unknown_job, reject},
    spec::{Selection, parse_signal},
};

pub const QDEL: Command = Command::new("qdel", "ID... | all", &QDEL_SYNTAX, |args, _| run(args, Action::CANCEL));
pub const QHOLD: Command = Command::new("qhold", "ID...", &HOLD_SYNTAX, |args, _| run(args, Action::Change(Hold)));
pub const QRLS: Command = Command::new("qrls", "ID...", &HOLD_SYNTAX, |args, _| run(args, Action::Change(Release)));
pub const QSIG: Command = Command::new("qsig", "ID...", &QSIG_SYNTAX, |args, _| run(args, signal(args)?));
pub const QRERUN: Command =
    Command::new("qrerun", "ID...", &QRERUN_SYNTAX, |args, _| run(args, Action::Change(Requeue(None))));

const QSIG_SYNTAX: Syntax = Syntax { style: Style::Getopt, supported: &["-s="], ignored: "-a", refused: &[] };
const QRERUN_SYNTAX: Syntax = Syntax { style: Style::Getopt, supported: &[], ignored: "-f, -W=", refused: &[] };

const QDEL_SYNTAX: Syntax =
    Syntax { style: Style::Getopt, supported: &["-t="], ignored: "-a, -b=, -m=, -p, -W=, -x", refused: &[] };

const HOLD_SYNTAX: Syntax = Syntax { style: Style::Getopt, supported: &["-t="], ignored: "-h=", refused: &[] };

fn signal(args: &Args) -> Result<Action> {
    Ok(match args.value("-s") {
        Some("suspend" | "admin-suspend") => Action::Change(Suspend),
        Some("resume" | "admin-resume") => Action::Change(Resume),
        name => Action::Signal(name.map_or(Ok(SIGTERM), parse_signal)?, Reach::All),
    })
}

fn run(args: &Args, action: Action) -> Result<ExitCode> {
    let mut control = JobControl::new()?;
    let mut ids: Vec<Selection> = match &args.operands[..] {
        [] => reject!("no job was given", remedy = "an id that qsub printed"),
        [word] if word.eq_ignore_ascii_case("all") => {
            let own = control.daemon.unfinished_jobs()?.into_iter().filter(is_own);
            own.map(|job| Selection(JobNumber(job.id), None)).collect()
        }
        words => words.iter().map(|word| parse_job(word)).collect::<Result<_, _>>()?,
    };
    if let Some(tasks) = args.value("-t").map(array).transpose()? {
        if tasks.spans.iter().any(|span| span.step > 1) {
            reject!("a range of -t cannot have a step", remedy = "ranges such as 1-5,9");
        }
        let ranges = |Selection(job, _)| tasks.spans.iter().map(move |it| Selection(job, Some((it.first, it.last))));
        ids = ids.into_iter().flat_map(ranges).collect();
    }
    let mut on_failure = 1;
    for (&id, result) in ids.iter().zip(control.apply(&ids, action)?) {
        control.report(id, &result, action.is_cancel());
        if is_unknown_job(&result) {
            on_failure = UNKNOWN_JOB;
        }
    }
    Ok(control.status(on_failure))
}
