//! Reads a script's directives for `peerq submit`, in whichever dialect they are.

use peerq_model::{Dialect, Result};

use super::{
    common::{Header, PREFIXES},
    lsf::Bsub,
    pbs::Qsub,
    slurm::sbatch,
};
use crate::spec::{JobSpec, Program};

/// What a script's directives ask for, as the command of their own dialect would read them.
pub fn read_directives(program: &Program) -> Result<JobSpec> {
    let headers = PREFIXES.map(|(dialect, _)| Header::of(dialect, program.text(), &program.source));
    let chosen = headers.iter().find(|it| it.has_directives()).or(headers.iter().find(|it| it.is_present()));
    let mut spec = match chosen.map(|header| (header.dialect, header)) {
        Some((Dialect::Slurm, _)) => {
            let mut sbatch = sbatch::read(program, None)?;
            if sbatch.is_test {
                sbatch.spec.diagnostics.refuse("#SBATCH --test-only", "take the line out, and use --dry-run");
            }
            return Ok(sbatch.spec);
        }
        Some((Dialect::Pbs, header)) => Qsub::read_all(JobSpec::of(Dialect::Pbs), header, None)?.spec,
        Some((Dialect::Lsf, header)) => Bsub::read_all(JobSpec::of(Dialect::Lsf), header, None)?,
        _ => JobSpec::default(),
    };
    for header in headers.iter().filter(|header| header.dialect != spec.request.dialect) {
        header.warn(&mut spec.diagnostics);
        header.warn_unread(&mut spec.diagnostics);
    }
    Ok(spec)
}
