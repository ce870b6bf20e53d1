//! The state of each task of an array. It is gossiped in pages, so that one task's ending costs one small fact.

use std::ops::Range;

use peerq_gossip::codec::Unknown;
use serde::{Deserialize, Serialize};

use crate::{JobKey, JobState};

pub const PAGE_TASKS: u32 = 1024;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TaskPage {
    pub job: JobKey,
    pub page: u16,
    pub version: u64,
    /// How many tasks in a row have each state.
    pub runs: Vec<(u16, JobState)>,
    pub unknown: Unknown,
}

impl TaskPage {
    pub fn of(place: u32) -> u16 {
        (place / PAGE_TASKS).try_into().unwrap_or(u16::MAX)
    }

    pub fn states(&self) -> impl Iterator<Item = (Range<u32>, JobState)> {
        self.runs.iter().scan(u32::from(self.page) * PAGE_TASKS, |start, &(count, state)| {
            let places = *start..start.saturating_add(count.into());
            *start = places.end;
            Some((places, state))
        })
    }
}
