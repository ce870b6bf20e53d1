//! `srun`: a step of the job that it is run in, or else of a job of its own.

mod layout;
mod programs;
mod step;
mod streams;

use std::{env, ffi::OsString, process::ExitCode};

use anyhow::Result;
use peerq_api::AttemptRef;
use peerq_model::Dialect;

use self::programs::Programs;
use self::step::Step;
use super::{
    allocation::{self, JOB_OPTIONS},
    refused_options,
    sbatch::{Sbatch, UsageError},
};
use crate::{
    compat::common::{Args, Style, Syntax, reject},
    output::{CLOSED_PIPE, exit_code, is_closed_pipe, remark, say},
    session::{
        Allocation,
        steps::{RunningJob, current_job},
    },
    spec::{JobRef, parse_job_ref},
};

/// Variables that size a job of its own.
const SIZES: [(&str, &str); 4] = [
    ("SLURM_NNODES", "--nodes"),
    ("SLURM_NTASKS", "--ntasks"),
    ("SLURM_NTASKS_PER_NODE", "--ntasks-per-node"),
    ("SRUN_CPUS_PER_TASK", "--cpus-per-task"),
];

pub fn main(words: Vec<OsString>) -> Result<ExitCode> {
    let (args, words) = SYNTAX.read_before_command(words).map_err(UsageError)?;
    if args.value("--mpi") == Some("list") {
        say("MPI plugin types are...\n\tnone\n\tpmi2\n\tpmix")?;
        return Ok(ExitCode::SUCCESS);
    }
    check_values(&args)?;
    if words.is_empty() {
        reject!("No command given to execute.", remedy = "`srun --pty bash` for a shell");
    }
    let name = allocation::name_of(&words)?;
    let programs = args.has("--multi-prog").then(|| Programs::read(&words)).transpose()?;
    let Some(within) = enclosing_job(&args)? else { return run_alone(&args, name, words, programs) };
    let spec = read(&args, [("SRUN_CPUS_PER_TASK".into(), "--cpus-per-task")])?.spec;
    spec.diagnostics.require_no_refusal()?;
    let job = RunningJob::find(within, Some(Dialect::Slurm))?;
    if !spec.shape.mem_mib.is_empty() && !args.has("--quiet") {
        remark("a step has no memory limit of its own, so only the job's limit applies");
    }
    let is_own = args.value("--jobid").is_none();
    let from_env =
        env::var("SLURM_NTASKS").ok().and_then(|text| text.parse().ok()).filter(|count| is_own && *count > 0);
    let inherited = from_env.or(stated_ranks(&job)).or(named_tasks(programs.as_ref(), job.context.nodes.len() as u32));
    Ok(exit_code(Step { job, args: &args, spec, inherited, programs }.run(words)?))
}

fn enclosing_job(args: &Args) -> Result<Option<AttemptRef>> {
    let from_variables = || ["SLURM_JOB_ID", "SLURM_JOBID"].into_iter().find_map(|name| env::var(name).ok());
    let Some(id) = args.value("--jobid").map(Into::into).or_else(from_variables).filter(|id| !id.is_empty()) else {
        return Ok(current_job());
    };
    let JobRef(job, task) = parse_job_ref(&id).map_err(|error| error.within(format!("Invalid job id {id}")))?;
    Ok(Some(AttemptRef::Job(job, task)))
}

