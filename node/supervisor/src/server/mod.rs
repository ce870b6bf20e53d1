//! The supervisor's loop. It sleeps until a descriptor is ready or the earliest deadline comes.

mod callers;
mod clock;
mod finish;
mod readers;
mod run;
mod sharing;
mod steer;
mod steps;

use std::{
    collections::{BTreeMap, HashMap},
    ffi::OsString,
    fs::File,
    io,
    os::{fd::AsFd, unix::net::UnixListener},
    path::Path,
    time::Duration,
};

pub use clock::time_before_warning;
use nix::{
    sys::{
        signal::Signal,
        signalfd::{SfdFlags, SignalFd},
        timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags},
    },
    unistd::{geteuid, getsid},
};
use readers::Readers;
use run::Run;
pub use steer::MAX_WAITING_SIGNALS;
use steps::Steps;

use crate::{
    IDLE_LIMIT,
    child::{
        account::Accounts,
        chore::{Chore, Errand, discard_scratch},
        nursery::Nursery,
    },
    fence::Fences,
    home::{Home, RESULT, SCRATCH},
    link::Link,
    poller::{Poller, READ, Token, Watched},
    process::{self, Inheritance},
    protocol::{CLIENT_PATIENCE, Cause, Ending, Event, Gap, Launch, Micros, RunId},
    relay::Relay,
    spool,
    sys::{self, Pid},
    table::Slots,
};

/// Where inotify is used up, the folder is looked at this often instead.
const HOME_CHECK: Duration = Duration::from_secs(1);
/// The log takes only rare failures. One that has grown past this is emptied at the next start.
const MAX_OLD_LOG_BYTES: u64 = 1 << 20;

/// All that a run can act on.
pub struct World {
    home: Home,
    poller: Poller,
    fences: Fences,
    slots: Slots,
    accounts: Accounts,
    nursery: Nursery,
    inheritance: Inheritance,
    /// Whether the kernel counts each process's reads and writes.
    counts_io: bool,
    /// The children that we started and have not reaped, with the run that each serves.
    children: HashMap<Pid, Option<RunId>>,
    control: Option<Link>,
    /// They may outlast their runs, by the output that is yet to be delivered.
    relays: HashMap<RunId, Relay>,
    /// The relays that have something to do before the loop sleeps.
    stirred: Vec<RunId>,
    readers: Readers,
    steps: Steps,
}

impl World {
    /// With no daemon the event is dropped, since the next `Hello` tells it all.
    fn emit(&mut self, event: &Event) {
        if let Some(link) = &mut self.control {
            link.send(event);
        }
    }

    fn start_chore(
        &mut self,
        run: RunId,
        start: impl FnOnce(Errand) -> Result<Chore, String>,
    ) -> Result<Chore, String> {
        let chore = start(Errand { poller: &self.poller, token: Token::Run(run), inheritance: self.inheritance })?;
        self.children.insert(chore.pid, Some(run));
        Ok(chore)
    }
}

struct Server {
    world: World,
    runs: BTreeMap<RunId, Box<Run>>,
    not_enforced: Vec<Gap>,
    listener: UnixListener,
    knocks: Watched,
    accept_again_at: Option<Micros>,
    /// Connections that have yet to say what they are, and when they are given up.
    callers: BTreeMap<u64, (Link, Micros)>,
    last_caller: u64,
    deletions: Option<Watched>,
    daemon_left_at: Micros,
    /// Told to exit once nothing is held.
    leaving: bool,
}

pub fn serve(dir: &Path) -> io::Result<()> {
    if !process::detach()? {
        return Ok(());
    }
    let Some(home) = Home::take(dir)? else { return Ok(()) };
    std::env::set_current_dir("/")?;
    let mut server = Server::open(home)?;
    let result = server.run();
    server.close();
    result
}

impl Server {
    fn open(home: Home) -> io::Result<Self> {
        let poller = Poller::new()?;
        // Listening comes first, so that the daemon waits for `Hello` instead of starting more supervisors.
        let listener = home.listen()?;
        let knocks = poller.watch(listener.try_clone()?, Token::Listener, READ)?;
        let deletions = home.deletions().and_then(|inotify| poller.watch(inotify, Token::Home, READ)).ok();
        let log = File::options().append(true).create(true).open(home.path("log"))?;
        if log.metadata()?.len() > MAX_OLD_LOG_BYTES {
            log.set_len(0)?;
        }
        let mut not_enforced = Vec::new();
        let inheritance = process::raise_limits(&mut not_enforced)?;
        let fences = Fences::open(&home)?;
        let slots = Slots::new(fences.cgroup_roots().as_ref()).inspect_err(|_| fences.close())?;
        not_enforced.splice(..0, fences.not_enforced());
        if !geteuid().is_root() {
            not_enforced.push(Gap {
                what: format!("Only jobs of uid {} run here.", geteuid()),
                cause: "the node runs without root".into(),
                remedy: "run `peerq up` as root".into(),
                in_cgroups: false,
            });
        }
        sys::copy_fd(log, 2)?;
        let world = World {
            home,
            poller,
            fences,
            slots,
            accounts: Accounts::default(),
            nursery: Nursery::default(),
            inheritance,
            counts_io: Path::new("/proc/self/io").exists(),
            children: HashMap::new(),
            control: None,
            relays: HashMap::new(),
            stirred: Vec::new(),
            readers: Readers::default(),
            steps: Steps::default(),
        };
        let mut server = Self {
            world,
            runs: BTreeMap::new(),
            not_enforced,
            listener,
            knocks,
            accept_again_at: None,
            callers: BTreeMap::new(),
            last_caller: 0,
            deletions,
            daemon_left_at: sys::now(),
            leaving: false,
        };
        server.inherit();
        Ok(server)
    }

