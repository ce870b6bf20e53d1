//! Jobs and tasks, as people name them.

use std::fmt;

use peerq_api::JobChange;
use peerq_model::{Error, JobNumber, Result};

/// A job, or one task of an array.
#[derive(Clone, Copy)]
pub struct JobRef(pub JobNumber, pub Option<u32>);

/// A job, or its tasks between two indices.
#[derive(Clone, Copy)]
pub struct Selection(pub JobNumber, pub Option<(u32, u32)>);

impl Selection {
    pub fn cancel(self) -> (JobNumber, JobChange) {
        (self.0, self.1.map_or(JobChange::Cancel, |(first, last)| JobChange::CancelTasks(first, last)))
    }
}

impl fmt::Display for JobRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f).and_then(|()| self.1.map_or(Ok(()), |task| write!(f, "_{task}")))
    }
}

pub fn parse_id(text: &str) -> Result<JobNumber> {
    let number = text.trim().parse().map(JobNumber);
    number.map_err(|_| Error::invalid("a job's id is the number that `peerq submit` printed"))
}

pub fn parse_job_ref(text: &str) -> Result<JobRef> {
    match parse_selection(text)? {
        Selection(_, Some((first, last))) if first != last => Err(Error::invalid("name one task, as in 11_5")),
        Selection(job, tasks) => Ok(JobRef(job, tasks.map(|(task, _)| task))),
    }
}

/// `11`, `11_5`, `11_5-9` or `11_[5-9]`.
pub fn parse_selection(text: &str) -> Result<Selection> {
    let Some((job, tasks)) = text.trim().split_once('_') else {
        let (job, task) = parse_id(text)?.split_task_id();
        return Ok(Selection(job, task.map(|task| (task, task))));
    };
    let tasks = tasks.trim_start_matches('[').trim_end_matches(']');
    let (first, last) = tasks.split_once('-').unwrap_or((tasks, tasks));
    let range = first.parse().ok().zip(last.parse().ok());
    let range = range.ok_or_else(|| Error::invalid("a task is written ID_INDEX, as in 11_5"))?;
    Ok(Selection(parse_id(job)?, Some(range)))
}

/// In `pattern`, `*` stands for any text.
pub fn matches_pattern(pattern: &str, text: &str) -> bool {
    let Some((head, rest)) = pattern.split_once('*') else { return pattern == text };
    let (middle, tail) = rest.rsplit_once('*').unwrap_or(("", rest));
    let inner = text.strip_prefix(head).and_then(|text| text.strip_suffix(tail));
    inner.and_then(|inner| middle.split('*').try_fold(inner, |left, part| Some(left.split_once(part)?.1))).is_some()
}
