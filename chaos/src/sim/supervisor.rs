//! The supervisor, and the processes under it. It outlives the daemon, enforces deadlines and time limits on its own,
//! and keeps each result until it is told to forget it.

use std::{collections::BTreeMap, time::Duration};

use peerq_gossip::Time;
use peerq_model::{Cause, ClaimId, Outcome};
use peerq_placement::{Epoch, Hold, Input, Launch};

use super::{
    Rare,
    run::{Phase, Run, Suspension},
    stalls::Stall,
    world::{Event, HostId, MS, Micros, SECOND, World, tell},
};

const EXIT_ON_TERM: i32 = 143;
const EXIT_ON_KILL: i32 = 137;

type Deed = fn(&mut World, usize);

#[derive(Default)]
pub struct Supervisor {
    pub is_connected: bool,
    /// It has died, and its processes run on until the next supervisor kills them.
    pub is_dead: bool,
    pub stall: Option<Stall>,
    /// Places in [`World::runs`].
    pub held: BTreeMap<ClaimId, usize>,
}

impl Supervisor {
    pub fn is_heard(&self) -> bool {
        self.is_connected && self.stall.is_none()
    }
}

impl World {
    pub fn label(&self, run: usize) -> String {
        let Run { job, task, attempt, is_placeholder, .. } = &self.runs[run];
        let task = task.map_or(String::new(), |task| format!("[{task}]"));
        let part = if *is_placeholder { "a part of " } else { "" };
        format!("{part}{}{task} attempt {attempt}", self.jobs[*job].work.name)
    }

    /// Connects the daemon to its supervisor, starting a new one if the last has died.
    pub fn supervise(&mut self, host: HostId) {
        if self.hosts[host].daemon.is_none() || self.hosts[host].supervisor.is_connected {
            return;
        }
        if self.hosts[host].supervisor.stall.is_some() {
            return self.watch_stall(host);
        }
        if self.hosts[host].supervisor.is_dead {
            self.kill_everything(host);
        }
        self.hosts[host].supervisor.is_connected = true;
        let held = self.hosts[host].supervisor.held.clone();
        self.input(host, Input::Supervised(held.keys().copied().collect()));
        held.into_values().for_each(|run| self.report(run));
    }

    pub fn lose_daemon(&mut self, host: HostId) {
        self.hosts[host].supervisor.stall.iter_mut().for_each(Stall::lose_daemon);
        self.hosts[host].supervisor.is_connected = false;
        if self.hosts[host].supervisor.is_dead {
            self.kill_everything(host);
        }
        for &run in self.hosts[host].supervisor.held.values() {
            self.runs[run].daemon_knows_deadline = false;
            if self.runs[run].is_executing() {
                self.tally.note(Rare::SurvivedRestart);
            }
        }
    }

    /// The promises assume that the daemon or the supervisor watches each deadline, so with neither the runs die now.
    pub fn kill_supervisor(&mut self, host: HostId) {
        self.end_stall(host);
        let supervisor = &mut self.hosts[host].supervisor;
        (supervisor.is_dead, supervisor.is_connected) = (true, false);
        let knows_all = supervisor.held.values().all(|&run| self.runs[run].daemon_knows_deadline);
        if !knows_all || self.hosts[host].daemon.as_ref().is_none_or(|daemon| daemon.paused_until > self.now) {
            self.kill_everything(host);
        }
        self.input(host, Input::Unsupervised);
    }

    pub fn kill_everything(&mut self, host: HostId) {
        for run in std::mem::take(&mut self.hosts[host].supervisor).held.into_values() {
            if self.runs[run].outcome().is_none() {
                tell!(self, host, "{} dies", self.label(run));
            }
            let run = &mut self.runs[run];
            let outcome = run.outcome().cloned().unwrap_or(Cause::Lost.into());
            (run.phase, run.has_vanished) = (Phase::Ended { outcome, cleaning_until: None }, !run.is_forgotten);
        }
    }

