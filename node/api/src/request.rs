//! Every request, and what answers it.

use std::{fmt, net::IpAddr, path::PathBuf, sync::Arc, time::Duration};

use peerq_gossip::{Removal, WallTime};
use peerq_model::{
    Array, AuditRecord, Bundle, ClaimId, Dialect, Error, Inherited, JobInfo, JobNumber, JobState, Reach,
    Request as JobRequest, Rule, RuleKind, Setting, Submission, Submitted, Token,
};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::{
    details::{CommandView, JobDetails, RunningView},
    history::{Cursor, Filter, HistoryPage, Page, ReportData, UsageTotals},
    mail::Mail,
    protocol::{HandsOver, requests},
    rules,
    views::{Check, GpuView, JobView, NodeView, SettingsView, ShareView, StatusView, TasksView, TurnView, WhyView},
};

// A new request goes last, so that the others keep their numbers. A `String` item or reply is a remark for the user.
requests! {
    GetStatus => StatusView;
    ListNodes => Vec<NodeView>;
    ListGpus => Vec<GpuView>;
    ListShares => Vec<ShareView>;
    GetSettings => SettingsView;
    Doctor => Vec<Check>;

    /// In the order of their submits. An empty page only shows that the node is still working.
    ListJobs {
        filter: Filter,
        ended: EndedJobs,
        /// Of the jobs that have ended, only so many of those that were submitted last.
        latest: Option<usize>,
        /// Leaves out each job's reason, paths, origin and `on_lost`, which take much of a long list's time.
        is_brief: bool,
    } streams Vec<JobView> => Listed;
    Show { job: JobNumber, task: Option<u32> } => JobView;
    /// As [`Show`], with what costs more to find.
    ShowDetails { job: JobNumber, task: Option<u32>, with_command: bool, with_attempts: bool } => JobDetails;
    /// For the job's owner and admins.
    GetScript { job: JobNumber } => ByteBuf;
    /// Answered when the job or task has ended.
    Wait {
        job: JobNumber,
        task: Option<u32>,
        /// Cancels the job if the client goes first, unless it has started and was run with `--keep`. Not for a task.
        cancels_on_disconnect: bool,
    } => JobView;
    Why { job: JobNumber, task: Option<u32> } => WhyView;
    ListTasks { job: JobNumber } => Vec<TasksView>;

    /// Once an attached job is accepted, the connection goes on as a [`Wait`] that cancels on disconnect.
    Submit { submission: Box<Submission>, mail: Mail } streams String => Submitted;
    /// The options that a rerun has, unless the client changes them.
    GetRerun { job: JobNumber, tasks: RerunTasks } => Box<JobRequest>;
    /// Makes a new job of this one's command. Only its owner may change what it runs, or where it reads and writes.
    Rerun {
        job: JobNumber,
        token: Token,
        request: Box<JobRequest>,
        /// The client's own. It is used only for the job's owner, and only once the job's has been erased.
        inherited: PresentEnvironment,
        /// Files to take the place of those that were sent with the job.
        bundle: Option<Bundle>,
        mail: Mail,
    } streams String => Submitted;
    /// Each change gets one result, in order. An empty page only shows that the node is still working.
    ChangeJobs { changes: Vec<(JobNumber, JobChange)> } streams Vec<JobResult> => ();
    /// Each target gets one result, in order. Without a task, every running task of an array is signalled.
    SignalJobs { targets: Vec<(JobNumber, Option<u32>)>, signal: i32, reach: Reach } streams Vec<JobResult> => ();

    Logs {
        job: JobNumber,
        task: Option<u32>,
        follow: bool,
        stderr: bool,
        /// An attempt, and a byte offset in its output. With `follow`, earlier attempts are not read.
        resume: (u32, u64),
    } => JobOutput;
    /// Answered once the job has started, or has ended without starting.
    Attach { job: JobNumber, client: u64 } => JobOutput;
    /// The stream brings a tar from the job's folder on that node.
    Fetch { job: JobNumber, node: String, target: FetchTarget } => StreamSource;

    /// An item says that the job's node is slow to answer.
    GetStepContext {
        attempt: AttemptRef,
        /// Whose variables to give. The default is the job's own dialect.
        dialect: Option<Dialect>,
    } streams String => StepContext;
    /// The stream brings [`SlotReply`] frames.
    TakeSlots { attempt: AttemptRef, slots: SlotRequest } => StreamSource;
    /// Answered with the address of the step's first node. The step ends when the client goes.
    OpenStep {
        attempt: AttemptRef,
        id: u64,
        /// Indexes into the attempt's nodes.
        nodes: Vec<u32>,
    } => IpAddr;
    /// The stream leads to the step runner on one of the attempt's nodes.
    ConnectStep { attempt: AttemptRef, id: u64, node: u32, is_new: bool } => StreamSource;
    /// The stream leads to a TCP port on one of the attempt's nodes.
    Forward { attempt: AttemptRef, node: u32, port: u16 } => StreamSource;

    GetReport { job: JobNumber, task: Option<u32> } => ReportData;
    /// The latest `count` entries before a cursor.
    GetHistory { filter: Filter, before: Option<Cursor>, count: usize } => HistoryPage;
    GetUsage { filter: Filter } => UsageTotals;
    /// Only an admin gets more than what they did, and what was done to their jobs.
    GetAudit { filter: Filter, before: Option<Cursor>, count: usize } => Page<AuditRecord>;

    Invite {
        lifetime: Duration,
        /// For a guest, which acts as this user only.
        user: Option<String>,
    } => Invitation;
    /// The connection closes when the daemon has exited.
    Down { cancel_jobs: bool } => String;
    Leave streams String => String;
    /// Removing the last node that has every record is refused unless it is confirmed.
    RemoveNode { node: String, removal: Removal, is_confirmed: bool } => String;
    /// If any node is unknown, none is changed.
    Drain { target: DrainTarget, change: DrainChange } => Vec<String>;
    /// A setting that would delete records is refused unless it is confirmed.
    Set { setting: Setting, is_confirmed: bool } => Vec<String>;
    /// Changes rules and, as [`Set`] does, other settings: all of them or none. A dry run only checks them.
    EditRules { edits: Vec<RuleEdit>, settings: Vec<Setting>, is_confirmed: bool, is_dry_run: bool } => Vec<String>;
    /// Answered with the devices that this user's login may not open, or `None` for an admin.
    CheckLogin { user: String } => Option<Vec<PathBuf>>;
    /// The stream takes the files of `--send`, as [`crate::upload`] describes.
    Upload => ();
    /// The stream brings the backup's file.
    Backup => ();
    /// What each job, or these tasks of it, ask for now, for the client to change.
    GetUpdates { jobs: Vec<(JobNumber, Option<(u32, u32)>)> } streams Result<Vec<TaskRequest>, Error> => ();
    /// The node works out what differs, and refuses what cannot change. A job changes only if all of its update may.
    UpdateJobs { jobs: Vec<(JobNumber, Vec<TaskRequest>)> } => Vec<JobResult>;
    /// Checks a job as a submit would, and queues nothing.
    TestJob { request: Box<JobRequest> } => Forecast;
    /// Leaves out the jobs whose commands the user may not see. The reply says why others may be missing.
    ListCommands { jobs: Vec<JobNumber> } streams CommandView => Option<Error>;
    /// The running attempts of these jobs, with their steps. The reply names the nodes that did not answer.
    ListRunning { jobs: Vec<JobNumber> } streams Vec<RunningView> => Vec<String>;
    /// The jobs that wait only for their turn or for resources, in the order of their turns.
    ListTurns { with_starts: bool } => Vec<TurnView>;
    /// Answered once these drained nodes, or that GPU of each, have no job left.
    AwaitDrained { target: DrainTarget } streams String => ();
}

