//! What is left of budgets of GPU time.

use std::{cell::RefCell, collections::BTreeMap, time::Duration};

use peerq_gossip::WallTime;

use crate::{
    Shared,
    model::{Budget, Payer, RuleKind},
    replicated::shared::BudgetOwner,
};

pub struct Budgets<'a> {
    shared: &'a Shared,
    now: WallTime,
    /// A sum costs a look at every node, and a plan asks for it with every task.
    used_ms: RefCell<BTreeMap<BudgetOwner, u64>>,
}

impl<'a> Budgets<'a> {
    pub fn new(shared: &'a Shared, now: WallTime) -> Self {
        Self { shared, now, used_ms: RefCell::default() }
    }

    /// The payer's budgets, each with the milliseconds that have been used of it.
    pub fn of<'p>(&'p self, payer: &'p Payer) -> impl Iterator<Item = (RuleKind, &'p str, Budget, u64)> + use<'a, 'p> {
        self.shared.settings.budgets(payer).map(|(kind, name, budget)| {
            let sum = |owner: &BudgetOwner| {
                slices(self.shared, owner, budget.period, self.now).map(|(_, ms)| ms).fold(0, u64::saturating_add)
            };
            (kind, name, budget, *self.used_ms.borrow_mut().entry((kind, name.into())).or_insert_with_key(sum))
        })
    }
}

/// When a budget that is spent has some time left again, if no more is used.
pub fn budget_renewal(shared: &Shared, kind: RuleKind, name: &str, now: WallTime) -> Option<WallTime> {
    let Budget { gpu_time, period } = shared.settings.field(kind, name, |rule| rule.budget())?;
    let mut slices = Vec::from_iter(slices(shared, &(kind, name.into()), period, now));
    slices.sort_unstable();
    let mut newer_ms = 0;
    let last_to_lapse = slices.into_iter().rev().find(|(_, ms)| {
        newer_ms += u128::from(*ms);
        newer_ms >= gpu_time.as_millis()
    });
    last_to_lapse.map(|(at, _)| at + period)
}

fn slices<'a>(
    shared: &'a Shared,
    owner: &BudgetOwner,
    period: Duration,
    now: WallTime,
) -> impl Iterator<Item = (WallTime, u64)> + use<'a> {
    shared.gpu_times(owner).flat_map(move |used| used.within(period, now))
}
