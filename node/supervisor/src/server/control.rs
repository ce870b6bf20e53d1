//! What is done to a live run: freezing, stopping, signals, notes, and the watch on its time and memory.

use std::{path::PathBuf, sync::atomic::Ordering::SeqCst, time::Duration};

use super::{
    context::Context,
    run::{FIRST_SAMPLE, Phase, Run},
};
use crate::{
    child::subprocess::append_note,
    fence::{Fence, process_tree::reach_of},
    process,
    protocol::{Cause, Event, MAX_NOTE_BYTES, MAX_REASON_BYTES, Micros, Reach},
    sys,
};

/// The longest time between samples of memory. A shorter peak in a job of many processes can be missed.
const SLOWEST_SAMPLE: Duration = Duration::from_secs(2);
/// Nothing announces the end of a process that is not the supervisor's child.
const GRACE_LOOK: Duration = Duration::from_millis(20);
/// Signals and notes that wait beyond these are dropped.
pub const MAX_WAITING_SIGNALS: usize = 64;
const MAX_WAITING_NOTE_BYTES: usize = 16 * MAX_NOTE_BYTES;

impl Run {
    pub fn is_live(&self) -> bool {
        matches!(self.phase, Phase::Prolog(_) | Phase::Starting { .. } | Phase::Running { .. })
    }

    pub fn extend(&mut self, ctx: &mut Context, deadline: Option<Micros>) {
        // Past the old deadline, the daemon may have frozen the run without our knowing.
        let may_be_frozen = self.frozen || self.lease_is_over();
        if may_be_frozen && let Some(cgroup) = self.cgroup() {
            cgroup.is_dirty = true;
        }
        // A command that was queued during a stall is older than what the daemon has put in the run table since.
        self.launch.deadline = self.slot.and_then(|slot| slot.renewal()).unwrap_or(deadline);
        self.update_slot(|slot| slot.set_deadline(self.launch.deadline));
        if may_be_frozen && matches!(self.phase, Phase::Running { .. }) && !self.lease_is_over() {
            self.set_frozen(ctx, false);
            self.deliver_signals();
        }
    }

    fn set_frozen(&mut self, ctx: &mut Context, frozen: bool) {
        let is_change = std::mem::replace(&mut self.frozen, frozen) != frozen;
        if self.apply_freeze(ctx) && is_change {
            ctx.emit(&if frozen { Event::Frozen { run: self.id } } else { Event::Thawed { run: self.id } });
        }
    }

    /// Whether its lease and its suspension both let it run.
    pub fn may_run(&self) -> bool {
        !self.frozen && !self.lease_is_over() && !self.is_suspended
    }

    /// Freezes or thaws the fence to match. Returns false if the run had to be killed instead.
    pub fn apply_freeze(&mut self, ctx: &mut Context) -> bool {
        let frozen = !self.may_run();
        self.share_clock();
        self.update_slot(|slot| {
            slot.is_suspended.store(self.is_suspended, SeqCst);
            slot.is_frozen.store(self.frozen || self.lease_is_over(), SeqCst);
        });
        ctx.steps.restart_wait(self.id);
        let Some(Err(error)) = self.fence.as_mut().map(|fence| fence.set_frozen(frozen)) else { return true };
        // It must not run on without a lease, and is no use frozen for ever.
        sys::log(format_args!("killing run {}: {error}", self.id));
        self.kill(ctx, Cause::LeaseLost);
        false
    }

    pub fn stop(&mut self, ctx: &mut Context, cause: Cause, line: Option<&str>) {
        if matches!(self.phase, Phase::Starting { .. }) {
            self.on_readable(ctx);
        }
        if !self.is_live() || self.cause.is_some() {
            return;
        }
        if let Some(line) = line {
            self.note(ctx, line);
        }
        let has_work = !self.launch.is_placeholder || !self.step_runners.is_empty();
        match &self.fence {
            Some(fence) if self.started && self.may_run() && has_work => {
                let kill_at = sys::from_now(self.launch.grace);
                self.update_slot(|slot| slot.stop(&cause, kill_at));
                // An interactive shell ignores TERM.
                if ctx.relays.get(&self.id).is_some_and(|relay| relay.is_hung_up()) {
                    fence.signal(libc::SIGHUP);
                }
                fence.signal(libc::SIGTERM);
                // A process that was suspended must run to see it.
                fence.signal(libc::SIGCONT);
                (self.cause, self.kill_at) = (Some(bounded(cause)), Some(kill_at));
            }
            _ => self.kill(ctx, cause),
        }
    }

    pub fn kill(&mut self, ctx: &mut Context, cause: Cause) {
        if matches!(self.phase, Phase::Starting { .. }) {
            self.on_readable(ctx);
        }
        if self.is_live() {
            self.update_slot(|slot| slot.stop(&cause, sys::now()));
            self.cause.get_or_insert(bounded(cause));
            self.clear(ctx);
        }
    }

    pub fn deny(&mut self, devices: Vec<PathBuf>) {
        if matches!(self.phase, Phase::Prolog(_)) {
            let denied = &mut self.launch.limits.denied_devices;
            denied.extend(devices);
            denied.sort_unstable();
            denied.dedup();
        } else if self.is_live()
            && let Some(Err(error)) = self.cgroup().map(|it| it.deny_more(&devices))
        {
            sys::log(format_args!("cannot deny a new device to run {}: {error}", self.id));
        }
    }

