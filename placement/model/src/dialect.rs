//! What a job keeps of the way it was asked for. None of it bears on where or when it runs.

use serde::{Deserialize, Serialize};

use crate::JobNumber;

/// What PBS calls its server, and Slurm its cluster.
pub const CLUSTER_NAME: &str = "peerq";
/// The one queue that a cluster without partitions shows.
pub const ONLY_QUEUE: &str = "main";

/// A task's decimal id is a 1, ten digits of its job's id, and seven of its index. That fits a shell's arithmetic.
const JOB_SCALE: u64 = 10_000_000_000;
const TASK_SCALE: u64 = 10_000_000;

/// Whose variables a job gets beside Peerq's own.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Dialect {
    #[default]
    Native,
    Slurm,
    Pbs,
    Lsf,
}

/// The ranks that a job says it will start. Each field is `None` unless it was stated.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Layout {
    pub ranks: Option<u32>,
    /// Beside `ranks`, it is only a maximum.
    pub ranks_per_node: Option<u32>,
    pub cpus_per_rank: Option<u32>,
    pub gpus_per_rank: Option<u32>,
}

/// How many OpenMP threads a job is told to start.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Threads {
    /// One for each core that it asks of a node, so the count follows a change of the job's size.
    StatedCores,
    Count(u32),
}

impl Layout {
    pub fn rank_count(&self, nodes: u32) -> u32 {
        self.ranks.unwrap_or(self.ranks_per_node.unwrap_or(1).saturating_mul(nodes))
    }

    /// The ranks on each node in turn. Earlier nodes take the remainder.
    pub fn spread(&self, nodes: u32) -> impl Iterator<Item = u32> + use<> {
        let ranks = self.rank_count(nodes);
        (0..nodes).map(move |place| ranks / nodes + u32::from(place < ranks % nodes))
    }
}

impl JobNumber {
    /// A number for one task alone, since Slurm's users name scratch folders and ports by `SLURM_JOB_ID`.
    pub fn task_id(self, task: u32) -> Option<u64> {
        (self.0 < JOB_SCALE && u64::from(task) < TASK_SCALE)
            .then(|| (JOB_SCALE + self.0) * TASK_SCALE + u64::from(task))
    }

    /// Undoes [`Self::task_id`]. Any other number is a whole job.
    pub fn split_task_id(self) -> (Self, Option<u32>) {
        match (self.0 / TASK_SCALE).checked_sub(JOB_SCALE).filter(|job| *job < JOB_SCALE) {
            Some(job) => (Self(job), Some((self.0 % TASK_SCALE) as u32)),
            None => (self, None),
        }
    }
}
