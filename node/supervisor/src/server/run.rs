//! One run, from its launch until it is forgotten. This file has its state and its start; `control` has what happens
//! while it runs, and `finish` has its end.

use std::{collections::HashSet, fs::File, path::PathBuf, sync::atomic::Ordering::SeqCst, time::Duration};

use peerq_model::Error;

use super::{context::Context, step_records::StepRecords};
use crate::{
    child::{
        account::Account,
        job::{Job, MAX_REPORT_BYTES, StartStatus, declined, explain_hang},
        scratch,
        subprocess::{Subprocess, Work},
        tail::TailReader,
    },
    error::context,
    fence::{Cgroup, Fence},
    link::Inbox,
    poller::{READ, Token, Watched},
    process::{ChildDefaults, MemorySample, Rusage},
    protocol::{Cause, Ending, Event, Fault, HANG_LIMIT, Handle, Launch, Micros, Outcome, Reach, RunId, State, Status},
    spool,
    state_dir::SCRATCH,
    sys::{self, Pid},
    table::{Entry, Slot},
};

/// Memory is first sampled after this long, and then ever less often.
pub const FIRST_SAMPLE: Duration = Duration::from_millis(50);

#[derive(Default)]
pub enum Phase {
    /// The site's prolog is running.
    Prolog(Subprocess),
    /// The first process is preparing to exec.
    Starting { report: Watched, inbox: Inbox, until: Micros },
    /// The job itself is running.
    Running { since: Micros, next_sample: Micros },
    /// Its processes are being killed. It stays here after `Ended` if one will not die.
    Clearing { since: Micros, next_sweep: Micros },
    /// Its last notes are on their way to the output file.
    Noting { until: Micros },
    /// It has failed, and the end of its output is being read.
    Tailing(TailReader),
    /// The epilog, and after it the removal of the scratch folder.
    Cleaning(Subprocess),
    /// It has no process and no timer.
    #[default]
    Idle,
}

#[derive(Default)]
pub struct Run {
    pub id: RunId,
    /// Its deadline is kept current, and its bulky parts are dropped once the first process has them.
    pub launch: Launch,
    pub phase: Phase,
    /// A predecessor's result has none.
    pub slot: Option<Entry>,
    pub streams: [Option<File>; 3],
    pub account: Option<Account>,
    pub scratch: Option<PathBuf>,
    /// The spooled copy of its script.
    pub script: Option<PathBuf>,
    pub fence: Option<Fence>,
    /// The first process, which leads the run's session.
    pub first: Option<Pid>,
    /// How the first process ended. From then on its pid means nothing.
    pub status: Option<Status>,
    /// One for each step, until it is reaped.
    pub step_runners: Vec<Pid>,
    pub steps_numbered: u32,
    pub step_records: StepRecords,
    pub started: bool,
    /// Because its lease has run out.
    pub frozen: bool,
    pub is_suspended: bool,
    /// Since when a suspension has stopped its clock.
    pub paused_since: Option<Micros>,
    /// The time for which its clock has stood still before.
    pub paused: Duration,
    pub has_warned: bool,
    pub cause: Option<Cause>,
    pub kill_at: Option<Micros>,
    /// Signals that wait for a start or a thaw.
    pub signals: Vec<(i32, Reach)>,
    /// Lines that wait for the output file, and the child that is writing earlier ones.
    pub notes: String,
    pub note_writer: Option<Pid>,
    /// The processes that the last sweep found.
    pub swept: HashSet<Pid>,
    pub rusage: Rusage,
    /// The largest of each reading.
    pub memory: MemorySample,
    /// An outcome that is settled whatever the first process returns.
    pub forced_outcome: Option<Outcome>,
    pub ending: Option<Ending>,
    /// Whether the step of the cleanup that is under way is the epilog.
    pub is_in_epilog: bool,
    /// Whether the ending is in the supervisor's folder.
    pub saved: bool,
    pub forgotten: bool,
}

impl Run {
    pub fn new(launch: Launch) -> Self {
        Self { id: launch.run, launch, ..Self::default() }
    }

    pub fn state(&self) -> State {
        match (&self.ending, self.handle()) {
            (Some(ending), _) => State::Ended(ending.clone()),
            (None, Some(handle)) if self.started => {
                State::Live { handle, frozen: self.frozen, suspended: self.is_suspended }
            }
            (None, _) => State::Starting,
        }
    }

    pub fn handle(&self) -> Option<Handle> {
        Some(Handle { pid: self.first? as u32, tracking: self.fence.as_ref()?.tracking() })
    }

    pub fn lease_is_over(&self) -> bool {
        self.launch.deadline.is_some_and(|deadline| deadline <= sys::now())
    }

    pub fn update_slot(&self, write: impl FnOnce(&Slot)) {
        if let Some(slot) = &self.slot {
            write(slot);
        }
    }

