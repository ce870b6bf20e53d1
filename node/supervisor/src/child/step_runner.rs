//! The child that runs a step's ranks on one node, from inside the run's fence.
//!
//! It reads [`ToRanks`] and writes [`FromRanks`]. The end of its input means that the client is gone for good. As a
//! subreaper it has no child left only when nothing of its ranks is left.

use std::{
    collections::VecDeque,
    fs::File,
    io,
    os::fd::{AsFd, FromRawFd, RawFd},
    time::Duration,
};

use nix::{
    errno::Errno,
    poll::{PollFd, PollFlags, PollTimeout, poll},
    sys::{prctl, signal::SigSet, signalfd::SignalFd, wait::Id},
};
use peerq_gossip::codec;
use peerq_model::Error;

use super::{
    account::Account,
    job::Job,
    mpi::Mpi,
    ranks::{JobSettings, Prepared, Started},
    routes::{OutputPipe, StdinFanout},
    step_meter::StepMeter,
};
use crate::{
    error::{cannot, one_line},
    fence::{CgroupTarget, KILL_TIMEOUT, process_tree},
    link::Inbox,
    process,
    protocol::{MAX_CHUNK_BYTES, Micros, WINDOW_BYTES},
    step::{FromRanks, MAX_FRAME_BYTES, Ranks, ToRanks},
    sys::{self, Pid},
    terminal,
};

/// While its ranks are being ended, it looks at the clock and for what is left this often.
const SWEEP_INTERVAL: Duration = Duration::from_millis(50);
/// The file for the step's record, after the three streams.
const RECORD_FD: RawFd = 3;

