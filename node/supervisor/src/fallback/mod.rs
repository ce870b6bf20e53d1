//! What the daemon does in place of a supervisor that is stalled.
//!
//! It works through the [run table](crate::table), and writes there what it has done. So the supervisor, when it wakes,
//! starts nothing that was withdrawn, and gives each ending the cause that the daemon gave it.

mod processes;

use std::{collections::BTreeMap, io, sync::atomic::Ordering::SeqCst, time::Duration};

use processes::Processes;

use crate::{
    fence::process_tree::reach_of,
    process,
    protocol::{
        Cause, CgroupPaths, Command, Ending, Event, Leader, Micros, Outcome, Reach, RunId, Status, Warning, Withheld,
    },
    server::{MAX_WAITING_SIGNALS, time_before_warning},
    sys::{self, Pid},
    table::{Mapping, Slot},
};

/// A run that the daemon has launched, and has not seen end.
pub struct LaunchedRun {
    pub run: RunId,
    pub time_limit: Option<Duration>,
    pub warning: Option<Warning>,
    pub grace: Duration,
    pub is_placeholder: bool,
}

#[derive(Default)]
pub struct Fallback {
    supervisor: Option<Supervisor>,
    requests: BTreeMap<RunId, Requests>,
}

struct Supervisor {
    pid: Pid,
    table: Mapping,
    cgroups: Option<CgroupPaths>,
}

/// What was asked for a run. The supervisor may have read any part of it before it stalled.
#[derive(Default)]
struct Requests {
    deadline: Option<Option<Micros>>,
    stop: Option<Cause>,
    is_to_kill: bool,
    /// Only those that the supervisor was not sent.
    signals: Vec<(i32, Reach)>,
    seen: Vec<Leader>,
}

impl Fallback {
    /// Call it with every command, and with whether that is on its way to the supervisor.
    pub fn note(&mut self, command: &Command, is_sent: bool) {
        match command {
            Command::Launch(launch) => self.requests.entry(launch.run).or_default().deadline = Some(launch.deadline),
            Command::Extend { run, deadline } => self.requests.entry(*run).or_default().deadline = Some(*deadline),
            Command::Unpin { run, deadline, .. } => {
                self.requests.entry(*run).or_default().deadline = Some(Some(*deadline))
            }
            Command::Stop { run, cause, .. } | Command::Kill { run, cause } => {
                let requests = self.requests.entry(*run).or_default();
                requests.stop.get_or_insert_with(|| cause.clone());
                requests.is_to_kill |= matches!(command, Command::Kill { .. });
            }
            Command::Signal { run, signal, reach } if !is_sent => {
                let signals = &mut self.requests.entry(*run).or_default().signals;
                signals.extend((signals.len() < MAX_WAITING_SIGNALS).then_some((*signal, *reach)));
            }
            Command::Forget { run } => drop(self.requests.remove(run)),
            _ => {}
        }
    }

    /// Opens the table of the supervisor with this process id. Without a table, the other calls do nothing.
    pub fn open(&mut self, pid: u32) -> io::Result<()> {
        let pid = pid as Pid;
        self.supervisor.take_if(|supervisor| supervisor.pid != pid);
        if self.supervisor.is_none() {
            let (table, cgroups) = Mapping::open(pid)?;
            self.supervisor = Some(Supervisor { pid, table, cgroups });
        }
        Ok(())
    }

    /// The connection has ended, so the next supervisor may be another, even under the same process id.
    pub fn close(&mut self) {
        self.supervisor = None;
    }

