//! The options of `srun`.

use peerq_model::Result;

use crate::{
    compat::{
        common::{Args, Style, Syntax, reject},
        slurm::{allocation::JOB_OPTIONS, refused_options},
    },
    output::remark,
};

pub const SYNTAX: Syntax = Syntax {
    style: Style::Getopt,
    supported: &[
        JOB_OPTIONS,
        "-D --chdir=, --cpu_bind --cpu-bind=, -m --distribution=, -e --error=, --exact, --export=, \
         --external-launcher, --gpu-bind=, -I --immediate?, -i --input=, --jobid=, -K --kill-on-bad-exit?, -l --label, \
         --mpi=, --open-mode=, -o --output=, --overlap, -E --preserve-env, --pty, -Q --quiet, --quit-on-interrupt, \
         -X --disable-status, -r --relative=, -u --unbuffered, -W --wait=",
    ],
    ignored: "--accel-bind=, --acctg-freq=, --cluster-constraint=, -M --cluster --clusters=, --compress?, \
        --contiguous, --cores-per-socket=, --delay-boot=, -B --extra-node-info=, --gres-flags=, --hint=, --mail-type=, \
        --mail-user=, --mcs-label=, --mem-bind=, --msg-timeout=, --network=, -k --no-kill?, --ntasks-per-core=, \
        --ntasks-per-socket=, -s --oversubscribe, --prefer=, --profile=, --propagate?, --slurmd-debug=, \
        --sockets-per-node=, --spread-job, --switches=, -T --threads=, --threads-per-core=, --time-min=, \
        --use-min-nodes, -v --verbose, --wckey=",
    refused: refused_options::BY_SRUN,
};

/// Refuses the values that cannot be honoured, and warns of those that change nothing.
pub fn check_values(args: &Args) -> Result<()> {
    if let Some(kind) = args.value("--mpi").filter(|kind| *kind != "none") {
        let remedy = "`mpirun`, which starts ranks through srun";
        reject!("--mpi={kind} is not supported, as there is no PMI server", remedy = "{remedy}");
    }
    let binds = args.list("--cpu-bind").iter().any(|word| !["none", "no", "q", "quiet"].contains(word));
    if binds && !args.has("--quiet") {
        remark("--cpu-bind changes nothing, as a job's tasks share its cores");
    }
    Ok(())
}
