//! The commands that run inside a job: `peerq step`, `peerq exec`, and the remote shell of `mpirun`.

use std::{
    env,
    ffi::{OsStr, OsString},
    os::unix::ffi::OsStrExt,
    path::Path,
    process::ExitCode,
};

use anyhow::{Result, bail};
use clap::{Args, value_parser};
use peerq_api::{AttemptRef, REMOTE_SHELL};
use peerq_model::Error;
use peerq_supervisor::step::{MAX_RANKS_PER_NODE, Rank, Ranks, Route};

use crate::{
    output::{exit_code, remark},
    session::{
        steps::{self, Failure, Mpi, Plan, RunningJob},
        terminal_size,
    },
    spec::{JobRef, Program, parse_job_ref},
};

#[derive(Args)]
#[command(override_usage = "peerq step [--ranks-per-node N | --ranks N] [--gpus-per-rank N] [--label] -- COMMAND...")]
pub struct Step {
    /// Start this many ranks on each of the job's nodes [default: 1]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=i64::from(MAX_RANKS_PER_NODE)))]
    ranks_per_node: Option<u32>,
    /// Start this many ranks in all, spread evenly over the nodes
    #[arg(long, value_name = "N", conflicts_with = "ranks_per_node", value_parser = value_parser!(u32).range(1..))]
    ranks: Option<u32>,
    /// Give each rank this many GPUs of its own [default: all of the job's on its node]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=1024))]
    gpus_per_rank: Option<u32>,
    /// Start each line of output with its rank
    #[arg(long)]
    label: bool,
    /// Do not tell MPI programs of each other, so that each runs alone
    #[arg(long)]
    no_mpi: bool,
    /// The command and its arguments
    #[arg(trailing_var_arg = true, required = true, value_name = "COMMAND")]
    words: Vec<OsString>,
}

impl Step {
    pub fn run(self) -> Result<ExitCode> {
        let Some(attempt) = steps::current_job() else {
            let error = Error::invalid("a step runs inside a job, and this command was not started in one");
            bail!(error.remedy("`peerq run --nodes 2 -- peerq step -- COMMAND`"));
        };
        let job = RunningJob::find(attempt, None)?;
        let mpi = if self.no_mpi { Mpi::None } else { Mpi::Offered };
        let shares = self.shares(&job.context.gpus)?;
        let failures = job.launch(Plan { ends_on_failure: true, mpi, ..Plan::of(shares)? })?;
        let Some(first) = failures.first() else { return Ok(ExitCode::SUCCESS) };
        remark(first);
        Ok(exit_code(first.code()))
    }

    /// The ranks of each node that has any. `gpus` are what the job has on each.
    fn shares(self, gpus: &[u32]) -> Result<Vec<(u32, Ranks)>> {
        let nodes = gpus.len().max(1) as u32;
        let world_size = self.ranks.unwrap_or(self.ranks_per_node.unwrap_or(1) * nodes);
        if world_size > nodes * MAX_RANKS_PER_NODE {
            let error = Error::invalid(format!("a step has at most {MAX_RANKS_PER_NODE} ranks on a node"));
            bail!(error.remedy(format!("--ranks {} or fewer", nodes * MAX_RANKS_PER_NODE)));
        }
        let (each, extra) = (world_size / nodes, world_size % nodes);
        let wanted = (0..nodes).map(|node| self.gpus_per_rank.unwrap_or(0) * (each + u32::from(node < extra)));
        if let Some((wanted, gpus)) = wanted.zip(gpus).find(|(wanted, gpus)| wanted > gpus) {
            let cause = format!("the ranks of one node need {wanted} GPUs, and the job has {gpus} there");
            bail!(Error::invalid(cause).remedy("fewer ranks"));
        }
        let common = steps::ranks(self.words, env::vars_os(), &steps::current_dir()?);
        let common =
            Ranks { label: self.label, keeps_lines: world_size > 1, world_size, sets_plain_names: true, ..common };
        let share = |node_rank: u32| {
            let rank = |local: u32| {
                let number = node_rank * each + node_rank.min(extra) + local;
                let input = if number == 0 { Route::Client } else { Route::Nowhere };
                let gpus = self.gpus_per_rank.map(|count| (local * count..(local + 1) * count).collect());
                Rank { number, gpus, routes: [input, Route::Client, Route::Client], ..Rank::default() }
            };
            let each = (0..each + u32::from(node_rank < extra)).map(rank).collect();
            (node_rank, Ranks { each, node_rank, ..common.clone() })
        };
        Ok((0..nodes.min(world_size)).map(share).collect())
    }
}

#[derive(Args)]
#[command(override_usage = "peerq exec ID [--node NAME] [-- COMMAND...]")]
pub struct Exec {
    /// A running job of yours, or a task as 11_5
    #[arg(value_parser = parse_job_ref)]
    id: JobRef,
    /// Which of its nodes [default: the first]
    #[arg(long, value_name = "NAME")]
    node: Option<String>,
    /// Give the command pipes, even where this is a terminal
    #[arg(long)]
    no_terminal: bool,
    /// The command and its arguments [default: your shell]
    #[arg(trailing_var_arg = true, value_name = "COMMAND")]
    words: Vec<OsString>,
}

impl Exec {
    pub fn run(self) -> Result<ExitCode> {
        let job = RunningJob::find(AttemptRef::Job(self.id.0, self.id.1), None)?;
        let index = self.node.map_or(Ok(0), |name| job.node_index(&name))?;
        let words = if self.words.is_empty() { Program::shell().words } else { self.words };
        let workdir = OsStr::from_bytes(&job.context.info.request.workdir);
        let ranks = steps::ranks(words, job.with_variables(env::vars_os()), workdir.as_ref());
        let rank = Rank { terminal: terminal_size().filter(|_| !self.no_terminal), ..Rank::default() };
        run_one(&job, index, Ranks { each: vec![rank], ..ranks })
    }
}

/// `None` unless this process was started as the remote shell through which `mpirun` reaches a job's other nodes.
pub fn run_if_remote_shell() -> Option<Result<ExitCode>> {
    let mut words = env::args_os();
    words.next().filter(|name| Path::new(name).file_name() == Some(REMOTE_SHELL.as_ref()))?;
    let mut words = words.skip_while(|word| word.as_bytes().starts_with(b"-"));
    let usage = || Error::invalid(format!("{REMOTE_SHELL} runs inside a job, and takes a node and a command"));
    let mut run = || {
        let (attempt, node) = steps::current_job().zip(words.next()).ok_or_else(usage)?;
        let job = RunningJob::find(attempt, None)?;
        // `mpirun` leaves the domain off a name.
        let is_named = |name: &&String| name.split('.').next().is_some_and(|short| node.eq_ignore_ascii_case(short));
        let index =
            job.node_index(&job.context.nodes.iter().find(is_named).map_or(node.to_string_lossy(), Into::into))?;
        let line = Vec::from_iter(&mut words).join(OsStr::new(" "));
        let ranks = steps::ranks(vec!["/bin/sh".into(), "-c".into(), line], env::vars_os(), &steps::current_dir()?);
        run_one(&job, index, Ranks { each: vec![Rank::default()], ..ranks })
    };
    Some(run())
}

fn run_one(job: &RunningJob, node: u32, ranks: Ranks) -> Result<ExitCode> {
    let failures = job.launch(Plan::of(vec![(node, ranks)])?)?;
    failures.iter().filter(|it| matches!(it, Failure::Node { .. })).for_each(remark);
    Ok(exit_code(failures.first().map_or(0, Failure::code)))
}
