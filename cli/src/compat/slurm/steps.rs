//! A job's steps as Slurm has them: `ID.batch` for its script, and `ID.0`, `ID.1` and so on for each `srun`.

use std::rc::Rc;

use itertools::Itertools;
use peerq_api::{JobView, units::fold_hosts};
use peerq_model::{JobState, Result, StepRecord, Used};

use super::{job_fields as fields, job_lookups::running_attempts, tres::Tres};
use crate::{
    client::{Daemon, LastAttempt, LastAttempts},
    compat::common::{JobRow, parse_ids, parse_u64, reject},
    spec::Selection,
};

/// A step on all of its nodes.
#[derive(Clone)]
pub struct Step {
    /// `None` for the batch step.
    pub number: Option<u32>,
    pub name: String,
    pub state: JobState,
    /// Its exit status, or else the signal that killed it.
    pub ending: (i32, i32),
    pub started_ms: u64,
    pub ended_ms: Option<u64>,
    pub parts: Vec<Part>,
}

/// A step on one node. What it used there is of all its ranks together.
#[derive(Clone)]
pub struct Part {
    pub node: String,
    pub ranks: u32,
    pub cpus: u32,
    pub gpus: u32,
    pub used: Used,
}

/// A job or task, or one of its steps.
#[derive(Clone)]
pub struct Line {
    pub row: JobRow,
    /// The latest, where it was looked up.
    pub attempt: Option<Rc<LastAttempt>>,
    pub step: Option<Step>,
    /// `sacct --truncate` cuts its times to these.
    pub window: Option<(u64, u64)>,
    /// It tells of an earlier attempt, which was stopped so as to go on later.
    pub is_requeued: bool,
}

/// What `-j` names: jobs, tasks, and steps such as `11.0` or `21_5.batch`.
#[derive(Default)]
pub struct Named {
    whole: Vec<Selection>,
    steps: Vec<(Selection, String)>,
}

impl Step {
    /// What follows the dot in its id.
    pub fn label(&self) -> String {
        self.number.map_or("batch".into(), |number| number.to_string())
    }

    pub fn ranks(&self) -> u64 {
        self.parts.iter().map(|part| u64::from(part.ranks)).sum()
    }

    pub fn nodes(&self) -> String {
        fold_hosts(&self.parts.iter().map(|part| &part.node).collect_vec())
    }

    /// `None` if no node has this reading.
    pub fn total(&self, reading: Reading) -> Option<u64> {
        self.parts.iter().filter_map(|part| reading(&part.used)).reduce(u64::saturating_add)
    }

    pub fn mean(&self, reading: Reading) -> Option<u64> {
        self.total(reading).map(|total| total / self.ranks().max(1))
    }

    /// For each node, the mean of its ranks, which are not measured one by one.
    pub fn by_node(&self, reading: Reading) -> impl Iterator<Item = (u64, &Part)> {
        self.parts.iter().filter_map(move |part| Some((reading(&part.used)? / u64::from(part.ranks.max(1)), part)))
    }

    fn numbered(parts: &[&(String, StepRecord)], is_running: bool, row: &JobRow) -> Self {
        let records = || parts.iter().map(|(_, record)| record);
        // A part without an exit code was cut short, by whatever ended its job.
        let worst = records().max_by_key(|record| record.exit_code.unwrap_or(i32::MAX));
        let (state, ending) = match worst.and_then(|record| Some((record.exit_code?, record.signal))) {
            _ if is_running => (if row.is_live() { row.state } else { JobState::Running }, (0, 0)),
            None if row.state == JobState::OutOfMemory => (row.state, fields::ending(row)),
            None => (JobState::Cancelled, (0, row.signal().unwrap_or(0))),
            Some((_, Some(signal))) => (JobState::Cancelled, (0, signal)),
            Some((0, _)) => (JobState::Completed, (0, 0)),
            Some((status, _)) => (JobState::Failed, (status, 0)),
        };
        let part = |&(node, StepRecord { ranks, cpus, gpus, used, .. }): &&(String, StepRecord)| Part {
            node: node.clone(),
            ranks: *ranks,
            cpus: *cpus,
            gpus: *gpus,
            used: *used,
        };
        Self {
            number: worst.map(|record| record.number),
            name: worst.map(|record| record.name.clone()).unwrap_or_default(),
            state,
            ending,
            started_ms: records().map(|record| record.started.0).min().unwrap_or(0),
            ended_ms: records().map(|record| record.ended.0).max().filter(|_| !is_running),
            parts: parts.iter().map(part).collect(),
        }
    }
}

pub type Reading = fn(&Used) -> Option<u64>;

pub const CPU_MS: Reading = |used| used.cpu_ms;
pub const MEMORY_BYTES: Reading = |used| used.peak_mem_mib.map(|mib| mib.saturating_mul(1 << 20));
pub const READ_BYTES: Reading = |used| used.read_bytes;
pub const WRITTEN_BYTES: Reading = |used| used.written_bytes;