    /// Takes over a predecessor's results, and removes its scripts and scratch folders.
    fn inherit(&mut self) {
        spool::remove_all(&self.world.home);
        for (id, ending) in self.world.home.load::<Ending>(RESULT) {
            let mut run = Run::new(Launch { run: id, ..Launch::default() });
            (run.ending, run.saved) = (Some(Ending { withheld: None, ..ending }), true);
            self.runs.insert(id, Box::new(run));
        }
        for (id, (owner, path)) in self.world.home.load::<(String, OsString)>(SCRATCH) {
            // In a copied folder it is another supervisor's.
            if owner == self.world.home.name {
                self.remove_scratch_unwatched(Path::new(&path));
            }
            self.world.home.remove(SCRATCH, id);
        }
    }

    fn remove_scratch_unwatched(&mut self, path: &Path) {
        match discard_scratch(self.world.inheritance, path) {
            Ok(pid) => drop(self.world.children.insert(pid, None)),
            Err(error) => sys::log(format_args!("cannot remove the scratch folder {}: {error}", path.display())),
        }
    }

    fn run(&mut self) -> io::Result<()> {
        let flags = SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK;
        let signals = SignalFd::with_flags(&(Signal::SIGCHLD | Signal::SIGTERM), flags)?;
        let timer = TimerFd::new(ClockId::CLOCK_BOOTTIME, TimerFlags::TFD_CLOEXEC | TimerFlags::TFD_NONBLOCK)?;
        let _signals = self.world.poller.watch(signals.as_fd().try_clone_to_owned()?, Token::Signals, READ)?;
        let ticks = self.world.poller.watch(timer.as_fd().try_clone_to_owned()?, Token::Timer, READ)?;
        let mut armed = Micros::MAX;
        let mut deleted = self.world.home.is_deleted();
        while !deleted && !self.is_finished() {
            // A timer that is too early only costs a look, so it is not reset for each run that ends.
            if let Some(wake) = self.next_wake().filter(|&wake| wake < armed) {
                let time = Duration::from_micros(wake.max(1)).into();
                timer.set(Expiration::OneShot(time), TimerSetTimeFlags::TFD_TIMER_ABSTIME)?;
                armed = wake;
            }
            let mut tokens = self.world.poller.wait()?;
            // Deadlines come last, so that an `Extend` or an exit that is already here counts.
            tokens.sort_by_key(|&token| token == Token::Timer);
            for token in tokens {
                match token {
                    Token::Listener => self.accept(),
                    Token::Caller(caller) => self.greet(caller),
                    Token::Control => self.hear_daemon(),
                    Token::Run(run) => self.with_run(run, Run::on_readable),
                    Token::Relay(run) => self.world.stirred.push(run),
                    Token::Step(key) => self.world.steps.pump(key),
                    Token::Reader(pid) => self.world.readers.client_left(pid),
                    Token::Signals => {
                        self.leaving |=
                            signals.read_signal()?.is_some_and(|info| info.ssi_signo == libc::SIGTERM as u32);
                        self.reap();
                    }
                    Token::Home => {
                        self.deletions.iter().for_each(drain);
                        deleted = self.world.home.is_deleted();
                    }
                    Token::Timer => {
                        drain(&ticks);
                        armed = Micros::MAX;
                        deleted |= self.deletions.is_none() && self.world.home.is_deleted();
                        self.on_timer();
                    }
                }
            }
            self.flush();
        }
        Ok(())
    }

    fn with_run(&mut self, id: RunId, act: impl FnOnce(&mut Run, &mut World)) {
        let Some(run) = self.runs.get_mut(&id) else { return };
        run.catch_up(&mut self.world);
        act(run, &mut self.world);
        if run.is_over()
            && let Some(run) = self.runs.remove(&id)
        {
            run.retire(&mut self.world);
        }
    }

