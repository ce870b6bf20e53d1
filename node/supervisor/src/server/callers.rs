//! Connections: accepting them, sorting them by their first frame, and obeying the daemon's.

use std::{io, time::Duration};

use nix::{
    sys::socket::{getsockopt, sockopt::PeerCredentials},
    unistd::geteuid,
};

use super::{Server, run::Run};
use crate::{
    child::{job::declined, reader::Reader},
    link::Link,
    poller::{NOTHING, READ, Token},
    protocol::{
        Command, Ending, Event, Fault, FromJob, HANG_LIMIT, Hello, Launch, MAX_CONTROL_FRAME_BYTES, MAX_RUNS,
        MAX_STREAM_FRAME_BYTES, Open, RunId, Usage, User, Wanted,
    },
    relay::Relay,
    sys,
};

/// Connections that have not sent their first frame. One more pushes out the oldest.
const MAX_CALLERS: usize = 256;
/// When descriptors run out, accepting waits this long instead of spinning.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);
/// Enough reads to empty a socket's buffer, yet a peer that is still writing cannot hold the loop.
const MAX_LAST_READS: usize = 256;

impl Server {
    pub(super) fn accept(&mut self) {
        let stream = match self.listener.accept() {
            Ok((stream, _)) => stream,
            Err(error) if sys::would_block(&error) => return,
            Err(_) => {
                let _ = self.knocks.want(NOTHING);
                self.accept_again_at = Some(sys::from_now(ACCEPT_PAUSE));
                return;
            }
        };
        let is_ours =
            getsockopt(&stream, PeerCredentials).is_ok_and(|peer| [0, geteuid().as_raw()].contains(&peer.uid()));
        self.last_caller += 1;
        if is_ours
            && stream.set_nonblocking(true).is_ok()
            && let Ok(socket) = self.world.poller.watch(stream, Token::Caller(self.last_caller), READ)
        {
            self.callers.insert(self.last_caller, (Link::new(socket), sys::from_now(HANG_LIMIT)));
            if self.callers.len() > MAX_CALLERS {
                self.callers.pop_first();
            }
        }
    }

    pub(super) fn greet(&mut self, caller: u64) {
        let Some((mut link, until)) = self.callers.remove(&caller) else { return };
        let world = &mut self.world;
        match link.fill().and_then(|_| link.inbox.take(MAX_STREAM_FRAME_BYTES)) {
            Err(_) | Ok(Some(Open::Ping)) => {}
            Ok(None) => drop(self.callers.insert(caller, (link, until))),
            Ok(Some(Open::Control)) => self.welcome_daemon(link),
            Ok(Some(Open::Attach { run, client })) => match world.relays.get_mut(&run) {
                Some(relay) => {
                    if !relay.admit(client) {
                        return link.close_with(&FromJob::Refused("another client attached to this job".into()));
                    }
                    link.socket.wake(Token::Relay(run));
                    relay.attach(link);
                    world.stirred.push(run);
                }
                None => {
                    let reason =
                        "this node has no such attached job: it was not started here, or its output has expired";
                    link.close_with(&FromJob::Refused(reason.into()));
                }
            },
            Ok(Some(Open::Step { key, is_new })) => self.open_step(link, key, is_new),
            Ok(Some(Open::EndStep(key))) => world.steps.end(key),
            Ok(Some(Open::NumberStep { run })) => {
                if let Some(run) = self.runs.get_mut(&run) {
                    link.close_with(&run.steps_numbered);
                    run.steps_numbered = run.steps_numbered.saturating_add(1);
                }
            }
            Ok(Some(Open::Read { user, path, offset, follow })) => {
                self.read(link, &user, &path, None, (offset, follow))
            }
            Ok(Some(Open::Fetch { user, folder, wanted })) => self.read(link, &user, &folder, Some(wanted), (0, None)),
        }
    }

    fn read(
        &mut self,
        link: Link,
        user: &User,
        path: &[u8],
        wanted: Option<Wanted>,
        (offset, follow): (u64, Option<RunId>),
    ) {
        let (world, followed) = (&mut self.world, follow.and_then(|run| self.runs.get(&run)));
        let followed = followed.filter(|run| run.ending.is_none()).map(|run| (run.id, run.started));
        let reader =
            Reader { user, account: world.accounts.get(user), path: sys::path(path), wanted, offset, progress: None };
        let pid = world.readers.start(link, reader, followed, world.inheritance);
        world.children.extend(pid.map(|pid| (pid, None)));
    }

