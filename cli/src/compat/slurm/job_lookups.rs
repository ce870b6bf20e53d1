//! What a list of jobs lacks. Each of these asks the node once for all the rows, and only if some row needs it.

use std::{collections::HashMap, rc::Rc};

use itertools::Itertools;
use peerq_api::{TurnView, request::ListTurns};
use peerq_model::{JobState, Result, text::listed};

use crate::{
    client::{Daemon, LastAttempts},
    compat::common::{JobRow, Turn},
    output::{Gaps, remark, render::command_line},
};

/// For a command that shows all that there is of a job.
pub fn add_all(daemon: &Daemon, rows: &mut [JobRow]) -> Result<()> {
    add_commands_or_warn(daemon, rows)?;
    add_turns(daemon, rows, true)?;
    add_gpus(daemon, rows)
}

/// The node leaves a command out for anyone but the job's owner and admins.
pub fn add_commands(daemon: &Daemon, rows: &mut [JobRow], gaps: &mut Gaps) -> Result<()> {
    let commands = daemon.commands(&rows.iter().map(JobRow::number).unique().collect_vec(), gaps)?;
    let lines: HashMap<u64, Rc<str>> = commands.iter().map(|(job, words)| (*job, command_line(words).into())).collect();
    rows.iter_mut().for_each(|row| row.command = lines.get(&row.job.id).cloned());
    Ok(())
}

/// Scripts poll the queue for a job's state, which is known even while its command is out of reach.
pub fn add_commands_or_warn(daemon: &Daemon, rows: &mut [JobRow]) -> Result<()> {
    let mut gaps = Gaps::default();
    add_commands(daemon, rows, &mut gaps).map(|()| gaps.warn())
}

/// Of an array's waiting rows, only the first gets a start.
pub fn add_turns(daemon: &Daemon, rows: &mut [JobRow], with_starts: bool) -> Result<()> {
    let mut waiting = rows.iter_mut().filter(|row| row.state == JobState::Pending && !row.job.held).peekable();
    if waiting.peek().is_none() {
        return Ok(());
    }
    let turns = daemon.call(&ListTurns { with_starts })?;
    let mut turns: HashMap<u64, (TurnView, u32)> = turns.into_iter().rev().zip(0..).map(|it| (it.0.job, it)).collect();
    for row in waiting {
        row.turn = turns.get_mut(&row.job.id).map(|(turn, behind)| {
            Turn { behind: *behind, start_ms: turn.start_ms.take(), nodes: std::mem::take(&mut turn.nodes) }.into()
        });
    }
    Ok(())
}

pub fn add_gpus(daemon: &Daemon, rows: &mut [JobRow]) -> Result<()> {
    let mut holding = rows.iter_mut().filter(|row| row.is_live() && row.job.gpus > 0).peekable();
    if holding.peek().is_none() {
        return Ok(());
    }
    let gpus = daemon.gpus()?;
    let held = gpus.iter().flat_map(|gpu| gpu.holders.iter().map(|it| ((it.job, it.task), gpu.clone())));
    let mut held = held.into_group_map();
    holding.for_each(|row| row.gpus = held.remove(&(row.job.id, row.task())).map(Into::into));
    Ok(())
}

/// A node that does not answer is remarked on. The job's state does not depend on it, so the command still succeeds.
pub fn running_attempts(daemon: &Daemon, rows: &[JobRow]) -> Result<LastAttempts> {
    let jobs = rows.iter().filter(|row| row.is_live()).map(JobRow::number).unique().collect_vec();
    let (attempts, silent) = daemon.running_attempts(&jobs)?;
    if !silent.is_empty() {
        remark(format_args!("the steps and use of what runs on {} are left out: no answer came", listed(silent)));
    }
    Ok(attempts)
}
