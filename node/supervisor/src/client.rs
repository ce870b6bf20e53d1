//! The client's side of an attached run.

use std::{
    collections::VecDeque,
    fs::File,
    io::{self, IsTerminal, Write},
    os::fd::{AsFd, OwnedFd},
    os::unix::net::UnixStream,
};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use peerq_gossip::codec;

use crate::{
    link::Inbox,
    protocol::{ByteBuf, FromJob, MAX_CHUNK_BYTES, MAX_STREAM_FRAME_BYTES, Stream, ToJob, WINDOW_BYTES},
    signal_pipe::SignalPipe,
    sys,
    terminal::{self, Escape, RawMode},
};

/// Signals beyond this many unacknowledged ones are dropped.
const MAX_PENDING_SIGNALS: usize = 64;
/// How often a client in the background looks whether it has the terminal again. Nothing announces that.
const BACKGROUND_MILLIS: u16 = 250;

/// Why [`Session::pump`] returned.
#[derive(Debug)]
pub enum PumpResult {
    /// The run has ended, and all of its output is written.
    Finished,
    /// Connect again, and pump again.
    Disconnected,
    Refused(String),
    /// Our own stdout or stderr failed, as when a pipe's reader has gone. Pumping again drops that stream's output.
    OutputFailed(Stream, io::Error),
    /// The person has typed the escape, or hung up on a job that is kept.
    Detached,
}

/// Relays an attached run over any number of connections, one after another, and loses or repeats nothing.
#[derive(Default)]
pub struct Session {
    /// `None` once the input has ended, or the job takes no more.
    stdin: Option<File>,
    outputs: [Option<File>; 2],
    /// Unacknowledged input, which starts at `input_acknowledged`.
    input: Vec<u8>,
    input_acknowledged: u64,
    /// Unacknowledged signals, of which the first has the index `signals_acknowledged`.
    signals: VecDeque<i32>,
    signals_acknowledged: u64,
    output_written: u64,
    /// Frames that the present connection has had no room for.
    outbox: Vec<u8>,
    signal_pipe: Option<SignalPipe>,
    /// For a job that has a terminal.
    escape: Option<Escape>,
    /// The job outlives this client, so a hangup is not passed on.
    pub is_kept: bool,
    has_left: bool,
}

impl Session {
    /// Relays this process's stdin, stdout and stderr. Until it is dropped, INT, TERM, HUP, QUIT, USR1 and USR2 go to
    /// the job instead of this process, unless they were being ignored. There can be only one such session at a time.
    pub fn new() -> io::Result<Self> {
        let (stdin, stdout) = (io::stdin().as_fd().try_clone_to_owned()?, io::stdout().as_fd().try_clone_to_owned()?);
        let streams = Self::with_streams(stdin, stdout, io::stderr().as_fd().try_clone_to_owned()?);
        Ok(Self { signal_pipe: Some(SignalPipe::install()?), ..streams })
    }

    /// Relays the given streams, and leaves this process's signals alone.
    pub fn with_streams(stdin: OwnedFd, stdout: OwnedFd, stderr: OwnedFd) -> Self {
        Self { stdin: Some(stdin.into()), outputs: [Some(stdout.into()), Some(stderr.into())], ..Self::default() }
    }

    /// For a job that has a terminal. While it is connected, stdin is raw and its size is passed on.
    pub fn use_terminal(&mut self) {
        self.escape = Some(Escape::default());
    }

    /// Has the next `pump` send a signal to the job.
    pub fn signal(&mut self, signal: i32) {
        if self.signals.len() < MAX_PENDING_SIGNALS {
            self.send(&ToJob::Signal { index: self.signals_acknowledged + self.signals.len() as u64, signal });
            self.signals.push_back(signal);
        }
    }

    /// The signals that have not reached the job. Look here between connections, so that Ctrl-C can end the wait.
    pub fn pending_signals(&mut self) -> Vec<i32> {
        self.catch_signals();
        self.signals.iter().copied().chain(self.has_left.then_some(libc::SIGHUP)).collect()
    }

