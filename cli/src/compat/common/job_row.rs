//! Jobs as the other schedulers list them, with an array's tasks on rows of their own.

use std::rc::Rc;

use jiff::Timestamp;
use peerq_api::{JobView, TasksView, request};
use peerq_model::{Array, JobNumber, JobState, ONLY_QUEUE, Result, Span};

use super::error::invalid;
use crate::{
    client::Daemon,
    spec::{Selection, parse_selection},
};

/// A job, or some of an array's tasks that are in the same state.
#[derive(Clone)]
pub struct JobRow {
    pub job: Rc<JobView>,
    /// `None` for the whole job.
    pub tasks: Option<Array>,
    pub state: JobState,
    pub nodes: Vec<String>,
    pub started_ms: Option<u64>,
}

/// A row for each job, and for an array one for each run of tasks that are in the same state.
pub fn expand_arrays(daemon: &Daemon, jobs: impl IntoIterator<Item = JobView>) -> Result<Vec<JobRow>> {
    let mut rows = Vec::new();
    for whole in jobs.into_iter().map(JobRow::whole) {
        if whole.job.array.is_none() {
            rows.push(whole);
            continue;
        }
        let runs = daemon.call(&request::ListTasks { job: whole.number() })?;
        for TasksView { indices, state, nodes, started_ms, .. } in runs {
            rows.push(JobRow { job: whole.job.clone(), tasks: Some(indices), state, nodes, started_ms });
        }
    }
    Ok(rows)
}

pub fn unfinished_rows(daemon: &Daemon) -> Result<Vec<JobRow>> {
    expand_arrays(daemon, daemon.jobs(false)?)
}

/// Empty only if there is no such job or task. A request that is denied or goes unanswered is an error.
pub fn rows_of(daemon: &Daemon, Selection(number, range): Selection) -> Result<Vec<JobRow>> {
    Ok(expand_arrays(daemon, daemon.find_job(number)?)?.into_iter().filter_map(|row| row.within(range)).collect())
}

/// The rows of each id in turn, and the ids that have none.
pub fn rows_of_all(daemon: &Daemon, ids: &[Selection]) -> Result<(Vec<JobRow>, Vec<Selection>)> {
    let (mut rows, mut missing) = (Vec::new(), Vec::new());
    for &id in ids {
        match rows_of(daemon, id)? {
            found if found.is_empty() => missing.push(id),
            found => rows.extend(found),
        }
    }
    Ok((rows, missing))
}

/// Each word is a list such as `11,21_5,31_[1-3,7]`.
pub fn parse_ids(words: &[impl AsRef<str>]) -> Result<Vec<Selection>> {
    let mut ids = Vec::new();
    for word in words {
        // An item inside brackets belongs to the job in front of them.
        let mut open = None;
        for piece in word.as_ref().split(',').filter(|piece| !piece.is_empty()) {
            let id = open.map_or(piece.into(), |job| format!("{job}_{piece}"));
            open = piece.split_once("_[").map(|(job, _)| job).or(open).filter(|_| !piece.ends_with(']'));
            let id = id.split('%').next().unwrap_or_default().trim_end_matches("_*");
            let remedy = "11 for a job, or 11_5 or 11_[1-3] for tasks of an array; steps have no ids";
            ids.push(parse_selection(id).map_err(|_| invalid!("Invalid job id {piece}").remedy(remedy))?);
        }
    }
    Ok(ids)
}

impl JobRow {
    pub fn whole(job: JobView) -> Self {
        Self { tasks: None, state: job.state, nodes: job.nodes.clone(), started_ms: job.started_ms, job: job.into() }
    }

    pub fn number(&self) -> JobNumber {
        JobNumber(self.job.id)
    }

    /// The index, on the row of one task.
    pub fn task(&self) -> Option<u32> {
        self.tasks.as_ref().filter(|tasks| tasks.count() == 1)?.index_at(0)
    }

    /// How many tasks or jobs the row covers.
    pub fn count(&self) -> u64 {
        self.tasks.as_ref().map_or(1, Array::count)
    }

    pub fn selection(&self) -> Selection {
        let ends = |tasks: &Array| Some((tasks.spans.first()?.first, tasks.spans.last()?.last));
        Selection(self.number(), self.tasks.as_ref().and_then(ends))
    }

    fn within(self, range: Option<(u32, u32)>) -> Option<Self> {
        let Some((first, last)) = range else { return Some(self) };
        let spans = self.tasks.as_ref().map(|tasks| tasks.spans_at(tasks.places(first, last)))?;
        (!spans.is_empty()).then(|| Self { tasks: Some(Array::joining(spans, None)), ..self })
    }

    /// A row for each task.
    pub fn each(&self) -> impl Iterator<Item = Self> {
        let one = |index| Array { spans: vec![Span { first: index, last: index, step: 1 }], max_running: None };
        let indices = self.tasks.iter().flat_map(Array::indices).map(one).map(Some);
        indices.chain(self.tasks.is_none().then_some(None)).map(|tasks| Self {
            job: self.job.clone(),
            tasks,
            state: self.state,
            nodes: self.nodes.clone(),
            started_ms: self.started_ms,
        })
    }

    pub fn queue(&self) -> &str {
        self.job.partition.as_deref().unwrap_or(ONLY_QUEUE)
    }

    /// Where there are no partitions, a job matches any name.
    pub fn is_in(&self, queues: &[&str]) -> bool {
        let is_named = |own: &String| queues.iter().any(|queue| queue.eq_ignore_ascii_case(own));
        queues.is_empty() || self.job.partition.as_ref().is_none_or(is_named)
    }

    pub fn is_live(&self) -> bool {
        matches!(self.state, JobState::Running | JobState::Suspended)
    }

    /// Cores on each node. A pending job whose cores follow from its GPUs counts as one.
    pub fn cpus(&self) -> u64 {
        self.job.given_cpus.or(self.job.cpus).unwrap_or(1).into()
    }

    pub fn all_cpus(&self) -> u64 {
        self.cpus() * u64::from(self.job.node_count)
    }

    /// The end and the exit code of an array's task are known only if that task was looked up by itself.
    pub fn ended_ms(&self) -> Option<u64> {
        self.job.ended_ms.filter(|_| self.job.array.is_none())
    }

    pub fn exit_code(&self) -> Option<i32> {
        match self.state {
            JobState::Completed => Some(0),
            state => self.job.exit_code.filter(|_| state.is_final() && self.job.array.is_none()),
        }
    }

    pub fn elapsed_s(&self) -> u64 {
        let end = self.ended_ms().or(self.job.ended_ms).unwrap_or_else(|| Timestamp::now().as_millisecond() as u64);
        self.started_ms.map_or(0, |start| end.saturating_sub(start) / 1000)
    }

    /// Why it waits or ended, cut to the one line that a table has room for.
    pub fn reason(&self) -> Option<&str> {
        self.job.reason.as_ref().filter(|_| self.state == self.job.state)?.lines().next()
    }
}
