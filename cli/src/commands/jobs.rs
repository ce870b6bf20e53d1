//! `peerq jobs`

use std::process::ExitCode;

use anyhow::{Result, bail};
use clap::Args;
use itertools::Itertools;
use peerq_api::{ArrayView, EndedJobs, JobView, history::Filter, request::ListJobs};
use peerq_model::{Array, Error, JobState};

use super::search::{Search, check_ids, row_count};
use crate::{
    client::{Daemon, LISTED_JOBS},
    compat::{JobRow, expand_arrays, with_attempts},
    output::{Format, Gaps, remark, render},
    spec::states_of_jobs,
};

#[derive(Args)]
pub struct Jobs {
    /// Include the jobs that have ended. An id, a time, or a state such as failed does so too
    #[arg(long, short)]
    all: bool,
    #[command(flatten)]
    search: Search,
    /// List the tasks of every array, and not the array as a whole
    #[arg(long)]
    tasks: bool,
    /// Of the jobs and tasks that have ended, show only the latest N
    #[arg(long, short = 'n', value_name = "N", default_value_t = LISTED_JOBS, allow_negative_numbers = true,
          value_parser = row_count())]
    limit: usize,
    #[command(flatten)]
    format: Format,
}

impl Jobs {
    pub fn run(self) -> Result<ExitCode> {
        let (filter, daemon, mut gaps) = (self.search.filter()?, Daemon::find()?, Gaps::default());
        if filter.is_requeued {
            let cause = "a job that is requeued waits or runs again, so only its earlier attempts are in that state";
            bail!(Error::invalid(cause).remedy("`peerq history --state requeued`"));
        }
        // This also makes the node catch up with a job that was just submitted elsewhere.
        check_ids(&daemon, &self.search.ids, &mut gaps);
        let names_ended = !filter.jobs.is_empty() || filter.states.iter().any(|state| state.is_final());
        let has_ended = self.all || names_ended || self.search.has_period();
        let ended = if has_ended { EndedJobs::All } else { EndedJobs::None };
        let mut request = ListJobs { filter: filter.clone(), ended, latest: Some(self.limit), is_brief: false };

        let has_tasks = self.tasks || !filter.jobs.is_empty();
        let (mut table, mut is_empty) = (render::jobs(&[]), true);
        let mut add = |mut page: Vec<JobView>| {
            is_empty &= page.is_empty();
            if !self.format.json {
                render::add_jobs(&mut table, &std::mem::take(&mut page), has_tasks);
            }
            page
        };
        let (for_json, listed) = if has_tasks {
            request.filter.states = states_of_jobs(&filter.states);
            let (jobs, mut listed) = daemon.jobs(&request)?;
            let (rows, is_cut) = task_rows(&daemon, jobs, &filter, self.limit, &mut gaps)?;
            listed.has_earlier |= is_cut;
            (rows.chunks(LISTED_JOBS).flat_map(|rows| add(rows.iter().map(view).collect())).collect(), listed)
        } else {
            let mut kept = Vec::new();
            let listed = daemon.for_each_page(&request, |page| {
                kept.extend(add(page));
                anyhow::Ok(())
            })?;
            (kept, listed)
        };
        gaps.add_reason(listed.incomplete);

        if !is_empty || self.format.json {
            self.format.print(&for_json[..], |_| &table)?;
        } else if gaps.is_empty() {
            remark(match (has_ended, self.search.is_narrow()) {
                (true, true) => "no job matches",
                (true, false) => "there are no jobs",
                (false, true) => "no job is queued or running that matches; --all adds finished ones",
                (false, false) => "no job is queued or running; --all adds finished ones",
            });
        }
        if listed.has_earlier {
            let limit = self.limit;
            remark(format_args!("of those that have ended, these are the latest {limit}; --limit adds earlier ones"));
        }
        Ok(gaps.report())
    }
}

/// A row for each job or task that the filter admits, except that waiting tasks share rows. Of the rows that have ended
/// only the last `limit` are kept, and the result says whether any were left out.
fn task_rows(
    daemon: &Daemon,
    jobs: Vec<JobView>,
    filter: &Filter,
    limit: usize,
    gaps: &mut Gaps,
) -> Result<(Vec<JobRow>, bool)> {
    let ranges = |row: &JobRow| {
        let named = filter.jobs.iter().filter(|(job, _)| *job == row.number()).map(|(_, task)| *task);
        let tasks = named.sorted().dedup().collect::<Option<Vec<_>>>().filter(|tasks| !tasks.is_empty());
        tasks.map_or(vec![None], |tasks| tasks.into_iter().map(|task| Some((task, task))).collect())
    };
    let mut rows = expand_arrays(daemon, jobs)?;
    rows.retain(|row| filter.states.is_empty() || filter.states.contains(&row.state));
    let rows = rows.iter().flat_map(|row| ranges(row).into_iter().filter_map(|range| row.clone().within(range)));
    // Where a task ran is known only from its attempt, so with nodes to match, the limit comes afterwards.
    let (rows, is_cut) = last_ended(rows.collect(), if filter.nodes.is_empty() { limit } else { usize::MAX });
    let mut rows = with_attempts(daemon, rows, gaps)?;
    let is_on_node = |row: &JobRow| row.nodes.iter().any(|node| filter.admits_node(node));
    rows.retain(|row| row.tasks.is_none() || filter.nodes.is_empty() || is_on_node(row));
    let (rows, is_cut_later) = last_ended(rows, limit);
    Ok((rows, is_cut || is_cut_later))
}

/// Drops the first of the jobs and tasks that have ended, until `limit` are left. Also says whether it dropped any.
fn last_ended(mut rows: Vec<JobRow>, limit: usize) -> (Vec<JobRow>, bool) {
    let ended: u64 = rows.iter().filter(|row| row.state.is_final()).map(JobRow::count).sum();
    let mut excess = ended.saturating_sub(limit as u64);
    let is_cut = excess > 0;
    rows.retain_mut(|row| {
        let count = row.count();
        let dropped = if row.state.is_final() { excess.min(count) } else { 0 };
        excess -= dropped;
        if let Some(tasks) = row.tasks.as_mut().filter(|_| dropped > 0) {
            *tasks = Array::joining(tasks.spans_at(dropped as u32..count as u32), None);
        }
        dropped < count
    });
    (rows, is_cut)
}

/// For a row of several tasks, this is the view of an array that has only those.
fn view(row: &JobRow) -> JobView {
    let Some(tasks) = &row.tasks else { return JobView::clone(&row.job) };
    let count = row.count() as u32;
    let array = || ArrayView {
        indices: tasks.clone(),
        count,
        states: [(row.state, count)].into(),
        unsuccessful: Vec::new(),
        cancellers: Vec::new(),
    };
    let (given_cpus, given_mem_mib) = row.given().unzip();
    JobView {
        task: row.task(),
        array: row.task().is_none().then(array),
        state: row.state,
        exit_code: row.exit_code(),
        signal: row.signal(),
        reason: row.reason().map(Into::into),
        awaits: row.job.awaits.filter(|_| row.state == JobState::Pending),
        attempt: row.attempt.as_ref().map_or(0, |attempt| attempt.number),
        nodes: row.nodes.clone(),
        started_ms: row.started_ms,
        ended_ms: row.ended_ms(),
        usage: row.usage().cloned(),
        cancelled_by: row.cancelled_by().map(Into::into),
        given_cpus,
        given_mem_mib,
        ..JobView::clone(&row.job)
    }
}
