//! One run, from its launch until it is forgotten. This file has its state and its start; `steer` has what happens
//! while it runs, and `finish` has its end.

use std::{collections::HashSet, fs::File, path::PathBuf, sync::atomic::Ordering::SeqCst, time::Duration};

use super::{World, clock::Clock};
use crate::{
    child::{
        account::Account,
        chore::Chore,
        job::{Job, MAX_REPORT_BYTES, Report, declined, explain_hang},
        scratch,
    },
    fence::{Fence, MemorySample},
    home::SCRATCH,
    link::Inbox,
    poller::{READ, Token, Watched},
    process::Spent,
    protocol::{Cause, Ending, Event, Fault, HANG_LIMIT, Handle, Launch, Micros, Outcome, Reach, RunId, State, Status},
    spool,
    sys::{self, Pid},
    table::Entry,
};

/// Memory is first sampled after this long, and then ever less often.
pub const FIRST_SAMPLE: Duration = Duration::from_millis(50);

pub enum Phase {
    Prolog(Chore),
    /// The first process is preparing to exec.
    Starting {
        report: Watched,
        inbox: Inbox,
        until: Micros,
    },
    Running {
        since: Micros,
        next_sample: Micros,
    },
    /// Its processes are being killed. It stays here after `Ended` if one will not die.
    Clearing {
        since: Micros,
        next_sweep: Micros,
    },
    /// Its last notes are on their way to the output file.
    Noting {
        until: Micros,
    },
    /// The epilog, and after it the removal of the scratch folder.
    Cleaning(Chore),
    Idle,
}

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
    pub started: bool,
    /// For want of a lease.
    pub frozen: bool,
    pub clock: Clock,
    pub cause: Option<Cause>,
    pub kill_at: Option<Micros>,
    /// Signals, and whether they are for every process, that wait for a start or a thaw.
    pub signals: Vec<(i32, Reach)>,
    /// Lines that wait for the output file, and the child that is writing earlier ones.
    pub notes: String,
    pub note_writer: Option<Pid>,
    /// The processes that the last sweep found.
    pub swept: HashSet<Pid>,
    pub spent: Spent,
    /// The largest of each reading.
    pub memory: MemorySample,
    /// An outcome that is settled whatever the first process returns.
    pub verdict: Option<Outcome>,
    pub ending: Option<Ending>,
    /// Whether the ending is in the supervisor's folder.
    pub saved: bool,
    pub forgotten: bool,
}

impl Run {
    pub fn new(launch: Launch) -> Self {
        Self {
            id: launch.run,
            launch,
            phase: Phase::Idle,
            slot: None,
            streams: Default::default(),
            account: None,
            scratch: None,
            script: None,
            fence: None,
            first: None,
            status: None,
            step_runners: Vec::new(),
            steps_numbered: 0,
            started: false,
            frozen: false,
            clock: Clock::default(),
            cause: None,
            kill_at: None,
            signals: Vec::new(),
            notes: String::new(),
            note_writer: None,
            swept: HashSet::new(),
            spent: Spent::default(),
            memory: MemorySample::default(),
            verdict: None,
            ending: None,
            saved: false,
            forgotten: false,
        }
    }

