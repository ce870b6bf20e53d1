//! The supervisor's side of an attached run: between the job's pipes and whichever connection its client has now.

use std::{collections::VecDeque, fs::File, io, os::unix::fs::fchown, time::Duration};

use crate::{
    link::Link,
    poller::{NOTHING, Poller, READ, Token, WRITE, Watched},
    protocol::{ByteBuf, FromJob, MAX_CHUNK_BYTES, MAX_STREAM_FRAME_BYTES, Micros, Stream, ToJob, WINDOW_BYTES},
    sys,
    terminal::{self, Size},
};

/// What may wait for the client once the job has ended: the window, two pipes at their largest, and some notes.
const MAX_LAST_OUTPUT_BYTES: usize = WINDOW_BYTES + (3 << 20);
const MAX_FORMER_CLIENTS: usize = 64;

/// Output that the client has not acknowledged.
#[derive(Default)]
struct Backlog {
    /// Each with the offset of its first byte.
    chunks: VecDeque<(u64, Stream, Vec<u8>)>,
    acknowledged: u64,
    /// How far the present connection has been sent.
    sent: u64,
    end: u64,
}

impl Backlog {
    fn len(&self) -> usize {
        (self.end - self.acknowledged) as usize
    }

    fn push(&mut self, stream: Stream, bytes: &[u8]) {
        match self.chunks.back_mut() {
            Some((_, last, chunk)) if *last == stream && chunk.len() + bytes.len() <= MAX_CHUNK_BYTES => {
                chunk.extend(bytes)
            }
            _ => self.chunks.push_back((self.end, stream, bytes.to_vec())),
        }
        self.end += bytes.len() as u64;
    }

    fn acknowledge(&mut self, offset: u64) {
        self.acknowledged = offset.clamp(self.acknowledged, self.end);
        self.sent = self.sent.max(self.acknowledged);
        while self.chunks.pop_front_if(|(start, _, chunk)| *start + chunk.len() as u64 <= self.acknowledged).is_some() {
        }
    }

    /// For a new client, whose offsets count from 0.
    fn restart(&mut self) {
        let former = std::mem::take(self);
        for (start, stream, chunk) in former.chunks {
            self.push(stream, &chunk[former.acknowledged.saturating_sub(start) as usize..]);
        }
    }

    fn send(&mut self, link: &mut Link) {
        let first = self.chunks.partition_point(|(start, _, chunk)| start + chunk.len() as u64 <= self.sent);
        for (start, stream, chunk) in self.chunks.range(first..) {
            let bytes = ByteBuf::from(&chunk[(self.sent - start) as usize..]);
            link.send(&FromJob::Output { offset: self.sent, stream: *stream, bytes });
            self.sent = start + chunk.len() as u64;
        }
    }
}

#[derive(Default)]
pub struct Relay {
    client: Option<Link>,
    /// The present one is last.
    client_ids: VecDeque<u64>,
    pub keep: Option<Duration>,
    is_terminal: bool,
    /// Since when there has been no client.
    detached_since: Option<Micros>,
    stdin: Option<Watched>,
    /// Input that the job's pipe has had no room for. It is not acknowledged yet, which holds the client back.
    input: VecDeque<u8>,
    input_received: u64,
    input_ended: bool,
    signals: u64,
    /// The last `Ack` or `Finished` on the present connection.
    last_ack: Option<FromJob>,
    /// Its stdout and stderr.
    outputs: [Option<Watched>; 2],
    backlog: Backlog,
    pub run_ended: bool,
    /// The client has everything, and has said so.
    pub done: bool,
}

impl Relay {
    /// Also returns the job's ends of its stdin and, if it `takes_output`, of its stdout and stderr.
    pub fn new(poller: &Poller, token: Token, uid: u32, takes_output: bool) -> io::Result<(Self, [Option<File>; 3])> {
        let pipe = || {
            let (reader, writer) = sys::pipe()?;
            // Otherwise the job could not open `/dev/stderr`. If this fails, so will becoming the user.
            let _ = fchown(&reader, Some(uid), None);
            io::Result::Ok((reader, writer))
        };
        let output = || match takes_output {
            false => Ok((None, None)),
            true => pipe().and_then(|(ours, theirs)| Ok((Some(poller.watch_pipe(ours, token, READ)?), Some(theirs)))),
        };
        let ((job_stdin, stdin), (stdout, job_stdout), (stderr, job_stderr)) = (pipe()?, output()?, output()?);
        let relay = Self::between(poller.watch_pipe(stdin, token, NOTHING)?, stdout, stderr);
        Ok((relay, [Some(job_stdin), job_stdout, job_stderr]))
    }

