//! A tree of associations, as flat accounts and users.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use peerq_model::{Result, Rule, RuleKind};

use super::{
    dump::DumpEntry,
    limits::{self, Limit, ONLY_LIMITS},
    plan::{ImportPlan, NO_SUCH_SETTING},
    qos,
    source::{Pair, Pairs},
};
use crate::compat::common::reject;

/// Each account's users, with those of the accounts below it.
pub type Members = BTreeMap<String, BTreeSet<String>>;

const ROOT: &str = "root";
const MAX_SHARES: f64 = 1e6;
const MAX_DEPTH: usize = 64;

/// An account or a user.
struct TreeNode {
    head: Pair,
    /// The indices of its ancestors, nearest first.
    above: Vec<usize>,
    shares: f64,
    /// The limits on all its users together, and then those for each user, which it may have inherited.
    in_all: Vec<Limit>,
    for_each: Vec<Limit>,
    qos: BTreeSet<String>,
    default_account: Option<Pair>,
}

/// The root account is the first.
#[derive(Default)]
struct Tree {
    accounts: Vec<TreeNode>,
    users: Vec<TreeNode>,
    period: Duration,
    /// Older releases of Slurm dump the names of QOS, and not their settings.
    has_qos: bool,
    default_qos: Option<Pair>,
}

/// `period` is that of any budget.
pub fn translate(entries: Vec<DumpEntry>, period: Duration, plan: &mut ImportPlan) -> Result<Members> {
    let (of_qos, entries): (Vec<_>, _) = entries.into_iter().partition(|entry| entry.head.has_key("QOS"));
    let tree = Tree { period, has_qos: !of_qos.is_empty(), ..Tree::default() }.build(entries, plan)?;
    let access = qos::Access {
        users: tree.users.iter().map(|user| (&*user.head.value, &user.qos)).collect(),
        of_cluster: tree.accounts.first().map(|root| root.qos.clone()).unwrap_or_default(),
        default: tree.default_qos.as_ref(),
    };
    qos::translate(of_qos, &access, plan)?;
    let mut own_users: BTreeMap<usize, BTreeSet<String>> = BTreeMap::new();
    let mut members = Members::new();
    for user in &tree.users {
        own_users.entry(user.above[0]).or_default().insert(user.head.value.clone());
        for &above in &user.above {
            members.entry(tree.name(above)).or_default().insert(user.head.value.clone());
        }
    }
    tree.add_accounts(own_users, plan)?;
    tree.add_users(plan)?;
    Ok(members)
}

impl Tree {
    fn build(self, entries: Vec<DumpEntry>, plan: &mut ImportPlan) -> Result<Self> {
        let (mut tree, mut indices, mut parent) = (self, BTreeMap::from([(ROOT.to_string(), 0)]), 0);
        for DumpEntry { head, mut pairs } in entries {
            if head.has_key("Cluster") != tree.accounts.is_empty() {
                reject!("{}: an import takes one cluster, whose line comes first", head.location);
            } else if head.has_key("Parent") {
                let known = indices.get(&head.value.to_lowercase());
                parent = *known.ok_or(head.invalid("no line before this one defines that account"))?;
                pairs.0.iter().for_each(|pair| plan.leave_out(pair, "it belongs on the account's own line"));
                continue;
            }
            let above = tree.accounts.get(parent).map(|it| [&[parent], &it.above[..]].concat()).unwrap_or_default();
            if above.len() > MAX_DEPTH {
                reject!("{}: accounts nest more than {MAX_DEPTH} deep", head.location);
            } else if head.has_key("Account")
                && indices.insert(head.value.to_lowercase(), tree.accounts.len()).is_some()
            {
                return Err(head.invalid("an earlier line defines that account"));
            }
            if tree.has_qos && head.has_key("Cluster") {
                tree.default_qos = pairs.take("DefaultQOS");
            }
            let association = tree.read(head, above, &mut pairs, plan)?;
            pairs.0.iter().for_each(|pair| leave_out(pair, &association.head, plan));
            if association.head.has_key("User") { &mut tree.users } else { &mut tree.accounts }.push(association);
        }
        Ok(tree)
    }

    fn name(&self, index: usize) -> String {
        if index == 0 { ROOT.into() } else { self.accounts[index].head.value.to_lowercase() }
    }

    /// An account's shares are divided among its own users and the accounts below it, by theirs.
    fn flat_shares(&self) -> Vec<f64> {
        let (mut of_users, mut of_accounts) = (vec![0.0; self.accounts.len()], vec![0.0; self.accounts.len()]);
        self.users.iter().for_each(|user| of_users[user.above[0]] += user.shares);
        self.accounts.iter().skip(1).for_each(|account| of_accounts[account.above[0]] += account.shares);
        // What one share below each account is worth at the top.
        let mut worth = vec![1.0; self.accounts.len()];
        for (index, account) in self.accounts.iter().enumerate().skip(1) {
            worth[index] = worth[account.above[0]] * account.shares / (of_users[index] + of_accounts[index]).max(1.0);
        }
        worth.iter().zip(of_users).map(|(worth, shares)| worth * shares).collect()
    }

