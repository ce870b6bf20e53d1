//! Rules as admins write them: `key=value` words on a command line, or the tables of a TOML file.

use std::{collections::BTreeMap, time::Duration};

use peerq_model::{
    EVERY, Error, Result, Rule, RuleKind, limits,
    text::{hours_text, size_text},
};

use crate::units::{expand_hosts, parse_duration, parse_size_mib, parse_time_limit};

pub fn keys(kind: RuleKind) -> &'static [&'static str] {
    match kind {
        RuleKind::Partition => &[
            "nodes",
            "users",
            "default",
            "priority",
            "preemptible",
            "max_time",
            "default_time",
            "default_cpus",
            "default_mem",
            "max_gpus",
            "max_jobs",
            "max_cpus",
            "max_mem",
            "max_waiting",
        ],
        RuleKind::Qos => &[
            "users",
            "default",
            "priority",
            "preemptible",
            "max_time",
            "default_time",
            "max_gpus",
            "max_jobs",
            "max_cpus",
            "max_mem",
            "max_waiting",
        ],
        RuleKind::Account => &[
            "users",
            "default",
            "shares",
            "max_gpus",
            "max_jobs",
            "max_cpus",
            "max_mem",
            "max_waiting",
            "gpu_hours",
            "period",
        ],
        RuleKind::User => {
            &["shares", "max_gpus", "max_jobs", "max_cpus", "max_mem", "max_waiting", "gpu_hours", "period"]
        }
        RuleKind::Node => &["features"],
        RuleKind::Gpu => &["weight"],
        RuleKind::FairShare => &["half_life", "head_start"],
    }
}

/// The rules that one written name stands for: a node's may be a range, as in `gpu[1-4]`.
pub fn names(kind: RuleKind, name: &str) -> Result<Vec<String>> {
    let names = match kind {
        RuleKind::Node => expand_hosts(&name.to_lowercase())?,
        RuleKind::User => vec![name.into()],
        _ => vec![name.to_lowercase()],
    };
    names.iter().try_for_each(|name| check_name(kind, name)).map(|()| names)
}

/// The value `none` clears the key.
pub fn set(rule: &mut Rule, kind: RuleKind, key: &str, value: &str) -> Result<()> {
    let (key, value) = (key.trim().to_lowercase().replace('-', "_"), value.trim());
    if !keys(kind).contains(&key.as_str()) {
        return Err(Error::invalid(format!(
            "{} has no key {key:?}; its keys are {}",
            kind.word(),
            keys(kind).join(", ")
        )));
    }
    // A variable that is not set, or a lookup that failed, must not lift a limit or open a rule to every user and node.
    if value.chars().all(|letter| letter.is_whitespace() || ",[]\"'".contains(letter)) {
        let remedy = format!("{key}=none if you mean to clear it, or leave the key out of a file");
        return Err(Error::invalid(format!("{key} has no value")).remedy(remedy));
    }
    let given = Some(value).filter(|value| !value.eq_ignore_ascii_case("none"));
    let mut assign = || -> Result<()> {
        let words = || {
            given.unwrap_or_default().split(',').map(str::trim).filter(|it| !it.is_empty()).map(Into::into).collect()
        };
        let (time, flag) = (|| given.map(parse_time_limit).transpose(), || given.map_or(Ok(false), parse_flag));
        let count =
            |min: u32| given.map(|text| parse_within(text, min.into(), 1_000_000).map(|it| it as u32)).transpose();
        match key.as_str() {
            "nodes" => rule.nodes = given.map_or(Ok(Vec::new()), expand_hosts)?,
            "users" => rule.users = words(),
            "features" => rule.features = words(),
            "default" => rule.is_default = flag()?,
            "preemptible" => rule.preemptible = flag()?,
            "priority" => rule.priority = given.map_or(Ok(0), |text| parse_within(text, -1000, 1000))? as i16,
            "max_time" => rule.max_time = time()?,
            "default_time" => rule.default_time = time()?,
            "half_life" => rule.half_life = time()?,
            "head_start" => rule.head_start = time()?,
            "default_cpus" => rule.default_cpus = count(1)?,
            "default_mem" => rule.default_mem_mib = given.map(parse_size_mib).transpose()?,
            "max_gpus" => rule.max_gpus = count(0)?,
            "max_jobs" => rule.max_jobs = count(0)?,
            "max_cpus" => rule.max_cpus = count(0)?,
            "max_mem" => rule.max_mem_mib = given.map(parse_size_mib).transpose()?,
            "max_waiting" => rule.max_waiting = count(0)?,
            "gpu_hours" => rule.gpu_time = given.map(parse_gpu_hours).transpose()?,
            "period" => rule.period = given.map(parse_duration).transpose()?,
            "shares" => rule.shares = count(1)?,
            _ => rule.weight = count(0)?,
        }
        Ok(())
    };
    assign().map_err(|error| error.within(format_args!("{key} cannot be {value:?}")))
}

