//! The records of a slurm.conf, as partitions, node features and weights.

use std::{
    collections::{BTreeMap, BTreeSet},
    process::Command,
    time::Duration,
};

use itertools::Itertools;
use nix::unistd::Group;
use peerq_api::units::{expand_hosts, parse_size_mib, parse_time_limit};
use peerq_model::{EVERY, Result, Rule, RuleKind, limits};

use super::{
    accounts::Members,
    plan::{ImportPlan, NO_SUCH_SETTING},
    source::{Pair, Pairs},
};
use crate::compat::common::reject;

const MAX_NODES: usize = 100_000;
const CLOSED: &str = "only root may use the partition, until `peerq set partition NAME users=...`";

/// A node's, a node set's or a partition's line, after the defaults before it.
type Record = (Pair, Pairs);

#[derive(Default)]
struct Conf {
    general: Pairs,
    /// With their features.
    nodes: BTreeMap<String, Vec<String>>,
    node_sets: Vec<Record>,
    partitions: Vec<Record>,
}

pub fn translate(records: Vec<Pairs>, members: &Members, plan: &mut ImportPlan) -> Result<()> {
    let mut conf = Conf::from_records(records, plan)?;
    let partitions = std::mem::take(&mut conf.partitions);
    let tiers = partitions.iter().map(|(_, pairs)| tier(pairs)).collect::<Result<BTreeSet<_>>>()?;
    let is_default = |(_, pairs): &Record| pairs.get("Default").is_some_and(is_yes);
    let default = partitions.iter().rposition(is_default);
    let (mut weights, memory) = (BTreeMap::new(), conf.general.take("DefMemPerNode"));
    let by_partition = conf.general.get("PreemptType").is_some_and(|it| it.has_value("preempt/partition_prio"));
    let preemption = by_partition.then(|| conf.general.take("PreemptType").and(conf.general.take("PreemptMode")));
    for (index, (name, mut pairs)) in partitions.into_iter().enumerate() {
        let Some(nodes) = conf.nodes_of(pairs.take("Nodes"))? else {
            plan.leave_out(&name, "it has no nodes");
            continue;
        };
        let mut rule = Rule { nodes, is_default: default == Some(index), ..Rule::default() };
        if let Some(pair) = pairs.take("Default").filter(|pair| is_yes(pair) && !rule.is_default) {
            plan.leave_out(&pair, "a later partition is the default");
        }
        read_limits(&mut rule, &mut pairs, memory.as_ref(), plan)?;
        read_access(&mut rule, &mut pairs, members, plan);
        let own_tier = read_priority(&mut rule, &mut pairs, &tiers, plan)?;
        if let Some(general) = &preemption {
            let mode = pairs.take("PreemptMode").or(general.clone());
            let yields = |mode: &Pair| mode.items().any(|it| !["off", "gang"].contains(&&*it.to_lowercase()));
            if let Some(mode) = mode.filter(|mode| yields(mode) && tiers.last() > Some(&own_tier)) {
                plan.adapt(&mode, "a preempted job is suspended where that frees enough, and else requeued");
                rule.preemptible = true;
            }
        }
        pairs.take("TRESBillingWeights").map_or(Ok(()), |pair| read_weights(&pair, &mut weights, plan))?;
        pairs.0.iter().for_each(|pair| plan.leave_out(pair, omission_reason(pair)));
        plan.add(RuleKind::Partition, &name.value, rule, &name.location)?;
    }
    if let Some(pair) = conf.general.take("PriorityDecayHalfLife") {
        match time(&pair)? {
            None => plan.leave_out(&pair, "usage always decays"),
            half_life => plan.add(RuleKind::FairShare, EVERY, Rule { half_life, ..Rule::default() }, &pair.location)?,
        }
    }
    conf.general.0.iter().for_each(|pair| plan.leave_out(pair, omission_reason(pair)));
    Ok(())
}

