//! `peerq submit`

use std::{env, ffi::OsString, process::ExitCode};

use anyhow::Result;
use clap::{Args, ValueEnum};
use peerq_api::Mail;
use serde_json::json;

use super::job_options::JobOptions;
use crate::{
    compat,
    output::{Format, render, say},
    session::{self, SubmittedJob},
    spec::Program,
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
            return self.format.print(&session::dry_run(&spec, &program)?, render::dry_run);
        }
        session::submit(spec, program, |job| print_id(job, self.format))
    }
}

pub fn print_id(job: &SubmittedJob, format: Format) -> Result<()> {
    Ok(if format.json { say(json!({ "id": job.number.0, "confirmed": job.is_confirmed })) } else { say(job.number) }?)
}