    pub fn state(&self) -> State {
        match (&self.ending, self.handle()) {
            (Some(ending), _) => State::Ended(ending.clone()),
            (None, Some(handle)) if self.started => {
                State::Live { handle, frozen: self.frozen, suspended: self.is_suspended() }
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

    pub fn begin(&mut self, world: &mut World) {
        if self.may_not_start() {
            self.launch.epilog = None;
            return self.abandon(world, Outcome::Lost);
        }
        let Some(prolog) = self.launch.prolog.take() else { return self.spawn(world) };
        match world.start_chore(self.id, |errand| errand.run_hook("prolog", &prolog)) {
            Ok(chore) => self.phase = Phase::Prolog(chore),
            Err(reason) => self.abandon(world, declined(Fault::Node, reason)),
        }
    }

    /// Ends a run that has not started.
    pub fn abandon(&mut self, world: &mut World, outcome: Outcome) {
        self.verdict = Some(outcome);
        self.clear(world);
    }

    fn spawn(&mut self, world: &mut World) {
        if self.may_not_start() {
            self.abandon(world, Outcome::Lost);
        } else if let Err(error) = self.try_spawn(world) {
            self.abandon(world, declined(Fault::Node, error.to_string()));
        }
    }

    fn try_spawn(&mut self, world: &mut World) -> std::io::Result<()> {
        let cgroup = world.fences.cgroup_for(&self.launch.limits)?;
        self.share(|slot| slot.cgroup.store(cgroup.as_ref().map_or(0, |cgroup| cgroup.serial), SeqCst));
        self.fence = cgroup.map(Fence::Cgroup);
        self.account = world.accounts.get(&self.launch.user).cloned();
        self.scratch = self.launch.scratch_parent.as_ref().map(|parent| scratch::choose(parent, self.id));
        if let Some(path) = &self.scratch {
            world.home.save(SCRATCH, self.id, &(&world.home.name, path.as_os_str()));
        }
        self.script = spool::write(&world.home, &self.launch);
        let (reader, writer) = sys::pipe().map_err(|error| sys::context("cannot make a pipe", error))?;
        let report = world.poller.watch_pipe(reader, Token::Run(self.id), READ)?;
        let job = Job {
            launch: &self.launch,
            slot: self.slot,
            inheritance: world.inheritance,
            account: self.account.as_ref(),
            cgroup: self.fence.as_mut().and_then(Fence::cgroup).map(|cgroup| cgroup.doorway()),
            mark: &world.fences.mark,
            scratch: self.scratch.as_deref(),
            script: self.script.as_deref(),
            streams: std::mem::take(&mut self.streams),
        };
        let pid = world.nursery.start(&job, &writer).map_or_else(|| job.spawn(writer), Ok);
        let pid = pid.map_err(|error| sys::context("cannot fork", error))?;
        world.children.insert(pid, Some(self.id));
        self.first = Some(pid);
        self.share(|slot| slot.pid.store(pid, SeqCst));
        self.fence.get_or_insert_with(|| world.fences.session_of(pid));
        self.phase = Phase::Starting { report, inbox: Inbox::default(), until: sys::from_now(HANG_LIMIT) };
        (self.launch.script, self.launch.argv, self.launch.env, self.launch.files, self.launch.bundle) =
            Default::default();
        Ok(())
    }

    /// Reads what a chore or the starting child has written.
    pub fn on_readable(&mut self, world: &mut World) {
        let (report, inbox) = match &mut self.phase {
            Phase::Starting { report, inbox, .. } => (report, inbox),
            Phase::Prolog(chore) | Phase::Cleaning(chore) => return chore.read_output(),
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
                    Report::LookedUp(account) => {
                        world.accounts.insert(&self.launch.user, account.clone());
                        self.account = Some(account);
                    }
                    Report::Failed(outcome) => self.verdict = Some(outcome),
                }
            }
        }
        // The daemon kills the first process of a launch that it withdraws, and so leaves no report.
        if self.is_withdrawn() {
            self.verdict.get_or_insert(Outcome::Lost);
        }
        if self.verdict.is_some() {
            return self.clear(world);
        }
        self.started = true;
        self.phase = Phase::Running { since: sys::now(), next_sample: sys::from_now(FIRST_SAMPLE) };
        if let Some(handle) = self.handle() {
            world.emit(&Event::Started { run: self.id, handle });
        }
        world.readers.run_started(self.id);
        self.suspend_if_told(world);
        self.deliver_signals();
        self.write_notes(world);
    }

    pub fn on_child_exit(&mut self, world: &mut World, pid: Pid, status: Status, spent: Spent) {
        if self.first == Some(pid) && self.status.is_none() {
            self.status = Some(status);
            self.share(|slot| slot.set_status(status));
            self.spent.add(spent);
            self.on_readable(world);
            if matches!(self.phase, Phase::Starting { .. } | Phase::Running { .. } | Phase::Clearing { .. }) {
                self.clear(world);
            }
        } else if self.step_runners.contains(&pid) {
            self.spent.add(spent);
            self.on_step_runner_exit(world, pid);
        } else if self.note_writer == Some(pid) {
            self.note_writer = None;
            self.write_notes(world);
            if self.note_writer.is_none() && matches!(self.phase, Phase::Noting { .. }) {
                self.announce(world);
            }
        } else if matches!(&self.phase, Phase::Prolog(chore) | Phase::Cleaning(chore) if chore.pid == pid) {
            self.chore_ended(world, Some(status));
        }
    }

    /// `status` is `None` if the chore's time is up.
    fn chore_ended(&mut self, world: &mut World, status: Option<Status>) {
        match std::mem::replace(&mut self.phase, Phase::Idle) {
            Phase::Prolog(chore) => match chore.finish(status) {
                Ok(()) => self.spawn(world),
                Err(reason) => self.abandon(world, declined(Fault::Node, reason)),
            },
            Phase::Cleaning(chore) => self.clean(world, chore.finish(status)),
            other => self.phase = other,
        }
    }

    pub fn next_wake(&self) -> Option<Micros> {
        let freeze_at = self.launch.deadline.filter(|_| !self.frozen);
        match &self.phase {
            Phase::Prolog(chore) | Phase::Cleaning(chore) => Some(chore.until),
            Phase::Starting { until, .. } => freeze_at.into_iter().chain([*until]).min(),
            Phase::Running { since, next_sample } => {
                let own = [self.time_is_up_at(*since), self.warn_at(*since)];
                [freeze_at, self.kill_at, Some(*next_sample)].into_iter().chain(own).flatten().min()
            }
            Phase::Clearing { next_sweep: until, .. } | Phase::Noting { until } => Some(*until),
            Phase::Idle => None,
        }
    }

    /// Called once `next_wake` has come.
    pub fn on_timer(&mut self, world: &mut World, now: Micros) {
        if matches!(self.phase, Phase::Starting { .. }) {
            self.on_readable(world);
        }
        match self.phase {
            Phase::Prolog(_) | Phase::Cleaning(_) if self.next_wake() <= Some(now) => self.chore_ended(world, None),
            Phase::Starting { until, .. } if until <= now => {
                self.abandon(world, explain_hang(self.first.unwrap_or_default(), &self.launch));
            }
            Phase::Starting { .. } if self.lease_is_over() => self.abandon(world, Outcome::Lost),
            Phase::Running { .. } => self.supervise(world, now),
            Phase::Clearing { .. } => self.clear(world),
            Phase::Noting { until } if until <= now => self.announce(world),
            _ => {}
        }
    }
}
