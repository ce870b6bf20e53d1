//! The frames on a node's Unix socket. A connection carries one [`Request`], and then its replies.

use std::{net::IpAddr, path::PathBuf, time::Duration};

use peerq_gossip::{Removal, WallTime};
use peerq_placement::{
    Setting, Submission, Submitted,
    model::{Dialect, JobNumber, JobState, Reach, RuleKind, Token, limits},
};
use serde::{Deserialize, Serialize};

use crate::{
    Check, GpuView, JobView, NodeView, SettingsView, ShareView, SlotRequest, StatusView, StepContext, TasksView,
    WhyView, Within,
    history::{Filter, HistoryPage, Mark, ReportData, UsageTotals},
};

/// The largest script, arguments, environment and bundle, with room for the rest of a request.
pub const MAX_REQUEST_BYTES: usize = limits::SCRIPT_BYTES + limits::ARGUMENT_BYTES + limits::BUNDLE_BYTES + (256 << 10);

#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    Status,
    Nodes,
    Gpus,
    /// Answered by any number of `Jobs`, and then `Done`.
    Jobs {
        all: bool,
    },
    Show(JobNumber),
    /// For an attached job the connection then goes on as a `Tether`.
    Submit(Box<Submission>, crate::Mail),
    /// Answered when the job is final.
    Wait(JobNumber),
    /// As `Wait`, but the job is cancelled if the client goes first, unless it has started and is to be kept.
    Tether(JobNumber),
    /// As a `Change` that cancels one job.
    Cancel(JobNumber),
    /// Answered by `Stream`, or by `Job` if the task has not run. `resume` is an attempt and a byte offset in its
    /// output; with `follow`, an earlier attempt than that is not read.
    Logs {
        job: JobNumber,
        task: Option<u32>,
        follow: bool,
        /// Reads the file of stderr.
        of_errors: bool,
        resume: (u32, u64),
    },
    /// Answered by `Stream` once the job has started, or by `Job` if it ended without.
    Attach {
        job: JobNumber,
        client: u64,
    },
    /// Answered by `Step`. The step `id`, on the nodes in these places of the attempt, ends when the client goes.
    Step {
        within: Within,
        id: u64,
        places: Vec<u32>,
    },
    /// Answered by `Stream`, which leads to the step's step runner on one of the attempt's nodes.
    Ranks {
        within: Within,
        id: u64,
        place: u32,
        is_new: bool,
    },
    /// Answered by `Stream`, which brings a tar from the job's folder on that node.
    Fetch {
        job: JobNumber,
        node: String,
        wanted: Fetching,
    },
    /// With the variables of that dialect, or else of the job's own.
    StepContext(Within, Option<Dialect>),
    /// Answered by `Stream`, on which [`crate::SlotReply`] follows.
    StepSlots(Within, SlotRequest),
    /// Answered by `Stream`, which leads to that TCP port on the node in that place.
    Forward {
        within: Within,
        place: u32,
        port: u16,
    },
    Invite {
        lifetime: Duration,
        /// For a guest, which acts as this user only.
        user: Option<String>,
    },
    /// Answered at once; the connection closes when the daemon has gone.
    Down {
        cancel_jobs: bool,
    },
    /// Answered by `Lines`. If any node is unknown, none is changed.
    Drain(DrainTarget, DrainChange),
    /// Answered by any number of `Progress`, and then `Done`.
    Leave,
    Remove {
        node: String,
        removal: Removal,
    },
    /// Answered by `Lines`. One that would delete records is refused unless it is confirmed.
    Set {
        setting: Setting,
        is_confirmed: bool,
    },
    Settings,
    Doctor,
    /// Answered by any number of `Results`, which have one for each change, and then `Done`.
    Change(Vec<(JobNumber, JobChange)>),
    /// With `waits`, answered when the task is final.
    Task {
        job: JobNumber,
        task: u32,
        waits: bool,
    },
    /// Submits an array's failed tasks as a new job.
    Rerun {
        job: JobNumber,
        token: Token,
        time_limit: Option<Duration>,
        mem_mib: Option<u64>,
    },
    Why(JobNumber),
    Shares,
    Rules(Vec<RuleEdit>),
    /// Answered as `Change` is. Without a task, every running task of an array gets it.
    Signal {
        targets: Vec<(JobNumber, Option<u32>)>,
        signal: i32,
        reach: Reach,
    },
    /// How the tasks of an array stand.
    Tasks(JobNumber),
    /// Answered by `ReportData`.
    Report {
        job: JobNumber,
        task: Option<u32>,
    },
    /// The latest `count` entries before a mark.
    History {
        filter: Filter,
        before: Option<Mark>,
        count: usize,
    },
    Usage(Filter),
    /// Answered by `Login`.
    Login {
        user: String,
    },
    /// The latest ending among the jobs that the queue has dropped.
    Pruned,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Fetching {
    /// What a job that brought its files has made or changed.
    Results,
    Paths(Vec<serde_bytes::ByteBuf>),
    /// Brings nothing, and removes the folder of such a job.
    Removal,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum JobChange {
    Hold,
    Release,
    Priority(i16),
    TimeLimit(Option<Duration>),
    Suspend,
    Resume,
    CancelTasks(u32, u32),
    Requeue(Option<u32>),
    Cancel,
    /// Holds what waits, and suspends what runs.
    Pause,
    /// Releases and resumes.
    Unpause,
}

/// What came of one change or signal.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum JobResult {
    Done,
    /// It is on disk, and has yet to take effect.
    Recorded,
    /// It is done, and the job is suspended for this reason.
    Suspended(String),
    /// The job had ended before.
    Ended(JobState),
    /// Why there is no such job.
    Unknown(String),
    Refused(String),
}