    pub fn signal(&mut self, signal: i32, reach: Reach) {
        if self.is_live() && self.signals.len() < MAX_WAITING_SIGNALS {
            self.signals.push((signal, reach));
        }
        self.deliver_signals();
    }

    /// Signals the first process's group, as a terminal would. One that has to wait goes to every process instead.
    pub fn signal_group(&mut self, signal: i32) {
        match self.first {
            Some(first) if self.takes_signals() => sys::kill(-first, signal),
            _ => self.signal(signal, Reach::All),
        }
    }

    fn takes_signals(&self) -> bool {
        matches!(self.phase, Phase::Running { .. }) && self.status.is_none() && self.may_run()
    }

    pub fn deliver_signals(&mut self) {
        if let (true, Some(fence), Some(first)) = (self.takes_signals(), &self.fence, self.first) {
            for (signal, reach) in self.signals.drain(..) {
                let reached = reach_of(&self.step_runners, reach, || fence.members());
                process::signal_run(first, self.launch.is_placeholder, signal, reached);
            }
        }
    }

    pub fn note(&mut self, ctx: &mut Context, text: &str) {
        if self.ending.is_none() && self.notes.len() < MAX_WAITING_NOTE_BYTES {
            self.notes.push_str(&text[..text.floor_char_boundary(MAX_NOTE_BYTES)]);
            self.notes.push('\n');
            self.write_notes(ctx);
        }
    }

    /// One child writes at a time, which keeps the lines in order. Before the start the file is not the job's yet.
    pub fn write_notes(&mut self, ctx: &mut Context) {
        if !self.started || self.notes.is_empty() || self.note_writer.is_some() {
            return;
        }
        let notes = std::mem::take(&mut self.notes);
        if let Some((output, account)) =
            self.launch.error.as_ref().or(self.launch.output.as_ref()).zip(self.account.as_ref())
        {
            self.note_writer = append_note(ctx.defaults, account, sys::path(&output.path), &notes).ok();
            ctx.children.extend(self.note_writer.map(|pid| (pid, Some(self.id))));
        } else if let Some(relay) = ctx.relays.get_mut(&self.id) {
            notes.split_inclusive('\n').for_each(|line| relay.note(line));
            ctx.ready_relays.push(self.id);
        }
    }

    /// Does the most urgent thing that is due. The timer fires again at once if there is more.
    pub fn supervise(&mut self, ctx: &mut Context, now: Micros) {
        let Phase::Running { since, next_sample } = self.phase else { return };
        let is_due = |time: Option<Micros>| time.is_some_and(|time| time <= now);
        if is_due(self.kill_at) {
            self.clear(ctx);
        } else if !self.frozen && self.lease_is_over() {
            // One that is being stopped would only wait, frozen, for its KILL.
            if self.cause.is_some() { self.clear(ctx) } else { self.set_frozen(ctx, true) }
        } else if self.status.is_some() {
            self.await_the_rest(ctx);
        } else if is_due(self.time_is_up_at(since)) {
            self.stop(ctx, Cause::TimeLimit, Some(&self.time_limit_line()));
        } else if is_due(self.warn_at(since)) {
            self.warn();
        } else if next_sample <= now {
            let wait = Duration::from_micros(now.saturating_sub(since) / 2).clamp(FIRST_SAMPLE, SLOWEST_SAMPLE);
            self.phase = Phase::Running { since, next_sample: sys::after(now, wait) };
            self.sample_memory(ctx);
        }
    }

    /// The first process has ended. A shell dies of TERM at once, so the others keep what is left of a grace.
    pub fn await_the_rest(&mut self, ctx: &mut Context) {
        let is_in_grace = self.kill_at.is_some_and(|time| sys::now() < time) && !self.launch.is_placeholder;
        let has_processes = |fence: &Fence| !fence.left(|pid| ctx.children.contains_key(&pid)).is_empty();
        match self.phase {
            Phase::Running { since, .. } if is_in_grace && self.fence.as_ref().is_some_and(has_processes) => {
                self.phase = Phase::Running { since, next_sample: sys::from_now(GRACE_LOOK) };
            }
            _ => self.clear(ctx),
        }
    }

    pub fn time_limit_line(&self) -> String {
        let seconds = self.launch.time_limit.unwrap_or_default().as_secs();
        let limit = format!("{}:{:02}:{:02}", seconds / 3600, seconds / 60 % 60, seconds % 60);
        format!("peerq: stopping the job: its time limit of {limit} is up")
    }

    pub fn report_memory(&mut self, ctx: &mut Context) {
        if let Some((fence, first)) = self.fence.as_ref().zip(self.first).filter(|_| self.is_live()) {
            let held_bytes = fence.sample_memory(first).map_or(0, |sample| sample.held_bytes);
            ctx.emit(&Event::MemoryMeasured { run: self.id, held_bytes });
        }
    }

    fn sample_memory(&mut self, ctx: &mut Context) {
        let Some((fence, first)) = self.fence.as_ref().zip(self.first) else { return };
        if let Some(sample) = fence.sample_memory(first) {
            self.memory.raise_to(sample);
        }
        // The rest of a job that has lost a worker would mostly wait for it, holding its GPUs.
        if self.cgroup().is_some_and(|cgroup| cgroup.ran_out_of_memory()) {
            self.clear(ctx);
        }
    }
}

fn bounded(mut cause: Cause) -> Cause {
    if let Cause::Policy(reason) = &mut cause {
        reason.truncate(reason.floor_char_boundary(MAX_REASON_BYTES));
    }
    cause
}
