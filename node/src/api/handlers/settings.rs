//! Admins' changes to the cluster's settings, other than drains and rules.

use std::time::Duration;

use peerq_api::request::Set;
use peerq_model::{
    Error, Result, Setting, limits,
    text::{counted, duration_text, listed},
};
use peerq_placement::{Input, policy::Actor};

use super::client::require_admin;
use crate::{core::Core, history::History};

/// A record that a new retention would delete within this time counts as deleted by it. Otherwise a retention of a
/// minute would pass unasked whenever the last job had only just ended.
const DELETION_HORIZON: Duration = Duration::from_secs(600);

pub async fn set(core: &Core, history: &History, actor: &Actor, request: Set) -> Result<Vec<String>> {
    require_admin(core, actor, "change a setting")?;
    check(&request.setting)?;
    let remark = match request.setting {
        Setting::Retention(span) if span < core.read(|peer| peer.gossip().state().settings.retention()) => {
            confirm_deletion(history, span, request.is_confirmed).await?
        }
        _ => None,
    };
    core.write(Input::Set(request.setting)).await?;
    Ok(remark.into_iter().collect())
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
        Setting::IdleGpus(Some(policy)) if policy.end_after.is_some_and(|end| end <= policy.warn_after) => {
            Error::invalid("a job must be warned before it is ended").remedy("an --end that is longer than --warn")
        }
        Setting::Drain { .. }
        | Setting::Window(..)
        | Setting::Maintenance(..)
        | Setting::Rule(..)
        | Setting::Guest(..) => Error::invalid("drains, rules and guests are changed by their own commands"),
        _ => return Ok(()),
    })
}

/// Says what a shorter retention deletes, if anything. Unless that is confirmed, it is a refusal.
async fn confirm_deletion(history: &History, span: Duration, is_confirmed: bool) -> Result<Option<String>> {
    let (count, silent) = history.count_older(span.saturating_sub(DELETION_HORIZON)).await;
    let mut records = format!("{} of ended jobs", counted(count, "record"));
    if !silent.is_empty() {
        records += &format!(", and an unknown number on {}, which did not answer", listed(&silent));
    }
    let span = duration_text(span.as_secs());
    match (count > 0 || !silent.is_empty(), is_confirmed) {
        (false, _) => Ok(None),
        (true, true) => Ok(Some(format!("a retention of {span} deletes {records}"))),
        (true, false) => {
            Err(Error::invalid(format!("a retention of {span} would delete {records}; nothing was changed"))
                .remedy("a longer one (m is minutes, and a month is 30d), or again with --yes to delete them for good"))
        }
    }
}
