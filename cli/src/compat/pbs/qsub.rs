//! `qsub`

use std::{env, ffi::OsString, process::ExitCode};

use anyhow::Result;
use peerq_model::{Dialect, JobNumber};

use super::{
    job_id::job_id,
    options::{Qsub, SYNTAX},
};
use crate::{
    compat::common::{Command, Header, OptionReader},
    output::{remark, say},
    session::{SubmittedJob, read_stdin_script, run_attached, submit, terminal_size},
    spec::{JobSpec, Program},
};

pub const COMMAND: Command = Command::raw("qsub", "[SCRIPT | -- COMMAND...]", || SYNTAX.names(), main);

fn main(words: Vec<OsString>) -> Result<ExitCode> {
    let mut line = SYNTAX.parse(words, false)?;
    let early = Qsub::precheck(&line)?;
    let program = match std::mem::take(&mut line.operands) {
        words if words.is_empty() && early.spec.request.attached => {
            Program { name: "STDIN".into(), ..Program::shell() }
        }
        words if words.is_empty() || words == ["-"] => read_stdin_script("STDIN")?,
        words if line.has_dashes => Program::command(words)?,
        words => Program::script(words)?,
    };
    let prefix = early.prefix.or(env::var("PBS_DPREFIX").ok()).unwrap_or("#PBS".into());
    let header = Header::with_prefix(Dialect::Pbs, &prefix, program.text(), &program.source);
    let mut spec = JobSpec::of(Dialect::Pbs);
    header.warn_of_other_dialects(program.text(), &mut spec.diagnostics);
    let mut qsub = Qsub::read_all(spec, &header, Some(&line))?;
    qsub.start_at_home();
    if qsub.spec.request.attached {
        return interact(qsub, program);
    }
    let tasks = qsub.spec.request.array.is_some().then_some("");
    submit(qsub.spec, program, |sent| if qsub.is_quiet { Ok(()) } else { Ok(say(job_id(sent.number.0, tasks))?) })
}

/// A script gives only its directives, unless `-x` says to run it.
fn interact(Qsub { mut spec, runs_script, .. }: Qsub, mut program: Program) -> Result<ExitCode> {
    if program.script.is_some() && !runs_script {
        program = Program { name: program.name, ..Program::shell() };
    }
    if let Some(shell) = spec.shell.as_ref().filter(|_| program.words == Program::shell().words) {
        program.words = vec![shell.into()];
    }
    spec.export.add("TERM")?;
    spec.request.terminal = terminal_size();
    let mut id = String::new();
    let announce = |sent: &SubmittedJob| {
        id = job_id(sent.number.0, None);
        remark(format_args!("waiting for job {id} to start"));
        Ok(())
    };
    let on_start = |number: JobNumber, _: &str| remark(format_args!("job {} ready", job_id(number.0, None)));
    let status = run_attached(spec, program, announce, on_start)?;
    remark(format_args!("job {id} completed"));
    Ok(status)
}
