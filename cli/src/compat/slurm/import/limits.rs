//! Slurm's limits on associations and QOS, as caps and budgets.

use std::time::Duration;

use peerq_api::{
    rules::exact_time,
    units::{parse_size_mib, parse_time_limit},
};
use peerq_model::{DEFAULT_HALF_LIFE, Result, Rule, limits::TIME_LIMIT};

use super::{
    plan::ImportPlan,
    source::{Pair, Pairs},
};

pub const ONLY_LIMITS: &str =
    "Peerq limits only a user's or an account's jobs, GPUs, cores and memory, and their GPU time";
const DAY: u64 = 86_400;

#[derive(Clone, Copy)]
enum Key {
    Jobs,
    Waiting,
    Gpus,
    Cpus,
    Memory,
    GpuMinutes(Duration),
}

#[derive(Clone)]
pub struct Limit {
    key: Key,
    most: u32,
    pub pair: Pair,
}

/// Takes the limits that have these names in Slurm: on running jobs, on submitted jobs, and on resources.
pub fn take_caps(
    pairs: &mut Pairs,
    [jobs, submits, resources]: [&str; 3],
    plan: &mut ImportPlan,
) -> Result<Vec<Limit>> {
    let mut limits = Vec::new();
    for (name, key) in [(jobs, Key::Jobs), (submits, Key::Waiting)] {
        let Some(pair) = pairs.take(name) else { continue };
        let Some(most) = number(&pair)? else { continue };
        if let Key::Waiting = key {
            plan.adapt(&pair, "it becomes max_waiting, which does not count running jobs");
        }
        limits.push(Limit { key, most, pair });
    }
    let keys = [("gres/gpu", Key::Gpus), ("cpu", Key::Cpus), ("mem", Key::Memory)];
    limits.extend(of_resources(pairs.take(resources), &keys, plan)?);
    Ok(limits)
}

pub fn take_budget(pairs: &mut Pairs, period: Duration, plan: &mut ImportPlan) -> Result<Vec<Limit>> {
    let budgets = of_resources(pairs.take("GrpTRESMins"), &[("gres/gpu", Key::GpuMinutes(period))], plan)?;
    let how = format!("it becomes a budget in a rolling period of {}", exact_time(period.as_secs()));
    budgets.iter().filter(|budget| budget.most > 0).for_each(|budget| plan.adapt(&budget.pair, &*how));
    Ok(budgets)
}

/// The period in which Slurm would allow as much use as a limit says: that between its resets, or else the mean life of
/// its decaying usage.
pub fn budget_period(records: &[Pairs]) -> Duration {
    let setting = |key| records.iter().rev().find_map(|pairs| pairs.get(key));
    let resets = [("daily", 1), ("weekly", 7), ("monthly", 30), ("quarterly", 91), ("yearly", 365)];
    let reset = setting("PriorityUsageResetPeriod").and_then(|pair| resets.into_iter().find(|it| pair.has_value(it.0)));
    // A half-life of zero, which does not parse, means that usage never decays.
    let half_life =
        setting("PriorityDecayHalfLife").map_or(Ok(DEFAULT_HALF_LIFE), |pair| parse_time_limit(&pair.value));
    let mean_life = half_life.map(|span| (span.as_secs_f64() / std::f64::consts::LN_2 / DAY as f64).round() as u64);
    let days = reset.map(|(_, days)| days).or(mean_life.ok());
    days.map_or(Duration::MAX, |days| Duration::from_secs(days.max(1) * DAY)).min(*TIME_LIMIT.end())
}

/// Of several limits on one thing, the least counts.
pub fn limited<'a>(mut rule: Rule, limits: impl IntoIterator<Item = &'a Limit>) -> Rule {
    fn lower<T: Ord>(held: &mut Option<T>, most: T) {
        *held = held.take().into_iter().chain([most]).min();
    }
    for &Limit { key, most, .. } in limits {
        match key {
            Key::Jobs => lower(&mut rule.max_jobs, most),
            Key::Waiting => lower(&mut rule.max_waiting, most),
            Key::Gpus => lower(&mut rule.max_gpus, most),
            Key::Cpus => lower(&mut rule.max_cpus, most),
            Key::Memory => lower(&mut rule.max_mem_mib, most.max(1).into()),
            Key::GpuMinutes(_) if most == 0 => lower(&mut rule.max_gpus, 0),
            Key::GpuMinutes(period) => {
                lower(&mut rule.gpu_time, Duration::from_secs(u64::from(most) * 60));
                rule.period = Some(period);
            }
        }
    }
    rule
}

/// Reads a list such as `cpu=100,mem=512G,gres/gpu=16`.
fn of_resources(list: Option<Pair>, keys: &[(&str, Key)], plan: &mut ImportPlan) -> Result<Vec<Limit>> {
    let mut limits = Vec::new();
    for pair in list.iter().flat_map(|list| list.items().map(|item| list.with_value(item))) {
        let (name, amount) = pair.value.split_once('=').unwrap_or_default();
        let Some(&(_, key)) = keys.iter().find(|(known, _)| known.eq_ignore_ascii_case(name)) else {
            plan.leave_out(&pair, ONLY_LIMITS);
            continue;
        };
        let most = match key {
            Key::Memory if amount.ends_with(char::is_alphabetic) => {
                parse_size_mib(amount).map_err(|error| pair.invalid(error))?.try_into().ok()
            }
            _ => number(&pair.with_value(amount))?,
        };
        limits.extend(most.map(|most| Limit { key, most, pair }));
    }
    Ok(limits)
}

/// Slurm writes "no limit" as -1, or as the largest number of 32 or 64 bits.
fn number(pair: &Pair) -> Result<Option<u32>> {
    let most = if pair.has_value("-1") { u64::MAX } else { pair.number()? };
    Ok(u32::try_from(most).ok().filter(|most| *most < u32::MAX - 1))
}

/// The limits of an association's own, and else its parent's.
pub fn inherit(own: Vec<Limit>, parents: &[Limit]) -> Vec<Limit> {
    let is_set =
        |other: &&Limit| own.iter().any(|it| std::mem::discriminant(&it.key) == std::mem::discriminant(&other.key));
    parents.iter().filter(|it| !is_set(it)).chain(&own).cloned().collect()
}
