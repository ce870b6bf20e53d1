//! `peerq submit`, `rerun` and `run`

use std::{env, ffi::OsString, process::ExitCode, time::Duration};

use anyhow::Result;
use clap::{Args, ValueEnum};
use peerq_api::{Mail, RerunTasks, units::parse_duration};
use peerq_model::{Array, Span};
use serde_json::json;

use super::job_options::JobOptions;
use crate::{
    client::Daemon,
    compat,
    output::{Format, remark, render, say},
    session::{self, SubmittedJob, terminal_size},
    spec::{JobRef, JobSpec, Program, parse_job_ref},
};

#[derive(Args)]
#[command(override_usage = "peerq submit [OPTIONS] SCRIPT [ARGS]...\n       peerq submit [OPTIONS] -- COMMAND...")]
pub struct Submit {
    #[command(flatten)]
    options: JobOptions,
    #[command(flatten)]
    mail: MailOptions,
    /// Print the request as it was understood, and submit nothing
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    format: Format,
    /// A script and its arguments, or after `--` a command
    #[arg(trailing_var_arg = true, value_name = "SCRIPT")]
    words: Vec<OsString>,
}

#[derive(Args)]
struct MailOptions {
    /// Send mail on these events
    #[arg(long, value_name = "WHEN[,WHEN]", value_delimiter = ',', ignore_case = true)]
    mail: Vec<Event>,
    /// Where to send the mail [default: your user name]
    #[arg(long, value_name = "ADDRESS", value_delimiter = ',')]
    mail_to: Vec<String>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Event {
    Start,
    End,
    Fail,
}

impl MailOptions {
    /// Changes only what was given.
    fn apply(self, mail: &mut Mail) -> Result<()> {
        if !self.mail.is_empty() {
            [mail.on_start, mail.on_end, mail.on_failure] =
                [Event::Start, Event::End, Event::Fail].map(|it| self.mail.contains(&it));
        }
        if !self.mail_to.is_empty() {
            mail.to = self.mail_to;
            mail.check()?;
        }
        Ok(())
    }
}

impl Submit {
    pub fn run(self) -> Result<ExitCode> {
        let is_script = env::args_os().rev().nth(self.words.len()).is_none_or(|before| before != "--");
        let program = if is_script { Program::script(self.words) } else { Program::command(self.words) }?;
        let mut spec = self.options.apply(compat::read_directives(&program)?)?;
        self.mail.apply(&mut spec.mail)?;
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
#[command(after_help = "An option that is left out stays as the earlier job had it, whatever its default above.

Examples:
  peerq rerun 11                         the same command, in the same folder
  peerq rerun 11 --mem 64G --time 2h     with more memory and time
  peerq rerun 11 --unset on,account      on any node, and without its account
  peerq rerun 21                         the tasks of an array that failed
  peerq rerun 21_5 --on gpu3             one task")]
pub struct Rerun {
    /// A job that has ended, an array with tasks that have failed, or one task as ID_INDEX
    #[arg(value_name = "ID", value_parser = parse_job_ref)]
    id: JobRef,
    /// Leave out these options of the earlier job
    #[arg(long, value_name = "OPTION[,OPTION]", value_delimiter = ',', ignore_case = true)]
    unset: Vec<Unset>,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    mail: MailOptions,
    #[command(flatten)]
    options: JobOptions,
}

/// The options that name something which may have gone since.
#[derive(Clone, Copy, clap::ValueEnum)]
enum Unset {
    On,
    NotOn,
    Constraint,
    Partition,
    Qos,
    Account,
}

impl Rerun {
    pub fn run(self) -> Result<ExitCode> {
        let one = |index| Array { spans: vec![Span { first: index, last: index, step: 1 }], max_running: None };
        let tasks = self.id.1.map(one).map_or(RerunTasks::Failed, RerunTasks::Some);
        let job = session::rerun(&Daemon::find()?, self.id.0, tasks, |mut spec| {
            for option in self.unset {
                match option {
                    Unset::On => spec.class().needs.on.clear(),
                    Unset::NotOn => spec.class().needs.not_on.clear(),
                    Unset::Constraint => spec.class().needs.features.clear(),
                    Unset::Partition => spec.partitions.clear(),
                    Unset::Qos => spec.class().qos = None,
                    Unset::Account => spec.class().payer.account = None,
                }
            }
            self.mail.apply(&mut spec.mail)?;
            self.options.apply(spec)
        })?;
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
