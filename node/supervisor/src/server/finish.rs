//! The end of a run: its processes are killed, its outcome is settled and announced, and its resources are released.

use std::{sync::atomic::Ordering::SeqCst, time::Duration};

use super::{
    World,
    run::{Phase, Run},
};
use crate::{
    fence::{Fence, KILL_PATIENCE},
    home::{RESULT, SCRATCH},
    protocol::{Ending, Event, Outcome, Status, Usage, Withheld},
    spool, sys,
};

/// Processes that are dying are looked for again after half their age, within these bounds.
const FASTEST_SWEEP: Duration = Duration::from_millis(1);
const SLOWEST_SWEEP: Duration = Duration::from_secs(1);
/// `Ended` waits this long for a note, so that the log is whole when the job is seen to end.
const NOTE_PATIENCE: Duration = Duration::from_secs(2);
const MAX_LISTED_PIDS: usize = 16;

impl Run {
    /// Kills what is left of the run. The timer calls it again until that is nothing.
    pub fn clear(&mut self, world: &mut World) {
        let now = sys::now();
        let since = match &self.phase {
            Phase::Clearing { since, .. } => *since,
            Phase::Prolog(chore) => {
                chore.kill();
                now
            }
            _ => now,
        };
        let known = |pid| world.children.contains_key(&pid);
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
            return if self.ending.is_some() { self.clean(world, Ok(())) } else { self.conclude(world) };
        }
        let wait = Duration::from_micros((now - since) / 2).clamp(FASTEST_SWEEP, SLOWEST_SWEEP);
        self.phase = Phase::Clearing { since, next_sweep: sys::after(now, wait) };
        if self.ending.is_none() && now >= sys::after(since, KILL_PATIENCE) {
            self.settle(world);
            let pids = left.iter().take(MAX_LISTED_PIDS).map(|&pid| pid as u32).collect();
            self.publish(world, Some(Withheld::Unkillable { pids }));
        }
    }

    fn conclude(&mut self, world: &mut World) {
        self.settle(world);
        if self.note_writer.is_some() {
            self.phase = Phase::Noting { until: sys::from_now(NOTE_PATIENCE) };
        } else {
            self.announce(world);
        }
    }

    /// Decides the outcome, unless a failure to start already has.
    fn settle(&mut self, world: &mut World) {
        let cgroup = self.fence.as_mut().and_then(Fence::cgroup);
        let starved_peak = cgroup.and_then(|cgroup| cgroup.ran_out_of_memory().then(|| cgroup.charged_peak_bytes()));
        if let (Some(peak_bytes), None, None) = (starved_peak, &self.verdict, &self.cause) {
            let limit_bytes = self.launch.limits.memory_bytes;
            let size = |bytes: Option<u64>, otherwise: &str| {
                bytes.map_or(otherwise.into(), |bytes| format!("{:.1} MiB", bytes as f64 / f64::from(1 << 20)))
            };
            let (limit, peak) = (size(limit_bytes, "none"), size(peak_bytes, "unknown"));
            self.note(world, &format!("peerq: the job ran out of memory (limit {limit}, peak {peak}); ask for more"));
            self.verdict = Some(Outcome::OutOfMemory { limit_bytes, peak_bytes });
        }
    }

    fn usage(&mut self, counts_io: bool) -> Usage {
        // Taken even for a run that did not start, so that the cgroup's next run is not charged for it.
        let cpu_time = self.fence.as_mut().and_then(Fence::cgroup).and_then(|cgroup| cgroup.take_cpu_time());
        if !self.started {
            return Usage::default();
        }
        let spent = self.status.map(|_| self.spent);
        let largest = spent.map_or(0, |spent| spent.largest_process_bytes.saturating_sub(self.memory.mapped_bytes));
        Usage {
            cpu_time: cpu_time.or(spent.map(|spent| spent.cpu_time)),
            peak_memory_bytes: Some(largest.max(self.memory.held_bytes)).filter(|&bytes| bytes > 0),
            read_bytes: spent.filter(|_| counts_io).map(|spent| spent.read_bytes),
            written_bytes: spent.filter(|_| counts_io).map(|spent| spent.written_bytes),
        }
    }

    /// Ends a run that has no process left.
    pub fn announce(&mut self, world: &mut World) {
        self.phase = Phase::Idle;
        let has_chores = self.launch.epilog.is_some() || self.scratch.is_some();
        self.publish(world, has_chores.then_some(Withheld::Cleaning));
        if has_chores {
            self.clean(world, Ok(()));
        }
    }

    fn publish(&mut self, world: &mut World, withheld: Option<Withheld>) {
        self.share(|slot| slot.has_ended.store(true, SeqCst));
        let was_warned = self.clock.has_warned;
        let status = self.status.unwrap_or(Status::Signal(libc::SIGKILL));
        let outcome = self.verdict.take().unwrap_or(Outcome::Exited { status, cause: self.cause.clone() });
        let ending = Ending { outcome, usage: self.usage(world.counts_io), was_warned, withheld, trouble: None };
        if self.script.take().is_some() {
            spool::remove(&world.home, self.id);
        }
        world.emit(&Event::Ended { run: self.id, ending: ending.clone() });
        self.ending = Some(ending);
        self.streams = Default::default();
        self.save(world);
        world.readers.run_ended(self.id);
        if let Some(relay) = world.relays.get_mut(&self.id) {
            relay.end();
            world.stirred.push(self.id);
        }
    }

    /// Starts the next chore after the run, or releases it. `last` is how the chore before went.
    pub fn clean(&mut self, world: &mut World, last: Result<(), String>) {
        self.phase = Phase::Idle;
        let Some(ending) = &mut self.ending else { return };
        if let Err(failure) = last {
            ending.trouble = Some(ending.trouble.take().map_or(failure.clone(), |first| format!("{first}; {failure}")));
        }
        let next = if let Some(epilog) = self.launch.epilog.take() {
            world.start_chore(self.id, |errand| errand.run_hook("epilog", &epilog))
        } else if let Some(path) = self.scratch.take() {
            world.start_chore(self.id, |errand| errand.remove_scratch(&path))
        } else {
            if self.launch.scratch_parent.is_some() {
                world.home.remove(SCRATCH, self.id);
            }
            ending.withheld = None;
            world.emit(&Event::Released { run: self.id, trouble: ending.trouble.clone() });
            // A daemon that was away has yet to hear of the trouble.
            self.forgotten &= world.control.is_some() || ending.trouble.is_none();
            return self.save(world);
        };
        match next {
            Ok(chore) => {
                ending.withheld = Some(Withheld::Cleaning);
                self.phase = Phase::Cleaning(chore);
            }
            Err(failure) => self.clean(world, Err(failure)),
        }
    }

    /// Writes the ending to the folder, if there is no daemon to take it.
    pub fn save(&mut self, world: &World) {
        if let Some(ending) = self.ending.as_ref().filter(|_| world.control.is_none() && !self.forgotten) {
            world.home.save(RESULT, self.id, ending);
            self.saved = true;
        }
    }

    pub fn forget(&mut self, world: &World) {
        self.forgotten = self.ending.is_some();
        if std::mem::take(&mut self.saved) {
            world.home.remove(RESULT, self.id);
        }
    }

    pub fn is_over(&self) -> bool {
        self.forgotten && matches!(self.phase, Phase::Idle)
    }

    pub fn retire(mut self, world: &mut World) {
        self.slot.into_iter().for_each(|slot| world.slots.give_back(slot));
        let Some(mut fence) = self.fence.take() else { return };
        if let Some(cgroup) = fence.cgroup() {
            // The daemon may have frozen it before it heard of the end.
            cgroup.spoiled |= self.lease_is_over();
        }
        world.fences.give_back(fence);
    }
}
