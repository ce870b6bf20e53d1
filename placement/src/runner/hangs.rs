//! Keeps the jobs whose start hangs from taking over a node.
//!
//! A launch that hangs on a dead mount holds its cores for ten seconds. A backlog of those, each tried again and again,
//! would leave none for other jobs. So of the jobs that have hung here, and the waiting jobs with the same user, folder
//! and output, only one at a time gets a real try.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use peerq_gossip::{Now, Time};

use super::{Attempt, Runner};
use crate::model::{Cause, JobInfo, JobKey, limits};

/// A decline that took this long counts as a hang.
const SLOW_DECLINE: Duration = Duration::from_secs(5);
/// It outlasts the longest back-off.
const MEMORY: Duration = Duration::from_secs(900);
/// Past this many, further jobs are tried as if they had never hung.
const MAX_HANGS: usize = 1024;

#[derive(Default)]
pub struct Hangs(BTreeMap<JobKey, Hang>);

struct Hang {
    info: Arc<JobInfo>,
    reason: String,
    when: Time,
}

impl Hangs {
    pub fn note_ending(&mut self, attempt: &Attempt, cause: &Cause, now: Now) {
        self.0.retain(|_, hang| now.time.since(hang.when) < MEMORY);
        let Cause::Declined(reason) = cause else { return };
        if attempt.is_launched {
            self.0.remove(&attempt.job);
            if now.wall.since(attempt.started) >= SLOW_DECLINE && self.0.len() < MAX_HANGS {
                self.0.insert(attempt.job, Hang { info: attempt.info.clone(), reason: reason.clone(), when: now.time });
            }
        }
    }

    /// When one that was expected to hang has started, the outage is probably over for its user's other jobs too.
    pub fn note_start(&mut self, attempt: &Attempt) {
        if self.like(attempt).is_some() {
            self.0.retain(|_, hang| hang.info.user != attempt.info.user);
        }
    }

    fn like(&self, attempt: &Attempt) -> Option<&Hang> {
        let JobInfo { user, request, .. } = &*attempt.info;
        self.0.get(&attempt.job).or_else(|| {
            self.0.values().find(|Hang { info, .. }| {
                (&info.user, &info.request.workdir, &info.request.output) == (user, &request.workdir, &request.output)
            })
        })
    }
}

impl Runner {
    /// The decline to give this attempt at once, if it would probably hang and another such is being tried. A new job
    /// always gets a real try, since a quick decline could fail it.
    pub(super) fn repeated_hang(&self, attempt: &Attempt) -> Option<Cause> {
        let has_waited = attempt.started.since(attempt.info.submitted) > limits::FAIL_DECLINED_WITHIN;
        let hang = self.hangs.like(attempt).filter(|_| has_waited)?;
        let is_being_tried = |it: &Attempt| it.is_launched && !it.has_started && self.hangs.like(it).is_some();
        self.running().any(is_being_tried).then(|| Cause::Declined(hang.reason.clone()))
    }
}
