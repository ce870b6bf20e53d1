//! `qsub`

use std::{env, ffi::OsString, process::ExitCode};

use anyhow::{Error, Result};
use peerq_placement::model::Dialect;

use super::{
    job_id,
    options::{Qsub, SYNTAX},
};
use crate::{
    attached::own_terminal,
    console::{remark, say},
    dialects::{
        Command,
        header::{Header, Reading},
        warn_of_other_headers,
    },
    spec::{JobSpec, Work},
    verbs::submit::Sent,
};

pub const COMMAND: Command = Command { name: "qsub", operands: "[SCRIPT | -- COMMAND...]", syntax: &SYNTAX, main };

fn main(words: Vec<OsString>) -> Result<ExitCode> {
    let mut line = SYNTAX.parse(words, false).map_err(Error::msg)?;
    let mut early = Qsub::default();
    early.read(&line).map_err(Error::msg)?;
    early.spec.notes.require_no_refusal()?;
    let work = match std::mem::take(&mut line.operands) {
        words if words.is_empty() && early.spec.request.attached => Work { name: "STDIN".into(), ..Work::shell() },
        words if words.is_empty() || words == ["-"] => Work::stdin("STDIN")?,
        words if line.has_dashes => Work::command(words)?,
        words => Work::script(words)?,
    };
    let prefix = early.prefix.or(env::var("PBS_DPREFIX").ok()).unwrap_or("#PBS".into());
    let header = Header::marked(Dialect::Pbs, &prefix, work.text(), &work.source);
    let mut spec = JobSpec::of(Dialect::Pbs);
    warn_of_other_headers(&header, &work, &mut spec);
    let mut qsub = Qsub::read_all(spec, &header, Some(&line)).map_err(Error::msg)?;
    qsub.start_at_home();
    if qsub.spec.request.attached {
        return interact(qsub, work);
    }
    let tasks = qsub.spec.request.array.is_some().then_some("");
    qsub.spec.submit(work, |sent| if qsub.is_quiet { Ok(()) } else { Ok(say(job_id(sent.number.0, tasks))?) })
}

/// A script gives only its directives, unless `-x` says to run it.
fn interact(Qsub { mut spec, runs_script, .. }: Qsub, mut work: Work) -> Result<ExitCode> {
    if work.script.is_some() && !runs_script {
        work = Work { name: work.name, ..Work::shell() };
    }
    if let Some(shell) = spec.shell.as_ref().filter(|_| work.words == Work::shell().words) {
        work.words = vec![shell.into()];
    }
    spec.export.add("TERM").map_err(Error::msg)?;
    spec.request.terminal = own_terminal();
    let mut id = String::new();
    let announce = |sent: &Sent| {
        id = job_id(sent.number.0, None);
        remark(format_args!("waiting for job {id} to start"));
        Ok(())
    };
    let status =
        spec.attach(work, announce, |number, _| remark(format_args!("job {} ready", job_id(number.0, None))))?;
    remark(format_args!("job {id} completed"));
    Ok(status)
}
