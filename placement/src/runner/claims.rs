//! Choosing work: which classes to reserve for and claim, and what to make of the answer.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use peerq_gossip::{LARGE_CLUSTER, Now, Time};

use super::state::{Claim, RESEND_INTERVAL, Runner};
use crate::{
    context::Context,
    model::{Allocation, ClaimId, Class, Core, LedgerId, Summary},
    policy::{self, Planner, Start, TargetNode, is_grantable, open_targets},
    stalls::StalledJobs,
    wire::{Answer, Invitation, MAX_UPDATE_ITEMS},
};

/// An unanswered claim gives its resources back after this long, and its ledger is passed over for a while.
const CLAIM_LIMIT: Duration = Duration::from_secs(2);
const LEDGER_BACKOFF: Duration = Duration::from_secs(4);
/// A denial is believed until gossip has caught up with it, or for this long.
const DENIAL_MEMORY: Duration = Duration::from_secs(5);
/// An idle node waits to be nudged, and looks for itself only this often, in case the steward cannot reach it.
const SWEEP_INTERVAL: Duration = Duration::from_secs(3);

/// What a runner remembers between looks at the queue.
#[derive(Default)]
pub struct QueueScan {
    /// When to look next.
    pub due: Option<Time>,
    /// The log index at which a ledger had nothing of a class for this node, and when it said so.
    denials: BTreeMap<(LedgerId, Arc<Class>), (u64, Time)>,
    skipped_until: BTreeMap<LedgerId, Time>,
    stalls: StalledJobs,
}

impl QueueScan {
    pub fn look_now(&mut self) {
        self.due = Some(Time::default());
    }

    pub fn stop_skipping(&mut self, ledger: LedgerId) {
        self.skipped_until.remove(&ledger);
    }

    /// For a task that was evicted as soon as it came. This node's plan differs from a steward's, and would bring it back.
    pub fn leave_to_steward(&mut self, ledger: LedgerId, class: Arc<Class>, now: Time) {
        self.denials.insert((ledger, class), (u64::MAX, now));
    }

    /// A ledger on this node answers at once. Were its state corrupt, the two could otherwise talk for ever.
    fn was_just_denied(&self, ledger: LedgerId, class: &Arc<Class>, now: Time) -> bool {
        self.denials.get(&(ledger, class.clone())).is_some_and(|(_, when)| *when == now)
    }

    fn may_start(&self, job: &Summary, now: Time) -> bool {
        let denial = self.denials.get(&(job.key.ledger, job.class().clone()));
        denial.is_none_or(|(version, when)| job.version > *version && *when != now)
            && !self.skipped_until.contains_key(&job.key.ledger)
            && !self.stalls.contains(job, now)
    }
}

impl Runner {
    pub(super) fn on_nudge(&mut self, ledger: LedgerId, nudge: &[Invitation], ctx: &mut Context) {
        let link = self.links.entry(ledger).or_default();
        (link.has_news, link.answers_nudge) = (true, true);
        let (machine, load, name) =
            (self.inventory.machine.clone(), self.load(ctx), ctx.gossip.me().profile.name.clone());
        // The steward may not have heard of this node's maintenance yet.
        let target = TargetNode::new(ctx.me, &name, (&machine, &load), ctx.shared().settings.window(ctx.me));
        let mut room = target.room.clone();
        let is_welcome = |it: &&Invitation| load.closed.is_none() && target.ends_before_window(&it.class, ctx.now.wall);
        for Invitation { class, count, gpu_kind } in nudge.iter().filter(is_welcome) {
            if self.scan.was_just_denied(ledger, class, ctx.now.time) {
                continue;
            }
            let allocations = std::iter::from_fn(|| room.take_of_kind(&class.needs, gpu_kind.as_deref()));
            for allocation in allocations.take(MAX_UPDATE_ITEMS.min(*count as usize)) {
                self.claim(ledger, class.clone(), allocation, ctx.now);
            }
        }
    }

    pub(super) fn on_answer(&mut self, ledger: LedgerId, answer: Answer, ctx: &mut Context) {
        self.links.entry(ledger).or_default().gathers_until = Time::default();
        answer.ended.iter().for_each(|&claim| self.on_acknowledged(ledger, claim, ctx));
        for id in answer.denied {
            if let Some(claim) = self.take_claim(ledger, id) {
                // Failing to gather a gang's nodes does not mean that the job is gone, so it keeps its place in line.
                if !claim.class.is_gang() {
                    self.scan.denials.insert((ledger, claim.class), (answer.version, ctx.now.time));
                }
                self.scan.look_now();
            }
        }
        for job in &answer.granted {
            for grant in &job.grants {
                match self.take_claim(ledger, grant.claim) {
                    Some(claim) => self.start(claim, job, grant, answer.version, ctx),
                    None => self.disown_if_unknown(ledger, grant.claim),
                }
            }
        }
        // While answers flow there is nothing to resend, but for what has waited through several of them.
        let oldest = self.claims.values().filter(|claim| claim.ledger == ledger).map(|claim| claim.sent).min();
        let owes_ending =
            self.attempts().any(|it| it.job.ledger == ledger && it.outcome.is_some() && !it.is_acknowledged);
        if let Some(link) = self.links.get_mut(&ledger).filter(|_| !owes_ending) {
            link.resend_at = oldest.map(|sent| link.resend_at.unwrap_or_default().max(sent + RESEND_INTERVAL));
        }
    }

