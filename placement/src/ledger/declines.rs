//! What a steward does about the jobs that nodes have declined.
//!
//! A new job that no node can start has a mistake in it, and fails. Any other may have met an outage of a file server or
//! a user directory, so the nodes that declined it are asked again, ever less often, and in the end the job is held.

use std::{collections::BTreeMap, time::Duration};

use peerq_gossip::{NodeId, Time};

use super::{
    job::Job,
    state::{Change, LedgerState},
};
use crate::{
    context::Context,
    model::{Amendment, Held, JobKey, JobNumber, Retry, Topic, limits},
    policy::{counted, willing_nodes},
};

const FIRST_DELAY: Duration = Duration::from_secs(1);
/// The longest delay while no other node can take the job, and so how long it can stay idle after an outage.
const MAX_DELAY: Duration = Duration::from_secs(60);
/// The longest delay while another node may. Any shorter, and a node that simply lacks a user would be kept busy
/// declining that user's whole backlog.
const MAX_DELAY_WITH_OTHER_NODES: Duration = Duration::from_secs(600);
/// A job that nobody has declined for this long starts again at the first delay.
const MEMORY: Duration = Duration::from_secs(900);

/// Times are on the steward's own clock, since wall clocks may differ and jump. A new steward knows of no new job,
/// which errs towards waiting, and takes the count towards the hold from the job's last [`Retry`].
#[derive(Default)]
pub struct Declines {
    /// When the latest submits reached this steward.
    submits: BTreeMap<JobNumber, Time>,
    backoffs: BTreeMap<u16, Backoff>,
}

#[derive(Default)]
struct Backoff {
    delay: Duration,
    due: Time,
    /// How many nodes had declined when `due` was set. Each further one sets it again.
    declines: usize,
    /// Since when every try has been declined by all nodes, less what the last [`Retry`] has counted.
    uncounted_since: Option<Time>,
    /// As in [`Retry`].
    progress: u32,
}

impl Declines {
    pub fn note_submit(&mut self, number: JobNumber, now: Time) {
        self.submits.entry(number).or_insert(now);
    }

    /// Writes the retries and holds that are due, as amendments. Returns the jobs to fail.
    pub fn advance(&mut self, state: &LedgerState, ctx: &mut Context) -> Vec<Change> {
        let now = ctx.now.time;
        self.submits.retain(|_, submitted| now.since(*submitted) <= limits::FAIL_DECLINED_WITHIN);
        self.backoffs.retain(|_, backoff| now.since(backoff.due) < MEMORY);
        let mut failures = Vec::new();
        for (index, job) in state.declined() {
            let key = JobKey { ledger: state.id, index };
            if self.submits.contains_key(&job.info.number) && !job.has_ever_run() {
                // A task that is still granted may have started.
                failures.extend(give_up(index, job, ctx).filter(|_| job.attempts.is_empty()));
            } else if ctx.shared().queue.amendment(key, Topic::Retry).is_none_or(|retry| !job.lacks(retry)) {
                self.backoffs.entry(index).or_default().advance(key, job, ctx);
            }
        }
        failures
    }
}

impl Backoff {
    fn advance(&mut self, key: JobKey, job: &Job, ctx: &mut Context) {
        let now = ctx.now.time;
        if std::mem::replace(&mut self.progress, job.progress()) != job.progress() {
            self.uncounted_since = None;
        }
        if std::mem::replace(&mut self.declines, job.declined_by.len()) != job.declined_by.len() {
            let is_open =
                |node| ctx.gossip.is_up(node) && ctx.shared().load(node).is_some_and(|it| it.closed.is_none());
            let longest = if has_enough(job, ctx, is_open) { MAX_DELAY_WITH_OTHER_NODES } else { MAX_DELAY };
            self.delay = self.delay.clamp(FIRST_DELAY, longest);
            self.due = now + self.delay;
            if is_declined_by_all(job, ctx) {
                self.uncounted_since.get_or_insert(now);
            }
        }
        if now < self.due {
            return;
        }
        let mut retry = Retry { declined_for: job.declined_for(), progress: self.progress };
        if is_declined_by_all(job, ctx) {
            retry.declined_for = retry.declined_for.saturating_add(now.since(self.uncounted_since.unwrap_or(now)));
            self.uncounted_since = Some(now);
        } else {
            self.uncounted_since = None;
        }
        (self.delay, self.declines) = (self.delay * 2, 0);
        if retry.declined_for >= limits::HOLD_DECLINED_AFTER {
            // Somebody's own hold stands, since only an admin may lift an admin's.
            let asked = ctx.shared().queue.amendment(key, Topic::Hold);
            if !job.is_held() && asked.is_none_or(|hold| !job.lacks(hold)) {
                ctx.amend(key, Amendment::Hold(Some(Held::Declined)));
            }
            // A release then tries it afresh.
            (*self, retry.declined_for) = Default::default();
        }
        ctx.amend(key, Amendment::Retry(retry));
    }
}

fn has_enough(job: &Job, ctx: &Context, counts: impl Fn(NodeId) -> bool) -> bool {
    job.classes().any(|class| {
        let mut nodes = willing_nodes(&ctx.gossip, class, &job.declined_by).filter(|&node| counts(node));
        nodes.nth(class.nodes.saturating_sub(1) as usize).is_some()
    })
}

fn is_declined_by_all(job: &Job, ctx: &Context) -> bool {
    !has_enough(job, ctx, |_| true)
}

fn give_up(index: u16, job: &Job, ctx: &Context) -> Option<Change> {
    let (node, reason) = job.last_decline.as_ref().filter(|_| is_declined_by_all(job, ctx))?;
    let who = match job.info.request.class.nodes {
        1 => "every node that could run it declined".into(),
        nodes => format!("it needs {}, and too many have declined it", counted(nodes, "node")),
    };
    Some(Change::GiveUp(index, format!("{who}; on {}: {reason}", ctx.gossip.members().name(*node))))
}
