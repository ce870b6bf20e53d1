//! What gossip tells a runner to do to its attempts: stop, requeue, suspend, resume, or change a time limit.
//!
//! Orders are states, not messages, so following them again after a restart is always right.

use super::{
    Attempt, Runner, Stage,
    attempt::{Pause, Requeue},
};
use crate::{
    Effect,
    breaks::Break,
    context::Context,
    model::{Cause, ClaimId, Eviction, JobKey, JobState, Outcome, Summary, TaskTopic, Topic, Trouble, limits},
    policy::duration_text,
};

impl Attempt {
    /// Whether it is suspended and off its cores, and if so whether it is off its GPUs too.
    pub(super) fn vacancy(&self) -> Option<bool> {
        match &self.pause.as_ref().filter(|_| self.peers.is_empty())?.stage {
            Stage::Suspended(held) => Some(held.is_none()),
            _ => None,
        }
    }

    /// Turns the ending into a requeue, where the attempt was asked to make way and did not simply finish.
    pub(super) fn interpret(&self, outcome: Outcome, ctx: &Context) -> Outcome {
        let (request, is_own_exit) = (&self.info.request, matches!(outcome.cause, Cause::Exited | Cause::Signal(_)));
        // One that is evicted before its launch must not keep its number, or its next try would be evicted too.
        let is_stopped = matches!(outcome.cause, Cause::Cancelled | Cause::TimeLimit) || !self.is_launched;
        let gave_up = is_own_exit && self.was_warned && outcome.state() != JobState::Completed;
        let reason = match &self.requeue {
            _ if self.is_placeholder() && !(request.requeue && outcome.cause == Cause::TimeLimit) => None,
            _ if ctx.shared().queue.is_task_cancelled(self.job, self.task) => None,
            Some(requeue) if is_stopped || (is_own_exit && (!requeue.is_preemption || request.warning.is_some())) => {
                Some(requeue.reason.clone())
            }
            _ if request.requeue && (outcome.cause == Cause::TimeLimit || gave_up) => Some(format!(
                "it reached its time limit of {}",
                duration_text(request.class.time_limit.unwrap_or_default().as_secs())
            )),
            _ => None,
        };
        // A script whose start hung until another node gave up has cost its task nothing.
        let never_ran = !self.peers.is_empty() && outcome.cause == Cause::Cancelled && outcome.exit_code.is_none();
        let cause = if never_ran && !self.is_placeholder() { Cause::Unstarted } else { outcome.cause.clone() };
        Outcome { cause: reason.map_or(cause, Cause::Requeued), ..outcome }
    }
}

impl Runner {
    pub(crate) fn follow_orders(&mut self, job: JobKey, ctx: &mut Context) {
        let claims: Vec<ClaimId> = self.running().filter(|attempt| attempt.job == job).map(|it| it.claim).collect();
        claims.into_iter().for_each(|claim| self.follow(claim, ctx));
    }

    /// For when effects may have been lost: with a supervisor, or on a failing disk.
    pub(crate) fn repeat_orders(&mut self, ctx: &mut Context) {
        for attempt in self.attempts.values_mut().filter(|attempt| attempt.outcome.is_none()) {
            attempt.is_stopping = false;
            if ctx.shared().queue.task_changes(attempt.job).any(|it| is_time_limit(it.val.topic())) {
                ctx.effects.push(Effect::Limit(attempt.claim, attempt.info.request.class.time_limit));
            }
            ctx.effects.extend(attempt.pause.as_ref().map(|pause| Effect::Park(attempt.claim, pause.is_parked)));
            match attempt.pause.as_ref().map(|pause| &pause.stage) {
                _ if ctx.disk_failure.is_some() => {}
                Some(Stage::Suspending) => ctx.effects.push(attempt.suspension()),
                Some(Stage::Resuming) => ctx.effects.push(Effect::Resume(attempt.claim)),
                _ => {}
            }
        }
        let claims: Vec<ClaimId> = self.running().map(|attempt| attempt.claim).collect();
        claims.into_iter().for_each(|claim| self.follow(claim, ctx));
    }

    /// The records that these orders rest on did not reach the disk. They are given again once it takes writes.
    pub(super) fn withdraw_orders(&mut self, ctx: &mut Context) {
        ctx.effects.retain(|effect| match effect {
            Effect::Suspend { .. } | Effect::Resume(_) | Effect::Signal { .. } => false,
            Effect::Stop(claim, _) => self.attempts.get(claim).is_none_or(|attempt| attempt.requeue.is_none()),
            _ => true,
        });
        for attempt in self.attempts.values_mut().filter(|attempt| attempt.requeue.is_some()) {
            (attempt.is_stopping, attempt.stop_at) = (false, None);
        }
    }

    /// These wait on time, on a preemptor, or on a borrower, none of which changes their own job.
    pub(super) fn follow_waiting_orders(&mut self, ctx: &mut Context) {
        let waiting = self.running().filter(|attempt| attempt.pause.is_some() || attempt.stop_at.is_some());
        let claims: Vec<ClaimId> = waiting.map(|attempt| attempt.claim).collect();
        claims.into_iter().for_each(|claim| self.follow(claim, ctx));
    }

