//! What a steward does unasked: it expires leases, pins and unpins, commits cancels, tends its keepers, and retires its ledger.

use std::{collections::BTreeMap, time::Duration};

use peerq_gossip::{NodeId, Time};
use raft::{
    ProgressState, SnapshotStatus,
    eraftpb::{ConfChange, ConfChangeType},
};

use super::{
    chores::job_changes,
    group::Raft,
    job::AttemptKey,
    log::Log,
    pins,
    roster::{Roster, is_stopping},
    state::{Change, LedgerState},
    steward::{Steward, fact, propose},
};
use crate::{
    breaks::Break,
    context::Context,
    model::{ClaimId, LedgerFact},
    policy::keepers::{self, KeeperChange},
    shared::Fact,
    wire::Tell,
};

/// Added to a lease before it expires. It covers the time that a runner takes to freeze a job.
pub const EXPIRY_MARGIN: Duration = Duration::from_secs(3);
/// A runner renews every second, so one that is quiet for this long is asked whether it has the attempt at all.
const QUIET: Duration = Duration::from_secs(2);
const CHECK_INTERVAL: Duration = Duration::from_secs(1);
const CLOSE_AFTER: Duration = Duration::from_secs(3600);
/// Wall clocks may disagree by hours, so the steward must also have seen no submit for this long by its own count.
const CLOSE_QUIET: Duration = Duration::from_secs(5);
const HANDOVER_LIMIT: Duration = Duration::from_secs(1);
const SNAPSHOT_LIMIT: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Duties {
    /// The last entry that a duty proposed. No other is proposed until it is applied.
    last_entry: u64,
    bare_majority_since: Option<Time>,
    /// How many jobs there are, and since when.
    jobs_since: Option<(u16, Time)>,
    next_check: Time,
    handover_since: Time,
    snapshots_sent: BTreeMap<u64, Time>,
}

impl Duties {
    pub fn pins(&self, state: &LedgerState, now: Time) -> bool {
        pins::are_needed(&state.keepers, self.bare_majority_since, now)
    }

    fn closing(&mut self, state: &LedgerState, ctx: &Context) -> Option<Change> {
        self.jobs_since.take_if(|(jobs, _)| *jobs != state.job_count());
        let quiet = ctx.now.time.since(self.jobs_since.get_or_insert((state.job_count(), ctx.now.time)).1);
        let patience = CLOSE_AFTER.min(ctx.shared().settings.retention());
        let is_unused = quiet >= CLOSE_QUIET && quiet.max(ctx.now.wall.since(state.last_submit)) >= patience;
        let is_abandoned = ctx.gossip.members().removal(state.origin).is_some();
        (!state.closed && (is_unused || is_abandoned)).then_some(Change::Close)
    }
}

impl Steward {
    /// Returns whether to look again soon.
    pub fn do_duties(&mut self, raft: &mut Raft, roster: &Roster, ctx: &mut Context) -> bool {
        let is_lagging = self.tend_followers(raft, ctx);
        if !self.is_ready() {
            return true;
        }
        self.acknowledge(raft, ctx);
        self.settle_musters(raft, ctx);
        let (state, now) = (&raft.store().state, ctx.now.time);
        let is_bare = state.keepers.count_voters(|voter| !ctx.gossip.has_failed(voter)) <= state.keepers.majority();
        self.duties.bare_majority_since = is_bare.then(|| self.duties.bare_majority_since.unwrap_or(now));
        self.heard.retain(|&key, _| state.attempt(key).is_some());
        self.unpinned.retain(|&key, _| state.attempt(key).is_some_and(|(_, attempt)| attempt.pinned));
        self.ready.retain(|&key| state.attempt(key).is_some());
        if state.closed && state.unfinished().next().is_none() && !self.is_waiting() {
            ctx.gossip.write(Fact::Ledger(LedgerFact { retired_with: Some(state.job_count()), ..fact(state, ctx.me) }));
            return false;
        }
        let has_quiet = self.check_quiet_attempts(raft.store(), ctx);
        if state.applied < self.duties.last_entry {
            return true;
        }
        let is_sound = |voter| ctx.gossip.answers(voter) && !is_stopping(voter, ctx);
        self.pins.set_lifting(state.keepers.count_voters(is_sound) > state.keepers.majority());
        let failures = self.declines.advance(state, ctx);
        let changes = [self.attempt_changes(raft.store(), ctx), job_changes(state, ctx), failures].concat();
        for change in changes.into_iter().chain(self.duties.closing(state, ctx)) {
            let expiring = if let Change::Expire(keys) = &change { keys.clone() } else { Vec::new() };
            if let Some(entry) = propose(raft, change, ctx) {
                self.duties.last_entry = entry;
                self.expiring.extend(expiring);
            }
        }
        self.tend_keepers(raft, roster, ctx) || is_lagging || has_quiet || self.musters.classes().next().is_some()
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
        if now >= self.duties.next_check {
            self.duties.next_check = now + CHECK_INTERVAL;
            quiet.into_iter().for_each(|(runner, claims)| self.tell(state, runner, Tell::Check(claims), ctx));
        }
        may_expire
    }

