//! The run table: shared memory through which the daemon can act on runs while the supervisor is stalled.
//!
//! The supervisor may stop between any two instructions, so no message can say whether a launch has started. Instead
//! the job's first process and the daemon race to change one word of the run's [`Slot`], and only one of them wins.
//! Nothing here takes a lock. It is in memory and not in a file, so that a failing disk cannot stall or kill a reader.

use std::{
    fs::{self, File},
    io::{self, Seek, SeekFrom},
    ops::Deref,
    os::{fd::AsRawFd, unix::fs::FileExt},
    ptr,
    sync::atomic::{AtomicBool, AtomicI32, AtomicU32, AtomicU64, AtomicUsize, Ordering::SeqCst},
    time::Duration,
};

use peerq_gossip::codec;

use crate::{
    protocol::{Cause, CgroupPaths, MAX_RUNS, MAX_STREAM_FRAME_BYTES, Micros, RunId, Status},
    step::MAX_STEPS_PER_RUN,
    sys::{self, Pid},
};

/// A change to the layout needs a new name, since a supervisor outlives the upgrade of its daemon.
const NAME: &std::ffi::CStr = c"peerq-runs-1";

const FREE: u32 = 0;
const WAITING: u32 = 1;
const STARTED: u32 = 2;
const WITHDRAWN: u32 = 3;

/// All zeroes are an empty table. The supervisor's [`CgroupPaths`] follow it in its file.
#[repr(C)]
pub struct Table {
    /// No run with a lower id may start any more.
    pub withdrawn_below: AtomicU64,
    /// Runs from this id on were sent to no earlier supervisor. It is 0 until a daemon has said.
    pub first_run: AtomicU64,
    /// No slot past this many was ever used.
    used: AtomicUsize,
    slots: [Slot; MAX_RUNS],
}

/// One run, from its launch until it is forgotten. In a number, 0 stands for "not yet".
#[repr(C)]
pub struct Slot {
    state: AtomicU32,
    run: AtomicU64,
    /// The label of its cgroup.
    pub cgroup: AtomicU64,
    /// Its first process.
    pub pid: AtomicI32,
    pub started_at: AtomicU64,
    /// The supervisor's deadline, and the one that overrides it while the daemon has no connection.
    deadline: AtomicU64,
    renewal: AtomicU64,
    /// Because its lease has run out.
    pub is_frozen: AtomicBool,
    pub is_suspended: AtomicBool,
    /// The time for which its clock has stood still, or the largest number while it does.
    paused: AtomicU64,
    pub has_warned: AtomicBool,
    stop_cause: AtomicU32,
    kill_at: AtomicU64,
    /// One more than the exit code, or minus the signal.
    status: AtomicI32,
    /// The supervisor has dealt with all its processes.
    pub has_ended: AtomicBool,
    step_runners: [AtomicI32; MAX_STEPS_PER_RUN],
}

/// The table, as one process has mapped it.
pub struct Mapping {
    table: *const Table,
    /// Open, so that the daemon can find it.
    _file: File,
}

impl Mapping {
    /// Needs no help from the supervisor, whose process id this is.
    pub fn open(supervisor: Pid) -> io::Result<(Self, Option<CgroupPaths>)> {
        let (dir, target) = (format!("/proc/{supervisor}/fd"), format!("/memfd:{} (deleted)", NAME.to_string_lossy()));
        let mut paths = fs::read_dir(dir)?.flatten().map(|entry| entry.path());
        let path = paths.find(|path| fs::read_link(path).is_ok_and(|link| link.as_os_str() == &*target));
        let mut file = File::options().read(true).write(true).open(path.ok_or(io::ErrorKind::NotFound)?)?;
        file.seek(SeekFrom::Start(size_of::<Table>() as u64))?;
        // That this can be read also shows that the file is long enough.
        let cgroups = codec::read_frame(&mut file, MAX_STREAM_FRAME_BYTES)?;
        Ok((Self::map(file)?, cgroups))
    }

    fn map(file: File) -> io::Result<Self> {
        let (size, access) = (size_of::<Table>(), libc::PROT_READ | libc::PROT_WRITE);
        // SAFETY: the kernel picks an address that nothing else uses.
        let address = unsafe { libc::mmap(ptr::null_mut(), size, access, libc::MAP_SHARED, file.as_raw_fd(), 0) };
        if address == libc::MAP_FAILED {
            return Err(io::Error::last_os_error());
        }
        Ok(Self { table: address.cast(), _file: file })
    }
}