    /// Dropping a claim is always safe: a grant that comes later finds no reservation, and is given back.
    pub(super) fn drop_stale_claims(&mut self, ctx: &Context) {
        let now = ctx.now.time;
        for (_, claim) in self.claims.extract_if(.., |_, claim| now.since(claim.sent) >= CLAIM_LIMIT) {
            self.scan.skipped_until.insert(claim.ledger, now + LEDGER_BACKOFF);
            self.scan.look_now();
            self.inventory.is_stale = true;
        }
    }

    pub(super) fn claim_if_due(&mut self, ctx: &mut Context) {
        let now = ctx.now.time;
        if ctx.missing_cancels.delay_starts(now) {
            self.scan.due = self.scan.due.map(|due| if now >= due { now + RESEND_INTERVAL } else { due });
        }
        if let Some(due) = self.scan.due.take_if(|due| now >= *due) {
            self.scan.denials.retain(|_, (_, when)| now.since(*when) < DENIAL_MEMORY);
            self.scan.skipped_until.retain(|_, until| now < *until);
            self.claim_from_queue(due != Time::default(), ctx);
        }
        if self.scan.due.is_none() && ctx.shared().queue.claimable().next().is_some() {
            // However large the cluster, its sweeps come at one rate, and seldom race a nudge.
            let interval = SWEEP_INTERVAL * ctx.gossip.size().div_ceil(LARGE_CLUSTER) as u32;
            self.scan.due = Some(now + ctx.jittered(interval));
        }
    }

    /// Claims what a plan that favours this node starts on it.
    fn claim_from_queue(&mut self, is_sweep: bool, ctx: &Context) {
        let (me, now, shared) = (ctx.me, ctx.now, ctx.shared());
        // In a large cluster many nodes free up at once, and would all claim the first job in line. Its steward sorts that out.
        let defers_to_steward = ctx.gossip.is_large() && !is_sweep;
        if defers_to_steward && !self.links.keys().any(|&ledger| shared.queue.has_claimable_in(ledger)) {
            return;
        }
        if self.inventory.closed(ctx).is_some() || shared.queue.claimable().next().is_none() {
            return;
        }
        let (machine, load) = (self.inventory.machine.clone(), self.load(ctx));
        let own = TargetNode::new(me, &ctx.gossip.me().profile.name, (&machine, &load), shared.settings.window(me));
        if !shared.queue.claimable().any(|(class, _)| own.room.fit(&class.needs).is_ok()) {
            return;
        }
        let targets = open_targets(&ctx.gossip).filter(|target| target.node != me).chain([own]).collect();
        let mut planner = Planner::new(shared, now.wall, targets, Some(me));
        self.claims.values().for_each(|claim| planner.note_in_flight(claim.ledger, &claim.class, 1));
        planner.run(|job| self.scan.may_start(job, now.time) && is_grantable(&ctx.gossip, job));

        let (mut claims, mut left_to_others) = (Vec::new(), Vec::new());
        for Start { job, parts, .. } in planner.starts {
            match parts.into_iter().find(|(node, _)| *node == me) {
                // Only its steward can gather the nodes.
                Some(_) if job.class().is_gang() => left_to_others.push((job.key, job.version)),
                Some(_) if defers_to_steward && !self.links.contains_key(&job.key.ledger) => {}
                Some((_, allocation)) => claims.push((job.key.ledger, job.class().clone(), allocation)),
                None => {}
            }
        }
        self.scan.stalls.note(left_to_others, now.time);
        claims.into_iter().for_each(|(ledger, class, allocation)| self.claim(ledger, class, allocation, now));
    }

    fn claim(&mut self, ledger: LedgerId, class: Arc<Class>, mut allocation: Allocation, now: Now) {
        allocation.cores = self.free_cores_for(&allocation);
        self.claims.insert(
            self.next_claim,
            Claim { ledger, class, allocation, sent: now.time, since: now.wall, is_reported: false },
        );
        self.next_claim.0 += 1;
        self.links.entry(ledger).or_default().has_news = true;
        self.inventory.is_stale = true;
    }

    fn take_claim(&mut self, ledger: LedgerId, id: ClaimId) -> Option<Claim> {
        self.claims.get(&id).filter(|claim| claim.ledger == ledger)?;
        self.inventory.is_stale = true;
        self.claims.remove(&id)
    }

    fn free_cores_for(&self, allocation: &Allocation) -> Vec<u32> {
        let taken: BTreeSet<u32> = self.allocations().flat_map(|held| held.cores).collect();
        let free: Vec<Core> = self.inventory.cores.iter().copied().filter(|core| !taken.contains(&core.id)).collect();
        let gpus = self.inventory.machine.gpus.iter().filter(|gpu| allocation.gpus.contains(&gpu.id()));
        let cores = policy::choose_cores(&free, allocation.cpus as usize, &gpus.filter_map(|gpu| gpu.numa).collect());
        if cores.len() == allocation.cpus as usize { cores } else { Vec::new() }
    }
}
