//! The supervisor's loop. It sleeps until a descriptor is ready or the earliest deadline comes.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    ffi::OsString,
    fs::File,
    io,
    os::{fd::AsFd, unix::net::UnixListener},
    path::Path,
    process::ExitCode,
    time::Duration,
};

use nix::{
    sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags},
    unistd::getsid,
};

use super::{
    context::Context,
    readers::Readers,
    run::{Phase, Run},
    steps::Steps,
};
use crate::{
    child::{account::Accounts, prefork::PreforkPool, subprocess::discard_scratch},
    fence::Fences,
    link::Link,
    poller::{Poller, READ, Token, Watched},
    process,
    protocol::{CLIENT_TIMEOUT, Cause, Ending, Launch, Limitation, Micros, RunId},
    relay::Relay,
    spool,
    state_dir::{RESULT, SCRATCH, StateDir},
    sys,
    table::Slots,
};

/// Long enough for a daemon to restart. A longer wait only leaves an unused process about.
pub const IDLE_LIMIT: Duration = Duration::from_secs(5);
/// Where inotify is used up, the folder is looked at this often instead.
const STATE_DIR_CHECK: Duration = Duration::from_secs(1);
/// The log takes only rare failures. One that has grown past this is emptied at the next start.
const MAX_OLD_LOG_BYTES: u64 = 1 << 20;

pub struct Server {
    pub ctx: Context,
    pub runs: BTreeMap<RunId, Box<Run>>,
    pub not_enforced: Vec<Limitation>,
    pub listener: UnixListener,
    pub listener_watch: Watched,
    pub accept_again_at: Option<Micros>,
    /// Connections that have yet to say what they are, and when they are given up.
    pub new_connections: BTreeMap<u64, (Link, Micros)>,
    pub last_connection: u64,
    deletions: Option<Watched>,
    pub daemon_left_at: Micros,
    /// Told to exit once nothing is held.
    pub is_shutting_down: bool,
}

/// Becomes the supervisor of `dir`, which is created if its parent exists.
///
/// Call it in a process that has no other thread and no other use: it closes inherited descriptors, blocks signals and
/// forks. An error at the start goes to stderr, and later ones to `log` in `dir`.
pub fn main(dir: &Path) -> ExitCode {
    let Err(error) = serve(dir) else { return ExitCode::SUCCESS };
    sys::log(format_args!("the supervisor of {} cannot run: {error}", dir.display()));
    ExitCode::FAILURE
}

fn serve(dir: &Path) -> io::Result<()> {
    if !process::detach()? {
        return Ok(());
    }
    let Some(state_dir) = StateDir::acquire(dir)? else { return Ok(()) };
    std::env::set_current_dir("/")?;
    let mut server = Server::open(state_dir)?;
    let result = server.run();
    server.close();
    result
}

impl Server {
    fn open(state_dir: StateDir) -> io::Result<Self> {
        let poller = Poller::new()?;
        // Listening comes first, so that the daemon waits for `Hello` instead of starting more supervisors.
        let listener = state_dir.listen()?;
        let listener_watch = poller.watch(listener.try_clone()?, Token::Listener, READ)?;
        let deletions = state_dir.deletions().and_then(|inotify| poller.watch(inotify, Token::StateDir, READ)).ok();
        let log = File::options().append(true).create(true).open(state_dir.path("log"))?;
        if log.metadata()?.len() > MAX_OLD_LOG_BYTES {
            log.set_len(0)?;
        }
        let mut not_enforced = Vec::new();
        let defaults = process::raise_limits(&mut not_enforced)?;
        let fences = Fences::open(&state_dir)?;
        let slots = Slots::new(fences.cgroup_roots().as_ref()).inspect_err(|_| fences.close())?;
        not_enforced.splice(..0, fences.not_enforced());
        sys::copy_fd(log, 2)?;
        let ctx = Context {
            state_dir,
            poller,
            fences,
            slots,
            accounts: Accounts::default(),
            prefork: PreforkPool::default(),
            defaults,
            counts_io: Path::new("/proc/self/io").exists(),
            children: HashMap::new(),
            control: None,
            relays: HashMap::new(),
            ready_relays: Vec::new(),
            readers: Readers::default(),
            unpackers: HashSet::new(),
            steps: Steps::default(),
        };
        let mut server = Self {
            ctx,
            runs: BTreeMap::new(),
            not_enforced,
            listener,
            listener_watch,
            accept_again_at: None,
            new_connections: BTreeMap::new(),
            last_connection: 0,
            deletions,
            daemon_left_at: sys::now(),
            is_shutting_down: false,
        };
        server.inherit();
        Ok(server)
    }

