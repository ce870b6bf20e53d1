//! `srun`: a step of the job that it is run in, or else of a job of its own.

mod layout;
mod options;
mod step;
mod streams;

use std::{env, ffi::OsString, io, process::ExitCode};

use anyhow::{Error, Result, anyhow, bail};
use peerq_api::Within;
use peerq_placement::model::Dialect;

use self::{options::SYNTAX, step::Step};
use super::{Misuse, allocating, options::Sbatch};
use crate::{
    allocation::Allocation,
    attached::exit_code,
    console::remark,
    dialects::{Command, syntax::Given},
    ids::{Target, parse_target},
    spec::Work,
    steps::Job,
    verbs::step::own_job,
};

pub const COMMAND: Command = Command { name: "srun", operands: "COMMAND [ARGS]...", syntax: &SYNTAX, main };

/// Variables that size a job of its own.
const SIZES: [(&str, &str); 4] = [
    ("SLURM_NNODES", "--nodes"),
    ("SLURM_NTASKS", "--ntasks"),
    ("SLURM_NTASKS_PER_NODE", "--ntasks-per-node"),
    ("SRUN_CPUS_PER_TASK", "--cpus-per-task"),
];

fn main(words: Vec<OsString>) -> Result<ExitCode> {
    let (given, words) = SYNTAX.read_before_command(words).map_err(Misuse::of)?;
    options::check_values(&given)?;
    if words.is_empty() {
        bail!("No command given to execute.\ntry: `srun --pty bash` for a shell");
    }
    let name = allocating::name_of(&words)?;
    let Some(within) = enclosing_job(&given)? else { return run_alone(&given, name, words) };
    let spec = read(&given, [("SRUN_CPUS_PER_TASK".into(), "--cpus-per-task")])?.spec;
    spec.notes.require_no_refusal()?;
    let job = Job::find(within, Some(Dialect::Slurm))?;
    if !spec.shape.mem_mib.is_empty() && !given.has("--quiet") {
        remark("a step's memory is not limited apart from its job's");
    }
    let is_own = given.value("--jobid").is_none();
    let told = env::var("SLURM_NTASKS").ok().and_then(|text| text.parse().ok()).filter(|count| is_own && *count > 0);
    let inherited = told.or(stated_ranks(&job));
    Ok(exit_code(Step { job, given: &given, spec, inherited }.run(words)?))
}

fn enclosing_job(given: &Given) -> Result<Option<Within>> {
    let from_variables = || ["SLURM_JOB_ID", "SLURM_JOBID"].into_iter().find_map(|name| env::var(name).ok());
    let Some(id) = given.value("--jobid").map(Into::into).or_else(from_variables).filter(|id| !id.is_empty()) else {
        return Ok(own_job());
    };
    let Target(job, task) = parse_target(&id).map_err(|problem| anyhow!("Invalid job id {id}: {problem}"))?;
    Ok(Some(Within::Job(job, task)))
}

fn read(given: &Given, variables: impl IntoIterator<Item = (String, &'static str)>) -> Result<Sbatch> {
    let mut job = allocating::read_job(given, variables)?;
    for (name, typed, value) in given.each().filter(|(name, ..)| ["--export", "--open-mode"].contains(name)) {
        job.set(name, typed, value).map_err(Error::msg)?;
    }
    Ok(job)
}

fn stated_ranks(job: &Job) -> Option<u32> {
    let layout = job.context.info.request.layout;
    layout.ranks.or(layout.ranks_per_node).map(|_| layout.rank_count(job.context.nodes.len() as u32))
}

fn run_alone(given: &Given, name: String, words: Vec<OsString>) -> Result<ExitCode> {
    let read = || read(given, allocating::variables("SLURM").chain(SIZES.map(|(name, option)| (name.into(), option))));
    let (mut whole, mut step) = (read()?, read()?);
    whole.finish();
    step.finish();
    whole.spec.workdir = given.value("--chdir").map(Into::into);
    let limit = allocating::seconds(given, "--immediate", "1")?;
    let allocation =
        Allocation::obtain(whole.spec.submission(Work::nothing(name))?, limit, !given.has("--quiet"), || {})?;

    // The job was cut to the options, so the step takes all of it.
    let mut spec = step.spec;
    let class = spec.class();
    (class.needs.on, class.time_limit) = Default::default();
    (spec.shape.nodes, spec.shape.ranks, spec.shape.ranks_per_node) = Default::default();
    spec.shape.gpus.clear();
    let code = Job::find(Within::Job(allocation.number, None), Some(Dialect::Slurm)).and_then(|job| {
        let inherited = stated_ranks(&job);
        Step { job, given, spec, inherited }.run(words)
    });
    allocation.release(code.unwrap_or_else(|error| {
        if error.downcast_ref::<io::Error>().is_some_and(|it| it.kind() == io::ErrorKind::BrokenPipe) {
            return crate::CLOSED_PIPE.into();
        }
        remark(format_args!("error: {error:#}"));
        1
    }))
}
