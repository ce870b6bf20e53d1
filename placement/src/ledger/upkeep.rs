//! What a steward does unasked: it expires leases, pins and unpins, commits cancels, adjusts its keepers, and retires its ledger.

use std::{collections::BTreeMap, time::Duration};

use peerq_gossip::{NodeId, Time, WallTime};

use super::{
    consensus::{Raft, log::Log},
    estimate::estimate,
    job::AttemptKey,
    job_changes::job_changes,
    keeper_pool::{KeeperPool, is_stopping},
    pins,
    state::{Change, LedgerState},
    steward::{Steward, fact, propose},
};
use crate::{
    breaks::Break,
    context::Context,
    model::{ClaimId, JobKey, LedgerFact, Position},
    policy::keepers::{self, KeeperChange},
    replicated::shared::Fact,
    wire::Tell,
};

/// A runner renews every second, so one that is quiet for this long is asked whether it has the attempt at all.
const QUIET: Duration = Duration::from_secs(2);
const CHECK_INTERVAL: Duration = Duration::from_secs(1);
const CLOSE_AFTER: Duration = Duration::from_secs(3600);
/// Wall clocks may disagree by hours, so the steward must also have seen no submit for this long by its own count.
const CLOSE_QUIET: Duration = Duration::from_secs(5);
/// Each costs every keeper a sync, and records are no less safe while they wait for one.
const ARCHIVED_INTERVAL: Duration = Duration::from_secs(1);
const HANDOVER_LIMIT: Duration = Duration::from_secs(1);
const SNAPSHOT_LIMIT: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Upkeep {
    /// The last entry that the upkeep proposed. No other is proposed until it is applied.
    last_entry: u64,
    bare_majority_since: Option<Time>,
    /// How many jobs there are, and since when.
    jobs_since: Option<(u16, Time)>,
    next_check: Time,
    /// The last entry that said what is archived, and when the next may follow.
    archived: (u64, Time),
    handover_since: Time,
    snapshots_sent: BTreeMap<NodeId, Time>,
}

impl Upkeep {
    pub fn pins(&self, state: &LedgerState, now: Time) -> bool {
        pins::are_needed(&state.keepers, self.bare_majority_since, now)
    }

    fn closing(&mut self, state: &LedgerState, ctx: &Context) -> Option<Change> {
        self.jobs_since.take_if(|(jobs, _)| *jobs != state.job_count());
        let quiet = ctx.now.time.since(self.jobs_since.get_or_insert((state.job_count(), ctx.now.time)).1);
        let usual = if ctx.max_finished.is_some() { Duration::ZERO } else { CLOSE_AFTER };
        let patience = usual.min(ctx.shared().settings.retention());
        let is_unused = quiet >= CLOSE_QUIET && quiet.max(ctx.now.wall.since(state.last_submit)) >= patience;
        let is_abandoned = ctx.gossip.members().removal(state.origin).is_some();
        (!state.closed && (is_unused || is_abandoned)).then_some(Change::Close)
    }
}

impl Steward {
    /// Returns whether to look again soon.
    pub fn do_upkeep(&mut self, raft: &mut Raft, keeper_pool: &KeeperPool, ctx: &mut Context) -> bool {
        let is_lagging = self.catch_up_followers(raft, ctx);
        if !self.is_ready() {
            return true;
        }
        self.acknowledge(raft, ctx);
        self.settle_gangs(raft, ctx);
        let (state, now) = (raft.state(), ctx.now.time);
        let is_bare = state.keepers.count_voters(|voter| !ctx.gossip.has_failed(voter)) <= state.keepers.majority();
        self.upkeep.bare_majority_since = is_bare.then(|| self.upkeep.bare_majority_since.unwrap_or(now));
        self.heard.retain(|&key, _| state.attempt(key).is_some());
        self.unpinned.retain(|&key, _| state.attempt(key).is_some_and(|(_, attempt)| attempt.pinned));
        self.ready.retain(|&key| state.attempt(key).is_some());
        let is_archived = state.archived_below() == Position::END || Break::RetireUnarchived.is_on();
        if state.has_ended() && is_archived && !self.is_waiting() {
            ctx.gossip.write(Fact::Ledger(LedgerFact { retired_with: Some(state.job_count()), ..fact(state, ctx.me) }));
            return false;
        }
        let has_quiet = self.check_quiet_attempts(raft.log(), ctx);
        if state.applied < self.upkeep.last_entry {
            return true;
        }
        let is_sound = |voter| ctx.gossip.answers(voter) && !is_stopping(voter, ctx);
        self.pins.set_lifting(state.keepers.count_voters(is_sound) > state.keepers.majority());
        let failures = self.declines.advance(state, ctx);
        let changes = [self.attempt_changes(raft.log(), ctx), job_changes(state, ctx), failures].concat();
        for change in changes.into_iter().chain(self.upkeep.closing(state, ctx)) {
            let expiring = if let Change::Expire(keys) = &change { keys.clone() } else { Vec::new() };
            if let Some(entry) = propose(raft, change, ctx) {
                self.upkeep.last_entry = entry;
                self.expiring.extend(expiring);
            }
        }
        self.adjust_keepers(raft, keeper_pool, ctx)
            || is_lagging
            || has_quiet
            || self.pending_gangs.classes().next().is_some()
    }

    /// Lets the ledger drop its records below this number.
    pub fn mark_archived(&mut self, raft: &mut Raft, below: u64, ctx: &Context) {
        let (state, (entry, due)) = (raft.state(), self.upkeep.archived);
        let is_due = state.applied >= entry && (ctx.now.time >= due || below == Position::END);
        if is_due && below > state.archived_below() {
            let entry = propose(raft, Change::Archived(below), ctx);
            self.upkeep.archived = (entry.unwrap_or(0), ctx.now.time + ARCHIVED_INTERVAL);
        }
    }