/// A list as [`set`] reads it. The comma keeps a lone name of `none` from clearing the key.
pub fn list_text(names: &[String]) -> String {
    let text = names.join(",");
    if text.trim().eq_ignore_ascii_case("none") { text + "," } else { text }
}

/// The keys that are set, with values that [`set`] reads back.
pub fn fields(rule: &Rule) -> BTreeMap<String, String> {
    let list = |names: &[String]| (!names.is_empty()).then(|| list_text(names));
    let time = |time: Option<Duration>| time.map(|time| exact_time(time.as_secs()));
    let number = |number: Option<u32>| number.map(|number| number.to_string());
    let all = [
        ("nodes", list(&rule.nodes)),
        ("users", list(&rule.users)),
        ("features", list(&rule.features)),
        ("default", rule.is_default.then(|| "true".into())),
        ("preemptible", rule.preemptible.then(|| "true".into())),
        ("priority", (rule.priority != 0).then(|| rule.priority.to_string())),
        ("max_time", time(rule.max_time)),
        ("default_time", time(rule.default_time)),
        ("half_life", time(rule.half_life)),
        ("head_start", time(rule.head_start)),
        ("default_cpus", number(rule.default_cpus)),
        ("default_mem", rule.default_mem_mib.map(exact_size)),
        ("max_gpus", number(rule.max_gpus)),
        ("max_jobs", number(rule.max_jobs)),
        ("max_cpus", number(rule.max_cpus)),
        ("max_mem", rule.max_mem_mib.map(exact_size)),
        ("max_waiting", number(rule.max_waiting)),
        ("gpu_hours", rule.gpu_time.map(|time| hours_text(time.as_millis() as u64))),
        ("period", time(rule.period)),
        ("shares", number(rule.shares)),
        ("weight", number(rule.weight)),
    ];
    all.into_iter().filter_map(|(key, value)| Some((key.into(), value?))).collect()
}

/// Unlike `duration_text`, this does not round.
pub fn exact_time(seconds: u64) -> String {
    if seconds == 0 {
        return "0s".into();
    }
    let parts = [(seconds / 86_400, 'd'), (seconds / 3600 % 24, 'h'), (seconds / 60 % 60, 'm'), (seconds % 60, 's')];
    parts.iter().filter(|(count, _)| *count > 0).map(|(count, unit)| format!("{count}{unit}")).collect()
}

fn exact_size(mib: u64) -> String {
    Some(size_text(mib)).filter(|text| parse_size_mib(text) == Ok(mib)).unwrap_or(format!("{mib}M"))
}