    pub(crate) fn on_suspended(&mut self, claim: ClaimId, held: Option<String>, ctx: &mut Context) {
        let Some(attempt) = self.attempts.get_mut(&claim).filter(|attempt| attempt.outcome.is_none()) else { return };
        let Some(pause) = attempt.pause.as_mut().filter(|pause| pause.stage == Stage::Suspending) else { return };
        *pause = Pause { since: ctx.now.wall, stage: Stage::Suspended(held), is_parked: false };
        attempt.save(ctx);
        self.follow(claim, ctx);
        self.refresh();
    }

    pub(crate) fn on_resumed(&mut self, claim: ClaimId, ctx: &mut Context) {
        let Some(attempt) = self.attempts.get_mut(&claim).filter(|attempt| attempt.outcome.is_none()) else { return };
        let Some(pause) = attempt.pause.take_if(|pause| pause.stage == Stage::Resuming) else { return };
        if !pause.is_parked {
            attempt.paused_for += ctx.now.wall.since(pause.since);
        }
        attempt.save(ctx);
        self.follow(claim, ctx);
        self.refresh();
    }

    pub(crate) fn on_warned(&mut self, claim: ClaimId) {
        self.attempts.get_mut(&claim).into_iter().for_each(|attempt| attempt.was_warned = true);
    }

    /// A runner stops a job as soon as it sees the request, without waiting for the ledger.
    fn follow(&mut self, claim: ClaimId, ctx: &mut Context) {
        let can_resume = self.can_resume(claim) || Break::ResumeOverBorrower.is_on();
        let Some(attempt) = self.attempts.get_mut(&claim).filter(|it| it.outcome.is_none() && !it.is_stopping) else {
            return;
        };
        let queue = &ctx.shared().queue;
        let (summary, is_cancelled) =
            (queue.get(attempt.job).cloned(), queue.is_task_cancelled(attempt.job, attempt.task));
        let eviction = queue.eviction(attempt.job, attempt.task, attempt.number);
        let is_to_suspend = queue.is_suspend_requested(attempt.job) || eviction.is_some_and(|it| it.suspends);
        let is_halting = summary.as_ref().is_some_and(|job| job.halting.contains(&(ctx.me, claim)));
        if let Some(job) = summary.filter(|job| job.version > attempt.version) {
            self.inventory.is_stale |= attempt.take_amendments(&job, ctx);
        }
        self.inventory.is_stale |= attempt.follow_parking(ctx);
        // A suspension that has kept the GPUs has made no room, so the preemption falls back to a requeue.
        let requeues = |eviction: &Eviction| !eviction.suspends || attempt.vacancy() == Some(false);
        if let Some(eviction) = eviction.filter(|eviction| requeues(eviction) && !attempt.is_placeholder()) {
            attempt.mark_for_requeue(eviction.preemptor, ctx);
            if !attempt.is_launched {
                self.scan.leave_to_steward(attempt.job.ledger, attempt.info.request.class.clone(), ctx.now.time);
            }
        }
        let stage = attempt.pause.as_ref().map(|pause| &pause.stage);
        let wants_to_resume =
            matches!(stage, Some(Stage::Suspended(_))) && (!is_to_suspend || attempt.requeue.is_some());
        self.inventory.is_stale |= std::mem::replace(&mut attempt.wants_to_resume, wants_to_resume) != wants_to_resume;

        match (&attempt.requeue, stage) {
            _ if is_cancelled => self.stop(claim, Some("the job was cancelled".into()), ctx),
            _ if is_halting => {
                let line =
                    (!attempt.is_placeholder()).then(|| "stopping the job: another of its nodes has failed".into());
                self.stop(claim, line, ctx);
            }
            // The rest need a record, or a restart would mistake what has become of the attempt.
            _ if ctx.disk_failure.is_some() => {}
            _ if wants_to_resume && can_resume => {
                attempt.enter(Stage::Resuming, ctx);
                ctx.effects.push(Effect::Resume(claim));
            }
            (Some(requeue), None | Some(Stage::Suspended(_))) => {
                let line = format!("stopping the job for a requeue: {}", requeue.reason);
                if attempt.has_had_notice(ctx) {
                    self.stop(claim, Some(line), ctx);
                }
            }
            (None, None) if is_to_suspend && attempt.has_started => {
                attempt.enter(Stage::Suspending, ctx);
                ctx.effects.push(attempt.suspension());
            }
            _ => {}
        }
    }

    /// TERM, and later KILL.
    fn stop(&mut self, claim: ClaimId, line: Option<String>, ctx: &mut Context) {
        self.attempts.get_mut(&claim).into_iter().for_each(|it| (it.is_stopping, it.stop_at) = (true, None));
        self.end_by(claim, Effect::Stop(claim, line), ctx);
    }

