//! Connections: accepting them, sorting them by their first frame, and carrying out the daemon's commands.

use std::{io, time::Duration};

use nix::{
    sys::socket::{getsockopt, sockopt::PeerCredentials},
    unistd::geteuid,
};
use peerq_gossip::codec;
use peerq_model::Error;

use super::{event_loop::Server, run::Run};
use crate::{
    child::{
        job::{declined, reason_of},
        reader::Reader,
        unpacker::Unpacker,
    },
    error::cannot,
    link::Link,
    poller::{NOTHING, READ, Token},
    protocol::{
        ByteBuf, Command, Ending, Event, Fault, FromJob, FromUnpacker, HANG_LIMIT, Hello, Launch,
        MAX_CONTROL_FRAME_BYTES, MAX_RUNS, MAX_STREAM_FRAME_BYTES, MAX_UNPACKERS, Open, RunId, State, StepKey, User,
    },
    relay::Relay,
    sys,
};

/// Connections that have not sent their first frame. One more pushes out the oldest.
const MAX_NEW_CONNECTIONS: usize = 256;
/// When descriptors run out, accepting waits this long instead of spinning.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);
/// Enough reads to empty a socket's buffer, yet a peer that is still writing cannot hold the loop.
const MAX_LAST_READS: usize = 256;
/// The part of a `Hello` that tails and steps may take. The rest of its frame is for the runs themselves.
const MAX_GREETING_DETAIL_BYTES: usize = MAX_CONTROL_FRAME_BYTES / 2;

impl Server {
    pub fn accept(&mut self) {
        let stream = match self.listener.accept() {
            Ok((stream, _)) => stream,
            Err(error) if sys::would_block(&error) => return,
            Err(_) => {
                let _ = self.listener_watch.want(NOTHING);
                self.accept_again_at = Some(sys::from_now(ACCEPT_PAUSE));
                return;
            }
        };
        let is_ours =
            getsockopt(&stream, PeerCredentials).is_ok_and(|peer| [0, geteuid().as_raw()].contains(&peer.uid()));
        self.last_connection += 1;
        if is_ours
            && stream.set_nonblocking(true).is_ok()
            && let Ok(socket) = self.ctx.poller.watch(stream, Token::NewConnection(self.last_connection), READ)
        {
            self.new_connections.insert(self.last_connection, (Link::new(socket), sys::from_now(HANG_LIMIT)));
            if self.new_connections.len() > MAX_NEW_CONNECTIONS {
                self.new_connections.pop_first();
            }
        }
    }

    pub fn read_first_frame(&mut self, connection: u64) {
        let Some((mut link, until)) = self.new_connections.remove(&connection) else { return };
        let ctx = &mut self.ctx;
        match link.fill().and_then(|_| link.inbox.take(MAX_STREAM_FRAME_BYTES)) {
            Err(_) | Ok(Some(Open::Ping)) => {}
            Ok(None) => drop(self.new_connections.insert(connection, (link, until))),
            Ok(Some(Open::Control)) => self.accept_daemon(link),
            Ok(Some(Open::Attach { run, client })) => self.attach(link, run, client),
            Ok(Some(Open::Step { key, is_new })) => self.open_step(link, key, is_new),
            Ok(Some(Open::EndStep(key))) => drop(ctx.steps.0.remove(&key)),
            Ok(Some(Open::NumberStep { run })) => {
                if let Some(run) = self.runs.get_mut(&run) {
                    link.close_with(&run.steps_numbered);
                    run.steps_numbered = run.steps_numbered.saturating_add(1);
                }
            }
            Ok(Some(Open::Read { user, path, offset, follow })) => {
                self.read(link, Reader { user, path, offset, ..Reader::default() }, follow)
            }
            Ok(Some(Open::Fetch { user, folder, wanted })) => {
                self.read(link, Reader { user, path: folder, wanted: Some(wanted), ..Reader::default() }, None)
            }
            Ok(Some(Open::Unpack { user, folder })) => self.unpack(link, user, folder),
            Ok(Some(Open::ListSteps { run })) => {
                if let Some(run) = self.runs.get(&run) {
                    link.close_with(&run.step_records.so_far());
                }
            }
        }
    }

    fn unpack(&mut self, link: Link, user: User, folder: ByteBuf) {
        let ctx = &mut self.ctx;
        let spawned = if ctx.unpackers.len() < MAX_UNPACKERS {
            let account = ctx.accounts.get(&user).cloned();
            let unpacker = Unpacker { user, account, folder, supervisor: &ctx.state_dir.name };
            unpacker.spawn(ctx.defaults, &link.socket.file).map_err(cannot("start unpacking its files"))
        } else {
            Err(Error::unavailable(format!("this node is already unpacking the files of {MAX_UNPACKERS} jobs")))
        };
        match spawned {
            Ok(pid) => {
                ctx.unpackers.insert(pid);
                ctx.children.insert(pid, None);
            }
            Err(error) => link.close_with(&FromUnpacker::Failed { reason: reason_of(error), fault: Fault::Node }),
        }
    }