    /// Only placeholders have a prolog that takes time, since only they are waited for.
    pub fn launch(&mut self, host: HostId, launch: &Launch) {
        let Some(job) = self.job_of(&launch.info.request) else { return };
        if !self.hosts[host].supervisor.is_connected {
            return;
        }
        let deadline = launch.deadline.map(|deadline| self.hosts[host].clock.when(deadline));
        let saved = self.jobs[job].work_left.get(&launch.task).copied();
        let run = self.runs.len();
        self.runs.push(Run::new(host, job, launch, deadline, saved.unwrap_or(self.jobs[job].work.run_time)));
        self.check_launch(run);
        self.check_payload(host, job, launch);
        self.hosts[host].supervisor.held.insert(launch.claim, run);
        if let Some(wait) = self.outage_for(run).filter(|&wait| wait > 0) {
            (self.runs[run].phase, self.runs[run].is_hung) = (Phase::Prolog { until: self.now + wait }, true);
            return self.tend_run(run);
        }
        if launch.is_placeholder {
            self.runs[run].phase = Phase::Prolog { until: self.now + self.dice.span(100..SECOND / 2) };
            return self.tend_run(run);
        }
        if self.end_prolog(run) {
            if launch.info.freezes() && deadline.is_none() {
                tell!(self, host, "{} is pinned", self.label(run));
                self.note(Rare::PinnedGrant);
            }
            self.note(Rare::Launched);
            self.check_start(run, launch);
            self.tend_run(run);
        }
    }

    pub fn extend(&mut self, host: HostId, claim: ClaimId, deadline: Option<Time>) {
        let Some(place) = self.commanded(host, claim) else { return };
        let deadline = deadline.map(|deadline| self.hosts[host].clock.when(deadline));
        if deadline.is_none() && self.runs[place].deadline.is_some() {
            tell!(self, host, "{} is pinned", self.label(place));
            self.note(Rare::PinnedLater);
        }
        let run = &mut self.runs[place];
        (run.deadline, run.daemon_knows_deadline) = (deadline, true);
        if run.is_frozen && !run.is_past_deadline(self.now) {
            run.is_frozen = false;
            tell!(self, host, "{} thaws", self.label(place));
            self.note(Rare::Thawed);
            self.execute_if_free(place);
        }
        self.tend_run(place);
    }

    pub fn unpin(&mut self, host: HostId, claim: ClaimId, deadline: Time, epoch: Epoch) {
        let Some(run) = self.commanded(host, claim) else { return };
        if self.runs[run].deadline.is_none() {
            tell!(self, host, "{} is unpinned", self.label(run));
            self.note(Rare::Unpinned);
        }
        self.extend(host, claim, Some(deadline));
        if self.hosts[host].supervisor.is_heard() {
            self.input(host, Input::Unpinned(claim, epoch));
        }
    }

    /// The daemon writes to the cgroup itself, so this needs no supervisor.
    pub fn freeze(&mut self, host: HostId, claim: ClaimId) {
        let Some(&run) = self.hosts[host].supervisor.held.get(&claim) else { return };
        if self.runs[run].is_executing() && self.hosts[host].supervisor.is_dead {
            self.note(Rare::FrozenByDaemon);
        }
        self.freeze_run(run);
    }

    pub fn stop(&mut self, host: HostId, claim: ClaimId) {
        let Some(run) = self.commanded(host, claim).filter(|&run| self.runs[run].stopped_for.is_none()) else { return };
        self.check_stop(run);
        self.stop_run(run, Cause::Cancelled);
        self.tend_run(run);
    }

    pub fn kill(&mut self, host: HostId, claim: ClaimId) {
        let Some(run) = self.commanded(host, claim) else { return };
        self.note(Rare::Killed);
        self.check_kill(run);
        self.kill_run(run);
    }

    pub fn signal(&mut self, host: HostId, claim: ClaimId) {
        let Some(run) = self.commanded(host, claim) else { return };
        self.check_notice(run);
        self.signal_run(run);
        self.tend_run(run);
    }

    pub fn set_limit(&mut self, host: HostId, claim: ClaimId, limit: Option<Duration>) {
        let Some(place) = self.commanded(host, claim).filter(|&run| self.runs[run].time_limit != limit) else { return };
        tell!(self, host, "{} has the time limit {limit:?}", self.label(place));
        self.note(Rare::LimitChanged);
        let run = &mut self.runs[place];
        run.time_limit = limit;
        let warned_at = run.clock_start.zip(run.time_before_warning()).map(|(start, span)| start + span);
        run.was_warned &= warned_at.is_some_and(|when| when <= self.now);
        self.tend_run(place);
    }

    pub fn forget_result(&mut self, host: HostId, claim: ClaimId) {
        let supervisor = &mut self.hosts[host].supervisor;
        let Some(&run) = supervisor.held.get(&claim).filter(|_| supervisor.is_connected) else { return };
        let run = &mut self.runs[run];
        run.is_forgotten = run.outcome().is_some();
        if !run.holds_resources() {
            supervisor.held.remove(&claim);
        }
    }

