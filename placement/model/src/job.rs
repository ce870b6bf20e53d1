//! What a job asks for. All of it is gossiped to every node.

use std::{collections::BTreeSet, fmt, ops::Range, sync::Arc, time::Duration};

use peerq_gossip::{NodeId, WallTime, codec::Unknown};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::{Array, Dialect, JobKey, JobNumber, Layout, limits};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct User {
    pub name: String,
    pub uid: u32,
}

/// What one task needs of a node. What is left out is worked out for each node by the policy.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Needs {
    pub cpus: Option<u32>,
    pub mem_mib: Option<u64>,
    /// Counts only where `mem_mib` is left out.
    pub mem_rate: Option<MemRate>,
    pub tmp_mib: u64,
    pub gpus: Option<GpuNeeds>,
    /// Names of the allowed nodes; empty allows all.
    pub on: Vec<String>,
    pub not_on: Vec<String>,
    /// The node must have every feature of one of these lists; empty allows all.
    pub features: Vec<Vec<String>>,
    /// Takes all of the node's cores, and its GPUs through `all_gpus`.
    pub exclusive: bool,
    /// What the node's release must be able to do, by names from [`crate::CAPABILITIES`].
    pub capabilities: BTreeSet<String>,
    /// The origin has raised `gpus` from this count to all that some nodes have, so a node with more will not do.
    pub all_gpus: Option<u32>,
    /// Its nodes differ in size, so `gpus` is only the least that one has. Together they have at most this many.
    pub most_gpus: Option<u32>,
    /// Under a cap on them, the cores and MiB of memory that it counts as on each node. A node that would give it more
    /// will not do.
    pub most_size: Option<(u32, u64)>,
    pub unknown: Unknown,
}

/// Memory in MiB that follows from what else a task gets on its node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum MemRate {
    PerCpu(u64),
    PerGpu(u64),
    WholeNode,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct GpuNeeds {
    pub count: u32,
    /// Any of these types, as people type them; empty allows all.
    pub kinds: Vec<String>,
    pub min_mem_mib: u64,
    /// Shares each GPU with others who opted in, using this much of its memory.
    pub share_mib: Option<u64>,
    /// Set at submit for a request that names no type, where the cluster has whole GPUs.
    pub whole_only: bool,
    pub unknown: Unknown,
}

/// Jobs of one class can stand in for each other: a runner claims for a class, and the ledger picks the task.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Class {
    pub priority: i16,
    /// An admin gave the priority, so it counts against other people's jobs too.
    pub is_raised: bool,
    /// Of each node.
    pub needs: Needs,
    pub nodes: u32,
    /// Its nodes may have different models of GPU.
    pub mixes_gpus: bool,
    pub time_limit: Option<Duration>,
    pub payer: Payer,
    pub partition: Option<String>,
    pub qos: Option<String>,
    pub preemptible: bool,
    pub node_set: Option<Box<NodeSet>>,
    /// An admin set the priority, so only an admin changes it.
    pub has_fixed_priority: bool,
    pub unknown: Unknown,
}

/// What a job's nodes must be together, beyond what each of them must be.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct NodeSet {
    /// These are among them.
    pub including: Vec<String>,
    /// So many of them have these features, which are written as in [`Needs::features`]. No node counts twice.
    pub counts: Vec<(Vec<Vec<String>>, u32)>,
    /// They all meet the same list of [`Needs::features`].
    pub is_matched: bool,
    pub unknown: Unknown,
}

/// Whose share a job uses.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Payer {
    pub user: String,
    pub account: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Dependency {
    pub after: After,
    pub number: JobNumber,
    /// Filled in by the origin.
    pub job: Option<JobKey>,
    /// That job had left the queue, so the origin judged it by its record. See [`Request::unmet`].
    pub is_settled: bool,
    /// It waits for this task alone.
    pub task: Option<u32>,
    /// For [`After::StartOrEnd`]: how long after that.
    pub delay_s: u32,
    /// It was added because the job is a singleton.
    pub is_namesake: bool,
}

/// The tasks that can never start, for a dependency that was settled at the submit.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Unmet {
    pub places: Vec<Range<u32>>,
    pub reason: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum After {
    Start,
    Ok,
    NotOk,
    Any,
    /// Each task waits for the task of the same index to complete or, if there is none, for the whole job to.
    EachOk,
    /// Every task has started, or has ended without.
    StartOrEnd,
}

