//! `peerq submit`, `rerun` and `run`

use std::{env, ffi::OsString, process::ExitCode, time::Duration};

use anyhow::Result;
use clap::{Args, ValueEnum};
use peerq_api::{
    Mail, request,
    units::{parse_duration, parse_size_mib, parse_time_limit},
};
use peerq_model::{JobNumber, Token};
use serde_json::json;

use super::job_options::JobOptions;
use crate::{
    client::Daemon,
    compat,
    output::{Format, remark, render, say},
    session::{self, SubmittedJob, terminal_size},
    spec::{JobSpec, Program, parse_id},
};

#[derive(Args)]
#[command(override_usage = "peerq submit [OPTIONS] SCRIPT [ARGS]...\n       peerq submit [OPTIONS] -- COMMAND...")]
pub struct Submit {
    #[command(flatten)]
    options: JobOptions,
    /// Send mail on these events
    #[arg(long, value_name = "WHEN[,WHEN]", value_delimiter = ',', ignore_case = true)]
    mail: Vec<Event>,
    /// Where to send the mail [default: your user name]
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
        let mut spec = self.options.apply(compat::read_directives(&program)?)?;
        if !self.mail.is_empty() {
            let [on_start, on_end, on_failure] =
                [Event::Start, Event::End, Event::Fail].map(|it| self.mail.contains(&it));
            spec.mail = Mail { on_start, on_end, on_failure, ..spec.mail };
        }
        if !self.mail_to.is_empty() {
            spec.mail.to = self.mail_to;
            spec.mail.check()?;
        }
        if self.dry_run {
            session::print_warnings(&spec.diagnostics);
            spec.diagnostics.refusals.iter().for_each(remark);
            return self.format.print(&spec.summary(&program)?, render::dry_run);
        }
        session::submit(spec, program, |job| print_id(job, self.format))
    }
}

fn print_id(job: &SubmittedJob, format: Format) -> Result<()> {
    Ok(if format.json { say(json!({ "id": job.number.0, "confirmed": job.is_confirmed })) } else { say(job.number) }?)
}

#[derive(Args)]
pub struct Rerun {
    #[arg(value_name = "ID", value_parser = parse_id)]
    id: JobNumber,
    /// A new time limit
    #[arg(long, short = 't', value_parser = parse_time_limit, allow_hyphen_values = true)]
    time: Option<Duration>,
    /// A new amount of memory
    #[arg(long, value_name = "SIZE", value_parser = parse_size_mib, allow_hyphen_values = true)]
    mem: Option<u64>,
    #[command(flatten)]
    format: Format,
}

impl Rerun {
    pub fn run(self) -> Result<ExitCode> {
        let request =
            request::Rerun { job: self.id, token: Token(rand::random()), time_limit: self.time, mem_mib: self.mem };
        let job = session::send_request(Daemon::find()?, &request)?;
        print_id(&job, self.format).map(|()| job.status())
    }
}

#[derive(Args)]
#[command(override_usage = "peerq run [OPTIONS] -- COMMAND...")]
pub struct Run {
    #[command(flatten)]
    options: JobOptions,
    /// If this client goes away, keep the job this long for `peerq attach`. To detach, type Enter, ~ and .
    #[arg(long, value_name = "TIME", value_parser = parse_duration, allow_hyphen_values = true)]
    keep: Option<Duration>,
    /// Give the job pipes, even where this is a terminal
    #[arg(long)]
    no_terminal: bool,
    /// The command and its arguments
    #[arg(trailing_var_arg = true, value_name = "COMMAND")]
    words: Vec<OsString>,
}

impl Run {
    pub fn run(self) -> Result<ExitCode> {
        let mut spec = self.options.apply(JobSpec::default())?;
        (spec.request.keep, spec.request.terminal) = (self.keep, terminal_size().filter(|_| !self.no_terminal));
        session::run_attached(spec, Program::command(self.words)?, |_| Ok(()), |_, _| {})
    }
}
