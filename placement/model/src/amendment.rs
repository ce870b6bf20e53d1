//! Changes to a job after its submit. Any node may write one, and the last writer on each topic wins.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::JobKey;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Amendment {
    /// `None` releases the job.
    Hold(Option<Held>),
    Priority {
        priority: i16,
        is_raised: bool,
    },
    TimeLimit(Option<Duration>),
    Suspend(bool),
    /// The tasks whose indices lie between these two, both included.
    CancelTasks(u32, u32),
    Evict(Eviction),
    Retry(Retry),
    /// Goes before a cancel by anyone but the job's owner.
    CancelledBy(Canceller),
}

/// Who cancelled a whole job, or the tasks whose indices lie between these two.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Canceller {
    pub user: String,
    pub tasks: Option<(u32, u32)>,
}

/// Lets the nodes that have declined a job try it again. Only its steward writes one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Retry {
    /// For how long every node that could run the job has been declining it.
    pub declined_for: Duration,
    /// A count that rises whenever a task has run. Once it has risen, `declined_for` is of an earlier outage.
    pub progress: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Held {
    ByOwner,
    /// Only an admin releases it.
    ByAdmin,
    /// Every node that could run it has been declining it for an hour.
    Declined,
}

/// Takes one attempt off its nodes. Runners act on it by themselves, and the ledger hears only of the ending.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Eviction {
    pub task: Option<u32>,
    pub attempt: u32,
    /// The job that preempts it. `None` where its owner asked for a requeue.
    pub preemptor: Option<JobKey>,
    /// It is only suspended, for as long as the preemptor waits.
    pub suspends: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Topic {
    Hold,
    Priority,
    TimeLimit,
    Suspend,
    CancelTasks(u32, u32),
    Evict(Option<u32>),
    Retry,
    CancelledBy(Option<(u32, u32)>),
}

impl Amendment {
    pub fn topic(&self) -> Topic {
        match *self {
            Self::Hold(_) => Topic::Hold,
            Self::Priority { .. } => Topic::Priority,
            Self::TimeLimit(_) => Topic::TimeLimit,
            Self::Suspend(_) => Topic::Suspend,
            Self::CancelTasks(first, last) => Topic::CancelTasks(first, last),
            Self::Evict(eviction) => Topic::Evict(eviction.task),
            Self::Retry(_) => Topic::Retry,
            Self::CancelledBy(Canceller { tasks, .. }) => Topic::CancelledBy(tasks),
        }
    }
}

impl Canceller {
    /// In a job's list, each task is named by the cancel that reached it first, and the whole job only by its own entry.
    pub fn find(all: &[Self], task: Option<u32>) -> Option<&str> {
        let names = |it: &&Self| match (it.tasks, task) {
            (Some((first, last)), Some(task)) => (first..=last).contains(&task),
            (tasks, task) => tasks.is_none() && task.is_none(),
        };
        all.iter().find(names).map(|it| it.user.as_str())
    }
}

impl Topic {
    pub const FIRST: Self = Self::Hold;
    pub const LAST: Self = Self::CancelledBy(Some((u32::MAX, u32::MAX)));
}
