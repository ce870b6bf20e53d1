//! `peerq exec`

use std::{
    env,
    ffi::{OsStr, OsString},
    os::unix::ffi::OsStrExt,
    process::ExitCode,
};

use anyhow::Result;
use clap::Args;
use peerq_api::AttemptRef;
use peerq_supervisor::step::{Rank, Ranks};

use crate::{
    output::{exit_code, remark},
    session::{
        steps::{self, Failure, Plan, RunningJob},
        terminal_size,
    },
    spec::{JobRef, Program, parse_job_ref},
};

#[derive(Args)]
#[command(override_usage = "peerq exec ID [--node NAME] [-- COMMAND...]")]
pub struct Exec {
    /// A running job of yours, or a task as 11_5
    #[arg(value_parser = parse_job_ref)]
    id: JobRef,
    /// Which of its nodes [default: the first]
    #[arg(long, value_name = "NAME")]
    node: Option<String>,
    /// Give the command pipes, even where this is a terminal
    #[arg(long)]
    no_terminal: bool,
    /// The command and its arguments [default: your shell]
    #[arg(trailing_var_arg = true, value_name = "COMMAND")]
    words: Vec<OsString>,
}

impl Exec {
    pub fn run(self) -> Result<ExitCode> {
        let job = RunningJob::find(AttemptRef::Job(self.id.0, self.id.1), None)?;
        let index = self.node.map_or(Ok(0), |name| job.node_index(&name))?;
        let words = if self.words.is_empty() { Program::shell().words } else { self.words };
        let workdir = OsStr::from_bytes(&job.context.info.request.workdir);
        let ranks = steps::ranks(words, job.with_variables(env::vars_os()), workdir.as_ref());
        let rank = Rank { terminal: terminal_size().filter(|_| !self.no_terminal), ..Rank::default() };
        let failures = job.launch(Plan::of(vec![(index, Ranks { each: vec![rank], ..ranks })])?)?;
        failures.iter().filter(|it| matches!(it, Failure::Node { .. })).for_each(remark);
        Ok(exit_code(failures.first().map_or(0, Failure::code)))
    }
}
