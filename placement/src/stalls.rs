//! Jobs that every plan starts, and that never do. Their steward may be unable to reach the nodes that we can, and
//! room must not be kept for them for ever.

use std::{collections::BTreeMap, time::Duration};

use peerq_gossip::Time;

use crate::model::{JobKey, Summary};

const STALLED_AFTER: Duration = Duration::from_secs(3);
const PASSED_OVER_FOR: Duration = Duration::from_secs(30);

/// Each job's version, and since when it has been planned in that.
#[derive(Default)]
pub struct StalledJobs(BTreeMap<JobKey, (u64, Time)>);

impl StalledJobs {
    pub fn contains(&self, job: &Summary, now: Time) -> bool {
        self.0.get(&job.key).is_some_and(|&(version, since)| version == job.version && is_passed_over(since, now))
    }

    /// Takes the jobs that a plan has left to others to start.
    pub fn note(&mut self, planned: Vec<(JobKey, u64)>, now: Time) {
        let mut earlier = std::mem::take(&mut self.0);
        self.0 = earlier.extract_if(.., |_, (_, since)| is_passed_over(*since, now)).collect();
        for (job, version) in planned {
            let held = earlier.get(&job).filter(|(held, since)| *held == version && now.since(*since) < STALLED_AFTER);
            self.0.insert(job, held.copied().unwrap_or((version, now)));
        }
    }
}

fn is_passed_over(since: Time, now: Time) -> bool {
    (STALLED_AFTER..STALLED_AFTER + PASSED_OVER_FOR).contains(&now.since(since))
}