impl Conf {
    fn from_records(records: Vec<Pairs>, plan: &mut ImportPlan) -> Result<Self> {
        let (mut conf, mut defaults) = (Self::default(), BTreeMap::<String, Pairs>::new());
        for Pairs(mut pairs) in records {
            let kind = pairs[0].key.to_lowercase();
            if !["nodename", "nodeset", "partitionname"].contains(&&*kind) {
                conf.general.0.extend(pairs);
                continue;
            }
            let (name, defaults) = (pairs.remove(0), defaults.entry(kind).or_default());
            let inherited = defaults.0.iter().filter(|old| !pairs.iter().any(|new| new.has_key(&old.key)));
            let pairs = Pairs(inherited.chain(&pairs).cloned().collect());
            match () {
                _ if name.has_value("default") => *defaults = pairs,
                _ if name.has_key("NodeName") => conf.add_nodes(&name, pairs, plan)?,
                _ if name.has_key("NodeSet") => {
                    let others = pairs.0.iter().filter(|pair| !pair.has_key("Nodes") && !pair.has_key("Feature"));
                    others.for_each(|pair| plan.leave_out(pair, NO_SUCH_SETTING));
                    conf.node_sets.push((name, pairs));
                }
                _ => conf.partitions.push((name, pairs)),
            }
        }
        Ok(conf)
    }

    fn add_nodes(&mut self, names: &Pair, mut pairs: Pairs, plan: &mut ImportPlan) -> Result<()> {
        // Of the two spellings, the line's own must win over a default's.
        let listed = pairs.0.extract_if(.., |pair| pair.has_key("Feature") || pair.has_key("Features")).last();
        let features: Vec<String> = listed.iter().flat_map(Pair::items).map(Into::into).collect();
        pairs.0.iter().for_each(|pair| plan.leave_out(pair, "each node reports its own hardware, address and state"));
        for name in expand_hosts(&names.value).map_err(|error| names.invalid(error))? {
            if !features.is_empty() {
                let rule = Rule { features: features.clone(), ..Rule::default() };
                plan.add(RuleKind::Node, &name, rule, &names.location)?;
            }
            self.nodes.insert(name, features.clone());
        }
        if self.nodes.len() > MAX_NODES {
            reject!("{}: an import takes at most {MAX_NODES} nodes", names.location);
        }
        Ok(())
    }

    /// `None` for no node, since an empty list is all of them.
    fn nodes_of(&self, list: Option<Pair>) -> Result<Option<Vec<String>>> {
        let Some(list) = list else { return Ok(None) };
        let expand = |pair: &Pair| expand_hosts(&pair.value).map_err(|error| pair.invalid(error));
        let mut nodes = Vec::new();
        for name in expand(&list)? {
            let Some((_, set)) = self.node_sets.iter().find(|(set, _)| set.value == name) else {
                nodes.push(name);
                continue;
            };
            nodes.extend(set.get("Nodes").map_or(Ok(Vec::new()), expand)?);
            let has_feature = |has: &[String]| set.get("Feature").is_some_and(|it| has.contains(&it.value));
            nodes.extend(self.nodes.iter().filter(|(_, has)| has_feature(has)).map(|(name, _)| name.clone()));
        }
        let is_all = nodes.iter().any(|name| name.eq_ignore_ascii_case("all"));
        Ok(if is_all { Some(Vec::new()) } else { (!nodes.is_empty()).then(|| nodes.into_iter().unique().collect()) })
    }
}

