//! Changes to a job after its submit. Any node may write one, and the last writer on each topic wins.

use std::time::Duration;

use peerq_gossip::WallTime;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::{ALL_TASKS, Dependency, JobKey, Request, Terms, Unmet};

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
    Name(String),
    Comment(Option<String>),
    /// An array's `%N`.
    MaxRunning(Option<u32>),
    Dependencies(Box<Dependencies>),
    Begin(Option<WallTime>),
    /// For the tasks whose indices lie between these two. Where ranges overlap, the later write wins.
    OfTasks((u32, u32), TaskChange),
    /// It is void once a task has started.
    Paths(Box<Paths>),
    /// Apart from the owner's `Suspend`, so that no write of the owner's can replace it, however late it arrives.
    AdminSuspend(bool),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum TaskChange {
    Hold(Option<Held>),
    Priority {
        priority: i16,
        is_raised: bool,
    },
    TimeLimit(Option<Duration>),
    /// Tasks that run keep what they have. It leaves their priority as it is, since another update may have changed that.
    Terms {
        terms: Box<Terms>,
        /// The same for their time limit, in each partition and QOS that they stay in.
        keeps_time_limit: bool,
    },
    /// These two are for one task, and stand in for its array's.
    Name(String),
    Comment(Option<String>),
    /// No `Priority` changes it afterwards. Zero gives the choice back to the owner.
    AdminPriority(i16),
    /// An owner's time limit, which was checked against this version of the job. An attempt that was granted after that
    /// may have been backfilled for its shorter limit, and so keeps it.
    CheckedTimeLimit {
        limit: Option<Duration>,
        version: u64,
    },
}

/// These fields of a [`Request`], which change together.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Paths {
    pub workdir: ByteBuf,
    pub submit_dir: Option<ByteBuf>,
    pub input: Option<ByteBuf>,
    pub output: Option<ByteBuf>,
    pub error: Option<ByteBuf>,
}

/// These fields of a [`Request`], which change together.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Dependencies {
    pub after: Vec<Dependency>,
    pub needs_one_dependency: bool,
    pub singleton: bool,
    pub unmet: Option<Unmet>,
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
    /// The preemptor's [`crate::Summary::declines`] at the time.
    pub declines: u32,
}

impl Eviction {
    pub fn requeue(task: Option<u32>, attempt: u32) -> Self {
        Self { task, attempt, preemptor: None, suspends: false, declines: 0 }
    }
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
    Name,
    Comment,
    MaxRunning,
    Dependencies,
    Begin,
    Paths,
    AdminSuspend,
    OfTasks(TaskTopic, (u32, u32)),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum TaskTopic {
    Hold,
    Priority,
    AdminPriority,
    TimeLimit,
    Terms,
    Name,
    Comment,
}

impl Request {
    pub fn paths(&self) -> Paths {
        let Self { workdir, submit_dir, input, output, error, .. } = self.clone();
        Paths { workdir, submit_dir, input, output, error }
    }

    pub fn set_paths(&mut self, paths: Paths) {
        Paths {
            workdir: self.workdir,
            submit_dir: self.submit_dir,
            input: self.input,
            output: self.output,
            error: self.error,
        } = paths;
    }
}

impl Amendment {
    pub fn topic(&self) -> Topic {
        match *self {
            Self::Hold(_) => Topic::Hold,
            Self::Priority { .. } => Topic::Priority,
            Self::TimeLimit(_) | Self::OfTasks(ALL_TASKS, TaskChange::CheckedTimeLimit { .. }) => Topic::TimeLimit,
            Self::Suspend(_) => Topic::Suspend,
            Self::AdminSuspend(_) => Topic::AdminSuspend,
            Self::CancelTasks(first, last) => Topic::CancelTasks(first, last),
            Self::Evict(eviction) => Topic::Evict(eviction.task),
            Self::Retry(_) => Topic::Retry,
            Self::CancelledBy(Canceller { tasks, .. }) => Topic::CancelledBy(tasks),
            Self::Name(_) => Topic::Name,
            Self::Comment(_) => Topic::Comment,
            Self::MaxRunning(_) => Topic::MaxRunning,
            Self::Dependencies(_) => Topic::Dependencies,
            Self::Begin(_) => Topic::Begin,
            Self::OfTasks(tasks, TaskChange::Hold(_)) => Topic::OfTasks(TaskTopic::Hold, tasks),
            Self::OfTasks(tasks, TaskChange::Priority { .. }) => Topic::OfTasks(TaskTopic::Priority, tasks),
            Self::OfTasks(tasks, TaskChange::AdminPriority(_)) => Topic::OfTasks(TaskTopic::AdminPriority, tasks),
            Self::OfTasks(tasks, TaskChange::TimeLimit(_) | TaskChange::CheckedTimeLimit { .. }) => {
                Topic::OfTasks(TaskTopic::TimeLimit, tasks)
            }
            Self::OfTasks(tasks, TaskChange::Terms { .. }) => Topic::OfTasks(TaskTopic::Terms, tasks),
            Self::OfTasks(tasks, TaskChange::Name(_)) => Topic::OfTasks(TaskTopic::Name, tasks),
            Self::OfTasks(tasks, TaskChange::Comment(_)) => Topic::OfTasks(TaskTopic::Comment, tasks),
            Self::Paths(_) => Topic::Paths,
        }
    }

    /// The change to these tasks, or to the whole job.
    pub fn of_tasks(tasks: Option<(u32, u32)>, change: TaskChange) -> Self {
        match (tasks, change) {
            (None, TaskChange::Hold(held)) => Self::Hold(held),
            (None, TaskChange::Priority { priority, is_raised }) => Self::Priority { priority, is_raised },
            (None, TaskChange::TimeLimit(limit)) => Self::TimeLimit(limit),
            (tasks, change) => Self::OfTasks(tasks.unwrap_or(ALL_TASKS), change),
        }
    }

    /// The reverse of [`Self::of_tasks`].
    pub fn task_change(&self) -> Option<((u32, u32), TaskChange)> {
        Some(match *self {
            Self::Hold(held) => (ALL_TASKS, TaskChange::Hold(held)),
            Self::Priority { priority, is_raised } => (ALL_TASKS, TaskChange::Priority { priority, is_raised }),
            Self::TimeLimit(limit) => (ALL_TASKS, TaskChange::TimeLimit(limit)),
            Self::OfTasks(tasks, ref change) => (tasks, change.clone()),
            _ => return None,
        })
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
    pub const FIRST_OF_TASKS: Self = Self::OfTasks(TaskTopic::Hold, (0, 0));
    pub const LAST: Self = Self::OfTasks(TaskTopic::Comment, (u32::MAX, u32::MAX));
}
