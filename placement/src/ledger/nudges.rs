//! A steward plans for the whole cluster, and invites the nodes that the plan gives its own tasks to claim them. So idle
//! nodes need not poll or race.

use std::{collections::BTreeMap, time::Duration};

use peerq_gossip::{NodeId, Time};

use super::{group::Group, steward::Steward};
use crate::{
    context::Context,
    model::{Amendment, Eviction, JobKey, LedgerId, Summary, Topic},
    policy::{Planner, Start, is_grantable, open_targets},
    stalls::StalledJobs,
    wire::{Invitation, MAX_UPDATE_ITEMS, Tell},
};

/// After this long a nudge counts as lost, and its tasks are offered to the next best node.
const NUDGE_LIMIT: Duration = Duration::from_millis(500);
const SILENT_BACKOFF: Duration = Duration::from_secs(1);
/// A node that says no, while its inventory says yes, must not be asked again in a tight loop.
const REFUSAL_BACKOFF: Duration = Duration::from_millis(100);
/// In a large cluster gossip brings news all the time, and a plan costs a look at every node. So a steward plans for
/// others' news at most this often. Its own ledgers' news never waits.
const PLAN_INTERVAL: Duration = Duration::from_millis(100);

#[derive(Default)]
pub struct Nudges {
    open: BTreeMap<(NodeId, LedgerId), (Time, Vec<Invitation>)>,
    skipped_until: BTreeMap<NodeId, Time>,
    stalls: StalledJobs,
    /// When the last plan was made, and the sum of the ledgers' applied indices then. An answer clears it.
    last_plan: Option<(Time, u64)>,
    is_plan_owed: bool,
}

/// This node's part of the plan for the whole cluster.
#[derive(Default)]
struct Plan {
    starts: Vec<(LedgerId, Vec<NodeId>, Invitation)>,
    evictions: Vec<(JobKey, Eviction)>,
    left_to_others: Vec<(JobKey, u64)>,
}

impl Nudges {
    pub fn is_idle(&self) -> bool {
        self.open.is_empty() && self.skipped_until.is_empty() && !self.is_plan_owed
    }

    pub fn answered(&mut self, runner: NodeId, ledger: LedgerId, with_claims: bool, now: Time) {
        self.last_plan = None;
        if self.open.remove(&(runner, ledger)).is_some() && !with_claims {
            self.skipped_until.insert(runner, now + REFUSAL_BACKOFF);
        }
    }

    pub fn send(&mut self, groups: &mut BTreeMap<LedgerId, Group>, ctx: &mut Context) {
        let now = ctx.now.time;
        self.skipped_until.retain(|_, until| now < *until);
        for ((node, _), _) in self.open.extract_if(.., |_, (sent, _)| now.since(*sent) >= NUDGE_LIMIT) {
            self.skipped_until.insert(node, now + SILENT_BACKOFF);
            ctx.gossip.probe(node);
        }
        let leads = |group: &Group| group.steward.as_ref().is_some_and(Steward::is_ready);
        self.is_plan_owed = ctx.missing_cancels.delay_starts(now);
        if self.is_plan_owed {
            return;
        }
        let mut waiting = groups.values().filter(|group| leads(group) && group.state().has_claimable());
        if !waiting.any(|group| !ctx.gossip.is_large() || !self.is_all_in_flight(group)) {
            return;
        }
        if ctx.gossip.is_large() && !self.take_turn_to_plan(groups.values().filter(|it| leads(it)), now) {
            return;
        }
        let plan = self.plan(groups, &|ledger| groups.get(&ledger).is_some_and(leads), ctx);
        self.stalls.note(plan.left_to_others, now);
        for (victim, eviction) in plan.evictions {
            // A task has one eviction. Loads can show two of its attempts, which would take it from each other for ever.
            let held = ctx.shared().queue.amendment(victim, Topic::Evict(eviction.task));
            if !held.is_some_and(|held| matches!(held.val, Amendment::Evict(held) if held.attempt > eviction.attempt)) {
                ctx.amend(victim, Amendment::Evict(eviction));
            }
        }
        let mut nudges: BTreeMap<(NodeId, LedgerId), Vec<Invitation>> = BTreeMap::new();
        for (ledger, nodes, invitation) in plan.starts {
            // One nudge at a time, so that an answer is known for what it is. It starts the next plan.
            let is_busy = |&node: &NodeId| {
                let offered = nudges.get(&(node, ledger)).into_iter().flatten().map(|it| it.count as usize);
                self.open.contains_key(&(node, ledger)) || offered.sum::<usize>() >= MAX_UPDATE_ITEMS
            };
            let Some(steward) =
                groups.get_mut(&ledger).and_then(|it| it.steward.as_mut()).filter(|_| !nodes.iter().any(is_busy))
            else {
                continue;
            };
            if invitation.class.is_gang() {
                steward.pending_gangs.begin(invitation.class.clone(), nodes.iter().copied(), now);
            }
            for node in nodes {
                let nudge = nudges.entry((node, ledger)).or_default();
                match nudge
                    .last_mut()
                    .filter(|last| last.class == invitation.class && last.gpu_kind == invitation.gpu_kind)
                {
                    Some(last) => last.count += 1,
                    None => nudge.push(invitation.clone()),
                }
            }
        }
        for ((node, ledger), nudge) in nudges {
            let Some(group @ Group { steward: Some(steward), .. }) = groups.get(&ledger) else { continue };
            steward.tell(group.state(), node, Tell::Nudge(nudge.clone()), ctx);
            self.open.insert((node, ledger), (now, nudge));
        }
    }

