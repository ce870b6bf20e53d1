//! Chooses the retired ledgers whose jobs the queue drops: those past the retention, and the oldest of too many.
//!
//! Any node could do it safely. Only the first member that is up does, so that each pruning is one write.

use std::{collections::BTreeMap, time::Duration};

use peerq_gossip::{Member, Time, WallTime};

use crate::{
    context::Context,
    model::LedgerId,
    replicated::{pruned::Pruned, shared::Fact},
};

/// Finished jobs that the queue keeps in every node's memory. A page of an array's tasks counts as one.
const MAX_KEPT: usize = 2_000;
/// However many there are, gossip has this long to bring word of a new job that depends on one of them.
const GRACE: Duration = Duration::from_secs(30);
/// Every node deletes these in one transaction, which must not delay a lease.
const MAX_AT_ONCE: usize = 4096;
const LOOK_INTERVAL: Duration = Duration::from_secs(10);
const SHORTEST_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Pruner {
    retired: BTreeMap<LedgerId, Retired>,
    last_look: Time,
    has_more: bool,
}

#[derive(Clone, Copy)]
struct Retired {
    /// When this node first had all of its outcomes. The grace is counted on a clock that cannot jump.
    seen: Time,
    last_ending: Option<WallTime>,
    /// Its last ending or, if it had no job, when it was seen.
    dated: WallTime,
    weight: usize,
}

impl Pruner {
    pub fn advance(&mut self, ctx: &mut Context) {
        let retention = ctx.shared().settings.retention();
        let is_hurried = self.has_more || ctx.max_finished.is_some();
        let interval = if is_hurried { SHORTEST_INTERVAL } else { retention.clamp(SHORTEST_INTERVAL, LOOK_INTERVAL) };
        if ctx.now.time.since(self.last_look) < interval {
            return;
        }
        self.last_look = ctx.now.time;
        let gossip = &ctx.gossip;
        let first = gossip.members().current().map(Member::id).find(|&it| gossip.is_up(it) && !gossip.has_failed(it));
        // A node that was off may not have heard of a longer retention, or of a job that waits for an old one.
        if first != Some(ctx.me) || !gossip.is_current() {
            return self.retired.clear();
        }
        for (ledger, last_ending) in self.choose(ctx) {
            ctx.gossip.write(Fact::Pruned(Pruned::of(ledger, last_ending)));
        }
    }

    fn choose(&mut self, ctx: &Context) -> Vec<(LedgerId, Option<WallTime>)> {
        let (shared, now) = (ctx.shared(), ctx.now);
        let (max_kept, grace) = ctx.max_finished.map_or((MAX_KEPT, GRACE), |count| (count, Duration::ZERO));
        let measure = |id| {
            let jobs = || shared.queue.all_in(id);
            let last_ending = jobs().map(|job| job.ended.unwrap_or(job.info.submitted)).max();
            let weight = (jobs().count() + shared.queue.page_count_in(id)).max(1);
            Retired { seen: now.time, last_ending, dated: last_ending.unwrap_or(now.wall), weight }
        };
        let known =
            |id| Some((id, self.retired.get(&id).copied().or_else(|| shared.is_history(id).then(|| measure(id)))?));
        self.retired = shared.retired_ledgers().filter_map(|ledger| known(ledger.id)).collect();

        let retention = shared.settings.retention();
        let is_due = |it: &Retired, kept: usize| {
            now.time.since(it.seen) >= grace.min(retention)
                && (kept > max_kept || now.wall.since(it.dated) >= retention)
        };
        let total = |ledgers: &[(&LedgerId, &Retired)]| ledgers.iter().map(|(_, it)| it.weight).sum::<usize>();
        let mut ledgers: Vec<_> = self.retired.iter().collect();
        let mut kept = total(&ledgers);
        if ledgers.iter().any(|(_, it)| is_due(it, kept)) {
            let awaited = shared.queue.awaited_ledgers();
            ledgers.retain(|(id, _)| !awaited.contains(id));
            ledgers.sort_by_key(|(_, it)| it.dated);
            kept = total(&ledgers);
        }
        let (mut chosen, mut dropped) = (Vec::new(), 0);
        for (&id, it) in ledgers {
            if dropped < MAX_AT_ONCE && is_due(it, kept - dropped) {
                chosen.push((id, it.last_ending));
                dropped += it.weight;
            }
        }
        self.has_more = dropped >= MAX_AT_ONCE;
        chosen
    }
}
