//! `peerq signal`

use std::process::ExitCode;

use anyhow::Result;
use clap::Args;
use peerq_model::Reach;

use crate::{
    client::Daemon,
    output::success_if,
    session::report_change,
    spec::{JobRef, parse_job_ref, parse_signal},
};

#[derive(Args)]
pub struct Signal {
    /// Send it to every process on every node, and not only to the first process
    #[arg(long, short)]
    all: bool,
    /// A name such as USR1, or a number
    #[arg(value_parser = parse_signal)]
    signal: i32,
    /// A job, or one task of an array as ID_INDEX
    #[arg(required = true, value_name = "ID", value_parser = parse_job_ref)]
    ids: Vec<JobRef>,
}

impl Signal {
    pub fn run(self) -> Result<ExitCode> {
        let reach = if self.all { Reach::All } else { Reach::First };
        let targets: Vec<_> = self.ids.iter().map(|&JobRef(job, task)| (job, task)).collect();
        let results = Daemon::find()?.signal_jobs(&targets, self.signal, reach)?;
        let failures = targets.iter().zip(&results).filter(|((job, _), result)| !report_change(*job, result, false));
        Ok(success_if(failures.count() == 0))
    }
}