    /// Whether it has lost its lease, or the daemon has given it to another node.
    fn may_not_start(&self) -> bool {
        self.lease_is_over() || self.is_withdrawn()
    }

    fn is_withdrawn(&self) -> bool {
        self.slot.is_some_and(|slot| slot.is_withdrawn())
    }

    /// Comes before anything else is done to the run, since the supervisor cannot tell that it has been stalled.
    pub fn sync_from_slot(&mut self, ctx: &mut Context) {
        let Some(slot) = self.slot.filter(|_| self.is_live()) else { return };
        if let Some(deadline) = slot.renewal().filter(|deadline| *deadline != self.launch.deadline) {
            self.extend(ctx, deadline);
        }
        self.has_warned |= slot.has_warned.load(SeqCst);
        if let Some((cause, kill_at)) = slot.stopping().filter(|_| self.cause.is_none()) {
            if cause == Cause::TimeLimit {
                self.note(ctx, &self.time_limit_line());
            }
            (self.cause, self.kill_at) = (Some(cause), Some(kill_at));
        }
    }

    pub fn begin(&mut self, ctx: &mut Context) {
        if self.may_not_start() {
            self.launch.epilog = None;
            return self.abandon(ctx, Outcome::Lost);
        }
        let Some(prolog) = self.launch.prolog.take() else { return self.spawn(ctx) };
        match ctx.start_subprocess(self.id, Work::Hook("prolog", prolog)) {
            Ok(subprocess) => self.phase = Phase::Prolog(subprocess),
            Err(error) => self.abandon(ctx, declined(Fault::Node, error)),
        }
    }

    /// Ends a run that has not started.
    pub fn abandon(&mut self, ctx: &mut Context, outcome: Outcome) {
        self.forced_outcome = Some(outcome);
        self.clear(ctx);
    }

    fn spawn(&mut self, ctx: &mut Context) {
        if self.may_not_start() {
            self.abandon(ctx, Outcome::Lost);
        } else if let Err(error) = self.try_spawn(ctx) {
            self.abandon(ctx, declined(Fault::Node, Error::failed(error)));
        }
    }

    fn try_spawn(&mut self, ctx: &mut Context) -> std::io::Result<()> {
        let cgroup = ctx.fences.cgroup_for(&self.launch.limits)?;
        self.update_slot(|slot| slot.cgroup.store(cgroup.as_ref().map_or(0, |cgroup| cgroup.serial), SeqCst));
        self.fence = cgroup.map(Fence::Cgroup);
        self.account = ctx.accounts.get(&self.launch.user).cloned();
        self.scratch = self.launch.scratch_parent.as_ref().map(|parent| scratch::choose(parent, self.id));
        if let Some(path) = &self.scratch {
            ctx.state_dir.save(SCRATCH, self.id, &(&ctx.state_dir.name, path.as_os_str()));
        }
        self.script = spool::write(&ctx.state_dir, &self.launch);
        let (reader, writer) = sys::pipe().map_err(|error| context("cannot make a pipe", error))?;
        let report = ctx.poller.watch_pipe(reader, Token::Run(self.id), READ)?;
        let streams = std::mem::take(&mut self.streams);
        let job = self.job(ctx.defaults, &ctx.fences.env_marker, streams);
        let pid = ctx.prefork.start(&job, &writer).map_or_else(|| job.spawn(writer), Ok);
        let pid = pid.map_err(|error| context("cannot fork", error))?;
        ctx.children.insert(pid, Some(self.id));
        self.first = Some(pid);
        self.update_slot(|slot| slot.pid.store(pid, SeqCst));
        self.fence.get_or_insert_with(|| ctx.fences.session_of(pid));
        self.phase = Phase::Starting { report, inbox: Inbox::default(), until: sys::from_now(HANG_LIMIT) };
        (self.launch.script, self.launch.argv, self.launch.env, self.launch.files) = Default::default();
        Ok(())
    }

    pub fn job<'a>(&'a self, defaults: ChildDefaults, env_marker: &'a str, streams: [Option<File>; 3]) -> Job<'a> {
        Job {
            launch: &self.launch,
            slot: self.slot,
            defaults,
            account: self.account.as_ref(),
            cgroup: self.fence.as_ref().and_then(Fence::cgroup_target),
            env_marker,
            scratch: self.scratch.as_deref(),
            script: self.script.as_deref(),
            streams,
        }
    }

    pub fn cgroup(&mut self) -> Option<&mut Cgroup> {
        if let Some(Fence::Cgroup(cgroup)) = &mut self.fence { Some(cgroup) } else { None }
    }

