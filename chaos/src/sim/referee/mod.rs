//! The safety checks. They read what processes did and what clients were told.

mod access;
mod copies;
mod declines;
mod dependencies;
mod gangs;
mod orders;
mod pruning;
mod records;
mod rules;

use std::collections::BTreeSet;

use peerq_model::{Cause, JobKey, JobState, OnLost, Outcome, Submitted, Summary};
use peerq_placement::{Launch, inspect::REBUILD_GAP};

use super::{
    Check, Rare, Violation,
    host::{Fate, GPU_MIB},
    run::Run,
    world::{HostId, World, tell},
};

impl World {
    pub fn fail(&mut self, check: Check, what: String) {
        if self.is_garbled() && !matches!(check, Check::Recovers | Check::NoSpin) {
            return;
        }
        tell!(self, None, "VIOLATION {check:?}: {what}");
        self.referee.violation.get_or_insert(Violation { check, what });
    }

    pub fn require(&mut self, holds: bool, check: Check, what: impl FnOnce(&Self) -> String) {
        if !holds {
            self.fail(check, what(self));
        }
    }

    /// A ledger that is rebuilt empty retires in the same sync, and leaves only its tombstone to show for it.
    pub fn look_for_rebuild(&mut self, job: usize) {
        let Some(JobKey { ledger, .. }) = self.jobs[job].key.filter(|_| !self.is_salvaged(job)) else { return };
        let facts = self.peers().filter_map(|(host, peer)| Some((host, peer.gossip().state().ledger(ledger)?)));
        let witness = facts.filter(|(_, fact)| fact.version >= REBUILD_GAP).map(|(host, _)| host).next();
        witness.into_iter().for_each(|host| self.check_rebuild(host, ledger));
    }

    pub fn check_key(&mut self, job: usize, key: JobKey) {
        let first = *self.jobs[job].key.get_or_insert(key);
        if first != key {
            self.look_for_rebuild(job);
        }
        let is_refused = matches!(self.jobs[job].told, Some(Submitted::Refused(_)));
        let name = |world: &Self| world.jobs[job].work.name.clone();
        self.require(first == key || self.is_salvaged(job), Check::OneJob, |world| {
            format!("{} is both {first:?} and {key:?}", name(world))
        });
        self.require(!is_refused, Check::OneJob, |world| format!("{} exists, though it was refused", name(world)));
    }

    pub fn check_launch(&mut self, place: usize) {
        let Run { host, claim, .. } = self.runs[place];
        self.referee.launches.insert((self.hosts[host].id, claim), place);
        self.check_allocation(place);
        self.check_rules(place);
    }

    /// The run is launched, or takes back what it lent.
    pub fn check_allocation(&mut self, place: usize) {
        let (run, host) = (&self.runs[place], &self.hosts[self.runs[place].host]);
        let others = host.supervisor.held.values().filter(|&&other| other != place).map(|&other| &self.runs[other]);
        let others = others.filter(|it| it.holds_resources());
        let borrows_gpu = others.clone().any(|other| {
            run.allocation.gpus.iter().any(|it| other.allocation.gpus.contains(it) && other.occupying().gpus.is_empty())
        });
        let borrows_core =
            others.clone().any(|other| run.allocation.cores.iter().any(|it| other.allocation.cores.contains(it)));
        let all: Vec<_> = others.chain([run]).map(Run::occupying).collect();
        let cores: Vec<u32> = all.iter().flat_map(|it| &it.cores).copied().collect();
        let mut fits = host.supervisor.held.get(&run.claim).is_none_or(|&held| held == place)
            && cores.iter().collect::<BTreeSet<_>>().len() == cores.len()
            && all.iter().map(|it| it.cpus).sum::<u32>() <= host.hardware.machine.cpus
            && all.iter().map(|it| it.mem_mib).sum::<u64>() <= host.hardware.machine.mem_mib;
        let needs = &self.jobs[run.job].work.request.class.needs;
        let (gpus, share_mib) = needs.gpus.as_ref().map_or((0, None), |gpus| (gpus.count as usize, gpus.share_mib));
        let mut cpus = needs.cpus.iter().chain(&self.jobs[run.job].asked.cpus);
        fits &= cpus.any(|&count| count as usize == run.allocation.cores.len())
            && (gpus, share_mib) == (run.allocation.gpus.len(), run.allocation.share_mib);
        let mut shares = false;
        for gpu in &run.allocation.gpus {
            let holders = || all.iter().filter(|it| it.gpus.contains(gpu));
            fits &= holders().map(|it| it.share_mib.unwrap_or(GPU_MIB)).sum::<u64>() <= GPU_MIB;
            shares |= holders().count() > 1;
        }
        let states = [(shares, Rare::SharedGpu), (borrows_gpu, Rare::BorrowedGpu), (borrows_core, Rare::BorrowedCore)];
        states.into_iter().filter(|(is_reached, _)| *is_reached).for_each(|(_, state)| self.note(state));
        self.require(fits, Check::Exclusive, |world| {
            format!(
                "{} got {:?}, which is not free or not what it asked",
                world.label(place),
                world.runs[place].allocation
            )
        });
    }