    fn attach(&mut self, link: Link, run: RunId, client: u64) {
        let Some(relay) = self.ctx.relays.get_mut(&run) else {
            let reason = "this node has no such attached job: it was not started here, or its output has expired";
            return link.close_with(&FromJob::Refused(reason.into()));
        };
        if !relay.admit(client) {
            return link.close_with(&FromJob::Refused("another client attached to this job".into()));
        }
        link.socket.set_token(Token::Relay(run));
        relay.attach(link);
        self.ctx.ready_relays.push(run);
    }

    fn open_step(&mut self, link: Link, key: StepKey, is_new: bool) {
        let opened = match self.runs.get_mut(&key.run) {
            _ if self.ctx.steps.0.contains_key(&key) => Ok(()),
            Some(run) if run.launch.user.uid != key.uid => Err(Error::denied(format!(
                "permission denied: the job belongs to {}, and only its owner may start a step",
                run.launch.user.name
            ))),
            _ if !is_new => Err(Error::not_found("its ranks were ended while they could not be reached")),
            Some(run) if !run.is_live() => Err(Error::invalid("the job has already ended on that node")),
            Some(run) if run.started && run.may_run() => run.start_step(&mut self.ctx, key),
            // Its launch may still be on its way. With no answer, the client tries again.
            _ => return,
        };
        if let Err(error) = opened {
            link.close_with(&FromJob::Refused(error.to_string()));
        } else if let Some((_, relay)) = self.ctx.steps.0.get_mut(&key) {
            link.socket.set_token(Token::Step(key));
            relay.attach(link);
            relay.pump();
        }
    }

    fn read(&mut self, link: Link, mut reader: Reader, follow: Option<RunId>) {
        let (ctx, followed) = (&mut self.ctx, follow.and_then(|run| self.runs.get(&run)));
        let followed = followed.filter(|run| run.ending.is_none()).map(|run| (run.id, run.started));
        reader.account = ctx.accounts.get(&reader.user).cloned();
        let pid = ctx.readers.start(link, reader, followed, ctx.defaults);
        ctx.children.extend(pid.map(|pid| (pid, None)));
    }

    fn accept_daemon(&mut self, mut link: Link) {
        self.drop_daemon();
        // The daemon takes its renewals out of the run table once it is greeted.
        self.runs.values_mut().for_each(|run| run.sync_from_slot(&mut self.ctx));
        link.socket.set_token(Token::Control);
        link.send(&Event::Hello(Hello {
            capabilities: peerq_model::CAPABILITIES.iter().map(ToString::to_string).collect(),
            pid: std::process::id(),
            not_enforced: self.not_enforced.clone(),
            fences_devices: self.ctx.fences.has("devices"),
            runs: within_frame(self.runs.values().map(|run| (run.id, run.state()))),
            survivors: self.ctx.fences.survivors(),
        }));
        (self.ctx.control, self.is_shutting_down) = (Some(link), false);
        self.on_daemon_readable();
    }

    pub fn on_daemon_readable(&mut self) {
        if let Err(error) = self.run_commands() {
            if error.kind() == io::ErrorKind::InvalidData {
                sys::log(format_args!("dropping the daemon's connection: {error}"));
            }
            self.drop_daemon();
        }
    }

    /// Carries out what the daemon had sent, and puts the results that it has not taken on disk.
    pub fn drop_daemon(&mut self) {
        for _ in 0..MAX_LAST_READS {
            if !matches!(self.run_commands(), Ok(true)) {
                break;
            }
        }
        if self.ctx.control.take().is_some() {
            self.daemon_left_at = sys::now();
            self.runs.values_mut().for_each(|run| run.save(&self.ctx));
        }
    }

