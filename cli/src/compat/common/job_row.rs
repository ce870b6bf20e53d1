//! Jobs as the other schedulers list them, with an array's tasks on rows of their own.

use std::rc::Rc;

use itertools::Itertools;
use jiff::Timestamp;
use peerq_api::{
    EndedJobs, GpuView, JobView, TasksView, UsageView,
    history::{FILTER_IDS, Filter},
    request,
};
use peerq_gossip::WallTime;
use peerq_model::{Array, JobNumber, JobState, ONLY_QUEUE, Result, Span};

use super::error::invalid;
use crate::{
    client::{Daemon, LISTED_JOBS, LastAttempt, LastAttempts},
    output::{Gaps, remark},
    spec::{JobRef, Selection, parse_selection},
};

/// A runner's clock may be behind that of the node where its job was submitted.
const CLOCK_MARGIN_MS: u64 = 24 * 3600 * 1000;

/// A job, or some of an array's tasks that are in the same state.
#[derive(Clone)]
pub struct JobRow {
    pub job: Rc<JobView>,
    /// `None` for the whole job.
    pub tasks: Option<Array>,
    pub state: JobState,
    pub nodes: Vec<String>,
    pub started_ms: Option<u64>,
    /// Of a task that has ended, once [`with_attempts`] has found it.
    pub attempt: Option<Rc<LastAttempt>>,
    /// The job's command line, where a column needs it and the user may see it.
    pub command: Option<Rc<str>>,
    /// These two are also looked up only where a column needs them.
    pub turn: Option<Rc<Turn>>,
    pub gpus: Option<Rc<[GpuView]>>,
}

/// Where a job stands among those that wait only for their turn or for resources.
pub struct Turn {
    /// How many come after it.
    pub behind: u32,
    pub start_ms: Option<u64>,
    pub nodes: Vec<String>,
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
        for TasksView { indices, state, nodes, started_ms, attempt, given, differs } in runs {
            let own = differs.then(|| daemon.show(JobRef(whole.number(), indices.index_at(0)))).transpose()?;
            let mut job = own.map_or(whole.job.clone(), |own| with_terms_of(own, &whole.job).into());
            if let Some(attempt) = attempt {
                let job = Rc::make_mut(&mut job);
                job.attempt = attempt;
                (job.given_cpus, job.given_mem_mib) = given.or(job.given_cpus.zip(job.given_mem_mib)).unzip();
            }
            rows.push(JobRow { tasks: Some(indices), state, nodes, started_ms, ..JobRow::bare(job) });
        }
    }
    Ok(rows)
}

/// The array's view, with the name of one of its tasks, and what that task asks for and waits for.
fn with_terms_of(task: JobView, array: &JobView) -> JobView {
    let JobView { partition, partitions, qos, priority, held, awaits, cpus, mem_mib, mem_rate, layout, .. } = task;
    let JobView { exclusive, on, not_on, features, gpus, gpu_type, tmp_mib, time_limit_s, .. } = task;
    let reason = if task.state == JobState::Pending { task.reason } else { array.reason.clone() };
    let named = JobView { name: task.name, name_in_files: task.name_in_files, comment: task.comment, ..array.clone() };
    let placed = JobView { partition, partitions, qos, priority, held, awaits, reason, on, not_on, ..named };
    JobView { cpus, mem_mib, mem_rate, layout, exclusive, features, gpus, gpu_type, tmp_mib, time_limit_s, ..placed }
}

/// Gives each task that has ended a row of its own, with its own nodes, times and exit code.
pub fn with_attempts(daemon: &Daemon, rows: Vec<JobRow>, gaps: &mut Gaps) -> Result<Vec<JobRow>> {
    let attempts = last_attempts(daemon, rows.iter().filter(|row| row.tasks.is_some()), gaps)?;
    Ok(split_by_attempt(rows, &attempts))
}