    fn reap(&mut self) {
        while let Some(pid) = process::next_exited() {
            match self.world.children.remove(&pid) {
                Some(Some(run)) => {
                    let (status, spent) = process::reap(pid);
                    self.with_run(run, |run, world| run.on_child_exit(world, pid, status, spent));
                }
                Some(None) => self.world.readers.child_exited(pid, process::reap(pid).0),
                // An orphan of some job, whose usage no parent has counted.
                None => {
                    let session = getsid(Some(nix::unistd::Pid::from_raw(pid))).ok().map(|session| session.as_raw());
                    let (_, spent) = process::reap(pid);
                    // Without cgroups any run that ends may sweep it up, so its session is the better witness.
                    let has_leader = session.is_some() && self.runs.values().any(|run| run.first == session);
                    let mut live = self.runs.values_mut().filter(|run| run.ending.is_none() && run.first.is_some());
                    if let Some(run) =
                        live.find(|run| if has_leader { run.first == session } else { run.swept.contains(&pid) })
                    {
                        run.spent.add(spent);
                    }
                }
            }
        }
    }

    fn on_timer(&mut self) {
        let now = sys::now();
        let is_due = |time: Option<Micros>| time.is_some_and(|time| time <= now);
        let due: Vec<RunId> = self.runs.values().filter(|run| is_due(run.next_wake())).map(|run| run.id).collect();
        due.into_iter().for_each(|run| self.with_run(run, |run, world| run.on_timer(world, now)));

        let mut deserted = Vec::new();
        self.world.relays.retain(|&run, relay| {
            if !is_due(patience_ends(relay)) {
                return true;
            }
            relay.alone_since = Some(now);
            deserted.push((run, patience(relay)));
            !relay.run_ended
        });
        for (run, waited) in deserted {
            let line = format!("peerq: stopping the job: its client has been gone for {} s", waited.as_secs());
            self.with_run(run, |run, world| run.stop(world, Cause::ClientGone, Some(&line)));
        }

        if is_due(self.world.nursery.next_wake()) {
            self.world.nursery.dismiss();
        }
        self.end_deserted_steps(now);
        self.callers.retain(|_, (_, until)| *until > now);
        if is_due(self.accept_again_at) {
            self.accept_again_at = self.knocks.want(READ).err().map(|_| sys::after(now, HOME_CHECK));
        }
    }

    fn flush(&mut self) {
        if self.world.control.as_mut().is_some_and(|link| link.flush().is_err()) {
            self.drop_daemon();
        }
        while let Some(id) = self.world.stirred.pop() {
            let Some(relay) = self.world.relays.get_mut(&id) else { continue };
            let signals = relay.pump();
            if relay.done {
                self.world.relays.remove(&id);
            }
            signals.into_iter().for_each(|signal| self.with_run(id, |run, _| run.signal_group(signal)));
        }
    }

    fn next_wake(&self) -> Option<Micros> {
        let home_check = self.deletions.is_none().then(|| sys::from_now(HOME_CHECK));
        let runs = self.runs.values().filter_map(|run| run.next_wake());
        let relays = self.world.relays.values().filter_map(patience_ends);
        let callers = self.callers.values().map(|(_, until)| *until);
        let own =
            [home_check, self.accept_again_at, self.idle_ends(), self.world.steps.next_wake()].into_iter().flatten();
        runs.chain(relays).chain(callers).chain(own).chain(self.world.nursery.next_wake()).min()
    }

    /// When the supervisor will leave, if nothing happens first.
    fn idle_ends(&self) -> Option<Micros> {
        let is_idle = self.world.control.is_none() && self.runs.is_empty() && self.world.relays.is_empty();
        (is_idle && self.callers.is_empty()).then(|| sys::after(self.daemon_left_at, IDLE_LIMIT))
    }

    fn is_finished(&self) -> bool {
        self.leaving && self.runs.is_empty() || self.idle_ends().is_some_and(|time| time <= sys::now())
    }

    /// The daemon's connection closes last, so its end means that everything is gone.
    fn close(&mut self) {
        self.world.home.stop_listening();
        self.world.nursery.dismiss();
        for run in self.runs.values() {
            if let run::Phase::Prolog(chore) | run::Phase::Cleaning(chore) = &run.phase {
                chore.kill();
            }
        }
        // This reaches a first process that has not entered its cgroup, and orphans that no record names.
        for run in self.runs.values_mut().filter(|run| run.status.is_none() || !run.swept.is_empty()) {
            run.fence.iter_mut().for_each(|fence| drop(fence.kill(|pid| self.world.children.contains_key(&pid))));
            run.first.filter(|_| run.status.is_none()).into_iter().for_each(|pid| sys::kill(pid, libc::SIGKILL));
        }
        self.world.fences.close();
        spool::remove_all(&self.world.home);
        let scratch: Vec<_> = self.runs.values_mut().filter_map(|run| run.scratch.take()).collect();
        scratch.iter().for_each(|path| self.remove_scratch_unwatched(path));
    }
}

fn patience_ends(relay: &Relay) -> Option<Micros> {
    relay.alone_since.map(|since| sys::after(since, patience(relay)))
}

fn patience(relay: &Relay) -> Duration {
    relay.keep.filter(|_| !relay.run_ended).unwrap_or(CLIENT_PATIENCE)
}

/// Reads away the notice that made a descriptor ready.
fn drain(notices: &Watched) {
    let _ = nix::unistd::read(&notices.file, &mut [0; 1024]);
}
