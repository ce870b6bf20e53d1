//! The options of `srun`.

use anyhow::{Result, bail};

use crate::{
    console::remark,
    dialects::{
        slurm::{allocating::FOR_JOB, refusals},
        syntax::{Given, Style, Syntax},
    },
};

pub const SYNTAX: Syntax = Syntax {
    style: Style::Getopt,
    works: &[
        FOR_JOB,
        "-D --chdir=, --cpu_bind --cpu-bind=, -m --distribution=, -e --error=, --exact, --export=, \
         --external-launcher, --gpu-bind=, -I --immediate?, -i --input=, --jobid=, -K --kill-on-bad-exit?, -l --label, \
         --mpi=, --open-mode=, -o --output=, --overlap, -E --preserve-env, --pty, -Q --quiet, --quit-on-interrupt, \
         -X --disable-status, -r --relative=, -u --unbuffered, -W --wait=",
    ],
    idle: "--accel-bind=, --acctg-freq=, --cluster-constraint=, -M --cluster --clusters=, --compress?, --contiguous, \
           --cores-per-socket=, --delay-boot=, -B --extra-node-info=, --gres-flags=, --hint=, --mail-type=, \
           --mail-user=, --mcs-label=, --mem-bind=, --msg-timeout=, --network=, -k --no-kill?, --ntasks-per-core=, \
           --ntasks-per-socket=, -s --oversubscribe, --prefer=, --profile=, --propagate?, --slurmd-debug=, \
           --sockets-per-node=, --spread-job, --switches=, -T --threads=, --threads-per-core=, --time-min=, \
           --use-min-nodes, -v --verbose, --wckey=",
    refused: refusals::BY_SRUN,
};

/// Refuses the values that cannot be honoured, and remarks on those that change nothing.
pub fn check_values(given: &Given) -> Result<()> {
    if let Some(kind) = given.value("--mpi").filter(|kind| *kind != "none") {
        bail!(
            "--mpi={kind} cannot be honoured: there is no PMI server\ntry: `mpirun`, which starts ranks through srun"
        );
    }
    let binds = given.list("--cpu-bind").iter().any(|word| !["none", "no", "q", "quiet"].contains(word));
    if binds && !given.has("--quiet") {
        remark("--cpu-bind changes nothing, as a job's tasks share its cores");
    }
    Ok(())
}
