//! What a steward does unasked: it expires leases, pins, commits cancels, tends its keepers, and retires its ledger.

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
    rebuild::is_gone,
    roster::Roster,
    state::{Change, LedgerState},
    steward::{Steward, fact, propose},
};
use crate::{
    context::Context,
    model::{ClaimId, Closed, LedgerFact},
    policy::keepers::{self, KeeperChange},
    shared::Fact,
    wire::Tell,
};

/// Added to a lease before it expires. It covers the time that a runner takes to freeze a job.
pub const EXPIRY_MARGIN: Duration = Duration::from_secs(3);
/// A runner renews every second, so one that is quiet for this long is asked whether it has the attempt at all.
const QUIET: Duration = Duration::from_secs(2);
const CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// How long a bare majority lasts before attempts are pinned. Shorter pins on every reboot; longer risks a freeze
/// when a second keeper goes.
const PIN_AFTER: Duration = Duration::from_secs(10);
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
    /// Whether the loss of one more node would stop the ledger, and so freeze healthy jobs.
    pub fn pins(&self, state: &LedgerState, now: Time) -> bool {
        state.keepers.voters.len() == 1 || self.bare_majority_since.is_some_and(|since| now.since(since) >= PIN_AFTER)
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
        self.ready.retain(|&key| state.attempt(key).is_some());
        if state.closed && state.unfinished().next().is_none() && !self.is_waiting() {
            ctx.gossip.write(Fact::Ledger(LedgerFact { retired_with: Some(state.job_count()), ..fact(state, ctx.me) }));
            return false;
        }
        let has_quiet = self.check_quiet_attempts(state, ctx);
        if state.applied < self.duties.last_entry {
            return true;
        }
        let changes = [self.attempt_changes(state, ctx), job_changes(state, ctx)].concat();
        for change in changes.into_iter().chain(self.duties.closing(state, ctx)) {
            let expiring = if let Change::Expire(keys) = &change { keys.clone() } else { Vec::new() };
            if let Some(entry) = propose(raft, change, ctx) {
                self.duties.last_entry = entry;
                self.expiring.extend(expiring);
            }
        }
        self.tend_keepers(raft, roster, ctx) || is_lagging || has_quiet || self.musters.classes().next().is_some()
    }

    fn silence(&self, key: AttemptKey, now: Time) -> Duration {
        now.since(self.heard.get(&key).copied().unwrap_or(self.elected))
    }

    /// A runner that restarted between its claim and the grant knows nothing of the attempt. Asking it frees the
    /// task in seconds, where the lease might take minutes.
    fn check_quiet_attempts(&mut self, state: &LedgerState, ctx: &mut Context) -> bool {
        let now = ctx.now.time;
        let mut quiet: BTreeMap<NodeId, Vec<ClaimId>> = BTreeMap::new();
        let mut may_expire = false;
        for (key @ (runner, claim), job, attempt) in state.attempts() {
            if self.silence(key, now) >= QUIET {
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

    fn attempt_changes(&self, state: &LedgerState, ctx: &Context) -> Vec<Change> {
        let pins = self.duties.pins(state, ctx.now.time);
        let (mut forgotten, mut expired, mut pinned) = (Vec::new(), Vec::new(), Vec::new());
        for (key @ (runner, _), job, attempt) in state.attempts() {
            let silence = self.silence(key, ctx.now.time);
            let is_stopping = ctx.shared().load(runner).is_some_and(|load| load.closed == Some(Closed::Stopping));
            let is_heard = self.heard.contains_key(&key) && silence < QUIET && !is_stopping;
            if is_gone(runner, ctx) {
                forgotten.push(key);
            } else if job.is_overdue(attempt, silence) {
                expired.push(key);
            } else if pins && is_heard && job.about.freezes() && !attempt.pinned {
                pinned.push(key);
            }
        }
        let change =
            |keys: Vec<AttemptKey>, make: fn(Vec<AttemptKey>) -> Change| (!keys.is_empty()).then(|| make(keys));
        let changes = [change(forgotten, Change::Forget), change(expired, Change::Expire), change(pinned, Change::Pin)];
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
            progress
                .is_some_and(|progress| progress.state == ProgressState::Replicate && progress.matched >= near_the_end)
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