    /// As [`Self::new`], with a terminal for all three.
    pub fn on_terminal(poller: &Poller, token: Token, uid: u32, size: Size) -> io::Result<(Self, [Option<File>; 3])> {
        let (ours, theirs) = terminal::open(size, uid)?;
        let stdin = poller.watch_pipe(ours.try_clone()?, token, NOTHING)?;
        let relay = Self::between(stdin, Some(poller.watch_pipe(ours, token, READ)?), None);
        Ok((Self { is_terminal: true, ..relay }, [theirs.try_clone()?, theirs.try_clone()?, theirs].map(Some)))
    }

    fn between(stdin: Watched, stdout: Option<Watched>, stderr: Option<Watched>) -> Self {
        let outputs = [stdout, stderr];
        Self { detached_since: Some(sys::now()), stdin: Some(stdin), outputs, ..Self::default() }
    }

    /// Whether this client may attach. For a new one, the counts start again.
    pub fn admit(&mut self, client: u64) -> bool {
        match self.client_ids.back() {
            Some(present) if *present == client => return true,
            Some(_) if self.keep.is_none() || self.client_ids.contains(&client) => return false,
            Some(_) => {
                self.backlog.restart();
                self.input.clear();
                (self.input_received, self.input_ended, self.signals) = (0, false, 0);
                // The client's own size follows, and the change makes a full-screen program draw itself again.
                self.resize(|(rows, columns)| (rows, columns.saturating_sub(1)));
            }
            None => {}
        }
        self.client_ids.push_back(client);
        if self.client_ids.len() > MAX_FORMER_CLIENTS {
            self.client_ids.pop_front();
        }
        true
    }

    /// Whether it is a terminal with no client attached.
    pub fn is_hung_up(&self) -> bool {
        self.is_terminal && self.client.is_none()
    }

    fn resize(&self, change: impl FnOnce(Size) -> Size) {
        if let Some(terminal) = self.stdin.as_ref().filter(|_| self.is_terminal) {
            terminal::resize(&terminal.file, change(terminal::size_of(&terminal.file)));
        }
    }

    pub fn attach(&mut self, link: Link) {
        if let Some(earlier) = self.client.replace(link) {
            earlier.close_with(&FromJob::Refused("another client attached to this job".into()));
        }
        self.backlog.sent = self.backlog.acknowledged;
        (self.detached_since, self.last_ack) = (None, None);
    }

    /// Moves whatever can move, and returns the signals that the client asks for.
    pub fn pump(&mut self) -> Vec<i32> {
        let mut signals = Vec::new();
        let received = self.receive(&mut signals);
        self.feed_job();
        self.read_job(WINDOW_BYTES);
        if received.and_then(|()| self.send()).is_err() {
            (self.client, self.detached_since) = (None, Some(sys::now()));
        }
        if self.keep.is_some() && self.is_hung_up() && self.backlog.len() >= WINDOW_BYTES {
            self.backlog.acknowledge(self.backlog.end - WINDOW_BYTES as u64 / 2);
            self.read_job(0);
        }
        signals
    }

    /// Adds a line of ours to stderr, behind what the job has written so far.
    pub fn note(&mut self, line: &str) {
        // One pipe's worth. Reading on would let a job that is still writing past the window.
        self.read_job(MAX_LAST_OUTPUT_BYTES.min(self.backlog.len() + MAX_CHUNK_BYTES));
        if self.backlog.len() < MAX_LAST_OUTPUT_BYTES {
            let line = if self.is_terminal { line.replace('\n', "\r\n") } else { line.into() };
            self.backlog.push(Stream::Stderr, line.as_bytes());
        }
    }

