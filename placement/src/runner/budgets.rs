//! Tells the cluster of the GPU time that budgets count. A running attempt is counted as it goes, so a reader needs only
//! these facts, and a node that dies is charged for until it was last heard.

use std::{collections::BTreeMap, time::Duration};

use super::{Attempt, Runner};
use crate::{
    context::Context,
    model::{Budget, ClaimId, GpuTime, Machine},
    replicated::shared::{BudgetOwner, Fact},
};

/// Running attempts are counted a hundred times in a budget, but within these bounds. More often would load gossip, and
/// less often would let more jobs start on a budget that is spent.
const INTERVALS: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(60));

impl Runner {
    pub(super) fn count_gpu_time_if_due(&mut self, ctx: &mut Context) {
        // Until a supervisor has connected, the attempts may be those of a machine that was off.
        if ctx.now.time >= self.next_gpu_count && self.inventory.is_supervised {
            self.next_gpu_count = ctx.now.time + INTERVALS.0;
            self.count_gpu_time(None, ctx);
        }
    }

    /// Counts for the owners whose turn has come, or else for those of an attempt that is about to end.
    pub(super) fn count_gpu_time(&mut self, ending: Option<ClaimId>, ctx: &mut Context) {
        let (shared, now) = (ctx.shared(), ctx.now.wall);
        let budgets_of = |attempt: &Attempt| {
            let budgets = shared.settings.budgets(&attempt.info.request.class.payer);
            let budgets = budgets.filter(|_| !attempt.allocation.gpus.is_empty());
            Vec::from_iter(budgets.map(|(kind, name, budget)| ((kind, name.to_string()), budget)))
        };
        let ending = ending.map(|claim| self.attempt(claim).map(budgets_of).unwrap_or_default());
        if ending.as_ref().is_some_and(Vec::is_empty) {
            return;
        }
        let mut counted: BTreeMap<BudgetOwner, GpuTime> = BTreeMap::new();
        for attempt in self.running() {
            for entry in budgets_of(attempt) {
                let told = shared.gpu_time(ctx.me, &entry.0).map(|own| &*own.val);
                let as_of = told.map(|told| told.as_of).unwrap_or_default();
                let is_due = now < as_of || now.since(as_of) >= interval(entry.1);
                if ending.as_ref().map_or(is_due, |owners| owners.contains(&entry)) {
                    let used = counted.entry(entry.0).or_insert_with(|| told.cloned().unwrap_or_default());
                    let gpus = shared.machine(ctx.me).map_or(0.0, |machine| gpus_held(attempt, machine));
                    used.add(gpus, as_of.max(attempt.running_since(now)), now, entry.1.period);
                }
            }
        }
        for (owner, used) in counted {
            let used = self.inventory.own(GpuTime { as_of: now, ..used }.into(), ctx);
            ctx.gossip.write(Fact::GpuTime(ctx.me, owner, used));
        }
    }
}

fn interval(Budget { gpu_time, period }: Budget) -> Duration {
    (gpu_time.min(period) / 100).clamp(INTERVALS.0, INTERVALS.1)
}

/// A shared GPU counts by its part of the memory, as in `peerq usage`.
fn gpus_held(attempt: &Attempt, machine: &Machine) -> f64 {
    let held = attempt.occupying();
    let part = |id| {
        let whole = || machine.gpus.iter().find(|gpu| gpu.id() == id).map(|gpu| gpu.mem_mib);
        held.share_mib.and_then(|share| Some(share as f64 / whole()?.max(share).max(1) as f64)).unwrap_or(1.0)
    };
    held.gpus.iter().copied().map(part).sum()
}