    /// An attempt counts as having run until its runner was last heard.
    fn estimates(&self, log: &Log, keys: &[AttemptKey], ctx: &Context) -> Change {
        let estimates = keys.iter().filter_map(|&key| {
            let ((job, live), index) = (log.state.attempt(key)?, log.state.job_of(key)?);
            let heard =
                WallTime(ctx.now.wall.0.saturating_sub(self.silence(log, key, ctx.now.time).as_millis() as u64));
            let heard =
                ctx.absence.last_known(key.0).filter(|_| !self.heard.contains_key(&key)).unwrap_or(heard).min(heard);
            let mut details = estimate(ctx.shared(), (JobKey { ledger: log.state.id, index }, &job.info), live, heard);
            details.is_placeholder = job.peers(live.place).first().is_some_and(|first| *first != key);
            Some((key, details))
        });
        Change::Estimate(estimates.collect())
    }

    fn silence(&self, log: &Log, key: AttemptKey, now: Time) -> Duration {
        let heard = self.heard.get(&key).map(|&heard| now.since(heard));
        heard.or_else(|| log.unrenewed.span(key, now)).unwrap_or(now.since(self.elected))
    }

    /// A runner that restarted between its claim and the grant knows nothing of the attempt. Asking it frees the
    /// task in seconds, where the lease might take minutes.
    fn check_quiet_attempts(&mut self, log: &Log, ctx: &mut Context) -> bool {
        let (state, now) = (&log.state, ctx.now.time);
        let mut quiet: BTreeMap<NodeId, Vec<ClaimId>> = BTreeMap::new();
        let mut may_expire = false;
        for (key @ (runner, claim), job, attempt) in state.attempts() {
            if self.silence(log, key, now) >= QUIET {
                may_expire |= job.can_expire(attempt);
                quiet.entry(runner).or_default().push(claim);
            }
        }
        if now >= self.upkeep.next_check {
            self.upkeep.next_check = now + CHECK_INTERVAL;
            quiet.into_iter().for_each(|(runner, claims)| self.tell(state, runner, Tell::Check(claims), ctx));
        }
        may_expire
    }

    fn attempt_changes(&self, log: &Log, ctx: &Context) -> Vec<Change> {
        let pins = self.upkeep.pins(&log.state, ctx.now.time);
        let (mut forgotten, mut expired, mut pinned, mut unpinned): (Vec<_>, Vec<_>, Vec<_>, Vec<_>) =
            Default::default();
        for (key @ (runner, _), job, attempt) in log.state.attempts() {
            let silence = self.silence(log, key, ctx.now.time);
            let is_heard = self.heard.contains_key(&key) && silence < QUIET && !is_stopping(runner, ctx);
            if ctx.gossip.members().is_gone(runner) {
                forgotten.push(key);
            } else if job.is_overdue(attempt, silence) {
                expired.push(key);
            } else if pins && is_heard && job.info.freezes() && !attempt.pinned {
                pinned.push(key);
            } else if attempt.pinned && self.pins.may_unpin(self.unpinned.get(&key).copied()) {
                unpinned.push(key);
            }
        }
        let change =
            |keys: Vec<AttemptKey>, make: fn(Vec<AttemptKey>) -> Change| (!keys.is_empty()).then(|| make(keys));
        let lost = [&forgotten[..], &expired].concat();
        let changes = [
            (!lost.is_empty()).then(|| self.estimates(log, &lost, ctx)),
            change(forgotten, Change::Forget),
            change(expired, Change::Expire),
            change(pinned, Change::Pin),
            change(unpinned, Change::Unpin),
        ];
        changes.into_iter().flatten().collect()
    }

    /// Resends what a follower lacks, as a ticking leader's heartbeat would. Returns whether any lacks something.
    fn catch_up_followers(&mut self, raft: &mut Raft, ctx: &Context) -> bool {
        let now = ctx.now.time;
        let mut is_lagging = self.is_waiting();
        let followers = raft.state().keepers.all().filter(|&keeper| keeper != ctx.me);
        for follower in followers.collect::<Vec<_>>() {
            let Some(progress) = raft.follower(follower) else { continue };
            let has_failed = ctx.gossip.has_failed(follower);
            is_lagging |= !has_failed && progress.is_lagging;
            if !progress.awaits_snapshot {
                self.upkeep.snapshots_sent.remove(&follower);
            } else if now.since(*self.upkeep.snapshots_sent.entry(follower).or_insert(now)) >= SNAPSHOT_LIMIT {
                self.upkeep.snapshots_sent.remove(&follower);
                raft.report_lost_snapshot(follower);
            }
            if has_failed {
                raft.report_unreachable(follower);
            }
        }
        if now.since(self.upkeep.handover_since) >= HANDOVER_LIMIT {
            raft.abort_handover();
        }
        if is_lagging {
            raft.send_heartbeats();
        }
        is_lagging
    }

    /// Returns whether the keepers are not yet as they should be.
    fn adjust_keepers(&mut self, raft: &mut Raft, keeper_pool: &KeeperPool, ctx: &Context) -> bool {
        let current = &raft.state().keepers;
        let target = keepers::choose(current, &keeper_pool.candidates(current, ctx), ctx.me);
        if target == *current || raft.is_changing_keepers() {
            return target != *current;
        }
        let is_caught_up = |node| ctx.gossip.answers(node) && raft.follower(node).is_some_and(|it| it.is_caught_up);
        if let Some(change) = keepers::next_change(current, &target, ctx.me, is_caught_up) {
            if let KeeperChange::HandOver(_) = change {
                self.upkeep.handover_since = ctx.now.time;
            }
            raft.propose_keeper_change(change);
        }
        true
    }
}
