//! Every request, and what answers it.

use std::{net::IpAddr, path::PathBuf, time::Duration};

use peerq_gossip::{Removal, WallTime};
use peerq_model::{Dialect, Error, JobNumber, JobState, Reach, RuleKind, Setting, Submission, Submitted, Token};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::{
    history::{Cursor, Filter, HistoryPage, ReportData, UsageTotals},
    mail::Mail,
    protocol::{HandsOver, requests},
    steps::{AttemptRef, SlotRequest, StepContext},
    views::{Check, GpuView, JobView, NodeView, SettingsView, ShareView, StatusView, TasksView, WhyView},
};

// A new request goes last, so that the others keep their numbers. Each `String` is a remark for the user.
requests! {
    GetStatus => StatusView;
    ListNodes => Vec<NodeView>;
    ListGpus => Vec<GpuView>;
    ListShares => Vec<ShareView>;
    GetSettings => SettingsView;
    Doctor => Vec<Check>;
    ListJobs streams Vec<JobView> => ();
    GetPruned => Option<WallTime>;
    Show => JobView;
    Wait => JobView;
    Why => WhyView;
    ListTasks => Vec<TasksView>;
    Submit streams String => Submitted;
    Rerun streams String => Submitted;
    ChangeJobs streams Vec<JobResult> => ();
    SignalJobs streams Vec<JobResult> => ();
    Logs => JobOutput;
    Attach => JobOutput;
    Fetch => StreamSource;
    GetStepContext streams String => StepContext;
    TakeSlots => StreamSource;
    OpenStep => IpAddr;
    ConnectStep => StreamSource;
    Forward => StreamSource;
    GetReport => ReportData;
    GetHistory => HistoryPage;
    GetUsage => UsageTotals;
    Invite => Invitation;
    Down => String;
    Leave streams String => String;
    RemoveNode => String;
    Drain => Vec<String>;
    Set => Vec<String>;
    EditRules => ();
    CheckLogin => Option<Vec<PathBuf>>;
}

impl HandsOver for Logs {}
impl HandsOver for Attach {}
impl HandsOver for Fetch {}
impl HandsOver for TakeSlots {}
impl HandsOver for ConnectStep {}
impl HandsOver for Forward {}

#[derive(Debug, Serialize, Deserialize)]
pub struct GetStatus;

#[derive(Debug, Serialize, Deserialize)]
pub struct ListNodes;

#[derive(Debug, Serialize, Deserialize)]
pub struct ListGpus;

#[derive(Debug, Serialize, Deserialize)]
pub struct ListShares;

#[derive(Debug, Serialize, Deserialize)]
pub struct GetSettings;

#[derive(Debug, Serialize, Deserialize)]
pub struct Doctor;

#[derive(Debug, Serialize, Deserialize)]
pub struct ListJobs {
    /// Includes the jobs that have ended.
    pub all: bool,
}

/// The latest end time among the jobs that the queue has dropped.
#[derive(Debug, Serialize, Deserialize)]
pub struct GetPruned;

#[derive(Debug, Serialize, Deserialize)]
pub struct Show {
    pub job: JobNumber,
    pub task: Option<u32>,
}