    /// Takes over a predecessor's results, and removes its scripts and scratch folders.
    fn inherit(&mut self) {
        spool::remove_all(&self.ctx.state_dir);
        for (id, ending) in self.ctx.state_dir.load::<Ending>(RESULT) {
            let mut run = Run::new(Launch { run: id, ..Launch::default() });
            (run.ending, run.saved) = (Some(Ending { withheld: None, ..ending }), true);
            self.runs.insert(id, Box::new(run));
        }
        for (id, (owner, path)) in self.ctx.state_dir.load::<(String, OsString)>(SCRATCH) {
            // In a copied folder it is another supervisor's.
            if owner == self.ctx.state_dir.name {
                self.remove_scratch_unwatched(Path::new(&path));
            }
            self.ctx.state_dir.remove(SCRATCH, id);
        }
    }

    fn remove_scratch_unwatched(&mut self, path: &Path) {
        match discard_scratch(self.ctx.defaults, path) {
            Ok(pid) => drop(self.ctx.children.insert(pid, None)),
            Err(error) => sys::log(format_args!("cannot remove the scratch folder {}: {error}", path.display())),
        }
    }

    fn run(&mut self) -> io::Result<()> {
        let signals = process::signal_fd()?;
        let timer = TimerFd::new(ClockId::CLOCK_BOOTTIME, TimerFlags::TFD_CLOEXEC | TimerFlags::TFD_NONBLOCK)?;
        let _signals = self.ctx.poller.watch(signals.as_fd().try_clone_to_owned()?, Token::Signals, READ)?;
        let ticks = self.ctx.poller.watch(timer.as_fd().try_clone_to_owned()?, Token::Timer, READ)?;
        let mut armed = Micros::MAX;
        let mut deleted = self.ctx.state_dir.is_deleted();
        while !deleted && !self.is_finished() {
            // A timer that is too early only costs a look, so it is not reset for each run that ends.
            if let Some(wake) = self.next_wake().filter(|&wake| wake < armed) {
                let time = Duration::from_micros(wake.max(1)).into();
                timer.set(Expiration::OneShot(time), TimerSetTimeFlags::TFD_TIMER_ABSTIME)?;
                armed = wake;
            }
            let mut tokens = self.ctx.poller.wait()?;
            // Deadlines come last, so that an `Extend` or an exit that is already here counts.
            tokens.sort_by_key(|&token| token == Token::Timer);
            for token in tokens {
                match token {
                    Token::Listener => self.accept(),
                    Token::NewConnection(connection) => self.read_first_frame(connection),
                    Token::Control => self.on_daemon_readable(),
                    Token::Run(run) => self.with_run(run, Run::on_readable),
                    Token::Relay(run) => self.ctx.ready_relays.push(run),
                    Token::Step(key) => self.ctx.steps.pump(key),
                    Token::Reader(pid) => self.ctx.readers.client_left(pid),
                    Token::Signals => {
                        self.is_shutting_down |=
                            signals.read_signal()?.is_some_and(|info| info.ssi_signo == libc::SIGTERM as u32);
                        self.reap();
                    }
                    Token::StateDir => {
                        self.deletions.iter().for_each(drain);
                        deleted = self.ctx.state_dir.is_deleted();
                    }
                    Token::Timer => {
                        drain(&ticks);
                        armed = Micros::MAX;
                        deleted |= self.deletions.is_none() && self.ctx.state_dir.is_deleted();
                        self.on_timer();
                    }
                }
            }
            self.flush();
        }
        Ok(())
    }

    pub fn with_run(&mut self, id: RunId, act: impl FnOnce(&mut Run, &mut Context)) {
        let Some(run) = self.runs.get_mut(&id) else { return };
        run.sync_from_slot(&mut self.ctx);
        act(run, &mut self.ctx);
        if run.is_over()
            && let Some(run) = self.runs.remove(&id)
        {
            run.retire(&mut self.ctx);
        }
    }

    fn reap(&mut self) {
        while let Some(pid) = process::next_exited() {
            match self.ctx.children.remove(&pid) {
                Some(Some(run)) => {
                    let (status, rusage) = process::reap(pid);
                    self.with_run(run, |run, ctx| run.on_child_exit(ctx, pid, status, rusage));
                }
                Some(None) => {
                    self.ctx.unpackers.remove(&pid);
                    self.ctx.readers.child_exited(pid, process::reap(pid).0);
                }
                // An orphan of some job, whose usage no parent has counted.
                None => {
                    let session = getsid(Some(nix::unistd::Pid::from_raw(pid))).ok().map(|session| session.as_raw());
                    let (_, rusage) = process::reap(pid);
                    // Without cgroups any run that ends may sweep it up, so its session is the better guide.
                    let has_leader = session.is_some() && self.runs.values().any(|run| run.first == session);
                    let mut live = self.runs.values_mut().filter(|run| run.ending.is_none() && run.first.is_some());
                    if let Some(run) =
                        live.find(|run| if has_leader { run.first == session } else { run.swept.contains(&pid) })
                    {
                        run.rusage.add(rusage);
                    }
                }
            }
        }
    }

