//! Starts a program on chosen nodes of the job that this command runs in, for `pbsdsh`, `blaunch` and their like.

use std::{collections::BTreeMap, env, ffi::OsString, os::unix::process::CommandExt, path::Path, process};

use anyhow::{Context, Result};
use peerq_model::Dialect;
use peerq_supervisor::step::{MAX_RANKS_PER_NODE, Rank, Ranks, Route};

use super::error::reject;
use crate::{
    session::steps::{self, Failure, Plan, RunningJob},
    spec::Export,
};

pub struct Task {
    /// Its place among the job's nodes.
    pub node: u32,
    pub variables: Vec<(&'static str, usize)>,
    pub reads_input: bool,
}

pub fn enclosing_job(dialect: Dialect) -> Result<RunningJob> {
    let Some(attempt) = steps::current_job() else {
        reject!("this command runs inside a job, and was not started in one", remedy = "it in a job's script");
    };
    RunningJob::find(attempt, Some(dialect))
}

/// Scripts often name a host as `hostname` prints it, with its domain.
pub fn find_node(job: &RunningJob, host: &str) -> peerq_model::Result<u32> {
    let short = host.split('.').next().unwrap_or_default();
    job.node_index(host).or_else(|unknown| job.node_index(short).map_err(|_| unknown))
}

/// Runs them all at once as one step, in which a task's rank is its place in `tasks`.
pub fn run_tasks(
    job: &RunningJob,
    tasks: Vec<Task>,
    words: Vec<OsString>,
    export: &Export,
    workdir: &Path,
) -> Result<Vec<Failure>> {
    let (world_size, mut by_node) = (tasks.len() as u32, BTreeMap::<u32, Vec<Rank>>::new());
    for (number, task) in (0..).zip(tasks) {
        let input = if task.reads_input { Route::Client } else { Route::Nowhere };
        let variables = task.variables.iter().map(|(name, value)| (name.to_string(), value.to_string())).collect();
        let ranks = by_node.entry(task.node).or_default();
        ranks.push(Rank { number, variables, routes: [input, Route::Client, Route::Client], ..Rank::default() });
        if ranks.len() > MAX_RANKS_PER_NODE as usize {
            reject!("at most {MAX_RANKS_PER_NODE} tasks can start on a node at once", remedy = "fewer tasks");
        }
    }
    if by_node.is_empty() {
        return Ok(Vec::new());
    }
    // What the script has exported wins, since it may have changed `OMP_NUM_THREADS`.
    let environment = job.with_variables([]).into_iter().chain(export.environment()).collect::<BTreeMap<_, _>>();
    let common = Ranks { keeps_lines: world_size > 1, world_size, ..steps::ranks(words, environment, workdir) };
    let share = |(node_rank, (node, each))| (node, Ranks { each, node_rank, ..common.clone() });
    job.launch(Plan::of((0..).zip(by_node).map(share).collect())?)
}

/// This binary, as the command of that name.
pub fn own_command(name: &str) -> Result<process::Command> {
    let mut command = process::Command::new(env::current_exe().context("cannot find this program's own file")?);
    command.arg0(name);
    Ok(command)
}