/// A signal that comes before the time limit, or a preemption. However short the limit, it is not sent in the first second.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Warning {
    pub signal: i32,
    pub before: Duration,
    pub reach: Reach,
}

/// Which of a job's processes get a signal.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Reach {
    First,
    All,
    /// Every process of its steps. The script and its other children would die of a signal that is meant for ranks.
    Steps,
}

/// What happens to an attempt whose runner cannot be heard.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum OnLost {
    /// It is frozen there, and then run elsewhere.
    #[default]
    Retry,
    /// It runs on, and nothing else happens until its node reports.
    Wait,
    /// It runs on, and is also started elsewhere.
    Race,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Request {
    pub name: String,
    pub class: Arc<Class>,
    pub array: Option<Array>,
    pub lease: Option<Duration>,
    pub on_lost: Option<OnLost>,
    /// Never frozen and never run twice.
    pub no_requeue: bool,
    /// Goes on under the same id when its time is up.
    pub requeue: bool,
    pub warning: Option<Warning>,
    pub after: Vec<Dependency>,
    /// Waits for its user's earlier jobs of the same name.
    pub singleton: bool,
    pub begin: Option<WallTime>,
    pub held: bool,
    /// A client relays its input, output and signals.
    pub attached: bool,
    /// An attached job has a terminal, of these rows and columns at first.
    pub terminal: Option<(u16, u16)>,
    /// How long an attached job waits for another client, once its own has gone.
    pub keep: Option<Duration>,
    /// `workdir` is made on each runner, from the files that came with the job.
    pub has_bundle: bool,
    pub workdir: ByteBuf,
    /// A file name pattern. Without one, a batch job has Slurm's usual name and an attached job has no file.
    pub output: Option<ByteBuf>,
    /// A pattern for stderr's own file. Without one, it goes with the output.
    pub error: Option<ByteBuf>,
    /// A pattern for the file that stdin reads.
    pub input: Option<ByteBuf>,
    /// These two keep what their files hold.
    pub append_output: bool,
    pub append_error: bool,
    pub layout: Layout,
    pub comment: Option<String>,
    /// Where it was submitted, if that is not `workdir`.
    pub submit_dir: Option<ByteBuf>,
    pub dialect: Dialect,
    /// How often a task that fails is run again.
    pub retries: u32,
    pub unmet: Option<Unmet>,
    /// The job of which it is a rerun.
    pub rerun_of: Option<JobNumber>,
    /// As in Torque, each task of its array has its index after its name.
    pub names_tasks: bool,
    /// Classes that will do as well as `class`. Of a client's, the origin takes only their partitions.
    pub alternatives: Vec<Arc<Class>>,
    /// One of `after` is enough.
    pub needs_one_dependency: bool,
    /// It stays in the queue when a dependency can never be met, so that an update can free it.
    pub outlives_dependency: bool,
    /// A shorter time between TERM and KILL than the cluster's.
    pub grace: Option<Duration>,
    /// In its patterns, `%j` of an array's task is [`JobNumber::task_id`].
    pub has_task_ids: bool,
    /// What `%x` stands for, if the job was renamed after it had made files.
    pub name_in_files: Option<String>,
    pub unknown: Unknown,
}

/// All that anyone may know of a job. Only an [`crate::Amendment`] changes it after the submit.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct JobInfo {
    pub number: JobNumber,
    pub origin: NodeId,
    pub user: User,
    pub submitted: WallTime,
    pub lease: Duration,
    pub on_lost: OnLost,
    pub request: Request,
    pub unknown: Unknown,
}

impl fmt::Display for OnLost {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Retry => "retry",
            Self::Wait => "wait",
            Self::Race => "race",
        })
    }
}

impl Default for Class {
    fn default() -> Self {
        Self {
            priority: 0,
            is_raised: false,
            needs: Needs::default(),
            nodes: 1,
            mixes_gpus: false,
            time_limit: None,
            payer: Payer::default(),
            partition: None,
            qos: None,
            preemptible: false,
            node_set: None,
            has_fixed_priority: false,
            unknown: Unknown::NONE,
        }
    }
}

impl Needs {
    pub fn allows(&self, node: &str) -> bool {
        let is_among = |names: &[String]| names.iter().any(|name| name.eq_ignore_ascii_case(node));
        (self.on.is_empty() || is_among(&self.on)) && !is_among(&self.not_on)
    }