/// The last attempts of those of the jobs and tasks that have ended.
pub fn last_attempts<'a>(
    daemon: &Daemon,
    rows: impl IntoIterator<Item = &'a JobRow>,
    gaps: &mut Gaps,
) -> Result<LastAttempts> {
    let ended: Vec<_> = rows.into_iter().filter(|row| row.state.is_final() && row.job.attempt > 0).collect();
    let mut wanted = Vec::new();
    for rows in ended.chunk_by(|one, next| one.job.id == next.job.id) {
        let count: u64 = rows.iter().map(|row| row.count()).sum();
        // A few tasks of a large array are asked for one by one.
        if count <= FILTER_IDS as u64 && rows[0].job.array.as_ref().is_some_and(|all| count * 2 <= all.count.into()) {
            wanted.extend(rows.iter().flat_map(|row| row.each()).map(|row| (row.number(), row.task())));
        } else {
            wanted.push((rows[0].number(), None));
        }
    }
    // Records that were lost before these jobs existed do not make the answer incomplete.
    let since = ended.iter().map(|row| row.job.submitted_ms.saturating_sub(CLOCK_MARGIN_MS)).min().unwrap_or(0);
    daemon.last_attempts(&wanted.into_iter().unique().collect::<Vec<_>>(), WallTime(since), gaps)
}

/// As [`with_attempts`], with attempts that have been fetched.
pub fn split_by_attempt(rows: Vec<JobRow>, attempts: &LastAttempts) -> Vec<JobRow> {
    let filled = |row: JobRow| match attempts.get(&(row.job.id, row.task())) {
        Some(last) => {
            let own_limit = last.time_limit_s.filter(|own| *own != row.job.time_limit_s);
            let own = own_limit.map(|time_limit_s| JobView { time_limit_s, ..JobView::clone(&row.job) }.into());
            let (nodes, job) = (last.nodes.clone(), own.unwrap_or(row.job));
            JobRow { job, nodes, started_ms: Some(last.started_ms), attempt: Some(last.clone()), ..row }
        }
        None => row,
    };
    let mut all = Vec::new();
    for row in rows {
        if row.tasks.is_some() && row.state.is_final() { all.extend(row.each().map(filled)) } else { all.push(row) }
    }
    all
}

/// The jobs that match. Those that have ended are included only if `has_ended`, and then only the latest.
pub fn latest_jobs(daemon: &Daemon, filter: Filter, has_ended: bool, gaps: &mut Gaps) -> Result<Vec<JobView>> {
    let ended = if has_ended { EndedJobs::All } else { EndedJobs::None };
    let (jobs, listed) =
        daemon.jobs(&request::ListJobs { filter, ended, latest: Some(LISTED_JOBS), is_brief: false })?;
    if listed.has_earlier {
        remark(format_args!("of the finished jobs, only the latest {LISTED_JOBS} are listed; an id finds any job"));
    }
    gaps.add_reason(listed.incomplete);
    Ok(jobs)
}

pub fn unfinished_rows(daemon: &Daemon) -> Result<Vec<JobRow>> {
    expand_arrays(daemon, daemon.unfinished_jobs()?)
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
            let remedy = "11 for a job, or 11_5 or 11_[1-3] for tasks of an array; a step cannot be named";
            ids.push(parse_selection(id).map_err(|_| invalid!("Invalid job id {piece}").remedy(remedy))?);
        }
    }
    Ok(ids)
}

impl JobRow {
    pub fn whole(job: JobView) -> Self {
        let (state, nodes, started_ms) = (job.state, job.nodes.clone(), job.started_ms);
        Self { state, nodes, started_ms, ..Self::bare(job.into()) }
    }

