//! A job whose input, output and signals are this process's.

use std::{
    io::{self, ErrorKind},
    process::ExitCode,
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::{Result, bail};
use nix::libc::{EIO, SIGHUP, SIGINT, SIGPIPE, SIGQUIT, SIGTERM};
use peerq_api::{Client, ClientError, JobView, Place, Reply, Request};
use peerq_placement::{
    Submission,
    model::{JobNumber, JobState},
    policy::duration_text,
};
use peerq_supervisor::{Pumped, Session, protocol::CLIENT_PATIENCE, terminal};

use crate::{
    console::remark,
    home::Daemon,
    ids::JobRef,
    verbs::{
        submit::{self, SubmittedJob},
        wait,
    },
};

/// How often a waiting client looks for Ctrl-C, and the pause before it connects again.
const PAUSE: Duration = Duration::from_millis(100);
/// A job that starts sooner than this needs no word about waiting.
const QUIET_WAIT: Duration = Duration::from_secs(1);
/// The reason is asked for less often as the wait goes on, since a thousand clients may be waiting.
const MAX_LOOK_INTERVAL: Duration = Duration::from_secs(15);

pub struct Attached {
    pub daemon: Daemon,
    pub number: JobNumber,
    pub session: Session,
    /// Whether to say why the job waits.
    pub explains: bool,
    /// From then on, a kept job outlives this client.
    pub has_started: bool,
    /// Tells this client from any that comes after it.
    id: u64,
    keep: Option<Duration>,
    /// The node cancels the job when this connection closes, so a client that is killed leaves nothing queued.
    tether: Client,
    reached: Option<(Place, Client)>,
    /// Whether output was dropped because its reader had gone.
    has_broken_pipe: bool,
}

/// Why the relaying stopped.
pub enum Parting {
    /// The job has ended, and all of its output has come.
    Finished,
    /// The job has ended, and its node has no output to give, or it never ran.
    Ended,
    /// By this signal, while the job could not be reached.
    Interrupted(i32),
    Left,
    Refused(String),
    TimedOut,
}

/// The size for a job's terminal, if it should have one.
pub fn terminal_size() -> Option<terminal::Size> {
    terminal::is_interactive().then(|| terminal::size_of(io::stdin()))
}

pub fn submit(mut submission: Submission) -> Result<SubmittedJob> {
    submission.request.attached = true;
    // A job that has had no client for this long is ended anyway, so a longer lease would only delay the news.
    submission.request.lease.get_or_insert(CLIENT_PATIENCE);
    submit::send(submission)
}

impl Attached {
    pub fn new(sent: SubmittedJob, mut session: Session, has_terminal: bool, keep: Option<Duration>) -> Self {
        if has_terminal {
            session.use_terminal();
        }
        session.is_kept = keep.is_some();
        let SubmittedJob { daemon, number, client: tether, .. } = sent;
        Self {
            daemon,
            number,
            session,
            explains: true,
            has_started: false,
            id: rand::random(),
            keep,
            tether,
            reached: None,
            has_broken_pipe: false,
        }
    }

    /// Returns the job's exit status. `on_start` is told the job's node.
    pub fn run(mut self, on_start: impl FnOnce(&str)) -> Result<ExitCode> {
        let started = self.await_start(None)?;
        let has_started = self.has_started || started.is_ok();
        let parting = started.map(|node| on_start(&node)).map_or_else(Ok, |()| self.relay())?;
        // Nothing is left to forward signals to, so they end this process as usual.
        let Self { daemon, number, keep, session, has_broken_pipe, .. } = self;
        drop(session);
        let signal = match parting {
            Parting::Interrupted(signal) => signal,
            Parting::Left => SIGHUP,
            Parting::Refused(cause) if keep.is_some() => bail!("job {number} is left: {cause}"),
            Parting::Finished | Parting::Ended | Parting::Refused(_) | Parting::TimedOut => {
                let job = wait::until_final(&daemon, JobRef(number, None))?;
                let is_completed = job.state == JobState::Completed;
                let loss = match parting {
                    Parting::Refused(cause) => Some(cause),
                    Parting::Ended if is_completed => Some("its node no longer has it".into()),
                    _ => None,
                };
                // Output that went to a file is not lost.
                let loss = loss.filter(|_| job.output.is_none());
                loss.iter().for_each(|cause| {
                    remark(format_args!("lost the output of job {number}: {cause}\ntry: --output FILE, which keeps it"))
                });
                return Ok(match (is_completed, loss) {
                    (true, Some(_)) => ExitCode::FAILURE,
                    (true, None) if has_broken_pipe => exit_code(128 + SIGPIPE),
                    _ => conclude(&job),
                });
            }
        };
        if let Some(keep) = keep.filter(|_| has_started) {
            remark(format_args!("job {number} is kept for {}: `peerq attach {number}`", duration_text(keep.as_secs())));
            return Ok(ExitCode::SUCCESS);
        }
        drop(daemon.ask(&Request::Cancel(number)));
        remark(format_args!("job {number} is cancelled"));
        Ok(exit_code(128 + signal))
    }

    /// Returns the job's node.
    pub fn await_start(&mut self, limit: Option<Duration>) -> Result<Result<String, Parting>> {
        let (began, mut last_heard) = (Instant::now(), Instant::now());
        loop {
            match self.reach(limit.map(|limit| limit.saturating_sub(began.elapsed()))) {
                Ok(reached) => return Ok(reached.map(|reached| self.reached.insert(reached).0.node.clone())),
                Err(ClientError::Interrupted) => last_heard = Instant::now(),
                Err(error) if error.is_passing() && last_heard.elapsed() < 2 * CLIENT_PATIENCE => {}
                Err(ClientError::Unavailable(cause)) => {
                    bail!("cannot get the output of job {}: {cause}", self.number)
                }
                Err(error) => return Err(error.into()),
            }
            if let Some(signal) = self.fatal_signal() {
                return Ok(Err(Parting::Interrupted(signal)));
            }
            sleep(PAUSE);
        }
    }

    /// Goes on over any number of connections.
    pub fn relay(&mut self) -> Result<Parting> {
        loop {
            let Some((_, client)) = self.reached.take() else {
                match self.await_start(None)? {
                    Ok(_) => continue,
                    Err(parting) => return Ok(parting),
                }
            };
            match self.session.pump(client.into_stream()) {
                Pumped::Finished => return Ok(Parting::Finished),
                Pumped::Left => return Ok(Parting::Left),
                Pumped::Refused(cause) => return Ok(Parting::Refused(cause)),
                Pumped::Disconnected => {}
                // That is how a terminal says that it has hung up.
                Pumped::OutputFailed(_, error) if self.keep.is_some() && error.raw_os_error() == Some(EIO) => {
                    return Ok(Parting::Left);
                }
                Pumped::OutputFailed(_, error) if self.keep.is_some() => {
                    return Ok(Parting::Refused(format!("cannot write its output: {error}")));
                }
                Pumped::OutputFailed(_, error) if error.kind() == ErrorKind::BrokenPipe => {
                    self.has_broken_pipe = true;
                    self.session.signal(SIGPIPE);
                }
                Pumped::OutputFailed(_, error) => {
                    return Err(anyhow::Error::new(error).context("cannot write the job's output"));
                }
            }
            if let Some(signal) = self.fatal_signal() {
                return Ok(Parting::Interrupted(signal));
            }
            sleep(PAUSE);
        }
    }

    fn reach(&mut self, limit: Option<Duration>) -> Result<Result<(Place, Client), Parting>, ClientError> {
        if self.tether.has_reply(Duration::ZERO) {
            self.tether = self.daemon.send(&Request::Tether(self.number))?;
        }
        let mut client = self.daemon.send(&Request::Attach { job: self.number, client: self.id })?;
        let (began, mut next_look, mut told) = (Instant::now(), Instant::now() + QUIET_WAIT, None);
        while !client.has_reply(PAUSE) {
            if let Some(signal) = self.fatal_signal() {
                return Ok(Err(Parting::Interrupted(signal)));
            } else if limit.is_some_and(|limit| began.elapsed() >= limit) {
                return Ok(Err(Parting::TimedOut));
            }
            if self.explains && Instant::now() >= next_look {
                next_look = Instant::now() + (began.elapsed() / 2).clamp(QUIET_WAIT, MAX_LOOK_INTERVAL);
                let Reply::Job(job) = self.daemon.ask(&Request::Show(self.number))? else { continue };
                if let Some(reason) = job.reason.filter(|reason| told.as_ref() != Some(reason) && !job.state.is_final())
                {
                    remark(format_args!("job {} is {}: {}", self.number, job.state, told.insert(reason)));
                }
            }
        }
        Ok(if let Reply::Stream(place) = client.receive()? { Ok((place, client)) } else { Err(Parting::Ended) })
    }

    fn fatal_signal(&mut self) -> Option<i32> {
        self.session.pending_signals().into_iter().find(|signal| [SIGINT, SIGTERM, SIGHUP, SIGQUIT].contains(signal))
    }
}

/// The command's own status, but never success for a job that Peerq had to end.
pub fn conclude(job: &JobView) -> ExitCode {
    let is_own_exit =
        job.state == JobState::Failed && job.exit_code.is_some_and(|code| code < 128 || code == 128 + SIGPIPE);
    if let Some(reason) = job.reason.as_ref().filter(|_| !is_own_exit) {
        remark(format_args!("job {} ended as {}: {reason}", job.id, job.state));
    }
    match job.state {
        JobState::Completed => ExitCode::SUCCESS,
        _ => exit_code(job.exit_code.filter(|code| *code != 0).unwrap_or(1)),
    }
}

