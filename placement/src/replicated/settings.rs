//! What admins decide for the whole cluster. The last writer of each setting wins.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Bound,
    time::Duration,
};

use crdts::{CvRDT, LWWReg};
use peerq_gossip::{NodeId, TicketHash, WallTime};

use crate::model::{
    Budget, DEFAULT_GRACE, DEFAULT_RETENTION, EVERY, GpuId, Guest, GuestMachine, IdlePolicy, Maintenance, OnLost,
    Payer, Rule, RuleKind, Setting, SettingKey, User, UserGroup, group_name,
};

/// A hybrid clock reading: the writer's wall clock, but always past the value that it overwrites.
pub type Stamp = (WallTime, NodeId);

pub type Register = LWWReg<Setting, Stamp>;

#[derive(Default)]
pub struct Settings {
    registers: BTreeMap<SettingKey, Register>,
    rules: [BTreeMap<String, Rule>; RuleKind::ALL.len()],
    groups: BTreeMap<String, UserGroup>,
    rules_with_caps: usize,
    rules_with_budgets: usize,
}

impl Settings {
    pub fn default_lease(&self) -> Option<Duration> {
        if let Setting::DefaultLease(lease) = self.value(&SettingKey::DefaultLease)? { *lease } else { None }
    }

    pub fn default_on_lost(&self) -> OnLost {
        if let Some(Setting::DefaultOnLost(mode)) = self.value(&SettingKey::DefaultOnLost) {
            *mode
        } else {
            OnLost::Retry
        }
    }

    pub fn retention(&self) -> Duration {
        if let Some(Setting::Retention(span)) = self.value(&SettingKey::Retention) { *span } else { DEFAULT_RETENTION }
    }

    pub fn grace(&self) -> Duration {
        if let Some(Setting::Grace(span)) = self.value(&SettingKey::Grace) { *span } else { DEFAULT_GRACE }
    }

    pub fn expired_before(&self) -> WallTime {
        if let Some(Setting::ExpiredBefore(time)) = self.value(&SettingKey::ExpiredBefore) {
            *time
        } else {
            WallTime(0)
        }
    }

    pub fn idle_policy(&self) -> Option<IdlePolicy> {
        if let Setting::IdleGpus(policy) = self.value(&SettingKey::IdleGpus)? { *policy } else { None }
    }

    /// Those who are admins beside root and the user that a node runs as.
    pub fn admins(&self) -> impl Iterator<Item = &str> {
        self.registers.values().filter_map(|register| match &register.val {
            Setting::Admin { user, is_admin: true } => Some(user.as_str()),
            _ => None,
        })
    }

    pub fn is_admin(&self, user: &str) -> bool {
        self.admins().any(|name| self.stands_for(name, user))
    }

    pub fn admits(&self, rule: &Rule, user: &str) -> bool {
        rule.users.is_empty() || rule.users.iter().any(|name| self.stands_for(name, user))
    }

    /// A group that has never been looked up stands for nobody.
    fn stands_for(&self, name: &str, user: &str) -> bool {
        group_name(name).map_or(name == user, |group| self.groups.get(group).is_some_and(|it| it.contains(user)))
    }

    pub fn groups(&self) -> &BTreeMap<String, UserGroup> {
        &self.groups
    }

    /// The groups that are admins, or that rules name.
    pub fn named_groups(&self) -> BTreeSet<&str> {
        let listed = self.rules.iter().flat_map(BTreeMap::values).flat_map(|rule| &rule.users);
        let in_rules = listed.chain(self.rules(RuleKind::User).keys()).map(String::as_str);
        in_rules.chain(self.admins()).filter_map(group_name).collect()
    }

    pub fn allows_root_jobs(&self) -> bool {
        self.value(&SettingKey::RootJobs) != Some(&Setting::RootJobs(false))
    }

    pub fn guest(&self, ticket: &TicketHash) -> Option<&Guest> {
        if let Setting::Guest(_, guest) = self.value(&SettingKey::Guest(Box::new(*ticket)))? {
            Some(guest)
        } else {
            None
        }
    }

    pub fn guests(&self) -> impl Iterator<Item = (&TicketHash, &Guest)> {
        let registers = self.registers.range(SettingKey::Guest(Box::default())..).map(|(_, register)| &register.val);
        registers.map_while(|it| if let Setting::Guest(ticket, guest) = it { Some((ticket, &**guest)) } else { None })
    }

    /// Those that have joined and are not revoked.
    pub fn guest_machines(&self) -> impl Iterator<Item = (&User, &GuestMachine)> {
        self.guests().filter_map(|(_, guest)| Some((&guest.user, guest.machine.as_ref().filter(|it| !it.is_revoked)?)))
    }

    pub fn drain_reason(&self, node: NodeId, gpu: Option<GpuId>) -> Option<&str> {
        self.own_drain_reason(node, gpu).or_else(|| self.maintenance(node).filter(|_| gpu.is_none())?.reason.as_deref())
    }

    /// Why this node or GPU was drained by name.
    pub fn own_drain_reason(&self, node: NodeId, gpu: Option<GpuId>) -> Option<&str> {
        if let Setting::Drain { reason, .. } = self.value(&SettingKey::Drain(node, gpu))? {
            reason.as_deref()
        } else {
            None
        }
    }

