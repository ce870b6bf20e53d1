//! `peerq rerun`

use std::{process::ExitCode, time::Duration};

use anyhow::Result;
use clap::Args;
use peerq_api::{
    request,
    units::{parse_size_mib, parse_time_limit},
};
use peerq_model::{JobNumber, Token};

use super::submit::print_id;
use crate::{client::Daemon, output::Format, session, spec::parse_id};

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
