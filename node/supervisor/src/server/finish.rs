//! The end of a run: its processes are killed, its outcome is settled and announced, and its resources are released.

use std::{mem, sync::atomic::Ordering::SeqCst, time::Duration};

use peerq_model::Error;

use super::{
    context::Context,
    run::{Phase, Run},
};
use crate::{
    child::{subprocess::Work, tail::TailReader},
    error::one_line,
    fence::KILL_TIMEOUT,
    protocol::{Cause, Ending, Event, Outcome, Status, Usage, Withheld},
    spool,
    state_dir::{RESULT, SCRATCH},
    sys,
};

/// Processes that are dying are looked for again after half their age, within these bounds.
const FASTEST_SWEEP: Duration = Duration::from_millis(1);
const SLOWEST_SWEEP: Duration = Duration::from_secs(1);
/// `Ended` waits this long for a note, so that the log is whole when the job is seen to end.
const NOTE_TIMEOUT: Duration = Duration::from_secs(2);
const MAX_LISTED_PIDS: usize = 16;

impl Run {
    /// Kills what is left of the run. The timer calls it again until that is nothing.
    pub fn clear(&mut self, ctx: &mut Context) {
        let now = sys::now();
        let since = match &self.phase {
            Phase::Clearing { since, .. } => *since,
            Phase::Prolog(subprocess) => {
                subprocess.kill();
                now
            }
            _ => now,
        };
        let known = |pid| ctx.children.contains_key(&pid);
        let mut left = self.fence.as_mut().map(|fence| fence.kill(known)).unwrap_or_default();
        // These may not have entered the cgroup yet.
        for &child in self.first.iter().filter(|_| self.status.is_none()).chain(&self.step_runners) {
            if !left.contains(&child) {
                sys::kill(child, libc::SIGKILL);
                left.push(child);
            }
        }
        // The last ones killed may still await reaping, and what they used is added then.
        if self.swept.is_empty() || !left.is_empty() {
            self.swept = left.iter().copied().collect();
        }
        if left.is_empty() {
            return if self.ending.is_some() { self.clean(ctx, Ok(())) } else { self.conclude(ctx) };
        }
        let wait = Duration::from_micros((now - since) / 2).clamp(FASTEST_SWEEP, SLOWEST_SWEEP);
        self.phase = Phase::Clearing { since, next_sweep: sys::after(now, wait) };
        if self.ending.is_none() && now >= sys::after(since, KILL_TIMEOUT) {
            self.settle(ctx);
            let pids = left.iter().take(MAX_LISTED_PIDS).map(|&pid| pid as u32).collect();
            self.publish(ctx, Some(Withheld::Unkillable { pids }), Vec::new());
        }
    }

    fn conclude(&mut self, ctx: &mut Context) {
        self.settle(ctx);
        if self.note_writer.is_some() {
            self.phase = Phase::Noting { until: sys::from_now(NOTE_TIMEOUT) };
        } else {
            self.read_tail(ctx);
        }
    }

    /// Announces the end, after reading the last of the output if the run has failed.
    pub fn read_tail(&mut self, ctx: &mut Context) {
        let has_failed = match &self.cause {
            Some(cause) => !matches!(cause, Cause::Cancelled | Cause::ClientGone),
            None => self.forced_outcome.is_some() || self.status != Some(Status::Code(0)),
        };
        let has_file = self.started && (self.launch.output.is_some() || self.launch.error.is_some());
        let account = self.account.as_ref().filter(|_| has_failed && has_file);
        match account.and_then(|account| TailReader::start(ctx.defaults, account, &self.launch).ok()) {
            Some(reader) => {
                ctx.children.insert(reader.pid, Some(self.id));
                self.phase = Phase::Tailing(reader);
            }
            None => self.announce(ctx),
        }
    }

    /// Decides the outcome, unless a failure to start already has.
    fn settle(&mut self, ctx: &mut Context) {
        let cgroup = self.cgroup();
        let oom_peak =
            cgroup.and_then(|cgroup| cgroup.ran_out_of_memory().then(|| cgroup.paths.memory_limit_and_peak().1));
        if let (Some(peak_bytes), None, None) = (oom_peak, &self.forced_outcome, &self.cause) {
            let limit_bytes = self.launch.limits.memory_bytes;
            let size = |bytes: Option<u64>, otherwise: &str| {
                bytes.map_or(otherwise.into(), |bytes| format!("{:.1} MiB", bytes as f64 / f64::from(1 << 20)))
            };
            let (limit, peak) = (size(limit_bytes, "none"), size(peak_bytes, "unknown"));
            let line =
                format!("peerq: the job ran out of memory (limit {limit}, peak {peak}); ask for more with --mem");
            self.note(ctx, &line);
            self.forced_outcome = Some(Outcome::OutOfMemory { limit_bytes, peak_bytes });
        }
    }