impl Line {
    pub fn of(mut row: JobRow, attempts: &LastAttempts) -> Self {
        let attempt = attempts.get(&(row.job.id, row.task())).filter(|_| row.state != JobState::Pending).cloned();
        if row.job.node_count > 1 && row.state.is_final() {
            row.attempt = attempt.clone();
        }
        Self { row, attempt, step: None, window: None, is_requeued: false }
    }

    /// Its job or task as it was at the end of an attempt, if that is not the one that this line tells of.
    pub fn at_earlier(&self, attempt: &Rc<LastAttempt>) -> Option<Self> {
        let LastAttempt { number, state, is_requeued, exit_code, signal, ref nodes, started_ms, ended_ms, .. } =
            **attempt;
        let (ended_ms, job) = (Some(ended_ms), JobView::clone(&self.row.job));
        // The job may have been updated since.
        let (node_count, time_limit_s) = (nodes.len() as u32, attempt.time_limit_s.unwrap_or(job.time_limit_s));
        let job = JobView { node_count, time_limit_s, gpus: attempt.gpus, given_in_all: None, ..job };
        let job = JobView { state, exit_code, signal, ended_ms, attempt: number, ..job }.into();
        let (nodes, started_ms, attempt) = (nodes.clone(), Some(started_ms), Some(attempt.clone()));
        let row = JobRow { job, state, nodes, started_ms, attempt: attempt.clone(), ..self.row.clone() };
        let is_earlier = self.attempt.as_ref().is_none_or(|latest| number < latest.number);
        is_earlier.then_some(Self { row, attempt, step: None, window: self.window, is_requeued })
    }

    /// A line for each step that runs, of those of these jobs and tasks that do.
    pub fn running_steps(daemon: &Daemon, mut rows: Vec<JobRow>) -> Result<Vec<Self>> {
        rows.retain(JobRow::is_live);
        let (attempts, mut lines) = (running_attempts(daemon, &rows)?, Vec::new());
        for job in fields::by_task(rows, true).into_iter().map(|row| Self::of(row, &attempts)) {
            let running = job.steps().into_iter().filter(|step| step.ended_ms.is_none());
            lines.extend(running.map(|step| Self { step: Some(step), ..job.clone() }));
        }
        Ok(lines)
    }

    /// Those of its job, in order.
    pub fn steps(&self) -> Vec<Step> {
        let mut steps = Vec::from_iter(self.batch_step());
        if let Some(attempt) = &self.attempt {
            let parts = attempt.steps.iter().sorted_by_key(|(node, part)| (part.number, node)).collect_vec();
            steps.extend(
                parts
                    .chunk_by(|one, next| one.1.number == next.1.number)
                    .map(|parts| Step::numbered(parts, attempt.running_steps.contains(&parts[0].1.number), &self.row)),
            );
        }
        steps
    }

    /// The job is measured as a whole on each node, so this step's processor time is what the others leave over.
    fn batch_step(&self) -> Option<Step> {
        let (row, attempt) = (&self.row, self.attempt.as_deref());
        let started_ms = row.started_ms.filter(|_| fields::is_batch(row))?;
        // Only the node that ran the script gives a usage.
        let first = attempt.filter(|it| it.usage.is_some());
        let (node, gpus) =
            (first.and_then(|it| it.nodes.first()).or(row.nodes.first())?, first.map_or(row.job.gpus, |it| it.gpus));
        let beside = attempt.iter().flat_map(|it| &it.steps).filter(|(other, _)| other == node);
        let others_ms = beside.filter_map(|(_, part)| part.used.cpu_ms).fold(0, u64::saturating_add);
        let whole = self.first_node();
        let used = Used { cpu_ms: whole.cpu_ms.map(|ms| ms.saturating_sub(others_ms)), ..whole };
        let is_stopped = matches!(row.state, JobState::Timeout | JobState::Lost)
            || (row.state == JobState::Failed && row.signal().is_some());
        Some(Step {
            number: None,
            name: "batch".into(),
            state: if is_stopped { JobState::Cancelled } else { row.state },
            ending: fields::ending(row),
            started_ms,
            ended_ms: row.ended_ms().filter(|_| row.state.is_final()),
            parts: vec![Part { node: node.clone(), ranks: 1, cpus: row.cpus() as u32, gpus, used }],
        })
    }

    fn first_node(&self) -> Used {
        let usage = self.attempt.as_ref().map_or(self.row.usage(), |attempt| attempt.usage.as_ref());
        usage.map_or_else(Used::default, |it| Used {
            cpu_ms: it.cpu_time_ms,
            peak_mem_mib: it.peak_mem_mib,
            read_bytes: it.read_bytes,
            written_bytes: it.written_bytes,
        })
    }

    /// Over all its nodes.
    pub fn total(&self, reading: Reading) -> Option<u64> {
        let Some(step) = &self.step else {
            let elsewhere = self.attempt.as_ref().and_then(|attempt| reading(&attempt.elsewhere));
            return reading(&self.first_node()).into_iter().chain(elsewhere).reduce(u64::saturating_add);
        };
        step.total(reading)
    }