    /// If it is too soon, a plan is owed instead.
    fn take_turn_to_plan<'a>(&mut self, led: impl Iterator<Item = &'a Group>, now: Time) -> bool {
        let applied = led.fold(0, |sum, group| group.state().applied.wrapping_add(sum));
        self.is_plan_owed = self.last_plan.is_some_and(|(at, seen)| seen == applied && now.since(at) < PLAN_INTERVAL);
        if !self.is_plan_owed {
            self.last_plan = Some((now, applied));
        }
        !self.is_plan_owed
    }

    /// Whether each task that could start has a nudge or a claim under way, so that a plan would add nothing.
    fn is_all_in_flight(&self, group: &Group) -> bool {
        let nudges = self.open.iter().filter(|((_, ledger), _)| *ledger == group.state().id);
        let invited = nudges.flat_map(|(_, (_, nudge))| nudge).filter(|it| !it.class.is_gang());
        let claims = group.steward.iter().flat_map(Steward::open_claims).count();
        let in_flight = invited.map(|it| it.count as usize).sum::<usize>() + claims;
        let mut jobs = group.state().unfinished();
        jobs.try_fold(in_flight, |left, (_, job)| left.checked_sub(job.claimable() as usize)).is_some()
    }

    fn plan(&self, groups: &BTreeMap<LedgerId, Group>, is_ours: &dyn Fn(LedgerId) -> bool, ctx: &Context) -> Plan {
        let targets =
            open_targets(&ctx.gossip).filter(|target| !self.skipped_until.contains_key(&target.node)).collect();
        let mut planner = Planner::new(ctx.shared(), ctx.now.wall, targets, None);
        for (&(node, ledger), (_, nudge)) in &self.open {
            for Invitation { class, count, gpu_kind } in nudge {
                if let Some(target) = planner.targets.iter_mut().find(|target| target.node == node) {
                    (0..*count).for_each(|_| drop(target.start(class, None, gpu_kind.as_deref(), ctx.now.wall)));
                }
                // A multi-node task counts once, by its pending gang.
                planner.note_in_flight(ledger, class, if class.is_gang() { 0 } else { *count });
            }
        }
        for (&ledger, steward) in groups.iter().filter_map(|(ledger, group)| Some((ledger, group.steward.as_ref()?))) {
            steward.open_claims().for_each(|class| planner.note_in_flight(ledger, class, 1));
        }
        let ours = groups.iter().filter(|(ledger, _)| is_ours(**ledger));
        if !ours.flat_map(|(_, group)| group.state().claimable_classes()).any(|class| planner.may_start(class)) {
            return Plan::default();
        }
        let is_refused = |job: &Summary| {
            let steward = groups.get(&job.key.ledger).and_then(|group| group.steward.as_ref());
            steward.is_some_and(|steward| steward.permits.is_refused(job.class()))
        };
        planner.run(|job| match is_ours(job.key.ledger) {
            true => !ctx.shared().queue.is_cancel_requested(job.key) && !is_refused(job),
            false => is_grantable(&ctx.gossip, job) && !self.stalls.contains(job, ctx.now.time),
        });

        let mut plan = Plan::default();
        for Start { job, parts, gpu_kind } in planner.starts {
            if is_ours(job.key.ledger) {
                let invitation =
                    Invitation { class: job.class().clone(), count: 1, gpu_kind: gpu_kind.map(Into::into) };
                plan.starts.push((job.key.ledger, parts.into_iter().map(|(node, _)| node).collect(), invitation));
            } else {
                plan.left_to_others.push((job.key, job.version));
            }
        }
        for (victim, eviction) in planner.evictions {
            match eviction.preemptor.and_then(|preemptor| ctx.shared().queue.get(preemptor)) {
                Some(preemptor) if !is_ours(preemptor.key.ledger) => {
                    plan.left_to_others.push((preemptor.key, preemptor.version))
                }
                _ => plan.evictions.push((victim, eviction)),
            }
        }
        plan
    }
}