    /// Does what is due, and looks again when something next is.
    pub fn tend_run(&mut self, place: usize) {
        while !self.hosts[self.runs[place].host].supervisor.is_dead {
            let Some((due, deed)) = self.next_deed(place) else { return };
            if due <= self.now {
                deed(self, place);
                continue;
            }
            let next_look = &mut self.runs[place].next_look;
            if *next_look <= self.now || due < *next_look {
                *next_look = due;
                self.at(due, Event::Run(place));
            }
            return;
        }
    }

    /// The live run that an order names, if the order reaches the supervisor, or the daemon stands in for that.
    pub fn commanded(&self, host: HostId, claim: ClaimId) -> Option<usize> {
        let supervisor = &self.hosts[host].supervisor;
        let held = supervisor.held.get(&claim).copied();
        held.filter(|&run| {
            (supervisor.is_connected || supervisor.stall.is_some()) && self.runs[run].outcome().is_none()
        })
    }

    pub fn execute_if_free(&mut self, place: usize) {
        let run = &mut self.runs[place];
        if run.phase == Phase::Still && !run.is_frozen && !run.is_past_deadline(self.now) && !run.is_suspended() {
            run.phase = Phase::Executing { since: self.now };
            self.check_executing(place);
        }
    }

    pub fn end_run(&mut self, place: usize, outcome: Outcome) {
        let code = outcome.exit_code.map_or(String::new(), |code| format!(" {code}"));
        tell!(self, self.runs[place].host, "{} ends: {:?}{code}", self.label(place), outcome.cause);
        let cleaning_until = self.dice.chance(0.1).then(|| self.now + self.dice.span(MS..SECOND));
        let run = &mut self.runs[place];
        run.hold_still(self.now);
        run.phase = Phase::Ended { outcome, cleaning_until };
        // A job that asks to be requeued keeps checkpoints.
        if self.jobs[run.job].work.request.requeue && !run.is_placeholder {
            self.jobs[run.job].work_left.insert(run.task, run.work_left);
        }
        cleaning_until.into_iter().for_each(|until| self.at(until, Event::Run(place)));
        self.report(place);
    }

    fn next_deed(&self, place: usize) -> Option<(Micros, Deed)> {
        let run = &self.runs[place];
        let deeds: &[(Option<Micros>, Deed)] = match run.phase {
            Phase::Prolog { .. } | Phase::Ended { .. } if self.hosts[run.host].supervisor.stall.is_some() => &[],
            Phase::Prolog { until } => &[(Some(until), |world, run| _ = world.end_prolog(run))],
            Phase::Ended { cleaning_until, .. } => &[(cleaning_until, Self::end_cleaning)],
            Phase::Executing { .. } | Phase::Still => &[
                (run.done_at().filter(|_| run.stopped_for.is_none()), Self::finish_work),
                (run.parts_at(), Self::part),
                (run.freezes_at(), Self::freeze_run),
                (run.time_is_up_at(), Self::time_out),
                (run.warns_at(), Self::warn),
                (run.suspension_moves_at(), Self::move_suspension),
            ],
        };
        deeds.iter().filter_map(|&(due, deed)| Some((due?, deed))).min_by_key(|(due, _)| *due)
    }

    pub fn lacks_something(&self, host: HostId, job: usize) -> bool {
        self.jobs[job].work.declined_on.iter().any(|name| name == self.name(host))
    }

    fn outage_for(&self, run: usize) -> Option<Micros> {
        let Run { host, job, .. } = self.runs[run];
        self.hosts[host].outage.filter(|_| self.jobs[job].work.user != "root")
    }

    /// Returns whether the run has started.
    fn end_prolog(&mut self, place: usize) -> bool {
        let Run { host, job, .. } = self.runs[place];
        let refusal = if self.runs[place].is_past_deadline(self.now) {
            Some((Cause::Unstarted, Rare::LateLaunch))
        } else if self.runs[place].is_hung || self.outage_for(place).is_some() || self.lacks_something(host, job) {
            Some((Cause::Declined("no such folder".into()), Rare::Declined))
        } else {
            self.hosts[host].is_faulty.then(|| (Cause::NodeFault("the prolog failed".into()), Rare::NodeFault))
        };
        if let Some((cause, state)) = refusal {
            self.note(state);
            if cause != Cause::Unstarted {
                self.jobs[job].declined_at.entry(host).or_insert(self.now);
            }
            self.end_run(place, cause.into());
            return false;
        }
        if self.jobs[job].declined_at.contains_key(&host) {
            self.note(Rare::StartedAfterDecline);
        }
        let run = &mut self.runs[place];
        (run.phase, run.clock_start) = (Phase::Executing { since: self.now }, Some(self.now));
        tell!(self, host, "{} starts", self.label(place));
        self.report(place);
        true
    }