/// Checks that a rule's keys agree with each other, and that it is not too large.
pub fn check(kind: RuleKind, name: &str, rule: &Rule) -> Result<()> {
    check_name(kind, name)?;
    let names = || rule.nodes.iter().chain(&rule.users).chain(&rule.features);
    let cause = if names().count() > limits::RULE_NAMES || names().any(|name| name.len() > limits::NODE_NAME_BYTES) {
        format!("a rule lists at most {} names, of {} bytes each", limits::RULE_NAMES, limits::NODE_NAME_BYTES)
    } else if name == "@" || rule.users.iter().any(|user| user == "@") {
        "@ must be followed by the name of a group".into()
    } else if rule.features.iter().any(|feature| feature.contains(['&', '|'])) {
        "a feature's name cannot contain & or |".into()
    } else if rule.default_time.zip(rule.max_time).is_some_and(|(default, max)| default > max) {
        "default_time is over max_time".into()
    } else if rule.gpu_time.is_some() != rule.period.is_some() {
        let remedy = "both, as in gpu_hours=500 period=30d, or none for both";
        return Err(Error::invalid("a budget needs both gpu_hours and a period").remedy(remedy));
    } else if rule.default_cpus.is_some_and(|cpus| cpus > limits::CPUS) {
        format!("default_cpus is over {}", limits::CPUS)
    } else {
        return Ok(());
    };
    Err(Error::invalid(cause))
}

fn check_name(kind: RuleKind, name: &str) -> Result<()> {
    let is_plain = name.chars().all(|letter| letter.is_alphanumeric() || "-_.@".contains(letter));
    let may_be_every = matches!(kind, RuleKind::User | RuleKind::Gpu | RuleKind::FairShare);
    if (is_plain && (1..=limits::NODE_NAME_BYTES).contains(&name.len())) || (may_be_every && name == EVERY) {
        return Ok(());
    }
    Err(Error::invalid(format!(
        "{name:?} is not a valid name; use up to {} letters, digits, '-', '_' and '.'",
        limits::NODE_NAME_BYTES
    )))
}

/// To a thousandth of an hour.
fn parse_gpu_hours(text: &str) -> Result<Duration> {
    let hours = text.parse::<f64>().ok().filter(|hours| (0.001..=limits::BUDGET_HOURS).contains(hours));
    let wrong = || Error::invalid(format!("give a number from 0.001 to {}", limits::BUDGET_HOURS));
    Ok(Duration::from_millis((hours.ok_or_else(wrong)? * 1000.0).round() as u64 * 3600))
}

fn parse_flag(text: &str) -> Result<bool> {
    match text.to_lowercase().as_str() {
        "true" | "yes" => Ok(true),
        "false" | "no" => Ok(false),
        _ => Err(Error::invalid("give true or false")),
    }
}

fn parse_within(text: &str, min: i64, max: i64) -> Result<i64> {
    text.parse()
        .ok()
        .filter(|number| (min..=max).contains(number))
        .ok_or_else(|| Error::invalid(format!("give a whole number from {min} to {max}")))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn only_none_opens_a_rule(key in "users|nodes", value in "[\\[\\], \"'\u{a0}a]{0,4}") {
            let mut rule = Rule { users: vec!["ada".into()], nodes: vec!["a".into()], ..Rule::default() };
            let result = set(&mut rule, RuleKind::Partition, &key, &value);
            prop_assert!(!rule.users.is_empty() && !rule.nodes.is_empty());
            prop_assert!(value.contains('a') || result.is_err());
        }

        #[test]
        fn a_bad_value_changes_nothing_and_a_good_one_reads_back(
            kind in prop::sample::select(&RuleKind::ALL[..]),
            pairs in prop::collection::vec((any::<prop::sample::Index>(), "[0-9]{1,4}[hG]?|[0-9]{1,9}\\.[0-9]{1,4}|nan|true|none,?|a\\[1-3\\],b|-5|[ -~é]{0,5}"), 0..8),
        ) {
            let mut rule = Rule::default();
            for (key, value) in pairs {
                let before = rule.clone();
                prop_assert!(set(&mut rule, kind, keys(kind)[key.index(keys(kind).len())], &value).is_ok() || rule == before);
            }
            let mut again = Rule::default();
            fields(&rule).iter().for_each(|(key, value)| set(&mut again, kind, key, value).unwrap());
            prop_assert_eq!(again, rule);
        }
    }
}