    fn add_accounts(&self, mut own_users: BTreeMap<usize, BTreeSet<String>>, plan: &mut ImportPlan) -> Result<()> {
        let shares = self.flat_shares();
        let is_whole = |scale: &f64| shares.iter().all(|it| (it * scale - (it * scale).round()).abs() < 1e-6);
        let scale = [1.0, 10.0, 100.0].into_iter().find(is_whole).unwrap_or(1000.0);
        let scale = scale.min(MAX_SHARES / shares.iter().copied().fold(1.0, f64::max));
        for (index, account) in self.accounts.iter().enumerate() {
            let Some(users) = own_users.remove(&index) else {
                if index > 0 {
                    plan.leave_out(&account.head, "it has no users of its own, so any sub-accounts get its shares");
                }
                continue;
            };
            let inherited = account.above.iter().flat_map(|&above| &self.accounts[above].in_all);
            for limit in inherited.clone() {
                plan.adapt(&limit.pair, "accounts do not nest, so it limits each sub-account, and not their sum");
            }
            let rule = Rule {
                users: users.into_iter().collect(),
                shares: Some((shares[index] * scale).round().max(1.0) as u32),
                ..Rule::default()
            };
            let rule = limits::limited(rule, inherited.chain(&account.in_all));
            plan.add(RuleKind::Account, &self.name(index), rule, &account.head.location)?;
        }
        Ok(())
    }

    fn add_users(&self, plan: &mut ImportPlan) -> Result<()> {
        let mut by_name: BTreeMap<&str, Vec<&TreeNode>> = BTreeMap::new();
        self.users.iter().for_each(|user| by_name.entry(&user.head.value).or_default().push(user));
        for (name, all) in by_name {
            let (account, default) =
                (|of: &TreeNode| self.name(of.above[0]), all.iter().find_map(|it| it.default_account.as_ref()));
            let chosen = all.iter().find(|it| default.is_some_and(|default| default.has_value(&account(it))));
            let chosen = chosen.unwrap_or(&all[0]);
            let (rule, first) = (chosen.user_rule(), all.iter().map(|it| account(it)).min().unwrap_or_default());
            for other in all.iter().filter(|other| other.user_rule() != rule) {
                let how = format!("a user has one set of shares and limits, taken from account {}", account(chosen));
                plan.adapt(&other.head, how);
            }
            if let Some(default) = default.filter(|default| !default.has_value(&first)) {
                plan.leave_out(default, format!("a job with no account uses the user's first account, {first}"));
            }
            if rule != Rule::default() {
                plan.add(RuleKind::User, name, rule, &chosen.head.location)?;
            }
        }
        Ok(())
    }

    fn read(&self, head: Pair, above: Vec<usize>, pairs: &mut Pairs, plan: &mut ImportPlan) -> Result<TreeNode> {
        let parent = above.first().map(|&parent| &self.accounts[parent]);
        let mut in_all = limits::take_caps(pairs, ["GrpJobs", "GrpSubmitJobs", "GrpTRES"], plan)?;
        in_all.extend(limits::take_budget(pairs, self.period, plan)?);
        let for_each = limits::take_caps(pairs, ["MaxJobs", "MaxSubmitJobs", "MaxTRESPerUser"], plan)?;
        let list = self.has_qos.then(|| pairs.take("QOS")).flatten();
        Ok(TreeNode {
            shares: pairs.take("Fairshare").map_or(Ok(1), |pair| shares(&pair, plan))? as f64,
            in_all,
            for_each: limits::inherit(for_each, parent.map_or(&[], |parent| &parent.for_each)),
            qos: qos::allowed(list, parent.map_or(&BTreeSet::new(), |parent| &parent.qos)),
            default_account: pairs.take("DefaultAccount"),
            head,
            above,
        })
    }
}

impl TreeNode {
    fn user_rule(&self) -> Rule {
        let shares = Some(self.shares.min(MAX_SHARES) as u32).filter(|shares| *shares > 1);
        limits::limited(Rule { shares, ..Rule::default() }, self.in_all.iter().chain(&self.for_each))
    }
}

fn shares(pair: &Pair, plan: &mut ImportPlan) -> Result<u64> {
    // A dump has this number for `parent`.
    if pair.has_value("parent") || pair.has_value("2147483647") || pair.number()? == 0 {
        plan.adapt(pair, "it counts as one share");
        return Ok(1);
    }
    pair.number()
}

fn leave_out(pair: &Pair, of: &Pair, plan: &mut ImportPlan) {
    let key = pair.key.to_lowercase();
    let reason = match key.trim_end_matches(['+', '-']) {
        "description" | "organization" | "comment" => "Peerq keeps no description of an account".into(),
        "adminlevel" if of.has_value(ROOT) => return,
        "adminlevel" | "coordinator" => format!("`peerq set admin {}` would give all of an admin's rights", of.value),
        "qos" => "the dump defines no QOS; `peerq set qos` does, and lists its users".into(),
        "defaultqos" => "only the cluster's default QOS is imported, from a dump that defines it".into(),
        "partition" => "the user's shares and limits apply in every partition".into(),
        "maxwalldurationperjob" | "maxwall" => "only a partition or a QOS has a max_time".into(),
        _ if key.starts_with("max") || key.starts_with("grp") => ONLY_LIMITS.into(),
        _ => String::from(NO_SUCH_SETTING),
    };
    plan.leave_out(pair, reason);
}
