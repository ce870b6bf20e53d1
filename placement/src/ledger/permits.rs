//! A steward logs a claim that a cap counts only with a permit from the [arbiter](super::arbiter).
//!
//! It has one tally under way at a time. Each replaces the last one whole, so a permit that was not used at once needs no
//! message to give it back.

use std::{collections::BTreeMap, mem, sync::Arc, time::Duration};

use peerq_gossip::{NodeId, Time};

use super::{consensus::Raft, job::AttemptKey, steward::Steward};
use crate::{
    context::Context,
    model::{ClaimId, Class, LedgerId},
    policy::is_capped,
    wire::{MAX_UPDATE_ITEMS, Message, RunnerUpdate, Tally},
};

const RESEND_INTERVAL: Duration = Duration::from_millis(200);
/// A later answer is ignored. This is less than a new arbiter waits, and than a runner keeps its claim.
const ANSWER_LIMIT: Duration = Duration::from_millis(1500);
/// How often a tally that has not changed is repeated, for an arbiter that may be new.
const REPEAT_INTERVAL: Duration = Duration::from_secs(1);
/// The plan goes by gossip, which may lag behind the arbiter, and would ask again at once.
const REFUSAL_BACKOFF: Duration = Duration::from_millis(100);
/// Past this many, a claim is denied.
const MAX_WAITING: usize = 4096;

type Tasks = BTreeMap<Arc<Class>, u32>;

#[derive(Default)]
pub struct Permits {
    /// The claims that wait for the arbiter, each runner's in order.
    pub waiting: Vec<(AttemptKey, Arc<Class>)>,
    /// They last only while their answer is handled.
    in_hand: Tasks,
    refused_until: BTreeMap<Arc<Class>, Time>,
    open: Option<OpenTally>,
    /// What the arbiter may count for this ledger.
    told: Tasks,
    /// The log index at which `told` was last found to be right, and when the last tally was made.
    checked: (u64, Time),
    sent: u64,
}

struct OpenTally {
    tally: Tally,
    arbiter: NodeId,
    made: Time,
    resend_at: Time,
}

pub enum Verdict {
    Log,
    Wait,
    Deny,
}

impl Permits {
    pub fn judge(&mut self, key: AttemptKey, class: &Arc<Class>, ctx: &Context) -> Verdict {
        // A ledger grants no claim after a later one of the same runner, so that one must wait too.
        let is_behind = self.waiting.iter().any(|((runner, _), _)| *runner == key.0);
        if !is_behind && self.take(class, ctx) {
            Verdict::Log
        } else if self.waiting.len() >= MAX_WAITING || self.is_refused(class) {
            Verdict::Deny
        } else {
            self.waiting.push((key, class.clone()));
            Verdict::Wait
        }
    }

    /// Whether one task may start. That uses up a permit, if it needs one.
    pub fn take(&mut self, class: &Arc<Class>, ctx: &Context) -> bool {
        let left = self.in_hand.get_mut(class).filter(|left| **left > 0);
        left.map(|left| *left -= 1).is_some() || !is_capped(class, &ctx.shared().settings)
    }

    pub fn is_refused(&self, class: &Arc<Class>) -> bool {
        self.refused_until.contains_key(class)
    }

    /// Returns whether any class may be planned again.
    pub fn forget_refusals(&mut self, now: Time) -> bool {
        self.refused_until.extract_if(.., |_, until| now >= *until).count() > 0
    }

    pub fn is_idle(&self) -> bool {
        self.open.is_none() && self.refused_until.is_empty()
    }
}