    pub fn check_start(&mut self, place: usize, launch: &Launch) {
        let Run { job, task, .. } = self.runs[place];
        self.check_key(job, launch.job);
        let earlier = self.jobs[job].runs.entry(task).or_default().clone();
        self.jobs[job].runs.entry(task).or_default().push(place);
        self.check_executing(place);
        self.check_all_nodes(place);
        self.check_dependencies(place);
        if !earlier.is_empty() {
            self.note(Rare::Retried);
        }
        if (launch.info.on_lost == OnLost::Race && launch.info.may_rerun()) || self.is_salvaged(job) {
            return;
        }
        for before in earlier {
            let run = &self.runs[before];
            let was_lost = self.parts_of(before).any(|part| self.may_count_as_lost(part));
            let was_requeued = self.parts_of(before).any(|part| self.may_be_requeued(part));
            let has_failed = run.outcome().is_some_and(|outcome| outcome.state() == JobState::Failed);
            let was_retried = has_failed && launch.info.request.retries > 0;
            let is_next = run.attempt < launch.attempt && launch.info.may_rerun();
            let both = |world: &Self| format!("{} started after {}", world.label(place), world.label(before));
            self.require(is_next, Check::NoOverlap, both);
            self.require(was_lost || was_requeued || was_retried, Check::Undisturbed, |world| {
                both(world) + ", which was never lost"
            });
            if was_requeued && !was_lost {
                self.note(Rare::Requeued);
            }
            if was_retried {
                self.note(Rare::FailureRetried);
            }
        }
        // Those two kinds can be given up for lost while a launch is still on its way.
        let may_be_late = self.jobs[job].is_task_cancelled(task) || launch.info.request.attached;
        self.require(!self.jobs[job].is_taken_for_over || may_be_late, Check::InOrder, |world| {
            format!("{} started after a job that waited for its end", world.label(place))
        });
        self.require(self.jobs[job].ending.is_none() || may_be_late, Check::OneOutcome, |world| {
            format!("{} started after its job had ended", world.label(place))
        });
    }

    /// The run has just started, thawed or resumed. A placeholder matters only once its script has started.
    pub fn check_executing(&mut self, part: usize) {
        let Some(place) = self.script_of(part) else { return };
        let Run { job, task, .. } = self.runs[place];
        let (request, runs) = (&self.jobs[job].work.request, &self.jobs[job].runs);
        let is_salvaged = self.is_salvaged(job);
        let is_rival = |&other: &usize| match &self.runs[other] {
            _ if other == place => false,
            // A rebuilt ledger may repeat work, but must know of all that the remaining members run.
            run if is_salvaged => {
                run.is_executing()
                    && run.key == self.runs[place].key
                    && [run.host, self.runs[place].host].iter().all(|&host| self.hosts[host].is_member())
            }
            _ => other > place || self.parts_of(other).any(|part| self.runs[part].is_executing()),
        };
        let rival = runs[&task].iter().copied().find(is_rival);
        if request.on_lost == Some(OnLost::Race) && !request.no_requeue && !request.attached {
            return rival.into_iter().for_each(|_| self.note(Rare::Raced));
        }
        if let Some(limit) = request.array.as_ref().and_then(|array| array.max_running).filter(|_| !is_salvaged) {
            let counts = |run: &&Run| run.is_executing() && !self.jobs[job].may_be_left_running(run.task);
            let executing = runs.values().flatten().map(|&run| &self.runs[run]).filter(counts).count() as u32;
            self.require(executing <= limit, Check::ArrayLimit, |world| {
                format!("{} is over %{limit}", world.label(place))
            });
            if executing == limit {
                self.note(Rare::ArrayAtLimit);
            }
        }
        if let Some(rival) = rival {
            let on = |run: usize| format!("{} on {}", self.label(run), self.name(self.runs[run].host));
            self.fail(Check::NoOverlap, format!("{} runs in spite of {}", on(part), on(rival)));
        }
    }