    fn welcome_daemon(&mut self, mut link: Link) {
        self.drop_daemon();
        // The daemon takes its renewals out of the run table once it is greeted.
        self.runs.values_mut().for_each(|run| run.catch_up(&mut self.world));
        link.socket.wake(Token::Control);
        link.send(&Event::Hello(Hello {
            pid: std::process::id(),
            not_enforced: self.not_enforced.clone(),
            fences_devices: self.world.fences.has("devices"),
            runs: self.runs.values().map(|run| (run.id, run.state())).collect(),
            survivors: self.world.fences.survivors(),
        }));
        (self.world.control, self.leaving) = (Some(link), false);
        self.hear_daemon();
    }

    pub(super) fn hear_daemon(&mut self) {
        if let Err(error) = self.obey() {
            if error.kind() == io::ErrorKind::InvalidData {
                sys::log(format_args!("dropping the daemon's connection: {error}"));
            }
            self.drop_daemon();
        }
    }

    /// Carries out what the daemon had sent, and puts the results that it has not taken on disk.
    pub(super) fn drop_daemon(&mut self) {
        for _ in 0..MAX_LAST_READS {
            if !matches!(self.obey(), Ok(true)) {
                break;
            }
        }
        if self.world.control.take().is_some() {
            self.daemon_left_at = sys::now();
            self.runs.values_mut().for_each(|run| run.save(&self.world));
        }
    }

    /// Reads once, carries out every whole command, and tells whether anything was read.
    fn obey(&mut self) -> io::Result<bool> {
        let Some(link) = &mut self.world.control else { return Ok(false) };
        let filled = link.fill();
        while let Some(link) = &mut self.world.control
            && let Some(command) = link.inbox.take(MAX_CONTROL_FRAME_BYTES)?
        {
            match command {
                Command::Launch(launch) => self.launch(*launch),
                Command::Extend { run, deadline } => self.with_run(run, |run, world| run.extend(world, deadline)),
                Command::Unpin { run, deadline, token } => {
                    self.with_run(run, |run, world| run.unpin(world, deadline, token))
                }
                Command::Limit { run, time_limit } => self.with_run(run, |run, _| run.set_limit(time_limit)),
                Command::Suspend { run } => self.with_run(run, Run::suspend),
                Command::Resume { run } => self.with_run(run, Run::resume),
                Command::Weigh { run } => self.with_run(run, Run::weigh),
                Command::Stop { run, cause, line } => {
                    self.with_run(run, |run, world| run.stop(world, cause, line.as_deref()))
                }
                Command::Kill { run, cause } => self.with_run(run, |run, world| run.kill(world, cause)),
                Command::Signal { run, signal, reach } => self.with_run(run, |run, _| run.signal(signal, reach)),
                Command::Note { run, text } => self.with_run(run, |run, world| run.note(world, &text)),
                Command::Deny { run, devices } => self.with_run(run, |run, _| run.deny(devices)),
                Command::Forget { run } => self.with_run(run, |run, world| run.forget(world)),
                Command::Shutdown => self.leaving = true,
            }
        }
        filled
    }

    fn launch(&mut self, mut launch: Launch) {
        let (id, world) = (launch.run, &mut self.world);
        self.leaving = false;
        if self.runs.contains_key(&id) || world.relays.contains_key(&id) {
            return;
        }
        if self.runs.len().max(world.relays.len()) >= MAX_RUNS {
            let outcome = declined(Fault::Node, format!("this node already holds {MAX_RUNS} runs"));
            let ending = Ending { outcome, usage: Usage::default(), was_warned: false, withheld: None, trouble: None };
            return world.emit(&Event::Ended { run: id, ending });
        }
        if launch.is_placeholder {
            (launch.script, launch.output, launch.error) = (None, None, None);
        }
        let mut run = Box::new(Run::new(launch));
        run.slot = world.slots.take(id);
        run.share(|slot| slot.set_deadline(run.launch.deadline));
        let relay = || match run.launch.terminal {
            Some(size) => Relay::on_terminal(&world.poller, Token::Relay(id), run.launch.user.uid, size),
            None => Relay::new(&world.poller, Token::Relay(id), run.launch.user.uid, run.launch.output.is_none()),
        };
        match run.launch.attached.then(relay).transpose() {
            Ok(attached) => {
                if let Some((mut relay, streams)) = attached {
                    relay.keep = run.launch.keep;
                    world.relays.insert(id, relay);
                    run.streams = streams;
                }
                run.begin(world);
            }
            Err(error) => run.abandon(world, declined(Fault::Node, format!("cannot make the job's streams: {error}"))),
        }
        self.runs.insert(id, run);
    }
}
