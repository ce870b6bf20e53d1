//! The child that runs a step's ranks on one node, from inside the run's fence.
//!
//! It reads [`ToRanks`] and writes [`FromRanks`]. The end of its input means that the client is gone for good. As a
//! subreaper it has no child left only when nothing of its ranks is left.

use std::{io, os::fd::AsFd};

use nix::{
    errno::Errno,
    poll::{PollFd, PollFlags, PollTimeout, poll},
    sys::{
        prctl,
        signal::{SigSet, Signal},
        signalfd::{SfdFlags, SignalFd},
        wait::{Id, WaitPidFlag, waitid},
    },
};
use peerq_gossip::codec;

use super::{
    account::Account,
    inlets::Inlets,
    job::Job,
    part_ways,
    ranks::{Prepared, Setting, Started},
    routes::Outlet,
    words,
};
use crate::{
    fence::{self, Doorway, KILL_PATIENCE},
    link::Inbox,
    process,
    protocol::{GRACE, MAX_CHUNK_BYTES, Micros, WINDOW_BYTES},
    step::{FromRanks, MAX_FRAME_BYTES, ToRanks},
    sys::{self, Pid},
    terminal,
};

/// While its ranks are being ended, it looks at the clock and for what is left this often.
const SWEEP_MILLIS: u16 = 50;

impl Job<'_> {
    /// Starts a step runner in the fence of this job, which is running as `account`.
    pub fn spawn_step_runner(self, account: &Account) -> io::Result<Pid> {
        sys::fork(self.cgroup.and_then(|cgroup| cgroup.birthplace), |born_inside| {
            let entered = self.cgroup.filter(|_| !born_inside).map_or(Ok(()), Doorway::enter);
            if part_ways(self.inheritance, &self.streams.each_ref().map(Option::as_ref)).is_err() {
                return 1;
            }
            let served = entered.and_then(|()| self.become_step_runner(account)).and_then(StepRunner::serve);
            let report = |error| {
                let refusal = codec::frame(&FromRanks::Refused(format!("cannot run ranks: {}", words(error))));
                nix::unistd::write(io::stdout(), &refusal)
            };
            served.map_err(report).map_or(1, |()| 0)
        })
    }

    fn become_step_runner(&self, account: &Account) -> io::Result<StepRunner> {
        SigSet::all().thread_block()?;
        prctl::set_name(c"peerq:step")?;
        prctl::set_child_subreaper(true)?;
        self.bind_to_cores()?;
        let setting = Setting { variables: self.own_variables(), open_files: self.allow_open_files()? };
        account.assume()?;
        StepRunner::new(setting)
    }
}

struct StepRunner {
    setting: Setting,
    signals: SignalFd,
    inbox: Inbox,
    outbox: Vec<u8>,
    has_client: bool,
    prepared: Option<Prepared>,
    has_started: bool,
    /// Those whose first process lives.
    ranks: Vec<Started>,
    outlets: Vec<Outlet>,
    inlets: Inlets,
    last_term: Option<Micros>,
    /// Set once the ranks are being ended.
    kill_at: Option<Micros>,
}

impl StepRunner {
    fn new(setting: Setting) -> io::Result<Self> {
        sys::set_blocking(io::stdin(), false)?;
        sys::set_blocking(io::stdout(), false)?;
        let flags = SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK;
        Ok(Self {
            setting,
            signals: SignalFd::with_flags(&(Signal::SIGCHLD | Signal::SIGTERM), flags)?,
            inbox: Inbox::default(),
            outbox: Vec::new(),
            has_client: true,
            prepared: None,
            has_started: false,
            ranks: Vec::new(),
            outlets: Vec::new(),
            inlets: Inlets::default(),
            last_term: None,
            kill_at: None,
        })
    }

    fn serve(mut self) -> io::Result<()> {
        while !self.is_over() {
            let readable = self.wait();
            self.hear_signals();
            self.hear_client();
            self.reap();
            self.feed_ranks();
            self.read_ranks(&readable);
            self.flush();
        }
        sys::set_blocking(io::stdout(), true)?;
        let closes_lines = self.prepared.as_ref().is_some_and(|prepared| prepared.ranks.world_size > 1);
        for mut outlet in std::mem::take(&mut self.outlets) {
            while self.read(&mut outlet) == Some(true) {
                self.flush();
            }
            self.pass_on_rest(outlet, closes_lines);
        }
        if self.has_started {
            self.send(&FromRanks::Done);
        }
        self.flush();
        Ok(())
    }