impl Steward {
    /// Tells the arbiter of any change, and asks for the permits that are wanted.
    pub(super) fn send_tally(&mut self, raft: &mut Raft, arbiter: Option<NodeId>, ctx: &mut Context) {
        let (ledger, applied, now) = (raft.state().id, raft.state().applied, ctx.now.time);
        if let Some(open) = &mut self.permits.open {
            if Some(open.arbiter) == arbiter && now.since(open.made) < ANSWER_LIMIT {
                if now >= open.resend_at {
                    open.resend_at = now + RESEND_INTERVAL;
                    ctx.gossip.probe(open.arbiter);
                    ctx.send(open.arbiter, Message::Tally(ledger, open.tally.clone()));
                }
                return;
            }
            self.close_tally(raft, &[], ctx);
        }
        let Some(arbiter) = arbiter.filter(|_| self.is_ready()) else { return self.log_waiting(raft, ctx) };
        let mut wanted = self.wanted(ctx);
        if wanted.is_empty() && !self.permits.waiting.is_empty() {
            // Their cap has been lifted.
            self.log_waiting(raft, ctx);
            wanted = self.wanted(ctx);
        }
        let (checked, made) = self.permits.checked;
        let is_old = now.since(made) >= REPEAT_INTERVAL;
        if wanted.is_empty() && checked == applied && !is_old {
            return;
        }
        let held = self.held(ledger, ctx);
        self.permits.checked = (applied, if is_old { now } else { made });
        if !wanted.is_empty() || held != self.permits.told || (is_old && !held.is_empty()) {
            self.permits.sent += 1;
            let tally = Tally { stamp: (self.term(), self.permits.sent), held, wanted };
            ctx.send(arbiter, Message::Tally(ledger, tally.clone()));
            self.permits.open = Some(OpenTally { tally, arbiter, made: now, resend_at: now + RESEND_INTERVAL });
        }
    }

    pub(super) fn on_permits(&mut self, raft: &mut Raft, stamp: (u64, u64), granted: &[u32], ctx: &mut Context) {
        let is_answer = |open: &OpenTally| open.tally.stamp == stamp && ctx.now.time.since(open.made) < ANSWER_LIMIT;
        if self.permits.open.as_ref().is_some_and(is_answer) {
            self.close_tally(raft, granted, ctx);
        }
    }

    fn close_tally(&mut self, raft: &mut Raft, granted: &[u32], ctx: &mut Context) {
        let Some(OpenTally { tally: Tally { mut held, wanted, .. }, .. }) = self.permits.open.take() else { return };
        for (place, (class, tasks)) in wanted.into_iter().enumerate() {
            let granted = granted.get(place).map_or(0, |granted| tasks.min(*granted));
            self.pending_gangs.refuse(&class);
            if granted < tasks {
                self.permits.refused_until.insert(class.clone(), ctx.now.time + REFUSAL_BACKOFF);
            }
            // Counted as if all were granted, so that after any doubt another tally follows.
            *held.entry(class.clone()).or_default() += tasks;
            self.permits.in_hand.insert(class, granted);
        }
        (self.permits.told, self.permits.checked.0) = (held, 0);
        self.log_waiting(raft, ctx);
        self.settle_gangs(raft, ctx);
        self.permits.in_hand.clear();
    }

    /// Takes the waiting claims as if they had just come, since their jobs may have been cancelled meanwhile.
    fn log_waiting(&mut self, raft: &mut Raft, ctx: &mut Context) {
        let mut by_runner: BTreeMap<NodeId, Vec<(ClaimId, Arc<Class>)>> = BTreeMap::new();
        for ((runner, claim), class) in mem::take(&mut self.permits.waiting) {
            by_runner.entry(runner).or_default().push((claim, class));
        }
        for (runner, claims) in by_runner {
            for claims in claims.chunks(MAX_UPDATE_ITEMS) {
                self.on_update(raft, runner, RunnerUpdate { claims: claims.into(), ..RunnerUpdate::default() }, ctx);
            }
        }
    }

    fn held(&self, ledger: LedgerId, ctx: &Context) -> Tasks {
        let running = ctx.shared().queue.running_in(ledger).flat_map(|job| job.running_classes());
        let logged = self.logged_claims.iter().map(|(.., class)| class).chain(self.pending_gangs.logged());
        let mut held = Tasks::new();
        for (class, tasks) in running.chain(logged.map(|class| (class, 1))) {
            *held.entry(class.clone()).or_default() += tasks;
        }
        held.retain(|class, _| is_capped(class, &ctx.shared().settings));
        held
    }

    /// The oldest first.
    fn wanted(&self, ctx: &Context) -> Vec<(Arc<Class>, u32)> {
        let mut wanted: Vec<(Arc<Class>, u32)> = Vec::new();
        for class in self.pending_gangs.gathered().chain(self.permits.waiting.iter().map(|(_, class)| class)) {
            match wanted.iter_mut().find(|(known, _)| known == class) {
                Some((_, tasks)) => *tasks += 1,
                None => wanted.push((class.clone(), 1)),
            }
        }
        wanted.retain(|(class, _)| is_capped(class, &ctx.shared().settings));
        wanted
    }
}