impl HandsOver for Logs {}
impl HandsOver for Attach {}
impl HandsOver for Fetch {}
impl HandsOver for TakeSlots {}
impl HandsOver for ConnectStep {}
impl HandsOver for Forward {}
impl HandsOver for Upload {}
impl HandsOver for Backup {}

/// Which of the jobs that have ended a list takes in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum EndedJobs {
    None,
    /// Those that the queue still has, which needs no other node.
    Recent,
    /// Those of the whole retention.
    All,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Listed {
    /// More jobs match than the latest that were asked for.
    pub has_earlier: bool,
    /// Why jobs that match may be left out.
    pub incomplete: Option<Error>,
}

/// It may hold secrets, so it is never printed.
#[derive(Serialize, Deserialize)]
pub struct PresentEnvironment(pub Inherited);

impl From<Inherited> for PresentEnvironment {
    fn from(inherited: Inherited) -> Self {
        Self(inherited)
    }
}

impl fmt::Debug for PresentEnvironment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("(private)")
    }
}

/// The request of some ranges of an array's tasks or, with `None`, of a whole job. Of two, the later overrides.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TaskRequest {
    pub tasks: Option<Vec<(u32, u32)>>,
    /// One of them, if they have other terms than their array.
    pub of_task: Option<u32>,
    pub request: JobRequest,
}