/// Answered when the job or task has ended.
#[derive(Debug, Serialize, Deserialize)]
pub struct Wait {
    pub job: JobNumber,
    pub task: Option<u32>,
    /// Cancels the job if the client goes first, unless it has started and was run with `--keep`. Not for a task.
    pub cancels_on_disconnect: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Why {
    pub job: JobNumber,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct ListTasks {
    pub job: JobNumber,
}

/// Once an attached job is accepted, the connection goes on as a [`Wait`] that cancels on disconnect.
#[derive(Debug, Serialize, Deserialize)]
pub struct Submit {
    pub submission: Box<Submission>,
    pub mail: Mail,
}

/// Submits an array's failed tasks as a new job.
#[derive(Debug, Serialize, Deserialize)]
pub struct Rerun {
    pub job: JobNumber,
    pub token: Token,
    pub time_limit: Option<Duration>,
    pub mem_mib: Option<u64>,
}

/// Each change gets one result, in order. An empty page only shows that the node is still working.
#[derive(Debug, Serialize, Deserialize)]
pub struct ChangeJobs {
    pub changes: Vec<(JobNumber, JobChange)>,
}

/// Each target gets one result, in order. Without a task, every running task of an array is signalled.
#[derive(Debug, Serialize, Deserialize)]
pub struct SignalJobs {
    pub targets: Vec<(JobNumber, Option<u32>)>,
    pub signal: i32,
    pub reach: Reach,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Logs {
    pub job: JobNumber,
    pub task: Option<u32>,
    pub follow: bool,
    pub stderr: bool,
    /// An attempt, and a byte offset in its output. With `follow`, earlier attempts are not read.
    pub resume: (u32, u64),
}

/// Answered once the job has started, or has ended without starting.
#[derive(Debug, Serialize, Deserialize)]
pub struct Attach {
    pub job: JobNumber,
    pub client: u64,
}

/// The stream brings a tar from the job's folder on that node.
#[derive(Debug, Serialize, Deserialize)]
pub struct Fetch {
    pub job: JobNumber,
    pub node: String,
    pub target: FetchTarget,
}

/// An item says that the job's node is slow to answer.
#[derive(Debug, Serialize, Deserialize)]
pub struct GetStepContext {
    pub attempt: AttemptRef,
    /// Whose variables to give. The default is the job's own dialect.
    pub dialect: Option<Dialect>,
}

/// The stream brings [`SlotReply`](crate::SlotReply) frames.
#[derive(Debug, Serialize, Deserialize)]
pub struct TakeSlots {
    pub attempt: AttemptRef,
    pub slots: SlotRequest,
}

/// Answered with the address of the step's first node. The step ends when the client goes.
#[derive(Debug, Serialize, Deserialize)]
pub struct OpenStep {
    pub attempt: AttemptRef,
    pub id: u64,
    /// Indexes into the attempt's nodes.
    pub nodes: Vec<u32>,
}

/// The stream leads to the step runner on one of the attempt's nodes.
#[derive(Debug, Serialize, Deserialize)]
pub struct ConnectStep {
    pub attempt: AttemptRef,
    pub id: u64,
    pub node: u32,
    pub is_new: bool,
}

/// The stream leads to a TCP port on one of the attempt's nodes.
#[derive(Debug, Serialize, Deserialize)]
pub struct Forward {
    pub attempt: AttemptRef,
    pub node: u32,
    pub port: u16,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct GetReport {
    pub job: JobNumber,
    pub task: Option<u32>,
}

/// The latest `count` entries before a cursor.
#[derive(Debug, Serialize, Deserialize)]
pub struct GetHistory {
    pub filter: Filter,
    pub before: Option<Cursor>,
    pub count: usize,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct GetUsage {
    pub filter: Filter,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Invite {
    pub lifetime: Duration,
    /// For a guest, which acts as this user only.
    pub user: Option<String>,
}

/// The connection closes when the daemon has exited.
#[derive(Debug, Serialize, Deserialize)]
pub struct Down {
    pub cancel_jobs: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Leave;

#[derive(Debug, Serialize, Deserialize)]
pub struct RemoveNode {
    pub node: String,
    pub removal: Removal,
}

/// If any node is unknown, none is changed.
#[derive(Debug, Serialize, Deserialize)]
pub struct Drain {
    pub target: DrainTarget,
    pub change: DrainChange,
}

/// A setting that would delete records is refused unless it is confirmed.
#[derive(Debug, Serialize, Deserialize)]
pub struct Set {
    pub setting: Setting,
    pub is_confirmed: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct EditRules {
    pub edits: Vec<RuleEdit>,
}

/// Answered with the devices that this user's login may not open, or `None` for an admin.
#[derive(Debug, Serialize, Deserialize)]
pub struct CheckLogin {
    pub user: String,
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
    /// The job had already ended.
    Ended(JobState),
    Refused(Error),
}

#[derive(Debug, Serialize, Deserialize)]
pub enum JobOutput {
    /// The supervisor's own frames follow.
    Stream(StreamSource),
    /// There is nothing to read: the job or task has not run, or a whole array was named.
    Absent(Box<JobView>),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct StreamSource {
    pub node: String,
    pub attempt: u32,
    pub path: Option<String>,
    pub remark: Option<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum FetchTarget {
    /// What a job that was submitted with `--send` has made or changed.
    Results,
    Paths(Vec<ByteBuf>),
    /// Brings nothing, and removes the folder of such a job.
    Removal,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Invitation {
    pub ticket: String,
    pub remark: Option<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum DrainTarget {
    All,
    /// An empty list means the node that is asked.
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