    /// The supervisor has greeted the daemon, whose next run is `next_run`. Returns what it must still be told.
    pub fn hand_back(&mut self, next_run: RunId) -> Vec<Command> {
        let mut commands = Vec::new();
        let Some(Supervisor { table, .. }) = &self.supervisor else { return commands };
        let _ = table.first_run.compare_exchange(0, next_run.max(1), SeqCst, SeqCst);
        for (run, slot) in table.runs() {
            let (renewal, requests) = (slot.take_renewal(), self.requests.get_mut(&run));
            let deadline = requests.as_ref().and_then(|requests| requests.deadline).or(renewal);
            commands.extend(deadline.map(|deadline| Command::Extend { run, deadline }));
            let signals = requests.into_iter().flat_map(|requests| requests.signals.drain(..));
            commands.extend(signals.map(|(signal, reach)| Command::Signal { run, signal, reach }));
        }
        commands
    }

    /// Whether the table shows that nothing of a run that has ended ever ran.
    pub fn never_started(&self, run: RunId) -> bool {
        let mut runs = self.supervisor.iter().flat_map(|supervisor| supervisor.table.runs());
        runs.any(|(id, slot)| id == run && !slot.has_started())
    }

    /// Freezes a run whose lease is over, even one whose start the supervisor never reported.
    pub fn freeze(&mut self, run: RunId) -> io::Result<()> {
        let Some(supervisor) = &self.supervisor else { return Ok(()) };
        let slot = supervisor.table.runs().find(|(id, slot)| *id == run && is_live(slot));
        slot.map_or(Ok(()), |(_, slot)| set_frozen(&mut supervisor.processes(slot, &mut Vec::new()), true))
    }

    /// Freezes and thaws runs by their leases. Call it only while the daemon has no connection.
    pub fn enforce_leases(&mut self) -> io::Result<()> {
        let (Some(supervisor), mut result) = (&self.supervisor, Ok(())) else { return Ok(()) };
        for (run, slot) in supervisor.table.runs() {
            self.requests.get(&run).and_then(|requests| requests.deadline).into_iter().for_each(|it| slot.renew(it));
            let is_over = slot.deadline().is_some_and(|deadline| deadline <= sys::now());
            if is_live(slot) && is_over != slot.is_frozen.load(SeqCst) {
                result = result.and(set_frozen(&mut supervisor.processes(slot, &mut Vec::new()), is_over));
            }
        }
        result
    }

    /// Withdraws the launches that have not started, and does what is due to the rest. Returns what the supervisor
    /// would have said. Each ending's resources are withheld, since only the supervisor can clean up after a run.
    pub fn supervise(&mut self, next_run: RunId, runs: &[LaunchedRun]) -> Vec<Event> {
        let Some(supervisor) = &self.supervisor else { return Vec::new() };
        supervisor.table.withdrawn_below.fetch_max(next_run, SeqCst);
        let (slots, first_run) =
            (BTreeMap::from_iter(supervisor.table.runs()), supervisor.table.first_run.load(SeqCst));
        let mut events = Vec::new();
        for launched @ &LaunchedRun { run, .. } in runs {
            let Some(&slot) = slots.get(&run) else {
                // An older one may have run under an earlier supervisor.
                events.extend((first_run != 0 && run >= first_run).then(|| ended(run, Outcome::Lost, false)));
                continue;
            };
            let requests = self.requests.entry(run).or_default();
            let mut seen = std::mem::take(&mut requests.seen);
            let mut processes = supervisor.processes(slot, &mut seen);
            if slot.withdraw() {
                // It may be about to open the output file, which the next node's attempt will write.
                processes.kill();
                events.push(ended(run, Outcome::Lost, false));
            } else if processes.is_first_alive() {
                events.push(Event::Started { run, handle: processes.handle() });
                enforce(&mut processes, launched, requests);
            } else if is_in_grace(slot) && !requests.is_to_kill && !processes.members().is_empty() {
                // The others keep their time to save, though the first process has ended.
            } else if slot.has_ended.load(SeqCst) || !processes.kill() {
                // One whose `execve` failed has withdrawn itself by now.
                let outcome = if slot.withdraw() { Some(Outcome::Lost) } else { outcome(&processes, requests) };
                events.extend(outcome.map(|outcome| ended(run, outcome, slot.has_warned.load(SeqCst))));
            }
            requests.seen = seen;
        }
        events
    }
}

