//! Admins' changes to the cluster's settings and to its rules: partitions, limits and shares.

use std::{collections::BTreeMap, time::Duration};

use peerq_api::{RuleEdit, history::Incomplete, request::Set, rules};
use peerq_gossip::WallTime;
use peerq_model::{
    Error, Result, Rule, RuleKind, Setting, limits,
    text::{counted, duration_text, listed},
};
use peerq_placement::{Input, Settings};

use super::admin::Admin;
use crate::history::History;

/// A record that a new retention would delete within this time counts as deleted by it. Otherwise a retention of a
/// minute would pass unasked whenever the last job had only just ended.
const DELETION_HORIZON: Duration = Duration::from_secs(600);
const CATCH_UP_LIMIT: Duration = Duration::from_secs(5);

pub async fn set(admin: &Admin<'_>, history: &History, request: Set) -> Result<Vec<String>> {
    check(&request.setting)?;
    let (mut remark, mut expiry) = (None, None);
    if let Setting::Retention(span) = request.setting {
        if span < admin.core.read(|peer| peer.gossip().state().settings.retention()) {
            remark = confirm_deletion(history, span, request.is_confirmed).await?;
        } else {
            expiry = Some(Setting::ExpiredBefore(expired_so_far(admin, history).await?));
        }
    }
    admin.write(expiry.into_iter().chain([request.setting]).map(Input::Set)).await?;
    Ok(remark.into_iter().collect())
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
        | Setting::Guest(..) => Error::invalid("drains, rules and guests are changed by their own commands"),
        _ => return Ok(()),
    })
}

/// Says what a shorter retention deletes, if anything. Unless that is confirmed, it is a refusal.
async fn confirm_deletion(history: &History, span: Duration, is_confirmed: bool) -> Result<Option<String>> {
    let (count, incomplete) = history.count_older(span.saturating_sub(DELETION_HORIZON)).await;
    let mut records = format!("{} of ended jobs", counted(count, "record"));
    match &incomplete {
        Some(Incomplete { nodes, .. }) if !nodes.is_empty() => {
            records += &format!(", and an unknown number on {}, which did not answer", listed(nodes));
        }
        Some(Incomplete { reason, .. }) => records += &format!(", and perhaps more ({})", reason.cause),
        None => {}
    }
    let span = duration_text(span.as_secs());
    match (count > 0 || incomplete.is_some(), is_confirmed) {
        (false, _) => Ok(None),
        (true, true) => Ok(Some(format!("a retention of {span} deletes {records}"))),
        (true, false) => {
            Err(Error::invalid(format!("a retention of {span} would delete {records}; nothing was changed"))
                .remedy("a longer one (m is minutes, and a month is 30d), or again with --yes to delete them for good"))
        }
    }
}

/// All are checked before any is written, and all are written in one commit.
pub async fn edit_rules(admin: &Admin<'_>, edits: Vec<RuleEdit>) -> Result<()> {
    let edited = admin.core.read(|peer| apply_all(&peer.gossip().state().settings, edits))?;
    let settings = edited.into_iter().map(|((kind, name), rule)| Setting::Rule(kind, name, rule.map(Into::into)));
    admin.write(settings.map(Input::Set)).await
}

fn apply_all(settings: &Settings, edits: Vec<RuleEdit>) -> Result<BTreeMap<(RuleKind, String), Option<Rule>>> {
    let mut edited = BTreeMap::new();
    for edit in edits {
        let rule = apply(settings, &edit).map_err(|error| Error {
            cause: format!("{} {}: {}. Nothing was changed", edit.kind.word(), edit.name, error.cause),
            ..error
        })?;
        edited.insert((edit.kind, edit.name), rule);
    }
    for kind in RuleKind::ALL {
        let held = settings.rules(kind);
        let new = edited.keys().filter(|(of, name)| *of == kind && !held.contains_key(name)).count();
        if new > 0 && held.len() + new > limits::RULES {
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