    /// Changes whenever the node is drained or undrained, by name or with all others.
    pub fn drain_stamp(&self, node: NodeId) -> Option<Stamp> {
        self.stamp(&SettingKey::Drain(node, None)).max(self.stamp(&SettingKey::Maintenance(node)))
    }

    pub fn maintenance(&self, node: NodeId) -> Option<&Maintenance> {
        if let Setting::Maintenance(_, it) = self.value(&SettingKey::Maintenance(node))? { Some(it) } else { None }
    }

    pub fn window(&self, node: NodeId) -> Option<WallTime> {
        self.own_window(node).into_iter().chain(self.maintenance(node).and_then(|it| it.begins)).min()
    }

    pub fn own_window(&self, node: NodeId) -> Option<WallTime> {
        if let Setting::Window(_, begins) = self.value(&SettingKey::Window(node))? { *begins } else { None }
    }

    pub fn rules(&self, kind: RuleKind) -> &BTreeMap<String, Rule> {
        &self.rules[kind as usize]
    }

    /// Whether any rule limits what runs at once.
    pub fn has_caps(&self) -> bool {
        self.rules_with_caps > 0
    }

    /// The budgets of the payer's user and account, each with its rule's kind and its owner's name.
    pub fn budgets<'a>(&'a self, payer: &'a Payer) -> impl Iterator<Item = (RuleKind, &'a str, Budget)> {
        let owners = [(RuleKind::User, Some(&*payer.user)), (RuleKind::Account, payer.account.as_deref())];
        let owners = owners.into_iter().filter(|_| self.rules_with_budgets > 0);
        owners.filter_map(|(kind, name)| Some((kind, name?, self.field(kind, name?, Rule::budget)?)))
    }

    pub fn rule(&self, kind: RuleKind, name: Option<&str>) -> Option<&Rule> {
        self.rules(kind).get(name?)
    }

    /// A field of the rule of this name, or else of a user's first group that has it, or else of the rule for everyone.
    pub fn field<T>(&self, kind: RuleKind, name: &str, field: impl Fn(&Rule) -> Option<T>) -> Option<T> {
        let rules = self.rules(kind);
        let of_group = || {
            // Every name that starts with `@` sorts before `A`.
            let groups = rules.range::<str, _>((Bound::Included("@"), Bound::Excluded("A")));
            groups
                .filter(|(group, _)| kind == RuleKind::User && self.stands_for(group, name))
                .find_map(|it| field(it.1))
        };
        rules.get(name).and_then(&field).or_else(of_group).or_else(|| field(rules.get(EVERY)?))
    }

    /// Of several that say they are the default, the one written last.
    pub fn default_rule(&self, kind: RuleKind, user: &str) -> Option<&str> {
        let defaults = self.rules(kind).iter().filter(|(_, rule)| rule.is_default && self.admits(rule, user));
        defaults.map(|(name, _)| name.as_str()).max_by_key(|name| self.stamp(&SettingKey::Rule(kind, name.to_string())))
    }

    /// Changes whenever the setting is written, even with the same value.
    pub fn stamp(&self, key: &SettingKey) -> Option<Stamp> {
        self.registers.get(key).map(|register| register.marker)
    }

    pub(crate) fn stamped(&self, setting: Setting, writer: NodeId, now: WallTime) -> Register {
        Register { marker: stamp_after(self.stamp(&setting.key()), writer, now), val: setting }
    }

    pub(crate) fn register(&self, key: &SettingKey) -> Option<&Register> {
        self.registers.get(key)
    }

    pub(crate) fn merge(&mut self, register: Register) -> bool {
        let key = register.val.key();
        let changes = self.stamp(&key) < Some(register.marker);
        if changes && let Setting::Rule(kind, name, rule) = &register.val {
            let old = match rule {
                Some(rule) => self.rules[*kind as usize].insert(name.clone(), Rule::clone(rule)),
                None => self.rules[*kind as usize].remove(name),
            };
            self.rules_with_caps += usize::from(rule.as_deref().is_some_and(Rule::has_caps));
            self.rules_with_caps -= usize::from(old.as_ref().is_some_and(Rule::has_caps));
            self.rules_with_budgets += usize::from(rule.as_deref().and_then(Rule::budget).is_some());
            self.rules_with_budgets -= usize::from(old.as_ref().and_then(Rule::budget).is_some());
        }
        if changes && let Setting::Group(name, group) = &register.val {
            match group {
                Some(group) => self.groups.insert(name.clone(), UserGroup::clone(group)),
                None => self.groups.remove(name),
            };
        }
        self.registers.entry(key).or_insert_with(|| register.clone()).merge(register);
        changes
    }

    fn value(&self, key: &SettingKey) -> Option<&Setting> {
        self.registers.get(key).map(|register| &register.val)
    }
}

pub(crate) fn stamp_after(last: Option<Stamp>, writer: NodeId, now: WallTime) -> Stamp {
    (last.map_or(now, |(last, _)| now.max(last + Duration::from_millis(1))), writer)
}
