//! What ran and what it used, as the cluster's records tell it. Anyone may read all of this.

use std::{ffi::OsStr, os::unix::ffi::OsStrExt, path::Path};

use peerq_gossip::{NodeId, WallTime};
use peerq_model::{Cause, ClaimId, Error, JobKey, JobNumber, JobState, Result, StepRecord, Summary, limits};
use peerq_sizing::{Evidence, GpuUse, Report};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use wildmatch::WildMatch;

/// The most entries in one reply.
pub const PAGE_ENTRIES: usize = 500;
pub const FILTER_IDS: usize = 4096;
/// Of all the names, patterns and paths in a filter together, each counted with a separator.
pub const FILTER_TEXT_BYTES: usize = 32 << 10;
/// Each is tried on every record that a search reads.
const FILTER_PATTERNS: usize = 64;

/// One attempt on one node, or a job that ended without running.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    pub job: JobKey,
    /// Tells it from other entries that ended in the same millisecond.
    pub serial: u64,
    pub id: u64,
    pub task: Option<u32>,
    /// 0 for a job that never ran.
    pub attempt: u32,
    pub name: String,
    pub user: String,
    pub account: Option<String>,
    pub partition: Option<String>,
    pub node_count: u32,
    /// It only reserved one of the other nodes of a multi-node job, whose script ran on the first.
    pub is_placeholder: bool,
    pub state: JobState,
    /// It was stopped so as to go on later.
    pub is_requeued: bool,
    pub exit_code: Option<i32>,
    pub started: WallTime,
    pub ended: WallTime,
    /// Without the time that it spent suspended.
    pub span_ms: u64,
    pub cpus: u32,
    pub mem_mib: u64,
    pub cpu_ms: Option<u64>,
    pub peak_mem_mib: Option<u64>,
    pub read_bytes: Option<u64>,
    pub written_bytes: Option<u64>,
    /// With their types.
    pub gpus: Vec<(String, GpuUse)>,
    /// `None` for a job that never ran.
    pub ran_as: Option<(NodeId, ClaimId)>,
    /// `None` while it runs.
    pub cause: Option<Cause>,
    /// Who cancelled it, if that was not its owner.
    pub cancelled_by: Option<String>,
    pub workdir: ByteBuf,
    /// Where it was submitted, if that is not `workdir`.
    pub submit_dir: Option<ByteBuf>,
    /// The parts of steps that ran on this node, and how many more there were than are listed.
    pub steps: Vec<StepRecord>,
    pub more_steps: u32,
    /// `None` where the record does not say, and `Some(None)` for no limit.
    pub time_limit_s: Option<Option<u64>>,
}

/// A place in the order of history, from which a page goes on. It means the same on every node.
pub type Cursor = (WallTime, u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Order {
    LatestFirst,
    OldestFirst,
}

/// A list that is empty admits everything. The default admits all.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Filter {
    pub since: WallTime,
    /// The first moment that is left out.
    pub until: WallTime,
    pub users: Vec<String>,
    pub accounts: Vec<String>,
    /// Whole jobs, or single tasks.
    pub jobs: Vec<(JobNumber, Option<u32>)>,
    /// Patterns for the whole name, in which `*` and `?` are wild.
    pub names: Vec<String>,
    pub states: Vec<JobState>,
    /// Adds to `states` the attempts that were requeued, which match none of them.
    pub is_requeued: bool,
    pub nodes: Vec<String>,
    pub partitions: Vec<String>,
    /// An absolute path. The job ran or was submitted there, or beneath it.
    pub folder: Option<ByteBuf>,
    /// Lists an attempt of a multi-node job once for each of its nodes.
    pub has_placeholders: bool,
}

/// Why an answer may lack something.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Incomplete {
    /// With its remedy.
    pub reason: Error,
    /// The nodes that may have the rest, and did not answer.
    pub nodes: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Page<T> {
    /// The latest first.
    pub entries: Vec<T>,
    /// Where to go on, unless this is the last page. Even an empty page may have one.
    pub next: Option<Cursor>,
    pub incomplete: Option<Incomplete>,
}

