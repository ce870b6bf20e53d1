//! The changes to jobs that a steward commits unasked, from what gossip shows.

use super::{
    job::{Job, task_set::ALL},
    state::{Change, LedgerState, Opening},
};
use crate::{
    breaks::Break,
    context::Context,
    model::Topic,
    policy::{self, Gate},
};

/// Keeps an entry small. The next look takes the rest.
const MAX_ITEMS: usize = 2048;

/// The cancels and amendments that the ledger has yet to apply.
pub fn requested_changes(state: &LedgerState, ctx: &Context) -> Vec<Change> {
    let queue = &ctx.shared().queue;
    let is_to_cancel = |index: &u16| state.job(*index).is_some_and(|job| !job.cancelled && !job.is_final());
    let cancels: Vec<u16> = queue.cancels_in(state.id).filter(is_to_cancel).collect();
    let amendments =
        queue.amendments_in(state.id).filter(|(index, it)| state.job(*index).is_some_and(|job| job.lacks(it)));
    let mut amendments: Vec<_> = amendments.map(|(index, amended)| (index, amended.clone())).take(MAX_ITEMS).collect();
    // Who cancelled a job goes first, since a job that has ended takes no amendment.
    amendments.sort_by_key(|(_, amended)| !matches!(amended.val.topic(), Topic::CancelledBy(_)));
    let changes = [
        (!amendments.is_empty()).then_some(Change::Amend(amendments)),
        (!cancels.is_empty()).then_some(Change::Cancel(cancels)),
    ];
    changes.into_iter().flatten().collect()
}

pub fn job_changes(state: &LedgerState, ctx: &Context) -> Vec<Change> {
    let openings: Vec<Opening> =
        state.gated().flat_map(|(index, job)| openings(index, job, ctx)).take(MAX_ITEMS).collect();
    requested_changes(state, ctx).into_iter().chain((!openings.is_empty()).then_some(Change::Open(openings))).collect()
}

fn openings(index: u16, job: &Job, ctx: &Context) -> Vec<Opening> {
    let queue = &ctx.shared().queue;
    match policy::gate(&job.info.request, queue, ctx.now.wall) {
        _ if Break::IgnoreDependencies.is_on() => vec![Opening { index, places: ALL, unmet: None }],
        Gate::Open => vec![Opening { index, places: ALL, unmet: None }],
        Gate::Never(reason) => vec![Opening { index, places: ALL, unmet: Some(reason) }],
        Gate::Awaits(_) | Gate::Begins(_) => Vec::new(),
        Gate::TaskByTask(other, dependency) => {
            let unmet = || policy::unmatched_task(dependency);
            let ended = job.gated().flat_map(|places| policy::ended_tasks(queue, other, places)).take(MAX_ITEMS);
            ended.map(|(places, is_met)| Opening { index, places, unmet: (!is_met).then(unmet) }).collect()
        }
    }
}