fn read_limits(rule: &mut Rule, pairs: &mut Pairs, general_memory: Option<&Pair>, plan: &mut ImportPlan) -> Result<()> {
    rule.max_time = pairs.take("MaxTime").map_or(Ok(None), |pair| time(&pair))?;
    if let Some(pair) = pairs.take("DefaultTime") {
        match time(&pair)? {
            time if rule.max_time.is_some() && time > rule.max_time => plan.leave_out(&pair, "it is over MaxTime"),
            time => rule.default_time = time,
        }
    }
    let has_rate = pairs.get("DefMemPerCPU").or(pairs.get("DefMemPerGPU")).is_some();
    match pairs.take("DefMemPerNode").as_ref().or(general_memory.filter(|_| !has_rate)) {
        Some(pair) if pair.has_value("0") || pair.has_value("unlimited") => plan.leave_out(pair, omission_reason(pair)),
        Some(pair) => rule.default_mem_mib = Some(parse_size_mib(&pair.value).map_err(|error| pair.invalid(error))?),
        None => {}
    }
    if let Some(state) = pairs.take("State").filter(|state| !state.has_value("up")) {
        plan.adapt(&state, "the partition refuses jobs, until `peerq set partition NAME max_jobs=none`");
        rule.max_jobs = Some(0);
    }
    Ok(())
}

/// A partition that Slurm keeps for some users never becomes open to all.
fn read_access(rule: &mut Rule, pairs: &mut Pairs, members: &Members, plan: &mut ImportPlan) {
    let mut lists: Vec<BTreeSet<String>> = Vec::new();
    let of_accounts = |pair: &Pair| -> BTreeSet<String> {
        pair.items().filter_map(|account| members.get(&account.to_lowercase())).flatten().cloned().collect()
    };
    let (allowed, denied) = (pairs.take("AllowAccounts").filter(|it| !it.has_value("all")), pairs.take("DenyAccounts"));
    let is_by_account = allowed.is_some() || denied.is_some();
    let mut restrict = |pair: &Pair, users: BTreeSet<String>, source: &str| {
        match users.len() {
            0 => plan.adapt(pair, format!("it admits no user of {source}, so {CLOSED}")),
            _ => plan.adapt(pair, format!("it becomes a fixed list of users, taken from {source}")),
        }
        lists.push(users);
    };
    match (allowed, denied) {
        (Some(pair), _) => restrict(&pair, of_accounts(&pair), "a dump imported with this file"),
        (None, Some(pair)) => {
            let users = &members.values().flatten().cloned().collect::<BTreeSet<_>>() - &of_accounts(&pair);
            restrict(&pair, users, "a dump imported with this file")
        }
        (None, None) => {}
    }
    match pairs.take("AllowGroups").filter(|it| !it.has_value("all")) {
        // A rule cannot say that its users must be in both an account and a group.
        Some(pair) if is_by_account => restrict(&pair, users_in_groups(&pair), "this machine's current groups"),
        Some(pair) => lists.push(pair.items().map(|group| format!("@{group}")).collect()),
        None => {}
    }
    for pair in ["RootOnly", "ReqResv"].into_iter().filter_map(|key| pairs.take(key)).filter(is_yes) {
        plan.adapt(&pair, CLOSED);
        lists.push(BTreeSet::new());
    }
    if let Some(users) = lists.into_iter().reduce(|one, other| &one & &other) {
        rule.users = if users.is_empty() { vec!["root".into()] } else { users.into_iter().collect() };
    }
}

fn users_in_groups(names: &Pair) -> BTreeSet<String> {
    let groups: Vec<Group> = names.items().filter_map(|name| Group::from_name(name).ok()?).collect();
    // A group does not list those whose primary group it is.
    let accounts = Command::new("getent").arg("passwd").output().map(|output| output.stdout).unwrap_or_default();
    let primary = |line: &str| {
        let fields: Vec<&str> = line.split(':').collect();
        groups.iter().any(|group| fields.get(3) == Some(&&*group.gid.to_string())).then(|| fields[0].to_string())
    };
    let listed = groups.iter().flat_map(|group| group.mem.clone());
    String::from_utf8_lossy(&accounts).lines().filter_map(primary).chain(listed).collect()
}

fn tier(pairs: &Pairs) -> Result<u64> {
    pairs.get("PriorityTier").or(pairs.get("Priority")).map_or(Ok(1), Pair::number)
}