    fn usage(&mut self, counts_io: bool) -> Usage {
        // Taken even for a run that did not start, so that the cgroup's next run is not charged for it.
        let cpu_time = self.cgroup().and_then(|cgroup| cgroup.take_cpu_time());
        if !self.started {
            return Usage::default();
        }
        let rusage = self.status.map(|_| self.rusage);
        Usage {
            cpu_time: cpu_time.or(rusage.map(|rusage| rusage.cpu_time)),
            peak_memory_bytes: self.memory.peak_with(rusage.unwrap_or_default()),
            read_bytes: rusage.filter(|_| counts_io).map(|rusage| rusage.read_bytes),
            written_bytes: rusage.filter(|_| counts_io).map(|rusage| rusage.written_bytes),
        }
    }

    /// Ends a run that has no process left.
    pub fn announce(&mut self, ctx: &mut Context) {
        let tail = if let Phase::Tailing(reader) = mem::take(&mut self.phase) { reader.finish() } else { Vec::new() };
        let needs_cleanup = self.launch.epilog.is_some() || self.scratch.is_some();
        self.publish(ctx, needs_cleanup.then_some(Withheld::Cleaning), tail);
        if needs_cleanup {
            self.clean(ctx, Ok(()));
        }
    }

    fn publish(&mut self, ctx: &mut Context, withheld: Option<Withheld>, tail: Vec<u8>) {
        self.update_slot(|slot| slot.has_ended.store(true, SeqCst));
        let was_warned = self.has_warned;
        let status = self.status.unwrap_or(Status::Signal(libc::SIGKILL));
        let outcome = self.forced_outcome.take().unwrap_or(Outcome::Exited { status, cause: self.cause.clone() });
        let usage = self.usage(ctx.counts_io);
        let mut ending = Ending { usage, was_warned, withheld, tail: tail.into(), ..Ending::of(outcome) };
        mem::take(&mut self.step_records).add_to(&mut ending);
        if self.script.take().is_some() {
            spool::remove(&ctx.state_dir, self.id);
        }
        ctx.emit(&Event::Ended { run: self.id, ending: ending.clone() });
        self.ending = Some(ending);
        self.streams = Default::default();
        self.save(ctx);
        ctx.readers.run_ended(self.id);
        if let Some(relay) = ctx.relays.get_mut(&self.id) {
            relay.end();
            ctx.ready_relays.push(self.id);
        }
    }

    /// Starts the next cleanup step, or releases the run. `last` is the result of the step before.
    pub fn clean(&mut self, ctx: &mut Context, last: Result<(), Error>) {
        self.phase = Phase::Idle;
        let Some(ending) = &mut self.ending else { return };
        let was_epilog = mem::replace(&mut self.is_in_epilog, self.launch.epilog.is_some());
        if let Err(failure) = last.map_err(one_line) {
            *(if was_epilog { &mut ending.epilog_failure } else { &mut ending.trouble }) = Some(failure);
        }
        let next = if let Some(epilog) = self.launch.epilog.take() {
            ctx.start_subprocess(self.id, Work::Hook("epilog", epilog))
        } else if let Some(path) = self.scratch.take() {
            ctx.start_subprocess(self.id, Work::RemoveScratch(path))
        } else {
            if self.launch.scratch_parent.is_some() {
                ctx.state_dir.remove(SCRATCH, self.id);
            }
            ending.withheld = None;
            let (trouble, epilog_failure) = (ending.trouble.clone(), ending.epilog_failure.clone());
            // A daemon that was away has yet to hear of the trouble.
            self.forgotten &= ctx.control.is_some() || (trouble.is_none() && epilog_failure.is_none());
            ctx.emit(&Event::Released { run: self.id, trouble, epilog_failure });
            return self.save(ctx);
        };
        match next {
            Ok(subprocess) => {
                ending.withheld = Some(Withheld::Cleaning);
                self.phase = Phase::Cleaning(subprocess);
            }
            Err(failure) => self.clean(ctx, Err(failure)),
        }
    }

    /// Writes the ending to the folder, if there is no daemon to take it.
    pub fn save(&mut self, ctx: &Context) {
        if let Some(ending) = self.ending.as_ref().filter(|_| ctx.control.is_none() && !self.forgotten) {
            ctx.state_dir.save(RESULT, self.id, ending);
            self.saved = true;
        }
    }

    pub fn forget(&mut self, ctx: &Context) {
        self.forgotten = self.ending.is_some();
        if mem::take(&mut self.saved) {
            ctx.state_dir.remove(RESULT, self.id);
        }
    }

    pub fn is_over(&self) -> bool {
        self.forgotten && matches!(self.phase, Phase::Idle)
    }

    pub fn retire(mut self, ctx: &mut Context) {
        self.slot.into_iter().for_each(|slot| ctx.slots.give_back(slot));
        // The daemon may have frozen it before it heard of the end.
        let may_be_frozen = self.lease_is_over();
        self.cgroup().into_iter().for_each(|cgroup| cgroup.is_dirty |= may_be_frozen);
        self.fence.into_iter().for_each(|fence| ctx.fences.give_back(fence));
    }
}