    /// Relays over `stream`, which is past its `Open::Attach` frame, for as long as it can.
    pub fn pump(&mut self, stream: UnixStream) -> PumpResult {
        self.outbox.clear();
        self.send(&ToJob::Ack { offset: self.output_written });
        for (index, signal) in (self.signals_acknowledged..).zip(self.signals.clone()) {
            self.send(&ToJob::Signal { index, signal });
        }
        self.send_size();
        self.send_input(0);
        let _raw = self.escape.and_then(|_| RawMode::enter());
        if stream.set_nonblocking(true).is_err() {
            return PumpResult::Disconnected;
        }
        let mut inbox = Inbox::default();
        loop {
            if let Err(stop) = self.step(&stream, &mut inbox) {
                return stop;
            }
        }
    }

    fn step(&mut self, stream: &UnixStream, inbox: &mut Inbox) -> Result<(), PumpResult> {
        self.flush(stream);
        // One byte is left for a tilde that was held back.
        let stdin = self.stdin.as_ref().filter(|_| self.input.len() + 1 < WINDOW_BYTES);
        let in_background = stdin.is_some_and(terminal::is_in_background);
        let timeout = if in_background { BACKGROUND_MILLIS.into() } else { PollTimeout::NONE };
        let stdin = stdin.filter(|_| !in_background).map(|file| (file, PollFlags::POLLIN));
        if self.wait(stream, PollFlags::POLLIN, stdin, timeout) {
            self.read_input();
        }
        self.catch_signals();
        if self.has_left {
            return Err(PumpResult::Detached);
        }
        inbox.fill(stream).map_err(|_| PumpResult::Disconnected)?;
        let unreadable = |error| PumpResult::Refused(format!("cannot understand the job's node: {error}"));
        while let Some(frame) = inbox.take(MAX_STREAM_FRAME_BYTES).map_err(unreadable)? {
            match frame {
                FromJob::Output { offset, stream: which, bytes } => self.write_output(stream, which, offset, &bytes)?,
                FromJob::Ack { input, input_closed, signals } => self.acknowledged(input, input_closed, signals)?,
                FromJob::Refused(reason) => return Err(PumpResult::Refused(reason)),
                FromJob::Finished => {
                    self.send(&ToJob::Bye);
                    self.flush(stream);
                    return Err(PumpResult::Finished);
                }
            }
        }
        Ok(())
    }

    /// Waits for the socket, a signal or `file`, and tells whether `file` is ready.
    fn wait(
        &self,
        stream: &UnixStream,
        mut events: PollFlags,
        file: Option<(&File, PollFlags)>,
        timeout: PollTimeout,
    ) -> bool {
        events.set(PollFlags::POLLOUT, !self.outbox.is_empty());
        let mut fds: Vec<PollFd> = file.iter().map(|(file, events)| PollFd::new(file.as_fd(), *events)).collect();
        fds.extend((!events.is_empty()).then(|| PollFd::new(stream.as_fd(), events)));
        fds.extend(self.signal_pipe.as_ref().map(|pipe| PollFd::new(pipe.reader.as_fd(), PollFlags::POLLIN)));
        poll(&mut fds, timeout).is_ok() && file.is_some() && fds[0].any() == Some(true)
    }

    fn send(&mut self, frame: &ToJob) {
        self.outbox.extend(codec::frame(frame));
    }

    /// A failure is left for the next read to find, since the last frames may still be waiting there.
    fn flush(&mut self, mut stream: &UnixStream) {
        if !self.outbox.is_empty() {
            match stream.write(&self.outbox) {
                Ok(count) => drop(self.outbox.drain(..count)),
                Err(error) if sys::would_block(&error) => {}
                Err(_) => self.outbox.clear(),
            }
        }
    }