    fn attempt_changes(&self, log: &Log, ctx: &Context) -> Vec<Change> {
        let pins = self.duties.pins(&log.state, ctx.now.time);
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
        let changes = [
            change(forgotten, Change::Forget),
            change(expired, Change::Expire),
            change(pinned, Change::Pin),
            change(unpinned, Change::Unpin),
        ];
        changes.into_iter().flatten().collect()
    }

    /// Resends what a follower lacks, as a ticking leader's heartbeat would. Returns whether any lacks something.
    fn tend_followers(&mut self, raft: &mut Raft, ctx: &Context) -> bool {
        let now = ctx.now.time;
        let (last, committed) = (raft.raft.raft_log.last_index(), raft.raft.raft_log.committed);
        let mut is_lagging = self.is_waiting();
        let followers = raft.store().state.keepers.all().filter(|&keeper| keeper != ctx.me);
        for follower in followers.collect::<Vec<_>>() {
            let Some(progress) = raft.raft.prs().get(follower.0) else { continue };
            let has_failed = ctx.gossip.has_failed(follower);
            is_lagging |= !has_failed && (progress.matched < last || progress.committed_index < committed);
            if progress.state != ProgressState::Snapshot {
                self.duties.snapshots_sent.remove(&follower.0);
            } else if now.since(*self.duties.snapshots_sent.entry(follower.0).or_insert(now)) >= SNAPSHOT_LIMIT {
                self.duties.snapshots_sent.remove(&follower.0);
                raft.report_snapshot(follower.0, SnapshotStatus::Failure);
            }
            if has_failed {
                raft.report_unreachable(follower.0);
            }
        }
        if raft.raft.lead_transferee.is_some() && now.since(self.duties.handover_since) >= HANDOVER_LIMIT {
            raft.raft.abort_leader_transfer();
        }
        if is_lagging {
            raft.ping();
        }
        is_lagging
    }

    /// Returns whether the keepers are not yet as they should be.
    fn tend_keepers(&mut self, raft: &mut Raft, roster: &Roster, ctx: &Context) -> bool {
        let current = &raft.store().state.keepers;
        let target = keepers::choose(current, &roster.candidates(current, ctx), ctx.me);
        if target == *current || raft.raft.has_pending_conf() || raft.raft.lead_transferee.is_some() {
            return target != *current;
        }
        let is_caught_up = |node: NodeId| {
            let progress = raft.raft.prs().get(node.0).filter(|_| ctx.gossip.answers(node));
            let near_the_end = raft.raft.raft_log.committed.saturating_sub(CAUGHT_UP_ENTRIES);
            // Raft goes on probing a follower that was away until there is an entry to send it.
            let has_all = |matched| matched >= raft.raft.raft_log.last_index() && !Break::OverlookIdleLearner.is_on();
            progress.is_some_and(|it| {
                has_all(it.matched) || (it.state == ProgressState::Replicate && it.matched >= near_the_end)
            })
        };
        let (change_type, node) = match keepers::next_change(current, &target, ctx.me, is_caught_up) {
            None => return true,
            Some(KeeperChange::HandOver(node)) => {
                self.duties.handover_since = ctx.now.time;
                raft.transfer_leader(node.0);
                return true;
            }
            Some(KeeperChange::MakeLearner(node)) => (ConfChangeType::AddLearnerNode, node),
            Some(KeeperChange::Promote(node)) => (ConfChangeType::AddNode, node),
            Some(KeeperChange::Remove(node)) => (ConfChangeType::RemoveNode, node),
        };
        // A refusal is retried at the next look.
        drop(
            raft.propose_conf_change(Vec::new(), ConfChange { change_type, node_id: node.0, ..ConfChange::default() }),
        );
        true
    }
}

/// A busy ledger always has a few entries in flight, so "caught up" allows for them.
const CAUGHT_UP_ENTRIES: u64 = 16;