    fn finish_work(&mut self, run: usize) {
        self.end_run(run, ending(Cause::Exited, self.jobs[self.runs[run].job].work.exit_code));
    }

    fn part(&mut self, run: usize) {
        self.runs[run].parting.take().into_iter().for_each(|(_, outcome)| self.end_run(run, outcome));
    }

    fn time_out(&mut self, run: usize) {
        self.note(Rare::TimedOut);
        self.stop_run(run, Cause::TimeLimit);
    }

    fn warn(&mut self, run: usize) {
        self.note(Rare::Warned);
        self.runs[run].was_warned = true;
        self.signal_run(run);
    }

    /// Unless it is deaf, a script saves its work and exits with status 1.
    fn signal_run(&mut self, place: usize) {
        tell!(self, self.runs[place].host, "{} gets its signal", self.label(place));
        let (when, run) = (self.now + self.dice.span(MS..SECOND), &mut self.runs[place]);
        if !run.is_placeholder && !self.jobs[run.job].work.is_deaf {
            run.parting.get_or_insert((when, ending(Cause::Exited, 1)));
        }
    }

    /// One that is not executing is killed without running again.
    fn stop_run(&mut self, place: usize, cause: Cause) {
        tell!(self, self.runs[place].host, "{} is told to stop", self.label(place));
        let (when, run) = (self.now + self.dice.span(MS..3 * SECOND), &mut self.runs[place]);
        (run.stopped_for, run.parting) = (Some(cause.clone()), Some((when, ending(cause, EXIT_ON_TERM))));
        run.suspension.take_if(|it| matches!(it, Suspension::Checkpointing { .. }));
        if !run.is_executing() {
            self.kill_run(place);
        }
    }

    fn kill_run(&mut self, place: usize) {
        let run = &self.runs[place];
        let cause = run.stopped_for.clone().unwrap_or(Cause::Lost);
        self.end_run(place, Outcome { exit_code: run.clock_start.map(|_| EXIT_ON_KILL), ..cause.into() });
    }

    fn freeze_run(&mut self, place: usize) {
        let run = &mut self.runs[place];
        if run.is_frozen || !matches!(run.phase, Phase::Executing { .. } | Phase::Still) {
            return;
        }
        (run.is_frozen, run.was_frozen) = (true, true);
        run.hold_still(self.now);
        let (host, is_stopping) = (run.host, run.stopped_for.is_some());
        tell!(self, host, "{} is frozen", self.label(place));
        self.note(Rare::Frozen);
        if is_stopping && !self.hosts[host].supervisor.is_dead {
            self.kill_run(place);
        }
    }

    fn end_cleaning(&mut self, place: usize) {
        let Run { host, claim, is_forgotten, ref mut phase, .. } = self.runs[place];
        if let Phase::Ended { cleaning_until, .. } = phase {
            *cleaning_until = None;
        }
        if is_forgotten {
            self.hosts[host].supervisor.held.remove(&claim);
        }
        if self.hosts[host].supervisor.is_connected {
            self.input(host, Input::Held(claim, None));
        }
    }

    pub fn report(&mut self, run: usize) {
        let Run { host, claim, was_warned, ref phase, .. } = self.runs[run];
        let supervisor = &self.hosts[host].supervisor;
        let is_by_daemon = supervisor.stall.as_ref().is_some_and(|stall| stall.is_noticed);
        match phase.clone() {
            _ if !supervisor.is_heard() && !is_by_daemon => {}
            Phase::Prolog { .. } => {}
            Phase::Executing { .. } | Phase::Still => self.input(host, Input::Started(claim)),
            Phase::Ended { outcome, cleaning_until } => {
                if was_warned {
                    self.input(host, Input::Warned(claim));
                }
                let hold = (cleaning_until.is_some() || is_by_daemon).then_some(Hold::Cleaning);
                self.input(host, Input::Ended(claim, outcome, hold));
            }
        }
    }
}

fn ending(cause: Cause, exit_code: i32) -> Outcome {
    Outcome { exit_code: Some(exit_code), ..cause.into() }
}
