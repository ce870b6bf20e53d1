//! Admins' changes to the cluster's settings and to its rules: partitions, limits and shares.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use peerq_api::{
    RuleEdit,
    history::Incomplete,
    request::{EditRules, Set},
    rules,
};
use peerq_gossip::WallTime;
use peerq_model::{
    EVERY, Error, Result, Rule, RuleKind, Setting, group_name, limits,
    text::{counted, duration_text, listed},
};
use peerq_placement::{Input, Settings};

use super::{
    admin::Admin,
    rule_warnings::{self, EditedRules},
};
use crate::{cluster::Groups, history::History};

/// A record that a new retention would delete within this time counts as deleted by it. Otherwise a retention of a
/// minute would pass unasked whenever the last job had only just ended.
const DELETION_HORIZON: Duration = Duration::from_secs(600);
const CATCH_UP_LIMIT: Duration = Duration::from_secs(5);

pub async fn set(
    admin: &Admin<'_>,
    history: &History,
    groups: &Groups,
    Set { setting, is_confirmed }: Set,
) -> Result<Vec<String>> {
    edit(
        admin,
        history,
        groups,
        EditRules { edits: Vec::new(), settings: vec![setting], is_confirmed, is_dry_run: false },
    )
    .await
}

/// All is checked before anything is written, and all is written in one commit.
pub async fn edit(admin: &Admin<'_>, history: &History, groups: &Groups, request: EditRules) -> Result<Vec<String>> {
    let EditRules { edits, mut settings, is_confirmed, is_dry_run } = request;
    settings.iter().try_for_each(check)?;
    let edited = || admin.core.read(|peer| apply_all(&peer.gossip().state().settings, &edits));
    let rules = edited()?;
    let people = named_people(&rules, &settings);
    let named_groups = Vec::from_iter(people.iter().filter_map(|name| group_name(name)).map(String::from));
    admin.core.read(|peer| check_group_count(&peer.gossip().state().settings, &named_groups))?;
    let mut remarks = rule_warnings::find(admin.core, &rules, people).await;
    let retention =
        settings.iter().rev().find_map(|it| if let Setting::Retention(span) = it { Some(*span) } else { None });
    if let Some(span) = retention {
        if span >= admin.core.read(|peer| peer.gossip().state().settings.retention()) {
            settings.insert(0, Setting::ExpiredBefore(expired_so_far(admin, history).await?));
        } else if let Some(records) = deleted_by(history, span).await {
            let span = duration_text(span.as_secs());
            if !is_confirmed && !is_dry_run {
                let remedy =
                    "a longer one (m is minutes, and a month is 30d), or again with --yes to delete them for good";
                let cause = format!("a retention of {span} would delete {records}; nothing was changed");
                return Err(Error::invalid(cause).remedy(remedy));
            }
            remarks.push(format!(
                "a retention of {span} {} {records}",
                if is_dry_run { "would delete" } else { "deletes" }
            ));
        }
    }
    settings.extend(groups.adopt(named_groups).await);
    // Another admin may have changed other keys of these rules during the waits above.
    settings.extend(edited()?.into_iter().map(|((kind, name), rule)| Setting::Rule(kind, name, rule.map(Into::into))));
    if !is_dry_run {
        admin.write(settings.into_iter().map(Input::Set)).await?;
    }
    Ok(remarks)
}

/// The users and groups that an edit gives rights or limits.
fn named_people(rules: &EditedRules, settings: &[Setting]) -> BTreeSet<String> {
    let mut people = BTreeSet::new();
    for ((kind, name), rule) in rules.iter().filter_map(|(key, rule)| Some((key, rule.as_ref()?))) {
        people.extend(rule.users.iter().chain((*kind == RuleKind::User && name != EVERY).then_some(name)).cloned());
    }
    for setting in settings {
        if let Setting::Admin { user, is_admin: true } = setting {
            people.insert(user.clone());
        }
    }
    people
}

fn check_group_count(settings: &Settings, named: &[String]) -> Result<()> {
    let held = settings.named_groups();
    let new = named.iter().filter(|name| !held.contains(name.as_str())).count();
    if new > 0 && held.len() + new > limits::GROUPS {
        let cause = format!("a cluster's rules name at most {} groups", limits::GROUPS);
        return Err(Error::invalid(cause).remedy("first remove the rules with groups that are no longer needed"));
    }
    Ok(())
}