    /// Reads what a subprocess or the starting child has written.
    pub fn on_readable(&mut self, ctx: &mut Context) {
        let (report, inbox) = match &mut self.phase {
            Phase::Starting { report, inbox, .. } => (report, inbox),
            Phase::Prolog(subprocess) | Phase::Cleaning(subprocess) => return subprocess.read_output(),
            _ => return,
        };
        loop {
            match inbox.fill(&report.file) {
                Ok(true) => {}
                Ok(false) => return,
                Err(_) => break,
            }
            while let Ok(Some(message)) = inbox.take(MAX_REPORT_BYTES) {
                match message {
                    StartStatus::LookedUp(account) => {
                        ctx.accounts.insert(&self.launch.user, account.clone());
                        self.account = Some(account);
                    }
                    StartStatus::Failed(outcome) => self.forced_outcome = Some(outcome),
                }
            }
        }
        // The daemon kills the first process of a launch that it withdraws, and so leaves no report.
        if self.is_withdrawn() {
            self.forced_outcome.get_or_insert(Outcome::Lost);
        }
        if self.forced_outcome.is_some() {
            return self.clear(ctx);
        }
        self.started = true;
        self.phase = Phase::Running { since: sys::now(), next_sample: sys::from_now(FIRST_SAMPLE) };
        if let Some(handle) = self.handle() {
            ctx.emit(&Event::Started { run: self.id, handle });
        }
        ctx.readers.run_started(self.id);
        // A `Suspend` that came before the start is carried out now.
        if std::mem::take(&mut self.is_suspended) {
            self.suspend(ctx);
        }
        self.deliver_signals();
        self.write_notes(ctx);
    }

    pub fn on_child_exit(&mut self, ctx: &mut Context, pid: Pid, status: Status, rusage: Rusage) {
        if self.first == Some(pid) && self.status.is_none() {
            self.status = Some(status);
            self.update_slot(|slot| slot.set_status(status));
            self.rusage.add(rusage);
            self.on_readable(ctx);
            if matches!(self.phase, Phase::Starting { .. } | Phase::Running { .. } | Phase::Clearing { .. }) {
                self.await_the_rest(ctx);
            }
        } else if self.step_runners.contains(&pid) {
            self.rusage.add(rusage);
            self.on_step_runner_exit(ctx, pid);
        } else if self.note_writer == Some(pid) {
            self.note_writer = None;
            self.write_notes(ctx);
            if self.note_writer.is_none() && matches!(self.phase, Phase::Noting { .. }) {
                self.read_tail(ctx);
            }
        } else if matches!(&self.phase, Phase::Tailing(reader) if reader.pid == pid) {
            self.announce(ctx);
        } else if matches!(&self.phase, Phase::Prolog(subprocess) | Phase::Cleaning(subprocess) if subprocess.pid == pid)
        {
            self.subprocess_ended(ctx, Some(status));
        }
    }

    /// `status` is `None` if the subprocess's time is up.
    fn subprocess_ended(&mut self, ctx: &mut Context, status: Option<Status>) {
        match std::mem::take(&mut self.phase) {
            Phase::Prolog(subprocess) => match subprocess.finish(status) {
                Ok(()) => self.spawn(ctx),
                Err(error) => self.abandon(ctx, declined(Fault::Node, error)),
            },
            Phase::Cleaning(subprocess) => self.clean(ctx, subprocess.finish(status)),
            other => self.phase = other,
        }
    }

    pub fn next_wake(&self) -> Option<Micros> {
        let freeze_at = self.launch.deadline.filter(|_| !self.frozen);
        match &self.phase {
            Phase::Prolog(subprocess) | Phase::Cleaning(subprocess) => Some(subprocess.until),
            Phase::Starting { until, .. } => freeze_at.into_iter().chain([*until]).min(),
            Phase::Running { since, next_sample } => {
                let own = [self.time_is_up_at(*since), self.warn_at(*since)];
                [freeze_at, self.kill_at, Some(*next_sample)].into_iter().chain(own).flatten().min()
            }
            Phase::Clearing { next_sweep: until, .. } | Phase::Noting { until } => Some(*until),
            Phase::Tailing(reader) => Some(reader.until),
            Phase::Idle => None,
        }
    }

    /// Called once `next_wake` has come.
    pub fn on_timer(&mut self, ctx: &mut Context, now: Micros) {
        if matches!(self.phase, Phase::Starting { .. }) {
            self.on_readable(ctx);
        }
        match self.phase {
            Phase::Prolog(_) | Phase::Cleaning(_) if self.next_wake() <= Some(now) => self.subprocess_ended(ctx, None),
            Phase::Starting { until, .. } if until <= now => {
                self.abandon(ctx, explain_hang(self.first.unwrap_or_default(), &self.launch));
            }
            Phase::Starting { .. } if self.lease_is_over() => self.abandon(ctx, Outcome::Lost),
            Phase::Running { .. } => self.supervise(ctx, now),
            Phase::Clearing { .. } => self.clear(ctx),
            // The file does not answer, so its tail would not come either.
            Phase::Noting { until } if until <= now => self.announce(ctx),
            Phase::Tailing(TailReader { pid, until, .. }) if until <= now => {
                sys::kill(pid, libc::SIGKILL);
                self.announce(ctx);
            }
            _ => {}
        }
    }
}
