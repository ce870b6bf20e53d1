//! Submits a job exactly once.

use std::process::ExitCode;

use anyhow::{Result, bail};
use peerq_api::{Client, ClientError, Mail, Request, request};
use peerq_model::{Error, ErrorKind, JobNumber, Submission, Submitted};

use super::prepare::prepare;
use crate::{
    client::{ANSWER_LIMIT, Daemon},
    output::{remark, report_end},
    spec::{JobRef, JobSpec, Program},
};

/// The exit status when the job has an id, and nobody can yet say that it is safe.
const UNCONFIRMED: u8 = 3;
const MAX_SENDS: u32 = 5;

/// A job that has an id.
pub struct SubmittedJob {
    pub daemon: Daemon,
    pub number: JobNumber,
    pub is_confirmed: bool,
    /// The node cancels an attached job when this closes, so a client that is killed leaves nothing queued.
    pub(super) connection: Client<request::Wait>,
}

impl SubmittedJob {
    pub fn status(&self) -> ExitCode {
        if self.is_confirmed { ExitCode::SUCCESS } else { UNCONFIRMED.into() }
    }

    pub(super) fn wait(&self) -> peerq_model::Result<peerq_api::JobView> {
        self.daemon.wait(JobRef(self.number, None))
    }
}

/// `announce` prints the job's id in the command's own words.
pub fn submit(spec: JobSpec, program: Program, announce: impl FnOnce(&SubmittedJob) -> Result<()>) -> Result<ExitCode> {
    if spec.request.attached {
        let cause = "the script asks for an interactive job, which this command cannot start";
        bail!(Error::invalid(cause).remedy("`qsub -I`, `bsub -I` or `peerq run`"));
    }
    let (waits, mail) = (spec.waits, spec.mail.clone());
    let job = send(prepare(spec, program)?, mail)?;
    announce(&job)?;
    Ok(if waits { report_end(&job.wait()?) } else { job.status() })
}

pub fn send(submission: Submission, mail: Mail) -> Result<SubmittedJob> {
    submission.request.check()?;
    submission.payload.check()?;
    send_request(Daemon::find_or_start()?, &request::Submit { submission: submission.into(), mail })
}

/// A lost reply is asked for again under the same token, so the job is never queued twice.
pub fn send_request(daemon: Daemon, request: &impl Request<Item = String, Reply = Submitted>) -> Result<SubmittedJob> {
    let mut sends = 0;
    let answered = daemon.retry(|| {
        let mut client = daemon.send(request)?;
        sends += 1;
        match client.receive_each(Some(ANSWER_LIMIT), remark) {
            Err(ClientError::Stalled(_) | ClientError::Interrupted) if sends >= MAX_SENDS => {
                Err(ClientError::Stalled(ANSWER_LIMIT))
            }
            Err(ClientError::Stalled(_)) => Err(ClientError::Interrupted),
            reply => Ok((reply?, client.into_wait())),
        }
    });
    let in_doubt = |cause| {
        Error::unavailable(format!("{cause}, so the job may or may not be queued"))
            .remedy("`peerq jobs` once `peerq status` reports no problem, before you submit again")
    };
    let (reply, connection) = match answered {
        Err(ClientError::Refused(error)) if error.kind != ErrorKind::Unavailable => bail!(error),
        Err(_) if sends > 0 => bail!(in_doubt("the node stopped answering")),
        answered => answered?,
    };
    let (number, is_confirmed) = match reply {
        Submitted::Refused(error) => bail!(error),
        Submitted::Unnumbered => bail!(in_doubt("the node cannot write its store")),
        Submitted::Accepted { number, copies, .. } => {
            if copies == Some(1) {
                remark(format_args!("warning: only one node holds job {number} until another answers"));
            }
            (number, true)
        }
        Submitted::Unconfirmed(number) => {
            let cause = format!("job {number} is unconfirmed: the nodes that store it stopped answering");
            let error = Error::unavailable(cause + ". It may still run, so do not submit it again");
            remark(error.remedy(format!("`peerq show {number}` once `peerq status` reports no problem")));
            (number, false)
        }
    };
    Ok(SubmittedJob { daemon, number, is_confirmed, connection })
}