    /// Kills what is due to be killed, and tells whether there is nothing left to wait for.
    fn is_over(&mut self) -> bool {
        let now = sys::now();
        if self.has_started && self.ranks.is_empty() {
            self.kill_at = Some(self.kill_at.map_or(now, |time| time.min(now)));
        }
        let Some(kill_at) = self.kill_at else { return false };
        let any_child = waitid(Id::All, WaitPidFlag::WEXITED | WaitPidFlag::WNOHANG | WaitPidFlag::WNOWAIT);
        if any_child == Err(Errno::ECHILD) {
            return true;
        }
        if kill_at <= now {
            fence::kill_descendants();
        }
        // What will not die stays in the fence, and is the job's trouble at its end.
        self.ranks.is_empty() && sys::after(kill_at, KILL_PATIENCE) <= now
    }

    /// Returns whether each outlet has something to read.
    fn wait(&self) -> Vec<bool> {
        let (from_client, to_client) = (io::stdin(), io::stdout());
        let outlets = if self.outbox.len() < WINDOW_BYTES { &self.outlets[..] } else { &[] };
        let reading = outlets.iter().map(|outlet| outlet.pipe.as_fd()).chain([self.signals.as_fd()]);
        let reading = reading.chain(self.has_client.then(|| from_client.as_fd()));
        let writing = self.inlets.behind().chain((!self.outbox.is_empty()).then(|| to_client.as_fd()));
        let mut fds: Vec<_> = reading.map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
        fds.extend(writing.map(|fd| PollFd::new(fd, PollFlags::POLLOUT)));
        let _ = poll(&mut fds, self.kill_at.map_or(PollTimeout::NONE, |_| SWEEP_MILLIS.into()));
        fds[..outlets.len()].iter().map(|fd| fd.any() == Some(true)).collect()
    }

    /// A TERM here is the supervisor's, which stops the whole run and has reached the ranks too.
    fn hear_signals(&mut self) {
        while let Ok(Some(signal)) = self.signals.read_signal() {
            if signal.ssi_signo == libc::SIGTERM as u32 {
                self.last_term = Some(sys::now());
                if !self.has_started {
                    self.refuse("the job is being stopped".into());
                }
            }
        }
    }

    fn hear_client(&mut self) {
        let mut heard = if self.has_client { self.inbox.fill(io::stdin()) } else { return };
        while let Ok(true) = heard {
            match self.inbox.take(MAX_FRAME_BYTES) {
                Ok(Some(order)) => self.obey(order),
                other => heard = other.map(|_| false),
            }
        }
        if heard.is_err() {
            self.lose_client();
        }
    }

    fn lose_client(&mut self) {
        (self.has_client, self.inlets) = (false, Inlets::default());
        self.outbox.clear();
        self.end();
    }

    fn obey(&mut self, order: ToRanks) {
        match order {
            ToRanks::Prepare(ranks) if self.prepared.is_none() => match Prepared::new(*ranks, &self.setting) {
                Ok(prepared) => {
                    self.send(&FromRanks::Ready { master_port: prepared.master_port() });
                    self.prepared = Some(prepared);
                }
                Err(reason) => self.refuse(reason),
            },
            ToRanks::Start { master_port } if !self.has_started && self.kill_at.is_none() => {
                if let Err(error) = self.start(master_port) {
                    self.refuse(format!("cannot start a rank: {}", words(error)));
                }
            }
            ToRanks::Input(bytes) => self.inlets.offer(bytes.into_vec()),
            ToRanks::InputEnd => self.inlets = Inlets::default(),
            ToRanks::Resize(size) => self.outlets.iter().for_each(|outlet| terminal::resize(&outlet.pipe, size)),
            ToRanks::Signal(signal) => {
                // A wrapper's children, and a trainer's workers, would die of a signal that asks for a checkpoint.
                let is_for_first = [libc::SIGUSR1, libc::SIGUSR2].contains(&signal);
                self.ranks.iter().for_each(|rank| sys::kill(if is_for_first { rank.pid } else { -rank.pid }, signal));
                if signal == libc::SIGTERM {
                    self.last_term = Some(sys::now());
                }
            }
            ToRanks::End => self.end(),
            ToRanks::Prepare(_) | ToRanks::Start { .. } => {}
        }
    }

