//! A job whose input, output and signals are this process's.

use std::{
    io::{self, ErrorKind},
    process::ExitCode,
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::{Result, bail};
use nix::libc::{EIO, SIGHUP, SIGINT, SIGPIPE, SIGQUIT, SIGTERM};
use peerq_api::{Client, ClientError, JobOutput, Mail, StreamSource, request};
use peerq_model::{Error, JobNumber, JobState, text::duration_text};
use peerq_supervisor::{PumpResult, Session, protocol::CLIENT_TIMEOUT, terminal};

use super::{
    prepare::prepare,
    submit::{SubmittedJob, send},
};
use crate::{
    client::Daemon,
    output::{exit_code, remark, report_end},
    spec::{JobSpec, Program},
};

/// How often a waiting client looks for Ctrl-C, and the pause before it connects again.
const PAUSE: Duration = Duration::from_millis(100);
/// A job that starts sooner than this is not reported as waiting.
const QUIET_WAIT: Duration = Duration::from_secs(1);
/// The reason is asked for less often as the wait goes on, since a thousand clients may be waiting.
const MAX_POLL_INTERVAL: Duration = Duration::from_secs(15);

pub struct AttachedJob {
    pub job: SubmittedJob,
    session: Session,
    /// Whether to say why the job waits.
    pub explains: bool,
    /// Tells this client from any that comes after it.
    id: u64,
    keep: Option<Duration>,
    stream: Option<Stream>,
    /// Whether output was dropped because its reader had gone.
    has_broken_pipe: bool,
}

type Stream = (StreamSource, Client<request::Attach>);

/// Why the relaying stopped.
pub enum Stop {
    /// The job has ended, and all of its output has come.
    Finished,
    /// The job has ended, and its node has no output to give, or it never ran.
    Ended,
    /// By this signal, while the job could not be reached.
    Interrupted(i32),
    Detached,
    Refused(Error),
    TimedOut,
}

/// The size for a job's terminal, if it should have one.
pub fn terminal_size() -> Option<terminal::Size> {
    terminal::is_interactive().then(|| terminal::size_of(io::stdin()))
}

/// Runs a job with this process's streams. `announce` prints its id, and `on_start` is told its node.
pub fn run_attached(
    mut spec: JobSpec,
    program: Program,
    announce: impl FnOnce(&SubmittedJob) -> Result<()>,
    on_start: impl FnOnce(JobNumber, &str),
) -> Result<ExitCode> {
    let request = &mut spec.request;
    request.terminal.take_if(|_| request.input.is_some() || request.output.is_some() || request.error.is_some());
    let (has_terminal, keep) = (request.terminal.is_some(), request.keep);
    let job = submit_attached(spec, program)?;
    announce(&job)?;
    AttachedJob::new(job, Session::new()?, has_terminal, keep).run(false, on_start)
}

/// Goes back to a job that was run with `--keep`.
pub fn reattach(number: JobNumber) -> Result<ExitCode> {
    let daemon = Daemon::find()?;
    let view = daemon.job(number)?;
    if view.keep_s.is_none() {
        let remedy = format!("`peerq exec {number} -- bash`, or `peerq logs -f {number}`");
        bail!(Error::invalid(format!("job {number} was not run with --keep")).remedy(remedy));
    } else if view.state.is_final() {
        let cause = format!("job {number} has already ended, as {}", view.state);
        bail!(Error::invalid(cause).remedy(format!("`peerq why {number}`")));
    }
    let connection = daemon.send(&request::Wait { job: number, task: None, cancels_on_disconnect: false })?;
    let job = SubmittedJob { daemon, number, is_confirmed: true, connection };
    let on_start =
        |_, node: &str| remark(format_args!("attached to job {number} on {node}; Enter, ~ and . leave it running"));
    AttachedJob::new(job, Session::new()?, view.has_terminal, view.keep_s.map(Duration::from_secs)).run(true, on_start)
}

pub fn submit_attached(spec: JobSpec, program: Program) -> Result<SubmittedJob> {
    let mut submission = prepare(spec, program)?;
    submission.request.attached = true;
    // A job that has had no client for this long is ended anyway, so a longer lease would only delay the news.
    submission.request.lease.get_or_insert(CLIENT_TIMEOUT);
    send(submission, Mail::default())
}

impl AttachedJob {
    pub fn new(job: SubmittedJob, mut session: Session, has_terminal: bool, keep: Option<Duration>) -> Self {
        if has_terminal {
            session.use_terminal();
        }
        session.is_kept = keep.is_some();
        Self { job, session, explains: true, id: rand::random(), keep, stream: None, has_broken_pipe: false }
    }

    /// Returns the job's exit status. Once it has started, a kept job outlives this client.
    fn run(mut self, has_started: bool, on_start: impl FnOnce(JobNumber, &str)) -> Result<ExitCode> {
        let started = self.await_start(None)?;
        let has_started = has_started || started.is_ok();
        let stop = started.map(|node| on_start(self.job.number, &node)).map_or_else(Ok, |()| self.relay())?;
        // Nothing is left to forward signals to, so they end this process as usual.
        let Self { job, keep, session, has_broken_pipe, .. } = self;
        drop(session);
        let number = job.number;
        let signal = match stop {
            Stop::Interrupted(signal) => signal,
            Stop::Detached => SIGHUP,
            Stop::Refused(error) if keep.is_some() => bail!(error.within(format!("detached from job {number}"))),
            Stop::Finished | Stop::Ended | Stop::Refused(_) | Stop::TimedOut => {
                let view = job.wait()?;
                let is_completed = view.state == JobState::Completed;
                let loss = match stop {
                    // Output that went to a file is not lost.
                    _ if view.output.is_some() => None,
                    Stop::Refused(error) => Some(error),
                    Stop::Ended if is_completed => Some(Error::failed("its node no longer has it")),
                    _ => None,
                };
                let loss = loss.map(|error| error.within(format!("lost the output of job {number}")));
                return Ok(match loss.map(|error| remark(error.remedy("--output FILE, which keeps it"))) {
                    Some(()) if is_completed => ExitCode::FAILURE,
                    None if is_completed && has_broken_pipe => exit_code(128 + SIGPIPE),
                    _ => report_end(&view),
                });
            }
        };
        if let Some(keep) = keep.filter(|_| has_started) {
            remark(format_args!("job {number} is kept for {}: `peerq attach {number}`", duration_text(keep.as_secs())));
            return Ok(ExitCode::SUCCESS);
        }
        job.daemon.try_cancel(number);
        remark(format_args!("job {number} is cancelled"));
        Ok(exit_code(128 + signal))
    }

    /// Returns the job's node.
    pub fn await_start(&mut self, limit: Option<Duration>) -> Result<Result<String, Stop>> {
        let (began, mut last_heard) = (Instant::now(), Instant::now());
        loop {
            match self.connect(limit.map(|limit| limit.saturating_sub(began.elapsed()))) {
                Ok(stream) => return Ok(stream.map(|stream| self.stream.insert(stream).0.node.clone())),
                Err(ClientError::Interrupted) => last_heard = Instant::now(),
                Err(error) if error.is_transient() && last_heard.elapsed() < 2 * CLIENT_TIMEOUT => {}
                Err(ClientError::Refused(error)) if error.kind == peerq_model::ErrorKind::Unavailable => {
                    bail!(error.within(format!("cannot get the output of job {}", self.job.number)))
                }
                Err(error) => return Err(error.into()),
            }
            if let Some(signal) = self.fatal_signal() {
                return Ok(Err(Stop::Interrupted(signal)));
            }
            sleep(PAUSE);
        }
    }

    /// Goes on over any number of connections.
    pub fn relay(&mut self) -> Result<Stop> {
        loop {
            let Some((_, client)) = self.stream.take() else {
                match self.await_start(None)? {
                    Ok(_) => continue,
                    Err(stop) => return Ok(stop),
                }
            };
            match self.session.pump(client.into_stream()) {
                PumpResult::Finished => return Ok(Stop::Finished),
                PumpResult::Detached => return Ok(Stop::Detached),
                PumpResult::Refused(cause) => return Ok(Stop::Refused(Error::failed(cause))),
                PumpResult::Disconnected => {}
                // That is how a terminal says that it has hung up.
                PumpResult::OutputFailed(_, error) if self.keep.is_some() && error.raw_os_error() == Some(EIO) => {
                    return Ok(Stop::Detached);
                }
                PumpResult::OutputFailed(_, error) if self.keep.is_some() => {
                    return Ok(Stop::Refused(Error::failed(error).within("cannot write its output")));
                }
                PumpResult::OutputFailed(_, error) if error.kind() == ErrorKind::BrokenPipe => {
                    self.has_broken_pipe = true;
                    self.session.signal(SIGPIPE);
                }
                PumpResult::OutputFailed(_, error) => {
                    bail!(Error::failed(error).within("cannot write the job's output"))
                }
            }
            if let Some(signal) = self.fatal_signal() {
                return Ok(Stop::Interrupted(signal));
            }
            sleep(PAUSE);
        }
    }

    fn connect(&mut self, limit: Option<Duration>) -> Result<Result<Stream, Stop>, ClientError> {
        let job = self.job.number;
        if self.job.connection.has_reply(Duration::ZERO) {
            self.job.connection =
                self.job.daemon.send(&request::Wait { job, task: None, cancels_on_disconnect: true })?;
        }
        let mut client = self.job.daemon.send(&request::Attach { job, client: self.id })?;
        let (began, mut next_poll, mut printed) = (Instant::now(), Instant::now() + QUIET_WAIT, None);
        while !client.has_reply(PAUSE) {
            if let Some(signal) = self.fatal_signal() {
                return Ok(Err(Stop::Interrupted(signal)));
            } else if limit.is_some_and(|limit| began.elapsed() >= limit) {
                return Ok(Err(Stop::TimedOut));
            }
            if self.explains && Instant::now() >= next_poll {
                next_poll = Instant::now() + (began.elapsed() / 2).clamp(QUIET_WAIT, MAX_POLL_INTERVAL);
                let view = self.job.daemon.call(&request::Show { job, task: None })?;
                if let Some(reason) = view.reason.filter(|it| printed.as_ref() != Some(it) && !view.state.is_final()) {
                    remark(format_args!("job {job} is {}: {}", view.state, printed.insert(reason)));
                }
            }
        }
        Ok(if let JobOutput::Stream(from) = client.receive()? { Ok((from, client)) } else { Err(Stop::Ended) })
    }

    fn fatal_signal(&mut self) -> Option<i32> {
        self.session.pending_signals().into_iter().find(|signal| [SIGINT, SIGTERM, SIGHUP, SIGQUIT].contains(signal))
    }
}