impl Deref for Mapping {
    type Target = Table;

    fn deref(&self) -> &Table {
        // SAFETY: it is mapped until this value is dropped, and holds only atomics, for which zeroes are valid.
        unsafe { &*self.table }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: no reference into it outlives this value.
        unsafe { libc::munmap(self.table.cast_mut().cast(), size_of::<Table>()) };
    }
}

impl Table {
    pub fn runs(&self) -> impl Iterator<Item = (RunId, &Slot)> {
        let used = self.slots.iter().take(self.used.load(SeqCst));
        used.filter(|slot| slot.state.load(SeqCst) != FREE).map(|slot| (slot.run.load(SeqCst), slot))
    }
}

/// The supervisor's side, which hands out the slots.
pub struct Slots {
    table: &'static Table,
    free: Vec<usize>,
}

/// A run's place in the table. A forked child has the table at the same address.
#[derive(Clone, Copy)]
pub struct Entry {
    pub table: &'static Table,
    pub index: usize,
}

impl Slots {
    pub fn new(cgroups: Option<&CgroupPaths>) -> io::Result<Self> {
        let file = sys::memfd(NAME)?;
        file.write_all_at(&codec::frame(&cgroups), size_of::<Table>() as u64)?;
        let mapping: &'static Mapping = Box::leak(Box::new(Mapping::map(file)?));
        Ok(Self { table: mapping, free: (0..MAX_RUNS).rev().collect() })
    }

    pub fn take(&mut self, run: RunId) -> Option<Entry> {
        let entry = Entry { table: self.table, index: self.free.pop()? };
        entry.reset(run);
        self.table.used.fetch_max(entry.index + 1, SeqCst);
        Some(entry)
    }

    pub fn give_back(&mut self, entry: Entry) {
        entry.state.store(FREE, SeqCst);
        self.free.push(entry.index);
    }
}

impl Deref for Entry {
    type Target = Slot;

    fn deref(&self) -> &Slot {
        &self.table.slots[self.index]
    }
}

impl Entry {
    pub fn is_withdrawn(&self) -> bool {
        match self.state.load(SeqCst) {
            WAITING => self.run.load(SeqCst) < self.table.withdrawn_below.load(SeqCst),
            state => state == WITHDRAWN,
        }
    }

    /// The last thing that the first process does before it becomes the job. Returns whether it may.
    ///
    /// The daemon raises [`Table::withdrawn_below`] before it looks for slots, so one that it missed is stopped here.
    pub fn start(&self, run: RunId) -> bool {
        let is_wanted = self.run.load(SeqCst) == run && !self.is_withdrawn();
        if is_wanted {
            self.pid.store(nix::unistd::getpid().as_raw(), SeqCst);
            self.started_at.store(sys::now(), SeqCst);
        }
        is_wanted && self.state.compare_exchange(WAITING, STARTED, SeqCst, SeqCst).is_ok()
    }

    /// The first process could not become the job after all.
    pub fn fail(&self, run: RunId) {
        if self.run.load(SeqCst) == run {
            self.state.store(WITHDRAWN, SeqCst);
        }
    }
}

impl Slot {
    fn reset(&self, run: RunId) {
        let numbers = [&self.cgroup, &self.started_at, &self.deadline, &self.renewal, &self.paused, &self.kill_at];
        numbers.into_iter().for_each(|number| number.store(0, SeqCst));
        [&self.pid, &self.status, &self.step_runners[0]].into_iter().for_each(|number| number.store(0, SeqCst));
        [&self.is_frozen, &self.is_suspended, &self.has_warned, &self.has_ended]
            .into_iter()
            .for_each(|flag| flag.store(false, SeqCst));
        self.stop_cause.store(0, SeqCst);
        self.run.store(run, SeqCst);
        self.state.store(WAITING, SeqCst);
    }

    pub fn has_started(&self) -> bool {
        self.state.load(SeqCst) == STARTED
    }

    /// Returns whether nothing of the job has run. If so, nothing ever will.
    pub fn withdraw(&self) -> bool {
        self.state.compare_exchange(WAITING, WITHDRAWN, SeqCst, SeqCst) != Err(STARTED)
    }

    pub fn set_deadline(&self, deadline: Option<Micros>) {
        self.deadline.store(deadline_word(deadline), SeqCst);
    }

    pub fn renew(&self, deadline: Option<Micros>) {
        self.renewal.store(deadline_word(deadline), SeqCst);
    }