    /// Whether nothing else is on its cores and GPUs now.
    fn can_resume(&self, claim: ClaimId) -> bool {
        let Some(attempt) = self.attempts.get(&claim).filter(|attempt| attempt.vacancy().is_some()) else {
            return true;
        };
        let (own, machine) = (&attempt.allocation, &self.inventory.machine);
        let others = self.attempts().filter(|it| it.claim != claim && it.holds_resources()).map(|it| it.occupying());
        let others: Vec<_> = others.chain(self.claims.values().map(|claim| claim.allocation.clone())).collect();
        let is_lent = |gpu| attempt.vacancy() == Some(true) && own.gpus.contains(&gpu);
        let is_foreign =
            machine.gpus.iter().any(|gpu| is_lent(gpu.id()) && matches!(gpu.trouble, Some(Trouble::Foreign(_))));
        others.iter().map(|other| other.cpus).sum::<u32>() + own.cpus <= machine.cpus.max(own.cpus)
            && others.iter().all(|it| {
                !it.cores.iter().any(|core| own.cores.contains(core)) && !it.gpus.iter().copied().any(is_lent)
            })
            && !is_foreign
    }
}

fn is_time_limit(topic: Topic) -> bool {
    matches!(topic, Topic::TimeLimit | Topic::OfTasks(TaskTopic::TimeLimit, _))
}

impl Attempt {
    /// A multi-node job lends nothing, as its nodes could not get it all back at one moment.
    fn suspension(&self) -> Effect {
        Effect::Suspend { claim: self.claim, lends: self.peers.is_empty() }
    }

    /// A restart must never find it running while its record says that it has lent its resources.
    fn enter(&mut self, stage: Stage, ctx: &mut Context) {
        let (since, is_parked) = self.pause.as_ref().map_or((ctx.now.wall, false), |it| (it.since, it.is_parked));
        self.pause = Some(Pause { since, stage, is_parked });
        self.save(ctx);
        // Nor may it find the order forgotten, and undo it.
        ctx.gossip.save(&mut ctx.journal);
        ctx.journal.require_sync();
    }

    /// An owner's suspension stops no clock while the attempt keeps GPUs, or the cores of several nodes. It lasts beyond
    /// the resume, for as long as the attempt waits for what it did lend. Returns whether that has changed.
    fn follow_parking(&mut self, ctx: &mut Context) -> bool {
        let (queue, lends_all) = (&ctx.shared().queue, self.vacancy() == Some(true));
        let Some(pause) = self.pause.as_mut().filter(|it| matches!(it.stage, Stage::Suspended(_))) else {
            return false;
        };
        let is_owners =
            queue.is_suspended_by_owner(self.job) || (pause.is_parked && !queue.is_suspended_by_admin(self.job));
        let is_parked = is_owners && !lends_all;
        if pause.is_parked == is_parked {
            return false;
        } else if is_parked {
            self.paused_for += ctx.now.wall.since(pause.since);
        }
        (pause.since, pause.is_parked) = (ctx.now.wall, is_parked);
        self.save(ctx);
        ctx.effects.push(Effect::Park(self.claim, is_parked));
        true
    }

    fn mark_for_requeue(&mut self, preemptor: Option<JobKey>, ctx: &mut Context) {
        if self.requeue.is_none() {
            let number = preemptor
                .and_then(|preemptor| ctx.shared().queue.get(preemptor))
                .map(|preemptor| preemptor.info.number);
            let reason =
                number.map_or("a user asked for it".into(), |number| format!("it was preempted by job {number}"));
            self.requeue = Some(Requeue { reason, is_preemption: preemptor.is_some() });
            self.save(ctx);
            ctx.journal.require_sync();
        }
    }

    /// Sends the warning of a preemption if that is still to do.
    fn has_had_notice(&mut self, ctx: &mut Context) -> bool {
        let is_preempted = self.requeue.as_ref().is_some_and(|requeue| requeue.is_preemption);
        let can_hear = self.pause.is_none() && self.launch.is_none();
        let Some(warning) = self.info.request.warning.filter(|_| is_preempted && can_hear) else { return true };
        if self.stop_at.is_none() {
            ctx.effects.push(Effect::Signal { claim: self.claim, signal: warning.signal, reach: warning.reach });
        }
        ctx.now.time >= *self.stop_at.get_or_insert(ctx.now.time + warning.before.min(limits::PREEMPTION_NOTICE))
    }

    /// Returns whether its time limit has changed.
    fn take_amendments(&mut self, job: &Summary, ctx: &mut Context) -> bool {
        let (class, layout) = (job.class_of(self.task), self.info.request.layout);
        let limit = class.time_limit;
        let has_changed = self.info.request.class.time_limit != limit;
        let is_as_job = (class, layout) == (job.class(), job.info.request.layout);
        self.info = if is_as_job { job.info.clone() } else { job.info.with_class(class.clone(), layout).into() };
        self.version = job.version;
        if has_changed {
            // After a restart, the stored limit is the one that the supervisor is given.
            self.save(ctx);
            ctx.journal.require_sync();
            self.launch.iter_mut().for_each(|launch| launch.info = self.info.clone());
            ctx.effects.push(Effect::Limit(self.claim, limit));
        }
        has_changed
    }
}
