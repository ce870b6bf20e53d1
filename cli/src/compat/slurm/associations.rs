//! The rules for accounts and users, presented as Slurm's associations.

use std::{
    collections::{BTreeMap, BTreeSet},
    rc::Rc,
};

use peerq_api::{GroupView, SettingsView, ShareView, request};
use peerq_model::{EVERY, Result, Rule, RuleKind, group_name};

use crate::client::{Daemon, USER_NAME};

/// Stands in for Slurm's accounting database.
pub struct AccountDatabase {
    rules: BTreeMap<RuleKind, BTreeMap<String, Rule>>,
    groups: BTreeMap<String, GroupView>,
    pub admins: Vec<String>,
    pub usage: Vec<ShareView>,
    /// Peerq keeps no list of users, so these are the ones that a rule, a job or the command names.
    pub users: BTreeSet<String>,
}

/// An account, a user in an account, or a user who is in none.
pub struct Association {
    pub database: Rc<AccountDatabase>,
    pub account: Option<String>,
    pub user: Option<String>,
}

impl AccountDatabase {
    pub fn fetch(named_users: &[&str]) -> Result<Rc<Self>> {
        let daemon = Daemon::find()?;
        let (SettingsView { rules, admins, groups, .. }, usage) =
            (daemon.settings()?.with_members(), daemon.call(&request::ListShares)?);
        let mut users: BTreeSet<String> = named_users.iter().map(|name| name.to_string()).collect();
        users.extend(usage.iter().map(|it| &it.user).chain(&admins).chain([&*USER_NAME]).cloned());
        users.extend(rules.values().flat_map(BTreeMap::values).flat_map(|rule| rule.users.clone()));
        let with_rule = rules.get(&RuleKind::User).into_iter().flat_map(BTreeMap::keys);
        users.extend(with_rule.filter(|name| *name != EVERY).cloned());
        users.retain(|name| group_name(name).is_none());
        Ok(Rc::new(Self { rules, groups, admins, usage, users }))
    }

    pub fn rules(&self, kind: RuleKind) -> impl Iterator<Item = (&String, &Rule)> {
        self.rules.get(&kind).into_iter().flatten()
    }

    /// The account of a job that names none.
    pub fn default_account(&self, user: &str) -> Option<&String> {
        let open = || self.rules(RuleKind::Account).filter(|(_, rule)| rule.admits(user));
        let own = open().find(|(_, rule)| !rule.users.is_empty());
        own.or_else(|| open().find(|(_, rule)| rule.is_default)).map(|(name, _)| name)
    }

    /// Each account, followed by its users; and then the users whose jobs have no account.
    pub fn associations(self: &Rc<Self>) -> Vec<Association> {
        let one = |account: Option<&String>, user: Option<&String>| Association {
            database: self.clone(),
            account: account.cloned(),
            user: user.cloned(),
        };
        let mut all = Vec::new();
        for (account, rule) in self.rules(RuleKind::Account) {
            let members: BTreeSet<&String> = if rule.users.is_empty() {
                self.users.iter().collect()
            } else {
                rule.users.iter().filter(|name| self.users.contains(*name)).collect()
            };
            all.push(one(Some(account), None));
            all.extend(members.into_iter().map(|user| one(Some(account), Some(user))));
        }
        all.extend(self.users.iter().filter(|user| self.default_account(user).is_none()).map(|it| one(None, Some(it))));
        all
    }
}

impl Association {
    /// A field of the user's rule, or on an account's own row of the account's; or else of a group's or everyone's.
    pub fn field<T>(&self, field: fn(&Rule) -> Option<T>) -> Option<T> {
        let kind = if self.user.is_some() { RuleKind::User } else { RuleKind::Account };
        let (rules, name) = (self.database.rules.get(&kind)?, self.user.as_deref().or(self.account.as_deref())?);
        let groups = self
            .database
            .groups
            .iter()
            .filter(|(_, it)| self.user.as_ref().is_some_and(|user| it.members.contains(user)));
        let mut names =
            [name.into()].into_iter().chain(groups.map(|(group, _)| format!("@{group}"))).chain([EVERY.into()]);
        names.find_map(|name| field(rules.get(&name)?))
    }

    pub fn shares(&self) -> u32 {
        self.field(|rule| rule.shares).unwrap_or(1)
    }

    pub fn has_account_in(&self, names: &[&str]) -> bool {
        names.is_empty() || self.account.as_ref().is_some_and(|own| names.iter().any(|it| it.eq_ignore_ascii_case(own)))
    }

    pub fn has_user_in(&self, names: &[&str]) -> bool {
        names.is_empty() || self.user.as_deref().is_some_and(|own| names.contains(&own))
    }
}