    /// The deadline that the daemon has set, if it has.
    pub fn renewal(&self) -> Option<Option<Micros>> {
        deadline_of(self.renewal.load(SeqCst))
    }

    pub fn take_renewal(&self) -> Option<Option<Micros>> {
        deadline_of(self.renewal.swap(0, SeqCst))
    }

    pub fn deadline(&self) -> Option<Micros> {
        self.renewal().or_else(|| deadline_of(self.deadline.load(SeqCst)))?
    }

    /// `None` says that its clock stands still now.
    pub fn set_paused(&self, paused: Option<Duration>) {
        self.paused.store(paused.map_or(u64::MAX, |time| sys::after(0, time)), SeqCst);
    }

    /// For how long it has run. `None` while its clock stands still.
    pub fn run_time(&self) -> Option<Duration> {
        let paused = Some(self.paused.load(SeqCst)).filter(|&paused| paused != u64::MAX)?;
        Some(Duration::from_micros(sys::now().saturating_sub(self.started_at.load(SeqCst)).saturating_sub(paused)))
    }

    /// The first cause stands, and so does the earliest time for KILL.
    pub fn stop(&self, cause: &Cause, kill_at: Micros) {
        let code = match cause {
            Cause::Cancelled => 1,
            Cause::TimeLimit => 2,
            Cause::LeaseLost => 3,
            Cause::ClientGone => 4,
            Cause::Policy(_) => 5,
        };
        let _ = self.kill_at.fetch_update(SeqCst, SeqCst, |held| (held == 0 || kill_at < held).then_some(kill_at));
        let _ = self.stop_cause.compare_exchange(0, code, SeqCst, SeqCst);
    }

    /// Why it is being stopped, and when KILL is due. A policy's own words are not kept.
    pub fn stopping(&self) -> Option<(Cause, Micros)> {
        let cause = match self.stop_cause.load(SeqCst) {
            0 => return None,
            1 => Cause::Cancelled,
            2 => Cause::TimeLimit,
            3 => Cause::LeaseLost,
            4 => Cause::ClientGone,
            _ => Cause::Policy("it was ended by a policy of the cluster".into()),
        };
        Some((cause, self.kill_at.load(SeqCst)))
    }

    pub fn set_status(&self, status: Status) {
        let word = match status {
            Status::Code(code) => code + 1,
            Status::Signal(signal) => -signal,
        };
        self.status.store(word, SeqCst);
    }

    /// How the first process ended, once the supervisor has reaped it.
    pub fn status(&self) -> Option<Status> {
        match self.status.load(SeqCst) {
            0 => None,
            word @ 1.. => Some(Status::Code(word - 1)),
            word => Some(Status::Signal(word.saturating_neg())),
        }
    }

    pub fn set_step_runners(&self, pids: &[Pid]) {
        self.step_runners.iter().zip(pids.iter().chain([&0])).for_each(|(place, &pid)| place.store(pid, SeqCst));
    }

    pub fn step_runners(&self) -> impl Iterator<Item = Pid> {
        self.step_runners.iter().map(|pid| pid.load(SeqCst)).take_while(|&pid| pid != 0)
    }
}

fn deadline_word(deadline: Option<Micros>) -> u64 {
    deadline.map_or(u64::MAX, |deadline| deadline.max(1))
}

fn deadline_of(word: u64) -> Option<Option<Micros>> {
    (word != 0).then(|| (word != u64::MAX).then_some(word))
}

#[cfg(test)]
mod tests {
    use std::{sync::Barrier, thread};

    use super::*;

    /// The daemon looks at any moment: before the run has a slot, before it starts, or after.
    #[test]
    fn a_launch_either_starts_or_is_withdrawn_and_never_both() {
        let mut slots = Slots::new(None).unwrap();
        let (table, barrier) = (slots.table, Barrier::new(2));
        for run in 1..2000 {
            let ((entry, has_started), is_withdrawn) = thread::scope(|scope| {
                let daemon = scope.spawn(|| {
                    barrier.wait();
                    table.withdrawn_below.store(run + 1, SeqCst);
                    table.runs().find(|(id, _)| *id == run).is_none_or(|(_, slot)| slot.withdraw())
                });
                barrier.wait();
                let entry = slots.take(run).unwrap();
                ((entry, entry.start(run)), daemon.join().unwrap())
            });
            assert!(!(has_started && is_withdrawn));
            assert!(has_started || entry.withdraw());
            slots.give_back(entry);
        }
    }
}
