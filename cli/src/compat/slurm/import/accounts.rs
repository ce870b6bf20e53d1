//! A tree of associations, as flat accounts and users.

use std::collections::{BTreeMap, BTreeSet};

use peerq_model::{Result, Rule, RuleKind};

use super::{
    dump::DumpEntry,
    plan::{ImportPlan, NO_SUCH_SETTING},
    source::{Pair, Pairs},
};
use crate::compat::common::reject;

/// Each account's users, with those of the accounts below it.
pub type Members = BTreeMap<String, BTreeSet<String>>;

const ROOT: &str = "root";
const ONLY_LIMITS: &str = "Peerq limits only the number of running jobs and the total of GPUs";
const MAX_SHARES: f64 = 1e6;
const MAX_DEPTH: usize = 64;

/// An account or a user.
struct TreeNode {
    head: Pair,
    /// The indices of its ancestors, nearest first.
    above: Vec<usize>,
    shares: f64,
    max_gpus: Option<(u32, Pair)>,
    /// The limit on the jobs of all its users together, and then the limit for each user.
    group_jobs: Option<(u32, Pair)>,
    jobs_each: Option<u32>,
    default_account: Option<Pair>,
}

/// The root account is the first.
#[derive(Default)]
struct Tree {
    accounts: Vec<TreeNode>,
    users: Vec<TreeNode>,
}

pub fn translate(entries: Vec<DumpEntry>, plan: &mut ImportPlan) -> Result<Members> {
    let tree = Tree::build(entries, plan)?;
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
    fn build(entries: Vec<DumpEntry>, plan: &mut ImportPlan) -> Result<Self> {
        let (mut tree, mut indices, mut parent) = (Self::default(), BTreeMap::from([(ROOT.to_string(), 0)]), 0);
        for DumpEntry { head, mut pairs } in entries {
            if head.has_key("QOS") {
                plan.leave_out(&head, "define it with `peerq set qos`");
                continue;
            } else if head.has_key("Cluster") != tree.accounts.is_empty() {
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
            let association = TreeNode::read(head, above, &mut pairs, plan)?;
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
            let mut cap = |of: fn(&TreeNode) -> &Option<(u32, Pair)>| {
                let inherited = account.above.iter().filter_map(|&above| of(&self.accounts[above]).as_ref());
                for (_, pair) in inherited.clone() {
                    plan.adapt(pair, "accounts do not nest, so it limits each sub-account, and not their sum");
                }
                inherited.chain(of(account)).map(|(max, _)| *max).min()
            };
            let rule = Rule {
                users: users.into_iter().collect(),
                shares: Some((shares[index] * scale).round().max(1.0) as u32),
                max_gpus: cap(|it| &it.max_gpus),
                max_jobs: cap(|it| &it.group_jobs),
                ..Rule::default()
            };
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
            let (rule, first) = (self.user_rule(chosen), all.iter().map(|it| account(it)).min().unwrap_or_default());
            for other in all.iter().filter(|other| self.user_rule(other) != rule) {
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

    fn user_rule(&self, user: &TreeNode) -> Rule {
        let jobs_each = user.jobs_each.or_else(|| user.above.iter().find_map(|&above| self.accounts[above].jobs_each));
        Rule {
            shares: Some(user.shares.min(MAX_SHARES) as u32).filter(|shares| *shares > 1),
            max_gpus: user.max_gpus.as_ref().map(|(max, _)| *max),
            max_jobs: jobs_each.into_iter().chain(user.group_jobs.as_ref().map(|(max, _)| *max)).min(),
            ..Rule::default()
        }
    }
}

impl TreeNode {
    fn read(head: Pair, above: Vec<usize>, pairs: &mut Pairs, plan: &mut ImportPlan) -> Result<Self> {
        let mut max_gpus = None;
        for pair in pairs.take("GrpTRES").iter() {
            for item in pair.items() {
                match item.to_lowercase().strip_prefix("gres/gpu=") {
                    Some(count) => max_gpus = cap(pair.with_value(count))?.map(|(max, _)| (max, pair.with_value(item))),
                    None => plan.leave_out(&pair.with_value(item), ONLY_LIMITS),
                }
            }
        }
        Ok(Self {
            shares: pairs.take("Fairshare").map_or(Ok(1), |pair| shares(&pair, plan))? as f64,
            max_gpus,
            group_jobs: pairs.take("GrpJobs").map_or(Ok(None), cap)?,
            jobs_each: pairs.take("MaxJobs").map_or(Ok(None), cap)?.map(|(max, _)| max),
            default_account: pairs.take("DefaultAccount"),
            head,
            above,
        })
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

/// Slurm writes "no limit" as -1, or as the largest number of 32 or 64 bits.
fn cap(pair: Pair) -> Result<Option<(u32, Pair)>> {
    let max = if pair.has_value("-1") { u64::MAX } else { pair.number()? };
    Ok(u32::try_from(max).ok().filter(|max| *max < u32::MAX - 1).map(|max| (max, pair)))
}

fn leave_out(pair: &Pair, of: &Pair, plan: &mut ImportPlan) {
    let key = pair.key.to_lowercase();
    let reason = match key.trim_end_matches(['+', '-']) {
        "description" | "organization" | "comment" => "Peerq keeps no description of an account".into(),
        "adminlevel" if of.has_value(ROOT) => return,
        "adminlevel" | "coordinator" => format!("`peerq set admin {}` would give all of an admin's rights", of.value),
        "qos" | "defaultqos" => "a QOS lists its own users; see `peerq set qos`".into(),
        "partition" => "the user's shares and limits apply in every partition".into(),
        "maxwalldurationperjob" | "maxwall" => "only a partition or a QOS has a max_time".into(),
        _ if key.starts_with("max") || key.starts_with("grp") => ONLY_LIMITS.into(),
        _ => String::from(NO_SUCH_SETTING),
    };
    plan.leave_out(pair, reason);
}
