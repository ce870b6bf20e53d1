//! Caps on what a user or an account has at once, and on the GPU time that it uses.

use std::{collections::BTreeMap, fmt, time::Duration};

use peerq_gossip::WallTime;

use super::{budgets::Budgets, counted, duration_text, hours_text, size_text};
use crate::{
    Settings, Shared,
    model::{Class, Rule, RuleKind},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Resource {
    Jobs,
    Gpus,
    Cpus,
    /// In MiB.
    Memory,
    Waiting,
    /// In milliseconds, within this period.
    GpuTime(Duration),
}

/// What running tasks have.
const HELD: [Resource; 4] = [Resource::Jobs, Resource::Gpus, Resource::Cpus, Resource::Memory];

/// One limit of one rule, and how much of it is in use.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Cap {
    pub kind: RuleKind,
    pub name: String,
    pub resource: Resource,
    pub most: u64,
    pub used: u64,
}

/// A rule's kind and name, and the user that it counts for, unless it counts for all together.
pub(super) type Scope<'a> = (RuleKind, &'a str, &'a str);

pub struct Caps<'a> {
    settings: &'a Settings,
    /// In the order of [`HELD`]. It stays empty where no rule has a cap.
    used: BTreeMap<Scope<'a>, [u64; HELD.len()]>,
    budgets: Option<Budgets<'a>>,
}

impl<'a> Caps<'a> {
    pub fn unused(settings: &'a Settings) -> Self {
        Self { settings, used: BTreeMap::new(), budgets: None }
    }

    /// Counts what the queue says is running. For the ledgers that this node leads, that is exact.
    pub fn of(shared: &'a Shared, now: WallTime) -> Self {
        let mut caps = Self { budgets: Some(Budgets::new(shared, now)), ..Self::unused(&shared.settings) };
        if shared.settings.has_caps() {
            let running = shared.queue.running().flat_map(|job| job.running_classes());
            running.for_each(|(class, tasks)| caps.spend(class, tasks));
        }
        caps
    }

    pub fn spend(&mut self, class: &'a Class, tasks: u32) {
        for scope in scopes(class).filter(|_| self.settings.has_caps()) {
            for (used, resource) in self.used.entry(scope).or_default().iter_mut().zip(HELD) {
                *used = used.saturating_add(resource.of(class).saturating_mul(tasks.into()));
            }
        }
    }

    /// Gives the first cap that one more task would break, or a budget that it needs and that is spent.
    pub fn check(&self, class: &Class) -> Result<(), Cap> {
        self.on(class).find(|cap| cap.resource.of(class) > cap.left()).map_or(Ok(()), Err)
    }

    /// How many more tasks the caps allow.
    pub fn room_for(&self, class: &Class) -> u32 {
        let each = self.on(class).filter_map(|cap| cap.left().checked_div(cap.resource.of(class)));
        each.min().and_then(|tasks| tasks.try_into().ok()).unwrap_or(u32::MAX)
    }

    /// The caps of the class's rules and, unless nothing counts as used, its budgets.
    pub fn on<'c>(&'c self, class: &'c Class) -> impl Iterator<Item = Cap> + use<'a, 'c> {
        let caps = scopes(class).filter(move |_| self.settings.has_caps()).flat_map(move |scope| {
            let used = self.used.get(&scope).copied().unwrap_or_default();
            HELD.into_iter().zip(used).filter_map(move |(resource, used)| resource.cap(scope, used, self.settings))
        });
        let budgets = self.budgets.iter().flat_map(|budgets| budgets.of(&class.payer));
        caps.chain(budgets.map(|(kind, name, budget, used)| {
            let most = budget.gpu_time.as_millis().try_into().unwrap_or(u64::MAX);
            Cap { kind, name: name.into(), resource: Resource::GpuTime(budget.period), most, used }
        }))
    }
}

/// Whether a task of this class takes something that a cap counts.
pub fn is_capped(class: &Class, settings: &Settings) -> bool {
    Caps::unused(settings).on(class).any(|cap| cap.resource.of(class) > 0)
}

pub(super) fn scopes(class: &Class) -> impl Iterator<Item = Scope<'_>> {
    let user = class.payer.user.as_str();
    let account = class.payer.account.as_deref().map(|name| (RuleKind::Account, name, ""));
    let partition = class.partition.as_deref().map(|name| (RuleKind::Partition, name, user));
    let qos = class.qos.as_deref().map(|name| (RuleKind::Qos, name, user));
    [Some((RuleKind::User, user, "")), account, partition, qos].into_iter().flatten()
}

impl Resource {
    /// What one task counts as, over all its nodes.
    pub fn of(self, class: &Class) -> u64 {
        let (needs, nodes) = (&class.needs, u64::from(class.nodes));
        let (most_cpus, most_mib) = needs.most_size.unzip();
        let cpus = needs.cpus.filter(|_| !needs.exclusive).or(most_cpus).or(needs.cpus).unwrap_or(1);
        match self {
            Self::Jobs | Self::Waiting => 1,
            Self::Gpus => class.gpu_count().into(),
            // A job starts while any of a budget is left.
            Self::GpuTime(_) => class.gpu_count().min(1).into(),
            Self::Cpus => u64::from(cpus) * nodes,
            Self::Memory => {
                needs.mem_mib.or(most_mib).or(needs.stated_mem_mib(cpus, 0)).unwrap_or(0).saturating_mul(nodes)
            }
        }
    }

    /// An amount of it, such as `2 GPUs`.
    pub fn text(self, amount: u64) -> String {
        match self {
            Self::Jobs => counted(amount, "running job"),
            Self::Gpus => counted(amount, "GPU"),
            Self::Cpus => counted(amount, "core"),
            Self::Memory => size_text(amount) + " of memory",
            Self::Waiting => counted(amount, "waiting job"),
            Self::GpuTime(period) => format!("{} GPU-hours in {}", hours_text(amount), duration_text(period.as_secs())),
        }
    }

    /// The same without its noun.
    pub fn number(self, amount: u64) -> String {
        match self {
            Self::Memory => size_text(amount),
            Self::GpuTime(_) => hours_text(amount),
            _ => amount.to_string(),
        }
    }

    pub(super) fn cap(self, (kind, name, _): Scope, used: u64, settings: &Settings) -> Option<Cap> {
        let most = |rule: &Rule| match self {
            Self::Jobs => rule.max_jobs.map(u64::from),
            Self::Gpus => rule.max_gpus.map(u64::from),
            Self::Cpus => rule.max_cpus.map(u64::from),
            Self::Memory => rule.max_mem_mib,
            Self::Waiting => rule.max_waiting.map(u64::from),
            Self::GpuTime(_) => None,
        };
        settings.field(kind, name, most).map(|most| Cap { kind, name: name.into(), resource: self, most, used })
    }
}

impl Cap {
    pub fn left(&self) -> u64 {
        self.most.saturating_sub(self.used)
    }
}

impl fmt::Display for Cap {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let each = if matches!(self.kind, RuleKind::Partition | RuleKind::Qos) { " per user" } else { "" };
        write!(f, "{} {} is capped at {}{each}", self.kind.word(), self.name, self.resource.text(self.most))
    }
}