/// Returns its tier.
fn read_priority(rule: &mut Rule, pairs: &mut Pairs, tiers: &BTreeSet<u64>, plan: &mut ImportPlan) -> Result<u64> {
    let (own, max) = (tier(pairs)?, *limits::PRIORITY.end());
    let stated = [pairs.take("PriorityTier"), pairs.take("Priority")];
    if tiers.last().is_some_and(|highest| *highest > max as u64) {
        rule.priority = tiers.range(..own).count().min(max as usize) as i16;
        let how = format!("the highest priority is {max}, so only the order of the tiers is kept");
        stated.iter().flatten().for_each(|pair| plan.adapt(pair, &how));
    } else if tiers.len() > 1 {
        rule.priority = own as i16;
    }
    Ok(own)
}

fn read_weights(pair: &Pair, known: &mut BTreeMap<String, u32>, plan: &mut ImportPlan) -> Result<()> {
    let weight =
        |text: &str| text.parse().ok().filter(|it: &f64| it.is_finite()).ok_or(pair.invalid("a weight is a number"));
    let value = pair.value.to_lowercase();
    let of_core = value.split(',').find_map(|item| item.trim().strip_prefix("cpu=")).map_or(Ok(0.0), weight)?;
    for item in pair.items() {
        let (lower, setting) = (item.to_lowercase(), pair.with_value(item));
        let Some((kind, text)) = lower.strip_prefix("gres/gpu").and_then(|rest| rest.split_once('=')) else {
            if !lower.starts_with("cpu=") {
                plan.leave_out(&setting, "usage counts only cores and GPUs");
            }
            continue;
        };
        let (kind, cores) = (kind.strip_prefix(':').unwrap_or(EVERY), (weight(text)? / of_core).round());
        match known.get(kind) {
            _ if of_core <= 0.0 || cores < 0.0 => plan.leave_out(&setting, "the CPU and GPU weights must be positive"),
            Some(first) if *first == cores as u32 => {}
            Some(_) => plan.leave_out(&setting, "an earlier partition gave this GPU another weight"),
            None => {
                known.insert(kind.into(), cores as u32);
                plan.add(RuleKind::Gpu, kind, Rule { weight: Some(cores as u32), ..Rule::default() }, &pair.location)?;
            }
        }
    }
    Ok(())
}

/// Slurm rounds it up to a minute.
fn time(pair: &Pair) -> Result<Option<Duration>> {
    let is_zero = pair.value.contains('0') && pair.value.chars().all(|it| "0:-".contains(it));
    if is_zero || ["infinite", "unlimited", "none", "-1"].iter().any(|it| pair.has_value(it)) {
        return Ok(None);
    }
    let limit = parse_time_limit(&pair.value).map_err(|error| pair.invalid(error))?;
    Ok(Some(Duration::from_secs(limit.as_secs().next_multiple_of(60))))
}

fn is_yes(pair: &Pair) -> bool {
    ["yes", "true", "up", "1"].iter().any(|it| pair.has_value(it))
}

fn omission_reason(pair: &Pair) -> &'static str {
    match &*pair.key.to_lowercase() {
        "defmempercpu" | "defmempergpu" | "defmempernode" | "defcpupergpu" => {
            "a job that states no size gets its cores' or GPUs' share of the node"
        }
        "qos" | "allowqos" | "denyqos" => "a partition cannot refer to a QOS; give it its own users and limits",
        "maxnodes" | "minnodes" | "maxcpuspernode" | "maxmempercpu" | "maxmempernode" => {
            "a partition limits only run time, and what each user has at once"
        }
        "prolog" | "epilog" => "set hooks in each node's --config file",
        key if key.starts_with("priority") => "jobs are ordered by tier, and then by age and fair share",
        key if key.starts_with("preempt") => "make a partition or a QOS preemptible with `peerq set`",
        _ => NO_SUCH_SETTING,
    }
}