    /// The memory that it states, for a task with this many cores on a node that has `node_mib`.
    pub fn stated_mem_mib(&self, cpus: u32, node_mib: u64) -> Option<u64> {
        self.mem_mib.or(self.mem_rate.map(|rate| match rate {
            MemRate::PerCpu(mib) => mib.saturating_mul(cpus.into()),
            MemRate::PerGpu(mib) => mib.saturating_mul(self.gpus.as_ref().map_or(1, |gpus| gpus.count.into())),
            MemRate::WholeNode => node_mib,
        }))
    }

    /// The GPUs that a task has on each of its nodes. Some may have more.
    pub fn gpus_on_each(&self) -> u32 {
        self.gpus.as_ref().map_or(0, |gpus| gpus.count)
    }
}

impl Dependency {
    pub fn on(after: After, number: JobNumber) -> Self {
        Self { after, number, job: None, is_settled: false, task: None, delay_s: 0, is_namesake: false }
    }

    /// Such as `job 11` or `task 5 of job 11`.
    pub fn subject(&self) -> String {
        format!("{}job {}", self.task.map(|task| format!("task {task} of ")).unwrap_or_default(), self.number)
    }
}

impl Class {
    /// Without the GPUs that it gets only for being exclusive, and the size that caps count it as.
    pub fn as_asked(&self) -> Self {
        let mut class = self.clone();
        (class.needs.most_gpus, class.needs.most_size) = (None, None);
        if let Some(count) = class.needs.all_gpus.take() {
            class.needs.gpus = class.needs.gpus.filter(|_| count > 0).map(|gpus| GpuNeeds { count, ..gpus });
        }
        class
    }

    /// Whether its tasks could run for longer under this time limit than under their own.
    pub fn is_extended_by(&self, limit: Option<Duration>) -> bool {
        self.time_limit.is_some_and(|own| limit.is_none_or(|limit| limit > own))
    }

    /// As an admin sets it.
    pub fn fix_priority(&mut self, priority: i16) {
        (self.priority, self.is_raised, self.has_fixed_priority) = (priority, priority > 0, priority != 0);
    }

    pub fn copy_priority(&mut self, other: &Self) {
        Self { priority: self.priority, is_raised: self.is_raised, has_fixed_priority: self.has_fixed_priority, .. } =
            *other;
    }

    pub fn is_gang(&self) -> bool {
        self.nodes > 1
    }

    /// Over all its nodes.
    pub fn gpu_count(&self) -> u32 {
        self.needs.most_gpus.unwrap_or(self.needs.gpus_on_each().saturating_mul(self.nodes))
    }
}

impl JobInfo {
    pub fn needs(&self) -> &Needs {
        &self.request.class.needs
    }

    pub fn may_rerun(&self) -> bool {
        !self.request.no_requeue && !self.request.attached
    }

    /// Whether an unpinned attempt must stop when its lease runs out.
    pub fn freezes(&self) -> bool {
        self.on_lost == OnLost::Retry && self.may_rerun()
    }

    pub fn task_count(&self) -> u32 {
        self.request.task_count()
    }

    /// The places of the tasks whose indices lie between these two. A job that is no array has one place.
    pub fn places(&self, (first, last): (u32, u32)) -> Range<u32> {
        self.request.array.as_ref().map_or(0..1, |array| array.places(first, last))
    }

    /// The job as one of its tasks is given it.
    pub fn with_class(&self, class: Arc<Class>, layout: Layout) -> Self {
        let request = Request { class, layout, alternatives: Vec::new(), ..self.request.clone() };
        Self { request, ..self.clone() }
    }

    /// The array index of the task in this place, or `None` for a job that is no array.
    pub fn task_at(&self, place: u32) -> Option<u32> {
        self.request.array.as_ref()?.index_at(place)
    }
}

impl Request {
    pub fn task_count(&self) -> u32 {
        self.array.as_ref().map_or(1, |array| array.count().min(limits::ARRAY_TASKS) as u32)
    }

    pub fn submit_dir(&self) -> &[u8] {
        self.submit_dir.as_ref().unwrap_or(&self.workdir)
    }

    /// Short jobs recover fast, and long ones outlast the reboot of a switch.
    pub fn default_lease(&self) -> Duration {
        let (shortest, longest) = (Duration::from_secs(30), Duration::from_secs(300));
        self.class.time_limit.map_or(longest, |limit| (limit / 20).clamp(shortest, longest))
    }
}
