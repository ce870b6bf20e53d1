//! Partitions, QOSes, accounts, caps and weights. No rule names another, so any mix of edits is valid.

use std::time::Duration;

use peerq_gossip::codec::Unknown;
use serde::{Deserialize, Serialize};

use crate::Budget;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RuleKind {
    Partition,
    Qos,
    Account,
    User,
    Node,
    Gpu,
    FairShare,
}

/// Names the rule for every user or GPU type that has none of its own, and the one rule of fair share.
pub const EVERY: &str = "*";

pub const DEFAULT_HALF_LIFE: Duration = Duration::from_secs(7 * 86_400);
/// Age outweighs any usage after this long, so a heavy user's job is late but never starved.
pub const DEFAULT_HEAD_START: Duration = Duration::from_secs(86_400);
pub const DEFAULT_GPU_WEIGHT: u32 = 16;

/// Each kind uses a few of these fields.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rule {
    /// Empty is every node. A name may end in `*`.
    pub nodes: Vec<String>,
    /// Who may use it, as users and as groups such as `@vision`. Empty is everyone.
    pub users: Vec<String>,
    pub features: Vec<String>,
    pub is_default: bool,
    pub preemptible: bool,
    pub priority: i16,
    pub max_time: Option<Duration>,
    pub default_time: Option<Duration>,
    pub default_cpus: Option<u32>,
    pub default_mem_mib: Option<u64>,
    /// These two count what runs at once: for an account in all, and otherwise for each user.
    pub max_gpus: Option<u32>,
    pub max_jobs: Option<u32>,
    pub shares: Option<u32>,
    /// How many cores one GPU counts as.
    pub weight: Option<u32>,
    pub half_life: Option<Duration>,
    /// How much longer a user who has used nothing counts as having waited.
    pub head_start: Option<Duration>,
    /// These two count as `max_gpus` does.
    pub max_cpus: Option<u32>,
    pub max_mem_mib: Option<u64>,
    /// A submit that would leave more tasks waiting is refused.
    pub max_waiting: Option<u32>,
    /// With `period`, a budget: once so much GPU time has been used in the last period, no job with GPUs starts.
    pub gpu_time: Option<Duration>,
    pub period: Option<Duration>,
    pub unknown: Unknown,
}

impl Rule {
    /// Whether it limits what runs at once.
    pub fn has_caps(&self) -> bool {
        self.max_gpus.or(self.max_jobs).or(self.max_cpus).is_some() || self.max_mem_mib.is_some()
    }

    pub fn budget(&self) -> Option<Budget> {
        self.gpu_time.zip(self.period).map(|(gpu_time, period)| Budget { gpu_time, period })
    }

    /// Only for a rule in which groups have been replaced by their members.
    pub fn admits(&self, user: &str) -> bool {
        self.users.is_empty() || self.users.iter().any(|it| it == user)
    }

    pub fn has_node(&self, name: &str) -> bool {
        self.nodes.is_empty() || self.nodes.iter().any(|pattern| node_matches(pattern, name))
    }
}

pub fn node_matches(pattern: &str, name: &str) -> bool {
    match pattern.strip_suffix('*') {
        Some(stem) => name.get(..stem.len()).is_some_and(|start| start.eq_ignore_ascii_case(stem)),
        None => pattern.eq_ignore_ascii_case(name),
    }
}

impl RuleKind {
    pub const ALL: [Self; 7] =
        [Self::Partition, Self::Qos, Self::Account, Self::User, Self::Node, Self::Gpu, Self::FairShare];

    pub fn word(self) -> &'static str {
        match self {
            Self::Partition => "partition",
            Self::Qos => "qos",
            Self::Account => "account",
            Self::User => "user",
            Self::Node => "node",
            Self::Gpu => "gpu",
            Self::FairShare => "fair_share",
        }
    }
}
