//! What a job keeps of the way it was asked for. None of it bears on where or when it runs.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::JobNumber;

/// What PBS calls its server, and Slurm its cluster.
pub const CLUSTER_NAME: &str = "peerq";
/// The one queue that a cluster without partitions shows.
pub const ONLY_QUEUE: &str = "main";

/// A task's id is one of these starts, plus its job's id times the scale, plus its index, whose last four digits are
/// rotated. The last band ends below 2^53, where JSON's numbers stop being exact.
const BANDS: [(Range<u64>, u64); 2] = [(BAND..2 * BAND, 10_000), (2 * BAND..9 * BAND, 10_000_000)];
const BAND: u64 = 1_000_000_000_000_000;
/// Lightning and others make a port from the last four digits.
const PORTS: u64 = 10_000;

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
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Layout {
    pub ranks: Option<u32>,
    /// Beside `ranks`, it is only a maximum.
    pub ranks_per_node: Option<u32>,
    pub cpus_per_rank: Option<u32>,
    pub gpus_per_rank: Option<u32>,
    /// Over all its nodes, however many it comes to have.
    pub total_gpus: Option<u32>,
    /// For a job of OpenPBS.
    pub threads: Option<Threads>,
    /// Its count of nodes was not stated, so a change of its ranks may change it.
    pub is_spread: bool,
}

/// How many OpenMP threads a job is told to start.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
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
        let (ids, scale) = BANDS.into_iter().find(|(_, scale)| u64::from(task) < *scale)?;
        let (high, low) = (u64::from(task) / PORTS * PORTS, (u64::from(task) + self.rotation()) % PORTS);
        self.0.checked_mul(scale)?.checked_add(ids.start + high + low).filter(|id| ids.contains(id))
    }

    /// Undoes [`Self::task_id`]. Any other number is a whole job.
    pub fn split_task_id(self) -> (Self, Option<u32>) {
        let Some((ids, scale)) = BANDS.into_iter().find(|(ids, _)| ids.contains(&self.0)) else { return (self, None) };
        let (job, rotated) = (Self((self.0 - ids.start) / scale), self.0 % scale);
        (job, Some((rotated / PORTS * PORTS + (rotated + PORTS - job.rotation()) % PORTS) as u32))
    }

    /// Steps of the golden ratio keep the arrays of one node far apart, however many there are. Those of the square
    /// root of two do the same for different nodes.
    fn rotation(self) -> u64 {
        (self.count() % PORTS * 6181 + u64::from(self.node_number()) * 4143) % PORTS
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;

    use super::*;

    #[test]
    fn the_tasks_of_ten_sweeps_in_a_row_differ_in_their_last_four_digits() {
        for node in [1, 8, 9, 99, 100, 999] {
            let ids = (1..=10).flat_map(|count| (0..400).map(move |task| JobNumber::new(count, node).task_id(task)));
            assert_eq!(ids.map(|id| id.unwrap() % PORTS).collect::<BTreeSet<_>>().len(), 4000, "node {node}");
        }
    }

    proptest! {
        #[test]
        fn a_task_id_is_exact_in_json_and_names_its_task(
            job in 1..700_000_000u64,
            task in prop_oneof![0..10_000u32, 0..10_000_000u32],
        ) {
            let id = JobNumber(job).task_id(task).unwrap();
            prop_assert!(id < 1 << 53);
            prop_assert_eq!(JobNumber(id).split_task_id(), (JobNumber(job), Some(task)));
            prop_assert_eq!(JobNumber(job).split_task_id(), (JobNumber(job), None));
        }
    }
}
