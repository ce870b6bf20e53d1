//! Settles a new job's partition, QOS and account, and refuses one that their rules would never let run.

use std::time::Duration;

use super::{Caps, Resource, duration_text, listed};
use crate::{
    Settings,
    model::{Class, Error, Rule, RuleKind},
};

/// Fills in the defaults. Where a cluster has no rule of a kind, a name of that kind changes nothing and is dropped.
pub fn settle(class: &mut Class, settings: &Settings) -> Result<(), Error> {
    let user = class.payer.user.clone();
    for (kind, name) in [
        (RuleKind::Partition, &mut class.partition),
        (RuleKind::Qos, &mut class.qos),
        (RuleKind::Account, &mut class.payer.account),
    ] {
        *name = choose(kind, name.as_deref(), &user, settings)?.map(Into::into);
    }
    for (_, _, rule) in rules_of(&class.clone(), settings) {
        class.time_limit = class.time_limit.or(rule.default_time);
        class.needs.cpus = class.needs.cpus.or(rule.default_cpus);
        class.needs.mem_mib = class.needs.mem_mib.or(rule.default_mem_mib.filter(|_| class.needs.mem_rate.is_none()));
        class.preemptible |= rule.preemptible;
    }
    class.time_limit = class.time_limit.or(rules_of(class, settings).filter_map(|(.., rule)| rule.max_time).min());
    check_time_limit(class, class.time_limit, settings)?;
    check_caps(class, settings)
}

pub fn check_caps(class: &Class, settings: &Settings) -> Result<(), Error> {
    Caps::unused(settings).check(class).map_err(|cap| {
        let asked = match cap.resource {
            Resource::Jobs => String::new(),
            resource => format!("it needs {}, and ", resource.text(resource.of(class))),
        };
        Error::invalid(format!("this job could never start: {asked}{cap}")).remedy("ask for less, or ask an admin")
    })
}

pub fn check_time_limit(class: &Class, limit: Option<Duration>, settings: &Settings) -> Result<(), Error> {
    let limits = rules_of(class, settings).filter_map(|(kind, name, rule)| Some((rule.max_time?, kind, name)));
    let Some((most, kind, name)) = limits.min().filter(|(most, ..)| limit.is_none_or(|limit| limit > *most)) else {
        return Ok(());
    };
    let (asked, most) =
        (limit.map_or("no time limit".into(), |it| duration_text(it.as_secs())), duration_text(most.as_secs()));
    let cause = format!("the job asks for {asked}, and {} {name} allows {most}", kind.word());
    Err(Error::invalid(cause).remedy(format!("--time {most} or less")))
}

fn rules_of<'a>(class: &'a Class, settings: &'a Settings) -> impl Iterator<Item = (RuleKind, &'a str, &'a Rule)> {
    let named = [(RuleKind::Qos, &class.qos), (RuleKind::Partition, &class.partition)];
    named.into_iter().filter_map(|(kind, name)| Some((kind, name.as_deref()?, settings.rule(kind, name.as_deref())?)))
}

fn choose<'a>(
    kind: RuleKind,
    name: Option<&str>,
    user: &str,
    settings: &'a Settings,
) -> Result<Option<&'a str>, Error> {
    let (rules, word) = (settings.rules(kind), kind.word());
    let open = || rules.iter().filter(|(_, rule)| settings.admits(rule, user)).map(|(name, _)| name.as_str());
    let remedy = || {
        if open().next().is_some() { format!("--{word} with one of {}", listed(open())) } else { "ask an admin".into() }
    };
    let Some(name) = name.filter(|_| !rules.is_empty()) else {
        let own = || {
            rules
                .iter()
                .find(|(_, rule)| !rule.users.is_empty() && settings.admits(rule, user))
                .map(|(name, _)| name.as_str())
        };
        return match kind {
            RuleKind::Account => Ok(own().or(settings.default_rule(kind, user))),
            // With no partition a job would escape the limits and user lists of them all.
            RuleKind::Partition if !rules.is_empty() => match (settings.default_rule(kind, user), open().count()) {
                (Some(default), _) => Ok(Some(default)),
                (None, 1) => Ok(open().next()),
                (None, _) => Err(Error::invalid(format!("{user} has no default partition")).remedy(remedy())),
            },
            _ => Ok(settings.default_rule(kind, user)),
        };
    };
    match rules.iter().find(|(known, _)| known.eq_ignore_ascii_case(name)) {
        Some((name, rule)) if settings.admits(rule, user) => Ok(Some(name)),
        Some(_) => Err(Error::denied(format!("{user} may not use {word} {name}")).remedy(remedy())),
        None => Err(Error::not_found(format!("there is no {word} {name:?}")).remedy(remedy())),
    }
}
