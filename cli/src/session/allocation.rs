//! A job with no command, which holds its resources for steps.

use std::{
    fs::File,
    io::{self, PipeWriter, Write},
    os::fd::AsFd,
    process::ExitCode,
    thread::{JoinHandle, sleep},
    time::{Duration, Instant},
};

use anyhow::{Result, bail};
use peerq_api::{AttemptRef, JobView, Mail, request};
use peerq_model::{Error, ErrorKind, JobNumber, JobState};
use peerq_supervisor::Session;

use super::{
    attached::{AttachedJob, Stop, submit_attached},
    prepare::prepare,
    steps::spawn,
    submit::{SubmittedJob, send},
};
use crate::{
    client::Daemon,
    output::{exit_code, print_error, report_end},
    spec::{JobRef, JobSpec, Program},
};

const POLL_INTERVAL: Duration = Duration::from_millis(100);

pub struct Allocation {
    pub number: JobNumber,
    /// The job's input, which takes its exit status.
    status: PipeWriter,
    relay: JoinHandle<()>,
}

impl Allocation {
    /// Waits for the job to start, for at most `limit`. `on_end` is called in another thread, however the job ends.
    pub fn acquire(
        spec: JobSpec,
        name: String,
        limit: Option<Duration>,
        explains: bool,
        on_end: impl FnOnce() + Send + 'static,
    ) -> Result<Self> {
        let ((input, status), stderr) = (io::pipe()?, io::stderr().as_fd().try_clone_to_owned()?);
        let session = Session::with_streams(input.into(), File::create("/dev/null")?.into(), stderr);
        let mut attached = AttachedJob::new(submit_attached(spec, Program::nothing(name))?, session, false, None);
        let number = attached.job.number;
        attached.explains = explains;
        match attached.await_start(limit)? {
            Ok(_) => {}
            Err(Stop::TimedOut) => bail!(time_out(&attached.job)),
            Err(_) => bail!(never_started(attached.job.wait()?)),
        }
        let relay = spawn(move || {
            attached.relay().err().inspect(print_error);
            // Closing the job's connection now would cancel a job whose ending is still on its way.
            drop(attached.job.wait());
            on_end();
        })?;
        Ok(Self { number, status, relay })
    }

    /// The job outlives this process, until it is cancelled or its time is up.
    pub fn acquire_detached(mut spec: JobSpec, name: String, limit: Option<Duration>) -> Result<JobNumber> {
        spec.request.no_requeue = true;
        let (job, began) = (send(prepare(spec, Program::nothing(name))?, Mail::default())?, Instant::now());
        let context = request::GetStepContext { attempt: AttemptRef::Job(job.number, None), dialect: None };
        loop {
            let view = job.daemon.retry(|| job.daemon.call(&request::Show { job: job.number, task: None }))?;
            match view.state {
                state if state.is_final() => bail!(never_started(view)),
                JobState::Running => match job.daemon.call(&context).map_err(Error::from) {
                    Ok(_) => return Ok(job.number),
                    Err(error) if matches!(error.kind, ErrorKind::Denied | ErrorKind::Unsupported) => bail!(error),
                    Err(_) => sleep(POLL_INTERVAL),
                },
                JobState::Pending if limit.is_some_and(|limit| began.elapsed() >= limit) => bail!(time_out(&job)),
                _ => sleep(POLL_INTERVAL),
            }
        }
    }

    /// Ends the job as if its command had returned `code`, and says so if something else has ended it.
    pub fn release(mut self, code: i32) -> Result<ExitCode> {
        drop(self.status.write_all(&[u8::try_from(code).unwrap_or(u8::MAX)]));
        drop(self.relay.join());
        let job = Daemon::find()?.wait(JobRef(self.number, None))?;
        let own = if job.state == JobState::Failed { ExitCode::FAILURE } else { report_end(&job) };
        Ok(if code == 0 { own } else { exit_code(code) })
    }
}

/// Cancels a job that has waited too long. The words are Slurm's.
fn time_out(job: &SubmittedJob) -> Error {
    job.daemon.try_cancel(job.number);
    Error::unavailable("Unable to allocate resources: Requested nodes are busy")
        .remedy("a longer wait, or `peerq gpus`")
}

fn never_started(job: JobView) -> Error {
    let reason = job.reason.unwrap_or_default();
    Error::failed(format!("job {} ended as {} before it started: {reason}", job.id, job.state))
}