/// How a job would start, if every job ahead of it took its whole time limit.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Forecast {
    pub partition: Option<String>,
    /// The time and the nodes, unless a job that is in its way has no limit.
    pub start: Option<(WallTime, Vec<String>)>,
    /// On all its nodes.
    pub cpus: u32,
}

/// Which tasks of an array run again.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum RerunTasks {
    /// Those that failed. If none did and the array has ended, those that were cancelled, or else all.
    Failed,
    All,
    Some(Array),
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum JobChange {
    Hold,
    Release,
    /// Puts it ahead of its owner's other jobs.
    Top,
    Suspend,
    Resume,
    CancelTasks(u32, u32),
    Requeue(Option<u32>),
    /// It then waits to be released.
    RequeueHeld(Option<u32>),
    Cancel,
    /// Holds what waits, and suspends what runs.
    Pause,
    /// Releases and resumes.
    Unpause,
    HoldTasks(u32, u32),
    ReleaseTasks(u32, u32),
    /// A hold on the job or on these tasks that the owner may release, whoever asks for it.
    HoldForOwner(Option<(u32, u32)>),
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
    /// The file cannot be read, so these are the last lines that the job's record has. The remark says so, and why.
    Tail { lines: ByteBuf, remark: String },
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

/// An empty list of names means the node that is asked.
#[derive(Debug, Serialize, Deserialize)]
pub enum DrainTarget {
    All,
    Named { nodes: Vec<String>, gpu: Option<String> },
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

impl RuleEdit {
    /// Replaces or removes the whole rule.
    pub fn whole(kind: RuleKind, name: &str, rule: Option<&Rule>) -> Self {
        let pairs = rule.map(|rule| rules::fields(rule).into_iter().collect());
        Self { kind, name: name.into(), pairs, keeps_rest: false }
    }
}

/// Names the running attempt that a step belongs to.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum AttemptRef {
    /// An attempt on this node.
    Claim(ClaimId),
    /// An attempt on any node. One that runs here is found without asking another.
    Job(JobNumber, Option<u32>),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct StepContext {
    pub info: Arc<JobInfo>,
    pub task: Option<u32>,
    pub nodes: Vec<String>,
    /// On each node.
    pub cpus: u32,
    /// In the order of `nodes`.
    pub gpus: Vec<u32>,
    /// The dialect's variables that are the same on every node. One without a value is not to be inherited.
    pub variables: Vec<(String, Option<ByteBuf>)>,
}

impl StepContext {
    pub fn gpus_on(&self, node: u32) -> u32 {
        self.gpus.get(node as usize).copied().unwrap_or(0)
    }
}

/// A step's share of one of its job's nodes. Nodes and GPUs are named by their indexes in the job.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StepSlot {
    pub node: u32,
    pub cpus: u32,
    pub gpus: Vec<u32>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum SlotRequest {
    New {
        among: Vec<u32>,
        /// Cores and GPUs, for each node that it wants.
        needs: Vec<(u32, u32)>,
        /// It neither waits for other steps nor makes them wait.
        overlaps: bool,
    },
    /// Tells a daemon that has restarted what the step holds.
    Again(Vec<StepSlot>),
}

/// The step slots are held until the connection closes.
#[derive(Debug, Serialize, Deserialize)]
pub enum SlotReply {
    Waiting,
    Granted { step: u32, slots: Vec<StepSlot> },
    Refused(Error),
}
