//! What the daemon does in place of a supervisor that is stalled.
//!
//! It works through the [run table](crate::table), and writes there what it has done. So the supervisor, when it wakes,
//! starts nothing that was withdrawn, and gives each ending the cause that the daemon gave it.

use std::{collections::BTreeMap, io, sync::atomic::Ordering::SeqCst, time::Duration};

use crate::{
    fence::{CgroupRoots, Leader, Processes},
    protocol::{Cause, Command, Ending, Event, GRACE, Micros, Outcome, Reach, RunId, Status, Usage, Warning, Withheld},
    server::{MAX_WAITING_SIGNALS, time_before_warning},
    sys::{self, Pid},
    table::{Mapping, Slot},
};

/// A run that the daemon has launched, and has not seen end.
pub struct Launched {
    pub run: RunId,
    pub time_limit: Option<Duration>,
    pub warning: Option<Warning>,
    pub is_placeholder: bool,
}

#[derive(Default)]
pub struct Fallback {
    supervisor: Option<Supervisor>,
    orders: BTreeMap<RunId, Orders>,
}

struct Supervisor {
    pid: Pid,
    table: Mapping,
    cgroups: Option<CgroupRoots>,
}

/// What was asked for a run. The supervisor may have read any part of it before it stalled.
#[derive(Default)]
struct Orders {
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
            Command::Launch(launch) => self.orders.entry(launch.run).or_default().deadline = Some(launch.deadline),
            Command::Extend { run, deadline } => self.orders.entry(*run).or_default().deadline = Some(*deadline),
            Command::Unpin { run, deadline, .. } => {
                self.orders.entry(*run).or_default().deadline = Some(Some(*deadline))
            }
            Command::Stop { run, cause, .. } | Command::Kill { run, cause } => {
                let orders = self.orders.entry(*run).or_default();
                orders.stop.get_or_insert_with(|| cause.clone());
                orders.is_to_kill |= matches!(command, Command::Kill { .. });
            }
            Command::Signal { run, signal, reach } if !is_sent => {
                let signals = &mut self.orders.entry(*run).or_default().signals;
                signals.extend((signals.len() < MAX_WAITING_SIGNALS).then_some((*signal, *reach)));
            }
            Command::Forget { run } => drop(self.orders.remove(run)),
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
            let (renewal, orders) = (slot.take_renewal(), self.orders.get_mut(&run));
            let deadline = orders.as_ref().and_then(|orders| orders.deadline).or(renewal);
            commands.extend(deadline.map(|deadline| Command::Extend { run, deadline }));
            let signals = orders.into_iter().flat_map(|orders| orders.signals.drain(..));
            commands.extend(signals.map(|(signal, reach)| Command::Signal { run, signal, reach }));
        }
        commands
    }

    /// Whether the table shows that nothing of a run that has ended ever ran.
    pub fn never_started(&self, run: RunId) -> bool {
        let mut runs = self.supervisor.iter().flat_map(|supervisor| supervisor.table.runs());
        runs.any(|(id, slot)| id == run && !slot.has_started())
    }

    /// Freezes a run whose lease is over, even one whose start the supervisor never told.
    pub fn freeze(&mut self, run: RunId) -> io::Result<()> {
        let Some(supervisor) = &self.supervisor else { return Ok(()) };
        let slot = supervisor.table.runs().find(|(id, slot)| *id == run && is_live(slot));
        slot.map_or(Ok(()), |(_, slot)| set_frozen(&mut supervisor.processes(slot, &mut Vec::new()), true))
    }

    /// Freezes and thaws runs by their leases. Call it only while the daemon has no connection.
    pub fn enforce_leases(&mut self) -> io::Result<()> {
        let (Some(supervisor), mut result) = (&self.supervisor, Ok(())) else { return Ok(()) };
        for (run, slot) in supervisor.table.runs() {
            self.orders.get(&run).and_then(|orders| orders.deadline).into_iter().for_each(|it| slot.renew(it));
            let is_over = slot.deadline().is_some_and(|deadline| deadline <= sys::now());
            if is_live(slot) && is_over != slot.is_frozen.load(SeqCst) {
                result = result.and(set_frozen(&mut supervisor.processes(slot, &mut Vec::new()), is_over));
            }
        }
        result
    }

    /// Withdraws the launches that have not started, and does what is due to the rest. Returns what the supervisor
    /// would have said. Each ending's resources are withheld, since only the supervisor can clean up after a run.
    pub fn supervise(&mut self, next_run: RunId, runs: &[Launched]) -> Vec<Event> {
        let Some(supervisor) = &self.supervisor else { return Vec::new() };
        supervisor.table.withdrawn_below.fetch_max(next_run, SeqCst);
        let (slots, first_run) =
            (BTreeMap::from_iter(supervisor.table.runs()), supervisor.table.first_run.load(SeqCst));
        let mut events = Vec::new();
        for launched @ &Launched { run, .. } in runs {
            let Some(&slot) = slots.get(&run) else {
                // An older one may have run under an earlier supervisor.
                events.extend((first_run != 0 && run >= first_run).then(|| ended(run, Outcome::Lost, false)));
                continue;
            };
            let orders = self.orders.entry(run).or_default();
            let mut seen = std::mem::take(&mut orders.seen);
            let mut processes = supervisor.processes(slot, &mut seen);
            if slot.withdraw() {
                // It may be about to open the output file, which the next node's attempt will write.
                processes.kill();
                events.push(ended(run, Outcome::Lost, false));
            } else if processes.is_first_alive() {
                events.push(Event::Started { run, handle: processes.handle() });
                steer(&mut processes, launched, orders);
            } else if slot.has_ended.load(SeqCst) || !processes.kill() {
                // One whose `execve` failed has withdrawn itself by now.
                let outcome = if slot.withdraw() { Some(Outcome::Lost) } else { outcome(&processes, orders) };
                events.extend(outcome.map(|outcome| ended(run, outcome, slot.has_warned.load(SeqCst))));
            }
            orders.seen = seen;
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

fn set_frozen(processes: &mut Processes, frozen: bool) -> io::Result<()> {
    let slot = processes.slot;
    let is_suspended = || slot.run_time().is_none();
    processes.set_frozen(frozen || is_suspended())?;
    slot.is_frozen.store(frozen, SeqCst);
    // The supervisor may have woken just now, and suspended it.
    if !frozen && is_suspended() { processes.set_frozen(true) } else { Ok(()) }
}

/// Follows the same rules as the supervisor's own `stop`, `kill` and `supervise`.
fn steer(processes: &mut Processes, launched: &Launched, orders: &mut Orders) {
    let (slot, now) = (processes.slot, sys::now());
    let has_run_for = |time: Option<Duration>| time.zip(slot.run_time()).is_some_and(|(time, ran)| ran >= time);
    let may_run = slot.run_time().is_some() && !slot.is_frozen.load(SeqCst);
    let cause = orders.stop.clone().or_else(|| has_run_for(launched.time_limit).then_some(Cause::TimeLimit));
    if let Some(cause) = cause {
        let has_work = !launched.is_placeholder || slot.step_runners().next().is_some();
        let (gets_grace, is_news) = (may_run && has_work && !orders.is_to_kill, slot.stopping().is_none());
        slot.stop(&cause, if gets_grace { sys::after(now, GRACE) } else { now });
        if gets_grace && is_news {
            orders.signals.extend([(libc::SIGTERM, Reach::All), (libc::SIGCONT, Reach::All)]);
        }
    } else if has_run_for(time_before_warning(launched.time_limit, launched.warning))
        && !slot.has_warned.swap(true, SeqCst)
    {
        orders.signals.extend(launched.warning.map(|warning| (warning.signal, warning.reach)));
    }
    if slot.stopping().is_some_and(|(_, kill_at)| kill_at <= now || !may_run) || processes.ran_out_of_memory() {
        processes.kill();
    } else if may_run {
        for (signal, reach) in orders.signals.drain(..) {
            let first = processes.first();
            let is_spared = |pid| pid == first && (launched.is_placeholder || reach == Reach::AllButFirst);
            match reach {
                Reach::First if is_spared(first) => {}
                Reach::First => sys::kill(first, signal),
                Reach::All | Reach::AllButFirst => {
                    let pids = processes.members().into_iter().filter(|&pid| !is_spared(pid));
                    pids.for_each(|pid| sys::kill_as_one_of_all(pid, signal));
                }
            }
        }
    }
}

/// `None` if only the supervisor can learn it.
fn outcome(processes: &Processes, orders: &Orders) -> Option<Outcome> {
    let cause = match (processes.slot.stopping(), &orders.stop) {
        (Some((Cause::Policy(_), _)), Some(policy @ Cause::Policy(_))) => Some(policy.clone()),
        (stopping, _) => stopping.map(|(cause, _)| cause),
    };
    if cause.is_none() && processes.ran_out_of_memory() {
        let (limit_bytes, peak_bytes) = processes.memory_limit_and_peak();
        return Some(Outcome::OutOfMemory { limit_bytes, peak_bytes });
    }
    let killed = cause.as_ref().map(|_| Status::Signal(libc::SIGKILL));
    Some(Outcome::Exited { status: processes.status().or(killed)?, cause })
}

fn ended(run: RunId, outcome: Outcome, was_warned: bool) -> Event {
    let withheld = Some(Withheld::Cleaning);
    Event::Ended { run, ending: Ending { outcome, usage: Usage::default(), was_warned, withheld, trouble: None } }
}
