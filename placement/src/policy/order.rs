//! The order in which waiting jobs get their turn.

use std::{
    cell::LazyCell,
    cmp::Reverse,
    collections::{BTreeMap, btree_set},
    time::Duration,
};

use peerq_gossip::WallTime;

use super::Meter;
use crate::{
    Settings, Shared,
    model::{Class, JobKey, Payer, RuleKind, Summary},
};

/// Jobs with no GPU go after those with one, until they have waited this long.
const CPU_PATIENCE: Duration = Duration::from_secs(3600);

/// What usage and age never outweigh. A job may preempt only one of a lower precedence.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Precedence {
    tier: i32,
    is_firm: bool,
}

/// The least goes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct SortKey {
    precedence: Reverse<Precedence>,
    gives_way: bool,
    /// Its submit, less its payer's head start.
    due_ms: i128,
    priority: Reverse<i16>,
    submitted: WallTime,
}

impl Precedence {
    pub fn of(class: &Class, settings: &Settings) -> Self {
        let rules = [(RuleKind::Partition, &class.partition), (RuleKind::Qos, &class.qos)];
        let given = rules.into_iter().filter_map(|(kind, name)| settings.rule(kind, name.as_deref()));
        let own = if class.is_raised { class.priority } else { class.priority.min(0) };
        Self {
            tier: given.map(|rule| i32::from(rule.priority)).sum::<i32>() + i32::from(own),
            is_firm: !class.preemptible,
        }
    }
}

impl SortKey {
    /// `waits_since` is the job's submit, or that of an older job which its owner put it ahead of.
    pub fn of(
        class: &Class,
        settings: &Settings,
        [submitted, waits_since, now]: [WallTime; 3],
        head_start: Duration,
    ) -> Self {
        Self {
            precedence: Reverse(Precedence::of(class, settings)),
            gives_way: (class.needs.gpus.is_none() || class.needs.all_gpus == Some(0))
                && now.since(waits_since) < CPU_PATIENCE,
            due_ms: i128::from(waits_since.0) - head_start.as_millis() as i128,
            priority: Reverse(class.priority),
            submitted,
        }
    }
}

/// The waiting jobs, best first, and once in each of their classes. Those of one class come oldest first, so a class can be passed over whole.
pub struct Order<'a> {
    shared: &'a Shared,
    now: WallTime,
    heads: BTreeMap<(SortKey, JobKey, usize), Cursor<'a>>,
    /// The line of the job last given.
    current: Option<Cursor<'a>>,
}

struct Cursor<'a> {
    class: &'a Class,
    rest: btree_set::Iter<'a, (WallTime, JobKey, usize)>,
    head_start: Duration,
    /// The oldest job of the same payer and a lower priority, whose place in line this class takes.
    overtaken: WallTime,
}

impl<'a> Order<'a> {
    pub fn new(shared: &'a Shared, now: WallTime) -> Self {
        let mut oldest: BTreeMap<&Payer, BTreeMap<i16, WallTime>> = BTreeMap::new();
        for (class, (submitted, ..)) in
            shared.queue.claimable().filter_map(|(class, line)| Some((class, line.first()?)))
        {
            let held = oldest.entry(&class.payer).or_default().entry(class.priority).or_insert(*submitted);
            *held = (*held).min(*submitted);
        }
        let payers: Vec<&Payer> = oldest.keys().copied().collect();
        let head_starts =
            (payers.len() > 1).then(|| Meter::new(&shared.settings, now).head_starts(&payers, &usage(shared, now)));
        let mut order = Self { shared, now, heads: BTreeMap::new(), current: None };
        for (class, line) in shared.queue.claimable() {
            let lower = oldest.get(&class.payer).into_iter().flat_map(|oldest| oldest.range(..class.priority));
            let overtaken = lower.map(|(_, submitted)| *submitted).min().unwrap_or(WallTime(u64::MAX));
            let head_start = head_starts.as_ref().and_then(|all| all.get(&class.payer)).copied().unwrap_or_default();
            order.enter(Cursor { class, rest: line.iter(), head_start, overtaken });
        }
        order
    }

    /// Passes over the remaining jobs of the last one's class.
    pub fn skip_class(&mut self) {
        self.current = None;
    }

    fn enter(&mut self, mut cursor: Cursor<'a>) {
        let Some(&(submitted, key, index)) = cursor.rest.next() else { return };
        let times = [submitted, submitted.min(cursor.overtaken), self.now];
        self.heads
            .insert((SortKey::of(cursor.class, &self.shared.settings, times, cursor.head_start), key, index), cursor);
    }
}

impl<'a> Iterator for Order<'a> {
    type Item = &'a Summary;

    fn next(&mut self) -> Option<&'a Summary> {
        if let Some(cursor) = self.current.take() {
            self.enter(cursor);
        }
        let ((_, key, index), cursor) = self.heads.pop_first()?;
        self.current = Some(cursor);
        self.shared.queue.in_each_class(key).get(index).map(|job| &**job)
    }
}

/// Each payer's decayed usage. What runs now counts, so a long job weighs on its owner before it ends.
pub fn usage(shared: &Shared, now: WallTime) -> BTreeMap<&Payer, f64> {
    let meter = Meter::new(&shared.settings, now);
    let ended = shared.spending().map(|(payer, spent)| (payer, spent.map(|it| meter.left_of(it)).sum()));
    let mut usage: BTreeMap<&Payer, f64> = ended.collect();
    for (machine, load) in shared.inventories() {
        let tariff = LazyCell::new(|| meter.tariff(machine));
        for tenant in load.tenants.iter().filter(|tenant| tenant.is_charged()) {
            // A dead node's last load would otherwise be charged for ever.
            let Some(job) = tenant.job.and_then(|job| shared.queue.get(job)).filter(|job| job.running > 0) else {
                continue;
            };
            let rate = match &tenant.gpus[..] {
                [] => tenant.cpus.into(),
                gpus => tariff.rate(tenant.cpus, gpus, tenant.share_mib),
            };
            *usage.entry(&job.class().payer).or_default() += meter.accrued(rate, tenant.since);
        }
    }
    usage
}
