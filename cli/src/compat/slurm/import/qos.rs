//! The QOS of a dump, as rules. In Slurm a user lists their QOS, and in Peerq a QOS lists its users.

use std::collections::BTreeSet;

use peerq_api::units::parse_time_limit;
use peerq_model::{Result, Rule, RuleKind, limits::PRIORITY};

use super::{
    dump::DumpEntry,
    limits::{self, ONLY_LIMITS},
    plan::{ImportPlan, NO_SUCH_SETTING},
    source::Pair,
};

/// Who may use which QOS, by their names in lower case.
#[derive(Default)]
pub struct Access<'a> {
    /// One for each of a user's associations.
    pub users: Vec<(&'a str, &'a BTreeSet<String>)>,
    pub of_cluster: BTreeSet<String>,
    pub default: Option<&'a Pair>,
}

/// A list replaces the parent's, unless its names begin with `+` or `-`.
pub fn allowed(list: Option<Pair>, parents: &BTreeSet<String>) -> BTreeSet<String> {
    let Some(list) = list else { return parents.clone() };
    let items = Vec::from_iter(list.items().map(str::to_lowercase));
    let mut allowed =
        if items.iter().any(|item| item.starts_with(['+', '-'])) { parents.clone() } else { BTreeSet::new() };
    for item in items {
        match item.strip_prefix('-') {
            Some(name) => allowed.remove(name),
            None => allowed.insert(item.trim_start_matches('+').into()),
        };
    }
    allowed
}

pub fn translate(entries: Vec<DumpEntry>, access: &Access, plan: &mut ImportPlan) -> Result<()> {
    let priority = |entry: &DumpEntry| entry.pairs.get("Priority").map_or(Ok(0), Pair::number);
    let priorities = entries.iter().map(priority).chain([Ok(0)]).collect::<Result<BTreeSet<u64>>>()?;
    for DumpEntry { head, mut pairs } in entries {
        let name = head.value.to_lowercase();
        let is_default = access.default.map_or(name == "normal", |default| default.has_value(&name));
        let mut rule = Rule { users: users(&head, access, plan), is_default, ..Rule::default() };
        if let Some(pair) = pairs.take("Priority") {
            rule.priority = priorities.range(..pair.number()?).count().min(*PRIORITY.end() as usize) as i16;
            if rule.priority > 0 {
                plan.adapt(
                    &pair,
                    format!("it becomes tier {}, which age and fair share do not outweigh", rule.priority),
                );
            }
        }
        if let Some(pair) = pairs.take("MaxWallDurationPerJob").filter(|pair| !pair.has_value("-1")) {
            rule.max_time = Some(parse_time_limit(&pair.value).map_err(|error| pair.invalid(error))?);
        }
        let caps = limits::take_caps(&mut pairs, ["MaxJobsPU", "MaxSubmitJobsPU", "MaxTRESPerUser"], plan)?;
        for pair in &pairs.0 {
            let key = pair.key.to_lowercase();
            let reason = match &*key {
                "description" => "Peerq keeps no description of a QOS",
                _ if key.starts_with("preempt") => "make a QOS preemptible with `peerq set qos`",
                _ if key.starts_with("grp") => "a QOS limits each of its users, and not their sum",
                _ if key.starts_with("max") => ONLY_LIMITS,
                _ => NO_SUCH_SETTING,
            };
            plan.leave_out(pair, reason);
        }
        plan.add(RuleKind::Qos, &name, limits::limited(rule, &caps), &head.location)?;
    }
    Ok(())
}

/// A QOS that Slurm keeps for some users never becomes open to all.
fn users(qos: &Pair, access: &Access, plan: &mut ImportPlan) -> Vec<String> {
    let name = qos.value.to_lowercase();
    let (allowed, others): (Vec<_>, Vec<_>) = access.users.iter().partition(|(_, names)| names.contains(&name));
    let users = BTreeSet::from_iter(allowed.into_iter().map(|(user, _): &(&str, _)| user.to_string()));
    if others.is_empty() && access.of_cluster.contains(&name) {
        Vec::new()
    } else if users.is_empty() {
        plan.adapt(qos, "no user of the dump has it, so only root may use it, until `peerq set qos NAME users=...`");
        vec!["root".into()]
    } else {
        users.into_iter().collect()
    }
}
