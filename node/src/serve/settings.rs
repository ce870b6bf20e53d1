//! Admins' changes to the cluster's settings, other than drains and rules.

use std::time::Duration;

use peerq_api::Reply;
use peerq_placement::{
    Input, Setting,
    model::limits,
    policy::{counted, duration_text, listed},
};

use super::{Answer, Client};
use crate::history;

/// A record that a new retention would delete within this time counts as deleted by it. Otherwise a retention of a
/// minute would pass unasked whenever the last job had only just ended.
const DELETION_HORIZON: Duration = Duration::from_secs(600);

impl Client {
    pub(super) async fn set(&self, setting: Setting, is_confirmed: bool) -> Answer {
        self.require_admin("change a setting")?;
        let mut lines = Vec::new();
        match &setting {
            Setting::DefaultLease(Some(lease)) if !limits::LEASE.contains(lease) => {
                return Err("a lease runs from 2s to 24h".into());
            }
            Setting::Admin { user, .. } if !(1..=256).contains(&user.len()) => {
                return Err("a user's name has 1 to 256 bytes".into());
            }
            Setting::Retention(span) if !limits::TIME_LIMIT.contains(span) => {
                return Err("history is kept for 1s to 3650d".into());
            }
            Setting::Retention(span) => lines.extend(self.confirm_retention(*span, is_confirmed).await?),
            Setting::IdleGpus(Some(policy)) if policy.end_after.is_some_and(|end| end <= policy.warn_after) => {
                return Err("a job must be warned before it is ended\ntry: an --end that is longer than --warn".into());
            }
            Setting::Drain { .. }
            | Setting::Window(..)
            | Setting::Maintenance(..)
            | Setting::Rule(..)
            | Setting::Guest(..) => return Err("that has a request of its own".into()),
            _ => {}
        }
        self.node.write(Input::Set(setting)).await?;
        Ok(Reply::Lines(lines))
    }

    /// Says what a new retention deletes, if anything. Unless that is confirmed, it is a refusal.
    async fn confirm_retention(&self, span: Duration, is_confirmed: bool) -> Answer<Option<String>> {
        if span >= self.node.peer.borrow().gossip().state().settings.retention() {
            return Ok(None);
        }
        let (count, silent) = history::count_older(&self.node, span.saturating_sub(DELETION_HORIZON)).await;
        let mut records = format!("{} of ended jobs", counted(count, "record"));
        if !silent.is_empty() {
            records += &format!(", and an unknown number on {}, which did not answer", listed(&silent));
        }
        let span = duration_text(span.as_secs());
        match (count > 0 || !silent.is_empty(), is_confirmed) {
            (false, _) => Ok(None),
            (true, true) => Ok(Some(format!("a retention of {span} deletes {records}"))),
            (true, false) => Err(format!(
                "a retention of {span} would delete {records}; nothing was changed\n\
                 try: a longer one (m is minutes, and a month is 30d), or again with --yes to delete them for good"
            )),
        }
    }
}