/// Every node deletes by this time, so it must not come from one wrong clock.
async fn expired_so_far(admin: &Admin<'_>, history: &History) -> Result<WallTime> {
    admin.core.wait_until(CATCH_UP_LIMIT, || admin.core.has_heard_peers()).await;
    history.confirmed_kept_since().await.ok_or_else(|| {
        Error::unavailable(
            "this node has reached no other since it started, so it cannot tell which records have expired",
        )
        .remedy("again once `peerq status` shows another node up")
    })
}

fn check(setting: &Setting) -> Result<()> {
    Err(match setting {
        Setting::DefaultLease(Some(lease)) if !limits::LEASE.contains(lease) => {
            Error::invalid("a lease must be from 2s to 24h")
        }
        Setting::Admin { user, .. } if !(1..=256).contains(&user.len()) => {
            Error::invalid("a user's name must have 1 to 256 bytes")
        }
        Setting::Admin { user, is_admin: true } if user == "@" => {
            Error::invalid("@ must be followed by the name of a group")
        }
        Setting::Retention(span) if !limits::TIME_LIMIT.contains(span) => {
            Error::invalid("history can be kept for 1s to 3650d")
        }
        Setting::Grace(span) if *span > limits::GRACE => Error::invalid("the grace must be from 0s to 1h"),
        Setting::IdleGpus(Some(policy)) if policy.end_after.is_some_and(|end| end <= policy.warn_after) => {
            Error::invalid("a job must be warned before it is ended").remedy("an --end that is longer than --warn")
        }
        Setting::Drain { .. }
        | Setting::Window(..)
        | Setting::Maintenance(..)
        | Setting::Rule(..)
        | Setting::ExpiredBefore(_)
        | Setting::Group(..)
        | Setting::Guest(..) => Error::invalid("drains, rules and guests are changed by their own commands"),
        _ => return Ok(()),
    })
}

/// The records that a shorter retention deletes, if there may be any.
async fn deleted_by(history: &History, span: Duration) -> Option<String> {
    let (count, incomplete) = history.count_older(span.saturating_sub(DELETION_HORIZON)).await;
    let mut records = format!("{} of ended jobs", counted(count, "record"));
    match &incomplete {
        Some(Incomplete { nodes, .. }) if !nodes.is_empty() => {
            records += &format!(", and an unknown number on {}, which did not answer", listed(nodes));
        }
        Some(Incomplete { reason, .. }) => records += &format!(", and perhaps more ({})", reason.cause),
        None => {}
    }
    (count > 0 || incomplete.is_some()).then_some(records)
}

fn apply_all(settings: &Settings, edits: &[RuleEdit]) -> Result<EditedRules> {
    let mut edited = BTreeMap::new();
    for edit in edits {
        let rule = apply(settings, edit).map_err(|error| Error {
            cause: format!("{} {}: {}. Nothing was changed", edit.kind.word(), edit.name, error.cause),
            ..error
        })?;
        edited.insert((edit.kind, edit.name.clone()), rule);
    }
    for kind in RuleKind::ALL {
        let held = settings.rules(kind);
        let of_kind = || edited.iter().filter(|((of, _), _)| *of == kind);
        let new = of_kind().filter(|((_, name), _)| !held.contains_key(name)).count();
        if new > 0 && held.len() + new - of_kind().filter(|(_, rule)| rule.is_none()).count() > limits::RULES {
            return Err(Error::invalid(format!("a cluster takes at most {} {} rules", limits::RULES, kind.word())));
        }
    }
    Ok(edited)
}

fn apply(settings: &Settings, edit: &RuleEdit) -> Result<Option<Rule>> {
    let held = settings.rule(edit.kind, Some(&edit.name));
    let Some(pairs) = &edit.pairs else {
        return held.map(|_| None).ok_or(Error::not_found("there is none").remedy("`peerq set`, which lists them"));
    };
    let mut rule = held.filter(|_| edit.keeps_rest).cloned().unwrap_or_default();
    pairs.iter().try_for_each(|(key, value)| rules::set(&mut rule, edit.kind, key, value))?;
    rules::check(edit.kind, &edit.name, &rule).map(|()| Some(rule))
}
