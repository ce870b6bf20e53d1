//! What commands show. Times are milliseconds since 1970, and a reading that is missing is `None`.

use std::{collections::BTreeMap, fmt};

use peerq_model::{After, Array, Dialect, GpuUsage, JobState, Layout, MemRate, Rule, RuleKind, group_name};
use serde::{Deserialize, Serialize, Serializer};

use crate::rules;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct JobView {
    pub id: u64,
    /// In the view of one task of an array.
    pub task: Option<u32>,
    pub name: String,
    pub user: String,
    pub state: JobState,
    pub exit_code: Option<i32>,
    pub nodes: Vec<String>,
    /// Why it waits, why it did not complete, or what is wrong while it runs.
    pub reason: Option<String>,
    pub attempt: u32,
    pub priority: i16,
    pub node_count: u32,
    pub partition: Option<String>,
    pub qos: Option<String>,
    pub account: Option<String>,
    pub preemptible: bool,
    pub held: bool,
    pub cpus: Option<u32>,
    pub mem_mib: Option<u64>,
    pub mem_rate: Option<MemRate>,
    pub layout: Layout,
    pub exclusive: bool,
    /// The nodes that it asked for, and those that it excluded.
    pub on: Vec<String>,
    pub not_on: Vec<String>,
    pub gpus: u32,
    pub gpu_type: Option<String>,
    pub gpu_mem_mib: Option<u64>,
    pub gpu_share_mib: Option<u64>,
    pub tmp_mib: Option<u64>,
    pub time_limit_s: Option<u64>,
    pub submitted_ms: u64,
    pub started_ms: Option<u64>,
    pub ended_ms: Option<u64>,
    pub origin: String,
    pub workdir: String,
    pub submit_dir: String,
    pub output: Option<String>,
    /// `None` where stderr goes with the output.
    pub error: Option<String>,
    pub input: Option<String>,
    pub comment: Option<String>,
    pub dialect: Dialect,
    pub on_lost: String,
    pub lease_s: u64,
    pub may_rerun: bool,
    pub has_terminal: bool,
    pub keep_s: Option<u64>,
    pub pinned: bool,
    pub cancel: Option<Cancel>,
    pub array: Option<ArrayView>,
    pub usage: Option<UsageView>,
    pub uid: u32,
    /// The signal that killed it.
    pub signal: Option<i32>,
    /// The kind of thing that keeps its next task waiting.
    pub awaits: Option<PendingReason>,
    pub begins_ms: Option<u64>,
    pub after: Vec<(After, u64)>,
    /// It was suspended by its owner or an admin, rather than preempted.
    pub is_stopped: bool,
    /// What it has on a node, or what its last attempt had.
    pub given_cpus: Option<u32>,
    pub given_mem_mib: Option<u64>,
    /// Who cancelled it, or some of its tasks, if that was not its owner.
    pub cancelled_by: Option<String>,
    pub retries: u32,
    pub rerun_of: Option<u64>,
    /// A client relays its input and output.
    pub attached: bool,
    /// Its nodes must have every feature of one of these lists.
    pub features: Vec<Vec<String>>,
    /// As `after`, with the task that each names and its delay in seconds.
    pub dependencies: Vec<DependencyView>,
    pub needs_one_dependency: bool,
    /// Those that it may start in, where there are several and it has not.
    pub partitions: Vec<String>,
    /// What `%x` stands for in its files' names, if it was renamed after it had made some.
    pub name_in_files: Option<String>,
    /// The cores, MiB and GPUs that a running job has on all its nodes, if it has several.
    pub given_in_all: Option<[u64; 3]>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct DependencyView {
    pub after: After,
    pub job: u64,
    pub task: Option<u32>,
    pub delay_s: u32,
    /// The job waits for that one because it is a singleton.
    pub is_namesake: bool,
    pub state: DependencyState,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum DependencyState {
    Awaited,
    Met,
    Failed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PendingReason {
    Owner,
    Admin,
    Time,
    Dependency,
    OwnTasks,
    Cap,
    Nodes,
    Room,
    /// The free resources are reserved for a job that is ahead of it.
    Turn,
    Nothing,
    /// A dependency that can never be met.
    FailedDependency,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Cancel {
    Requested,
    Confirmed,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ArrayView {
    pub indices: Array,
    pub count: u32,
    pub states: BTreeMap<JobState, u32>,
    /// The first few ranges of indices that ended without completing.
    pub unsuccessful: Vec<(u32, u32)>,
    /// Who cancelled which tasks, where that was not the owner.
    pub cancellers: Vec<peerq_model::Canceller>,
}

/// Consecutive tasks of an array that are in the same state.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TasksView {
    pub indices: Array,
    pub state: JobState,
    /// These are known only of a task that runs, which has a view of its own.
    pub nodes: Vec<String>,
    pub started_ms: Option<u64>,
    pub attempt: Option<u32>,
    /// Its cores and MiB on a node.
    pub given: Option<(u32, u64)>,
    /// These tasks were held or updated apart from the others, so the view of one of them differs from the array's.
    pub differs: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct UsageView {
    pub cpu_time_ms: Option<u64>,
    pub peak_mem_mib: Option<u64>,
    pub read_bytes: Option<u64>,
    pub written_bytes: Option<u64>,
    pub gpus: Vec<GpuUsage>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum NodeState {
    Up,
    Starting,
    /// It takes no new job, and may still run some.
    Draining,
    Stopping,
    SetAside,
    DiskFailing,
    Down,
    /// Its supervisor does not answer.
    Stalled,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NodeView {
    pub name: String,
    pub state: NodeState,
    pub reason: Option<String>,
    pub id: String,
    pub addresses: Vec<String>,
    pub release: String,
    pub zone: Option<String>,
    pub part_time: bool,
    pub partitions: Vec<String>,
    pub features: Vec<String>,
    /// When its maintenance begins.
    pub window_ms: Option<u64>,
    pub cpus: u32,
    pub free_cpus: u32,
    pub mem_mib: u64,
    pub free_mem_mib: u64,
    pub gpus: u32,
    pub free_gpus: u32,
    pub jobs: u32,
    pub not_enforced: Vec<String>,
    /// What jobs hold. On a node that takes no jobs, the rest is not free either.
    pub used_cpus: u32,
    pub used_mem_mib: u64,
    /// The scratch space that it offers.
    pub tmp_mib: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum GpuState {
    /// A job could have it now.
    Free,
    Busy,
    /// Held by jobs that share it.
    Shared,
    /// Idle, but its node has no core or memory to spare, or takes no jobs.
    Blocked,
    Foreign,
    Quarantined,
    Faulty,
    Missing,
    Drained,
    Kept,
    Down,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GpuView {
    pub node: String,
    #[serde(rename = "type")]
    pub kind: String,
    pub state: GpuState,
    pub reason: Option<String>,
    pub index: usize,
    pub uuid: String,
    pub model: String,
    pub mig: bool,
    pub mem_mib: u64,
    pub numa_node: Option<u32>,
    /// The indices of its NVLink peers.
    pub nvlink: Vec<u16>,
    pub use_percent: Option<u8>,
    pub used_mem_mib: Option<u64>,
    pub holders: Vec<HolderView>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct HolderView {
    pub job: u64,
    pub task: Option<u32>,
    pub user: String,
    pub share_mib: Option<u64>,
    pub time_left_s: Option<u64>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct StatusView {
    pub node: String,
    pub release: String,
    pub dir: String,
    pub private: bool,
    pub pid: u32,
    pub supervisor_pid: Option<u32>,
    pub nodes: Vec<NodeView>,
    pub running_tasks: u64,
    pub pending_tasks: u64,
    pub ledgers: Vec<LedgerView>,
    pub problems: Vec<Problem>,
    /// What the cluster cannot do with the members that it has. Nothing is degraded by these.
    pub notes: Vec<Problem>,
    /// The limits that this node cannot enforce.
    pub not_enforced: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LedgerView {
    pub id: String,
    pub origin: String,
    pub steward: String,
    pub voters: Vec<String>,
    pub learners: Vec<String>,
    pub has_quorum: bool,
    pub unfinished_jobs: usize,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Problem {
    pub what: String,
    pub risk: String,
    pub remedy: String,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct SettingsView {
    pub lease_s: Option<u64>,
    pub on_lost: String,
    pub admins: Vec<String>,
    #[serde(serialize_with = "serialize_rules")]
    pub rules: BTreeMap<RuleKind, NamedRules>,
    pub retention_s: u64,
    pub idle_gpus_warn_s: Option<u64>,
    pub idle_gpus_end_s: Option<u64>,
    pub root_jobs: bool,
    /// Each guest's name, and its user's.
    pub guests: BTreeMap<String, String>,
    pub grace_s: u64,
    /// The groups that rules and admins name, without their `@`.
    pub groups: BTreeMap<String, GroupView>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct GroupView {
    pub members: Vec<String>,
    /// The node that looks it up. `None` if no node has found it.
    pub source: Option<String>,
    /// The members are those of an earlier lookup, since the last one failed.
    pub stale: bool,
}

impl SettingsView {
    /// Replaces groups by their members, among admins and in lists of users. A group without any stays, so that its
    /// list does not become an empty one, which admits everyone.
    pub fn with_members(mut self) -> Self {
        for names in self.rules.values_mut().flatten().map(|(_, rule)| &mut rule.users).chain([&mut self.admins]) {
            let members = |name: String| {
                let group =
                    group_name(&name).and_then(|group| self.groups.get(group)).filter(|it| !it.members.is_empty());
                group.map_or(vec![name], |group| group.members.clone())
            };
            *names = names.drain(..).flat_map(members).collect();
        }
        self
    }
}

pub type NamedRules = BTreeMap<String, Rule>;

/// JSON has each value as an admin would type it.
fn serialize_rules<S: Serializer>(all: &BTreeMap<RuleKind, NamedRules>, serializer: S) -> Result<S::Ok, S::Error> {
    if !serializer.is_human_readable() {
        return all.serialize(serializer);
    }
    serializer.collect_map(all.iter().map(|(kind, named)| {
        (kind, named.iter().map(|(name, rule)| (name, rules::fields(rule))).collect::<BTreeMap<_, _>>())
    }))
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct WhyView {
    pub job: JobView,
    /// What keeps its next task waiting, if it has one.
    pub obstacle: Option<String>,
    /// These two list the first few.
    pub holders: Vec<String>,
    pub ahead: Vec<String>,
    pub ahead_count: usize,
    pub start_ms: Option<u64>,
    /// The smallest change with which it would start now.
    pub remedy: Option<String>,
    /// Those that apply to a job that waits.
    pub limits: Vec<LimitView>,
}

/// A cap or a budget, and what is left of it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LimitView {
    pub kind: RuleKind,
    pub name: String,
    /// The rule's key. The amounts are in MiB for `max_mem`, and in hours for `gpu_hours`.
    pub key: String,
    pub limit: f64,
    pub used: f64,
    /// Such as `2 of 8 GPUs (user ada)`.
    pub left: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TurnView {
    pub job: u64,
    /// When and where its next task starts, if every job before it takes its whole time limit.
    pub start_ms: Option<u64>,
    pub nodes: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ShareView {
    pub user: String,
    pub account: Option<String>,
    /// Decayed, with each GPU counted by its weight.
    pub core_hours: f64,
    /// The head start that it would get if everyone listed had a job waiting.
    pub head_start_s: u64,
    /// Those of the user and of the account.
    pub limits: Vec<LimitView>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Ok,
    Warning,
    Fault,
}

/// One finding of `peerq doctor`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Check {
    pub subject: String,
    pub verdict: Verdict,
    pub finding: String,
    pub remedy: Option<String>,
}

impl Problem {
    pub fn new(what: String, risk: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self { what, risk: risk.into(), remedy: remedy.into() }
    }
}

impl Check {
    pub fn ok(subject: &str, finding: impl Into<String>) -> Self {
        Self { subject: subject.into(), verdict: Verdict::Ok, finding: finding.into(), remedy: None }
    }

    pub fn warning(subject: &str, finding: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self { verdict: Verdict::Warning, remedy: Some(remedy.into()), ..Self::ok(subject, finding) }
    }

    pub fn fault(subject: &str, finding: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self { verdict: Verdict::Fault, ..Self::warning(subject, finding, remedy) }
    }
}

impl fmt::Display for NodeState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Up => "up",
            Self::Starting => "starting",
            Self::Draining => "draining",
            Self::Stopping => "stopping",
            Self::SetAside => "set aside",
            Self::DiskFailing => "read-only",
            Self::Down => "down",
            Self::Stalled => "stalled",
        })
    }
}

impl fmt::Display for GpuState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}
