//! Jobs and tasks, as people name them.

use std::fmt;

use peerq_api::{JobChange, Request};
use peerq_placement::model::JobNumber;

/// A job, or one task of an array.
#[derive(Clone, Copy)]
pub struct Target(pub JobNumber, pub Option<u32>);

/// A job, or its tasks between two indices.
#[derive(Clone, Copy)]
pub struct Selection(pub JobNumber, pub Option<(u32, u32)>);

impl Target {
    /// With `waits`, the answer comes when it is final.
    pub fn request(self, waits: bool) -> Request {
        match self {
            Self(job, Some(task)) => Request::Task { job, task, waits },
            Self(job, None) if waits => Request::Wait(job),
            Self(job, None) => Request::Show(job),
        }
    }
}

impl Selection {
    pub fn cancel(self) -> (JobNumber, JobChange) {
        (self.0, self.1.map_or(JobChange::Cancel, |(first, last)| JobChange::CancelTasks(first, last)))
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f).and_then(|()| self.1.map_or(Ok(()), |task| write!(f, "_{task}")))
    }
}

pub fn parse_id(text: &str) -> Result<JobNumber, String> {
    text.trim().parse().map(JobNumber).map_err(|_| "a job's id is the number that `peerq submit` printed".into())
}

pub fn parse_target(text: &str) -> Result<Target, String> {
    match parse_selection(text)? {
        Selection(_, Some((first, last))) if first != last => Err("name one task, as in 11_5".into()),
        Selection(job, tasks) => Ok(Target(job, tasks.map(|(task, _)| task))),
    }
}

/// `11`, `11_5`, `11_5-9` or `11_[5-9]`.
pub fn parse_selection(text: &str) -> Result<Selection, String> {
    let Some((job, tasks)) = text.trim().split_once('_') else {
        let (job, task) = parse_id(text)?.split_task_id();
        return Ok(Selection(job, task.map(|task| (task, task))));
    };
    let tasks = tasks.trim_start_matches('[').trim_end_matches(']');
    let (first, last) = tasks.split_once('-').unwrap_or((tasks, tasks));
    let range = first.parse().ok().zip(last.parse().ok()).ok_or("a task is written ID_INDEX, as in 11_5")?;
    Ok(Selection(parse_id(job)?, Some(range)))
}