#[derive(Debug, Serialize, Deserialize)]
pub enum DrainTarget {
    All,
    /// No name stands for the node that is asked.
    Named {
        nodes: Vec<String>,
        gpu: Option<String>,
    },
}

#[derive(Debug, Serialize, Deserialize)]
pub enum DrainChange {
    /// A default reason does not replace an earlier one.
    Drain {
        reason: String,
        is_default: bool,
    },
    /// The node starts only jobs that end before then.
    Window(WallTime),
    Undrain,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RuleEdit {
    pub kind: RuleKind,
    pub name: String,
    /// Keys and values. `None` removes the rule.
    pub pairs: Option<Vec<(String, String)>>,
    /// Whether the keys that are left out stay as they are.
    pub keeps_rest: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Reply {
    /// The cause, and usually a remedy. It stays first, so that any release can read it.
    Refused(String),
    /// A node that was needed did not answer. The same request may succeed later.
    Unavailable(String),
    Done(String),
    Progress(String),
    Status(Box<StatusView>),
    Nodes(Vec<NodeView>),
    Gpus(Vec<GpuView>),
    Jobs(Vec<JobView>),
    Job(Box<JobView>),
    Submitted(Submitted),
    /// The supervisor's own frames follow.
    Stream(Place),
    /// The address of the step's first node.
    Step(IpAddr),
    StepContext(Box<StepContext>),
    Ticket {
        ticket: String,
        remark: Option<String>,
    },
    Settings(SettingsView),
    Checks(Vec<Check>),
    Results(Vec<JobResult>),
    Why(Box<WhyView>),
    Shares(Vec<ShareView>),
    Tasks(Vec<TasksView>),
    ReportData(Box<ReportData>),
    History(HistoryPage),
    Usage(UsageTotals),
    /// The devices that a login may not open, or `None` for an admin's.
    Login(Option<Vec<PathBuf>>),
    Pruned(Option<WallTime>),
    /// What was done, as remarks for the user.
    Lines(Vec<String>),
}

/// Where a stream comes from.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Place {
    pub node: String,
    pub attempt: u32,
    pub path: Option<String>,
    pub remark: Option<String>,
}