    /// Sends the unacknowledged input from index `from`, and its end if that has come.
    fn send_input(&mut self, from: usize) {
        let mut offset = self.input_acknowledged + from as u64;
        for chunk in self.input[from..].chunks(MAX_CHUNK_BYTES) {
            self.outbox.extend(codec::frame(&ToJob::Input { offset, bytes: ByteBuf::from(chunk) }));
            offset += chunk.len() as u64;
        }
        if self.stdin.is_none() {
            self.send(&ToJob::InputEnd { offset });
        }
    }

    fn read_input(&mut self) {
        let Some(stdin) = &self.stdin else { return };
        let held = self.input.len();
        match sys::read_into(stdin, &mut self.input, MAX_CHUNK_BYTES.min(WINDOW_BYTES - 1 - held)) {
            Ok(1..) => self.look_for_escape(held),
            Err(error) if sys::would_block(&error) => {}
            // We were put in the background just now.
            Err(_) if terminal::is_in_background(stdin) => {}
            _ => self.stdin = None,
        }
        self.send_input(held);
    }

    /// In the input from index `from`. What comes through a pipe is data, whatever it holds.
    fn look_for_escape(&mut self, from: usize) {
        if let Some(escape) = self.escape.as_mut().filter(|_| io::stdin().is_terminal()) {
            let passed = escape.filter(&self.input.split_off(from));
            self.has_left |= passed.is_none();
            self.input.extend(passed.unwrap_or_default());
        }
    }

    fn send_size(&mut self) {
        if self.escape.is_some() {
            self.send(&ToJob::Resize(terminal::size_of(io::stdin())));
        }
    }

    fn catch_signals(&mut self) {
        let mut caught = Vec::new();
        if let Some(signal_pipe) = &self.signal_pipe {
            let _ = sys::read_into(&signal_pipe.reader, &mut caught, MAX_PENDING_SIGNALS);
        }
        for signal in caught.into_iter().map(i32::from) {
            match signal {
                libc::SIGWINCH => self.send_size(),
                libc::SIGHUP if self.is_kept => self.has_left = true,
                _ => self.signal(signal),
            }
        }
    }

    fn acknowledged(&mut self, input: u64, input_closed: bool, signals: u64) -> Result<(), PumpResult> {
        let newly = |total: u64, before, held: usize| {
            let count = total.checked_sub(before).filter(|&count| count <= held as u64);
            count.map(|count| count as usize).ok_or_else(another_client)
        };
        self.input.drain(..newly(input, self.input_acknowledged, self.input.len())?);
        self.signals.drain(..newly(signals, self.signals_acknowledged, self.signals.len())?);
        (self.input_acknowledged, self.signals_acknowledged) = (input, signals);
        self.stdin.take_if(|_| input_closed);
        Ok(())
    }

    fn write_output(
        &mut self,
        stream: &UnixStream,
        which: Stream,
        offset: u64,
        bytes: &[u8],
    ) -> Result<(), PumpResult> {
        if self.is_kept && self.escape.is_some() {
            // What scrolled by while we were away is gone.
            self.output_written = self.output_written.max(offset);
        }
        let repeated = self.output_written.checked_sub(offset).ok_or_else(another_client)?;
        let mut rest = bytes.get(repeated as usize..).unwrap_or_default();
        while !rest.is_empty() {
            let written = match self.outputs[which as usize].as_ref() {
                None => Ok(rest.len()),
                Some(mut file)
                    if self.wait(stream, PollFlags::empty(), Some((file, PollFlags::POLLOUT)), PollTimeout::NONE) =>
                {
                    file.write(rest)
                }
                Some(_) => Ok(0),
            };
            match written {
                Ok(count) => (rest, self.output_written) = (&rest[count..], self.output_written + count as u64),
                Err(error) if sys::would_block(&error) => {}
                Err(error) => {
                    self.outputs[which as usize] = None;
                    return Err(PumpResult::OutputFailed(which, error));
                }
            }
            // A signal interrupts the write, so it gets through even while a pager holds up the output.
            self.catch_signals();
            self.flush(stream);
        }
        self.send(&ToJob::Ack { offset: self.output_written });
        Ok(())
    }
}

fn another_client() -> PumpResult {
    PumpResult::Refused("another client has been attached to this job".into())
}
