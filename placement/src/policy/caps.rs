//! Caps on the GPUs and jobs that a user or an account has at once.

use std::{collections::BTreeMap, fmt};

use super::counted;
use crate::{
    Settings, Shared,
    model::{Class, RuleKind},
};

/// A cap that one more task would break.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Cap {
    pub kind: RuleKind,
    pub name: String,
    pub is_of_gpus: bool,
    pub most: u32,
    pub used: u32,
}

/// A rule's kind and name, and the user that it counts for, unless it counts for all together.
type Scope<'a> = (RuleKind, &'a str, &'a str);

pub struct Caps<'a> {
    settings: &'a Settings,
    /// Jobs and GPUs. `None` where no rule has a cap, so that nothing need be counted.
    used: Option<BTreeMap<Scope<'a>, [u32; 2]>>,
}

impl<'a> Caps<'a> {
    pub fn unused(settings: &'a Settings) -> Self {
        let mut rules = RuleKind::ALL.into_iter().flat_map(|kind| settings.rules(kind).values());
        Self { settings, used: rules.any(|rule| rule.max_gpus.or(rule.max_jobs).is_some()).then(BTreeMap::new) }
    }

    /// Counts what the queue says is running. For the ledgers that this node leads, that is exact.
    pub fn of(shared: &'a Shared) -> Self {
        let mut caps = Self::unused(&shared.settings);
        if caps.apply() {
            let running = shared.queue.running().flat_map(|job| job.running_classes());
            running.for_each(|(class, tasks)| caps.spend(class, tasks));
        }
        caps
    }

    pub fn apply(&self) -> bool {
        self.used.is_some()
    }

    pub fn spend(&mut self, class: &'a Class, tasks: u32) {
        let Some(used) = &mut self.used else { return };
        for scope in scopes(class) {
            let [jobs, gpus] = used.entry(scope).or_default();
            *jobs = jobs.saturating_add(tasks);
            *gpus = gpus.saturating_add(class.gpu_count().saturating_mul(tasks));
        }
    }

    pub fn check(&self, class: &Class) -> Result<(), Cap> {
        let Some(all_used) = &self.used else { return Ok(()) };
        for scope @ (kind, name, _) in scopes(class) {
            let [jobs, gpus] = all_used.get(&scope).copied().unwrap_or_default();
            let max_jobs = self.settings.field(kind, name, |rule| rule.max_jobs);
            let max_gpus = self.settings.field(kind, name, |rule| rule.max_gpus);
            for (is_of_gpus, most, used, wanted) in
                [(false, max_jobs, jobs, 1), (true, max_gpus, gpus, class.gpu_count())]
            {
                if let Some(most) = most.filter(|most| wanted > most.saturating_sub(used)) {
                    return Err(Cap { kind, name: name.into(), is_of_gpus, most, used });
                }
            }
        }
        Ok(())
    }
}

fn scopes(class: &Class) -> impl Iterator<Item = Scope<'_>> {
    let user = class.payer.user.as_str();
    let account = class.payer.account.as_deref().map(|name| (RuleKind::Account, name, ""));
    let partition = class.partition.as_deref().map(|name| (RuleKind::Partition, name, user));
    let qos = class.qos.as_deref().map(|name| (RuleKind::Qos, name, user));
    [Some((RuleKind::User, user, "")), account, partition, qos].into_iter().flatten()
}

impl fmt::Display for Cap {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let most = counted(self.most, if self.is_of_gpus { "GPU" } else { "running job" });
        let each = if matches!(self.kind, RuleKind::Partition | RuleKind::Qos) { " per user" } else { "" };
        write!(f, "{} {} is capped at {most}{each}", self.kind.word(), self.name)
    }
}