    fn start(&mut self, master_port: u16) -> io::Result<()> {
        let Some(prepared) = &self.prepared else { return Ok(()) };
        self.has_started = true;
        for local in 0..prepared.ranks.each.len() {
            let (rank, ends) = prepared.start(local, master_port, &self.setting)?;
            self.ranks.push(rank);
            self.inlets.extend(ends.inlet);
            self.outlets.extend(ends.outlets);
        }
        Ok(())
    }

    fn refuse(&mut self, reason: String) {
        self.send(&FromRanks::Refused(reason));
        self.end();
    }

    fn end(&mut self) {
        if self.kill_at.is_some() {
            return;
        }
        self.kill_at = Some(sys::from_now(GRACE));
        // An interactive shell ignores TERM.
        self.ranks.iter().filter(|rank| rank.has_terminal).for_each(|rank| sys::kill(rank.pid, libc::SIGHUP));
        // Many programs take a second TERM as the word to quit without saving.
        if self.last_term.is_none_or(|time| sys::after(time, GRACE) < sys::now()) {
            for pid in fence::descendants() {
                sys::kill(pid, libc::SIGTERM);
                sys::kill(pid, libc::SIGCONT);
            }
        }
    }

    fn reap(&mut self) {
        while let Some(pid) = process::next_exited() {
            let (status, _) = process::reap(pid);
            let Some(rank) = self.ranks.extract_if(.., |rank| rank.pid == pid).next() else { continue };
            self.send(&FromRanks::Exited { rank: rank.number, status });
        }
    }

    fn feed_ranks(&mut self) {
        if let Some(wants_more) = self.inlets.feed() {
            self.send(&FromRanks::InputTaken { wants_more });
        }
    }

    /// Those that were read go to the back, so that a flood from one cannot hold back the others.
    fn read_ranks(&mut self, readable: &[bool]) {
        let closes_lines = self.prepared.as_ref().is_some_and(|prepared| prepared.ranks.world_size > 1);
        let mut served = Vec::new();
        for (index, mut outlet) in std::mem::take(&mut self.outlets).into_iter().enumerate() {
            if readable.get(index) != Some(&true) || self.outbox.len() >= WINDOW_BYTES {
                self.outlets.push(outlet);
            } else if self.read(&mut outlet).is_some() {
                served.push(outlet);
            } else {
                self.pass_on_rest(outlet, closes_lines);
            }
        }
        self.outlets.extend(served);
    }

    /// Reads once, and tells whether anything came. `None` is the end.
    fn read(&mut self, outlet: &mut Outlet) -> Option<bool> {
        let mut bytes = Vec::new();
        match sys::read_into(&outlet.pipe, &mut bytes, MAX_CHUNK_BYTES) {
            Ok(1..) => {
                let lines = outlet.lines.push(&bytes);
                self.pass_on(outlet, lines);
                Some(true)
            }
            Err(error) if sys::would_block(&error) => Some(false),
            _ => None,
        }
    }

    fn pass_on_rest(&mut self, mut outlet: Outlet, closes_line: bool) {
        let rest = outlet.lines.finish(closes_line);
        self.pass_on(&outlet, rest);
    }

    fn pass_on(&mut self, outlet: &Outlet, lines: Vec<u8>) {
        if !lines.is_empty() {
            self.send(&FromRanks::Lines(outlet.stream, lines.into()));
        }
    }

    fn send(&mut self, report: &FromRanks) {
        if self.has_client {
            self.outbox.extend(codec::frame(report));
        }
    }

    fn flush(&mut self) {
        while !self.outbox.is_empty() {
            match nix::unistd::write(io::stdout(), &self.outbox) {
                Ok(count) => drop(self.outbox.drain(..count)),
                Err(Errno::EAGAIN) => return,
                Err(Errno::EINTR) => {}
                Err(_) => self.lose_client(),
            }
        }
    }
}