    pub fn check_kill(&mut self, place: usize) {
        self.look_for_rebuild(self.runs[place].job);
        let (run, job) = (&self.runs[place], &self.jobs[self.runs[place].job]);
        let has_no_script = self.script_of(place).is_some_and(|script| self.runs[script].outcome().is_some());
        let ends_on_silence = job.may_be_left_running(run.task) || has_no_script;
        // A rebuilt ledger keeps every attempt of every job that it has heard of.
        let is_unheard_of = self.is_salvaged(run.job)
            && self
                .peer(run.host)
                .and_then(|peer| peer.gossip().state().queue.get(run.key))
                .is_none_or(|it| self.job_of(&it.info.request) != Some(run.job));
        let is_just = run.is_frozen
            || (run.clock_start.is_none() && run.is_past_deadline(self.now))
            || ends_on_silence
            || is_unheard_of;
        self.require(is_just, Check::Undisturbed, |world| {
            format!("{} was killed within its lease", world.label(place))
        });
    }

    /// The host has new word of a job, which its clients can now read.
    pub fn check_summary(&mut self, host: HostId, key: JobKey) {
        let Some(daemon) = &mut self.hosts[host].daemon else { return };
        let Some(summary) = daemon.peer.gossip().state().queue.get(key).cloned() else {
            return self.check_dropped(host, key);
        };
        let is_final = summary.state().is_final();
        let was_final = if is_final { !daemon.finals.insert(key) } else { daemon.finals.contains(&key) };
        let Some(job) = self.job_of(&summary.info.request) else { return };
        let name = self.jobs[job].work.name.clone();
        // A ledger whose jobs were all lost retires in the step that rebuilds it, so its new log is never stored.
        if summary.version >= REBUILD_GAP && !self.referee.ledgers.entry(key.ledger).or_default().is_rebuilt {
            self.check_rebuild(host, key.ledger);
        }
        self.check_key(job, key);
        self.check_hold(job, &summary);
        self.require(is_final || !was_final, Check::OneOutcome, |world| {
            format!("{} took back the final state of {name}", world.name(host))
        });
        match self.jobs[job].ending.clone() {
            _ if !is_final => {}
            Some(first) => {
                let is_same = (&first.outcome, &first.finished) == (&summary.outcome, &summary.finished);
                self.require(is_same || self.is_salvaged(job), Check::OneOutcome, |_| {
                    format!("{name} ended as {:?} and as {:?}", first.finished, summary.finished)
                });
            }
            None => {
                tell!(self, host, "shows {name} as {}", summary.state());
                self.check_ending(job, &summary);
                self.jobs[job].ending = Some(summary);
                if self.has_lost_dependency(&self.jobs[job]) {
                    self.note(Rare::DependencyPruned);
                }
            }
        }
    }

    /// Whether its ledger could have had cause to give it up.
    fn may_count_as_lost(&self, place: usize) -> bool {
        let run = &self.runs[place];
        run.has_vanished
            || self.hosts[run.host].fate != Fate::Member
            || run.is_past_deadline(self.now)
            || run.ended_by(&Cause::Lost)
    }

    fn check_ending(&mut self, place: usize, summary: &Summary) {
        let (job, count) = (&self.jobs[place], |state| summary.finished.get(&state).copied().unwrap_or(0));
        let tasks_that_ended = |state| {
            let ended_so = |run: usize| self.runs[run].outcome().is_some_and(|outcome| outcome.state() == state);
            job.runs.values().filter(|runs| runs.iter().flat_map(|&it| self.parts_of(it)).any(ended_so)).count() as u32
        };
        let was_declined = matches!(&summary.outcome, Some(Outcome { cause: Cause::Declined(_), .. }))
            || (summary.info.request.array.is_some()
                && summary.last_decline.is_some()
                && job.runs.values().all(Vec::is_empty));
        let gives_way_for_good = self.has_opted_in(place) && !summary.info.may_rerun();
        let cancelled = (0..summary.info.task_count()).filter(|&it| job.is_task_cancelled(summary.info.task_at(it)));
        let may_be_unmet = !job.work.request.after.is_empty();
        let is_true = summary.finished.values().sum::<u32>() == summary.info.task_count()
            && count(JobState::Completed) <= tasks_that_ended(JobState::Completed)
            && count(JobState::Timeout) <= tasks_that_ended(JobState::Timeout)
            && (count(JobState::Failed) <= tasks_that_ended(JobState::Failed) || was_declined)
            && (count(JobState::Cancelled) <= cancelled.count() as u32 || gives_way_for_good || may_be_unmet);
        self.require(is_true, Check::OneOutcome, |world| {
            format!("{} ended as {:?}, which is not what happened", world.jobs[place].work.name, summary.finished)
        });
        match summary.outcome.as_ref().map(|outcome| &outcome.cause) {
            Some(Cause::Declined(_)) => self.check_giving_up(place),
            Some(Cause::Unmet(_)) => self.note(Rare::Unmet),
            Some(Cause::Lost) => self.note(Rare::EndedLost),
            _ => {}
        }
    }
}
