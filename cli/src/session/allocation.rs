//! A job with no command, which holds its resources for this process's steps.

use std::{
    fs::File,
    io::{self, PipeWriter, Write},
    os::fd::AsFd,
    process::ExitCode,
    thread::JoinHandle,
    time::Duration,
};

use anyhow::{Result, bail};
use peerq_api::Request;
use peerq_placement::{
    Submission,
    model::{JobNumber, JobState},
};
use peerq_supervisor::Session;

use crate::{
    attached::{self, Attached, Parting, conclude, exit_code},
    console::remark,
    home::Daemon,
    ids::JobRef,
    steps::spawn,
    verbs::wait,
};

pub struct Allocation {
    pub number: JobNumber,
    /// The job's input, which takes its exit status.
    status: PipeWriter,
    relay: JoinHandle<()>,
}

impl Allocation {
    /// Waits for the job to start, for at most `limit`. `on_end` is called in another thread, however the job ends.
    pub fn obtain(
        submission: Submission,
        limit: Option<Duration>,
        explains: bool,
        on_end: impl FnOnce() + Send + 'static,
    ) -> Result<Self> {
        let ((input, status), notes) = (io::pipe()?, io::stderr().as_fd().try_clone_to_owned()?);
        let session = Session::with_streams(input.into(), File::create("/dev/null")?.into(), notes);
        let mut job = Attached::new(attached::submit(submission)?, session, false, None);
        let number = job.number;
        job.explains = explains;
        match job.await_start(limit)? {
            Ok(_) => {}
            Err(Parting::TimedOut) => return Self::give_up(&job.daemon, number),
            Err(_) => {
                let ended = wait::until_final(&job.daemon, JobRef(number, None))?;
                bail!("job {number} ended as {} before it started: {}", ended.state, ended.reason.unwrap_or_default());
            }
        }
        let relay = spawn(move || {
            job.relay().err().inspect(|error| remark(format_args!("{error:#}")));
            // Dropping the tether now would cancel a job whose ending is still on its way.
            drop(wait::until_final(&job.daemon, JobRef(number, None)));
            on_end();
        })?;
        Ok(Self { number, status, relay })
    }

    /// For a job that has waited too long.
    pub fn give_up<T>(daemon: &Daemon, number: JobNumber) -> Result<T> {
        drop(daemon.ask(&Request::Cancel(number)));
        bail!("Unable to allocate resources: Requested nodes are busy\ntry: a longer wait, or `peerq gpus`")
    }

    /// Ends the job as if its command had returned `code`, and says so if something else has ended it.
    pub fn release(mut self, code: i32) -> Result<ExitCode> {
        drop(self.status.write_all(&[u8::try_from(code).unwrap_or(u8::MAX)]));
        drop(self.relay.join());
        let job = wait::until_final(&Daemon::find()?, JobRef(self.number, None))?;
        let own = if job.state == JobState::Failed { ExitCode::FAILURE } else { conclude(&job) };
        Ok(if code == 0 { own } else { exit_code(code) })
    }
}
