//! All that the checker may know of a run.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// A reading of the host's wall clock, which no fault touches.
pub type Micros = u64;

pub const SECOND: Micros = 1_000_000;

#[derive(Clone, Debug, Default, Serialize)]
pub struct History {
    pub machines: Vec<String>,
    /// What each machine offers.
    pub cores: u32,
    pub gpus: u32,
    pub faults: Vec<Fault>,
    pub submits: Vec<Submit>,
    pub answers: Vec<Answer>,
    pub runs: Vec<Run>,
    pub surveys: Vec<Survey>,
    pub accounts: Vec<Account>,
}

/// What a client asked for.
#[derive(Clone, Debug, Serialize)]
pub struct Job {
    /// Chosen by the client, so that nothing rests on the ids that Peerq gives.
    pub label: String,
    /// An array's indices run from 1 to this. A plain job has one task, numbered 0.
    pub array: Option<u32>,
    pub max_at_once: Option<u32>,
    pub cores: u32,
    pub gpus: u32,
    pub mode: Mode,
    pub lease_s: u32,
    /// It ends after this many heartbeats, so time spent frozen does not count.
    pub beats: u32,
    /// It is submitted held, and released after the next calm spell.
    pub is_held: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub enum Mode {
    Retry,
    Wait,
    Race,
    NoRequeue,
}

#[derive(Clone, Debug, Serialize)]
pub struct Submit {
    pub job: Job,
    pub machine: String,
    pub sent: Micros,
    pub reply: Reply,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub enum Reply {
    Acknowledged(u64),
    /// It has an id, and may or may not run.
    Unconfirmed(u64),
    /// The client was told that it may or may not be queued.
    Unknown,
    Refused(String),
}

/// A final state that a client was told.
#[derive(Clone, Debug, Serialize)]
pub struct Answer {
    pub label: String,
    pub machine: String,
    pub heard: Micros,
    pub state: String,
}

/// One process of a task, as it described itself.
#[derive(Clone, Debug, Serialize)]
pub struct Run {
    pub label: String,
    /// The labels that it found in its script and in its environment. `label` was its argument.
    pub script: String,
    pub environment: String,
    pub id: u64,
    pub task: u32,
    pub attempt: u32,
    pub machine: String,
    /// The devices of its machine that the kernel let it open.
    pub gpus: Vec<u32>,
    /// The first and last beat of each stretch without a pause. There is at least one.
    pub spans: Vec<(Micros, Micros)>,
    /// Whether it reached its last line.
    pub is_done: bool,
}

/// What `history` and `usage` told a client of one node, after every job had ended. Both said that they were complete.
#[derive(Clone, Debug, Serialize)]
pub struct Account {
    pub machine: String,
    /// The state of the cluster, such as "with a forgotten".
    pub when: String,
    pub heard: Micros,
    pub rows: Vec<Row>,
    /// The sums over all users, by field.
    pub usage: BTreeMap<String, f64>,
}

/// An attempt, or a job that never ran and so has no node.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Row {
    pub id: u64,
    pub task: Option<u32>,
    pub attempt: u32,
    pub name: String,
    pub node: Option<String>,
    pub state: String,
}

/// The last of a series of times at which every node was asked how things stand, with no submit between them.
#[derive(Clone, Debug, Serialize)]
pub struct Survey {
    /// When the faults stopped, or `fault` began to matter.
    pub since: Micros,
    /// The one fault that was on, if any was.
    pub fault: Option<Fault>,
    /// When the first node was asked, and when the last had answered.
    pub asked: Micros,
    pub heard: Micros,
    pub statuses: Vec<Status>,
}

/// What `status` and `jobs` told a client of one node.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Status {
    pub machine: String,
    /// Whether `status --check` exited with 0.
    pub passes_check: bool,
    pub problems: Vec<String>,
    pub not_up: Vec<String>,
    pub ledgers: Vec<Ledger>,
    /// These two hold the labels of jobs.
    pub unfinished: Vec<String>,
    pub pinned: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Ledger {
    pub id: String,
    pub voters: Vec<String>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Fault {
    pub kind: FaultKind,
    /// For a partition, the smaller side. For a dropped link, both ends.
    pub machines: Vec<String>,
    pub detail: String,
    pub from: Micros,
    pub until: Micros,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub enum FaultKind {
    Partition,
    OneWayPartition,
    BridgedPartition,
    DroppedLink,
    FlappingLink,
    LimitedBandwidth,
    RestartDaemon,
    KillDaemon,
    KillSupervisor,
    KillMachine,
    StopDaemon,
    StopSupervisor,
    HungSupervisor,
    ClockJump,
    FullDisk,
    FailingDisk,
    PowerCut,
    Blackout,
}

impl Job {
    /// A plain job of one core that runs until it is told to finish.
    pub fn new(label: &str) -> Self {
        let (label, mode) = (label.into(), Mode::Retry);
        Self {
            label,
            array: None,
            max_at_once: None,
            cores: 1,
            gpus: 0,
            mode,
            lease_s: 30,
            beats: u32::MAX,
            is_held: false,
        }
    }

    pub fn tasks(&self) -> impl Iterator<Item = u32> + use<> {
        self.array.map_or(0..=0, |count| 1..=count)
    }
}

impl Reply {
    pub fn id(&self) -> Option<u64> {
        if let Self::Acknowledged(id) | Self::Unconfirmed(id) = self { Some(*id) } else { None }
    }
}

impl Run {
    pub fn first(&self) -> Micros {
        self.spans.first().map_or(0, |span| span.0)
    }

    pub fn last(&self) -> Micros {
        self.spans.last().map_or(0, |span| span.1)
    }
}

impl Survey {
    pub fn waited(&self) -> Micros {
        self.asked.saturating_sub(self.since)
    }
}

impl FaultKind {
    pub const ALL: [Self; 18] = [
        Self::Partition,
        Self::OneWayPartition,
        Self::BridgedPartition,
        Self::DroppedLink,
        Self::FlappingLink,
        Self::LimitedBandwidth,
        Self::RestartDaemon,
        Self::KillDaemon,
        Self::KillSupervisor,
        Self::KillMachine,
        Self::StopDaemon,
        Self::StopSupervisor,
        Self::HungSupervisor,
        Self::ClockJump,
        Self::FullDisk,
        Self::FailingDisk,
        Self::PowerCut,
        Self::Blackout,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Partition => "partition",
            Self::OneWayPartition => "one-way cut",
            Self::BridgedPartition => "bridged cut",
            Self::DroppedLink => "dropped link",
            Self::FlappingLink => "flapping link",
            Self::LimitedBandwidth => "limited bandwidth",
            Self::RestartDaemon => "restart daemon",
            Self::KillDaemon => "kill daemon",
            Self::KillSupervisor => "kill supervisor",
            Self::KillMachine => "kill machine",
            Self::StopDaemon => "stop daemon",
            Self::StopSupervisor => "stop supervisor",
            Self::HungSupervisor => "hung supervisor",
            Self::ClockJump => "clock jump",
            Self::FullDisk => "full disk",
            Self::FailingDisk => "failing disk",
            Self::PowerCut => "power cut",
            Self::Blackout => "blackout",
        }
    }

    /// Whether the switch drops all packets between some machines.
    pub fn is_partition(self) -> bool {
        matches!(
            self,
            Self::Partition | Self::OneWayPartition | Self::BridgedPartition | Self::DroppedLink | Self::FlappingLink
        )
    }

    /// Whether the machine's jobs die of it.
    pub fn kills_jobs(self) -> bool {
        matches!(self, Self::KillSupervisor | Self::KillMachine | Self::PowerCut | Self::Blackout)
    }
}