impl Supervisor {
    fn processes<'a>(&'a self, slot: &'a Slot, seen: &'a mut Vec<Leader>) -> Processes<'a> {
        Processes { supervisor: self.pid, cgroups: self.cgroups.as_ref(), slot, seen }
    }
}

fn is_live(slot: &Slot) -> bool {
    slot.has_started() && !slot.has_ended.load(SeqCst)
}

fn is_in_grace(slot: &Slot) -> bool {
    is_live(slot) && !slot.is_frozen.load(SeqCst) && slot.stopping().is_some_and(|(_, kill_at)| sys::now() < kill_at)
}

fn set_frozen(processes: &mut Processes, frozen: bool) -> io::Result<()> {
    let slot = processes.slot;
    let is_suspended = || slot.is_suspended.load(SeqCst);
    processes.set_frozen(frozen || is_suspended())?;
    slot.is_frozen.store(frozen, SeqCst);
    // The supervisor may have woken just now, and suspended it.
    if !frozen && is_suspended() { processes.set_frozen(true) } else { Ok(()) }
}

/// Follows the same rules as the supervisor's own `stop`, `kill` and `supervise`.
fn enforce(processes: &mut Processes, launched: &LaunchedRun, requests: &mut Requests) {
    let (slot, now) = (processes.slot, sys::now());
    let has_run_for = |time: Option<Duration>| time.zip(slot.run_time()).is_some_and(|(time, ran)| ran >= time);
    let may_run = !slot.is_suspended.load(SeqCst) && !slot.is_frozen.load(SeqCst);
    let cause = requests.stop.clone().or_else(|| has_run_for(launched.time_limit).then_some(Cause::TimeLimit));
    if let Some(cause) = cause {
        let has_work = !launched.is_placeholder || slot.step_runners().next().is_some();
        let (gets_grace, is_change) = (may_run && has_work && !requests.is_to_kill, slot.stopping().is_none());
        slot.stop(&cause, if gets_grace { sys::after(now, launched.grace) } else { now });
        if gets_grace && is_change {
            requests.signals.extend([(libc::SIGTERM, Reach::All), (libc::SIGCONT, Reach::All)]);
        }
    } else if has_run_for(time_before_warning(launched.time_limit, launched.warning))
        && !slot.has_warned.swap(true, SeqCst)
    {
        requests.signals.extend(launched.warning.map(|warning| (warning.signal, warning.reach)));
    }
    if slot.stopping().is_some_and(|(_, kill_at)| kill_at <= now || !may_run) || processes.ran_out_of_memory() {
        processes.kill();
    } else if may_run {
        for (signal, reach) in requests.signals.drain(..) {
            let reached = reach_of(&Vec::from_iter(slot.step_runners()), reach, || processes.members());
            process::signal_run(processes.first(), launched.is_placeholder, signal, reached);
        }
    }
}

/// `None` if only the supervisor can learn it.
fn outcome(processes: &Processes, requests: &Requests) -> Option<Outcome> {
    let cause = match (processes.slot.stopping(), &requests.stop) {
        (Some((Cause::Policy(_), _)), Some(policy @ Cause::Policy(_))) => Some(policy.clone()),
        (stopping, _) => stopping.map(|(cause, _)| cause),
    };
    if cause.is_none() && processes.ran_out_of_memory() {
        let (limit_bytes, peak_bytes) = processes.cgroup()?.memory_limit_and_peak();
        return Some(Outcome::OutOfMemory { limit_bytes, peak_bytes });
    }
    let killed = cause.as_ref().map(|_| Status::Signal(libc::SIGKILL));
    Some(Outcome::Exited { status: processes.status().or(killed)?, cause })
}

fn ended(run: RunId, outcome: Outcome, was_warned: bool) -> Event {
    let withheld = Some(Withheld::Cleaning);
    Event::Ended { run, ending: Ending { was_warned, withheld, ..Ending::of(outcome) } }
}