    /// Takes the last output, without waiting for an end of file that an unkillable process would hold back.
    pub fn end(&mut self) {
        self.read_job(MAX_LAST_OUTPUT_BYTES);
        (self.stdin, self.outputs, self.run_ended) = (None, [None, None], true);
        self.restart_wait();
    }

    /// When it will have been without a client for `timeout`.
    pub fn gives_up_at(&self, timeout: Duration) -> Option<Micros> {
        self.detached_since.map(|since| sys::after(since, timeout))
    }

    pub fn restart_wait(&mut self) {
        self.detached_since = self.detached_since.map(|_| sys::now());
    }

    fn receive(&mut self, signals: &mut Vec<i32>) -> io::Result<()> {
        let Some(link) = &mut self.client else { return Ok(()) };
        let (filled, mut size) = (link.fill(), None);
        while let Some(frame) = link.inbox.take(MAX_STREAM_FRAME_BYTES)? {
            match frame {
                ToJob::Input { .. } if self.stdin.is_none() => {}
                ToJob::Input { offset, bytes } => {
                    let repeated = self.input_received.checked_sub(offset).ok_or(io::ErrorKind::InvalidData)?;
                    let fresh = bytes.get(repeated as usize..).unwrap_or_default();
                    if self.input.len() + fresh.len() > WINDOW_BYTES {
                        return Err(io::ErrorKind::InvalidData.into());
                    }
                    self.input.extend(fresh);
                    self.input_received += fresh.len() as u64;
                }
                ToJob::InputEnd { .. } if self.is_terminal => {}
                ToJob::InputEnd { offset } => self.input_ended |= offset == self.input_received,
                ToJob::Signal { index, signal } if index == self.signals => {
                    self.signals += 1;
                    signals.push(signal);
                }
                ToJob::Signal { .. } => {}
                ToJob::Ack { offset } => self.backlog.acknowledge(offset),
                ToJob::Bye => self.done = self.run_ended,
                ToJob::Resize(latest) => size = Some(latest),
            }
        }
        size.into_iter().for_each(|size| self.resize(|_| size));
        filled.map(drop)
    }

    fn feed_job(&mut self) {
        let Some(stdin) = &mut self.stdin else { return };
        let is_written = sys::write_from(&stdin.file, &mut self.input).is_ok();
        let interest = if self.input.is_empty() { NOTHING } else { WRITE };
        if !is_written || (self.input.is_empty() && self.input_ended) || stdin.want(interest).is_err() {
            (self.stdin, self.input) = (None, VecDeque::new());
        }
    }

    /// Reads until the pipes are empty or `most` bytes wait.
    fn read_job(&mut self, most: usize) {
        let mut bytes = Vec::new();
        let mut busy = true;
        while busy && self.backlog.len() < most {
            busy = false;
            // They take turns, so that a flood on one cannot hold back the other.
            for (stream, slot) in [Stream::Stdout, Stream::Stderr].into_iter().zip(&mut self.outputs) {
                let Some(pipe) = slot else { continue };
                bytes.clear();
                match sys::read_into(&pipe.file, &mut bytes, MAX_CHUNK_BYTES) {
                    Ok(1..) => {
                        self.backlog.push(stream, &bytes);
                        busy = true;
                    }
                    Err(error) if sys::would_block(&error) => {}
                    _ => *slot = None,
                }
            }
        }
        let interest = if self.backlog.len() < WINDOW_BYTES { READ } else { NOTHING };
        for slot in &mut self.outputs {
            slot.take_if(|pipe| pipe.want(interest).is_err());
        }
    }

    fn send(&mut self) -> io::Result<()> {
        let Some(link) = &mut self.client else { return Ok(()) };
        self.backlog.send(link);
        let ack = if self.run_ended && self.backlog.len() == 0 {
            FromJob::Finished
        } else {
            let input = self.input_received - self.input.len() as u64;
            FromJob::Ack { input, input_closed: self.stdin.is_none(), signals: self.signals }
        };
        if self.last_ack.as_ref() != Some(&ack) {
            link.send(&ack);
            self.last_ack = Some(ack);
        }
        link.flush()
    }
}