    /// `job` is the id of its job, in either form.
    pub fn id(&self, job: String) -> String {
        match &self.step {
            Some(step) => job + "." + &step.label(),
            None => job,
        }
    }

    pub fn state(&self) -> String {
        match &self.step {
            None if self.is_requeued => "REQUEUED".into(),
            step => fields::state_name(step.as_ref().map_or(self.row.state, |step| step.state)),
        }
    }

    /// As in Slurm, the signal with which Peerq stopped a job is on its batch step only.
    pub fn ending(&self) -> (i32, i32) {
        match (&self.step, fields::ending(&self.row)) {
            (Some(step), _) => step.ending,
            (None, (status, _)) if matches!(self.row.state, JobState::Cancelled | JobState::Timeout) => (status, 0),
            (None, ending) => ending,
        }
    }

    /// The worst ending of its job's numbered steps.
    pub fn derived_ending(&self) -> (i32, i32) {
        self.steps().iter().filter(|step| step.number.is_some()).map(|step| step.ending).max().unwrap_or_default()
    }

    /// What it was given. A step may use all of its job's memory on each of its nodes.
    pub fn tres(&self) -> Option<Tres> {
        let job = fields::given_tres(&self.row);
        let Some(step) = &self.step else { return job };
        let (nodes, sum) =
            (step.parts.len() as u64, |of: fn(&Part) -> u32| step.parts.iter().map(of).map(u64::from).sum());
        let mem_mib = job.and_then(|job| Some((job.mem_mib? / job.nodes.max(1)).saturating_mul(nodes)));
        Some(Tres { cpus: sum(|part| part.cpus), mem_mib, nodes, gpus: sum(|part| part.gpus) })
    }

    pub fn cpus(&self) -> u64 {
        self.tres().map_or(0, |tres| tres.cpus)
    }

    pub fn started_ms(&self) -> Option<u64> {
        self.step.as_ref().map_or(self.row.started_ms, |step| Some(step.started_ms)).map(|ms| self.truncated(ms))
    }

    pub fn ended_ms(&self) -> Option<u64> {
        let of_job = || self.row.ended_ms().or(self.row.job.ended_ms).filter(|_| self.row.state.is_final());
        let window_end = self.window.and_then(|(_, end)| self.started_ms().map(|_| end.min(fields::now_ms())));
        self.step.as_ref().map_or_else(of_job, |step| step.ended_ms).or(window_end).map(|ms| self.truncated(ms))
    }

    /// Which numbered steps a suspension fell in is not known.
    pub fn suspended_s(&self) -> u64 {
        let is_whole = self.step.as_ref().is_none_or(|step| step.number.is_none());
        self.attempt.as_ref().filter(|_| is_whole).map_or(0, |attempt| attempt.suspended_ms / 1000)
    }

    /// Without the time that it spent suspended.
    pub fn elapsed_s(&self) -> u64 {
        let Some(start) = self.started_ms() else { return 0 };
        let end = self.ended_ms().unwrap_or_else(fields::now_ms);
        (end / 1000).saturating_sub(start / 1000).saturating_sub(self.suspended_s())
    }

    fn truncated(&self, ms: u64) -> u64 {
        self.window.map_or(ms, |(start, end)| ms.max(start).min(end))
    }
}

impl Named {
    pub fn parse(items: &[&str]) -> Result<Self> {
        let (steps, whole): (Vec<&str>, Vec<&str>) = items.iter().partition(|item| item.contains('.'));
        let mut named = Self { whole: parse_ids(&[whole.join(",")])?, steps: Vec::new() };
        for (job, label) in steps.iter().filter_map(|item| item.split_once('.')) {
            if parse_u64(label).is_none() && !["batch", "extern", "interactive"].contains(&label) {
                reject!("Invalid step id {job}.{label}", remedy = "11.0 or 11.batch");
            }
            named.steps.extend(parse_ids(&[job])?.into_iter().map(|id| (id, label.into())));
        }
        Ok(named)
    }

    /// In order, and each once.
    pub fn jobs(&self) -> Vec<Selection> {
        let mut ids = self.whole.iter().copied().chain(self.steps.iter().map(|(id, _)| *id)).collect_vec();
        ids.sort_by_key(|id| (id.0, id.1));
        ids.dedup_by(|next, kept| next.0 == kept.0 && (kept.1.is_none() || next.1 == kept.1));
        ids
    }

    /// For a line of one of [`Self::jobs`].
    pub fn admits(&self, line: &Line) -> bool {
        self.steps.is_empty() || self.whole.iter().any(|id| covers(id, &line.row)) || self.names_step(line)
    }

    pub fn names_step(&self, Line { row, step, .. }: &Line) -> bool {
        self.steps.iter().any(|(id, label)| covers(id, row) && step.as_ref().is_some_and(|it| it.label() == *label))
    }
}

fn covers(&Selection(job, tasks): &Selection, row: &JobRow) -> bool {
    job == row.number() && (tasks.is_none() || row.clone().within(tasks).is_some())
}
