//! The changes to jobs that a steward commits unasked, from what gossip shows.

use super::{
    job::{
        Job,
        task_set::{ALL, TaskSet},
    },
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
    let mut amendments: Vec<_> = amendments.collect();
    // Who cancelled a job goes first, since a job that has ended takes no amendment. The rest may override each other.
    amendments.sort_by_key(|(_, amended)| (!matches!(amended.val.topic(), Topic::CancelledBy(_)), amended.marker));
    let amendments = Vec::from_iter(amendments.into_iter().take(MAX_ITEMS).map(|(index, it)| (index, it.clone())));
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
    let (queue, request) = (&ctx.shared().queue, &job.info.request);
    let mut gates = match policy::gate(&job.info, queue, ctx.now.wall) {
        _ if Break::IgnoreDependencies.is_on() => vec![(ALL, None)],
        Gate::Open => vec![(ALL, None)],
        Gate::Never(reason) => vec![(ALL, Some(reason))],
        Gate::Awaits(_) | Gate::Begins(_) => return Vec::new(),
        Gate::TaskByTask(_) => {
            job.gated().flat_map(|it| policy::task_gates(request, queue, it)).take(MAX_ITEMS).collect()
        }
    };
    if request.outlives_dependency {
        let mut gated = TaskSet::from(job.gated().collect::<Vec<_>>());
        request.unmet.iter().flat_map(|unmet| &unmet.places).for_each(|places| drop(gated.take(places.clone())));
        let open = gates.into_iter().filter(|(_, unmet)| unmet.is_none());
        gates = open.flat_map(|(places, _)| gated.take(places)).map(|places| (places, None)).collect();
    }
    gates.into_iter().map(|(places, unmet)| Opening { index, places, unmet, revision: job.gate_revision }).collect()
}