fn read(args: &Args, variables: impl IntoIterator<Item = (String, &'static str)>) -> Result<Sbatch> {
    let mut job = allocation::read_job(args, variables)?;
    for (name, typed, value) in
        args.each().filter(|(name, ..)| ["--export", "--open-mode", "--propagate"].contains(name))
    {
        job.set(name, typed, value)?;
    }
    // Only a batch job gets the variables of a login.
    job.spec.export.has_login = false;
    Ok(job)
}

fn stated_ranks(job: &RunningJob) -> Option<u32> {
    let layout = job.context.info.request.layout;
    layout.ranks.or(layout.ranks_per_node).map(|_| layout.rank_count(job.context.nodes.len() as u32))
}

/// The tasks that `--multi-prog` names, if they are more than the default of one on each node.
fn named_tasks(programs: Option<&Programs>, nodes: u32) -> Option<u32> {
    programs?.least_tasks().filter(|tasks| (nodes + 1..=peerq_model::limits::RANKS).contains(tasks))
}

fn run_alone(args: &Args, name: String, words: Vec<OsString>, programs: Option<Programs>) -> Result<ExitCode> {
    let read = || read(args, allocation::variables("SLURM").chain(SIZES.map(|(name, option)| (name.into(), option))));
    let (mut job, mut step) = (read()?, read()?);
    job.finish();
    step.finish();
    let shape = &mut job.spec.shape;
    if (shape.ranks, shape.ranks_per_node) == (None, None) {
        shape.ranks = named_tasks(programs.as_ref(), shape.nodes.as_ref().map_or(1, |nodes| *nodes.start()));
    }
    job.spec.workdir = args.value("--chdir").map(Into::into);
    let limit = allocation::seconds(args, "--immediate", "1")?;
    let allocation = Allocation::acquire(job.spec, name, limit, !args.has("--quiet"), || {})?;

    // The job was sized by these options, so the step takes all of it.
    let mut spec = step.spec;
    let class = spec.class();
    (class.needs.on, class.time_limit) = Default::default();
    (spec.shape.nodes, spec.shape.ranks, spec.shape.ranks_per_node) = Default::default();
    spec.shape.gpus.clear();
    let code = RunningJob::find(AttemptRef::Job(allocation.number, None), Some(Dialect::Slurm)).and_then(|job| {
        let inherited = stated_ranks(&job);
        Step { job, args, spec, inherited, programs }.run(words)
    });
    allocation.release(code.unwrap_or_else(|error| {
        if is_closed_pipe(&error) {
            return CLOSED_PIPE.into();
        }
        remark(format_args!("error: {error:#}"));
        1
    }))
}

pub const SYNTAX: Syntax = Syntax {
    style: Style::Getopt,
    supported: &[
        JOB_OPTIONS,
        "-D --chdir=, --cpu_bind --cpu-bind=, -e --error=, --exact, --export=, \
         --external-launcher, --gpu-bind=, -I --immediate?, -i --input=, --jobid=, -K --kill-on-bad-exit?, -l --label, \
         --mpi=, --multi-prog, --open-mode=, -o --output=, --overlap, -E --preserve-env, --propagate?, --pty, -Q --quiet, --quit-on-interrupt, \
         -X --disable-status, -r --relative=, -u --unbuffered, -W --wait=",
    ],
    ignored: "--accel-bind=, --acctg-freq=, --cluster-constraint=, -M --cluster --clusters=, --compress?, \
        --contiguous, --cores-per-socket=, --delay-boot=, -B --extra-node-info=, --gres-flags=, --hint=, --mail-type=, \
        --mail-user=, --mcs-label=, --mem-bind=, --msg-timeout=, --network=, -k --no-kill?, --ntasks-per-core=, \
        --ntasks-per-socket=, -s --oversubscribe, --prefer=, --profile=, --slurmd-debug=, \
        --sockets-per-node=, --spread-job, --switches=, -T --threads=, --threads-per-core=, --time-min=, \
        --use-min-nodes, -v --verbose, --wckey=",
    refused: refused_options::BY_SRUN,
};

/// Refuses the values that cannot be honoured, and warns of those that change nothing.
fn check_values(args: &Args) -> Result<()> {
    step::mpi(args)?;
    let binds = args.list("--cpu-bind").iter().any(|word| !["none", "no", "q", "quiet"].contains(word));
    if binds && !args.has("--quiet") {
        remark("--cpu-bind changes nothing, as a job's tasks share its cores");
    }
    Ok(())
}