/// Each entry comes with the name of its node.
pub type HistoryPage = Page<(Option<String>, Entry)>;

/// Who is charged for the time. Cores are counted with the type of GPU that they came with.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct UsageKey {
    pub user: String,
    pub account: Option<String>,
    pub gpu_type: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Hours {
    pub attempts: u64,
    pub gpu_held: f64,
    /// The part of `gpu_held` for which use could be read.
    pub gpu_measured: f64,
    pub gpu_used: f64,
    pub core_held: f64,
    pub core_used: f64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct UsageTotals {
    pub totals: Vec<(UsageKey, Hours)>,
    pub incomplete: Option<Incomplete>,
    /// Nodes that did not answer, so that what ran there when they were last heard is counted as still running.
    pub estimated: Vec<String>,
    /// Nothing that ended before this is kept.
    pub kept_since: WallTime,
}

/// Which job a report is of. It is all that `--public` leaves out.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Subject {
    pub id: u64,
    pub task: Option<u32>,
    pub name: String,
    pub user: String,
    pub nodes: Vec<String>,
    /// Nodes that did not answer, so that the timeline or what still runs there is left out.
    pub missing_nodes: Vec<String>,
    /// The types that it asked for, as `--gpus` takes them.
    pub gpu_type: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ReportData {
    pub subject: Subject,
    pub state: JobState,
    pub evidence: Evidence,
    pub incomplete: Option<Incomplete>,
}

#[derive(Clone, Debug, Serialize)]
pub struct ReportView {
    #[serde(flatten)]
    pub subject: Option<Subject>,
    pub state: JobState,
    #[serde(flatten)]
    pub report: Report,
    /// `suggest`, as options of `submit`.
    pub options: String,
}

impl Entry {
    pub fn cursor(&self) -> Cursor {
        (self.ended, self.serial)
    }
}

/// A job's place in a list of jobs.
pub fn cursor_of(job: &Summary) -> Cursor {
    (job.info.submitted, (job.key.ledger.0 << 16 | u64::from(job.key.index)) & i64::MAX.cast_unsigned())
}

impl Default for Filter {
    fn default() -> Self {
        Self {
            since: WallTime(0),
            until: WallTime(u64::MAX),
            users: Vec::new(),
            accounts: Vec::new(),
            jobs: Vec::new(),
            names: Vec::new(),
            states: Vec::new(),
            is_requeued: false,
            nodes: Vec::new(),
            partitions: Vec::new(),
            folder: None,
            has_placeholders: false,
        }
    }
}

impl Filter {
    pub fn check(&self) -> Result<()> {
        let texts = [&self.users, &self.accounts, &self.names, &self.nodes, &self.partitions].into_iter().flatten();
        let bytes = texts.map(|text| text.len() + 1).chain(self.folder.as_ref().map(|it| it.len())).sum::<usize>();
        let cause = if self.jobs.len() > FILTER_IDS {
            format!("one search takes at most {FILTER_IDS} ids")
        } else if bytes + self.states.len() > FILTER_TEXT_BYTES {
            format!("one search takes at most {} KiB of names", FILTER_TEXT_BYTES >> 10)
        } else if self.names.len() > FILTER_PATTERNS {
            format!("one search takes at most {FILTER_PATTERNS} patterns of job names")
        } else if self.names.iter().any(|name| name.len() > limits::NAME_BYTES) {
            format!("a name pattern has at most {} bytes", limits::NAME_BYTES)
        } else {
            return Ok(());
        };
        Err(Error::invalid(cause).remedy("ask for less at a time"))
    }

    pub fn admits_payer(&self, user: &str, account: Option<&str>) -> bool {
        is_among(&self.users, Some(user)) && is_among(&self.accounts, account)
    }

    /// By all but its time and its nodes.
    pub fn admits_entry(&self, entry: &Entry) -> bool {
        let is_meant = |&(number, task): &(JobNumber, Option<u32>)| {
            number.0 == entry.id && (task.is_none() || task == entry.task || entry.attempt == 0)
        };
        admits(&self.jobs, is_meant)
            && self.admits_payer(&entry.user, entry.account.as_deref())
            && self.admits_state(entry.state, entry.is_requeued)
            && is_among(&self.partitions, entry.partition.as_deref())
            && self.admits_folder(&entry.workdir, entry.submit_dir.as_ref())
            && self.admits_name(&entry.name)
    }

    /// A job is in the range of time from its submit to its end. `state` is the one that it is shown with.
    pub fn admits_job(&self, job: &Summary, state: JobState, node_name: impl Fn(NodeId) -> String) -> bool {
        let (info, class) = (&job.info, job.class());
        let runners = || job.nodes.iter().copied().chain(job.live.iter().map(|live| live.runner));
        let mut task_names = job.groups.iter().flat_map(|groups| groups.labels.names.values());
        info.submitted < self.until
            && job.ended.is_none_or(|ended| ended >= self.since)
            && admits(&self.jobs, |(number, _)| *number == info.number)
            && self.admits_payer(&info.user.name, class.payer.account.as_deref())
            && self.admits_state(state, false)
            && is_among(&self.partitions, class.partition.as_deref())
            && self.admits_folder(&info.request.workdir, info.request.submit_dir.as_ref())
            && (self.admits_name(&info.request.name) || task_names.any(|name| self.admits_name(name)))
            && (self.nodes.is_empty() || runners().any(|runner| self.admits_node(&node_name(runner))))
    }

    pub fn admits_node(&self, name: &str) -> bool {
        admits(&self.nodes, |wanted| wanted.eq_ignore_ascii_case(name))
    }

    pub fn admits_name(&self, name: &str) -> bool {
        admits(&self.names, |pattern| WildMatch::new(pattern).matches(name))
    }

    fn admits_state(&self, state: JobState, is_requeued: bool) -> bool {
        let is_open = self.states.is_empty() && !self.is_requeued;
        is_open || if is_requeued { self.is_requeued } else { self.states.contains(&state) }
    }

    fn admits_folder(&self, workdir: &ByteBuf, submit_dir: Option<&ByteBuf>) -> bool {
        let is_beneath = |folder: &ByteBuf, path: &ByteBuf| {
            Path::new(OsStr::from_bytes(path)).starts_with(OsStr::from_bytes(folder))
        };
        let mut paths = [workdir].into_iter().chain(submit_dir);
        self.folder.as_ref().is_none_or(|folder| paths.any(|path| is_beneath(folder, path)))
    }
}

fn admits<T>(wanted: &[T], is_match: impl Fn(&T) -> bool) -> bool {
    wanted.is_empty() || wanted.iter().any(is_match)
}

fn is_among(wanted: &[String], name: Option<&str>) -> bool {
    admits(wanted, |wanted| Some(wanted.as_str()) == name)
}

impl<T> Default for Page<T> {
    fn default() -> Self {
        Self { entries: Vec::new(), next: None, incomplete: None }
    }
}

impl<T> Page<T> {
    pub fn filter_map<U>(self, convert: impl FnMut(T) -> Option<U>) -> Page<U> {
        let entries = self.entries.into_iter().filter_map(convert).collect();
        Page { entries, next: self.next, incomplete: self.incomplete }
    }
}

impl std::ops::AddAssign for Hours {
    fn add_assign(&mut self, other: Self) {
        self.attempts = self.attempts.saturating_add(other.attempts);
        self.gpu_held += other.gpu_held;
        self.gpu_measured += other.gpu_measured;
        self.gpu_used += other.gpu_used;
        self.core_held += other.core_held;
        self.core_used += other.core_used;
    }
}

impl ReportData {
    pub fn report(self, scale: f64) -> ReportView {
        let report = Report::of(&self.evidence, scale);
        ReportView { subject: Some(self.subject), state: self.state, options: report.suggest.options(), report }
    }
}