    fn on_timer(&mut self) {
        let now = sys::now();
        let is_due = |time: Option<Micros>| time.is_some_and(|time| time <= now);
        let due: Vec<RunId> = self.runs.values().filter(|run| is_due(run.next_wake())).map(|run| run.id).collect();
        due.into_iter().for_each(|run| self.with_run(run, |run, ctx| run.on_timer(ctx, now)));

        let mut abandoned = Vec::new();
        self.ctx.relays.retain(|&run, relay| {
            if !is_due(relay.gives_up_at(client_timeout(relay))) {
                return true;
            }
            relay.restart_wait();
            abandoned.push((run, client_timeout(relay)));
            !relay.run_ended
        });
        for (run, waited) in abandoned {
            let line = format!("peerq: stopping the job: its client has been gone for {} s", waited.as_secs());
            self.with_run(run, |run, ctx| run.stop(ctx, Cause::ClientGone, Some(&line)));
        }

        if is_due(self.ctx.prefork.next_wake()) {
            self.ctx.prefork.stop_workers();
        }
        self.ctx.steps.end_abandoned(now, |id| self.runs.get(&id).is_some_and(|run| run.is_live() && !run.may_run()));
        self.new_connections.retain(|_, (_, until)| *until > now);
        if is_due(self.accept_again_at) {
            self.accept_again_at = self.listener_watch.want(READ).err().map(|_| sys::after(now, STATE_DIR_CHECK));
        }
    }

    fn flush(&mut self) {
        if self.ctx.control.as_mut().is_some_and(|link| link.flush().is_err()) {
            self.drop_daemon();
        }
        while let Some(id) = self.ctx.ready_relays.pop() {
            let Some(relay) = self.ctx.relays.get_mut(&id) else { continue };
            let signals = relay.pump();
            if relay.done {
                self.ctx.relays.remove(&id);
            }
            signals.into_iter().for_each(|signal| self.with_run(id, |run, _| run.signal_group(signal)));
        }
    }

    fn next_wake(&self) -> Option<Micros> {
        let home_check = self.deletions.is_none().then(|| sys::from_now(STATE_DIR_CHECK));
        let runs = self.runs.values().filter_map(|run| run.next_wake());
        let relays = self.ctx.relays.values().filter_map(|relay| relay.gives_up_at(client_timeout(relay)));
        let new_connections = self.new_connections.values().map(|(_, until)| *until);
        let own =
            [home_check, self.accept_again_at, self.idle_ends(), self.ctx.steps.next_wake()].into_iter().flatten();
        runs.chain(relays).chain(new_connections).chain(own).chain(self.ctx.prefork.next_wake()).min()
    }

    /// When the supervisor will exit, if nothing happens first.
    fn idle_ends(&self) -> Option<Micros> {
        let is_idle = self.ctx.control.is_none() && self.runs.is_empty() && self.ctx.relays.is_empty();
        (is_idle && self.new_connections.is_empty()).then(|| sys::after(self.daemon_left_at, IDLE_LIMIT))
    }

    fn is_finished(&self) -> bool {
        self.is_shutting_down && self.runs.is_empty() || self.idle_ends().is_some_and(|time| time <= sys::now())
    }

    /// The daemon's connection closes last, so its end means that everything is gone.
    fn close(&mut self) {
        self.ctx.state_dir.stop_listening();
        self.ctx.prefork.stop_workers();
        for run in self.runs.values() {
            if let Phase::Prolog(subprocess) | Phase::Cleaning(subprocess) = &run.phase {
                subprocess.kill();
            }
        }
        // This reaches a first process that has not entered its cgroup, and orphans that no record names.
        for run in self.runs.values_mut().filter(|run| run.status.is_none() || !run.swept.is_empty()) {
            run.fence.iter_mut().for_each(|fence| drop(fence.kill(|pid| self.ctx.children.contains_key(&pid))));
            run.first.filter(|_| run.status.is_none()).into_iter().for_each(|pid| sys::kill(pid, libc::SIGKILL));
        }
        self.ctx.fences.close();
        spool::remove_all(&self.ctx.state_dir);
        let scratch: Vec<_> = self.runs.values_mut().filter_map(|run| run.scratch.take()).collect();
        scratch.iter().for_each(|path| self.remove_scratch_unwatched(path));
    }
}

fn client_timeout(relay: &Relay) -> Duration {
    relay.keep.filter(|_| !relay.run_ended).unwrap_or(CLIENT_TIMEOUT)
}

/// Reads away the notice that made a descriptor ready.
fn drain(notices: &Watched) {
    let _ = nix::unistd::read(&notices.file, &mut [0; 1024]);
}