    /// Reads once, carries out every whole command, and tells whether anything was read.
    fn run_commands(&mut self) -> io::Result<bool> {
        let Some(link) = &mut self.ctx.control else { return Ok(false) };
        let filled = link.fill();
        while let Some(link) = &mut self.ctx.control
            && let Some(command) = link.inbox.take(MAX_CONTROL_FRAME_BYTES)?
        {
            match command {
                Command::Launch(launch) => self.launch(*launch),
                Command::Extend { run, deadline } => self.with_run(run, |run, ctx| run.extend(ctx, deadline)),
                Command::Unpin { run, deadline, token } => self.with_run(run, |run, ctx| {
                    run.extend(ctx, Some(deadline));
                    if run.launch.deadline.is_some() {
                        ctx.emit(&Event::Unpinned { run: run.id, token });
                    }
                }),
                Command::Limit { run, time_limit } => self.with_run(run, |run, _| run.set_limit(time_limit)),
                Command::Suspend { run } => self.with_run(run, Run::suspend),
                Command::Park { run, is_parked } => self.with_run(run, |run, _| run.park(is_parked)),
                Command::Resume { run } => self.with_run(run, Run::resume),
                Command::MeasureMemory { run } => self.with_run(run, Run::report_memory),
                Command::Stop { run, cause, line } => {
                    self.with_run(run, |run, ctx| run.stop(ctx, cause, line.as_deref()))
                }
                Command::Kill { run, cause } => self.with_run(run, |run, ctx| run.kill(ctx, cause)),
                Command::Signal { run, signal, reach } => self.with_run(run, |run, _| run.signal(signal, reach)),
                Command::Note { run, text } => self.with_run(run, |run, ctx| run.note(ctx, &text)),
                Command::Deny { run, devices } => self.with_run(run, |run, _| run.deny(devices)),
                Command::Forget { run } => self.with_run(run, |run, ctx| run.forget(ctx)),
                Command::Shutdown => self.is_shutting_down = true,
            }
        }
        filled
    }

    fn launch(&mut self, mut launch: Launch) {
        let (id, ctx) = (launch.run, &mut self.ctx);
        self.is_shutting_down = false;
        if self.runs.contains_key(&id) || ctx.relays.contains_key(&id) {
            return;
        }
        if self.runs.len().max(ctx.relays.len()) >= MAX_RUNS {
            let outcome =
                declined(Fault::Node, Error::unavailable(format!("this node is at its limit of {MAX_RUNS} jobs")));
            return ctx.emit(&Event::Ended { run: id, ending: Ending::of(outcome) });
        }
        if launch.is_placeholder {
            (launch.script, launch.output, launch.error) = (None, None, None);
        }
        let mut run = Box::new(Run::new(launch));
        run.slot = ctx.slots.take(id);
        run.update_slot(|slot| slot.set_deadline(run.launch.deadline));
        let Launch { attached, terminal, keep, user: User { uid, .. }, .. } = run.launch;
        let relay = || match terminal {
            Some(size) => Relay::on_terminal(&ctx.poller, Token::Relay(id), uid, size),
            None => Relay::new(&ctx.poller, Token::Relay(id), uid, run.launch.output.is_none()),
        };
        match attached.then(relay) {
            None => run.begin(ctx),
            Some(Ok((mut relay, streams))) => {
                (relay.keep, run.streams) = (keep, streams);
                ctx.relays.insert(id, relay);
                run.begin(ctx);
            }
            Some(Err(error)) => run.abandon(ctx, declined(Fault::Node, cannot("make the job's streams")(error))),
        }
        self.runs.insert(id, run);
    }
}

/// Results for which a `Hello` has no more room lose their tails, and their steps are only counted.
fn within_frame(runs: impl Iterator<Item = (RunId, State)>) -> Vec<(RunId, State)> {
    let mut room = MAX_GREETING_DETAIL_BYTES;
    let trim = |(run, mut state)| {
        if let State::Ended(Ending { tail, steps, more_steps, .. }) = &mut state {
            match room.checked_sub(tail.len() + codec::encode(steps).len()) {
                Some(left) => room = left,
                None => {
                    *more_steps = more_steps.saturating_add(steps.len() as u32);
                    (*tail, *steps) = Default::default();
                }
            }
        }
        (run, state)
    };
    runs.map(trim).collect()
}

#[cfg(test)]
mod tests {
    use peerq_model::limits::{RECORDED_STEPS, STEP_NAME_BYTES};

    use super::*;
    use crate::protocol::{Outcome, StepRecord};

    #[test]
    fn a_greeting_fits_its_frame_and_still_counts_every_step() {
        let step = StepRecord { name: "x".repeat(STEP_NAME_BYTES), ..StepRecord::default() };
        let ending = Ending { steps: vec![step; RECORDED_STEPS], ..Ending::of(Outcome::Lost) };
        let runs = within_frame((0..300).map(|run| (run, State::Ended(ending.clone()))));
        assert!(codec::encode(&runs).len() < MAX_CONTROL_FRAME_BYTES);
        assert!(runs[0].1 == State::Ended(ending));
        let is_whole = |ending: &Ending| ending.steps.len() + ending.more_steps as usize == RECORDED_STEPS;
        assert!(runs.iter().all(|(_, state)| matches!(state, State::Ended(ending) if is_whole(ending))));
    }
}
