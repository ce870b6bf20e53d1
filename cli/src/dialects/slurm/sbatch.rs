//! `sbatch`

use std::{ffi::OsString, process::ExitCode};

use anyhow::{Result, bail};
use peerq_placement::model::Dialect;

use super::{
    Misuse,
    options::{SYNTAX, Sbatch},
};
use crate::{
    console::{remark, say},
    dialects::{
        Command,
        header::{Header, Reading},
        lsf::Bsub,
        pbs::Qsub,
        syntax::{Parsed, Setter},
    },
    render,
    spec::{JobSpec, Work},
};

pub const COMMAND: Command = Command { name: "sbatch", operands: "[SCRIPT [ARGS]...]", syntax: &SYNTAX, main };

fn main(words: Vec<OsString>) -> Result<ExitCode> {
    let mut line = SYNTAX.parse(words, true).map_err(Misuse)?;
    // The command line is read last, and must be known to be sound before stdin is waited for.
    let mut early = Sbatch::default();
    early.read(&line).map_err(Misuse)?;
    early.spec.notes.require_no_refusal().map_err(Misuse::of)?;
    let work = match (early.wrapped, std::mem::take(&mut line.operands)) {
        (Some(_), operands) if !operands.is_empty() => bail!("--wrap takes no script\ntry: quotes around the command"),
        (Some(command), _) => Work::line("wrap", command.as_bytes()),
        (None, operands) if operands.is_empty() => Work::stdin("sbatch")?,
        (None, operands) => Work::script(operands)?,
    };
    let Sbatch { mut spec, is_parsable, is_quiet, is_test, .. } = read(&work, Some(&line)).map_err(Misuse)?;
    if is_quiet {
        spec.notes.idle.clear();
    }
    if is_test {
        let understood = spec.understood(&work)?;
        spec.submission(work)?.request.check()?;
        remark(format_args!("nothing was submitted; the request reads:\n{}", render::understood(&understood)));
        return Ok(ExitCode::SUCCESS);
    }
    spec.submit(work, |sent| match (is_parsable, is_quiet) {
        (true, _) => Ok(say(sent.number)?),
        (false, false) => Ok(say(format_args!("Submitted batch job {}", sent.number))?),
        (false, true) => Ok(()),
    })
}

/// Slurm's order, lowest first: `#SBATCH`, then `#PBS` and `#BSUB`, then `SBATCH_*`, then the command line.
pub fn read(work: &Work, line: Option<&Parsed<Setter<Sbatch>>>) -> Result<Sbatch, String> {
    let header = |dialect| Header::of(dialect, work.text(), &work.source);
    let (own, mut sbatch, mut early) = (header(Dialect::Slurm), Sbatch::default(), Sbatch::default());
    let read_rest =
        |sbatch: &mut Sbatch| sbatch.read_variables().and_then(|()| line.map_or(Ok(()), |it| sbatch.read(it)));
    sbatch.spec.request.dialect = Dialect::Slurm;
    own.warn(&mut sbatch.spec.notes);
    sbatch.read_header(&own)?;
    if sbatch.wrapped.is_some() {
        sbatch.spec.notes.refuse("#SBATCH --wrap", "a script has its own commands; take the line out");
    }
    read_rest(&mut early)?;
    let (pbs, lsf) = (header(Dialect::Pbs), header(Dialect::Lsf).before_commands());
    if (pbs.is_present() || lsf.is_present()) && !sbatch.ignores_pbs && !early.ignores_pbs {
        let mut spec: JobSpec = sbatch.spec;
        if own.has_directives() && (pbs.has_directives() || lsf.has_directives()) {
            spec.notes
                .warn("as in Slurm, #PBS and #BSUB lines override #SBATCH; `#SBATCH --ignore-pbs` skips them".into());
        }
        sbatch.spec = Bsub::read_all(Qsub::read_all(spec, &pbs, None)?.spec, &lsf, None)?;
    }
    read_rest(&mut sbatch)?;
    sbatch.finish();
    Ok(sbatch)
}