impl Job<'_> {
    /// Starts a step runner in the fence of this job, which is running as `account`. It writes to `record`.
    pub fn spawn_step_runner(self, account: &Account, record: &File) -> io::Result<Pid> {
        sys::fork(self.cgroup.and_then(|cgroup| cgroup.clone_into), |is_in_cgroup| {
            let entered = self.cgroup.filter(|_| !is_in_cgroup).map_or(Ok(()), CgroupTarget::enter);
            let [stdin, stdout, stderr] = self.streams.each_ref().map(Option::as_ref);
            if process::detach_child(self.defaults, &[stdin, stdout, stderr, Some(record)]).is_err() {
                return 1;
            }
            let served = entered.and_then(|()| self.become_step_runner(account)).and_then(StepRunner::serve);
            let report = |error| {
                let refusal = codec::frame(&FromRanks::Refused(one_line(cannot("start the step")(error))));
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
        let settings =
            JobSettings { variables: self.own_variables(), limits: self.allow_limits(), grace: self.launch.grace };
        account.assume()?;
        // SAFETY: `detach_child` has just put the file there, and nothing else in this process uses that number.
        let record = Some(unsafe { File::from_raw_fd(RECORD_FD) });
        Ok(StepRunner { settings, record, has_client: true, ..StepRunner::default() })
    }
}

#[derive(Default)]
struct StepRunner {
    settings: JobSettings,
    inbox: Inbox,
    outbox: VecDeque<u8>,
    has_client: bool,
    prepared: Option<Prepared>,
    mpi: Option<Mpi>,
    has_started: bool,
    /// The meter takes it when the ranks start.
    record: Option<File>,
    meter: Option<StepMeter>,
    /// Those whose first process lives.
    ranks: Vec<Started>,
    outputs: Vec<OutputPipe>,
    stdin: StdinFanout,
    last_term: Option<Micros>,
    /// Set once the ranks are being ended.
    kill_at: Option<Micros>,
}

impl StepRunner {
    fn serve(mut self) -> io::Result<()> {
        sys::set_blocking(io::stdin(), false)?;
        sys::set_blocking(io::stdout(), false)?;
        let signals = process::signal_fd()?;
        while !self.is_over() {
            let readable = self.wait(&signals);
            self.read_signals(&signals);
            self.read_client();
            self.serve_mpi();
            self.reap();
            self.meter.iter_mut().for_each(StepMeter::sample_if_due);
            if let Some(wants_more) = self.stdin.feed() {
                self.send(&FromRanks::InputTaken { wants_more });
            }
            self.read_ranks(&readable);
            self.flush();
        }
        sys::set_blocking(io::stdout(), true)?;
        for mut output in std::mem::take(&mut self.outputs) {
            while self.read(&mut output) == Some(true) {
                self.flush();
            }
            self.pass_on_rest(output);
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
            // A rank may be a shell that has died of TERM, while the program that it started is still saving.
            self.kill_at
                .get_or_insert(self.last_term.map_or(now, |time| sys::after(time, self.settings.grace).max(now)));
        }
        let Some(kill_at) = self.kill_at else { return false };
        if process::peek(Id::All) == Err(Errno::ECHILD) {
            return true;
        }
        if kill_at <= now {
            process_tree::kill(process_tree::own_descendants);
        }
        // A process that survives KILL stays in the fence, and is reported when the job ends.
        self.ranks.is_empty() && sys::after(kill_at, KILL_TIMEOUT) <= now
    }

    /// Returns whether each output has something to read.
    fn wait(&self, signals: &SignalFd) -> Vec<bool> {
        let (from_client, to_client) = (io::stdin(), io::stdout());
        let outputs = if self.outbox.len() < WINDOW_BYTES { &self.outputs[..] } else { &[] };
        let reading = outputs.iter().map(|output| output.pipe.as_fd()).chain([signals.as_fd()]);
        let reading = reading.chain(self.has_client.then(|| from_client.as_fd()));
        let reading = reading.chain(self.mpi.iter().flat_map(Mpi::descriptors));
        let writing = self.stdin.pending().chain((!self.outbox.is_empty()).then(|| to_client.as_fd()));
        let mut fds: Vec<_> = reading.map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
        fds.extend(writing.map(|fd| PollFd::new(fd, PollFlags::POLLOUT)));
        // Rounded up, since `poll` counts whole milliseconds.
        let sample = self.meter.as_ref().map(|meter| meter.time_to_sample() + Duration::from_millis(1));
        let timeout = self.kill_at.map(|_| SWEEP_INTERVAL).or(sample);
        let _ = poll(&mut fds, timeout.and_then(|wait| wait.try_into().ok()).unwrap_or(PollTimeout::NONE));
        fds[..outputs.len()].iter().map(|fd| fd.any() == Some(true)).collect()
    }

    /// A TERM here is the supervisor's, which stops the whole run and has reached the ranks too.
    fn read_signals(&mut self, signals: &SignalFd) {
        while let Ok(Some(signal)) = signals.read_signal() {
            if signal.ssi_signo == libc::SIGTERM as u32 {
                self.last_term = Some(sys::now());
                if !self.has_started {
                    self.refuse(Error::unavailable("the job is being stopped"));
                }
            }
        }
    }

    fn read_client(&mut self) {
        let mut heard = if self.has_client { self.inbox.fill(io::stdin()) } else { return };
        while let Ok(true) = heard {
            match self.inbox.take(MAX_FRAME_BYTES) {
                Ok(Some(command)) => self.run_command(command),
                other => heard = other.map(|_| false),
            }
        }
        if heard.is_err() {
            self.lose_client();
        }
    }

    fn lose_client(&mut self) {
        (self.has_client, self.stdin) = (false, StdinFanout::default());
        self.outbox.clear();
        self.end();
    }

    fn run_command(&mut self, command: ToRanks) {
        match command {
            ToRanks::Prepare(ranks) if self.prepared.is_none() => {
                if let Err(error) = self.prepare(*ranks) {
                    self.refuse(error);
                }
            }
            ToRanks::Mpi(message) => _ = self.mpi.as_mut().map(|mpi| mpi.take(message)),
            ToRanks::Start { master_port } if !self.has_started && self.kill_at.is_none() => {
                if let Err(error) = self.start(master_port) {
                    self.refuse(cannot("start a rank")(error));
                }
            }
            ToRanks::Input(bytes) => self.stdin.offer(bytes.into_vec()),
            ToRanks::InputEnd => self.stdin = StdinFanout::default(),
            ToRanks::Resize(size) => self.outputs.iter().for_each(|output| terminal::resize(&output.pipe, size)),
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

    fn prepare(&mut self, ranks: Ranks) -> Result<(), Error> {
        let mut prepared = Prepared::new(ranks, &self.settings)?;
        if let Some(world) = prepared.ranks.mpi.take() {
            let (mpi, remark) = Mpi::start(world, &prepared.ranks, &prepared.command)?;
            remark.into_iter().for_each(|remark| self.send(&FromRanks::Remark(remark)));
            self.mpi = Some(mpi);
        }
        self.send(&FromRanks::Ready { master_port: prepared.master_port() });
        self.prepared = Some(prepared);
        Ok(())
    }

    fn serve_mpi(&mut self) {
        match self.mpi.as_mut().map_or(Ok(Vec::new()), Mpi::serve) {
            Ok(messages) => messages.into_iter().for_each(|message| self.send(&FromRanks::Mpi(message))),
            Err(error) => self.refuse(error),
        }
    }

    fn start(&mut self, master_port: u16) -> io::Result<()> {
        let Some(prepared) = &self.prepared else { return Ok(()) };
        self.has_started = true;
        self.meter = self.record.take().map(|file| StepMeter::start(file, &prepared.ranks));
        for local in 0..prepared.ranks.each.len() {
            let link = self.mpi.as_mut().map(|mpi| mpi.connect(prepared.ranks.each[local].number)).transpose()?;
            let (rank, ends) = prepared.start(local, master_port, link, &self.settings)?;
            self.ranks.push(rank);
            self.stdin.extend(ends.stdin);
            self.outputs.extend(ends.outputs);
        }
        Ok(())
    }

    fn refuse(&mut self, error: Error) {
        self.send(&FromRanks::Refused(one_line(error)));
        self.end();
    }

    fn end(&mut self) {
        if self.kill_at.is_some() {
            return;
        }
        self.kill_at = Some(sys::from_now(self.settings.grace));
        // An interactive shell ignores TERM.
        self.ranks.iter().filter(|rank| rank.has_terminal).for_each(|rank| sys::kill(rank.pid, libc::SIGHUP));
        // Many programs take a second TERM as an order to quit without saving.
        if self.last_term.is_none_or(|time| sys::after(time, self.settings.grace) < sys::now()) {
            for pid in process_tree::own_descendants() {
                sys::kill(pid, libc::SIGTERM);
                sys::kill(pid, libc::SIGCONT);
            }
        }
    }

    fn reap(&mut self) {
        while let Some(pid) = process::next_exited() {
            let (status, rusage) = process::reap(pid);
            let rank = self.ranks.extract_if(.., |rank| rank.pid == pid).next();
            self.meter.iter_mut().for_each(|meter| meter.on_reaped(rank.as_ref().map(|_| status), rusage));
            let Some(rank) = rank else { continue };
            // What it said last tells whether it left its peers waiting.
            self.serve_mpi();
            self.send(&FromRanks::Exited { rank: rank.number, status });
        }
    }

    /// Those that were read go to the back, so that a flood from one cannot hold back the others.
    fn read_ranks(&mut self, readable: &[bool]) {
        let mut served = Vec::new();
        for (index, mut output) in std::mem::take(&mut self.outputs).into_iter().enumerate() {
            if readable.get(index) != Some(&true) || self.outbox.len() >= WINDOW_BYTES {
                self.outputs.push(output);
            } else if self.read(&mut output).is_some() {
                served.push(output);
            } else {
                self.pass_on_rest(output);
            }
        }
        self.outputs.extend(served);
    }

    /// Reads once, and tells whether anything came. `None` is the end.
    fn read(&mut self, output: &mut OutputPipe) -> Option<bool> {
        let mut bytes = Vec::new();
        match sys::read_into(&output.pipe, &mut bytes, MAX_CHUNK_BYTES) {
            Ok(1..) => {
                let lines = output.lines.push(&bytes);
                self.pass_on(output, lines);
                Some(true)
            }
            Err(error) if sys::would_block(&error) => Some(false),
            _ => None,
        }
    }

    fn pass_on_rest(&mut self, mut output: OutputPipe) {
        let closes_line = self.prepared.as_ref().is_some_and(|prepared| prepared.ranks.world_size > 1);
        let rest = output.lines.finish(closes_line);
        self.pass_on(&output, rest);
    }

    fn pass_on(&mut self, output: &OutputPipe, lines: Vec<u8>) {
        if !lines.is_empty() {
            self.send(&FromRanks::Lines(output.stream, lines.into()));
        }
    }

    fn send(&mut self, report: &FromRanks) {
        if self.has_client {
            self.outbox.extend(codec::frame(report));
        }
    }

    fn flush(&mut self) {
        if sys::write_from(io::stdout(), &mut self.outbox).is_err() {
            self.lose_client();
        }
    }
}
