//! What ran and what it used. Each runner keeps its own share, and any node gathers the shares when it is asked.

use peerq_gossip::WallTime;
use peerq_model::{JobKey, JobState};
use peerq_sizing::{Evidence, GpuUse, Report};
use serde::{Deserialize, Serialize};

/// The most entries in one reply.
pub const PAGE_ENTRIES: usize = 500;

/// One attempt on one node, as that node stores it. A new field needs a new format.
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
}

/// An entry's place in the order of history, from which a page goes on.
pub type Cursor = (WallTime, u64);

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Filter {
    pub since: WallTime,
    /// The first moment that is left out.
    pub until: WallTime,
    pub user: Option<String>,
    pub account: Option<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct HistoryPage {
    /// The latest first, each with the name of its node. A page that is not full is the last one.
    pub entries: Vec<(Option<String>, Entry)>,
    /// The nodes whose shares are left out.
    pub missing: Vec<String>,
}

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
    pub missing: Vec<String>,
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
    /// Nodes that ran some of it, and did not answer.
    pub missing_nodes: Vec<String>,
    /// The types that it asked for, as `--gpus` takes them.
    pub gpu_type: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ReportData {
    pub subject: Subject,
    pub state: JobState,
    pub evidence: Evidence,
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

impl Filter {
    pub fn admits(&self, user: &str, account: Option<&str>) -> bool {
        self.user.as_deref().is_none_or(|wanted| wanted == user)
            && self.account.as_deref().is_none_or(|wanted| Some(wanted) == account)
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
