//! `peerq run` and `peerq attach`

use std::{ffi::OsString, process::ExitCode, time::Duration};

use anyhow::Result;
use clap::Args;
use peerq_api::units::parse_duration;
use peerq_model::JobNumber;

use super::job_options::JobOptions;
use crate::{
    output::remark,
    session::{self, terminal_size},
    spec::{JobSpec, Program, parse_id},
};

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

#[derive(Args)]
pub struct Attach {
    /// A job that was started with `peerq run --keep`
    #[arg(value_parser = parse_id)]
    id: JobNumber,
}

impl Run {
    pub fn run(self) -> Result<ExitCode> {
        let mut spec = self.options.apply(JobSpec::default())?;
        (spec.request.keep, spec.request.terminal) = (self.keep, terminal_size().filter(|_| !self.no_terminal));
        session::run_attached(spec, Program::command(self.words)?, |_| Ok(()), |_, _| {})
    }
}

impl Attach {
    pub fn run(self) -> Result<ExitCode> {
        session::reattach(self.id, |number, node| {
            remark(format_args!("attached to job {number} on {node}; Enter, ~ and . leave it running"));
        })
    }
}