    fn bare(job: Rc<JobView>) -> Self {
        let (state, nodes) = Default::default();
        Self { job, tasks: None, state, nodes, started_ms: None, attempt: None, command: None, turn: None, gpus: None }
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

    /// The part of it whose indices lie in this range.
    pub fn within(self, range: Option<(u32, u32)>) -> Option<Self> {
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
            attempt: self.attempt.clone(),
            command: self.command.clone(),
            turn: self.turn.clone(),
            gpus: self.gpus.clone(),
        })
    }

    pub fn queue(&self) -> &str {
        self.partition().map_or(ONLY_QUEUE, String::as_str)
    }

    fn partition(&self) -> Option<&String> {
        self.attempt.as_ref().and_then(|last| last.partition.as_ref()).or(self.job.partition.as_ref())
    }

    /// All those that it may yet start in.
    pub fn queues(&self) -> String {
        let is_open = self.state == JobState::Pending && !self.job.partitions.is_empty();
        if is_open { self.job.partitions.join(",") } else { self.queue().into() }
    }

    /// Where there are no partitions, a job matches any name.
    pub fn is_in(&self, queues: &[&str]) -> bool {
        let is_named = |own: &String| queues.iter().any(|queue| queue.eq_ignore_ascii_case(own));
        queues.is_empty()
            || self.partition().is_none_or(is_named)
            || (self.state == JobState::Pending && self.job.partitions.iter().any(is_named))
    }

    pub fn is_live(&self) -> bool {
        matches!(self.state, JobState::Running | JobState::Suspended)
    }

    /// The cores and MiB of memory that it has or had on each node, once it has started.
    pub fn given(&self) -> Option<(u32, u64)> {
        let of_job = || self.job.given_cpus.zip(self.job.given_mem_mib).filter(|_| self.started_ms.is_some());
        self.attempt.as_ref().map(|last| (last.cpus, last.mem_mib)).or_else(of_job)
    }

    /// Cores on each node. A pending job whose cores follow from its GPUs counts as one.
    pub fn cpus(&self) -> u64 {
        self.given().map(|(cpus, _)| cpus).or(self.job.cpus).unwrap_or(1).into()
    }

    pub fn all_cpus(&self) -> u64 {
        self.given_in_all().map_or(self.cpus() * u64::from(self.job.node_count), |[cpus, ..]| cpus)
    }

    /// The cores, MiB and GPUs of all its nodes, where each node has said what it gave.
    pub fn given_in_all(&self) -> Option<[u64; 3]> {
        let whole = self.attempt.as_ref().filter(|last| last.nodes.len() == self.job.node_count as usize);
        whole.map(|last| last.given).or(self.job.given_in_all.filter(|_| self.is_live()))
    }

    /// The job, unless it is an array, whose ending says nothing of any one task.
    fn single(&self) -> Option<&JobView> {
        self.job.array.is_none().then_some(&*self.job)
    }

    /// The attempt with which the task ended. One that was cancelled while it waited for a retry has none.
    fn ending(&self) -> Option<&LastAttempt> {
        self.attempt.as_deref().filter(|last| last.state == self.state)
    }

    pub fn ended_ms(&self) -> Option<u64> {
        self.single().map_or(self.attempt.as_ref().map(|last| last.ended_ms), |job| job.ended_ms)
    }

    pub fn exit_code(&self) -> Option<i32> {
        match self.state {
            JobState::Completed => Some(0),
            state if state.is_final() => self.single().map_or_else(|| self.ending()?.exit_code, |job| job.exit_code),
            _ => None,
        }
    }

    /// The signal that killed it.
    pub fn signal(&self) -> Option<i32> {
        self.single().map_or_else(|| self.ending()?.signal, |job| job.signal)
    }

    pub fn usage(&self) -> Option<&UsageView> {
        self.attempt.as_ref().map_or(self.job.usage.as_ref(), |last| last.usage.as_ref())
    }

    /// Who cancelled it, if that was not its owner.
    pub fn cancelled_by(&self) -> Option<&str> {
        let by = match (self.ending(), &self.job.array, &self.tasks) {
            (Some(last), ..) => last.cancelled_by.as_deref(),
            (None, Some(array), Some(tasks)) => peerq_model::Canceller::find(&array.cancellers, tasks.index_at(0)),
            _ => self.job.cancelled_by.as_deref(),
        };
        by.filter(|_| self.state == JobState::Cancelled)
    }

    pub fn elapsed_s(&self) -> u64 {
        let end = self.ended_ms().or(self.job.ended_ms).unwrap_or_else(|| Timestamp::now().as_millisecond() as u64);
        self.started_ms.map_or(0, |start| end.saturating_sub(start) / 1000)
    }

    /// Why it waits or ended, cut to the one line that a table has room for.
    pub fn reason(&self) -> Option<&str> {
        // An array's reason for ending is that of one task, which may be another.
        let is_own = self.state == self.job.state && (self.tasks.is_none() || !self.state.is_final());
        self.job.reason.as_ref().filter(|_| is_own)?.lines().next()
    }
}
