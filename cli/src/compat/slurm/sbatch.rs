//! `sbatch`

use std::{ffi::OsString, process::ExitCode};

use anyhow::Result;
use peerq_model::Dialect;

use super::{
    options::{SYNTAX, Sbatch},
    usage_error::UsageError,
};
use crate::{
    compat::{
        common::{Command, CommandLine, Header, OptionReader, Setter, reject},
        lsf::Bsub,
        pbs::Qsub,
    },
    output::{remark, render, say},
    session::{check_submission, read_stdin_script, submit},
    spec::Program,
};

pub const COMMAND: Command = Command::raw("sbatch", "[SCRIPT [ARGS]...]", || SYNTAX.names(), main);

fn main(words: Vec<OsString>) -> Result<ExitCode> {
    let mut line = SYNTAX.parse(words, true).map_err(UsageError)?;
    let early = Sbatch::precheck(&line).map_err(UsageError)?;
    let program = match (early.wrapped, std::mem::take(&mut line.operands)) {
        (Some(_), operands) if !operands.is_empty() => {
            reject!("--wrap takes no script", remedy = "quotes around the command")
        }
        (Some(command), _) => Program::line("wrap", command.as_bytes()),
        (None, operands) if operands.is_empty() => read_stdin_script("sbatch")?,
        (None, operands) => Program::script(operands)?,
    };
    let Sbatch { mut spec, is_parsable, is_quiet, is_test, .. } = read(&program, Some(&line)).map_err(UsageError)?;
    if is_quiet {
        spec.diagnostics.ignored.clear();
    }
    if is_test {
        let summary = spec.summary(&program)?;
        check_submission(spec, program)?;
        remark(format_args!("nothing was submitted; the job would be:\n{}", render::dry_run(&summary)));
        return Ok(ExitCode::SUCCESS);
    }
    submit(spec, program, |sent| match (is_parsable, is_quiet) {
        (true, _) => Ok(say(sent.number)?),
        (false, false) => Ok(say(format_args!("Submitted batch job {}", sent.number))?),
        (false, true) => Ok(()),
    })
}

/// Slurm's order, lowest first: `#SBATCH`, then `#PBS` and `#BSUB`, then `SBATCH_*`, then the command line.
pub fn read(program: &Program, line: Option<&CommandLine<Setter<Sbatch>>>) -> peerq_model::Result<Sbatch> {
    let header = |dialect| Header::of(dialect, program.text(), &program.source);
    let (own, mut sbatch, mut early) = (header(Dialect::Slurm), Sbatch::default(), Sbatch::default());
    let read_rest =
        |sbatch: &mut Sbatch| sbatch.read_variables().and_then(|()| line.map_or(Ok(()), |it| sbatch.read(it)));
    sbatch.spec.request.dialect = Dialect::Slurm;
    own.warn(&mut sbatch.spec.diagnostics);
    sbatch.read_header(&own)?;
    if sbatch.wrapped.is_some() {
        sbatch.spec.diagnostics.refuse("#SBATCH --wrap", "a script has its own commands; take the line out");
    }
    read_rest(&mut early)?;
    let (pbs, lsf) = (header(Dialect::Pbs), header(Dialect::Lsf).before_commands());
    if (pbs.is_present() || lsf.is_present()) && !sbatch.ignores_pbs && !early.ignores_pbs {
        let mut spec = sbatch.spec;
        if own.has_directives() && (pbs.has_directives() || lsf.has_directives()) {
            spec.diagnostics
                .warn("as in Slurm, #PBS and #BSUB lines override #SBATCH; `#SBATCH --ignore-pbs` skips them".into());
        }
        sbatch.spec = Bsub::read_all(Qsub::read_all(spec, &pbs, None)?.spec, &lsf, None)?;
    }
    read_rest(&mut sbatch)?;
    sbatch.finish();
    Ok(sbatch)
}
