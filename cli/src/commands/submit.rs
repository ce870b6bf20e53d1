//! `peerq submit`

use std::{env, ffi::OsString, process::ExitCode};

use anyhow::{Result, bail};
use clap::{Args, ValueEnum};
use peerq_api::{Client, ClientError, Mail, Reply, Request};
use peerq_placement::{Submission, Submitted, model::JobNumber};
use serde_json::json;

use crate::{
    console::{Format, remark, say},
    dialects,
    home::{ANSWER_LIMIT, Daemon, unexpected},
    job_options::JobOptions,
    render,
    spec::Program,
};

/// The exit status when the job has an id, and nobody can yet say that it is safe.
const UNCONFIRMED: u8 = 3;
const MAX_SENDS: u32 = 5;

/// A job that has an id, and the connection that it was submitted on.
pub struct SubmittedJob {
    pub daemon: Daemon,
    pub number: JobNumber,
    pub is_confirmed: bool,
    pub client: Client,
}

#[derive(Args)]
#[command(override_usage = "peerq submit [OPTIONS] SCRIPT [ARGS]...\n       peerq submit [OPTIONS] -- COMMAND...")]
pub struct Submit {
    #[command(flatten)]
    options: JobOptions,
    /// Send mail when it does these
    #[arg(long, value_name = "WHEN[,WHEN]", value_delimiter = ',', ignore_case = true)]
    mail: Vec<Event>,
    /// Where that goes [default: your user name]
    #[arg(long, value_name = "ADDRESS", value_delimiter = ',')]
    mail_to: Vec<String>,
    /// Print the request as it was understood, and submit nothing
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    format: Format,
    /// A script and its arguments, or after `--` a command
    #[arg(trailing_var_arg = true, value_name = "SCRIPT")]
    words: Vec<OsString>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Event {
    Start,
    End,
    Fail,
}

impl Submit {
    pub fn run(self) -> Result<ExitCode> {
        let is_script = env::args_os().rev().nth(self.words.len()).is_none_or(|before| before != "--");
        let program = if is_script { Program::script(self.words) } else { Program::command(self.words) }?;
        let mut spec = self.options.apply(dialects::read_directives(&program)?)?;
        if !self.mail.is_empty() {
            let [on_start, on_end, on_failure] =
                [Event::Start, Event::End, Event::Fail].map(|it| self.mail.contains(&it));
            spec.mail = Mail { on_start, on_end, on_failure, ..spec.mail };
        }
        if !self.mail_to.is_empty() {
            spec.mail.to = self.mail_to;
            spec.mail.check().map_err(anyhow::Error::msg)?;
        }
        if self.dry_run {
            spec.rehearse();
            return self.format.print(&spec.understood(&program)?, render::understood);
        }
        spec.submit(program, |sent| sent.print(self.format).map(drop))
    }
}

impl SubmittedJob {
    pub fn print(&self, format: Format) -> Result<ExitCode> {
        if format.json {
            say(json!({ "id": self.number.0, "confirmed": self.is_confirmed }))?;
        } else {
            say(self.number)?;
        }
        Ok(self.status())
    }

    pub fn status(&self) -> ExitCode {
        if self.is_confirmed { ExitCode::SUCCESS } else { UNCONFIRMED.into() }
    }
}

pub fn send(submission: Submission) -> Result<SubmittedJob> {
    send_with_mail(submission, Mail::default())
}

pub fn send_with_mail(submission: Submission, mail: Mail) -> Result<SubmittedJob> {
    submission.request.check()?;
    submission.payload.check()?;
    send_request(Daemon::find_or_start()?, &Request::Submit(submission.into(), mail))
}

/// A lost reply is asked for again under the same token, so the job is never queued twice.
pub fn send_request(daemon: Daemon, request: &Request) -> Result<SubmittedJob> {
    let mut sends = 0;
    let answered = daemon.persist(|| {
        let mut client = daemon.send(request)?;
        sends += 1;
        let mut reply = client.receive_within(ANSWER_LIMIT);
        while let Ok(Reply::Progress(news)) = &reply {
            remark(news);
            reply = client.receive_within(ANSWER_LIMIT);
        }
        match reply {
            Err(ClientError::Stalled(_) | ClientError::Interrupted) if sends >= MAX_SENDS => {
                Err(ClientError::Stalled(ANSWER_LIMIT))
            }
            Err(ClientError::Stalled(_)) => Err(ClientError::Interrupted),
            reply => Ok((reply?, client)),
        }
    });
    let (reply, client) = match answered {
        Err(error) if sends > 0 && !matches!(error, ClientError::Refused(_)) => {
            bail!(
                "the node stopped answering, so the job may or may not be queued\ntry: `peerq jobs` once it is back, before you submit again"
            )
        }
        answered => answered?,
    };
    let (number, is_confirmed) = match reply {
        Reply::Submitted(Submitted::Refused(refusal)) => return Err(refusal.into()),
        Reply::Submitted(Submitted::Accepted { number, copies, .. }) => {
            if copies == Some(1) {
                remark(format_args!("warning: only one node holds job {number} until another answers"));
            }
            (number, true)
        }
        Reply::Submitted(Submitted::Unnumbered) => bail!(
            "the node cannot write its store, so the job may or may not be queued\n\
             try: `peerq jobs` once `peerq status` is well, before you submit again"
        ),
        Reply::Submitted(Submitted::Unconfirmed(number)) => {
            remark(format_args!(
                "job {number} is unconfirmed: its keepers stopped answering. It may still run, so do not submit it again\n\
                 try: `peerq show {number}` once `peerq status` is well"
            ));
            (number, false)
        }
        _ => return unexpected(),
    };
    Ok(SubmittedJob { daemon, number, is_confirmed, client })
}
